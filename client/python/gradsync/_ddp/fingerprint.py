"""Digests of a model's values, by which the coordinator sees that replicas have drifted apart."""

import weakref
from collections.abc import MutableMapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsync._base.load import native
from gradsync._compat import torch_private as private
from gradsync._ddp import optimizers
from gradsync._ddp.parameter_set import ParameterSet
from gradsync._watch import measures
from gradsync._watch.readback import ReadbackQueue


@dataclass(frozen=True)
class Context:
    """The protocol's Fingerprint without its digests. The native module reads these by name."""

    steps: int
    learning_rates: list[float]
    frozen: list[int]
    unsynced_updates: int
    bypassed_updates: int
    bypass_site: str
    between_steps: bool


# The fingerprints that a GPU is still computing.
_pending: MutableMapping[ParameterSet, ReadbackQueue] = weakref.WeakKeyDictionary()


def _is_readable(value: Tensor, device: torch.device) -> bool:
    """A script may have offloaded or freed a parameter since the last step."""
    if value.device != device or value.layout is not torch.strided or not private.is_plain(value):
        return False
    return value.numel() == 0 or value.untyped_storage().nbytes() > 0


def offer(parameter_set: ParameterSet) -> None:
    """Takes a fingerprint if one is due. Call it as a forward begins that may lead to a step."""
    if (reducer := _reducer_if_possible(parameter_set)) is None or not reducer.claim_fingerprint():
        return
    # Between a local backward and the step, a method such as sharpness-aware minimisation moves
    # each rank's weights differently for a while. That is no drift.
    if not parameter_set.local_updates.has_gradients:
        _take(parameter_set, reducer, between_steps=False)


def offer_after_bypass(parameter_set: ParameterSet) -> None:
    """Takes a fingerprint after 1, 2, 4, 8, ... updates that bypassed the wrapper.

    Call it after such a backward. It cannot wait for a step, because none may ever come.
    """
    local = parameter_set.local_updates
    if (reducer := _reducer_if_possible(parameter_set)) is None or local.bypassed.bit_count() != 1:
        return
    if local.bypassed_at_fingerprint < local.bypassed:
        local.bypassed_at_fingerprint = local.bypassed
        _take(parameter_set, reducer, between_steps=True)


def _reducer_if_possible(parameter_set: ParameterSet) -> native.Reducer | None:
    """The reducer, or None if no fingerprint can be taken now. Sends those a GPU has finished."""
    reducer = parameter_set.reducer
    if reducer is None or not parameter_set.is_open or private.in_backward():
        return None
    if not parameter_set.keeps_replicas_equal:
        return None
    if parameter_set.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None
    if (queue := _pending.get(parameter_set)) is not None:
        queue.poll()
    return reducer


def _take(parameter_set: ParameterSet, reducer: native.Reducer, between_steps: bool) -> None:
    device, local = parameter_set.device, parameter_set.local_updates
    values = [tracked.parameter for tracked in parameter_set.tracked]
    if not all(_is_readable(value, device) for value in values):
        return
    context = Context(
        steps=reducer.steps,
        learning_rates=optimizers.learning_rates(values),
        frozen=[index for index, value in enumerate(values) if not value.requires_grad],
        unsynced_updates=local.unsynced,
        bypassed_updates=local.bypassed,
        bypass_site=local.bypass_site,
        between_steps=between_steps,
    )
    _pending.setdefault(parameter_set, ReadbackQueue()).add(
        [measures.fingerprint(values)],
        lambda rows: reducer.fingerprints.offer(rows[0], rows[1], context),
    )
