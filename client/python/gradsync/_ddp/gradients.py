"""Lends a model's `.grad` tensors to the native client for one step, and stores the results."""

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

_Participant = tuple[native.Reducer, native.Role, int, bool]


def optimizer_in_backward(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"an optimizer that steps inside backward is not supported: {name} was updated, or its "
        "gradient cleared, before the ranks had averaged it. Step after backward() returns."
    )


class Gradients:
    """One model's gradients in one backward. Keeps alive each tensor that the reducer borrows."""

    def __init__(self, parameter_set: ParameterSet) -> None:
        parameter_set.require_supported()
        self._set = parameter_set
        self._steps_before = parameter_set.reducer.steps if parameter_set.reducer else 0
        stream = (
            None
            if parameter_set.device.type == "cpu"
            else private.stream_of(parameter_set.device.index)
        )
        self.borrowed = native.BorrowedGradients(
            tensor_views.API, parameter_set.reducer, parameter_set.tracked, stream
        )
        self._kept: list[Tensor] = []
        self._dense_results: list[tuple[Tensor, Tensor]] = []
        self._row_results: list[tuple[Tensor, Tensor, Tensor]] = []
        if parameter_set.bucket_views is not None and parameter_set.reducer is not None:
            parameter_set.bucket_views.refresh(parameter_set, parameter_set.reducer)

    @property
    def can_skip_python(self) -> bool:
        """Whether the native gradient hook may call `borrowed.arrive` in place of `arrive`."""
        return self._set.comm_hook is None and (
            self._set.bucket_views is None or self._set.bucket_views.is_idle
        )

    def postpone_arrivals(self) -> None:
        """Puts off all work on arriving gradients until `catch_up`, if nothing needs them sooner.

        Over shared memory no bucket is launched before the verdict. The first step is not put off,
        so that an optimizer that steps inside backward is refused at once.
        """
        parameter_set, reducer = self._set, self._set.reducer
        if (
            reducer is not None
            and reducer.is_direct
            and reducer.steps
            and parameter_set.may_postpone_arrivals
        ):
            self.borrowed.postpone(parameter_set)

    def catch_up(self) -> None:
        """Handles the postponed arrivals. Call it when backward has ended or raised."""
        self._set.may_postpone_arrivals &= self.borrowed.catch_up()

    def arrive(self, index: int) -> None:
        """Handles a gradient that autograd has just accumulated."""
        parameter_set = self._set
        if parameter_set.bucket_views is not None and parameter_set.reducer is not None:
            parameter_set.bucket_views.move_in(parameter_set, parameter_set.reducer, index)
        self.borrowed.arrive(index)

    def check_not_updated(self) -> None:
        if (index := self.borrowed.first_updated()) is not None:
            raise optimizer_in_backward(self._set.names[index])

    def lend_all(self, reducer: native.Reducer, role: native.Role) -> None:
        """After backward: lends the buffers, and gradients that did not arrive or have changed."""
        if self._set.bucket_views is not None:
            self._set.bucket_views.move_out(self._set, keep_used=True)
        for index in self.borrowed.outdated(reducer, self._set):
            self._lend(reducer, index, cast(Tensor, self._set.tracked[index].parameter.grad))
        copies = self._set.copy_buffers() if role is native.Role.STEP else None
        self._buffers = copies or self._set.borrow_buffers()
        reducer.declare_buffers(self._buffers.views)
        if self._set.comm_hook is not None:
            self._set.comm_hook.arrived = self.borrowed.arrived

    def _lend(self, reducer: native.Reducer, index: int, gradient: Tensor) -> None:
        tracked = self._set.tracked[index]
        parameter = tracked.parameter
        self._check(index, gradient)
        flags = tracked.used, not parameter.requires_grad
        if gradient.is_sparse:
            rows = gradient.detach().coalesce()
            coordinates = rows.indices().t().contiguous()
            values = rows.values().resolve_conj().resolve_neg().contiguous()
            # `coalesce` has then made no copy, and the values may be a view of another parameter's
            # dense gradient, which the step overwrites.
            if gradient.is_coalesced():
                values = values.clone()
            self._kept += coordinates, values
            addresses = coordinates.data_ptr(), values.data_ptr()
            reducer.set_rows(index, len(values), rows.sparse_dim(), *addresses, *flags)
            return
        if not tensor_views.is_raw(gradient):
            gradient = parameter.grad = gradient.resolve_conj().resolve_neg()
        self.borrowed.note(index, gradient)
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

    def allocate_results(self, reducer: native.Reducer) -> None:
        """After the verdict: allocates for gradients that only other ranks have, and for rows."""
        for index in reducer.missing_memory() if self._set.comm_hook is None else ():
            parameter = self._set.tracked[index].parameter
            if self._set.tracked[index].owner() is not self._set:
                continue
            if parameter.grad is not None:  # Sparse here, but dense on another rank.
                parameter.grad = parameter.grad.to_dense()
                self._lend(reducer, index, parameter.grad)
                continue
            result = self._empty_gradient(index)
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

    def _empty_gradient(self, index: int) -> Tensor:
        parameter, views = self._set.tracked[index].parameter, self._set.bucket_views
        if views is not None and (view := views.view_for(parameter, index)) is not None:
            return view
        return torch.empty_like(parameter, dtype=tensor_views.gradient_dtype(parameter))

    def give_own_memory(self, reducer: native.Reducer, index: int) -> None:
        """Replaces a gradient that shares memory with another by a copy."""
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
            gradient = tracked.parameter.grad = self._empty_gradient(index)
        (torch.view_as_real(gradient.data) if gradient.is_complex() else gradient.data).copy_(
            average
        )

    def store_results(self, reducer: native.Reducer, is_scaled: bool) -> None:
        """Sets `.grad` for the results that were not written in place, if the step took place."""
        if reducer.steps == self._steps_before:
            return
        if (hook := self._set.comm_hook) is not None:
            if (averages := hook.take_averages()) is None:
                return  # The gradients are still local, so the next step must average them.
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
        if self._set.bucket_views is not None:
            self._set.bucket_views.move_back(self._set, reducer)
        self._set.local_updates.forget_gradients()
        for tracked in self._set.owned:
            tracked.used = False
        self._set.expects_step = self._set.outputs_are_unmarked = self._set.has_told_join = False


