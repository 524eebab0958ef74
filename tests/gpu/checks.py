"""The groups of checks. Each runs its programs, and calls `record(name, status, detail)`."""

import json
import re
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch.distributed as dist

import notes
from cases import FOR_EACH_BACKEND, cases_for

HERE = Path(__file__).resolve().parent
_SECONDS_TO_RAISE = 5
# Speeds are figures. They fail a check only if they are so bad that something must be broken.
_LEAST_BANDWIDTH = 0.25
_MOST_STEP_RATIO = 2


@dataclass(frozen=True)
class Setting:
    device: str
    out: Path
    kernel_check: Path | None
    client_check: Path | None
    seconds_per_case: float

    @property
    def backend(self):
        return "nccl" if self.device == "cuda" else "gloo"


def _gradsync_run(runner, ranks, script, *arguments, options=()):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [sys.executable, "-m", "gradsync", "run", f"--nproc-per-node={ranks}", *rendezvous]
    return runner.run(*launcher, *options, HERE / script, *arguments)


def _judge(record, name, problem, detail=""):
    record(name, "failed" if problem else "ok", problem or detail)


def kernels(setting, runner, scratch, record):
    name = "pack and unpack match the CPU reference"
    if setting.kernel_check is None:
        record(name, "skipped", "needs a GPU")
    elif not setting.kernel_check.is_file():
        record(name, "failed", f"there is no {setting.kernel_check}")
    elif (ending := runner.run(setting.kernel_check.resolve())).code == 77:
        record(name, "skipped", ending.last_line().removeprefix("skipped: "))
    else:
        _judge(record, name, ending.problem(), ending.last_line().removeprefix("passed: "))


def bandwidth(setting, runner, scratch, record):
    if setting.kernel_check is None:
        record("pack and unpack", "skipped", "needs a GPU")
        return
    ending = runner.run(setting.kernel_check.resolve(), "--bandwidth")
    if problem := ending.problem():
        record("pack and unpack", "skipped" if ending.code == 77 else "failed", problem)
        return
    rates = json.loads(ending.last_line())
    copy = rates.pop("copy")
    for name, rate in rates.items():
        detail = f"{rate / copy:.0%} of a device copy's {copy / 1e9:.0f} GB/s"
        record(name, "ok" if rate >= _LEAST_BANDWIDTH * copy else "failed", detail)


def gradients(ranks, setting, runner, scratch, record, backend=None, cases=None):
    """One job runs the cases in turn. A failure ends it, so another takes up the rest."""
    backend = backend or setting.backend
    pending = [case for case in cases_for(backend) if cases is None or case in cases]
    while pending and runner.has_time():
        arguments = setting.device, backend, scratch, setting.seconds_per_case
        ending = _gradsync_run(runner, ranks, "gradient_rank.py", *arguments, *pending)
        finished, pending = _split_at_first_unfinished(pending, scratch, ranks)
        for case in finished:
            record(case, "ok", notes.read(scratch, f"done-{case}")[0]["detail"])
        if not pending:
            alarms = [line for line in ending.output.splitlines() if "[gradsync]" in line]
            _judge(record, "quiet and clean exit", ending.problem() or "".join(alarms[:1]))
        elif not notes.read(scratch, f"began-{pending[0]}"):
            record("start", "failed", ending.problem() or "the ranks ran no case")
            break
        else:
            case = pending.pop(0)
            errors = sorted(notes.read(scratch, f"error-{case}").values(), key=lambda e: e["at"])
            hung = "hung; the log has the stacks" if "\nTimeout (" in ending.output else ""
            record(case, "failed", errors[0]["error"] if errors else hung or ending.problem())
    for case in pending:
        record(case, "failed", "not run")


def other_backends(setting, runner, scratch, record):
    """PyTorch 2.11 has only the old NCCL process group. 2.16 has the new one, under three names."""
    names = ["gloo"]
    if setting.device == "cuda":
        names = list(filter(dist.is_backend_available, ["nccl2", "nccl-lazy", "nccl-legacy"]))
    for name in names:
        (own := scratch / name).mkdir()

        def record_as(case, *result, name=name):
            record(f"{name}, {case}", *result)

        gradients(2, setting, runner, own, record_as, name, FOR_EACH_BACKEND)
    if not names:
        record("other names of NCCL", "ok", "this PyTorch has none")


