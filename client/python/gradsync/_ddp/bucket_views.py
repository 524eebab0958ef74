"""`gradient_as_bucket_view`: gradients that live in their buckets, and are averaged there."""

import ctypes
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsync._base.load import native
from gradsync._compat import tensor_views
from gradsync._ddp.parameter_set import ParameterSet


@dataclass(frozen=True)
class _Place:
    position: int
    offset: int
    strides: list[int]


class BucketViews:
    def __init__(self) -> None:
        self._made_for: object = None
        self._lengths: list[int] = []
        self._places: dict[int, _Place] = {}
        self._flats: dict[int, Tensor] = {}
        self._reserved: dict[int, Tensor] = {}
        self._reserved_for: object = None

    @property
    def is_idle(self) -> bool:
        """No bucket leaves before the verdict, so none has gradients living in it."""
        return not self._places

    def reserve(self, parameters: ParameterSet, reducer: native.Reducer) -> None:
        """Before a forward: makes the first buckets, if the gradients have just been freed.

        They then take the gradients' room in the heap. Made during backward, they would lie among
        activations, and keep the heap from shrinking after those.
        """
        if self._flats or self._reserved_for == _state_of(parameters, reducer):
            return
        self._reserved, self._reserved_for = {}, _state_of(parameters, reducer)
        for position, (length, places) in enumerate(reducer.layouts()):
            members = [parameters.tracked[index].parameter for index, _, _ in places]
            if all(member.grad is None for member in members):
                self._reserved[position] = _new_bucket(length, members[0])
        if self._reserved and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)  # What is left of that room.

    def follow(self, parameters: ParameterSet, reducer: native.Reducer) -> None:
        """Notices a new plan or model. To be called before the others, in each backward."""
        made_for = _state_of(parameters, reducer)
        if made_for == self._made_for:
            return
        # Buckets stay lent until the next plan, and are sent until then.
        self.move_out(parameters)
        layouts = reducer.layouts()
        if made_for != self._reserved_for:
            self._reserved = {}
        self._made_for, self._flats = made_for, {}
        self._lengths = [length for length, _ in layouts]
        self._places = {
            index: _Place(position, offset, strides)
            for position, (_, places) in enumerate(layouts)
            for index, offset, strides in places
        }

    def move_in(self, parameters: ParameterSet, reducer: native.Reducer, index: int) -> None:
        """A gradient has arrived. One that does not fit its place stays where it is."""
        if (place := self._places.get(index)) is None:
            return
        parameter = parameters.tracked[index].parameter
        if place.position not in self._flats:
            if reducer.has_left(index):
                return
            if (flat := self._reserved.pop(place.position, None)) is None:
                flat = _new_bucket(self._lengths[place.position], parameter)
            reducer.lend(place.position, flat, flat.data_ptr(), flat.nbytes)
            self._flats[place.position] = flat
        gradient, view = parameter.grad, self.place_for(parameter, index)
        if gradient is None or view is None or gradient.requires_grad:
            return
        if not tensor_views.is_raw(gradient) or gradient.data_ptr() != view.data_ptr():
            parameter.grad = view.copy_(gradient) if _is_alike(gradient, view) else gradient

    def place_for(self, parameter: Tensor, index: int) -> Tensor | None:
        """None unless its bucket has been lent, and lays it out as autograd would."""
        place = self._places.get(index)
        if place is None or (flat := self._flats.get(place.position)) is None:
            return None
        # Unlike a slice, this has a version of its own, by which a late change is seen.
        view = flat.new_empty(0)
        view.set_(flat.untyped_storage(), place.offset, parameter.shape, place.strides)
        steps = zip(parameter.shape, parameter.stride(), place.strides, strict=True)
        return view if all(size < 2 or a == b for size, a, b in steps) else None

    def move_out(self, parameters: ParameterSet, keep_used: bool = False) -> None:
        """Saves gradients that are to be left alone from being overwritten with their bucket."""
        if not self._flats:
            return
        addresses = {flat.data_ptr() for flat in self._flats.values()}
        for tracked in parameters.tracked:
            if keep_used and tracked.used and tracked.owner() is parameters:
                continue
            gradient = tracked.parameter.grad
            is_dense = gradient is not None and gradient.layout is torch.strided
            if gradient is not None and is_dense and _storage_of(gradient) in addresses:
                tracked.parameter.grad = gradient.clone()


def _state_of(parameters: ParameterSet, reducer: native.Reducer) -> object:
    return parameters.revision, reducer.plan_version, reducer.has_changes


def _new_bucket(length: int, member: Tensor) -> Tensor:
    return torch.zeros(length, dtype=tensor_views.gradient_dtype(member), device=member.device)


def _storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_alike(gradient: Tensor, view: Tensor) -> bool:
    same = (gradient.shape, gradient.dtype, gradient.device) == (
        view.shape,
        view.dtype,
        view.device,
    )
    return same and type(gradient) is Tensor and gradient.layout is torch.strided
