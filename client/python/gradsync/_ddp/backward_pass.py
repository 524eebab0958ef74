"""Follows each `backward()` from start to end, and decides which sets it steps."""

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
from gradsync._ddp.gradients import Gradients, finish_step, optimizer_in_backward
from gradsync._ddp.parameter_set import ParameterSet, Tracked
from gradsync._errors import UnsupportedError
from gradsync._observe import collectives, loss_scale
from gradsync._session import rank_session


class Mode(enum.IntEnum):
    """What a backward is to one set. Later evidence can only raise it."""

    BYPASS = enum.auto()
    """It did not come through the wrapper. It stays local, as under DDP."""
    LOCAL = enum.auto()
    STEP = enum.auto()


def _mode_without_outputs(parameters: ParameterSet) -> Mode:
    """For a backward that reaches parameters before, or without, any output of their wrapper."""
    if not parameters.is_open:
        return Mode.LOCAL
    # Like DDP, follow the latest forward: the loss may come from a result that we could not see.
    if parameters.outputs_are_opaque:
        return Mode.STEP if parameters.armed else Mode.LOCAL
    if parameters.armed and parameters.syncing:
        return Mode.STEP
    if parameters.forwards_running or not parameters.syncing or parameters.reducer is None:
        return Mode.LOCAL
    return Mode.STEP if parameters.options.averages_bypass else Mode.BYPASS


class Backward:
    """One outermost `backward()`, with those that reentrant checkpoints nest in it."""

    def __init__(self, roots: tuple[Any, ...], inputs: tuple[Any, ...]) -> None:
        ParameterSet.refresh_all()
        self._sets = ParameterSet.live()
        for each in self._sets:
            non_finite.check_weights(each)
            optimizers.notice_unseen_update(each)
        self._roots = roots
        self.is_scaled = loss_scale.is_scaled_by_hand(roots)
        """Also set when autograd reaches a loss that GradScaler has scaled."""
        self._modes: dict[ParameterSet, Mode] = {}
        self._gradients: dict[ParameterSet, Gradients] = {}
        self.direct: dict[ParameterSet, native.BorrowedGradients] = {}
        """The sets whose further gradients the native hook can take by itself."""
        # Edges do not say which parameter they lead to.
        is_limited = inputs and all(isinstance(tensor, torch.Tensor) for tensor in inputs)
        self._only = set(map(id, inputs)) if is_limited else None
        self._expected_in_order = [
            each for each in self._sets if each.keeps_order and each.armed and each.is_trainable
        ]
        self._ran_collective = False

    def reach_output(self, parameters: ParameterSet, synchronise: bool) -> None:
        only = self._only
        if only is not None and only.isdisjoint(id(t.parameter) for t in parameters.owned):
            return
        if parameters.is_trainable:
            self._raise_mode(parameters, Mode.STEP if synchronise else Mode.LOCAL)

    def reach_parameter(self, parameters: ParameterSet, tracked: Tracked) -> None:
        if parameters not in self._modes:
            self._raise_mode(parameters, _mode_without_outputs(parameters))
        if parameters.is_open:
            self._gradients[parameters].arrive(tracked.index)

    def note_collective(self) -> None:
        self._ran_collective = True
        self._keep_launch_order()

    def _raise_mode(self, parameters: ParameterSet, mode: Mode) -> None:
        reducer = parameters.reducer if parameters.is_open else None
        if parameters not in self._modes:
            if parameters.in_backward:
                raise UnsupportedError("two threads cannot run backward through one model at once")
            self._gradients[parameters] = Gradients(parameters)
            parameters.in_backward = True
            if reducer is not None:
                reducer.begin_backward()
                if self._gradients[parameters].needs_only_loans:
                    self.direct[parameters] = self._gradients[parameters].loans
                    self._gradients[parameters].postpone_arrivals()
        elif mode <= self._modes[parameters]:
            return
        self._modes[parameters] = mode
        self._keep_launch_order()
        if mode is Mode.STEP and reducer is not None and self._may_overlap(parameters):
            if parameters.keeps_order:
                parameters.settle_buffer_broadcast()
            reducer.allow_launch()
            if parameters.hook is not None:
                parameters.hook.allow_launch(parameters)

    def _may_overlap(self, parameters: ParameterSet) -> bool:
        """An order that all ranks share is certain only for a lone set."""
        if not parameters.keeps_order:
            return True
        return self._expected_in_order == [parameters] and not parameters.shares_backward

    def _keep_launch_order(self) -> None:
        in_order = [each for each in self._modes if each.keeps_order]
        if self._ran_collective or len(in_order) > 1:
            for each in in_order:
                each.shares_backward = True
                if each.reducer is not None:
                    each.reducer.hold()
                if each.hook is not None:
                    each.hook.hold(each)

    def refuse_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if private.engine_context() is not self:
            return
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for parameters, mode in self._modes.items():
            for tracked in parameters.owned:
                if mode is Mode.STEP and id(tracked.parameter) in stepped:
                    raise optimizer_in_backward(parameters.names[tracked.index])

    def catch_up(self) -> None:
        for gradients in self._gradients.values():
            gradients.catch_up()

    def finish(self) -> None:
        steps = []
        for each in self._sets:
            if (mode := self._modes.get(each)) is Mode.STEP:
                self._gradients[each].check_not_stepped()
                steps.append((each, self._gradients[each], native.Role.STEP))
            elif mode is not None and (arrived := self._gradients[each].loans.arrived):
                bypass_site = frames.caller()[0] if mode is Mode.BYPASS else None
                each.local_updates.note_backward(each.tracked[arrived[0]].parameter, bypass_site)
                if mode is Mode.BYPASS:
                    fingerprint.offer_after_bypass(each)
        finish_step(steps, self.is_scaled and not loss_scale.has_nan_loss(self._roots))

    def release(self) -> None:
        for each in self._modes:
            each.in_backward = False
            if each.reducer is not None and each.is_open:
                each.reducer.abandon_backward()
        self.direct.clear()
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
    try:
        private.set_engine_context(backward)
        try:
            with register_optimizer_step_pre_hook(backward.refuse_optimizer):
                result = run()
        finally:
            private.set_engine_context(None)
            backward.catch_up()
        backward.finish()
        return result
    finally:
        backward.release()
        rank_session.enter(phase_before)


@private.never_compiled
def _on_gradient(tracked: Tracked) -> None:
    if (parameters := tracked.owner()) is None:
        return
    if tracked.parameter.grad is not None:
        tracked.used = True
    if (backward := private.engine_context()) is not None:
        backward.reach_parameter(parameters, tracked)
    elif _mode_without_outputs(parameters) is Mode.STEP:
        raise UnsupportedError(
            f"{parameters.names[tracked.index]} got a gradient from a backward that was not "
            "started from Python, so gradsync cannot tell when it ends"
        )


def on_output(parameters: ParameterSet, synchronise: bool) -> None:
    """Autograd has reached a result of the wrapper's forward."""
    if (backward := private.engine_context()) is not None:
        for owner in parameters.owners():
            backward.reach_output(owner, synchronise)


def note_collective() -> None:
    if (backward := private.engine_context()) is not None:
        backward.note_collective()


@functools.cache
def install() -> None:
    Tracked.on_gradient = functools.partial(
        native.on_gradient, tensor_views.API, private.engine_context_or_error, _on_gradient
    )
    private.surround_backward(_around_engine)
    collectives.listeners.append(note_collective)
