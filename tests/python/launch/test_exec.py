"""`gradsync exec` and `gradsync.install()`. tests/python/launchers has the slower launchers."""

import json
import os
import signal
import sys
from unittest.mock import patch

import pytest
import torch
from support.foreign import EXEC, JOB, assert_blames, job, meeting
from support.foreign_job import STEPS, assert_trained
from support.harness import (
    BIN,
    Command,
    gradsyncctl,
    on_ranks,
    reports,
    wait_for,
    write_script,
)

import gradsync


def test_stock_ddp_refuses_the_model(tmp_path):
    ended = Command(*EXEC, "--", *job("spawn", tmp_path), env=meeting(GRADSYNC_DISABLE="1")).wait()
    assert ended.code == 1 and "Expected to have finished reduction" in ended.output


def test_spawned_ranks_train_as_one_job(tmp_path):
    history = {"GRADSYNC_HISTORY": str(tmp_path / "history")}
    env = meeting(START_METHOD="spawn", **history)
    output = Command(*EXEC, "--", *job("spawn", tmp_path), env=env).succeed()
    assert_trained(tmp_path)
    assert f"took {STEPS} steps on 2 ranks; 1 parameter never trained: layers.2" in output
    listed = json.loads(gradsyncctl("jobs", "--json", env=history).stdout)["jobs"]
    (ours,) = [
        each for each in listed if each["name"].startswith("foreign_job-") and not each["live"]
    ]
    assert (ours["state"], ours["steps"]) == ("JOB_STATE_FINISHED", str(STEPS))


@pytest.mark.parametrize(
    ("who", "method"), [("parent", "spawn"), ("before", "fork"), ("after", "fork")]
)
def test_install_needs_no_launcher(tmp_path, who, method):
    Command(*job("spawn", tmp_path), env=meeting(INSTALL=who, START_METHOD=method)).succeed()
    assert_trained(tmp_path)


def test_install_and_os_exit_are_harmless_under_exec(tmp_path):
    env = meeting(INSTALL="after", FAULT="exit:1")
    Command(*EXEC, *job("spawn", tmp_path), env=env).succeed()
    assert_trained(tmp_path)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_rank_is_named_though_its_launcher_ends_the_other_at_once(tmp_path, rank):
    findings = tmp_path / "findings.jsonl"
    flags = "--findings-file", findings, "--"
    env = meeting(FAULT=f"kill:{rank}", GRADSYNC_JOB="doomed")
    ended = Command(*EXEC, *flags, *job("spawn", tmp_path), env=env).wait()
    assert_blames(ended.output, rank)
    assert ended.code == 1 and "gradsync exec: stopped (rank-died)" in ended.output
    last = json.loads(findings.read_text().splitlines()[-1])
    assert (last["job"], last["ranks"], last["step"]) == ("doomed", [rank], 3)


def test_an_error_that_multiprocessing_caught_is_shown(tmp_path):
    ended = Command(*EXEC, *job("spawn", tmp_path), env=meeting(FAULT="raise:1")).wait()
    assert_blames(ended.output, 1, "rank-left")
    assert "a bad batch" in "".join(x for x in ended.output.splitlines() if "[gradsync]" in x)


def one_task_for_each_rank(tmp_path, *flags, prefixes=((), ()), **env):
    env = meeting(**env)
    return [
        Command(*prefix, *EXEC, *flags, *job("plain", tmp_path), env={**env, "RANK": str(rank)})
        for rank, prefix in enumerate(prefixes)
    ]


def outputs(tasks):
    """Waits for the first task last, because its coordinator stays until all have ended."""
    return "".join(task.wait().output for task in reversed(tasks))


def test_each_task_reports_how_its_rank_ended(tmp_path):
    tasks = one_task_for_each_rank(tmp_path, FAULT="kill:1")
    output = outputs(tasks)
    assert_blames(output, 1)
    assert "SIGKILL" in reports(output)[-1] and "Traceback" not in output
    assert [task.code for task in tasks] == [1, -signal.SIGKILL]


