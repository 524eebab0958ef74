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
    """The fields of the protocol's Fingerprint, but for the digests."""

    steps: int
    learning_rates: list[float]
    frozen: list[int]
    unsynced_updates: int
    bypassed_updates: int
    bypass_site: str
    between_steps: bool


@dataclass
class _OnItsWay:
    """From a GPU, which the host never waits for."""

    rows: Tensor
    copied: torch.cuda.Event
    context: Context


_on_their_way: MutableMapping[ParameterSet, deque[_OnItsWay]] = weakref.WeakKeyDictionary()


def digest_on_device(values: list[Tensor]) -> Tensor:
    """Each value's sum in the first row, and its norm in the second."""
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


def offer(parameters: ParameterSet) -> None:
    """To be called as a forward begins that may lead to a step."""
    if (reducer := _reducer_to_tell(parameters)) is None or not reducer.claim_fingerprint():
        return
    # After a local backward, a script such as SAM may have moved the weights for a while.
    if not parameters.local_updates.has_gradients:
        _take(parameters, reducer, between_steps=False)


def offer_after_bypass(parameters: ParameterSet) -> None:
    """To be called after a backward that bypassed the wrapper, because no step may ever come."""
    local = parameters.local_updates
    if (reducer := _reducer_to_tell(parameters)) is None or local.bypassed.bit_count() != 1:
        return
    if local.bypassed_at_fingerprint < local.bypassed:
        local.bypassed_at_fingerprint = local.bypassed
        _take(parameters, reducer, between_steps=True)


def _reducer_to_tell(parameters: ParameterSet) -> native.Reducer | None:
    """None if no fingerprint can be taken now. Also passes on those that a GPU has finished."""
    reducer = parameters.reducer
    if reducer is None or not parameters.is_open or private.in_backward():
        return None
    if parameters.hook and not parameters.hook.keeps_replicas_equal(parameters.torch_group):
        return None
    if parameters.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None
    pending = _on_their_way.get(parameters)
    while pending and pending[0].copied.query():
        arrived = pending.popleft()
        sums, norms = arrived.rows.tolist()
        reducer.set_fingerprint(sums, norms, arrived.context)
    return reducer


def _take(parameters: ParameterSet, reducer: native.Reducer, between_steps: bool) -> None:
    device, local = parameters.device, parameters.local_updates
    values = [tracked.parameter for tracked in parameters.tracked]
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
        reducer.set_fingerprint(sums, norms, context)
        return
    with torch.no_grad(), torch.autocast("cuda", enabled=False):
        rows = digest_on_device(values).to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(device).record_event()
    _on_their_way.setdefault(parameters, deque()).append(_OnItsWay(rows, copied, context))
