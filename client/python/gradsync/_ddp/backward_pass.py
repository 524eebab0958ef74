"""Wraps each `backward()`, and decides for which models it is a step.

The autograd engine's entry point is wrapped, because only that shows where the outermost backward
ends and whether it raised. Within it, hooks on a forward's results (see `forward_pass`) and on the
parameters show which models the backward reaches.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradsync._base import frames
from gradsync._base.load import native
from gradsync._compat import tensor_views
from gradsync._compat import torch_private as private
from gradsync._ddp import fingerprint, non_finite, optimizers
from gradsync._ddp.backward_orders import BackwardOrders
from gradsync._ddp.gradients import Gradients, optimizer_in_backward, take_step
from gradsync._ddp.parameter_set import ParameterSet
from gradsync._ddp.tracked_parameter import TrackedParameter
from gradsync._errors import UnsupportedError
from gradsync._observe.loss_scale import LossScaling
from gradsync._session import rank_session
from gradsync._watch import backwards


class Mode(enum.IntEnum):
    """What a backward means for one model. During the backward, the mode can only increase."""

    BYPASS = enum.auto()
    """The forward did not go through the wrapper. The gradients stay local, as under DDP."""
    LOCAL = enum.auto()
    """The gradients accumulate on this rank, as under `no_sync`."""
    STEP = enum.auto()
    """The gradients are averaged when the backward ends."""


def _mode_without_outputs(parameter_set: ParameterSet) -> Mode:
    """The mode of a backward that reaches a parameter before any marked result of its wrapper."""
    if not parameter_set.is_open:
        return Mode.LOCAL
    # The loss may come from a result that could not be marked. Then, as in DDP, the latest forward
    # decides.
    if parameter_set.outputs_are_unmarked:
        return Mode.STEP if parameter_set.expects_step else Mode.LOCAL
    if parameter_set.expects_step and parameter_set.syncing:
        return Mode.STEP
    if parameter_set.forwards_running or not parameter_set.syncing or parameter_set.reducer is None:
        return Mode.LOCAL
    return Mode.STEP if parameter_set.options.averages_bypass else Mode.BYPASS


class Backward:
    """One outermost `backward()`, with those that reentrant checkpoints nest in it.

    `roots` and `inputs` are the arguments `tensors` and `inputs` of `torch.autograd.backward`.
    """

    def __init__(self, roots: tuple[Any, ...], inputs: tuple[Any, ...]) -> None:
        ParameterSet.refresh_all()
        self._sets = ParameterSet.live()
        for each in self._sets:
            non_finite.check_weights(each)
            each.local_updates.begin_backward()
            optimizers.notice_unseen_update(each)
        if (session := rank_session.current()) is not None and not session.client.has_failed():
            session.updates.forget_completed()
        self._scaling = LossScaling(roots)
        self._modes: dict[ParameterSet, Mode] = {}
        self._gradients: dict[ParameterSet, Gradients] = {}
        self.fast_path: dict[ParameterSet, native.BorrowedGradients] = {}
        """The models whose further gradients need no Python. The native hook reads this by name."""
        # With `inputs`, only those tensors get gradients. But `inputs` may hold graph edges, which
        # do not say which parameter they lead to.
        is_limited = inputs and all(isinstance(tensor, torch.Tensor) for tensor in inputs)
        self._only = set(map(id, inputs)) if is_limited else None
        self._orders = BackwardOrders(self._sets)

    def reach_output(self, parameter_set: ParameterSet, synchronise: bool) -> None:
        only = self._only
        if only is not None and only.isdisjoint(id(t.parameter) for t in parameter_set.owned):
            return
        if parameter_set.is_trainable:
            self._increase_mode(parameter_set, Mode.STEP if synchronise else Mode.LOCAL)

    def reach_parameter(self, parameter_set: ParameterSet, tracked: TrackedParameter) -> None:
        if parameter_set not in self._modes:
            self._increase_mode(parameter_set, _mode_without_outputs(parameter_set))
        if parameter_set.is_open:
            self._gradients[parameter_set].arrive(tracked.index)

    def _increase_mode(self, parameter_set: ParameterSet, mode: Mode) -> None:
        reducer = parameter_set.reducer if parameter_set.is_open else None
        if parameter_set not in self._modes:
            if parameter_set.in_backward:
                raise UnsupportedError("two threads cannot run backward through one model at once")
            self._gradients[parameter_set] = Gradients(parameter_set)
            parameter_set.in_backward = True
            if reducer is not None:
                reducer.begin_backward()
                if self._gradients[parameter_set].can_skip_python:
                    self.fast_path[parameter_set] = self._gradients[parameter_set].borrowed
                    self._gradients[parameter_set].postpone_arrivals()
        elif mode <= self._modes[parameter_set]:
            return
        self._modes[parameter_set] = mode
        if mode is Mode.STEP and reducer is not None and self._orders.may_overlap(parameter_set):
            reducer.allow_launch()

    def refuse_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Raises if `optimizer` is about to apply gradients that are yet to be averaged."""
        if private.engine_context() is not self:
            return
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for parameter_set, mode in self._modes.items():
            for tracked in parameter_set.owned:
                if mode is Mode.STEP and id(tracked.parameter) in stepped:
                    raise optimizer_in_backward(parameter_set.names[tracked.index])

    def catch_up(self) -> None:
        for gradients in self._gradients.values():
            gradients.catch_up()

    def finish(self) -> None:
        """After a backward that did not raise: takes the step, and notes local gradients."""
        steps = []
        for each in self._sets:
            if (mode := self._modes.get(each)) is Mode.STEP:
                self._gradients[each].check_not_updated()
                steps.append((each, self._gradients[each]))
            elif mode is not None and (arrived := self._gradients[each].borrowed.arrived):
                bypass_site = frames.caller()[0] if mode is Mode.BYPASS else None
                each.local_updates.note_backward(each.tracked[arrived[0]].parameter, bypass_site)
                if mode is Mode.BYPASS:
                    fingerprint.offer_after_bypass(each)
        take_step(steps, native.Role.STEP, self._scaling.explains_overflow())
        for each, _ in steps:
            if sample := next((t for t in each.owned if t.parameter.grad is not None), None):
                each.local_updates.note_step(sample.parameter)

    def release(self, raised: bool) -> None:
        self._orders.end(raised)
        for each in self._modes:
            each.in_backward = False
            if each.reducer is not None and each.is_open:
                each.reducer.abandon_backward()
        self.fast_path.clear()
        self._gradients.clear()
        self._modes.clear()


