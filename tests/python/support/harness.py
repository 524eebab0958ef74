"""Runs real ranks, real launchers and real coordinators."""

import functools
import json
import multiprocessing
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
import urllib.error
import urllib.request
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from gradsync._base.load import program

BIN = Path(sys.executable).parent
# The seconds after which a wait counts as a hang. No test uses this to measure speed.
PATIENCE = 180
GLOO = {"GRADSYNC_SHARED_MEMORY": "0"}
# A variable with a value unique to each job. Descendants inherit it, which shows whose they are.
_MARK = "TEST_PROCESS_MARK"

# Importing PyTorch takes seconds, so ranks are forked from a server that has already done so.
forkserver = multiprocessing.get_context("forkserver")
forkserver.set_forkserver_preload(
    ["torch._dynamo", "gradsync._ddp.wrapper", "pytest", "support.architectures"]
)


@dataclass
class Outcome:
    """How a rank ended."""

    value: object = None
    error: BaseException | None = None
    traceback: str = ""
    exit_code: int | None = None
    stderr: str = ""


def _rank_main(function, args, rank, world, scratch, env, results):
    os.environ.update(env)
    os.chdir(scratch)
    os.dup2(os.open(f"stderr{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=world)
    try:
        results.send(Outcome(value=function(rank, *args)))
    except BaseException as error:
        portable = error if isinstance(error, Exception) else RuntimeError(repr(error))
        results.send(Outcome(error=portable, traceback=traceback.format_exc()))
        raise


def try_ranks(function, world, *args, env=None):
    """Runs `function(rank, *args)` in a new process for each rank, and returns their outcomes."""
    with tempfile.TemporaryDirectory() as scratch:
        mark = uuid.uuid4().hex
        env = {**(env or {}), _MARK: mark}
        ranks = []
        for rank in range(world):
            ours, theirs = forkserver.Pipe(duplex=False)
            arguments = function, args, rank, world, scratch, env, theirs
            process = forkserver.Process(target=_rank_main, args=arguments)
            process.start()
            theirs.close()
            ranks.append((process, ours))
        deadline = time.monotonic() + PATIENCE
        outcomes = []
        try:
            for process, results in ranks:
                outcome = Outcome(traceback="no result")
                with suppress(EOFError):
                    if results.poll(max(0, deadline - time.monotonic())):
                        outcome = results.recv()
                process.join(max(0, deadline - time.monotonic()))
                outcome.exit_code = process.exitcode
                outcomes.append(outcome)
        finally:
            for process, _ in ranks:
                process.kill()
        for rank, outcome in enumerate(outcomes):
            outcome.stderr = Path(scratch, f"stderr{rank}").read_text()
        assert None not in [o.exit_code for o in outcomes], f"a rank hung: {outcomes}"
        assert_nothing_outlives(mark)
        return outcomes


def reports(text):
    """Returns the first line of each finding that is printed in `text`."""
    return [
        line for line in text.splitlines() if line.startswith("[gradsync] ") and line[11] != " "
    ]


def all_reports(outcomes):
    return reports("".join(outcome.stderr for outcome in outcomes))


def run_ranks(function, world, *args, env=None):
    """Like `try_ranks`, for a job that must succeed and print no finding."""
    outcomes = try_ranks(function, world, *args, env=env)
    failures = [
        f"--- rank {rank} (exit code {outcome.exit_code})\n{outcome.stderr or outcome.traceback}"
        for rank, outcome in enumerate(outcomes)
        if outcome.exit_code != 0
    ]
    assert not failures, "\n".join(failures)
    assert not all_reports(outcomes), [outcome.stderr for outcome in outcomes]
    return [outcome.value for outcome in outcomes]


def _run_test_body(rank, module, name, kwargs):
    getattr(__import__(module), name).__wrapped__(**kwargs)


def on_ranks(world, env=None):
    """Decorates a test so that its body runs on each of `world` ranks, as under `run_ranks`."""

    def decorate(body):
        @functools.wraps(body)
        def test(**kwargs):
            run_ranks(_run_test_body, world, body.__module__, body.__name__, kwargs, env=env)

        return test

    return decorate


def marked_processes(mark):
    """Returns the pids of the processes whose environment has this value of `_MARK`."""
    found = []
    for entry in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if f"{_MARK}={mark}".encode() in entry.read_bytes():
                found.append(int(entry.parent.name))
    return found


def assert_nothing_outlives(mark):
    """Fails if a marked process does not exit soon, and kills any such process."""
    survivors = []
    for pid in marked_processes(mark):
        with suppress(ProcessLookupError, FileNotFoundError):
            handle = os.pidfd_open(pid)
            try:
                if not select.select([handle], [], [], 20)[0]:
                    survivors.append(Path(f"/proc/{pid}/cmdline").read_text())
                    signal.pidfd_send_signal(handle, signal.SIGKILL)
            finally:
                os.close(handle)
    assert not survivors, f"outlived the job: {survivors}"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Command:
    """A running program. Waiting for it also checks that none of its descendants is left."""

    def __init__(self, *words, env=None):
        self.mark = uuid.uuid4().hex
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, words)),
            env={**os.environ, **(env or {}), _MARK: self.mark},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )

    def output_so_far(self):
        return os.pread(self._log.fileno(), 2**24, 0).decode(errors="replace")

    def wait(self, patience=PATIENCE):
        try:
            self.code = self.process.wait(patience)
        except subprocess.TimeoutExpired:
            self.code = None
            for pid in marked_processes(self.mark):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        with self._log:
            self._log.seek(0)
            self.output = self._log.read()
        assert self.code is not None, f"hung:\n{self.output}"
        assert_nothing_outlives(self.mark)
        return self

    def succeed(self, patience=PATIENCE):
        """Returns the output, after checking that the program exited with 0 and no finding."""
        assert self.wait(patience).code == 0, self.output
        assert not reports(self.output), self.output
        return self.output


