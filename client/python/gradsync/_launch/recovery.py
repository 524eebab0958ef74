"""What `--recover` adds to a node's supervisor: snapshots, standby processes, and when to stop."""

import argparse
import secrets

from torch.distributed.elastic.agent.server.api import WorkerGroup

from gradsync._base.load import native
from gradsync._compat import torch_private as private
from gradsync._errors import GradsyncError
from gradsync._launch.standby import Standbys
from gradsync._recover.node.keeper import Keeper, Node


def _identity_of(options: argparse.Namespace) -> str:
    """Launchers that meet at one rendezvous are one job. A lone launcher is a job of its own."""
    if options.standalone or options.nnodes in ("1", "1:1"):
        return secrets.token_hex(16)
    # Nodes may know the first node by different names, so its name is left out.
    port = options.rdzv_endpoint.rpartition(":")[2] if ":" in options.rdzv_endpoint else ""
    return f"{options.rdzv_id} {port or options.master_port}"


class Recovery:
    """Raises GradsyncError if the directory cannot be used."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.client: native.CoordinatorClient | None = None
        self._keeper = Keeper(options.recover, _identity_of(options), self._report)
        self._standbys, self._restarts_left = Standbys(), options.max_restarts
        if not options.no_python:
            private.surround_rank_start(self._standbys.substitute)

    @property
    def objection(self) -> str:
        """Why the job cannot go on, if a rank or the launcher has found a reason."""
        return self._keeper.objection

    def _report(self, summary: str, resumed_step: int, lost_ms: int) -> None:
        if self.client is not None:
            text = summary.encode(errors="backslashreplace").decode()
            self.client.report_recovery(text, resumed_step, lost_ms)

    def start(self, group: WorkerGroup, key: str) -> str:
        """Returns the ranks' socket. Raises GradsyncError on all nodes if any of them objects.

        All nodes call this at each start, with a new `key` for the store.
        """
        store, nodes, workers = group.store, group.group_world_size, group.workers
        assert store is not None and nodes is not None and group.group_rank is not None
        ranks, name = [worker.global_rank for worker in workers], ""
        try:
            if self.objection:
                raise GradsyncError(self.objection)
            name = self._keeper.start(Node(group.group_rank, nodes, ranks, workers[0].world_size))
        except (GradsyncError, OSError) as error:
            store.set(f"{key}/objection", str(error).encode(errors="backslashreplace"))
        if store.add(f"{key}/asked", 1) == nodes:
            store.set(f"{key}/all asked", "")
        store.wait([f"{key}/all asked"])
        if store.check([f"{key}/objection"]):
            raise GradsyncError(store.get(f"{key}/objection").decode())
        return name

    def while_healthy(self) -> None:
        if self._keeper.may_stand_by and self._restarts_left > 0:
            self._standbys.prepare()

    def note_failure(self, finding: native.Finding | None, has_signal: bool) -> None:
        """See `Keeper.note_failure`."""
        self._restarts_left -= 1
        self._keeper.note_failure(finding, has_signal)

    def save_last(self) -> None:
        """Begins to write the newest snapshot, while the ranks are still being ended."""
        self._keeper.save_newest(is_last=True)

    def close(self, finished: bool) -> None:
        self._standbys.close()
        self._keeper.close(finished and not self.objection)
