"""Sends fingerprints of parameters that several ranks should hold alike. See watch.proto."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from gradsync._base import frames
from gradsync._base.load import native
from gradsync._compat import tensor_views
from gradsync._session.rank_session import Session
from gradsync._watch.readback import Readback, ReadbackQueue

Spec = tuple[str, native.DType, Sequence[int]]
"""A parameter's name, dtype and whole shape."""

_ROUNDS_APART = 100
_LONGEST_NAME = 200


def is_due(count: int) -> bool:
    """True for 0, 1, 2, 4, ..., 64, and for every hundredth count. Most faults show early."""
    return count % _ROUNDS_APART == 0 or (count < _ROUNDS_APART and count.bit_count() == 1)


def spec_of(name: str, dtype: torch.dtype, shape: Sequence[int]) -> Spec:
    return name, tensor_views.DTYPES.get(dtype, native.DType.uint8), tuple(shape)


def distinct_names(names: Iterable[str]) -> list[str]:
    """Makes `names` fit for a declaration: valid text, short, and all different."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in (frames.as_text(name)[-_LONGEST_NAME:] or "parameter" for name in names):
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return distinct


@dataclass
class Check:
    """The protocol's ReplicaCheck. native/watch_bindings.cc reads the fields by name."""

    likeness: native.Likeness
    model: str
    specs: list[Spec]
    """Sorted by name."""
    round: int
    frozen: list[int] = field(default_factory=list)
    moment: int = 0
    may_be_split: bool = False
    call_site: str = ""
    values: Sequence[Sequence[float]] = ()
    gradients: Sequence[Sequence[float]] = ()

    def send(
        self,
        session: Session,
        ranks: tuple[int, ...],
        queue: ReadbackQueue,
        fingerprints: Sequence[Readback],
    ) -> None:
        """Sends this once `fingerprints` arrive: that of the values, and any of the gradients."""
        group = session.observer_group("replicas", ranks)

        def send_with(values: list[list[float]], gradients: Sequence[list[float]] = ()) -> None:
            self.values, self.gradients = values, gradients
            native.send_replica_check(group, self)

        queue.add(fingerprints, send_with)
