"""The objects that a script has registered, and how each kind is saved and restored in place."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import OutOfMemoryError, Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from gradsync._errors import GradsyncError
from gradsync._recover.state import generators, modules, optimizers
from gradsync._recover.state.cursor import has_own_state
from gradsync._recover.state.encoding import Decoder, Encoder, is_dtensor

_MAX_DEPTH = 4


def _is_object(value: object) -> bool:
    """Whether `value` is restored through its own methods."""
    return has_own_state(value) or generators.is_generator(value)


def _is_scheduler(value: object) -> bool:
    """A scheduler holds its optimizer, but does not save it. Many do not derive from PyTorch's."""
    return any("Scheduler" in base.__name__ for base in type(value).__mro__)


def _members(value: object) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, (list, tuple)) else []


def _leaves(value: object, path: str, depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    """The tensors and the objects in `value`, which dicts, lists and tuples may hold."""
    if isinstance(value, Tensor) or _is_object(value):
        yield path, value
    elif depth:
        for key, member in _members(value):
            if not isinstance(member, (int, float, str)):
                yield from _leaves(member, f"{path}/{key}", depth - 1)


def _without_objects(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """`value`, or a copy in which None stands for each object, since those are saved by name."""
    if _is_object(value):
        return None
    if not any(_is_object(leaf) for _, leaf in _leaves(value, "", depth)):
        return value
    members = {key: _without_objects(member, depth - 1) for key, member in _members(value)}
    return members if isinstance(value, dict) else list(members.values())


def _merge(target: Any, saved: Any) -> Any:
    """Puts `saved` into `target` where that can be done in place, and returns what to keep."""
    if _is_object(target):
        return target
    if isinstance(saved, Tensor):
        # A result of some computation, such as the last loss, is replaced and not overwritten.
        is_own = isinstance(target, Tensor) and target.is_leaf
        return target if is_own and modules.copy_into(target, saved) else saved
    if isinstance(target, dict) and isinstance(saved, dict):
        merged = {key: _merge(target.get(key), each) for key, each in saved.items()}
        target.clear()
        for key, each in merged.items():
            target[key] = each
        return target
    if isinstance(target, (list, tuple)) and isinstance(saved, (list, tuple)):
        items = [_merge(target[i] if i < len(target) else None, v) for i, v in enumerate(saved)]
        if isinstance(target, list):
            target[:] = items
        is_kept = isinstance(target, list) or (
            len(target) == len(items) and all(a is b for a, b in zip(target, items, strict=True))
        )
        return target if is_kept else saved
    return saved


class Registry:
    """Raises TypeError for a value that cannot be restored in place."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = {name: value for name, value in values.items() if value is not None}
        for name, value in self._values.items():
            is_container = isinstance(value, (Tensor, dict, list))
            has_leaves = isinstance(value, tuple) and any(_leaves(value, name))
            if not (is_container or has_leaves or _is_object(value)):
                raise TypeError(
                    f"Resumable cannot restore {name}, a {type(value).__name__}, in place. It "
                    "takes tensors, dicts, lists, random generators, and objects with state_dict "
                    "and load_state_dict. Keep a number in a dict."
                )

    def _all(self, kind: Any) -> dict[str, Any]:
        leaves = (leaf for name, value in self._values.items() for leaf in _leaves(value, name))
        return {path: leaf for path, leaf in leaves if isinstance(leaf, kind)}

    def _objects(self) -> dict[str, Any]:
        """Optimizers come after the others, which may change their parameters or their rates."""
        objects = [(path, each) for path, each in self._all(object).items() if _is_object(each)]
        return dict(sorted(objects, key=lambda pair: isinstance(pair[1], Optimizer)))

    def _parameters(self) -> dict[str, Tensor]:
        return self._all(Tensor) | {
            f"{path}/{name}": parameter
            for path, module in self._all(nn.Module).items()
            for name, parameter in module.named_parameters()
        }

    @functools.cached_property
    def has_loader(self) -> bool:
        """Whether the script has registered a loader that saves its own position."""
        return bool(self._all(DataLoader))

    def weights(self) -> list[Tensor]:
        """The tensors in which NaN means that training has gone wrong."""
        states = (each for optimizer in self.optimizers() for each in optimizer.state.values())
        return [
            *(p for module in self._all(nn.Module).values() for p in module.parameters()),
            *(tensor for tensor in self._all(Tensor).values() if isinstance(tensor, nn.Parameter)),
            *(
                value
                for state in states
                for _, value in _members(state)
                if isinstance(value, Tensor)
            ),
        ]

    def optimizers(self) -> list[Optimizer]:
        """Those that are registered, and those inside registered objects other than schedulers."""
        found = [
            each
            for owner in self._objects().values()
            if isinstance(owner, Optimizer) or not _is_scheduler(owner)
            for each in (
                [owner] if isinstance(owner, Optimizer) else optimizers.inner_optimizers(owner)
            )
        ]
        for optimizer in found:  # The list grows meanwhile.
            found += [each for each in optimizers.inner_optimizers(optimizer) if each not in found]
        return found

    @functools.cached_property
    def meshes(self) -> list[Any]:
        # Between a forward and its backward, FSDP's modules hold plain tensors. So this is cached.
        optimized = [p for o in self.optimizers() for g in o.param_groups for p in g["params"]]
        tensors: list[Any] = [*self._parameters().values(), *optimized]
        return list(dict.fromkeys(t.device_mesh for t in tensors if is_dtensor(t)))

    def encode(self, encoder: Encoder) -> dict[str, Any]:
        objects: dict[str, Any] = {}
        for path, each in self._objects().items():
            if isinstance(each, nn.Module):
                state = each.state_dict()
                objects[path] = {
                    "state": encoder.encode(state, path),
                    "extras": encoder.encode(modules.extras_of(each, state), f"{path}:"),
                    "shapes": modules.shapes_of(each),
                }
                continue
            if isinstance(each, Optimizer):
                names = {id(parameter): name for name, parameter in self._parameters().items()}
                state = optimizers.state_of(each, names)
            else:
                is_generator = generators.is_generator(each)
                state = generators.state_of(each) if is_generator else each.state_dict()
            objects[path] = {"state": encoder.encode(state, path)}
        values = {n: encoder.encode(_without_objects(v), n) for n, v in self._values.items()}
        gradients = {
            p: t.grad for p, t in self._all(Tensor).items() if t.is_leaf and t.requires_grad
        }
        return {
            "objects": objects,
            "values": values,
            "gradients": encoder.encode(gradients, "gradients:"),
        }

    def first_difference(self, tree: dict[str, Any]) -> str | None:
        """Why `tree`, a result of `encode`, cannot be from this script's objects."""
        objects = self._objects()
        then, now = {*tree["values"], *tree["objects"]}, {*self._values, *objects}
        if odd := sorted(then ^ now):
            return f"only {'the snapshot' if odd[0] in then else 'this job'} has {odd[0]}"
        for path, module in self._all(nn.Module).items():
            if difference := modules.first_difference(
                tree["objects"][path].get("shapes", {}), module
            ):
                return f"{path}'s parameter {difference}"
        return None

    def restore(self, tree: dict[str, Any], tensors: dict[str, Tensor], is_final: bool) -> None:
        """Raises ValueError, with the name of the object, if that does not take its state."""
        decoder = Decoder(tensors, self.meshes)
        path = ""
        try:
            for path, value in self._values.items():
                if _merge(value, saved := decoder.decode(tree["values"][path])) is not value:
                    shape = list(getattr(saved, "shape", ()))
                    raise ValueError(f"the snapshot has a {type(saved).__name__} {shape or ''}")
            for path, gradient in decoder.decode(tree["gradients"]).items():
                self._all(Tensor)[path].grad = gradient
            for path, each in self._objects().items():
                self._restore_object(each, tree["objects"][path], tensors, is_final)
        except (GradsyncError, OutOfMemoryError):  # These say nothing about the snapshot.
            raise
        except Exception as error:
            raise ValueError(f"{path} does not take its saved state: {error}") from error

    def _restore_object(
        self, each: Any, tree: dict[str, Any], tensors: dict[str, Tensor], is_final: bool
    ) -> None:
        decoder = Decoder(tensors, self.meshes)
        if isinstance(each, nn.Module):
            # A module copies from its state, unless a layer keeps a part of it as extra state.
            keeps = any(str(key).endswith("_extra_state") for key, _ in tree["state"]["items"])
            each.load_state_dict(Decoder(tensors, self.meshes, not keeps).decode(tree["state"]))
            modules.restore_extras(each, decoder.decode(tree["extras"]))
        elif isinstance(each, Optimizer):
            optimizers.restore(each, decoder.decode(tree["state"]), self._parameters(), is_final)
        elif generators.is_generator(each):
            generators.set_state(each, decoder.decode(tree["state"]))
        else:
            each.load_state_dict(decoder.decode(tree["state"]))
