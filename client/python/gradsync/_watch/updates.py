"""The checks that are due before an optimizer updates a watched model."""

from typing import NoReturn

from torch import Tensor
from torch.optim import Optimizer

from gradsync._base import frames
from gradsync._base.load import native
from gradsync._compat import torch_private as private
from gradsync._watch import backwards, calls, measures, unmanaged, update_guard
from gradsync._watch.holdings import holdings_of, parameters_of
from gradsync._watch.model import WatchedModel
from gradsync._watch.watcher import Watcher, watching

_MAX_NAMES_SENT = 32


@watching
def before_update(watcher: Watcher, optimizer: Optimizer) -> None:
    if not private.runs_eagerly():
        return
    calls.await_labelled_calls(watcher)
    backwards.notice_averaging(watcher)
    holdings = holdings_of(watcher, optimizer)
    unmanaged.before_update(watcher, optimizer, holdings)
    shared = [model for model in holdings.models if model.is_shared and model.steps]
    for model in holdings.models:
        _refuse_unreduced(watcher, model, holdings.models[model])
    if shared and shared[0].guards_updates:
        _guard(watcher, optimizer, shared)


@watching
def after_update(watcher: Watcher, _: Optimizer) -> None:
    watcher.may_be_averaging = False


def _refuse_unreduced(watcher: Watcher, model: WatchedModel, held: set[int]) -> None:
    keys = [key for each in model.description.shardings for key in each.unreduced()]
    left_out = sorted(held.intersection(map(model.index_of.get, keys)))
    if left_out and model.is_shared and not model.has_left_out_gradients:
        model.has_left_out_gradients = True
        names = [model.description.names[index] for index in left_out[:_MAX_NAMES_SENT]]
        native.send_unreduced_update(watcher.session.client, model.name, names, frames.caller()[0])


def _guard(watcher: Watcher, optimizer: Optimizer, models: list[WatchedModel]) -> None:
    """Checks the gradients that the optimizer is given, which other ranks' have been added to."""
    # For each model, its last step, and how many steps before that the update may also hold.
    spans = {}
    for model in models:
        if model.last_update[1] < model.steps:
            model.last_update = model.last_update[1], model.steps
        spans[model] = model.steps - 1, model.steps - 1 - model.last_update[0]

    def stop(parameter: Tensor, outcome: native.UpdateOutcome) -> NoReturn:
        named = (
            (model, name)
            for model in models
            for name, each in zip(model.description.names, model.parameters, strict=True)
            if each.trained_as == id(parameter)
        )
        model, name = next(named, (models[0], ""))
        model.stop(name, outcome, *spans[model])

    update_guard.before_update(optimizer, stop)

    # On a GPU the result comes too late to prevent the update, so it only has the weights checked.
    if watcher.session.updates.gpu is None or update_guard.skips_by_itself(optimizer):
        return
    on_gpu = [p.grad for p in parameters_of(optimizer) if p.grad is not None and p.grad.is_cuda]

    def suspect_unless(are_finite: list[bool]) -> None:
        for model in () if all(are_finite) else models:
            model.suspect(*spans[model])

    watcher.queue.add([measures.find_non_finite(on_gpu)[1]], suspect_unless)