def take_step(
    steps: list[tuple[ParameterSet, Gradients]],
    role: native.Role,
    is_scaled: bool = False,
    leave_divisor: bool = False,
) -> None:
    """Reports the models together, and returns when their gradients have been written."""

    def lend(parameter_set: ParameterSet, gradients: Gradients) -> _Participant:
        if parameter_set.session is not None:
            parameter_set.session.require_open()
            parameter_set.session.note_threads()
        parameter_set.make_owed_buffer_broadcast()
        reducer = parameter_set.reducer or parameter_set.register()
        reducer.non_finite.set_loss_scaled(is_scaled)
        gradients.lend_all(reducer, role)
        return reducer, role, tensor_views.current_stream(parameter_set.device), leave_divisor

    # Ranks have launched different numbers of buckets so far, but only of models whose forward
    # announced this step. Those models' buckets go before another's broadcast or registration.
    ordered = [step for step in steps if step[0].needs_order]
    announced = [step for step in ordered if step[0].expects_step] or ordered
    others = [step for step in steps if step not in announced]
    participants = [lend(*step) for step in announced]
    if participants and any(e.reducer is None or e.owes_buffer_broadcast for e, _ in others):
        native.launch_ordered(participants)
    participants += [lend(*step) for step in others]
    steps, reducers = announced + others, [participant[0] for participant in participants]
    aliased = native.aliased_gradients(reducers)

    def prepare(position: int) -> None:
        # Gradients that share memory are copied here: before any result is written, but after the
        # reports, in which a replaced gradient would count as late.
        while aliased:
            holder, index = aliased.pop()
            steps[holder][1].give_own_memory(reducers[holder], index)
        steps[position][1].allocate_results(reducers[position])

    try:
        native.take_step(participants, prepare)
    finally:
        for reducer, (_, gradients) in zip(reducers, steps, strict=True):
            gradients.store_results(reducer, is_scaled)
    if steps and (session := steps[0][0].session) is not None:
        session.updates.mark(is_step=True)
        # The stop may have come before that mark, and the rank has then been judged without it.
        if session.updates.gpu is not None:
            session.client.raise_if_failed()
