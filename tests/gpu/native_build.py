"""Builds, from a checkout, the native programs that the checks and the bundle need."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KERNEL_CHECK = "gradsync_kernel_check"
CLIENT_CHECK = "gradsync_client_check"
COMMIT_FILE = "COMMIT"


class BuildError(RuntimeError):
    pass


def output_of(*words):
    command = list(map(str, words))
    try:
        result = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:
        raise BuildError(f"{command[0]} was not found") from None
    if result.returncode != 0:
        raise BuildError(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def commit():
    if (recorded := ROOT / COMMIT_FILE).exists():
        return recorded.read_text().strip()
    try:
        return output_of("git", "-C", ROOT, "describe", "--always", "--dirty").strip()
    except BuildError:
        return "unknown"


def _build(name, definitions, targets):
    if not (ROOT / "CMakeLists.txt").exists():
        raise BuildError("building needs a checkout of gradsync")
    directory = ROOT / "build" / name
    print(f"Building {', '.join(targets)} in {directory}", flush=True)
    output_of("cmake", "-S", ROOT, "-B", directory, "-GNinja", "-DGRADSYNC_TESTS=ON", *definitions)
    if "GRADSYNC_HAVE_CUDA:INTERNAL=ON" not in (directory / "CMakeCache.txt").read_text():
        raise BuildError("the GPU path cannot be built without nvcc 12 or newer")
    output_of("cmake", "--build", directory, "--target", *targets)
    return directory


def program(name):
    return _build("gpu-check", ["-DGRADSYNC_SERVER=OFF"], [name]) / "bin" / name


def everything_for(python):
    """Returns the build directory. `python` needs its headers, but no packages."""
    executable, version = output_of(
        python, "-c", "import sys; print(sys.executable); print(*sys.version_info[:2], sep='')"
    ).splitlines()
    nanobind = output_of(sys.executable, "-m", "nanobind", "--cmake_dir").strip()
    return _build(
        f"bundle-cp{version}",
        ["-DGRADSYNC_PYTHON=ON", f"-DPython_EXECUTABLE={executable}", f"-Dnanobind_DIR={nanobind}"],
        ["gradsyncd", "gradsyncctl", "_native", KERNEL_CHECK, CLIENT_CHECK],
    )
