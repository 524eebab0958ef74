"""A root file system like Rocky 8's, with glibc 2.28 and the C++ runtime of GCC 8.

The C library is AlmaLinux 8's, from conda-forge's sysroot. The Python is conda-forge's, and its own
newer C++ runtime is removed. PyTorch and the other packages are borrowed from this Python.
"""

import shutil
import sys
import sysconfig

from engine import run
from images import LONG

USER = 1234

# Runs in mount and network namespaces of its own. $0 is the root, and $1 the borrowed packages.
_ENTER = f"""
ip link set lo up && mount -t proc none "$0/proc" && mount --rbind /dev "$0/dev" &&
mount --rbind /sys "$0/sys" && mount --bind -o ro "$1" "$0/borrowed" && shift &&
exec chroot --userspec={USER}:{USER} "$0" /bin/env -i -C /home HOME=/home OMP_NUM_THREADS=1 \
  PATH=/home/venv/bin:/bin "$@"
"""


def _conda(prefix, *words):
    channel = "--override-channels", "--channel=conda-forge"
    run(
        "micromamba",
        "create",
        "--yes",
        "--always-copy",
        "-p",
        prefix,
        *channel,
        *words,
        timeout=LONG,
    )


def make(root):
    """Fills the folder `root`, and returns the words that run a command there, as a plain user."""
    old, python = root / "opt/old", root / "opt/python"
    runtime = "libstdcxx-ng=8.5", "libgcc-ng=8.5", "libzlib=1.2.11"
    _conda(old, "--no-deps", "sysroot_linux-64=2.28", "bash", "coreutils", *runtime)
    _conda(python, "--relocate-prefix=/opt/python", "python={}.{}".format(*sys.version_info))
    shutil.copytree(old / "x86_64-conda-linux-gnu/sysroot/lib64", root / "lib64", symlinks=True)
    for name in ["libstdc++.so.6", "libgcc_s.so.1", "libz.so.1"]:
        shutil.copy(old / "lib" / name, root / "lib64")
    for newer in [*python.glob("lib/libstdc++*"), *python.glob("lib/libgcc_s*")]:
        newer.unlink()
    for folder in ["bin", "borrowed", "dev", "etc", "home", "proc", "sys", "tmp"]:
        (root / folder).mkdir()
    shutil.copy(old / "bin/env", root / "bin")
    shutil.copy(old / "bin/bash", root / "bin/sh")
    for needed in [*python.glob("lib/libtinfo*.so*"), *python.glob("lib/libreadline.so*")]:
        shutil.copy(needed, root / "lib64")  # For the shell.
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
    (root / "etc/passwd").write_text(f"user:x:{USER}:{USER}::/home:/bin/sh\n")
    (root / "tmp").chmod(0o1777)
    shutil.chown(root / "home", USER, USER)
    root.chmod(0o755)
    return ["unshare", "--mount", "--net", "sh", "-c", _ENTER, root, sysconfig.get_path("purelib")]
