"""Marks a forward's results, so that a backward can tell which wrapper it went through."""

import dataclasses
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradsync._base.load import native
from gradsync._compat import torch_private as private
from gradsync._ddp import backward_pass, fingerprint, non_finite
from gradsync._ddp.parameter_set import ParameterSet
from gradsync._session import rank_session

# A leaf can be returned again and again, and keeps only its latest mark.
_leaf_marks: Any = WeakIdKeyDictionary()


def _tensors_in(value: object, seen: set[int]) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
        return
    if isinstance(value, Mapping):
        children = list(value.values())
    elif isinstance(value, (list, tuple)):
        children = list(value)
    elif dataclasses.is_dataclass(value):
        children = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        return
    if id(value) not in seen:
        seen.add(id(value))
        for child in children:
            yield from _tensors_in(child, seen)


def arm(parameters: ParameterSet, synchronise: bool, opaque: bool) -> None:
    for owner in parameters.owners():
        owner.armed, owner.outputs_are_opaque = synchronise, opaque


def prepare(parameters: ParameterSet) -> None:
    non_finite.check_weights(parameters)
    parameters.sync_buffers_for_forward()
    if torch.is_grad_enabled():
        fingerprint.offer(parameters)
        if parameters.views is not None and parameters.reducer is not None:
            parameters.views.reserve(parameters, parameters.reducer)
        arm(parameters, False, opaque=False)


@private.never_compiled
def begin(parameters: ParameterSet) -> native.Phase:
    """Returns what `end` needs."""
    parameters.forwards_running += 1
    return rank_session.enter(native.Phase.FORWARD)


@private.never_compiled
def end(parameters: ParameterSet, phase_before: native.Phase) -> None:
    parameters.forwards_running -= 1
    rank_session.enter(phase_before)


def mark(parameters: ParameterSet, output: object) -> None:
    """As in DDP, what counts is whether `no_sync` is in force when forward returns."""
    if not torch.is_grad_enabled():
        return
    synchronise = parameters.syncing
    # A parameter that is returned has its own hook, and outlives this forward.
    results = [
        tensor
        for tensor in _tensors_in(output, set())
        if tensor.requires_grad and not isinstance(tensor, nn.Parameter)
    ]
    arm(parameters, synchronise, opaque=not results)
    if not any(owner.is_trainable for owner in parameters.owners()):
        return

    weak = weakref.ref(parameters)

    def reached(_: object) -> None:
        if (still_wrapped := weak()) is not None:
            backward_pass.on_output(still_wrapped, synchronise)

    for tensor in results:
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(reached)
            continue
        marks = _leaf_marks.setdefault(tensor, weakref.WeakKeyDictionary())
        if parameters in marks:
            marks[parameters].remove()
        marks[parameters] = tensor.register_hook(torch.utils.hooks.unserializable_hook(reached))
