"""Lets the ranks find each other for the vote, through PyTorch's store."""

import threading
from contextlib import suppress

import torch.distributed as dist

from gradsync._base.load import native
from gradsync._session.job_identity import Job

_FIRST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.25
_SECONDS_TO_STOP = 1


class AddressBook:
    """Publishes this rank's address, and looks up those of its parents on a daemon thread.

    A rank reads only the few addresses that it needs. The thread never blocks in the store, whose
    one connection the script uses too.
    """

    def __init__(
        self, client: native.CoordinatorClient, store: dist.Store, job: Job, rank: int
    ) -> None:
        self._client, self._store = client, store
        self._prefix = f"gradsync/vote/{job.launch_id}/{job.generation}/"
        self._stopping = threading.Event()
        store.set(f"{self._prefix}{rank}", client.vote_address())  # type: ignore[arg-type]
        self._thread = threading.Thread(target=self._serve, name="gradsync", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        # A store that has gone has taken its job with it, which the rank learns in other ways.
        with suppress(RuntimeError):
            while wanted := self._client.await_wanted_addresses():
                found = [rank for rank in wanted if self._store.check([f"{self._prefix}{rank}"])]
                for rank in found:
                    self._client.provide_address(rank, self._store.get(f"{self._prefix}{rank}"))
                if found:
                    pause = _FIRST_PAUSE_SECONDS
                elif not self._stopping.wait(pause):
                    pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)

    def close(self) -> None:
        """Call this after the client has been closed."""
        self._stopping.set()
        self._thread.join(_SECONDS_TO_STOP)
