"""Store keys."""

from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from gradsync._base import launch_environment
from gradsync._session.rendezvous import is_launchers_store


def for_new_default_group(
    store: dist.Store, rank: int, world_size: int
) -> tuple[dist.Store, Callable[[], object]]:
    """The store for a new default group, and what to call once that group has been made.

    The launcher's store outlives ranks and groups, and PyTorch uses the same keys each time. A rank
    that comes early would read the address that a late one had before, and connect to nothing.
    """
    launch = launch_environment.current()
    if launch is None or not is_launchers_store(store, launch):
        return store, lambda: None
    generation = f"gradsync/generation{launch.generation}/size{world_size}"
    # An attempt that fails is not counted, so a rank that tries again still meets the others.
    groups_made = store.add(counter := f"{generation}/groups/{rank}", 0)
    is_first = launch.generation == groups_made == 0 and world_size == launch.world_size

    def count() -> None:
        with suppress(dist.DistError):  # Rank 0 may have finished, and taken the store with it.
            store.add(counter, 1)

    return store if is_first else dist.PrefixStore(f"{generation}/{groups_made}", store), count
