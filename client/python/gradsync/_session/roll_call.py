"""Lets all ranks agree on a value through PyTorch's store alone, right after `init_process_group`.

A collective would not do there, because the script may not have chosen its GPU yet. The store can
outlive a restart, so any key may be stale. Rank 0 therefore calls the roll under a random name, and
a rank takes only a result that did not exist before the rank had answered.
"""

import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch.distributed as dist

from gradsync._base.load import native
from gradsync._errors import CoordinatorError

_LATEST = "gradsync/roll call"
_FIRST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.1
_WARNING = timedelta(seconds=10)
_SECONDS_FOR_OTHERS_TO_FINISH = 10
_RANKS_SHOWN = 8
_ADVICE = (
    "Every rank needs `gradsync exec` on its own node, or a call of gradsync.install(). A rank "
    "that has neither runs stock PyTorch, and cannot train with the others."
)


def _pauses() -> Iterator[float]:
    """Yields the seconds since the first item, and sleeps a little longer before each next one."""
    began, pause = time.monotonic(), _FIRST_PAUSE_SECONDS
    while True:
        yield time.monotonic() - began
        time.sleep(pause)
        pause = min(1.3 * pause, _LONGEST_PAUSE_SECONDS)


class RollCall:
    """One roll call. Raises CoordinatorError, naming the absent ranks, after `timeout`."""

    def __init__(self, store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> None:
        self._store, self._rank, self._world_size, self._timeout = store, rank, world_size, timeout
        self._key = ""  # The prefix of the roll call that this rank has answered.
        self._last_seen = ""

    @contextmanager
    def agreed(self, answer: str, decide: Callable[[list[str]], str]) -> Iterator[str]:
        """Gives every rank what `decide` makes of all answers. `decide` runs on rank 0.

        Rank 0 may serve the store, so it leaves the block last, and the others can use the store
        inside the block.
        """
        store = self._store
        if self._rank == 0:
            key = f"{_LATEST}/{secrets.token_hex(8)}"
            self._answer(key, answer)
            store.set(_LATEST, key)
            self._wait(lambda: store.add(f"{key}/answers", 0) == self._world_size)
            answers = store.multi_get([f"{key}/{rank}" for rank in range(self._world_size)])
            store.set(f"{key}/result", decide([each.decode() for each in answers]))
        else:
            self._wait(lambda: self._has_result(answer))
        try:
            yield store.get(f"{self._key}/result").decode()
        finally:
            with suppress(dist.DistError):
                self._finish()

    def _answer(self, key: str, answer: str) -> None:
        self._key = key
        self._store.set(f"{key}/{self._rank}", answer)
        self._store.add(f"{key}/answers", 1)

    def _has_result(self, answer: str) -> bool:
        """Answers the latest roll call if it is new and open. Returns whether ours has ended."""
        store = self._store
        latest = store.get(_LATEST).decode() if store.check([_LATEST]) else ""
        if latest != self._last_seen and not store.check([f"{latest}/result"]):
            self._answer(latest, answer)
        self._last_seen = latest
        return bool(self._key) and store.check([f"{self._key}/result"])

    def _finish(self) -> None:
        finished = f"{self._key}/finished"
        self._store.add(finished, 1)
        for waited in _pauses() if self._rank == 0 else ():
            is_last = self._store.add(finished, 0) == self._world_size
            if is_last or waited > _SECONDS_FOR_OTHERS_TO_FINISH:
                return

    def _wait(self, is_done: Callable[[], bool]) -> None:
        warning: timedelta | None = native.duration_setting("GRADSYNC_STALL_WARNING", _WARNING)
        for waited in _pauses():
            if is_done():
                return
            if waited >= self._timeout.total_seconds():
                raise CoordinatorError(self._describe_wait(waited))
            if warning is not None and waited >= warning.total_seconds():
                warning = None
                # Only one rank prints: rank 0 if it is here, and else the first to get this far.
                is_first = not self._key and self._store.add(f"{self._last_seen}/warned", 1) == 1
                if self._rank == 0 or is_first:
                    print(f"[gradsync] warning: {self._describe_wait(waited)}", file=sys.stderr)

    def _describe_wait(self, waited: float) -> str:
        absent = [0]
        if self._key:
            ranks = range(self._world_size)
            absent = [rank for rank in ranks if not self._store.check([f"{self._key}/{rank}"])] or [
                0
            ]
        shown = ",".join(map(str, absent[:_RANKS_SHOWN])) + ",..." * (len(absent) > _RANKS_SHOWN)
        who = f"rank {shown} has" if len(absent) == 1 else f"ranks {shown} have"
        return f"{who} not joined the job after {waited:.0f} s. {_ADVICE}"
