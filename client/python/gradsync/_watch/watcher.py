"""The state that watching keeps for one session, and the guard that keeps it from ending a job."""

import functools
import sys
import time
from collections import Counter
from collections.abc import Callable, Hashable, MutableMapping
from typing import Concatenate, ParamSpec, TypeVar

from gradsync._base import frames
from gradsync._compat import torch_private as private
from gradsync._compat.torch_private.sharding import Ranks
from gradsync._errors import GradsyncError
from gradsync._observe.waiting import PendingCall
from gradsync._session import rank_session
from gradsync._session.rank_session import Session
from gradsync._watch import discovery
from gradsync._watch.model import WatchedModel
from gradsync._watch.readback import ReadbackQueue

_P = ParamSpec("_P")
_R = TypeVar("_R")

# Finding the models reads the whole heap. After a few searches, it gets this share of the time.
_FREE_SEARCHES = 8
_SEARCH_SHARE = 0.002


class Watcher:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.queue = ReadbackQueue()
        self.models: list[WatchedModel] = []
        self.searches = 0
        """How often `search` has run. What is derived from `models` is stale after each run."""
        self._declared: Counter[str] = Counter()
        self._next_search = 0.0

        self.backwards = 0
        self.synchronised = 0
        self.unsynchronised = 0
        """This and the two before are those of BackwardRecord, in watch.proto."""
        self.like_ranks: Ranks = ()
        """Those of the last shared model that had gradients."""
        self.shared_updates = 0
        """How often an optimizer has updated a shared or a wrapped model."""
        self.forwards_running = 0
        self.is_in_backward = False

        # What the rank's collectives have shown since the last backward ended.
        self.has_synchronised = False
        self.has_mixed = False
        """Activations or gradients of other ranks have come in, inside forward or backward."""
        self.may_be_averaging = False
        """True from the start of a backward until the next update has ended, or forward begun."""
        self.reduced: Counter[Ranks] = Counter()
        """By group, the elements that the script has reduced while `may_be_averaging`."""
        self.reached: list[tuple[WatchedModel, int]] = []
        """The models that had gradients in the last backward, and the elements of those."""
        self.gradients: dict[int, tuple[WatchedModel, int]] = {}
        """By address, the model and the index of each gradient that no framework manages."""
        self.unmatched: dict[int, PendingCall] = {}
        """For each group, the last labelled collective that has gone ahead unchecked."""
        self.last_call: PendingCall | None = None

        # What they have shown at any time.
        self.reductions: Counter[Ranks] = Counter()
        """By group, how many reductions the script has made."""
        self.sends_to_peers = False
        self.routes_activations = False
        """There was an all_to_all inside backward, as with experts spread over the ranks."""
        self.has_uneven_load = False
        self.splits_layers = False
        """There was a collective inside backward that moved neither parameters nor gradients."""

    def search(self) -> bool:
        """Looks for models again, unless that has taken too long lately. Returns whether it did."""
        began = time.monotonic()
        if self.searches >= _FREE_SEARCHES and began < self._next_search:
            return False
        known = {(id(model.root()), tuple(model.description.names)): model for model in self.models}
        self.models = []
        for root, description in discovery.find_models():
            if (model := known.get((id(root), tuple(description.names)))) is None:
                model = WatchedModel(self.session, self.queue, self._declared, root, description)
            model.redescribe(description)
            self.models.append(model)
        self.searches += 1
        self._next_search = began + (time.monotonic() - began) / _SEARCH_SHARE
        return True

    def model_with(self, key: Hashable) -> WatchedModel | None:
        """The model that has the parameter with `key`, which a framework is about to move."""

        def find() -> WatchedModel | None:
            return next(
                (m for m in self.models if key in m.index_of and m.root() is not None), None
            )

        return find() or (find() if self.search() else None)


_watchers: MutableMapping[Session, Watcher] = {}
_has_given_up = False


def current() -> Watcher | None:
    if (session := rank_session.current()) is None or _has_given_up:
        return None
    if session not in _watchers:
        _watchers.clear()
        _watchers[session] = Watcher(session)
    return _watchers[session]


def contained(function: Callable[_P, _R]) -> Callable[_P, _R | None]:
    """If `function` fails, watching ends with a warning, and the job goes on.

    Watching reads the private state of frameworks, which a new version may change.
    """

    @functools.wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R | None:
        global _has_given_up
        try:
            return function(*args, **kwargs)
        except (
            AttributeError,
            ImportError,
            LookupError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            if isinstance(error, GradsyncError) or frames.was_raised_by_script(error):
                raise
            _has_given_up = True
            sys.stderr.write(
                "[gradsync] warning: this rank now checks only its collectives and its wrapped "
                f"models, because {function.__module__}.{function.__name__} raised {error!r}.\n"
            )
            return None

    return run


def watching(function: Callable[Concatenate[Watcher, _P], _R]) -> Callable[_P, _R | None]:
    """Makes a hook of `function`: it is given the watcher, is `contained`, and is never compiled.

    Without a watcher the hook does nothing, and returns None.
    """
    guarded = contained(function)

    def hook(*args: _P.args, **kwargs: _P.kwargs) -> _R | None:
        watcher = current()
        return None if watcher is None else guarded(watcher, *args, **kwargs)

    return private.never_compiled(hook)
