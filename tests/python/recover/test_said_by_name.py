"""What keeps a job from resuming exactly is refused, or gets a warning that names it."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.recovery import Failure, LauncherDouble
from torch import nn
from torch.utils.data import DataLoader

import gradsync
from gradsync._errors import GradsyncError
from gradsync._recover.node import slots
from gradsync._recover.node.keeper import Node


def train(fail_at=None, mistake=""):
    torch.manual_seed(0)
    model = nn.Linear(2, 3 if mistake == "wider" else 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    other = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1)
    notes = {"number": 0}
    state = {"model": model, "optimizer": optimizer, "notes": notes}
    state |= {"count": 3} if mistake == "number" else {"ema": {}} if mistake == "more" else {}
    loop = gradsync.Resumable(**state).loop
    data = [float(n + (mistake == "data")) for n in range(2 if mistake == "shorter" else 12)]
    if mistake == "persistent":
        data = DataLoader(data, num_workers=1, persistent_workers=True)
    items = (
        data
        if mistake == "no loop"
        else (pair[1] for pair in enumerate(loop(data)))
        if mistake == "enumerate"
        else (pair[0] for pair in zip(loop(data), loop(data), strict=True))
        if mistake == "zip"
        else loop(data)
    )
    for value in items:
        if value == fail_at:
            raise Failure
        model(torch.ones(2) * float(value)).sum().backward()
        optimizer.step()
        if mistake == "other optimizer":
            other.step()
        if mistake == "nan" and value == 2:
            model.bias.data[0] = torch.nan
        if mistake == "code" and value == 2:
            notes["number"] = lambda: 0
    return model.bias.tolist()


def after_a_failure(directory):
    launcher = LauncherDouble(directory)
    assert launcher.attempt(train, 5).error == "failed"
    return launcher


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("wider", "weight is float32 [2, 2] in the snapshot, and float32 [3, 2] in this job"),
        ("more", "only this job has ema"),
        ("shorter", "its loop had taken 5 items, but this one has only 2"),
        ("zip", "must nest"),
    ],
)
def test_another_script_is_refused_and_not_restarted(tmp_path, mistake, cause):
    launcher = after_a_failure(tmp_path)
    assert cause in launcher.attempt(train, None, mistake).error
    assert cause in launcher.keeper.objection


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("data", "first batch after resuming is not the one"),
        ("enumerate", "Write state.loop(enumerate(...))"),
        ("other optimizer", "an optimizer (SGD) steps that was not given to Resumable"),
    ],
)
def test_a_resumed_job_warns(tmp_path, mistake, cause):
    attempt = after_a_failure(tmp_path).attempt(train, None, mistake)
    assert not attempt.error and len(attempt.findings) == 2 and cause in attempt.findings[1]


def test_persistent_workers_get_a_warning_on_resuming(tmp_path):
    def watched(*arguments):
        return launcher.attempt(with_loaders_watched, *arguments, "persistent").findings

    launcher = LauncherDouble(tmp_path)
    assert not watched(5)
    assert "persistent workers cannot be saved" in watched(None)[1]


def with_loaders_watched(*arguments):
    from gradsync._compat import torch_private as private
    from gradsync._observe import loaders

    def take(iterator, next_batch):  # gradsync's own hook does this only in a process group.
        for listener in loaders.listeners:
            listener(iterator, None)
        return next_batch()

    private.surround_loaders(lambda _, start: start(), take)
    try:
        return train(*arguments)
    finally:
        for worker in torch.multiprocessing.active_children():
            worker.terminate()


def test_a_job_without_a_loop_is_told_that_nothing_is_saved(tmp_path):
    (finding,) = LauncherDouble(tmp_path).attempt(train, None, "no loop").findings
    assert "nothing to save" in finding


def test_a_script_that_never_reaches_the_saved_loop_has_not_finished(tmp_path):
    launcher = after_a_failure(tmp_path)
    assert not launcher.attempt(train, None, "no loop").error
    launcher.keeper.close(finished=True)
    assert "without reaching the loop" in launcher.keeper.objection
    assert LauncherDouble(tmp_path).attempt(train).value == train()


def test_a_number_cannot_be_registered(tmp_path):
    assert "cannot restore count" in LauncherDouble(tmp_path).attempt(train, None, "number").error


@pytest.mark.parametrize(
    ("mistake", "cause"), [("nan", "model/bias holds NaN"), ("code", "notes/number is a function")]
)
def test_a_bad_state_does_not_replace_a_good_one(tmp_path, mistake, cause):
    launcher = LauncherDouble(tmp_path)
    (finding,) = launcher.attempt(train, 9, mistake).findings
    assert cause in finding
    resumed = launcher.attempt(train)
    assert resumed.value == train() and "resumed from step 2," in resumed.findings[0]


def test_too_little_memory_is_reported_and_training_goes_on(tmp_path, monkeypatch):
    launcher = LauncherDouble(tmp_path)
    free = iter([2**40])  # Enough for the ranks' progress, which is allocated first.
    monkeypatch.setattr(slots, "free_bytes", lambda: next(free, 0))
    attempt = launcher.attempt(train)
    assert attempt.value == train()
    assert len(attempt.findings) == 1 and "too little memory" in attempt.findings[0]


def test_a_full_disk_is_reported_and_memory_still_serves(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("mounting a small file system needs root")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12k", "small", tmp_path], check=True)
    try:
        launcher = LauncherDouble(tmp_path)
        findings = launcher.attempt(train, 5).findings
        launcher.keeper._writer.join()
        assert len(findings) == 1 and "No space left" in findings[0]
        assert launcher.attempt(train).value == train()
        launcher.keeper.close(finished=False)
        assert not list(tmp_path.glob("*/.*"))
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.fixture
def saved(tmp_path):
    """A directory whose job was ended after five steps."""
    after_a_failure(tmp_path / "state").keeper.close(finished=False)
    return tmp_path / "state"


def test_the_files_are_private_pruned_and_open_without_gradsync(saved):
    (snapshot,) = saved.glob("step-*")
    assert snapshot.name.startswith("step-000000005-")
    assert all(path.stat().st_mode & 0o077 == 0 for path in [saved, *saved.rglob("*")])
    assert json.loads((saved / "gradsync.json").read_text())["format"] == 1
    program = (
        "import sys, torch; part = torch.load(sys.argv[1], weights_only=True); "
        "assert 'gradsync' not in sys.modules; "
        "print(part['format'], part['tensors']['model/bias'].shape)"
    )
    said = subprocess.check_output([sys.executable, "-c", program, snapshot / "replicated.pt"])
    assert said == b"1 torch.Size([2])\n"


def test_a_snapshot_of_format_1_still_resumes(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("data") / "format-1.tar.gz", tmp_path)
    resumed = LauncherDouble(tmp_path / "state").attempt(train)
    assert resumed.value == pytest.approx(train()) and len(resumed.findings) == 1


def test_a_snapshot_that_lacks_a_file_is_passed_over(saved):
    (snapshot,) = saved.glob("step-*")
    newer = shutil.copytree(snapshot, saved / "step-000000009-00000000")
    (newer / "rank-0.pt").rename(newer / ".rank-0.pt.1234")
    resumed = LauncherDouble(saved).attempt(train)
    assert resumed.value == train() and "from step 5," in resumed.findings[0]


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("damage", ["one bit", "cut short", "code"])
def test_a_damaged_file_is_named_and_runs_no_code(saved, damage):
    (path,) = saved.glob("*/replicated.pt")
    content = bytearray(path.read_bytes())
    if damage == "code":
        torch.save(Touches(saved / "ran"), path, pickle_module=pickle)
    elif damage == "cut short":
        path.write_bytes(content[:-100])
    else:
        bias = torch.load(path)["tensors"]["model/bias"].numpy().tobytes()
        content[content.index(bias)] ^= 1
        path.write_bytes(content)
    assert f"{path} is damaged" in LauncherDouble(saved).attempt(train).error
    assert not (saved / "ran").exists()


def test_a_live_finished_or_differently_sized_job_is_refused(saved):
    launcher = LauncherDouble(saved)
    with pytest.raises(GradsyncError, match=rf"in use by a live job \(pid {os.getpid()} on "):
        LauncherDouble(saved)
    with pytest.raises(GradsyncError, match="world size 1, and this job's is 2"):
        launcher.keeper.start(Node(0, 1, [0, 1], 2))
    launcher.attempt(train)
    launcher.keeper.close(finished=True)
    with pytest.raises(GradsyncError, match="belongs to a job that has finished"):
        LauncherDouble(saved).attempt(train)
