"""Tracks whether the updates of the weights that this rank has begun are complete.

The host runs ahead of a GPU, so an optimizer's kernels may be queued behind an all-reduce that
never completes. If that all-reduce is aborted, those kernels run on invalid gradients.
"""

import statistics
import time
import weakref
from collections import deque
from itertools import pairwise
from typing import Any

import torch

from gradsync._compat import torch_private as private

_STEPS_KEPT = 9


class QueuedUpdates:
    """The training thread calls `mark`, and any thread may call the rest."""

    def __init__(self) -> None:
        self.gpu: torch.device | None = None
        """The GPU that this rank trains on, once it has used one."""
        self.updating: weakref.WeakSet[object] = weakref.WeakSet()
        """The optimizers that are now changing the weights. ZeRO's makes collectives meanwhile."""
        # By the address of a stream: the stream, and an event behind its last mark. The event is
        # None once it is known to have completed.
        self._marks: dict[int, tuple[torch.cuda.Stream, Any]] = {}
        self._step_times: deque[float] = deque(maxlen=_STEPS_KEPT)

    def mark(self, is_step: bool = False) -> None:
        """Notes that the work which is now queued decides the weights: a step, or an update."""
        if self.gpu is None or torch.cuda.is_current_stream_capturing():
            return
        if is_step:
            self._step_times.append(time.monotonic())
        address = private.stream_of(self.gpu.index)()
        known = self._marks.get(address)
        stream = known[0] if known else torch.cuda.current_stream(self.gpu)
        self._marks[address] = stream, stream.record_event(known and known[1])

    def forget_completed(self) -> None:
        """Call this while the job is healthy, when a completed event still proves valid data."""
        for address, (stream, event) in self._marks.items():
            if event is not None and not torch.cuda.is_current_stream_capturing() and event.query():
                self._marks[address] = stream, None

    @property
    def are_known_complete(self) -> bool:
        """Whether `forget_completed` has seen every mark complete. True without a GPU."""
        marks = list(self._marks.values())
        return self.gpu is None or (bool(marks) and all(event is None for _, event in marks))

    @property
    def has_marks(self) -> bool:
        return bool(self._marks)

    def are_complete(self) -> bool:
        """Whether the GPU has passed every mark."""
        return all(event is None or event.query() for _, event in list(self._marks.values()))

    def is_gpu_idle(self) -> bool:
        if self.gpu is None:
            return True
        streams = [stream for stream, _ in list(self._marks.values())]
        return all(stream.query() for stream in [torch.cuda.default_stream(self.gpu), *streams])

    def usual_step_seconds(self) -> float:
        """About equal on all ranks, because their steps are synchronised."""
        return statistics.median([b - a for a, b in pairwise(list(self._step_times))] or [0.0])
