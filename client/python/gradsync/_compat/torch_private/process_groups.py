"""The private side of process groups: their stores, timeouts, creation and destruction."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from gradsync._compat.torch_private.patching import surround_method


def default_store() -> dist.Store:
    return distributed_c10d._get_default_store()


def tcp_store_under(store: dist.Store) -> dist.TCPStore | None:
    """Returns the TCPStore beneath any PrefixStores, or None for another kind of store."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, dist.TCPStore) else None


def surround_rendezvous(
    around: Callable[[dist.Store, int, int], tuple[dist.Store, Callable[[], object]]],
) -> None:
    """Lets `around(store, rank, world_size)` replace the store that `init_process_group` finds.

    `around` returns the store to use, and a function to call once the default group has been made.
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
    """Returns the longest timeout among the group's backends, or None if none exposes a timeout."""
    timeouts = []
    for device in group._device_types:
        with suppress(AttributeError, RuntimeError):
            timeouts.append(cast(Any, group._get_backend(device)).options._timeout)
    return max(timeouts, default=None)


def on_timeout_set(callback: Callable[[dist.ProcessGroup, timedelta], None]) -> None:
    """Calls `callback(group, timeout)` after the script has changed a group's timeout."""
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
    """A process group that PyTorch is about to create."""

    name: str
    ranks: list[int]
    """The members' global ranks. Empty unless this is a subgroup of the default group."""
    is_member: bool
    """Whether this rank is in the group. All ranks call `new_group`, members or not."""
    backend: str
    timeout: timedelta | None
    device_id: torch.device | None


def surround_group_creation(around: Callable[[NewGroup, Callable[[], Any]], Any]) -> None:
    """Sends the creation of each process group through `around(group, create)`."""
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
            given.get("device_id"),
        )
        return around(group, lambda: create(*args, **kwargs))

    distributed_c10d._new_process_group_helper = surrounded


def all_groups() -> list[dist.ProcessGroup]:
    return list(distributed_c10d._world.pg_map)


def has_failed(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether the group's backend has seen an error or a timeout. False if it cannot tell."""
    with suppress(AttributeError, RuntimeError):
        return bool(cast(Any, group._get_backend(device)).get_error().name != "SUCCESS")
    return False


def before_shutdown(callback: Callable[[], object]) -> None:
    """Calls `callback` whenever `destroy_process_group` is about to shut a group down."""

    def around(_: dist.ProcessGroup, shut_down: Callable[[], None]) -> None:
        callback()
        shut_down()

    surround_method(dist.ProcessGroup, "shutdown", around)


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
    """Calls `created` after the default group is made, and `destroyed` as it is destroyed."""
    update = distributed_c10d._update_default_pg

    def update_and_notify(group: dist.ProcessGroup | None) -> None:
        if group is None:
            destroyed()
        update(group)
        if group is not None:
            created()

    distributed_c10d._update_default_pg = update_and_notify  # type: ignore[assignment]
