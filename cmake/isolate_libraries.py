"""Gives an installed gradsync package private copies of its C++ libraries.

    isolate_libraries.py PACKAGE_FOLDER

A training process also loads PyTorch, and often grpcio or grpc_tools. Each has its own protobuf,
Abseil or gRPC, in another version but under the same symbols. The dynamic loader mixes such
symbols, even between libraries that were loaded locally, and the process crashes.

So every C++ library, and the C++ runtime itself, is copied to PACKAGE_FOLDER/lib.
The copies get new names, and so do all their symbols. The effect is that of static linking, for
which neither Debian nor conda-forge has the archives. C libraries stay where they are.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_UNWINDER = "libgcc_s.so.1"
# The newest version of libgcc_s that every manylinux_2_28 system has.
_COMMON_UNWINDER_VERSION = 7
_SYSTEM_FOLDERS = ("/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/")
_LINKERS_SYMBOLS = {"_init", "_fini", "_end", "_edata", "__bss_start"}


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _libraries_of(file: Path) -> dict[str, Path]:
    """Returns the name and the path of each library that loading `file` loads."""
    listing = _output("ldd", file)
    if lost := re.findall(r"(\S+) => not found", listing):
        sys.exit(f"{file.name} needs {', '.join(lost)}, which the dynamic loader does not find")
    return {name: Path(path) for name, path in re.findall(r"(\S+) => (.+) \(0x", listing)}


def _symbols(file: Path, which: str) -> list[tuple[str, str, str]]:
    """Returns the name, the version and nm's type of each of the file's dynamic symbols."""
    listing = _output(os.environ.get("NM", "nm"), "--dynamic", "--format=posix", which, file)
    return re.findall(r"^([^@ ]+)@*(\S*) (\w)", listing, re.MULTILINE)


def _has_cpp_symbols(file: Path) -> bool:
    return any(name.startswith("_Z") for name, _, _ in _symbols(file, "--defined-only"))


def _private_name(library: str) -> str:
    return library.replace(".so", "-gradsync.so", 1)


def _needs_recent_unwinder(file: Path) -> bool:
    """Whether `file` uses arithmetic that only a recent libgcc_s has, as Highway does for float16.

    Such a file gets a copy of libgcc_s. The process still unwinds with the system's, which is
    loaded first. Two unwinders would abort it when a thread is cancelled.
    """
    versions = (version for _, version, _ in _symbols(file, "--undefined-only"))
    majors = [int(found[1]) for version in versions if (found := re.match(r"GCC_(\d+)", version))]
    return max(majors, default=0) > _COMMON_UNWINDER_VERSION


def _rename_versions(file: Path) -> None:
    """Renames the symbol versions that now come from the copies of libstdc++ and libgcc_s.

    auditwheel would take them for demands on the user's system. Lower case keeps their length.
    """

    def renamed(found: re.Match[bytes]) -> bytes:
        is_systems = found[1] == b"GCC" and int(found[2]) <= _COMMON_UNWINDER_VERSION
        return found[0] if is_systems else found[0].lower()

    file.write_bytes(re.sub(rb"\0(GLIBCXX|CXXABI|GCC)_(\d+)\.", renamed, file.read_bytes()))


def isolate(package: Path) -> None:
    """Copies the libraries, and rewrites the copies and the package's programs to use them."""
    programs = [*package.glob("_native*.so"), *package.glob("bin/*")]
    found = {name: path for file in programs for name, path in _libraries_of(file).items()}
    in_cpp = {name for name, path in found.items() if _has_cpp_symbols(path)}
    private = {
        name: path
        for name, path in found.items()
        if name in in_cpp or not in_cpp.isdisjoint(_libraries_of(path))
    }
    folder = package / "lib"
    folder.mkdir()

    def copy(name: str) -> Path:
        file = Path(shutil.copyfile(found[name], folder / _private_name(name)))
        _output(os.environ.get("STRIP", "strip"), "--strip-debug", file)
        _output("patchelf", "--set-soname", file.name, file)
        return file

    files = [*programs, *map(copy, private)]
    with_own_unwinder = [file for file in files if _needs_recent_unwinder(file)]
    if with_own_unwinder:
        unwinder = copy(_UNWINDER)
        _output("patchelf", "--remove-rpath", unwinder)
        _rename_versions(unwinder)
    # Symbols of type A name versions, and not code or data.
    symbols = {
        name
        for path in private.values()
        for name, _, kind in _symbols(path, "--defined-only")
        if kind != "A" and name not in _LINKERS_SYMBOLS
    }
    elsewhere = {
        os.path.normpath(path.parent)
        for name, path in found.items()
        if name not in private and not str(path).startswith(_SYSTEM_FOLDERS)
    }

    with tempfile.NamedTemporaryFile("w") as renames:
        renames.writelines(f"{name} gradsync.{name}\n" for name in symbols)
        renames.flush()

        def rewrite(file: Path) -> None:
            copied = [*private, _UNWINDER] if file in with_own_unwinder else private
            flags = [flag for n in copied for flag in ("--replace-needed", n, _private_name(n))]
            search = [f"$ORIGIN/{os.path.relpath(folder, file.parent)}", *sorted(elsewhere)]
            _output("patchelf", *flags, file)
            _output("patchelf", "--force-rpath", "--set-rpath", ":".join(search), file)
            _output("patchelf", "--rename-dynamic-symbols", renames.name, file)
            _rename_versions(file)

        with ThreadPoolExecutor() as pool:
            list(pool.map(rewrite, files))


if __name__ == "__main__":
    isolate(Path(sys.argv[1]))
