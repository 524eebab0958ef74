"""Summaries of tensors: whether they are finite, and their fingerprints."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradsync._base.load import native
from gradsync._compat import tensor_views
from gradsync._compat import torch_private as private
from gradsync._compat.torch_private.sharding import local_part
from gradsync._watch.readback import Readback


def numbers_of(tensor: Tensor | None) -> Tensor | None:
    """This rank's values of `tensor` as a plain dense tensor, or None if there are none to read.

    A script or a framework may have freed a tensor's memory for the time being.
    """
    if tensor is None or not private.is_plain(tensor := local_part(tensor)):
        return None
    if tensor.is_sparse:
        tensor = tensor.detach().coalesce().values() if tensor.is_cpu else None
    if (
        tensor is None
        or tensor.layout is not torch.strided
        or not (tensor.is_cpu or tensor.is_cuda)
    ):
        return None
    if not tensor.numel() or not tensor.untyped_storage().nbytes():
        return None
    return tensor.detach() if tensor.requires_grad else tensor


def _can_be_non_finite(numbers: Tensor) -> bool:
    return numbers.dtype.itemsize > 1 and (numbers.is_floating_point() or numbers.is_complex())


def is_finite_on_host(numbers: Tensor) -> bool:
    if not _can_be_non_finite(numbers):
        return True
    # The sum is much the quicker test, but it can overflow.
    return math.isfinite(abs(numbers.sum().item())) or bool(numbers.isfinite().all())


def find_non_finite(tensors: Sequence[Tensor | None]) -> tuple[list[int], Readback]:
    """Returns the positions of the tensors that can be checked, and whether each is finite."""
    readable = {
        position: numbers
        for position, numbers in enumerate(map(numbers_of, tensors))
        if numbers is not None and _can_be_non_finite(numbers)
    }
    gpu = next((numbers.device for numbers in readable.values() if numbers.is_cuda), None)
    if gpu is None:
        return list(readable), Readback(list(map(is_finite_on_host, readable.values())))
    on_gpu = {position: each for position, each in readable.items() if each.device == gpu}
    return list(on_gpu), Readback(private.largest_magnitudes(list(on_gpu.values())).isfinite())


def is_spoiled(weight: Tensor | None) -> bool:
    """Whether a weight holds NaN or positive infinity. This alone waits for a GPU."""
    if (numbers := numbers_of(weight)) is None or not _can_be_non_finite(numbers):
        return False
    if numbers.is_complex():
        numbers = torch.view_as_real(numbers.resolve_conj())
    return not (numbers < torch.inf).all()  # Minus infinity is common, in masks.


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


def fingerprint(tensors: Sequence[Tensor | None]) -> Readback:
    """The projections and the norms of `tensors`, as two rows; see observation.proto.

    A tensor that cannot be read counts as zeros. So does one on the CPU, if others are on a GPU.
    """
    found = [None if each is None or each.is_sparse else numbers_of(each) for each in tensors]
    device = next((n.device for n in found if n is not None and n.is_cuda), torch.device("cpu"))
    zero = torch.zeros(1, device=device)
    values = [n if n is not None and n.device == device else zero for n in found]
    if device.type == "cpu":
        return Readback(
            list(native.fingerprint_on_host([tensor_views.view("", v) for v in values]))
        )
    with torch.no_grad(), torch.autocast("cuda", enabled=False):
        return Readback(digest_on_device(values))
