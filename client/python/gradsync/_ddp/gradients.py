"""Lends a set's `.grad` tensors to the native client for one step, and stores the results."""

from typing import cast

import torch
from torch import Tensor

from gradsync._base.load import native
from gradsync._compat import tensor_views
from gradsync._compat import torch_private as private
from gradsync._ddp import non_finite
from gradsync._ddp.buffers import StepCopies
from gradsync._ddp.parameter_set import ParameterSet
from gradsync._errors import UnsupportedError


def optimizer_in_backward(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"an optimizer that steps inside backward is not supported: {name} was updated, or its "
        "gradient cleared, before the ranks had averaged it. Step after backward() returns."
    )


class Gradients:
    """Keeps alive every tensor whose address the reducer has."""

    def __init__(self, parameters: ParameterSet) -> None:
        parameters.require_supported()
        self._set = parameters
        self._steps_before = parameters.reducer.steps if parameters.reducer else 0
        stream = (
            None if parameters.device.type == "cpu" else private.stream_of(parameters.device.index)
        )
        self.loans = native.BorrowedGradients(
            tensor_views.API, parameters.reducer, parameters.tracked, stream
        )
        self._kept: list[Tensor] = []
        self._dense_results: list[tuple[Tensor, Tensor]] = []
        self._row_results: list[tuple[Tensor, Tensor, Tensor]] = []
        if parameters.hook is not None:
            parameters.hook.begin_backward()
        if parameters.views is not None and parameters.reducer is not None:
            parameters.views.follow(parameters, parameters.reducer)

    @property
    def needs_only_loans(self) -> bool:
        """Whether `arrive` would do no more than `loans.arrive`."""
        return self._set.hook is None and (self._set.views is None or self._set.views.is_idle)

    def postpone_arrivals(self) -> None:
        """If nothing needs them sooner. A first step is watched for an optimizer in backward."""
        parameters, reducer = self._set, self._set.reducer
        if (
            reducer is not None
            and reducer.is_direct
            and reducer.steps
            and parameters.arrives_plainly
        ):
            self.loans.postpone(parameters)

    def catch_up(self) -> None:
        """Backward has ended, or raised."""
        self._set.arrives_plainly &= self.loans.catch_up()

    def arrive(self, index: int) -> None:
        """A gradient has just been accumulated."""
        parameters = self._set
        if parameters.views is not None and parameters.reducer is not None:
            parameters.views.move_in(parameters, parameters.reducer, index)
        if self.loans.arrive(index) and parameters.hook is not None:
            parameters.hook.arrive(
                parameters, index, tensor_views.current_stream(parameters.device)
            )

    def check_not_stepped(self) -> None:
        if (index := self.loans.first_stepped()) is not None:
            raise optimizer_in_backward(self._set.names[index])

    def lend_all(self, reducer: native.Reducer, role: native.Role) -> None:
        """Backward has ended: lends what did not arrive in it, or has changed since."""
        if self._set.views is not None:
            self._set.views.move_out(self._set, keep_used=True)
        for index in self.loans.unsettled(reducer, self._set):
            self._lend(reducer, index, cast(Tensor, self._set.tracked[index].parameter.grad))
        copies = self._set.copy_buffers() if role is native.Role.STEP else None
        self._buffers = copies or self._set.borrow_buffers()
        reducer.declare_buffers(self._buffers.views)

    def _lend(self, reducer: native.Reducer, index: int, gradient: Tensor) -> None:
        tracked = self._set.tracked[index]
        parameter = tracked.parameter
        self._check(index, gradient)
        flags = tracked.used, not parameter.requires_grad
        if gradient.is_sparse:
            rows = gradient.detach().coalesce()
            coordinates = rows.indices().t().contiguous()
            values = rows.values().resolve_conj().resolve_neg().contiguous()
            if gradient.is_coalesced():  # Its values may then be a view of a dense gradient.
                values = values.clone()
            self._kept += coordinates, values
            addresses = coordinates.data_ptr(), values.data_ptr()
            reducer.set_rows(index, len(values), rows.sparse_dim(), *addresses, *flags)
            return
        if not tensor_views.is_raw(gradient):
            gradient = parameter.grad = gradient.resolve_conj().resolve_neg()
        self.loans.note(index, gradient)
        reducer.set_dense(index, gradient.data_ptr(), tensor_views.strides(gradient), *flags)

    def _check(self, index: int, gradient: Tensor) -> None:
        parameter = self._set.tracked[index].parameter
        expected = parameter.shape, tensor_views.gradient_dtype(parameter), parameter.device
        if not private.is_plain(gradient):
            problem = f"is a {type(gradient).__name__}"
        elif gradient.layout not in (torch.strided, torch.sparse_coo):
            problem = f"has the layout {gradient.layout}"
        elif (found := (gradient.shape, gradient.dtype, gradient.device)) != expected:
            problem = f"is {found}, but its parameter needs {expected}"
        else:
            return
        raise UnsupportedError(f"the gradient of {self._set.names[index]} {problem}")

    def make_room(self, reducer: native.Reducer) -> None:
        """The verdict has come: allocates for the results that have no place yet."""
        for index in reducer.missing_memory() if self._set.hook is None else ():
            parameter = self._set.tracked[index].parameter
            if self._set.tracked[index].owner() is not self._set:
                continue
            if parameter.grad is not None:  # Sparse here, but dense on another rank.
                parameter.grad = parameter.grad.to_dense()
                self._lend(reducer, index, parameter.grad)
                continue
            result = self._room_for(index)
            reducer.receive_dense(index, result.data_ptr(), tensor_views.strides(result))
            self._dense_results.append((parameter, result))

        for index, sparse_dims, rows in reducer.sparse_exchanges():
            parameter = self._set.tracked[index].parameter
            coordinates = torch.empty(rows, sparse_dims, dtype=torch.int64, device=parameter.device)
            shape, dtype = (
                (rows, *parameter.shape[sparse_dims:]),
                tensor_views.gradient_dtype(parameter),
            )
            values = torch.empty(shape, dtype=dtype, device=parameter.device)
            reducer.receive_rows(index, coordinates.data_ptr(), values.data_ptr())
            self._row_results.append((parameter, coordinates, values))

    def _room_for(self, index: int) -> Tensor:
        parameter, views = self._set.tracked[index].parameter, self._set.views
        if views is not None and (place := views.place_for(parameter, index)) is not None:
            return place
        return torch.empty_like(parameter, dtype=tensor_views.gradient_dtype(parameter))

    def give_own_memory(self, reducer: native.Reducer, index: int) -> None:
        parameter = self._set.tracked[index].parameter
        if parameter.grad is not None:
            parameter.grad = parameter.grad.clone()
            self._lend(reducer, index, parameter.grad)

    def _store_average(self, index: int, average: Tensor) -> None:
        tracked = self._set.tracked[index]
        if tracked.owner() is not self._set:
            return
        gradient = tracked.parameter.grad
        if gradient is None or gradient.is_sparse:
            gradient = tracked.parameter.grad = self._room_for(index)
        (torch.view_as_real(gradient.data) if gradient.is_complex() else gradient.data).copy_(
            average
        )

    def store_results(self, reducer: native.Reducer, role: native.Role, is_scaled: bool) -> None:
        """Does nothing unless the step took place."""
        if reducer.steps == self._steps_before:
            return
        if (hook := self._set.hook) is not None:
            contributes = role is not native.Role.SKIP
            averages = hook.after_verdict(self._set, contributes, self.loans.arrived)
            for index, average in averages.items():
                self._store_average(index, average)
            if not is_scaled:
                non_finite.note_hook_results(self._set, averages.values())
        for parameter, result in self._dense_results:
            parameter.grad = result
        for parameter, coordinates, values in self._row_results:
            parameter.grad = torch.sparse_coo_tensor(
                coordinates.t(), values / reducer.divisor, parameter.shape, check_invariants=False
            ).coalesce()
        if isinstance(self._buffers, StepCopies):
            self._set.buffer_sync.reset(self._buffers)
        else:
            self._buffers.give_back()
            self._set.buffer_sync.reset()
        self._set.local_updates.forget_gradients()
        for tracked in self._set.owned:
            tracked.used = False
        self._set.armed = self._set.outputs_are_opaque = self._set.has_told_join = False


