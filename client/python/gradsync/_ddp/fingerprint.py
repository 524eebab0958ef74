"""Digests of a model's values, by which the coordinator sees that replicas have drifted apart."""

import weakref
from collections import deque
from collections.abc import MutableMapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsync._base.load import native
from gradsync._compat import tensor_views
from gradsync._compat import torch_private as private
from gradsync._ddp import optimizers
from gradsync._ddp.parameter_set import ParameterSet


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


@dataclass
class _Pending:
    """A fingerprint that a GPU is computing. The host polls `copied`, and never waits."""

    rows: Tensor
    copied: torch.cuda.Event
    context: Context


_pending: MutableMapping[ParameterSet, deque[_Pending]] = weakref.WeakKeyDictionary()


def digest_on_device(values: list[Tensor]) -> Tensor:
    """Returns each value's sum in the first row, and each value's norm in the second."""
    sums, norms = [], []
    for value in values:
        numbers = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
        if numbers.element_size() < 2 or not numbers.is_floating_point():
            numbers = numbers.new_zeros((), dtype=torch.float32)
        wide = torch.promote_types(numbers.dtype, torch.float32)
        sums.append(numbers.sum(dtype=wide))
        norms.append(torch.linalg.vector_norm(numbers, dtype=wide))
    return torch.stack([torch.stack(sums), torch.stack(norms)])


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
    if parameter_set.comm_hook and not parameter_set.comm_hook.keeps_replicas_equal(
        parameter_set.torch_group
    ):
        return None
    if parameter_set.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None
    pending = _pending.get(parameter_set)
    while pending and pending[0].copied.query():
        arrived = pending.popleft()
        sums, norms = arrived.rows.tolist()
        reducer.fingerprints.offer(sums, norms, arrived.context)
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
    if device.type == "cpu":
        sums, norms = native.fingerprint_on_host([tensor_views.view("", value) for value in values])
        reducer.fingerprints.offer(sums, norms, context)
        return
    with torch.no_grad(), torch.autocast("cuda", enabled=False):
        rows = digest_on_device(values).to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(device).record_event()
    _pending.setdefault(parameter_set, deque()).append(_Pending(rows, copied, context))
