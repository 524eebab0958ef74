"""scripts/check_includes.py, which `scripts/lint` runs, on small trees of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "scripts" / "check_includes.py"
RULES = "[low]\nincludes =\n[high]\nincludes = low\n"
TREE = {"low/a.h": '#include "absl/status/status.h"\n', "high/b.h": '#include "low/a.h"\n'}


def check(directory, rules, files):
    for name, text in {"folders.ini": rules, **files}.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text)
    command = [sys.executable, SCRIPT, "folders.ini", *files]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


def test_includes_that_the_rules_allow_pass(tmp_path):
    result = check(tmp_path, RULES, TREE)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("rules", "files", "problem"),
    [
        (RULES, {"low/c.cc": '#include "high/b.h"\n'}, "low may not include high"),
        (RULES, {"new/c.cc": ""}, "new/c.cc: its folder is not listed"),
        (RULES.replace("includes =\n", "includes = high\n"), {}, "[low] includes high, which"),
    ],
)
def test_a_forbidden_include_an_unlisted_folder_and_a_cycle_fail(tmp_path, rules, files, problem):
    result = check(tmp_path, rules, TREE | files)
    assert result.returncode == 1 and problem in result.stderr