def _split_at_first_unfinished(cases, scratch, ranks):
    unfinished = (i for i, c in enumerate(cases) if len(notes.read(scratch, f"done-{c}")) < ranks)
    position = next(unfinished, len(cases))
    return cases[:position], cases[position:]


def abort(setting, runner, scratch, record):
    for moment in ("backward", "update"):
        (own := scratch / moment).mkdir()

        def record_as(name, *result, moment=moment):
            record(f"in {moment}, {name}", *result)

        _kill_a_rank(moment, setting, runner, own, record_as)


def _kill_a_rank(moment, setting, runner, scratch, record):
    survivors, victim = [0, 1], 2
    arguments = setting.device, setting.backend, scratch, moment
    ending = _gradsync_run(runner, 3, "abort_rank.py", *arguments)
    if not (killed := notes.read(scratch, "killed").get(victim)):
        record("a rank is killed", "failed", ending.problem() or "none was")
        return

    def judge_survivors(name, topic, wanted):
        told = notes.read(scratch, topic)
        for rank in survivors:
            if rank not in told or not wanted.items() <= told[rank].items():
                record(name, "failed", f"rank {rank} reported {told.get(rank, 'nothing')}")
                return
        delay = max(told[rank]["at"] for rank in survivors) - killed["at"]
        record(name, "ok" if delay <= _SECONDS_TO_RAISE else "failed", f"after {delay:.2f} s")

    named = {"type": "RankDiedError", "ranks": [victim]}
    judge_survivors("survivors raise RankDiedError", "raised", named)
    # Only a GPU can have an update queued behind a collective that never completes.
    is_trusted = moment == "backward" or setting.device == "cpu"
    judge_survivors("the error says what can be trusted", "raised", {"trusted": is_trusted})
    judge_survivors("their device's work ends", "drained", {"is_intact": True})
    stopped = ending.code == 1 and "stopped (rank-died)" in ending.output
    _judge(record, "the launcher says why", "" if stopped else ending.problem() or "it succeeded")
    leftovers = "the launcher" if ending.code is None else ", ".join(ending.leftovers)
    _judge(record, "nothing is left running", leftovers)


def bad_device(setting, runner, scratch, record):
    ending = _gradsync_run(runner, 2, "bad_device_rank.py", setting.device)
    wanted = "is on the same GPU as rank 0" if setting.device == "cuda" else "it sees 0 GPUs"
    is_named = "error (bad-device)" in ending.output and wanted in ending.output
    _judge(record, "the cause is named", "" if is_named else ending.problem() or "it succeeded")


def cpp_client(setting, runner, scratch, record):
    for transport in ["nccl", "staged"] if setting.device == "cuda" else ["cpu"]:
        for mode, name, ranks_ok in [("train", "trains", 3), ("die", "survives a death", 2)]:
            arguments = setting.device, setting.client_check, transport, mode
            ending = _gradsync_run(runner, 3, "client_rank.py", *arguments)
            said = [line for line in ending.output.splitlines() if "client check: " in line]
            is_right = said == ["client check: OK"] * ranks_ok and not ending.leftovers
            is_right &= ending.code == (0 if mode == "train" else 1)
            _judge(record, f"{transport} {name}", "" if is_right else f"{said} {ending.problem()}")


def findings(setting, runner, scratch, record):
    script = "findings_rank.py", setting.device, setting.backend, scratch
    ending = _gradsync_run(runner, 2, *script, "skips")
    strided = [note["right"] for note in notes.read(scratch, "strided").values()]
    problem = "" if strided == [True, True] else f"right on each rank: {strided}"
    _judge(record, "strided collectives", problem)
    wanted = {
        "non-finite": "in step 5 ",
        "straggler": "forward phase",
        "replica-drift": "200 steps",
    }
    for kind, phrase in wanted.items():
        if not (found := notes.read(scratch, kind).get(0)):
            record(kind, "failed", f"not found; {ending.problem() or 'the job succeeded'}")
        else:
            is_right = found["ranks"] == [1] and phrase in found["summary"]
            record(kind, "ok" if is_right else "failed", found["summary"])

    output = _gradsync_run(runner, 2, *script, "applies").output
    stopped = "stopped (non-finite): rank 1 " in output and "in step 5 " in output
    _judge(record, "an applied NaN stops the job", "" if stopped else output[-300:])