def finish_step(
    steps: list[tuple[ParameterSet, Gradients, native.Role]], is_scaled: bool = False
) -> None:
    """Reports the sets together, and returns when their gradients have been written."""
    reducers = []
    for parameters, gradients, role in steps:
        if parameters.session is not None:
            parameters.session.require_open()
            parameters.session.note_threads()
        parameters.settle_buffer_broadcast()
        reducers.append(parameters.reducer or parameters.register())
        reducers[-1].set_loss_scaled(is_scaled)
        gradients.lend_all(reducers[-1], role)
        if parameters.hook is not None:
            parameters.hook.before_report(parameters, contributes=role is native.Role.STEP)
    overlapping = native.overlapping_gradients(reducers)

    def prepare(position: int) -> None:
        """Copies come after the reports, or they would count as late, and before any result."""
        while overlapping:
            holder, index = overlapping.pop()
            steps[holder][1].give_own_memory(reducers[holder], index)
        steps[position][1].make_room(reducers[position])

    try:
        native.finish_backward(
            [
                (reducer, role, tensor_views.current_stream(parameters.device))
                for reducer, (parameters, _, role) in zip(reducers, steps, strict=True)
            ],
            prepare,
        )
    finally:
        for reducer, (_, gradients, role) in zip(reducers, steps, strict=True):
            gradients.store_results(reducer, role, is_scaled)
