"""Times each forward and backward of watched models, and sends a record of each backward."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from gradsync._base import frames
from gradsync._base.load import native
from gradsync._compat import torch_private as private
from gradsync._observe.loss_scale import LossScaling
from gradsync._watch import discovery, unmanaged
from gradsync._watch.model import WatchedModel, like_ranks_group
from gradsync._watch.watcher import Watcher, watching

# If a model is never called as a whole, as under Lightning, submodules this deep are timed.
_DEEPEST_TIMED_LEVEL = 3

Run = Callable[[], Any]
run_with_wrappers: Callable[[Run, bool, tuple[Any, ...], tuple[Any, ...]], Any] | None = None
"""Set by the wrapper, which takes its steps there. It has the contract of `around_engine`."""


def _enter(watcher: Watcher, phase: native.Phase) -> native.Phase:
    watcher.session.compute_stream = watcher.session.stream
    return watcher.session.enter(phase)


@watching
def _begin_forward(
    watcher: Watcher, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> native.Phase | None:
    """Returns the phase to restore, or None if this call is part of a forward or a backward."""
    if watcher.forwards_running or watcher.is_in_backward or not watcher.session.is_training_thread:
        return None
    model = next((each for each in watcher.models if id(module) in each.timed), None)
    if model is not None:
        model.backwards_without_forward = 0
        if module is model.root():
            model.batches.note_forward(
                watcher.session, watcher.queue, model.data_ranks, module, (args, kwargs)
            )
    watcher.forwards_running, watcher.may_be_averaging = 1, False
    return _enter(watcher, native.Phase.FORWARD)


@watching
def _end_forward(watcher: Watcher, phase_before: native.Phase | None) -> None:
    if phase_before is not None:
        watcher.forwards_running = 0
        watcher.session.enter(phase_before)


def time_forward(module: nn.Module) -> None:
    private.surround_call(module, _begin_forward, _end_forward)


def _modules_down_to(module: nn.Module, level: int) -> Iterator[nn.Module]:
    yield module
    for child in module.children() if level > 0 else ():
        yield from _modules_down_to(child, level - 1)


def _time_forwards_of(model: WatchedModel) -> None:
    level = model.backwards_without_forward
    model.backwards_without_forward += 1
    if (root := model.root()) is not None and level <= _DEEPEST_TIMED_LEVEL:
        for module in _modules_down_to(root, level):
            if not isinstance(module, torch.jit.ScriptModule):
                model.timed.add(id(module))
                time_forward(module)


def notice_averaging(watcher: Watcher) -> None:
    """Finds the like ranks of models that the script averages itself, from what it has reduced."""
    elements = sum(count for model, count in watcher.reached if not model.description.shardings)
    if watcher.reduced and elements:
        ((ranks, reduced),) = watcher.reduced.most_common(1)
        for model, _ in watcher.reached:
            if reduced * 2 >= elements and not model.like_ranks:
                model.like_ranks = model.data_ranks = ranks
                watcher.like_ranks = watcher.like_ranks or ranks


class _Backward:
    """One outermost backward. It is recorded only if the process has no wrapper."""

    def __init__(self, watcher: Watcher, roots: tuple[Any, ...]) -> None:
        watcher.backwards += 1
        self._probe = unmanaged.GradientProbe()
        self._phase_before = None
        if private.runs_eagerly():
            watcher.queue.poll()
        if not discovery.open_wrappers() and private.runs_eagerly():
            notice_averaging(watcher)
            if not any(model.steps and model.root() is not None for model in watcher.models):
                watcher.search()
            for model in watcher.models:
                model.begin_backward()
                model.check_weights()
            if not watcher.session.client.has_failed():
                watcher.session.updates.forget_completed()
            self._scaling = LossScaling(roots)
            self._phase_before = _enter(watcher, native.Phase.BACKWARD)
            watcher.is_in_backward = True
        watcher.reduced.clear()
        watcher.gradients.clear()
        watcher.may_be_averaging = True

    def end(self, watcher: Watcher, raised: bool) -> None:
        self._probe.end()
        if self._phase_before is None:
            return
        watcher.is_in_backward = False
        try:
            if not raised:
                self._record(watcher)
        finally:
            watcher.has_synchronised = watcher.has_mixed = False
            watcher.session.enter(self._phase_before)

    def _record(self, watcher: Watcher) -> None:
        if watcher.has_synchronised:
            watcher.synchronised, watcher.unsynchronised = watcher.synchronised + 1, 0
        else:
            watcher.unsynchronised += 1
        watcher.reached, records = [], []
        watcher.models = [model for model in watcher.models if model.root() is not None]
        for model in watcher.models:
            gradients = model.note_remaining_gradients()
            if not model.used:
                continue
            elements = 0
            for index in model.description.unmanaged.intersection(gradients):
                if private.is_plain(gradient := gradients[index]) and not gradient.is_sparse:
                    watcher.gradients[gradient.data_ptr()] = model, index
                elements += gradient.numel()
            watcher.reached.append((model, elements))
            records.append((model, self._end_step(watcher, model)))
            _time_forwards_of(model)
        shared = (model.like_ranks for model, _ in records if model.is_shared)
        watcher.like_ranks = max(shared, key=len, default=watcher.like_ranks)

        session = watcher.session
        session.updates.mark(is_step=True)
        native.send_backward_record(
            like_ranks_group(session, watcher.like_ranks),
            bool(watcher.like_ranks),
            watcher.backwards,
            watcher.synchronised,
            watcher.unsynchronised,
            [record for model, record in records if model.like_ranks == watcher.like_ranks],
            session.stream,
        )

    def _end_step(self, watcher: Watcher, model: WatchedModel) -> native.ModelRecord:
        unwatched = []
        if not model.like_ranks:
            unwatched.append(
                "stragglers, missing gradients, drift and NaN in updates, because no other rank "
                "was seen to train it"
            )
        elif watcher.has_uneven_load:
            unwatched.append("stragglers in forward and backward, because the ranks' loads differ")
        if model.backwards_without_forward > _DEEPEST_TIMED_LEVEL:
            unwatched.append("the forward phase, which counts as input")
        if watcher.routes_activations and model.description.unmanaged:
            unwatched.append(
                "gradients that nothing averages, because ranks may hold different experts"
            )
        is_scaled = self._scaling.explains_overflow(
            any(each.scales_loss for each in model.description.shardings)
        )
        may_have_spread = watcher.has_mixed or watcher.sends_to_peers
        return model.end_step(watcher.has_synchronised, is_scaled, may_have_spread, unwatched)


@watching
def _begin_backward(watcher: Watcher, roots: tuple[Any, ...]) -> _Backward | None:
    """Returns None while another thread runs a backward, because the watcher follows only one."""
    return None if watcher.is_in_backward else _Backward(watcher, roots)


@watching
def _end_backward(watcher: Watcher, backward: _Backward, raised: bool) -> None:
    backward.end(watcher, raised)


def around_engine(
    run: Run, accumulates: bool, roots: tuple[Any, ...], inputs: tuple[Any, ...]
) -> Any:
    """See `torch_private.surround_backward`."""
    backward = _begin_backward(roots) if accumulates and not private.in_backward() else None
    if backward is not None:
        frames.running_backward = inspect.currentframe()
    raised = True
    try:
        result = run_with_wrappers(run, accumulates, roots, inputs) if run_with_wrappers else run()
        raised = False
        return result
    finally:
        if backward is not None:
            frames.running_backward = None
            _end_backward(backward, raised)
