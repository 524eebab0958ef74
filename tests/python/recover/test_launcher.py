"""The launcher's part in recovery: signals, lost nodes, repeated failures, and its reports."""

import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from support.harness import free_port, launch, marked_processes, reports, wait_for, write_script
from support.recovery import EVERY_STEP, outcome, resumed_steps, start

SCRIPT = """
import os, signal, sys, time, torch, torch.distributed as dist, gradsync
from pathlib import Path

dist.init_process_group("gloo")
rank, generation = dist.get_rank(), int(os.environ["GRADSYNC_GENERATION"])
here = Path(__file__).parent
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
state = gradsync.Resumable(model=model, optimizer=optimizer)
for step in state.loop(range({steps})):
    {body}
    model(torch.randn(2)).sum().backward()
    optimizer.step()
"""


def run(tmp_path, body, *options, steps=10, env=None):
    script = write_script(tmp_path, SCRIPT.format(body=body, steps=steps))
    options = ["--recover", tmp_path / "state", *options]
    return launch(script, options=options, env={**EVERY_STEP, **(env or {})})


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    out = tmp_path_factory.mktemp("calm")
    start("plain", out, 20).succeed()
    return outcome(out)


def test_sigterm_saves_the_newest_snapshot_although_the_ranks_hang(tmp_path, calm):
    # The variable does what the flag does.
    env = {"GRADSYNC_RECOVER": str(tmp_path / "state")}
    job = start("plain", tmp_path, 20, env=env | {"HANG_AT": "13"})
    wait_for(lambda: len(list(tmp_path.glob("hangs*"))) == 2)
    job.process.terminate()
    assert job.wait().code != 0
    again = start("plain", tmp_path, 20, env=env).wait()
    assert resumed_steps(again.output) == [13] and outcome(tmp_path) == calm, again.output
    refused = start("plain", tmp_path, 20, env=env).wait()
    assert refused.code == 1 and "belongs to a job that has finished" in refused.output


def test_a_frozen_rank_is_named_and_the_resumption_is_recorded(tmp_path, daemon):
    body = (
        "if (rank, step, generation) == (1, 4, 0): os.kill(os.getpid(), signal.SIGSTOP)\n"
        "    while step == 9 and not (here / 'go').exists(): time.sleep(0.05)"
    )
    job = run(tmp_path, body, env=daemon.env | {"GRADSYNC_SILENCE_TIMEOUT": "5"})
    (live,) = wait_for(lambda: [each for each in daemon.jobs() if "resumed_step" in each])
    labels = f'{{id="{live["id"]}",name="{live["name"]}"}}'
    assert daemon.metric(f"job_resumed_step{labels}") == 4
    assert daemon.metric(f"job_lost_seconds{labels}") == int(live["lost_ms"]) / 1000 > 0
    (tmp_path / "go").touch()
    assert job.wait().code == 0 and "error (rank-silent): " in job.output, job.output
    (line,) = [line for line in reports(job.output) if "(recovery)" in line]
    (finding,) = [each for each in daemon.findings(live["id"]) if each["kind"] == "recovery"]
    assert line.endswith(finding["summary"]) and "s to restore" in line


def test_a_failure_that_repeats_is_not_retried_and_an_unseen_loader_is_named(tmp_path):
    body = (
        "batches = globals().get('batches') or iter(torch.utils.data.DataLoader(range(99)))\n"
        "    assert next(batches) is not None and (rank, step) != (1, 4)"
    )
    job = run(tmp_path, body).wait()
    assert job.output.count("a DataLoader that loop() does not see") == 1
    assert job.code == 1 and resumed_steps(job.output) == [4], job.output
    assert "the same failure came twice after step 4" in job.output


def test_uneven_inputs_resume_from_the_end_of_an_epoch(tmp_path):
    source = SCRIPT.format(steps=4, body="pass").rpartition("    pass")[0] + (
        "    if (rank, step, generation) == (1, 2, 0): os.kill(os.getpid(), signal.SIGKILL)\n"
        "    with model.join():\n"
        "        for _ in state.loop(range(2 + rank)):\n"
        "            model(torch.randn(2)).sum().backward()\n"
        "            optimizer.step()\n"
    )
    options = ["--recover", tmp_path / "state"]
    job = launch(write_script(tmp_path, source), options=options, env=EVERY_STEP).wait()
    assert job.code == 0 and resumed_steps(job.output) == [6], job.output


def test_drifted_weights_do_not_replace_a_good_snapshot(tmp_path):
    body = "if (rank, step, generation) == (1, 4, 0): model.module.bias.data += 1"
    job = run(tmp_path, body, steps=400).wait()
    assert job.code == 0 and resumed_steps(job.output) == [4], job.output
    assert "error (replica-drift)" in job.output and "model/module.bias differs" in job.output


def test_a_restart_takes_standby_processes_and_an_operators_stop_is_final(tmp_path, daemon):
    body = (
        "(here / f'{generation}-{rank}-{os.getpid()}').touch()\n"
        "    if rank == 1 and generation == 0 and (here / 'die').exists(): os._exit(3)"
    )
    job = run(tmp_path, body, steps=10**9, env=daemon.env)

    def standbys():
        found = []
        for pid in marked_processes(job.mark):
            with suppress(OSError):
                if b"_GRADSYNC_STANDBY=" in Path(f"/proc/{pid}/environ").read_bytes():
                    found.append(pid)
        return found if len(found) == 2 else None

    waiting = wait_for(standbys)
    (tmp_path / "die").touch()
    wait_for(lambda: len(list(tmp_path.glob("1-*"))) == 2)
    assert {int(path.name.split("-")[2]) for path in tmp_path.glob("1-*")} == set(waiting)
    (live,) = [each for each in daemon.jobs() if each["live"] and each["generation"] == 1]
    daemon.ctl("abort", live["id"])
    assert job.wait().code == 1 and "so it is not restarted" in job.output, job.output
    assert not list(tmp_path.glob("2-*"))


@pytest.mark.parametrize("shard_floats", [1, 10**7], ids=["replicated", "sharded"])
def test_a_new_node_takes_the_place_of_a_lost_one(tmp_path, calm, shard_floats):
    port, is_sharded = free_port(), shard_floats > 1

    def node(index, **env):
        # Without a shard, the nodes share no directory, so the state can come only from memory.
        directory = tmp_path / ("state" if is_sharded else f"state{index}")
        options = "--nnodes", 2, "--node-rank", index, "--master-addr=127.0.0.1"
        options += "--master-port", port, "--recover", directory
        env.update(SHARD_FLOATS=str(shard_floats), GRADSYNC_SILENCE_TIMEOUT="5")
        return start("plain", tmp_path, 20, *options, ranks=1, env=env)

    first, second = node(0), node(1, HANG_AT="13")
    wait_for(lambda: (tmp_path / "hangs1").exists() and list(tmp_path.glob("state*/*/rank-1.pt")))
    if is_sharded:
        wait_for(lambda: any(len(list(f.glob("*.pt"))) == 3 for f in tmp_path.glob("state/step*")))
    for number in signal.SIGSTOP, signal.SIGKILL:
        for pid in marked_processes(second.mark):
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        # A host that has lost its power closes no connection.
        wait_for(lambda: is_sharded or "error (rank-silent)" in first.output_so_far())
    second.wait()
    shutil.rmtree(tmp_path / "state1", ignore_errors=True)
    replacement = node(1)
    assert replacement.wait().code == first.wait().code == 0, first.output + replacement.output
    (step,) = resumed_steps(first.output)
    assert outcome(tmp_path) == calm and (0 < step <= 13 if is_sharded else step == 13)
