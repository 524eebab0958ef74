"""Two hosts on one machine: network namespaces that reach nothing but each other. Needs root."""

import ctypes
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

CABLES = ("control", "data")


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    """The host's IP address on the interface named `control`."""

    @property
    def prefix(self) -> list[str]:
        """The words to put before a command, so that it runs on this host."""
        return ["ip", "netns", "exec", self.namespace]

    def enter(self) -> None:
        """Moves the calling thread, and those that it starts, to this host."""
        with open(f"/run/netns/{self.namespace}") as handle:
            if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), 0) != 0:
                raise OSError(ctypes.get_errno(), f"cannot enter {self.namespace}")


@contextmanager
def two_hosts() -> Iterator[list[Host]]:
    hosts = [Host(f"gradsync-{uuid.uuid4().hex[:8]}", f"10.77.0.{number}") for number in (1, 2)]
    first, second = (host.namespace for host in hosts)
    commands = [f"netns add {name}" for name in (first, second)]
    commands += [f"-n {name} link set lo up" for name in (first, second)]
    for network, cable in enumerate(CABLES):
        commands.append(
            f"link add name {cable} netns {first} type veth peer name {cable} netns {second}"
        )
        for number, name in enumerate((first, second), start=1):
            commands.append(f"-n {name} address add 10.77.{network}.{number}/24 dev {cable}")
            commands.append(f"-n {name} link set dev {cable} up")
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield hosts
    finally:
        for name in (first, second):
            subprocess.run(["ip", "netns", "delete", name], check=False)
