"""Checks the parameters that an optimizer trains and that no framework or wrapper averages.

The script may average their gradients itself, or mean them to differ between ranks. So this only
sends fingerprints of their values and gradients, and the coordinator reports what really differs.
"""

import weakref
from collections.abc import MutableMapping
from dataclasses import dataclass, field

from torch.optim import Optimizer

from gradsync._base import frames
from gradsync._base.load import native
from gradsync._compat import torch_private as private
from gradsync._watch import discovery, measures, replica_checks
from gradsync._watch.holdings import Holdings, parameters_of
from gradsync._watch.watcher import Watcher


@dataclass
class _History:
    """What is known of one optimizer's unmanaged parameters, each by its position."""

    updates: int = 0
    shared_updates_seen: int = -1
    unproven: set[int] = field(default_factory=set)
    from_backward: set[int] = field(default_factory=set)
    """Those that backward has been seen to give a gradient. Others may be shards or copies."""


_histories: MutableMapping[Optimizer, _History] = weakref.WeakKeyDictionary()


class GradientProbe:
    """Made before a backward, to see which unmanaged parameters get their gradients from it."""

    def __init__(self) -> None:
        self._before = [
            (history, position, parameter, private.state_of(parameter.grad))
            for optimizer, history in (_histories.items() if _histories else ())
            if history.unproven and replica_checks.is_due(history.updates)
            for position, parameter in enumerate(parameters_of(optimizer))
            if position in history.unproven
        ]

    def end(self) -> None:
        for history, position, parameter, before in self._before:
            if private.state_of(parameter.grad) not in (before, None):
                history.unproven.discard(position)
                history.from_backward.add(position)


def before_update(watcher: Watcher, optimizer: Optimizer, holdings: Holdings) -> None:
    is_shared = holdings.has_wrapped or any(model.is_shared for model in holdings.models)
    watcher.shared_updates += is_shared
    if not holdings.unmanaged:
        return
    # An optimizer that steps many times between two updates of the model is solving a problem of
    # the rank's own, such as finding an adversarial example. Those steps are not counted.
    history = _histories.setdefault(optimizer, _History())
    if history.shared_updates_seen == watcher.shared_updates:
        return
    history.shared_updates_seen, number = watcher.shared_updates, history.updates
    history.updates += 1
    if not replica_checks.is_due(number):
        return
    history.unproven = set(holdings.unmanaged.values()) - history.from_backward
    wrappers = discovery.open_wrappers()
    ranks = max([*(wrapper.ranks for wrapper in wrappers), watcher.like_ranks], key=len)
    # An expert's parameters may start equal on all ranks. Without the first round, the coordinator
    # takes every parameter that differs to be split among the ranks.
    if len(ranks) < 2 or (number == 0 and watcher.routes_activations):
        return

    held = parameters_of(optimizer)
    parameters = [held[position] for position in holdings.unmanaged.values()]
    has_framework = wrappers or any(model.description.shardings for model in watcher.models)
    check = replica_checks.Check(
        native.Likeness.UNMANAGED,
        "",
        [
            replica_checks.spec_of(n, p.dtype, p.shape)
            for n, p in zip(holdings.unmanaged, parameters, strict=True)
        ],
        number,
        frozen=[
            at
            for at, position in enumerate(holdings.unmanaged.values())
            if position in history.unproven
        ],
        moment=watcher.reductions[ranks]
        + sum(each.steps for each in wrappers if each.ranks == ranks),
        may_be_split=watcher.splits_layers or not has_framework,
        call_site=frames.caller()[0],
    )
    fingerprints = [
        measures.fingerprint(parameters),
        measures.fingerprint([p.grad for p in parameters]),
    ]
    check.send(watcher.session, ranks, watcher.queue, fingerprints)
