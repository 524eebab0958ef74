"""The private attributes of `nn.Module`."""

import functools
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from gradsync._compat.torch_private.patching import (
    never_compiled_when_called_natively,
    surround_method,
)

MODULE_TABLES = "_parameters", "_modules"
"""The names of the dicts in which a module keeps its parameters and its submodules."""


def buffers(modules: list[tuple[str, nn.Module]]) -> Iterator[tuple[str, Tensor]]:
    """Like `named_buffers(remove_duplicate=False)`, from a result of `named_modules`."""
    for prefix, module in modules:
        for name, buffer in module._buffers.items():
            if buffer is not None:
                yield (f"{prefix}.{name}" if prefix else name), buffer


def ignored_names(module: nn.Module) -> set[str]:
    """Returns the names of the parameters and buffers that the script has told DDP to ignore."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def class_name(module: nn.Module) -> str:
    """The name of the script's class. `fully_shard` and `replicate` give a module a new class."""
    kind = type(module)
    while len(kind.__bases__) == 2 and kind.__bases__[0].__module__.startswith("torch.distributed"):
        kind = kind.__bases__[1]
    return kind.__name__


class _SurroundedCall:
    """Stands in a module's `_compiled_call_impl`, through which `Module.compile` diverts its calls.

    Forward hooks would not do. They are pickled with the module, TorchScript and `torch.compile`
    try to compile them, and they turn off fast paths. All of those ignore this attribute.
    """

    def __init__(
        self, module: nn.Module, begin: Callable[..., Any], end: Callable[[Any], None]
    ) -> None:
        self._module, self._begin, self._end = weakref.ref(module), begin, end
        self.compiled = module._compiled_call_impl

    @functools.partial(never_compiled_when_called_natively, recursive=False)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        assert module is not None
        call: Any = module._call_impl if self.compiled is None else self.compiled
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        begun = self._begin(module, args, kwargs)
        try:
            return call(*args, **kwargs)
        finally:
            self._end(begun)

    def __bool__(self) -> bool:
        """Libraries test the attribute, to learn whether the module is compiled."""
        return self.compiled is not None

    def __reduce__(self) -> tuple[Any, ...]:
        """A module with its own `__getstate__` may pickle the attribute. It is loaded as None."""
        return type(None), ()


def surround_call(module: nn.Module, begin: Callable[..., Any], end: Callable[[Any], None]) -> None:
    """Has each call of `module` run between `begin(module, args, kwargs)` and `end(its result)`.

    A call from inside compiled code may skip both. Repeating this for a module does nothing.
    """
    _keep_calls_from_copies()
    if not isinstance(module._compiled_call_impl, _SurroundedCall):
        vars(module)["_compiled_call_impl"] = _SurroundedCall(module, begin, end)


@functools.cache
def _keep_calls_from_copies() -> None:
    """`nn.DataParallel` copies a module's attributes, and the copy would call the original."""

    def replicate(_: nn.Module, make: Callable[[], nn.Module]) -> nn.Module:
        replica = make()
        if isinstance(surrounded := replica._compiled_call_impl, _SurroundedCall):
            vars(replica)["_compiled_call_impl"] = surrounded.compiled
        return replica

    surround_method(nn.Module, "_replicate_for_data_parallel", replicate)


REPLICATE_MODULE = "torch.distributed._composable.replicate"
"""The module to give to `note_replicated_models`."""
_replicated: MutableMapping[nn.Module, "weakref.ref[Any]"] = weakref.WeakKeyDictionary()


def note_replicated_models(module: ModuleType) -> None:
    """Patches the `replicate` that is built on DDP, so that `replicated_model` knows its models."""

    def note(state: Any, collect: Callable[[], None]) -> None:
        _replicated[state._param_list] = weakref.ref(state)
        collect()

    surround_method(module._ReplicateState, "_collect_params", note)


def replicated_model(wrapped: nn.Module) -> nn.Module:
    """The script's model. That is `wrapped`, unless `replicate` gave DDP a list of parameters."""
    state = _replicated.get(wrapped, lambda: None)()
    return wrapped if state is None else state.module


def named_parameters(wrapped: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Every name of every parameter of `wrapped`, as they are named in `replicated_model`."""
    if (state := _replicated.get(wrapped, lambda: None)()) is None:
        return wrapped.named_parameters(remove_duplicate=False)
    return zip(state._param_names, state._param_list, strict=True)


def metric_state(module: Any) -> dict[str, Any] | None:
    """The attributes in which a metric of torchmetrics keeps its sums. None for another module."""
    if not hasattr(type(module), "metric_state") or not hasattr(module, "_update_count"):
        return None
    return {**module.metric_state, "_update_count": module._update_count}
