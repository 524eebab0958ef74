"""What `--recover` adds to a node's supervisor: snapshots, standby processes, and when to stop."""

import argparse

from torch.distributed import Store
from torch.distributed.elastic.agent.server.api import WorkerGroup

from gradsync._base import frames
from gradsync._base.load import native
from gradsync._base.settings import setting
from gradsync._compat import torch_private as private
from gradsync._errors import GradsyncError
from gradsync._launch.standby import Standbys
from gradsync._recover.node.keeper import Keeper, Node


def _meet(store: Store, key: str, nodes: int) -> None:
    """Returns once all nodes have called this with `key`."""
    if store.add(f"{key}/count", 1) == nodes:
        store.set(key, "")
    store.wait([key])


class Recovery:
    """Raises GradsyncError if the directory cannot be used."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.client: native.CoordinatorClient | None = None
        # A host that vanishes closes no connection. With snapshots, a restart is cheaper than the
        # usual half hour of waiting for it.
        is_stated = setting("GRADSYNC_SILENCE_TIMEOUT") or setting("GRADSYNC_TIMEOUT")
        self.variables = {} if is_stated else {"GRADSYNC_SILENCE_TIMEOUT": "30s"}
        """The ranks' settings that have other defaults with `--recover`."""
        self._keeper = Keeper(options.recover, self._report)
        self._has_started = False
        self._standbys, self._restarts_left = Standbys(), options.max_restarts
        if not options.no_python:
            private.surround_rank_start(self._standbys.substitute)

    @property
    def objection(self) -> str:
        """Why the job cannot go on, if a rank or the launcher has found a reason."""
        return self._keeper.objection

    def _report(self, summary: str, resumed_step: int, lost_ms: int) -> None:
        if self.client is not None:
            self.client.report_recovery(frames.as_text(summary), resumed_step, lost_ms)

    def start(self, group: WorkerGroup, key: str) -> str:
        """Returns the ranks' socket. Raises GradsyncError on all nodes if any of them objects.

        All nodes call this at each start, with a new `key` for the store.
        """
        store, nodes, workers = group.store, group.group_world_size, group.workers
        assert store is not None and nodes is not None and group.group_rank is not None
        ranks, name = [worker.global_rank for worker in workers], ""
        if self._has_started:
            store.set(f"{key}/is restart", "")
        self._has_started = True
        _meet(store, f"{key}/arrived", nodes)
        try:
            if self.objection:
                raise GradsyncError(self.objection)
            if group.group_rank == 0:
                self._keeper.claim(is_restart=store.check([f"{key}/is restart"]))
            name = self._keeper.start(Node(group.group_rank, nodes, ranks, workers[0].world_size))
        except (GradsyncError, OSError) as error:
            store.set(f"{key}/objection", frames.as_text(str(error)))
        _meet(store, f"{key}/checked", nodes)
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