def test_a_frozen_rank_is_ended_after_the_stop(tmp_path):
    tasks = one_task_for_each_rank(tmp_path, "--stall-timeout", "6s", FAULT="freeze:1")
    assert_blames(outputs(tasks), 1, "rank-silent")
    assert [task.code for task in tasks] == [1, -signal.SIGTERM]


def test_ranks_on_two_hosts_train(tmp_path, two_hosts):
    prefixes = [host.prefix for host in two_hosts]
    env = {"MASTER_ADDR": two_hosts[0].address, "GLOO_SOCKET_IFNAME": "data"}
    tasks = one_task_for_each_rank(tmp_path, prefixes=prefixes, **env)
    assert not reports(outputs(tasks)) and [task.code for task in tasks] == [0, 0]
    assert_trained(tmp_path)


@pytest.mark.parametrize("stock", [0, 1])
def test_a_rank_without_gradsync_is_named(tmp_path, stock):
    script = write_script(
        tmp_path,
        """
        import os, time, torch
        torch.distributed.init_process_group("gloo", world_size=2, rank=int(os.environ["RANK"]))
        time.sleep(1000)
        """,
    )
    env = meeting()
    flags = "--stall-warning", "1s", "--stall-timeout", "2s"
    absent = Command(sys.executable, script, env={**env, "RANK": str(stock)})
    ours = Command(
        *EXEC, *flags, sys.executable, script, env={**env, "RANK": str(1 - stock)}
    ).wait()
    absent.process.kill()
    absent.wait()
    assert ours.code == 1 and f"CoordinatorError: rank {stock} has not joined" in ours.output
    (warning,) = reports(ours.output)
    assert f"rank {stock} has not joined the job" in warning and "gradsync exec" in warning


def test_a_restart_by_torchrun_is_the_next_generation(tmp_path, daemon):
    script = write_script(
        tmp_path,
        """
        import os, sys, torch.distributed as dist
        from support.foreign_job import train
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        if attempt != "0":
            del os.environ["FAULT"]
        # Gloo's own keys must be fresh. gradsync's are those that the last attempt left.
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        stale = [key for key in store.list_keys() if "/cpu/" in key]
        assert stale or attempt == "0" or os.environ["RANK"] != "0"
        for key in stale if os.environ["RANK"] == "0" else []:
            assert store.delete_key(key)
        store.add("met" + attempt, 1)
        while store.add("met" + attempt, 0) < 2:
            pass
        dist.init_process_group("gloo")
        train(sys.argv[1])
        """,
    )
    torchrun = BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    env = {**daemon.env, "FAULT": "kill:1", "GRADSYNC_JOB": "again"}
    ended = Command(*EXEC, *torchrun, "--max-restarts=1", script, tmp_path, env=env).wait()
    assert ended.code == 0, ended.output
    assert_blames(ended.output, 1)
    assert_trained(tmp_path)
    assert [(each["name"], each["generation"], each["state"]) for each in daemon.jobs()] == [
        ("again", 0, "JOB_STATE_STOPPED"),
        ("again", 1, "JOB_STATE_FINISHED"),
    ]


def test_a_ranks_helpers_with_a_group_of_their_own_are_no_job(tmp_path):
    script = write_script(
        tmp_path,
        """
        import signal, sys, torch, torch.distributed as dist
        from support.foreign_job import train

        def help_rank(rank, ready):
            store = f"file://{sys.argv[1]}/helpers"
            dist.init_process_group("gloo", store, rank=rank, world_size=2)
            ready.set()
            signal.pause()

        def work(rank):
            dist.init_process_group("gloo", rank=rank, world_size=2)
            context = torch.multiprocessing.get_context("spawn")
            helper = context.Process(target=help_rank, args=[rank, ready := context.Event()])
            helper.start()
            ready.wait()
            train(sys.argv[1])
            helper.kill()
            helper.join()

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
        """,
    )
    Command(*EXEC, sys.executable, script, tmp_path, env=meeting()).succeed()
    assert_trained(tmp_path)


