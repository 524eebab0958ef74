"""scripts/gpu-check, as far as it goes without a GPU."""

import json
from pathlib import Path

from support.harness import Command

GPU_CHECK = Path(__file__).parents[3] / "scripts" / "gpu-check"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def gpu_check(out, *arguments, patience=180):
    command = Command(GPU_CHECK, "--out", out, *arguments, env=NO_GPU).wait(patience)
    return command, json.loads((out / "summary.json").read_text())


def test_without_a_gpu_it_is_skipped_and_not_passed(tmp_path):
    command, summary = gpu_check(tmp_path)
    assert command.code == 77, command.output
    assert "skipped" in command.output and "passed" not in command.output
    assert summary["verdict"] == "skipped" and summary["checks"] == []


def test_it_goes_on_after_a_failure_and_keeps_to_its_time_limit(tmp_path):
    wrong_kernels = tmp_path / "kernel_check"
    wrong_kernels.write_text("#!/bin/sh\necho 'element 3 differs'\nexit 1\n")
    wrong_kernels.chmod(0o755)
    groups = "--only=kernels", "--only=abort"
    # No launcher starts three ranks and trains in the time that is left.
    command, summary = gpu_check(
        tmp_path, "--device=cpu", "--kernel-check", wrong_kernels, *groups, "--time-limit=1"
    )
    assert command.code == 1 and summary["verdict"] == "failed", command.output
    assert [(check["status"], check["detail"]) for check in summary["checks"]] == [
        ("failed", "exit status 1: element 3 differs"),
        ("failed", "ran out of time"),
        ("failed", "ran out of time"),
    ]


def test_its_gradient_cases_hold_on_cpu(tmp_path):
    command, summary = gpu_check(tmp_path, "--device=cpu", "--only=two-ranks", patience=600)
    assert command.code == 0 and summary["verdict"] == "rehearsed", command.output
    assert any("new plan" in check["detail"] for check in summary["checks"])
