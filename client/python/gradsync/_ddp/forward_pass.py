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
from gradsync._watch.watcher import Watcher, watching

# A forward may return the same leaf tensor in every step. This holds each such leaf's hook, by
# model, so that a new mark replaces the old one and hooks do not pile up.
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


def note_forward(parameter_set: ParameterSet, synchronise: bool, unmarked: bool) -> None:
    """Records whether the latest forward wants a step, and whether its results lack marks."""
    for owner in parameter_set.owners():
        owner.expects_step, owner.outputs_are_unmarked = synchronise, unmarked


@watching
def _watch_forward(watcher: Watcher, parameter_set: ParameterSet, inputs: object) -> None:
    session, queue, ranks = watcher.session, watcher.queue, parameter_set.ranks
    parameter_set.unsynced_check.finish(watcher)
    parameter_set.batches.note_forward(session, queue, ranks, parameter_set.module, inputs)


def prepare(parameter_set: ParameterSet, inputs: object) -> None:
    """Does what is due before a forward: checks of weights and inputs, and buffers' broadcast."""
    non_finite.check_weights(parameter_set)
    if parameter_set.reducer is not None and parameter_set.is_open and not private.in_backward():
        _watch_forward(parameter_set, inputs)
    parameter_set.sync_buffers_for_forward()
    if torch.is_grad_enabled():
        fingerprint.offer(parameter_set)
        if parameter_set.bucket_views is not None and parameter_set.reducer is not None:
            parameter_set.bucket_views.reserve(parameter_set, parameter_set.reducer)
        note_forward(parameter_set, False, unmarked=False)


@private.never_compiled
def begin(parameter_set: ParameterSet) -> native.Phase:
    """Enters the forward phase. Returns the phase before it, for `end` to restore."""
    parameter_set.forwards_running += 1
    return rank_session.enter(native.Phase.FORWARD)


@private.never_compiled
def end(parameter_set: ParameterSet, phase_before: native.Phase) -> None:
    parameter_set.forwards_running -= 1
    rank_session.enter(phase_before)


def mark(parameter_set: ParameterSet, output: object) -> None:
    """Hooks the tensors in `output`, so that a backward which reaches one knows its wrapper.

    As in DDP, that backward is a step unless `no_sync` is in force now, as the forward returns.
    """
    if not torch.is_grad_enabled():
        return
    synchronise = parameter_set.syncing
    # A returned parameter is not marked. It has a hook, and a mark would outlive this forward.
    results = [
        tensor
        for tensor in _tensors_in(output, set())
        if tensor.requires_grad and not isinstance(tensor, nn.Parameter)
    ]
    note_forward(parameter_set, synchronise, unmarked=not results)
    if not any(owner.is_trainable for owner in parameter_set.owners()):
        return

    weak = weakref.ref(parameter_set)

    def reached(_: object) -> None:
        if (still_wrapped := weak()) is not None:
            backward_pass.on_output(still_wrapped, synchronise)

    for tensor in results:
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(reached)
            continue
        marks = _leaf_marks.setdefault(tensor, weakref.WeakKeyDictionary())
        if parameter_set in marks:
            marks[parameter_set].remove()
        marks[parameter_set] = tensor.register_hook(torch.utils.hooks.unserializable_hook(reached))
