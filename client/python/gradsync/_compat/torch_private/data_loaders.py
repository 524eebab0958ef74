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
