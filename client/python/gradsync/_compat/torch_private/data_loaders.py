"""Patches of DataLoader's private classes, through which batches are timed."""

from collections.abc import Callable
from typing import Any

import torch

from gradsync._compat.torch_private.patching import surround_method


def surround_loaders(
    start: Callable[[Any, Callable[[], object]], object],
    take: Callable[[object, Callable[[], Any]], Any],
) -> None:
    """Patches how all DataLoaders make their iterators, and how those give batches.

    The patches call `start(loader, make_iterator)` and `take(iterator, next_batch)`.
    """
    surround_method(torch.utils.data.DataLoader, "_get_iterator", start)
    surround_method(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", take)


def surround_fetch(around: Callable[[Callable[[], Any]], Any]) -> None:
    """Sends the making of each batch through `around(fetch)`. Call this in a worker process."""
    fetchers = torch.utils.data._utils.fetch
    for fetcher in (fetchers._MapDatasetFetcher, fetchers._IterableDatasetFetcher):
        surround_method(fetcher, "fetch", lambda _, fetch: around(fetch))


def sampler_of(iterator: Any) -> object:
    """The sampler that gives a DataLoader's iterator its single indices."""
    return getattr(iterator._index_sampler, "sampler", iterator._index_sampler)


def batches_taken(iterator: Any) -> int:
    """How many batches a DataLoader's iterator has given in its present pass."""
    return int(iterator._num_yielded)


def sample_skipper(iterator: Any) -> Callable[[], None] | None:
    """Returns a function that passes over a batch without loading it.

    Returns None unless the iterator reads a map-style dataset, and does so in this process.
    """
    in_process = type(iterator) is torch.utils.data.dataloader._SingleProcessDataLoaderIter
    if not in_process or isinstance(iterator._dataset, torch.utils.data.IterableDataset):
        return None

    def skip() -> None:
        iterator._next_index()
        iterator._num_yielded += 1

    return skip


def has_persistent_workers(iterator: Any) -> bool:
    return bool(iterator._persistent_workers)


WORKERS = "_iterator"
"""The attribute in which a DataLoader keeps the iterator of its persistent workers, or None."""
