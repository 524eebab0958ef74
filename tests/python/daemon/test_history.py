"""What a coordinator keeps in `--data-dir`, and what happens when it cannot."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from support.harness import Daemon, gradsyncctl, run_ranks, wait_for
from support.oracle import Twins, mlp
from support.stock_client import HOSTILE, ScriptedJob

from gradsync._base.load import program

FILE = "history.db"


def failed_job(daemon, name):
    with ScriptedJob(daemon.address, name) as job:
        job.fail(1, f"{name} broke")


def train_rightly(rank):
    Twins(mlp).train()


def names(daemon):
    return [job["name"] for job in daemon.jobs("--last", 100)]


def test_a_finding_that_was_shown_survives_sigkill(tmp_path):
    with Daemon("--data-dir", tmp_path) as daemon:
        shown = []
        for name in ["first", "second", HOSTILE, "fourth", "fifth"]:
            with ScriptedJob(daemon.address, name) as job:
                shown.append((name, job.fail(1, "boom").summary))
                daemon.kill()
            daemon.start()
        assert [(each["job"], each["summary"]) for each in daemon.findings()] == shown
        assert {job["state"] for job in daemon.jobs()} == {"JOB_STATE_STOPPED"}
        assert names(daemon) == [name for name, _ in shown]


def test_steps_are_kept_and_can_be_read_without_a_coordinator(tmp_path):
    with Daemon("--data-dir", tmp_path) as daemon:
        with ScriptedJob(daemon.address, "kept") as job:
            for _ in range(20):
                job.step(unused=lambda rank: ["b"] * rank)
        trace, status = daemon.ctl("trace", "--output", "-"), daemon.ctl("status")
    assert gradsyncctl("trace", "--output", "-", "--data-dir", tmp_path).stdout == trace
    offline = gradsyncctl("status", "--data-dir", tmp_path).stdout
    assert offline.splitlines()[1:] == status.splitlines()[1:]
    assert "has no " in gradsyncctl("jobs", "--data-dir", tmp_path / "typo").stderr
    assert (tmp_path / FILE).stat().st_mode & 0o077 == 0


def journal_mode(directory):
    with closing(sqlite3.connect(directory / FILE)) as file:
        return file.execute("PRAGMA journal_mode").fetchone()[0]


@pytest.mark.parametrize("reader", ["gradsyncctl", "gradsyncd"])
def test_history_of_the_first_release_opens_whole(tmp_path, reader):
    """That release's daemon was killed, so the second job is only in its write-ahead log."""
    archive = Path(__file__).parent / "data" / "history-fb5bca0.tar.gz"
    subprocess.run(["tar", "-xf", archive, "-C", tmp_path], check=True)
    if reader == "gradsyncd":
        with Daemon("--data-dir", tmp_path, "--keep-days", 36500) as daemon:
            assert names(daemon) == ["trained", "failed"]
        assert journal_mode(tmp_path) == "delete"
    status = gradsyncctl("status", "trained", "--data-dir", tmp_path).stdout
    assert "5 steps" in status and "on rank 1, in 5 of 5 steps" in status
    assert "boom" in gradsyncctl("findings", "failed", "--data-dir", tmp_path).stdout


