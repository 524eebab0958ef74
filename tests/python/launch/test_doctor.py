"""`gradsync doctor`."""

import re

from support.harness import BIN, Command, free_port


def doctor(**env):
    command = Command(BIN / "gradsync", "doctor", env={"CUDA_VISIBLE_DEVICES": "", **env}).wait()
    outcomes = re.findall(r"^(ok|warning|FAILED|skipped) +(\S+)", command.output, re.MULTILINE)
    return command, {name: outcome for outcome, name in outcomes}


def test_healthy_machine():
    command, outcomes = doctor()
    assert command.code == 0, command.output
    assert len(outcomes) == 8 and "FAILED" not in outcomes.values()
    assert "two ranks averaged" in command.output.splitlines()[-1]


def test_each_failure_comes_with_its_remedy():
    address = f"127.0.0.1:{free_port()}"
    command, outcomes = doctor(
        GRADSYNC_TIMEOUT="soon", GLOO_SOCKET_IFNAME="wire9", GRADSYNC_COORDINATOR=address
    )
    assert command.code == 1 and outcomes["All-reduce"] == "skipped"
    for name, cause, remedy in [
        ("Settings", "GRADSYNC_TIMEOUT", "unset it"),
        ("Network", "wire9", "one of .*lo"),
        ("Coordinator", address, "Start gradsyncd"),
    ]:
        assert re.search(rf"FAILED +{name} .*{cause}(.*\n +)+.*{remedy}", command.output), name


def test_failure_of_the_job_itself_is_quoted():
    command, outcomes = doctor(GLOO_DEVICE_TRANSPORT="pigeon")
    assert command.code == 1 and outcomes["All-reduce"] == "FAILED", command.output
    assert "unsupported gloo device" in command.output and "NCCL_DEBUG=INFO" in command.output


def test_broken_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libtorch.so: no such file')")
    command, outcomes = doctor(PYTHONPATH=str(tmp_path))
    assert command.code == 1 and "libtorch.so" in command.output and "pip install" in command.output
    assert (outcomes["PyTorch"], outcomes["gradsync"], outcomes["GPUs"]) == (
        "FAILED",
        "ok",
        "skipped",
    )
