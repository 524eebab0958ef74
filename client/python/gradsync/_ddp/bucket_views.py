"""`gradient_as_bucket_view`: gradients that live in their buckets, and are averaged there."""

import ctypes
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import Tensor

from gradsync._base.load import native
from gradsync._compat import tensor_views
from gradsync._ddp.tracked_parameter import TrackedParameter


class ViewedModel(Protocol):
    """What BucketViews needs of its ParameterSet."""

    tracked: list[TrackedParameter]
    revision: int


@dataclass(frozen=True)
class _Location:
    """Where a gradient lies: the bucket's position in the plan, and the layout within it."""

    position: int
    offset: int
    strides: list[int]


class BucketViews:
    """Allocates one model's eager and held buckets as tensors, and makes `.grad` a view of them."""

    def __init__(self) -> None:
        self._made_for: object = None
        self._lengths: list[int] = []
        self._locations: dict[int, _Location] = {}
        self._flats: dict[int, Tensor] = {}
        self._reserved: dict[int, Tensor] = {}
        self._reserved_for: object = None
        self._copied: list[TrackedParameter] = []

    @property
    def is_idle(self) -> bool:
        """True while the plan defers every bucket, so that no gradient lives in one."""
        return not self._locations

    def reserve(self, model: ViewedModel, reducer: native.Reducer) -> None:
        """Before a forward: makes the first buckets, if the gradients have just been freed.

        The buckets then reuse the gradients' memory in the heap. If they were made during backward,
        they would lie among the activations, and keep the heap from shrinking when those are freed.
        """
        if self._flats or self._reserved_for == _state_of(model, reducer):
            return
        self._reserved, self._reserved_for = {}, _state_of(model, reducer)
        for position, (length, entries) in enumerate(reducer.layouts()):
            in_bucket = [model.tracked[index].parameter for index, _, _ in entries]
            if all(parameter.grad is None for parameter in in_bucket):
                self._reserved[position] = _new_bucket(length, in_bucket[0])
        if self._reserved and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)  # Returns the rest of the freed memory to the system.

    def refresh(self, model: ViewedModel, reducer: native.Reducer) -> None:
        """Notices a new plan or model. Call it at the start of each backward."""
        made_for = _state_of(model, reducer)
        if made_for == self._made_for:
            return
        # The reducer may go on launching the old buckets, which overwrites what lives in them.
        self._dissolve(model)
        layouts = reducer.layouts()
        if made_for != self._reserved_for:
            self._reserved = {}
        self._made_for = made_for
        self._lengths = [length for length, _ in layouts]
        self._locations = {
            index: _Location(position, offset, strides)
            for position, (_, entries) in enumerate(layouts)
            for index, offset, strides in entries
        }

    def move_in(self, model: ViewedModel, reducer: native.Reducer, index: int) -> None:
        """Moves a gradient that has just arrived into its bucket, if it fits the layout there."""
        if (location := self._locations.get(index)) is None:
            return
        if reducer.is_launched(index):
            return
        parameter = model.tracked[index].parameter
        if location.position not in self._flats:
            if (flat := self._reserved.pop(location.position, None)) is None:
                flat = _new_bucket(self._lengths[location.position], parameter)
            reducer.lend(location.position, flat, flat.data_ptr(), flat.nbytes)
            self._flats[location.position] = flat
        gradient, view = parameter.grad, self.view_for(parameter, index)
        if gradient is None or view is None or gradient.requires_grad:
            return
        if not tensor_views.is_raw(gradient) or gradient.data_ptr() != view.data_ptr():
            parameter.grad = view.copy_(gradient) if _is_alike(gradient, view) else gradient

    def view_for(self, parameter: Tensor, index: int) -> Tensor | None:
        """The parameter's part of its bucket, if that exists and has the parameter's strides."""
        location = self._locations.get(index)
        if location is None or (flat := self._flats.get(location.position)) is None:
            return None
        # A slice would share the bucket's version counter. This view has its own, which is how a
        # change to one gradient after its launch is noticed.
        view = flat.new_empty(0)
        view.set_(flat.untyped_storage(), location.offset, parameter.shape, location.strides)
        steps = zip(parameter.shape, parameter.stride(), location.strides, strict=True)
        return view if all(size < 2 or a == b for size, a, b in steps) else None

    def move_out(self, model: ViewedModel, keep_used: bool = False) -> None:
        """Copies gradients out of their buckets, so that a launch cannot overwrite them.

        With `keep_used`, those that this step is going to average stay.
        """
        if self._flats:
            self.copy_out(
                [t for t in model.tracked if not (keep_used and t.used and t.owner() is model)]
            )

    def copy_out(self, parameters: Iterable[TrackedParameter]) -> None:
        """Like `move_out`, for only these parameters."""
        addresses = {flat.data_ptr() for flat in self._flats.values()}
        for tracked in parameters:
            if _storage_of(gradient := tracked.parameter.grad) in addresses:
                tracked.parameter.grad = cast(Tensor, gradient).clone()
                self._copied.append(tracked)

    def move_back(self, model: ViewedModel, reducer: native.Reducer) -> None:
        """After a step: returns the gradients that `copy_out` moved, which frees their copies."""
        copied, self._copied = self._copied, []
        for tracked in copied if self._made_for == _state_of(model, reducer) else ():
            if tracked.owner() is model:
                self.move_in(model, reducer, tracked.index)

    def _dissolve(self, model: ViewedModel) -> None:
        """Drops the buckets one at a time, so that only one's gradients ever exist twice."""
        by_bucket = defaultdict(list)
        for tracked in model.tracked if self._flats else ():
            by_bucket[_storage_of(tracked.parameter.grad)].append(tracked)
        for position in list(self._flats):
            self.copy_out(by_bucket[self._flats[position].data_ptr()])
            del self._flats[position]
        self._copied = []


def _state_of(model: ViewedModel, reducer: native.Reducer) -> object:
    return model.revision, reducer.plan_version, reducer.has_changes


def _new_bucket(length: int, parameter: Tensor) -> Tensor:
    return torch.zeros(
        length, dtype=tensor_views.gradient_dtype(parameter), device=parameter.device
    )


def _storage_of(gradient: Tensor | None) -> int | None:
    if gradient is None or gradient.layout is not torch.strided:
        return None
    return gradient.untyped_storage().data_ptr()


def _is_alike(gradient: Tensor, view: Tensor) -> bool:
    same = (gradient.shape, gradient.dtype, gradient.device) == (
        view.shape,
        view.dtype,
        view.device,
    )
    return same and type(gradient) is Tensor and gradient.layout is torch.strided
