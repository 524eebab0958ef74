"""Runs the `gradsyncd` that a job starts for itself when it has no shared coordinator."""

import atexit
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

from gradsync._base.load import native, program
from gradsync._base.settings import setting
from gradsync._errors import CoordinatorError
from gradsync._session.job_identity import CREDENTIAL_VARIABLES

_RESTART_ATTEMPTS = 300
_SECONDS_BETWEEN_RESTARTS = 0.2
_SECONDS_TO_STOP = 5


def shared_coordinator() -> str:
    """Returns the address in GRADSYNC_COORDINATOR, or "" if the job must start its own coordinator.

    If nothing answers at that address, this says so. If something there refuses the connection, as
    for a certificate, it raises CoordinatorError.
    """
    address = setting("GRADSYNC_COORDINATOR")
    with suppress(ValueError):  # Every rank raises a bad setting for itself, when it connects.
        if address and (why := native.why_unreachable(address)):
            print(f"[gradsync] warning: {why} This job starts its own.", file=sys.stderr)
            return ""
    return address


class OwnCoordinator:
    """A `gradsyncd` child process, which is restarted on the same port whenever it dies.

    The daemon exits by itself once this process has ended and the job's other processes have
    disconnected. If `one_node`, it listens only on the loopback address. The constructor raises
    CoordinatorError if the daemon cannot be started.
    """

    def __init__(self, one_node: bool, keeps_history: bool = True) -> None:
        self.one_node = one_node
        self.token = secrets.token_hex(32)
        launch = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
        self._history = ["--launch", launch] if keeps_history else []
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self.port = self._start(0)
        self._restart_thread = threading.Thread(
            target=self._keep_alive, name="gradsyncd", daemon=True
        )
        self._restart_thread.start()
        atexit.register(self._stopping.set)

    def _keep_alive(self) -> None:
        while True:
            self._process.wait()
            if not self._restart():
                return

    def _restart(self) -> bool:
        """Starts the daemon again on its old port. Returns false on giving up, or when stopping.

        This tries many times, because the port can be taken for a moment, even as the local port of
        a rank that is trying to reconnect.
        """
        for _ in range(_RESTART_ATTEMPTS):
            with self._lock, suppress(CoordinatorError):
                if self._stopping.is_set():
                    return False
                self._start(self.port)
                return True
            self._stopping.wait(_SECONDS_BETWEEN_RESTARTS)
        return False

    def _start(self, port: int) -> int:
        """Starts the daemon on `port`, or on a free port if that is 0, and returns its port."""
        # To gRPC, [::] means IPv4 as well as IPv6, and works on hosts that lack IPv6.
        listen = f"127.0.0.1:{port}" if self.one_node else f"[::]:{port}"
        command = [str(program("gradsyncd")), "--listen", listen, "--owner-pid", str(os.getpid())]
        command += self._history
        environment = {
            name: value for name, value in os.environ.items() if name not in CREDENTIAL_VARIABLES
        }
        try:
            # In a Unix session of its own, the daemon survives the signals that end this process's
            # group, and so can report that end.
            self._process = subprocess.Popen(
                command,
                env={**environment, "GRADSYNC_TOKEN": self.token},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,
            )
        except OSError as error:
            raise CoordinatorError(f"cannot start the job's coordinator: {error}") from error
        return self._read_port()

    def _read_port(self) -> int:
        """Waits for the daemon to print its port, and passes on what it printed before that."""
        assert self._process.stdout is not None
        messages: list[str] = []
        with self._process.stdout as output:
            for line in output:
                if listening := re.fullmatch(r"listening on .*:(\d+)\n", line):
                    for problem in messages:
                        print(problem, file=sys.stderr)
                    return int(listening[1])
                messages.append(line.strip())
        code = self._process.wait()
        raise CoordinatorError(
            f"the job's coordinator exited with status {code}: {' '.join(messages)}"
        )

    def address(self, on_store_node: bool) -> str:
        """Returns the daemon's address, for `job_identity.publish`.

        If the job has several nodes and the daemon is on the store's node, the host is left empty.
        Each process then fills in the name by which it already reaches the store.
        """
        if self.one_node:
            return f"127.0.0.1:{self.port}"
        return f"{'' if on_store_node else socket.getfqdn()}:{self.port}"

    def stop(self) -> None:
        """Ends the daemon, and kills it if it has not exited within a few seconds."""
        with self._lock:
            self._stopping.set()
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)
        self._restart_thread.join(_SECONDS_TO_STOP)
        # The daemon may be frozen, or be waiting for a disk that does not answer.
        self._process.kill()
