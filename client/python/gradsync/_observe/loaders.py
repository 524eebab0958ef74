"""Times the batches that DataLoaders give, for findings about slow ranks and slow input.

A DataLoader's workers prefetch while their rank waits for other ranks. So the time that a rank
waits for a batch can hide slow workers, and the workers' own time is reported as well.
"""

import functools
import time
import weakref
from collections import deque
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from gradsync._compat import loader_workers
from gradsync._compat import torch_private as private
from gradsync._compat.loader_workers import Workers
from gradsync._session import rank_session

_WINDOW_BATCHES_PER_WORKER = 8


class _BatchTimer:
    """Estimates how often one iterator's workers, running in parallel, can deliver a batch."""

    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self._totals = deque([(0, 0.0)], maxlen=_WINDOW_BATCHES_PER_WORKER * workers.count)
        self._waits: deque[float] = deque(maxlen=self._totals.maxlen)
        self._fetch_seconds = 0.0

    def seconds_per_batch(self, waited: float) -> float:
        """Records a batch for which the caller `waited`, and returns the updated estimate."""
        self._totals.append(self.workers.totals())
        self._waits.append(waited)
        (batches_then, seconds_then), (batches, seconds) = self._totals[0], self._totals[-1]
        if batches > batches_then:
            self._fetch_seconds = (seconds - seconds_then) / (batches - batches_then)
        # Passing a batch from a worker to the rank also takes time, which shows only as waiting.
        # The longest wait is left out, because it may have been the wait for the workers to start.
        usual_wait = (sum(self._waits) - max(self._waits)) / len(self._waits)
        return max(self._fetch_seconds / self.workers.count, usual_wait)


_timers: MutableMapping[object, _BatchTimer] = weakref.WeakKeyDictionary()
listeners: list[Callable[[object, Any], None]] = []
"""Each is called with a DataLoader's iterator and a batch that the training thread has taken."""


@functools.cache
def install() -> None:
    private.surround_loaders(_around_start, _around_next)


def _around_start(loader: "DataLoader[Any]", start: Callable[[], object]) -> object:
    """Makes a DataLoader's iterator, with `Workers` standing in as its `worker_init_fn`."""
    if rank_session.current() is None or loader.num_workers == 0:
        return start()
    script_init = loader.worker_init_fn
    loader.worker_init_fn = workers = Workers(loader.num_workers, script_init)
    try:
        iterator = start()
    finally:
        loader.worker_init_fn = script_init
    _timers[iterator] = _BatchTimer(workers)
    return iterator


def _around_next(iterator: object, take: Callable[[], Any]) -> Any:
    """Takes a batch, and reports how long the rank waited and how long its workers needed."""
    if torch.compiler.is_compiling() or (session := rank_session.current()) is None:
        return take()
    timer, is_training_thread = _timers.get(iterator), session.is_training_thread
    if is_training_thread:
        loader_workers.awaited.append(timer.workers if timer else None)
    began = time.perf_counter()
    try:
        batch = take()
    finally:
        if is_training_thread:
            loader_workers.awaited.pop()
    waited = time.perf_counter() - began

    if timer is not None:
        session.client.note_batch(waited * is_training_thread, timer.seconds_per_batch(waited))
    else:
        # This loader has no worker processes. If a background thread reads it ahead of the training
        # thread, that thread counts as its one worker.
        session.client.note_batch(0, waited * (not is_training_thread))
    for listener in listeners if is_training_thread else ():
        listener(iterator, batch)
    return batch
