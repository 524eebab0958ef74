"""This rank's part in the job's recovery: what it resumes from, and when it takes snapshots."""

import functools
import secrets
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from gradsync._base import launch_environment
from gradsync._base.settings import setting
from gradsync._errors import GradsyncError
from gradsync._recover import health, link, schedule
from gradsync._recover.channel import Channel
from gradsync._recover.finder import Finder
from gradsync._recover.snapshots import Place, Request, Snapshot
from gradsync._recover.state import hashes
from gradsync._recover.state.encoding import Encoder, UnsavableError
from gradsync._recover.storage import parts

Capture = Callable[[], tuple[dict[str, Any], Encoder, set[str]]]
"""Returns a header, the encoder that has its tensors, and the keys of those that are weights."""

starts_plainly = False
"""Whether the script did nothing before `import torch` that a standby process would miss."""


def can_join() -> bool:
    """Whether the ranks can reach each other yet."""
    launch = launch_environment.current()
    assert launch is not None
    size = dist.get_world_size() if dist.is_initialized() else 1
    return launch.world_size in (1, size)


@functools.cache
def current() -> "Member":
    """The first call is a collective."""
    if not can_join():
        raise link.current().refuse(
            "--recover needs a default process group of all the job's ranks. Call "
            "init_process_group before the training loop."
        )
    return Member()


class Member:
    def __init__(self) -> None:
        began, launch = time.perf_counter(), launch_environment.current()
        assert launch is not None
        self.link = link.current()
        self.rank = dist.get_rank() if launch.world_size > 1 else 0
        self._channel = Channel(self.rank, launch.world_size)
        if self.rank != int(setting("RANK")):
            raise self.link.refuse("--recover needs each process to take its rank from RANK")
        node = self.link.attach(
            self.rank, starts_plainly and not launch_environment.changed_pytorch_settings()
        )
        self.directory = node["directory"]
        finder = Finder(self.link, self._channel, node)
        self._place = Place(self.rank, [each.ranks for each in finder.nodes])
        self.found = finder.load()
        """The snapshot to resume from, until training has reached its position."""
        self.link.ask("resuming", is_resuming=self.found is not None)
        self.seconds_restoring = time.perf_counter() - began
        self.step = 0
        """The optimizer steps of all runs so far, or their items where they had no optimizer."""
        self.drift = health.DriftGuard(launch.world_size)

        self._token = self._channel.from_first(secrets.token_hex(4))
        self._newest = self.found.name if self.found else ""
        self._schedule = schedule.Schedule()
        self._polled_at = time.perf_counter()
        # A job that has no snapshot takes one at once.
        self._taken_at = self._polled_at if self.found else -float("inf")
        self._cost = 0.0
        self._taken = 0
        self._unfinished: Snapshot | None = None
        self._wants_item = False

    def between_steps(self, capture: Capture) -> None:
        """Takes a snapshot if one is due. All ranks must call this at the same points."""
        self.finish_snapshot()
        if not self._schedule.count_step():
            return
        status, now = self.link.ask("status"), time.perf_counter()
        trained, interval, per_step, step, writer_is_busy, saved, lag = self._channel.greatest(
            [
                now - self._taken_at,
                schedule.interval_for(self._cost),
                (now - self._polled_at) / self._schedule.stride,
                self.step,
                not status["is_write_due"],
                status["saved_step"],
                -status["saved_step"],
            ]
        )
        if trained >= interval:
            name = parts.snapshot_name(int(step), self._token)
            # Older snapshots may go only if every node has written one and the same.
            saved_step = int(saved) if saved == -lag else -1
            self._begin(Request(name, self._newest, not writer_is_busy, saved_step), capture)
            trained = 0
        self._schedule.plan(interval - trained, per_step)
        self._polled_at = time.perf_counter()

    @torch.no_grad()
    def _begin(self, request: Request, capture: Capture) -> None:
        began, step = time.perf_counter(), parts.step_of(request.name)
        snapshot = Snapshot(request, self.link, self._channel, self._place)
        try:
            header, encoder, weights = capture()
            can_go_on = True
        except GradsyncError:
            raise
        except Exception as error:  # The script's own `state_dict` may raise anything.
            cause = error if isinstance(error, UnsavableError) else f"saving raised {error!r}"
            self.link.warn("unsavable", f"no snapshot can be taken, because {cause}.")
            header, encoder, weights, can_go_on = {}, Encoder([]), set(), False
        replicated = snapshot.find_replicated(encoder.tensors)
        # If a rank has nothing to offer, no tensor is replicated, and that is not drift.
        if replicated and (drifted := self.drift.first_drifted(encoder, replicated, step)):
            can_go_on = False
            if self.rank == 0:
                self.link.warn(
                    "drift",
                    f"no snapshot is taken for now, because {drifted} differs between the ranks at "
                    f"step {step}. Snapshots go on if the job trains on like that for 300 steps.",
                )
        header |= {"step": self.step, "taken_at": time.time(), "drifts": self.drift.is_accepted}
        if snapshot.begin(header, encoder, replicated, weights, can_go_on):
            self._unfinished, self._wants_item = snapshot, True
        self._taken_at = time.perf_counter()
        # Each of the two slots is allocated only once, so that is no guide to the interval.
        self._taken += 1
        self._cost = self._taken_at - began - snapshot.seconds_reserving * (self._taken <= 2)

    def note_item(self, item: object) -> None:
        """Call with each item that a loop fetches. The first after a snapshot completes that."""
        if self._unfinished is not None and self._wants_item:
            began, self._wants_item = time.perf_counter(), False
            self._unfinished.note_next_item(hashes.hash_item(item))
            self._cost += time.perf_counter() - began
            if not self._unfinished.is_asynchronous:
                self.finish_snapshot()

    def finish_snapshot(self) -> None:
        if (snapshot := self._unfinished) is not None:
            began, self._unfinished = time.perf_counter(), None
            self._cost += snapshot.finish() + time.perf_counter() - began
            self._newest = snapshot.request.name