def _around_engine(
    run: Callable[[], Any], accumulates: bool, roots: tuple[Any, ...], inputs: tuple[Any, ...]
) -> Any:
    outer = private.engine_context()
    if accumulates and outer is None and ParameterSet.live():
        return _run_backward(run, roots, inputs)
    if accumulates or outer is None:
        return run()
    # `autograd.grad` steps nothing, even when a backward calls it.
    with private.outside_engine_context():
        return run()


def _run_backward(run: Callable[[], Any], roots: tuple[Any, ...], inputs: tuple[Any, ...]) -> Any:
    backward = Backward(roots, inputs)
    phase_before = rank_session.enter(native.Phase.BACKWARD)
    raised = True
    try:
        private.set_engine_context(backward)
        try:
            with register_optimizer_step_pre_hook(backward.refuse_optimizer):
                result = run()
        finally:
            private.set_engine_context(None)
            backward.catch_up()
        backward.finish()
        raised = False
        return result
    finally:
        backward.release(raised)
        rank_session.enter(phase_before)


@private.never_compiled
def _on_gradient(tracked: TrackedParameter) -> None:
    if (parameter_set := tracked.owner()) is None:
        return
    if tracked.parameter.grad is not None:
        tracked.used = True
    if (backward := private.engine_context()) is not None:
        backward.reach_parameter(parameter_set, tracked)
    elif _mode_without_outputs(parameter_set) is Mode.STEP:
        raise UnsupportedError(
            f"{parameter_set.names[tracked.index]} got a gradient from a backward that was not "
            "started from Python, so gradsync cannot tell when it ends"
        )


def on_output(parameter_set: ParameterSet, synchronise: bool) -> None:
    """Called when autograd reaches a result of the wrapper's forward."""
    if (backward := private.engine_context()) is not None:
        for owner in parameter_set.owners():
            backward.reach_output(owner, synchronise)


@functools.cache
def install() -> None:
    """Starts to wrap every backward of this process. Harmless to repeat."""
    TrackedParameter.on_gradient = functools.partial(
        native.on_gradient, tensor_views.API, private.engine_context_or_error, _on_gradient
    )
    backwards.run_with_wrappers = _around_engine