def test_history_is_readable_after_a_kill_in_the_middle_of_a_commit(tmp_path):
    with Daemon("--data-dir", tmp_path) as daemon:
        failed_job(daemon, "before")
    assert journal_mode(tmp_path) == "delete"  # WAL does not work on network file systems.
    half_commit = """
import os, sqlite3
file = sqlite3.connect("history.db")
file.execute("PRAGMA cache_size = 1")
file.execute("UPDATE jobs SET summary = zeroblob(1000000)")
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", half_commit], cwd=tmp_path, check=True)
    assert (tmp_path / f"{FILE}-journal").exists()
    assert "before broke" in gradsyncctl("findings", "--data-dir", tmp_path).stdout


def test_a_job_that_never_comes_back_is_interrupted(tmp_path):
    with Daemon("--data-dir", tmp_path) as daemon:
        with ScriptedJob(daemon.address, "lost"):
            wait_for(lambda: "lost" in gradsyncctl("jobs", "--data-dir", tmp_path).stdout)
            daemon.kill()
        daemon.start()
        assert [job["state"] for job in daemon.jobs()] == ["JOB_STATE_INTERRUPTED"]


def test_retention_by_count_and_by_age(tmp_path):
    with Daemon("--data-dir", tmp_path) as daemon:
        for name in "abcd":
            failed_job(daemon, name)
    with Daemon("--data-dir", tmp_path, "--keep-jobs", 3) as daemon:
        assert names(daemon) == list("bcd")
    with closing(sqlite3.connect(tmp_path / FILE)) as file, file:
        file.execute("UPDATE jobs SET last_seen_ms = last_seen_ms - 3 * 86400e3 WHERE name = 'c'")
    with Daemon("--data-dir", tmp_path, "--keep-days", 2) as daemon:
        assert names(daemon) == list("bd")
    with closing(sqlite3.connect(tmp_path / FILE)) as file:
        assert file.execute("SELECT count(*) FROM findings").fetchone() == (2,)


@pytest.mark.parametrize("offset", [0, 4096])
def test_a_damaged_file_is_reported_and_set_aside(tmp_path, offset):
    with Daemon("--data-dir", tmp_path) as daemon:
        failed_job(daemon, "before")
    with (tmp_path / FILE).open("r+b") as file:
        file.seek(offset)
        file.write(b"\xa5" * 16384)
    with Daemon("--data-dir", tmp_path) as daemon:
        run_ranks(train_rightly, 2, env={**daemon.env, "GRADSYNC_JOB": "after"})
        result = gradsyncctl("jobs", env=daemon.env)
        assert "damaged" in result.stderr and "damaged" in daemon.log()
    assert [path for path in tmp_path.iterdir() if b"\xa5" * 16384 in path.read_bytes()]
    assert "after" in gradsyncctl("jobs", "--data-dir", tmp_path).stdout


def test_a_later_format_is_left_alone(tmp_path):
    with Daemon("--data-dir", tmp_path) as daemon:
        failed_job(daemon, "before")
    with closing(sqlite3.connect(tmp_path / FILE)) as file:
        assert file.execute("PRAGMA user_version").fetchone() == (1,)
        file.execute("PRAGMA user_version = 99")
    contents = (tmp_path / FILE).read_bytes()
    with Daemon("--data-dir", tmp_path) as daemon:
        failed_job(daemon, "after")
        assert "version 99" in daemon.log() and daemon.metric("history_failing") == 1
    assert (tmp_path / FILE).read_bytes() == contents


def test_two_coordinators_do_not_share_a_directory(tmp_path):
    with Daemon("--data-dir", tmp_path), Daemon("--data-dir", tmp_path) as second:
        assert "another gradsyncd" in json.loads(second.ctl("jobs", "--json"))["history_problem"]


@pytest.mark.skipif(os.geteuid() != 0, reason="a mount namespace needs root")
def test_a_full_disk_stops_no_job_and_loses_nothing_once_it_has_room(tmp_path):
    small_disk = f'mount -t tmpfs -o size=1m none {tmp_path} && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", small_disk, "sh"]
    with Daemon("--data-dir", tmp_path, prefix=prefix) as daemon:
        filler = f"/proc/{daemon.process.pid}/root{tmp_path}/filler"
        subprocess.run(["dd", "if=/dev/zero", f"of={filler}"], capture_output=True)
        failed_job(daemon, "while full")
        run_ranks(train_rightly, 2, env={**daemon.env, "GRADSYNC_JOB": "trains"})
        assert daemon.metric("history_failing") == 1
        assert "full" in gradsyncctl("jobs", env=daemon.env).stderr
        os.unlink(filler)
        wait_for(lambda: "again" in daemon.log())
        assert daemon.metric("history_failing") == 0
        inside = ["nsenter", "--mount", "--target", str(daemon.process.pid), program("gradsyncctl")]
        saved = subprocess.run(
            [*inside, "findings", "--data-dir", tmp_path], capture_output=True, text=True
        )
        assert "while full broke" in saved.stdout, saved.stderr
