"""Builds one manylinux wheel for this Python, and prints its path. scripts/wheel runs this.

    make_wheel.py WORK_FOLDER OUTPUT_FOLDER

The conda environment with the compilers and libraries must be active.
"""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_PLATFORM = "manylinux_2_28_x86_64"
# Code of these packages is compiled into gradsync's own files, so no bundled file reveals them.
_COMPILED_IN = {"cli11", "cuda-cudart-static_linux-64", "libgcc", "xxhash"}
# nanobind contains a hash map whose notice is only at the top of its header.
_NANOBIND_NOTICES = {"LICENSE", "robin_map.h"}
# GCC's runtime libraries come with their exception to the GPL, but only the linker with the GPL.
_HAS_THE_GPL = "ld_impl_linux-64"


def _run(module: str, *arguments: str | Path) -> None:
    """Runs a tool, and shows its output only if it fails."""
    done = subprocess.run(
        [sys.executable, "-m", module, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode != 0:
        sys.exit(done.stdout)


def _stem(library: str) -> str:
    """Returns a library's name without its version, and without the suffix of a bundled copy."""
    return re.sub(r"(-gradsync|-[0-9a-f]{8})?(\.[0-9.]+)?\.so.*", "", Path(library).name)


def _packages_of(libraries: list[Path], prefix: Path) -> list[dict[str, Any]]:
    """Returns conda's records of the packages whose code is in the wheel."""
    records = [json.loads(file.read_text()) for file in prefix.glob("conda-meta/*.json")]
    owners = {
        _stem(file): record["name"]
        for record in records
        for file in record["files"]
        if re.fullmatch(r"lib/[^/]+\.so\.[0-9.]+", file)
    }
    if foreign := [file.name for file in libraries if _stem(file.name) not in owners]:
        sys.exit(f"{', '.join(foreign)} did not come from the conda environment")
    names = _COMPILED_IN | {owners[_stem(file.name)] for file in libraries}
    by_name = {record["name"]: record for record in records}
    return [by_name[name] for name in sorted(names)]


def _collect_notices(packages: list[dict[str, Any]], prefix: Path, folder: Path) -> None:
    """Copies each package's notices to a folder of its name, and lists the packages."""
    nanobind = importlib.metadata.distribution("nanobind")
    in_nanobind = [file for file in nanobind.files or [] if file.name in _NANOBIND_NOTICES]
    notices = {"nanobind": [Path(file.locate()) for file in in_nanobind]}
    lines = [f"nanobind {nanobind.version}: BSD-3-Clause"]
    for package in packages:
        name = package["name"]
        supplied = Path(package["extracted_package_dir"], "info/licenses").rglob("*")
        installed = [prefix / file for file in package["files"] if "share/licenses/" in file]
        notices[name] = [file for file in [*supplied, *installed] if file.is_file()]
        lines.append(f"{name} {package['version']}: {package['license']}")
        # SQLite is in the public domain, which its package calls a blessing.
        if not notices[name] and package["license"] != "blessing":
            sys.exit(f"the package {name} has no licence notice")
    (linker,) = prefix.glob(f"conda-meta/{_HAS_THE_GPL}-*.json")
    linkers_files = json.loads(linker.read_text())["extracted_package_dir"]
    notices["libstdcxx"].append(Path(linkers_files, "info/licenses/COPYING3"))
    for name, files in notices.items():
        if len({file.name for file in files}) < len(files):
            sys.exit(f"two of the notices of {name} have the same name")
        (folder / name).mkdir(parents=True)
        for file in files:
            shutil.copyfile(file, folder / name / file.name)
    heading = "This wheel holds code of these packages. The folders here have their notices.\n\n"
    (folder / "BUNDLED.txt").write_text(heading + "\n".join(sorted(lines)) + "\n")


def _erase_prefix(library: Path, prefix: Path) -> None:
    """Makes the library look for its files in a folder that does not exist and only root can make.

    conda writes the environment's path into libraries. OpenSSL would load a configuration, and so
    code, from that path on the user's machine, where anybody might be able to create it.
    """
    path = os.fsencode(prefix)
    library.write_bytes(library.read_bytes().replace(path, b"/nonexistent".ljust(len(path), b"/")))


def build(work: Path, output: Path) -> Path:
    prefix = Path(os.environ["CONDA_PREFIX"])
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as scratch:
        plain, repaired, unpacked, packed = (Path(scratch, name) for name in "1234")
        options = ["--no-build-isolation", "--no-deps", f"--config-settings=build-dir={work}/cmake"]
        _run("pip", "wheel", *options, "--wheel-dir", plain, ".")
        _run(
            "auditwheel",
            "repair",
            "--plat",
            _PLATFORM,
            "--only-plat",
            "-w",
            repaired,
            *plain.iterdir(),
        )
        _run("wheel", "unpack", "--dest", unpacked, *repaired.iterdir())

        (root,) = unpacked.iterdir()
        libraries = [*root.glob("gradsync/lib/*"), *root.glob("gradsync.libs/*")]
        for library in libraries:
            _erase_prefix(library, prefix)
        (metadata,) = root.glob("*.dist-info")
        _collect_notices(_packages_of(libraries, prefix), prefix, metadata / "licenses")

        packed.mkdir()
        _run("wheel", "pack", "--dest-dir", packed, root)
        (wheel,) = packed.iterdir()
        output.mkdir(exist_ok=True)
        return Path(shutil.move(wheel, output / wheel.name))


if __name__ == "__main__":
    print(build(Path(sys.argv[1]), Path(sys.argv[2])))
