"""Digests a model's inputs now and then, so that the coordinator can see equal batches."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradsync._base.load import native
from gradsync._compat import torch_private as private
from gradsync._session.rank_session import Session
from gradsync._watch import measures
from gradsync._watch.readback import Readback, ReadbackQueue

# Digests cover this many training forwards in a row. They start at the first forward, again after a
# possible warm-up, and then at long intervals.
_WINDOW = 8
_SECOND_WINDOW = 32
_WINDOWS_APART = 1024
_ELEMENTS_WEIGHTED = 1024
_MAX_PARTS = 1024

_wants_batch = False
_last_batch: tuple[str, list[Readback]] | None = None


def _leaves(value: object) -> list[object]:
    """What the containers in `value` hold. A very large `value` is returned as one opaque leaf."""
    leaves: list[object] = []
    stack = [value]
    for _ in range(_MAX_PARTS):
        if not stack:
            return leaves
        if isinstance(item := stack.pop(), Mapping):
            stack += item.values()
        elif isinstance(item, (list, tuple)):
            stack += item
        else:
            leaves.append(item)
    return [value]


def _digest(value: object) -> tuple[str, list[Readback]] | None:
    """The plain values in `value` as text, and two sums of each tensor. None if any is opaque."""
    plain, sums = [], []
    for leaf in _leaves(value):
        if leaf is None or type(leaf) in (bool, int, float, str):
            plain.append(leaf)
        elif (
            type(leaf) is not Tensor
            or leaf.layout is not torch.strided
            or leaf.is_nested
            or leaf.is_quantized
            or leaf.is_complex()
            or (leaf.is_floating_point() and leaf.itemsize < 2)
        ):
            return None
        elif (numbers := measures.numbers_of(leaf)) is not None:
            flat = numbers.reshape(-1)
            sample = flat[:: max(1, len(flat) // _ELEMENTS_WEIGHTED)].double()
            weights = torch.arange(1, len(sample) + 1, dtype=torch.float64, device=flat.device)
            total = flat.sum(dtype=torch.float32 if flat.is_floating_point() else torch.int64)
            sums.append(Readback(torch.stack([total.double(), (sample * weights).sum()])))
    return repr(plain), sums


def note_batch(batch: object) -> None:
    """Digests a DataLoader's batch if a forward is about to be. Labels often bypass the model."""
    global _wants_batch, _last_batch
    if _wants_batch and private.runs_eagerly():
        _wants_batch, _last_batch = False, _digest(batch)


def _is_sampled(number: int) -> bool:
    return number % _WINDOWS_APART < _WINDOW or 0 <= number - _SECOND_WINDOW < _WINDOW


class BatchDigests:
    """Serves one model."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._forwards = 0
        self._window: list[tuple[str, list[Readback]]] = []

    def note_forward(
        self,
        session: Session,
        queue: ReadbackQueue,
        ranks: tuple[int, ...],
        module: nn.Module,
        inputs: object,
    ) -> None:
        """Call this for each forward. `ranks` are those that should have different batches."""
        global _wants_batch, _last_batch
        if len(ranks) < 2 or not (module.training and torch.is_grad_enabled()):
            return
        number, self._forwards = self._forwards, self._forwards + 1
        if _is_sampled(number + 1):
            _wants_batch = True
        if not _is_sampled(number):
            return
        if number % _WINDOW == 0:
            self._window = []
        batch, _last_batch = _last_batch or ("", []), None
        if not private.runs_eagerly() or (digest := _digest(inputs)) is None:
            return
        self._window.append((digest[0] + batch[0], digest[1] + batch[1]))
        if len(self._window) < _WINDOW:
            return
        window, self._window = self._window, []
        group = session.observer_group("data-parallel ranks", ranks)

        def send(*sums: list[Any]) -> None:
            remaining = iter(sums)
            by_forward = [repr([next(remaining) for _ in readbacks]) for _, readbacks in window]
            # A benchmark may feed every rank one constant batch, and that is no mistake.
            if len(set(by_forward)) > _WINDOW // 2:
                text = repr([by_forward, [plain for plain, _ in window]])
                digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
                first = number + 1 - _WINDOW
                native.send_batch_digest(
                    group, self._name, first, _WINDOW, int.from_bytes(digest, "big")
                )

        queue.add([readback for _, readbacks in window for readback in readbacks], send)