def sharded(setting, runner, scratch, record):
    for fault, name, wanted in [
        ("healthy", "no finding and no device sync", ["150 steps on 2 ranks under FSDP2"]),
        ("slow", "a slow GPU", ["(straggler): rank 1 ", "in the forward phase"]),
        ("nan", "the origin of a NaN", ["error (non-finite): rank 1 ", "in step 5 "]),
        ("routing", "different experts", ["error (missing-gradient)", "experts.1.weight"]),
    ]:
        ending = _gradsync_run(runner, 2, "sharded_rank.py", setting.device, setting.backend, fault)
        is_right = all(phrase in ending.output for phrase in wanted)
        is_right &= fault != "healthy" or "[gradsync]" not in ending.output
        _judge(record, name, "" if is_right else ending.output[-300:] or "no output")


def recovery(setting, runner, scratch, record):
    script = HERE / "recovery_rank.py", setting.device, setting.backend, scratch
    calm = _gradsync_run(runner, 3, *script, "calm")
    options = ["--recover", scratch / "state"]
    killed = _gradsync_run(runner, 3, *script, "killed", options=options)
    said = "".join(re.findall(r"the job resumed from step 1[5-7],.*", killed.output))
    problem = killed.problem() or ("" if said else "it did not resume from just before the kill")
    _judge(record, "a killed job goes on", problem, said)
    before, after = notes.read(scratch, "calm"), notes.read(scratch, "killed")
    states = [{rank: note["state"] for rank, note in each.items()} for each in (before, after)]
    is_same = len(after) == 3 and states[0] == states[1]
    _judge(record, "to the same bits", "" if is_same else calm.problem() or "the states differ")
    if setting.device == "cuda":
        is_pinned = after and all(note["is_pinned"] for note in after.values())
        _judge(record, "through pinned memory", "" if is_pinned else "the memory is pageable")


def step_time(setting, runner, scratch, record):
    path = setting.out / "step-time.json"
    brief = ["--steps=3", "--model=distilbert-1-layer", "--no-tuning"]
    size = ["--steps=30"] if setting.device == "cuda" else brief
    ending = runner.run(
        sys.executable,
        HERE.parents[1] / "bench" / "step_time.py",
        f"--device={setting.device}",
        f"--json={path}",
        f"--trace={setting.out / 'trace.json'}",
        *size,
    )
    if problem := ending.problem():
        record("gradients agree with DDP's", "failed", problem)
        return
    figures = json.loads(path.read_text())
    times = [f"{name} {s * 1e3:.1f} ms" for name, s in figures["median_seconds"].items()]
    record("gradients agree with DDP's", "ok", ", ".join(times))
    if setting.device == "cuda":
        ratio = figures["gradsync_over_ddp"]
        detail = f"{ratio:.3f} of its time with {figures['ddp_options']}"
        record("a step beside DDP's", "ok" if ratio <= _MOST_STEP_RATIO else "failed", detail)
    early = figures["buckets_during_backward"]
    count = f"{early} of {figures['buckets']}"
    record("buckets leave during backward", "ok" if early else "failed", count)


GROUPS = {
    "kernels": kernels,
    "bandwidth": bandwidth,
    "two-ranks": partial(gradients, 2),
    "three-ranks": partial(gradients, 3),
    "other-backends": other_backends,
    "staged": partial(gradients, 2, backend="gloo"),
    "abort": abort,
    "bad-device": bad_device,
    "cpp-client": cpp_client,
    "findings": findings,
    "sharded": sharded,
    "recovery": recovery,
    "step-time": step_time,
}
