"""Process groups."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

import torch.distributed as dist
from torch.distributed import distributed_c10d


def default_store() -> dist.Store:
    return distributed_c10d._get_default_store()


def tcp_store_under(store: dist.Store) -> dist.TCPStore | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, dist.TCPStore) else None


def surround_rendezvous(
    around: Callable[[dist.Store, int, int], tuple[dist.Store, Callable[[], object]]],
) -> None:
    """Has `init_process_group` use the store that `around(store, rank, world_size)` returns.

    The function that it returns beside the store is called once the default group has been made.
    """
    rendezvous = distributed_c10d.rendezvous
    when_made: list[Callable[[], object]] = []

    @functools.wraps(rendezvous)
    def surrounded(*args: Any, **kwargs: Any) -> Iterator[tuple[dist.Store, int, int]]:
        def substituted(found: tuple[dist.Store, int, int]) -> tuple[dist.Store, int, int]:
            store, made = around(*found)
            when_made[:] = [made]
            return store, *found[1:]

        return map(substituted, rendezvous(*args, **kwargs))

    distributed_c10d.rendezvous = surrounded
    on_default_group(created=lambda: when_made and when_made.pop()())


def timeout_of(group: dist.ProcessGroup) -> timedelta | None:
    """The longest that PyTorch would wait in this group, if its backends callback."""
    timeouts = []
    for device in group._device_types:
        with suppress(AttributeError, RuntimeError):
            timeouts.append(cast(Any, group._get_backend(device)).options._timeout)
    return max(timeouts, default=None)


def on_timeout_set(callback: Callable[[dist.ProcessGroup, timedelta], None]) -> None:
    """Calls `callback(group, timeout)` when the script has changed a group's timeout."""
    if set_on_group := getattr(dist.ProcessGroup, "set_timeout", None):

        def set_timeout(self: dist.ProcessGroup, timeout: timedelta) -> None:
            set_on_group(self, timeout)
            callback(self, timeout)

        dist.ProcessGroup.set_timeout = set_timeout  # type: ignore[method-assign]
    if set_on_backends := getattr(distributed_c10d, "_set_pg_timeout", None):

        def set_pg_timeout(timeout: timedelta, group: dist.ProcessGroup | None = None) -> None:
            set_on_backends(timeout, group)
            callback(group or distributed_c10d._get_default_group(), timeout)

        distributed_c10d._set_pg_timeout = set_pg_timeout


@dataclass(frozen=True)
class NewGroup:
    name: str
    ranks: list[int]
    """Empty for the default group, and for one whose members PyTorch's ranks do not number."""
    is_member: bool
    backend: str
    timeout: timedelta | None


def surround_group_creation(around: Callable[[NewGroup, Callable[[], Any]], Any]) -> None:
    create = distributed_c10d._new_process_group_helper
    signature = inspect.signature(create)

    @functools.wraps(create)
    def surrounded(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        is_subgroup = dist.is_initialized() and given["store"] is default_store()
        group = NewGroup(
            given["group_name"],
            list(given["global_ranks_in_group"]) if is_subgroup else [],
            given["group_rank"] is not None,
            str(given["backend"]).replace("undefined", "gloo"),
            given.get("timeout"),
        )
        return around(group, lambda: create(*args, **kwargs))

    distributed_c10d._new_process_group_helper = surrounded


def on_group_destroyed(callback: Callable[[str], None]) -> None:
    """Calls `callback(name)` when the script has destroyed a group other than the default."""
    unregister = distributed_c10d._unregister_process_group

    def unregister_and_notify(group_name: Any) -> None:
        unregister(group_name)
        callback(group_name)

    distributed_c10d._unregister_process_group = unregister_and_notify


def on_default_group(
    created: Callable[[], object] = lambda: None, destroyed: Callable[[], object] = lambda: None
) -> None:
    update = distributed_c10d._update_default_pg

    def update_and_notify(group: dist.ProcessGroup | None) -> None:
        if group is None:
            destroyed()
        update(group)
        if group is not None:
            created()

    distributed_c10d._update_default_pg = update_and_notify  # type: ignore[assignment]
