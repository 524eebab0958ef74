"""The random generators of a rank: the global ones, and those that a loader holds."""

import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from gradsync._compat import torch_private as private

_COUNTERS = "epoch", "iteration"
_MAX_DEPTH = 6
_MAX_ITEMS = 16


def global_state() -> dict[str, Any]:
    state = {"torch": torch.get_rng_state(), "random": random.getstate()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        state["numpy"] = numpy_random.get_state(legacy=False)
    return state


def set_global_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["random"])
    if "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"])
    if "numpy" in state:
        import numpy

        numpy.random.set_state(state["numpy"])


def is_generator(value: object) -> bool:
    numpy_random = sys.modules.get("numpy.random")
    return (
        isinstance(value, (torch.Generator, random.Random))
        and not isinstance(value, random.SystemRandom)
    ) or (
        numpy_random is not None
        and isinstance(value, (numpy_random.Generator, numpy_random.RandomState))
    )


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _members(value: Any) -> Iterator[tuple[object, object]]:
    if isinstance(value, (enumerate, zip, map)):
        yield from enumerate(value.__reduce__()[1])
    elif isinstance(value, (list, tuple)):
        yield from enumerate(value if len(value) <= _MAX_ITEMS else ())
    elif isinstance(value, dict):
        yield from ((k, v) for k, v in value.items() if type(k) is str and len(value) <= _MAX_ITEMS)
    elif not isinstance(value, (torch.Tensor, type, type(sys))):
        # A loader's persistent iterator is left out, because only later epochs have one.
        yield from (
            (k, v) for k, v in getattr(value, "__dict__", {}).items() if k != private.WORKERS
        )


def _reachable(root: object) -> dict[str, Any]:
    """The objects that an iterable holds in its attributes, such as its sampler, by their paths."""
    found, seen, level = {"": root}, {id(root)}, {"": root}
    for _ in range(_MAX_DEPTH):
        deeper = {}
        for path, owner in level.items():
            for name, member in _members(owner):
                if id(member) not in seen and not isinstance(member, (int, float, str, bytes)):
                    seen.add(id(member))
                    deeper[f"{path}.{name}"] = member
        found |= (level := deeper)
    return found


def loader_state(iterable: object) -> dict[str, Any]:
    """What decides the order of an iterable's next pass, apart from the global generators."""
    state: dict[str, Any] = {"generators": {}, "counters": {}, "has_workers": {}}
    for path, member in _reachable(iterable).items():
        attributes = getattr(member, "__dict__", {})
        if is_generator(member):
            state["generators"][path] = state_of(member)
        elif issubclass(type(member), DataLoader) and attributes.get("persistent_workers"):
            state["has_workers"][path] = attributes.get(private.WORKERS) is not None
        if counters := {n: attributes[n] for n in _COUNTERS if type(attributes.get(n)) is int}:
            state["counters"][path] = counters
    return state


def set_loader_state(iterable: object, state: dict[str, Any]) -> None:
    """This may draw from the global generators, so set those afterwards."""
    members = _reachable(iterable)
    # A loader draws a seed when it starts its persistent workers, and not when it reuses them.
    for path, has_workers in state["has_workers"].items():
        if path in members and has_workers != (getattr(members[path], private.WORKERS) is not None):
            setattr(members[path], private.WORKERS, None)
            if has_workers:
                iter(members[path])
    for path, saved in state["generators"].items():
        if is_generator(members.get(path)):
            set_state(members[path], saved)
    for path, counters in state["counters"].items():
        if hasattr(members.get(path), "__dict__"):
            vars(members[path]).update(counters)
