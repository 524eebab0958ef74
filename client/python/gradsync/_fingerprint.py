"""Digests of a model's values, by which the coordinator sees that replicas have drifted apart."""

import weakref
from collections.abc import MutableMapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsync import _optimizers, _tensors
from gradsync import _torch_private as private
from gradsync._load import native
from gradsync._parameter_set import ParameterSet


@dataclass
class _OnItsWay:
    """From a GPU, which the host never waits for."""

    steps: int
    rows: Tensor
    copied: torch.cuda.Event
    learning_rates: list[float]


_on_their_way: MutableMapping[ParameterSet, _OnItsWay] = weakref.WeakKeyDictionary()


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
    reducer, device = parameters.reducer, parameters.device
    if reducer is None or not parameters.is_open or private.in_backward():
        return
    if parameters.hook and not parameters.hook.keeps_replicas_equal(parameters.torch_group):
        return
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return
    if (pending := _on_their_way.get(parameters)) is not None and pending.copied.query():
        sums, norms = _on_their_way.pop(parameters).rows.tolist()
        reducer.set_fingerprint(pending.steps, sums, norms, pending.learning_rates)
    if not reducer.claim_fingerprint():
        return
    values = [tracked.parameter for tracked in parameters.tracked]
    # After a local backward, a script such as SAM may have moved the weights for a while.
    if any(tracked.used for tracked in parameters.tracked):
        return
    if not all(_is_readable(value, device) for value in values):
        return
    rates = _optimizers.learning_rates(values)
    if device.type == "cpu":
        sums, norms = native.fingerprint_on_host([_tensors.view("", value) for value in values])
        reducer.set_fingerprint(reducer.steps, sums, norms, rates)
        return
    with torch.no_grad(), torch.autocast("cuda", enabled=False):
        rows = digest_on_device(values).to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(device).record_event()
    _on_their_way[parameters] = _OnItsWay(reducer.steps, rows, copied, rates)
