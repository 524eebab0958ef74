"""Packs gradsync and its checks for a GPU host that has PyTorch, but no network and no gRPC."""

import importlib.metadata
import os
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import native_build
from native_build import ROOT, BuildError, output_of

LIMIT_MIB = 60
TOP = "gradsync-gpu-check"
_MIB = 1024 * 1024

# A process can hold only one of each of these. NCCL and the driver are loaded at run time.
_FROM_THE_HOST = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+))\.so")


def write(archive, python):
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # For patchelf.
    if not archive.parent.is_dir():
        raise BuildError(f"{archive.parent} is not a directory")
    built = native_build.everything_for(python)
    with tempfile.TemporaryDirectory() as scratch:
        top, draft = Path(scratch).resolve() / TOP, Path(scratch, "draft")
        _copy_sources(top)
        _relocate(_copy_binaries(built, top), top / "lib")
        with tarfile.open(draft, "w:gz") as tar:
            tar.add(top, TOP, filter=_anonymous)
        size = draft.stat().st_size / _MIB
        if size >= LIMIT_MIB:
            raise BuildError(f"the bundle is {size:.1f} MiB, and must be under {LIMIT_MIB}")
        shutil.copyfile(draft, archive)
    print(f"Wrote {archive}, {size:.1f} MiB. Unpack it on the GPU host, and start {TOP}/run.")


def _anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def _copy_sources(top):
    places = {
        "client/python/gradsync": "python/gradsync",
        "bench": "bench",
        "tests/gpu": "tests/gpu",
    }
    for source, place in places.items():
        shutil.copytree(ROOT / source, top / place, ignore=shutil.ignore_patterns("__pycache__"))
    (top / "tests/gpu/run-bundle").rename(top / "run")
    shutil.copy(ROOT / "docs/gpu-check.md", top / "README.md")
    (top / native_build.COMMIT_FILE).write_text(native_build.commit() + "\n")
    version = importlib.metadata.version("gradsync")
    metadata = top / f"python/gradsync-{version}.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Metadata-Version: 2.1\nName: gradsync\nVersion: {version}\n")


def _copy_binaries(built, top):
    """Installs the native module and the programs under `top`, and returns their paths."""
    output_of("cmake", "--install", built, "--strip", "--prefix", top / "python")
    package = top / "python/gradsync"
    checks = [top / "bin" / name for name in (native_build.KERNEL_CHECK, native_build.CLIENT_CHECK)]
    (top / "bin").mkdir()
    for check in checks:
        output_of("strip", "-o", check, built / "bin" / check.name)
    return [*package.glob("_native.*.so"), *package.glob("bin/*"), *package.glob("lib/*"), *checks]


def _libraries_of(binary):
    """Returns the libraries that `binary` loads, and that neither the bundle nor the host has."""
    libraries = {}
    for name, path in re.findall(
        r"^\s*(\S+) => (.*?)(?: \(0x\w+\))?$", output_of("ldd", binary), re.M
    ):
        if path == "not found":
            raise BuildError(f"{binary.name} needs {name}, which was not found")
        if not _FROM_THE_HOST.match(name) and "-gradsync.so" not in name:
            libraries[name] = Path(path).resolve()
    return libraries


def _relocate(binaries, lib):
    """Makes `binaries` use copies in `lib` of the libraries that they need.

    The loader shares a library by its name. So the copies get names of their own, and neither
    stand in for the ones that PyTorch, grpcio or Python load, nor give way to them.
    """
    originals = {name: path for each in binaries for name, path in _libraries_of(each).items()}
    renamed = {name: name.replace(".so", "-gradsync.so", 1) for name in originals}
    lib.mkdir()
    for name, path in originals.items():
        shutil.copyfile(path, lib / renamed[name])
        output_of("patchelf", "--set-soname", renamed[name], lib / renamed[name])
    for each in [*binaries, *lib.iterdir()]:
        needed = [n for n in output_of("patchelf", "--print-needed", each).split() if n in renamed]
        if needed:
            changes = [
                word for name in needed for word in ("--replace-needed", name, renamed[name])
            ]
            output_of("patchelf", *changes, each)
            run_path = f"$ORIGIN/{os.path.relpath(lib, each.parent)}"
            output_of("patchelf", "--force-rpath", "--add-rpath", run_path, each)
    for each in binaries:
        if outside := [str(path) for path in _libraries_of(each).values()]:
            raise BuildError(f"{each.name} still loads {', '.join(outside)}")
