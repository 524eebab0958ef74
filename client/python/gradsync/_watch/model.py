"""One watched model, and what is known of its current step."""

import hashlib
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NoReturn

import torch.distributed as dist
from torch import Tensor, nn

from gradsync._base.load import native
from gradsync._compat import torch_private as private
from gradsync._compat.torch_private.sharding import Ranks
from gradsync._observe.announcements import Label
from gradsync._session.rank_session import Session
from gradsync._watch import measures, replica_checks
from gradsync._watch.batches import BatchDigests
from gradsync._watch.discovery import Description
from gradsync._watch.readback import Readback, ReadbackQueue

_LABELS_KEPT = 4096


def like_ranks_group(session: Session, ranks: Ranks) -> native.Group:
    """The group of `ranks`, or of all ranks if that is empty."""
    if ranks:
        return session.observer_group("like ranks", ranks)
    return session.observer_group("all ranks", tuple(range(dist.get_world_size())))


class WatchedModel:
    """An *index* is a position in `description.names`."""

    def __init__(
        self,
        session: Session,
        queue: ReadbackQueue,
        declared: Counter[str],
        root: nn.Module,
        description: Description,
    ) -> None:
        """`declared` is shared by the session's models. It tells apart those that look alike."""
        self._session, self._queue, self._declared = session, queue, declared
        self._twin = 0
        self.root = weakref.ref(root)
        self.name = description.name
        self.like_ranks: Ranks = ()
        self.data_ranks: Ranks = ()
        self.redescribe(description)
        self.batches = BatchDigests(self.name)
        self.steps = 0
        """The number of backwards that have given the model gradients."""
        self.last_update = 0, 0
        """The range of steps whose gradients went into the latest update."""
        self.has_left_out_gradients = False
        """An update has been reported for leaving out gradients that were not reduced yet."""
        self.backwards_without_forward = 0
        """For how many steps in a row no call of the model's modules was seen."""
        self.timed: set[int] = set()
        """The `id` of each module whose calls are timed as the model's forward."""
        self.used: dict[int, None] = {}
        """The parameters that have had a gradient in this backward, in their order of arrival."""
        self._checks: list[tuple[list[int], Readback]] = []
        self._before: dict[int, object] = {}  # The state of each gradient before this backward.
        self._synchronised_steps = 0
        self._suspect: tuple[int, int] | None = None
        self._reporter: native.WatchedModel | None = None
        self._unwatched = ""
        self._labels: dict[tuple[tuple[int, ...], bool], Label] = {}
        self.checks_gradients, self.guards_updates = native.non_finite_policy(session.client)

    def redescribe(self, description: Description) -> None:
        """Takes a later description of the same parameters."""
        self.description, self.parameters = description, description.parameters
        self.index_of = {parameter.key: index for index, parameter in enumerate(self.parameters)}
        self.gradient_readers = {
            index: each.gradient for index, each in enumerate(self.parameters) if each.gradient
        }
        shardings = description.shardings
        self.like_ranks = max([s.like_ranks for s in shardings], key=len, default=self.like_ranks)
        self.data_ranks = max([s.data_ranks for s in shardings], key=len, default=self.data_ranks)

    @property
    def is_shared(self) -> bool:
        """Whether other ranks are known to train the model together with this one."""
        return len(self.like_ranks) > 1

    def _specs(self, indices: Iterable[int]) -> list[replica_checks.Spec]:
        names, parameters = self.description.names, self.parameters
        return [
            replica_checks.spec_of(names[i], parameters[i].dtype, parameters[i].shape)
            for i in indices
        ]

    @property
    def reporter(self) -> native.WatchedModel:
        """The model is declared at first use, because ranks use their models in the same order."""
        if self._reporter is None:
            specs = self._specs(range(len(self.parameters)))
            frameworks = dict.fromkeys(each.framework for each in self.description.shardings)
            framework = " and ".join(frameworks) or "the script's own loop"
            identity = hashlib.blake2b(repr((self.name, framework, specs)).encode()).hexdigest()
            self._twin = self._declared[identity]
            self._declared[identity] += 1
            digest = hashlib.blake2b(f"{identity}{self._twin}".encode(), digest_size=8).digest()
            number = int.from_bytes(digest, "big") | 1
            group = like_ranks_group(self._session, self.like_ranks)
            self._reporter = native.WatchedModel(group, number, self.name, framework, specs)
        return self._reporter

    def label(self, indices: tuple[int, ...], are_gradients: bool, advice: str) -> Label:
        if (key := (indices, are_gradients)) not in self._labels:
            if len(self._labels) == _LABELS_KEPT:
                self._labels.clear()
            names = [self.description.names[index] for index in indices]
            what = ", with the gradients of " if are_gradients else ", with the shards of "
            contents = self.reporter.contents(indices, are_gradients)
            self._labels[key] = Label(contents, what + _name_together(names, self.name), advice)
        return self._labels[key]

    def note_gradients(self, indices: Sequence[int], gradients: Sequence[Tensor | None]) -> None:
        """Notes gradients of the running backward, which no other rank's have been added to."""
        self.used.update(dict.fromkeys(indices))
        if self.checks_gradients:
            positions, are_finite = measures.find_non_finite(gradients)
            self._checks.append(([indices[position] for position in positions], are_finite))

    def _present_gradients(self) -> dict[int, Tensor]:
        readers = self.gradient_readers.items()
        return {index: gradient for index, read in readers if (gradient := read()) is not None}

    def begin_backward(self) -> None:
        self.used, self._checks = {}, []
        self._before = {i: private.state_of(g) for i, g in self._present_gradients().items()}

    def note_remaining_gradients(self) -> dict[int, Tensor]:
        """After a backward: returns the gradients that no framework has taken. Notes new ones."""
        remaining = self._present_gradients()
        # As a rule, backward first reaches the layers that are named last.
        fresh = [
            index
            for index, gradient in reversed(remaining.items())
            if index not in self.used and self._before.get(index) != private.state_of(gradient)
        ]
        if fresh:
            self.note_gradients(fresh, [remaining[index] for index in fresh])
        return remaining

    def end_step(
        self, is_synchronised: bool, is_scaled: bool, may_have_spread: bool, unwatched: list[str]
    ) -> native.ModelRecord:
        """Ends a backward in which the model had gradients, and returns its record."""
        unused = [i for i in range(len(self.parameters)) if i not in self.used]
        frozen = [index for index in unused if self.parameters[index].is_frozen()]
        record = self.reporter.add_step(list(self.used), frozen)
        hidden = dict.fromkeys(
            each.unwatched for each in self.description.shardings if each.unwatched
        )
        if (text := "; ".join([*hidden, *unwatched])) != self._unwatched:
            self._unwatched = text
            self.reporter.set_unwatched(text)
        # The first forward was not timed, so its collectives were not seen to be part of a step.
        if self.is_shared and (is_synchronised or self.steps == 0):
            if replica_checks.is_due(self._synchronised_steps) and native.checks_drift(
                self._session.client
            ):
                self._check_replicas(unused)
            self._synchronised_steps += 1

        step, checks = self.steps, self._checks
        self.steps += 1

        def report(*are_finite: list[bool]) -> None:
            names = [
                self.description.names[index]
                for (indices, _), flags in zip(checks, are_finite, strict=True)
                if not all(flags)
                for index, is_finite in zip(indices, flags, strict=True)
                if not is_finite
            ]
            if names:
                group = like_ranks_group(self._session, self.like_ranks)
                if self.reporter.note_non_finite(group, step, names, is_scaled, may_have_spread):
                    self.suspect(step)

        self._queue.add([readback for _, readback in checks], report)
        return record

    def _check_replicas(self, unused: list[int]) -> None:
        by_replicas = defaultdict(list)
        for index, parameter in enumerate(self.parameters):
            if len(parameter.replicas) > 1:
                by_replicas[parameter.replicas].append(index)
        untrained = set(unused)
        for ranks, indices in by_replicas.items():
            check = replica_checks.Check(
                native.Likeness.REPLICAS,
                self.name + f" #{self._twin + 1}" * (self._twin > 0),
                self._specs(indices),
                self._synchronised_steps,
                frozen=[position for position, index in enumerate(indices) if index in untrained],
            )
            values = measures.fingerprint([self.parameters[index].value() for index in indices])
            check.send(self._session, ranks, self._queue, [values])

    def suspect(self, step: int, accumulated: int = 0) -> None:
        """Notes a step whose gradients were not finite, so that `check_weights` looks at them."""
        if self._suspect is None and self.guards_updates and self.is_shared:
            self._suspect = step, accumulated

    def check_weights(self) -> None:
        """Stops the job if a suspect step has spoiled the weights in an unguarded update."""
        suspect, self._suspect = self._suspect, None
        if suspect is None:
            return
        for name, parameter in zip(self.description.names, self.parameters, strict=True):
            if not parameter.is_frozen() and measures.is_spoiled(parameter.value()):
                self.stop(name, native.UpdateOutcome.APPLIED, *suspect)

    def stop(
        self, parameter: str, outcome: native.UpdateOutcome, step: int, accumulated: int
    ) -> NoReturn:
        """Stops the job. The arguments are those of NonFiniteUpdate, in observation.proto."""
        group = like_ranks_group(self._session, self.like_ranks)
        self.reporter.stop_for_update(group, step, accumulated, parameter, outcome)


def _name_together(names: list[str], model: str) -> str:
    """Such as "head.weight", or "12 parameters of layers.3"."""
    if len(names) == 1:
        return names[0]
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    module = ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))
    return f"{len(names)} parameters of {module or model}"