@on_ranks(1)
def test_install_refuses_to_break_a_wrapped_model():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    with pytest.raises(gradsync.UnsupportedError, match="already been wrapped"):
        gradsync.install()
    model(torch.ones(1)).backward()
    del model
    gradsync.install()
    assert hasattr(torch.nn.parallel.DistributedDataParallel, "skip_step")


@on_ranks(1)
def test_the_mpi_backend_is_refused_by_name():
    # PyPI's PyTorch is built without MPI, so only the backend's name is faked.
    with patch("torch.distributed.get_backend", return_value="mpi"):
        gradsync.install()
        with pytest.raises(gradsync.UnsupportedError, match="MPI backend"):
            torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))


@on_ranks(1, env={"GRADSYNC_RECOVER": "snapshots"})
def test_install_refuses_recovery():
    with pytest.raises(gradsync.UnsupportedError, match=r"GRADSYNC_RECOVER .* `gradsync run`"):
        gradsync.install()


@pytest.mark.parametrize(
    ("words", "env", "code", "phrase"),
    [
        (["--", "sh", "-c", "exit 7"], {}, 7, ""),
        (["sh", "-c", "kill -SEGV $$"], {}, -signal.SIGSEGV, ""),
        (["sh", "-c", 'echo "$@"', "sh", "--", "--recover"], {}, 0, "-- --recover\n"),
        (["--bypass=average", "sh", "-c", "echo $GRADSYNC_BYPASS"], {}, 0, "average\n"),
        (["true"], {}, 0, "no process on this host has made a process group"),
        (["sh", "-c", "exit 7"], {"GRADSYNC_DISABLE": "1"}, 7, ""),
        (["--recover", "dir", "--", "true"], {}, 1, "--recover does not work under another"),
        (["true"], {"GRADSYNC_RECOVER": "dir"}, 1, "GRADSYNC_RECOVER does not work"),
        (["--on-finding", "stal=warn", "true"], {}, 1, "stal"),
        (["--nproc-per-node=2", "true"], {}, 2, "--nproc-per-node"),
        (["--"], {}, 2, "a command is missing"),
        (["no-such-program"], {}, 127, "cannot run 'no-such-program'"),
        ([JOB], {}, 126, "put `python` before a script"),
    ],
)
def test_the_command_line(words, env, code, phrase):
    ended = Command(*EXEC, *words, env=env).wait()
    assert ended.code == code and phrase in ended.output and "Traceback" not in ended.output


COUNTS_SIGNALS = """
import signal
numbers = {signal.SIGINT, signal.SIGUSR1, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
print("ready", flush=True)
while (number := signal.sigwait(numbers)) != signal.SIGTERM:
    print(number.name, flush=True)
raise SystemExit(5)
"""


def test_each_signal_arrives_once_however_it_was_sent():
    running = Command("setsid", *EXEC, sys.executable, "-c", COUNTS_SIGNALS)
    pid, expected = running.process.pid, ["ready"]
    # The signal to gradsync alone comes after any copy of the one before, so it ends that wait.
    for send, number in [(os.kill, signal.SIGUSR1), (os.killpg, signal.SIGINT)] * 2:
        wait_for(lambda: len(running.output_so_far().split()) >= len(expected))
        send(pid, number)
        expected.append(number.name)
    wait_for(lambda: len(running.output_so_far().split()) >= len(expected))
    os.kill(pid, signal.SIGTERM)
    assert running.wait().code == 5 and running.output.split() == expected


def test_the_command_dies_with_its_launcher():
    running = Command(*EXEC, sys.executable, "-c", COUNTS_SIGNALS)
    wait_for(running.output_so_far)
    running.process.kill()
    assert running.wait().code == -signal.SIGKILL  # Waiting also checks for survivors.