def write_script(directory, source, name="script.py"):
    path = directory / name
    path.write_text(textwrap.dedent(source))
    return path


def launch(script, *args, ranks=2, launcher=("gradsync", "run"), options=(), prefix=(), env=None):
    """Starts `script` under a launcher. `prefix` goes before the launcher's command."""
    words = [*prefix, BIN / launcher[0], *launcher[1:], "--nproc-per-node", ranks, *options]
    # Before 2.12, torchrun's default port is fixed, so tests that run side by side would collide.
    if torch.__version__ < (2, 12) and "--nnodes" not in options:
        env = {**(env or {}), "PET_MASTER_PORT": str(free_port())}
    return Command(*words, script, *args, env=env)


def gradsyncctl(*words, env=None):
    command = [program("gradsyncctl"), *map(str, words)]
    env = {**os.environ, **(env or {})}
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, env=env)


def status(address):
    result = gradsyncctl("status", "--json", "--coordinator", address)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def wait_for(condition):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return value


class Daemon:
    """A shared coordinator. `ctl_env` has the credentials that `gradsyncctl` needs."""

    def __init__(self, *flags, listen="127.0.0.1:0", prefix=(), ctl_env=None):
        self._command = [*prefix, program("gradsyncd"), *map(str, flags)]
        self._ctl_env = ctl_env or {}
        self.address = listen

    def __enter__(self):
        self._log = tempfile.NamedTemporaryFile("a+")
        self.start()
        return self

    def start(self):
        command = [*self._command, "--listen", self.address]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=self._log, text=True
        )
        with self.process.stdout as said:
            self.address = said.readline().removeprefix("listening on ").strip()
            self.dashboard = said.readline().removeprefix("dashboard on ").strip()
        assert self.address, self.log()
        self.env = {"GRADSYNC_COORDINATOR": self.address}

    def kill(self):
        self.process.kill()
        self.process.wait()

    def log(self):
        return Path(self._log.name).read_text()

    def ctl(self, *words):
        result = gradsyncctl(*words, env={**self.env, **self._ctl_env})
        assert result.returncode == 0, result.stderr
        return result.stdout

    def jobs(self, *words):
        return json.loads(self.ctl("jobs", "--json", *words))["jobs"]

    def findings(self, *words):
        return [json.loads(line) for line in self.ctl("findings", "--json", *words).splitlines()]

    @property
    def made_token(self):
        """The admin token that the daemon generated. Empty if the daemon was given a token."""
        runtime = os.getenv("XDG_RUNTIME_DIR")
        registry = Path(runtime, "gradsync") if runtime else Path(f"/tmp/gradsync-{os.geteuid()}")
        (file,) = registry.glob(f"{self.process.pid}-*.address")
        return file.read_text().splitlines()[2]

    @property
    def login(self):
        """The dashboard's URL, with `made_token` in it as the password."""
        return self.dashboard.replace("//", f"//me:{self.made_token}@")

    def get(self, path, headers=None, tls=None):
        """The status and the text of one of the dashboard's pages."""
        if headers is None:
            headers = {"Authorization": f"Bearer {self.made_token}"}
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        )
        request = urllib.request.Request(self.dashboard + path, headers=headers)
        try:
            page = opener.open(request, timeout=PATIENCE)
        except urllib.error.HTTPError as refusal:
            page = refusal
        with page:
            return page.status, page.read().decode()

    def metric(self, name):
        """Returns a metric's value. `name` includes the labels, but not the prefix `gradsync_`."""
        lines = self.get("metrics")[1].splitlines()
        (value,) = [line.split()[-1] for line in lines if line.startswith(f"gradsync_{name} ")]
        return float(value)

    def __exit__(self, *_):
        was_running = self.process.returncode is None
        self.process.terminate()
        code, log = self.process.wait(PATIENCE), self.log()
        self._log.close()
        assert code == 0 or not was_running, log
