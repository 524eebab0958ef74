"""The bucket object that a communication hook is called with."""

import torch
from torch import Tensor

from gradsync._compat import tensor_views


class GradBucket:
    """Has the methods of `dist.GradBucket`, which Python cannot construct."""

    def __init__(self, index: int, is_last: bool, parameters: list[Tensor]) -> None:
        self._index, self._is_last, self._parameters = index, is_last, parameters
        dtype = tensor_views.gradient_dtype(parameters[0])
        self._pair = (2,) if dtype.is_complex else ()
        self._lengths = [each.numel() * (2 if self._pair else 1) for each in parameters]
        self.length = sum(self._lengths)
        self._buffer = torch.empty(self.length, dtype=dtype.to_real(), device=parameters[0].device)

    def index(self) -> int:
        return self._index

    def is_last(self) -> bool:
        return self._is_last

    def parameters(self) -> list[Tensor]:
        return list(self._parameters)

    def buffer(self) -> Tensor:
        return self._buffer

    def set_buffer(self, buffer: Tensor) -> None:
        self._buffer = buffer

    def gradients(self) -> list[Tensor]:
        return self.split(self._buffer)

    def split(self, flat: Tensor) -> list[Tensor]:
        """Each parameter's part of `flat`. A complex parameter's has a last dimension of two."""
        pieces = zip(flat.split(self._lengths), self._parameters, strict=True)
        return [piece.view((*parameter.shape, *self._pair)) for piece, parameter in pieces]
