"""A real Docker engine: the user's if there is one, or else a private one."""

import os
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

PATIENCE = 180  # Seconds after which something counts as hung. Never a measure of speed.

# In namespaces of its own, so that the host's network and mounts stay as they are.
_PRIVATE = """
ip link set lo up && mount -t tmpfs none /run &&
exec dockerd --data-root "$0/data" --exec-root "$0/exec" --pidfile "$0/pid" \
  --config-file "$0/daemon.json" --host "unix://$0/socket" --bridge=none --ip-masq=false
"""


def run(*words, env=None, timeout=PATIENCE, **options):
    """Returns the output of a command that must succeed."""
    command, env = list(map(str, words)), {**os.environ, **(env or {})}
    result = subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=timeout, **options
    )
    assert result.returncode == 0, f"{command}:\n{result.stdout[-6000:]}{result.stderr[-6000:]}"
    return result.stdout


def succeeds(*words):
    return subprocess.run(words, capture_output=True).returncode == 0


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.2)
    return value


@contextmanager
def engine():
    """Inside this, the `docker` command reaches an engine."""
    if succeeds("docker", "info"):
        yield
        return
    assert os.geteuid() == 0, "no Docker engine answers, and starting a private one needs root"
    with tempfile.TemporaryDirectory(prefix="engine-") as home:
        log = Path(home, "log")
        Path(home, "daemon.json").write_text("{}")
        with log.open("w") as output:
            command = ["unshare", "--net", "--mount", "sh", "-c", _PRIVATE, home]
            env = {**os.environ, "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
            dockerd = subprocess.Popen(command, stdout=output, stderr=output, env=env)
        os.environ.update(DOCKER_HOST=f"unix://{home}/socket", DOCKER_BUILDKIT="0")
        try:
            wait_for(lambda: dockerd.poll() is not None or succeeds("docker", "info"))
            assert dockerd.poll() is None, (
                f"a private engine did not start:\n{log.read_text()[-4000:]}"
            )
            yield
        finally:
            dockerd.terminate()
            dockerd.wait(PATIENCE)
            del os.environ["DOCKER_HOST"], os.environ["DOCKER_BUILDKIT"]
