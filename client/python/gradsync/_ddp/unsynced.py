"""Checks an update whose last backward ran under `no_sync`, after one that did not.

Such gradients are partly each rank's own, unless the script has averaged them itself. So they are
fingerprinted before the update, and the weights at the next forward. The coordinator stops the job
only if both differ between ranks.
"""

from collections.abc import Sequence

from torch import Tensor

from gradsync._base import frames
from gradsync._base.load import native
from gradsync._watch import measures, replica_checks
from gradsync._watch.readback import Readback
from gradsync._watch.watcher import Watcher


class UnsyncedCheck:
    """Serves one wrapped model."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._updates = 0
        self._begun: tuple[replica_checks.Check, tuple[int, ...], list[Tensor], Readback] | None = (
            None
        )

    def begin(
        self, ranks: tuple[int, ...], steps: int, names: Sequence[str], parameters: list[Tensor]
    ) -> None:
        """Call this before each such update. `names` are sorted."""
        number, self._updates = self._updates, self._updates + 1
        if len(ranks) > 1 and replica_checks.is_due(number):
            specs = [
                replica_checks.spec_of(n, p.dtype, p.shape)
                for n, p in zip(names, parameters, strict=True)
            ]
            check = replica_checks.Check(
                native.Likeness.UNSYNCED,
                self._model,
                specs,
                number,
                moment=steps,
                call_site=frames.caller()[0],
            )
            self._begun = (
                check,
                ranks,
                parameters,
                measures.fingerprint([p.grad for p in parameters]),
            )

    def finish(self, watcher: Watcher) -> None:
        """Call this before each forward."""
        if self._begun is not None:
            (check, ranks, parameters, gradients), self._begun = self._begun, None
            fingerprints = [measures.fingerprint(parameters), gradients]
            check.send(watcher.session, ranks, watcher.queue, fingerprints)
