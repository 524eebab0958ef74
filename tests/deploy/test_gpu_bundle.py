"""The GPU check's bundle, rehearsed on the CPU from where it was unpacked.

Set GPU_HOST_PYTHON to an interpreter like the GPU host's, with its PyTorch, NumPy and transformers.
The bundle is left in build/gpu-check.tar.gz.
"""

import json
import os
import sys

import pytest
from engine import run
from images import LONG, ROOT

pytestmark = pytest.mark.long

_NEED_A_GPU = {"kernels", "bandwidth"}
_REHEARSED = {"two-ranks", "three-ranks", "other-backends", "staged", "abort", "bad-device"}
_REHEARSED |= {"cpp-client", "findings", "sharded", "recovery", "step-time"}


def test_the_bundle_rehearses_every_group(tmp_path):
    python, archive = os.getenv("GPU_HOST_PYTHON"), ROOT / "build/gpu-check.tar.gz"
    if python is None:
        # This Python's own gradsync would be found first, so only its packages are borrowed.
        run(sys.executable, "-m", "venv", "--without-pip", venv := tmp_path / "venv")
        packages = next(ROOT.glob(".venv/lib/*/site-packages"))
        next(venv.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(str(packages))
        python = venv / "bin/python"
    run(ROOT / "scripts/gpu-check", "--bundle", archive, "--python", python, timeout=LONG)
    run("tar", "-xf", archive, "-C", tmp_path)

    out, env = tmp_path / "out", {"PYTHON": str(python), "CUDA_VISIBLE_DEVICES": ""}
    command = tmp_path / "gradsync-gpu-check/run", "--device=cpu", "--out", out
    output = run(*command, cwd=tmp_path, env=env, timeout=LONG)
    assert "proves nothing about a GPU" in output and "passed" not in output
    summary = json.loads((out / "summary.json").read_text())
    assert summary["verdict"] == "rehearsed"
    assert {(check["group"], check["status"]) for check in summary["checks"]} == {
        *((group, "skipped") for group in _NEED_A_GPU),
        *((group, "ok") for group in _REHEARSED),
    }
    events = json.loads((out / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X" and event["pid"] == 0]
    backward, first_bucket = spans[:2]
    assert backward["name"] == "backward" and 0 < first_bucket["ts"] < backward["dur"]
