"""Tells the coordinator when a rank is blocked inside PyTorch's own communication."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from gradsync._base import frames
from gradsync._base.load import native
from gradsync._errors import GradsyncError
from gradsync._session.rank_session import Session

_PEER_IS_GONE = re.compile(r"Connection (closed|reset) by peer|Broken pipe|Timed out waiting")


@dataclass
class PendingCall:
    """A call of PyTorch's that the rank has begun, and may have to wait for."""

    session: Session
    group: native.Group
    description: str
    request: int = 0
    """The id of the request that announced this collective.

    Zero for a send, a receive, or a call that has already waited to be matched.
    """
    transfer: native.Transfer | None = None
    """Set if the call is a send or a receive."""
    has_own_timeout: bool = False
    """The script set a timeout at which it expects PyTorch's error, so the job's does not apply."""

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Reports the rank as waiting for this call, for the length of the block.

        If PyTorch raises because a peer is gone or did not come in time, the coordinator usually
        knows the cause, and gradsync's error is raised in place of PyTorch's.
        """
        session, phase = self.session, None
        if session.is_open and session.is_training_thread:
            stream = session.timed_stream
            if self.has_own_timeout:
                phase = session.client.enter(native.Phase.SYNC, stream)
            else:
                phase = self.group.begin_wait(self.description, self.request, self.transfer, stream)
        try:
            yield
            if session.aborter.has_aborted:  # The call may have returned without its result.
                session.client.raise_if_failed()
        except GradsyncError:
            raise
        except RuntimeError as error:
            if session.aborter.has_aborted:
                session.client.raise_if_failed()
            if session.is_open and not self.has_own_timeout and _PEER_IS_GONE.search(str(error)):
                session.client.explain_failure(frames.as_text(str(error)), self.description)
            raise
        finally:
            if phase is not None:
                session.client.enter(phase, session.timed_stream)


def waiting_for(pending: PendingCall | None) -> AbstractContextManager[None]:
    """Like `pending.waiting()`, but does nothing for a call that was not announced."""
    return nullcontext() if pending is None else pending.waiting()
