"""What a build says when libraries are missing."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[3]


def test_one_message_names_all_that_is_missing_and_the_commands_that_install_it(tmp_path):
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ["absl", "spdlog", "hwy"]]
    command = ["cmake", "-S", ROOT, "-B", tmp_path, "-GNinja", "-DGLOO_LIBRARY=OFF", *hidden]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode != 0 and result.stderr.count("CMake Error") == 1, result.stderr
    lines = [line.strip() for line in result.stderr.splitlines()]
    lacking = "Abseil, spdlog, Highway, Gloo"
    assert f"Building gradsync needs what this machine lacks: {lacking}." in lines
    debian = (ROOT / "requirements/debian.txt").read_text().splitlines()[1:]
    assert " ".join(["sudo apt-get install", *debian]) in lines
    (conda,) = [line.split() for line in lines if line.startswith("conda install ")]
    assert {"cmake", "libabseil", "spdlog", "libhwy", "gxx_linux-64=14"} <= set(conda)
