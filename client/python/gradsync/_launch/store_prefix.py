"""Keeps each default process group from reading the keys of an earlier one.

The launcher's store outlives restarts and process groups, and PyTorch uses the same keys each time.
A rank that arrives early would read the old address of a rank that is late, and connect to nothing.
"""

from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from gradsync._base import launch_environment
from gradsync._session.rendezvous import is_launchers_store


def for_new_default_group(
    store: dist.Store, rank: int, world_size: int
) -> tuple[dist.Store, Callable[[], object]]:
    """Returns the store for a new default group, and a function to call once that has been made.

    The very first group gets the launcher's store unchanged. Each later group gets its own prefix.
    """
    launch = launch_environment.current()
    if launch is None or not is_launchers_store(store, launch):
        return store, lambda: None
    generation = f"gradsync/generation{launch.generation}/size{world_size}"
    # Only a group that was made is counted. So a rank that retries a failed `init_process_group`
    # still uses the same prefix as the others.
    groups_made = store.add(counter := f"{generation}/groups/{rank}", 0)
    is_first = launch.generation == groups_made == 0 and world_size == launch.world_size

    def count() -> None:
        # The store is gone if the process that served it has already finished.
        with suppress(dist.DistError):
            store.add(counter, 1)

    return store if is_first else dist.PrefixStore(f"{generation}/{groups_made}", store), count
