"""The terms in which each framework's adapter describes a model, and those that DTensors need.

An adapter has two functions. `describe(module)` returns a `Sharding` if the framework has wrapped
that very module. `surround_moves(around)` patches the framework, so that it gathers parameters and
reduces gradients through `around`.

A description is kept for as long as its model lives, and must not keep that model alive. Nor may it
hold weak references to tensors, because `torch.utils.swap_tensors` refuses such tensors.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

Ranks = tuple[int, ...]


@dataclass(frozen=True)
class Move:
    """Collectives that a framework is about to make."""

    keys: Sequence[Hashable]
    """The `key` of each parameter concerned, in the order in which the tensors hold them."""
    gradients: Sequence[Tensor] | None
    """This rank's own gradients, if they are to be reduced. None if values are to be gathered."""
    advice: str
    """What to do if the ranks' collectives do not match."""


AroundMove = Callable[[Callable[[], Move], Callable[[], Any]], Any]
"""`around(describe_move, run)` must return `run()`."""


@dataclass(frozen=True)
class Parameter:
    """One parameter of a model, wherever its framework keeps it."""

    module_id: int
    """The `id` of the module that the parameter belongs to."""
    attribute: str
    key: Hashable
    trained_as: int
    """The `id` of the tensor that an optimizer would be given."""
    dtype: torch.dtype
    shape: Sequence[int]
    """The whole shape, even if this rank holds only a shard."""
    value: Callable[[], Tensor | None]
    """Returns this rank's part of the parameter."""
    gradient: Callable[[], Tensor | None] | None
    """Returns this rank's own gradient. Absent if only a `Move` shows that."""
    is_frozen: Callable[[], bool]
    replicas: Ranks = ()
    """The ranks that should hold the same `value`. Empty if that is not known."""


@dataclass(frozen=True)
class Sharding:
    """How a framework spreads some of a model's parameters over the ranks."""

    framework: str
    parameters: list[Parameter]
    like_ranks: Ranks
    """The ranks that hold these parameters or shards of them."""
    data_ranks: Ranks = ()
    """Ranks that average these gradients with this rank, and so should have other batches."""
    unreduced: Callable[[], list[Hashable]] = field(default=list)
    """Returns the keys of the parameters with gradients that an update now would leave out."""
    optimizer_id: int = 0
    """The `id` of an optimizer that updates the parameters through copies of the framework's."""
    scales_loss: bool = False
    unwatched: str = ""
    """For the job's summary: what the framework hides."""


def ranks_in(group: dist.ProcessGroup | None) -> Ranks:
    """Empty for None, and for a group that has been destroyed since the model was made."""
    with suppress(KeyError, ValueError):
        return () if group is None else tuple(sorted(dist.get_process_group_ranks(group)))
    return ()


def is_dtensor(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor. Any other tensor is returned as it is."""
    return getattr(tensor, "_local_tensor", tensor)


@functools.lru_cache(64)
def _ranks_along(mesh: Any, varies: tuple[bool, ...]) -> Ranks:
    if (coordinate := mesh.get_coordinate()) is None:
        return ()
    index = tuple(slice(None) if free else at for free, at in zip(varies, coordinate, strict=True))
    return tuple(sorted(mesh.mesh[index].flatten().tolist()))


def mesh_ranks(dtensor: Any) -> Ranks:
    return _ranks_along(dtensor.device_mesh, (True,) * dtensor.device_mesh.ndim)


def replica_ranks(dtensor: Any) -> Ranks:
    """The ranks that hold the same shard of a DTensor as this rank."""
    return _ranks_along(dtensor.device_mesh, tuple(p.is_replicate() for p in dtensor.placements))


def weakly(owner: Any, read: Callable[[Any], Any], gone: Any = None) -> Callable[[], Any]:
    """Returns a function that gives `read(owner)`, or `gone` once `owner` has been freed."""
    weak = weakref.ref(owner)
    return lambda: gone if (alive := weak()) is None else read(alive)


def parameters_in(module: nn.Module) -> list[tuple[Tensor, Parameter]]:
    """The parameters that `module` itself holds, each with its description."""

    def describe(name: str, tensor: Tensor) -> Parameter:
        def read(what: Callable[[Tensor], Any], gone: Any = None) -> Callable[[], Any]:
            def look_up(owner: nn.Module) -> Any:
                found = owner._parameters.get(name)
                return gone if found is None else what(found)

            return weakly(module, look_up, gone)

        return Parameter(
            id(module),
            name,
            key=id(tensor),
            trained_as=id(tensor),
            dtype=tensor.dtype,
            shape=tuple(tensor.shape),
            value=read(local_part),
            gradient=read(lambda found: found.grad if found.is_leaf else None),
            is_frozen=read(lambda found: not found.requires_grad, gone=True),
            replicas=replica_ranks(tensor) if is_dtensor(tensor) else (),
        )

    return [
        (tensor, describe(name, tensor))
        for name, tensor in module._parameters.items()
        if tensor is not None and not nn.parameter.is_lazy(tensor)
    ]


def surround_function(owner: Any, name: str, around: AroundMove, move: Callable[..., Move]) -> None:
    """Patches a function or method. `move` is given its arguments, and describes what it moves."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def surrounded(*args: Any, **kwargs: Any) -> Any:
        return around(lambda: move(*args, **kwargs), lambda: function(*args, **kwargs))

    setattr(owner, name, surrounded)
