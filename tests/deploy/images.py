"""Builds deploy/Dockerfile on base images made by debootstrap, with no registry and no network."""

import hashlib
import os
import shutil
import tempfile
from pathlib import Path

from engine import run

ROOT = Path(__file__).resolve().parents[2]
PREFIX = "gradsync-test"
LONG = 3000  # Seconds.

_CACHE = ROOT / "build" / "deploy"
_AS_ROOT = [] if os.geteuid() == 0 else ["sudo"]
_NEEDS = (ROOT / "requirements/debian.txt").read_text().splitlines()[1:]
_WHEEL_TOOLS = (
    "python3 -m venv /opt/tools && "
    "/opt/tools/bin/pip install --quiet -c /tmp/dev.txt -r /tmp/wheel.txt"
)

# From each base's name to its parent, and the command that makes the difference.
_BASES = {
    "bare": (None, ""),
    "compiler": ("bare", "/tmp/install-packages " + " ".join(_NEEDS)),
    "python": ("bare", "/tmp/install-packages python3-venv"),
    "wheel-tools": (
        "compiler",
        f"/tmp/install-packages python3-dev python3-venv && {_WHEEL_TOOLS}",
    ),
}


def _archive(name):
    """Returns the archive of a base image, which is made once and kept under build/."""
    parent, command = _BASES[name]
    below = _archive(parent) if parent else None
    pins = (ROOT / "requirements/dev.txt").read_text() if "pip" in command else ""
    digest = hashlib.sha256(f"{below and below.name} {command} {pins}".encode()).hexdigest()
    archive = _CACHE / f"{name}-{digest[:12]}.tar"
    if archive.exists():
        return archive
    _CACHE.mkdir(parents=True, exist_ok=True)
    root = Path(tempfile.mkdtemp(dir=_CACHE))
    root.chmod(0o755)
    try:
        if below:
            run(*_AS_ROOT, "tar", "-C", root, "-xf", below)
            _change(root, command)
        else:
            run(*_AS_ROOT, "debootstrap", "--variant=minbase", "bookworm", root, timeout=LONG)
        draft = archive.with_suffix(".draft")
        run(*_AS_ROOT, "tar", "-C", root, "--exclude=./tmp/*", "--exclude=*.deb", "-cf", draft, ".")
        return draft.rename(archive)
    finally:
        run(*_AS_ROOT, "rm", "-rf", "--one-file-system", root)


def _change(root, command):
    for needed in [
        "deploy/image/install-packages",
        "requirements/dev.txt",
        "requirements/wheel.txt",
    ]:
        shutil.copy(ROOT / needed, root / "tmp")
    shutil.copy("/etc/ssl/certs/ca-certificates.crt", root / "tmp")
    run(*_AS_ROOT, "cp", "/etc/hosts", "/etc/resolv.conf", root / "etc")
    bundles = ["PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"]  # pip heeds them all.
    settings = ["TMPDIR=/tmp", *(f"{name}=/tmp/ca-certificates.crt" for name in bundles)]
    run(*_AS_ROOT, "chroot", root, "env", *settings, "sh", "-c", command, timeout=LONG)


def base(name):
    """Returns a base image's tag. Each version is imported once, to keep Docker's build cache."""
    archive = _archive(name)
    tag = f"{PREFIX}-base:{archive.stem}"
    if not run("docker", "images", "--quiet", tag):
        run("docker", "import", archive, tag, timeout=LONG)
    return tag


def build(target, **arguments):
    flags = [f"--build-arg={name}={value}" for name, value in arguments.items()]
    flags += ["--network=none", f"--target={target}", f"--tag={PREFIX}-{target}"]
    run("docker", "build", *flags, "--file", ROOT / "deploy/Dockerfile", ROOT, timeout=LONG)
    return f"{PREFIX}-{target}"
