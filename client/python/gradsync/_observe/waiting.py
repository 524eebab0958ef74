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
    """Communication that the rank may come to wait for."""

    session: Session
    group: native.Group
    description: str
    request: int = 0
    transfer: native.Transfer | None = None
    has_own_timeout: bool = False
    """The script expects PyTorch to raise at that timeout, so the job's does not apply."""

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Also lets the coordinator explain a peer that is lost, or did not come in time."""
        session, phase = self.session, None
        if session.is_open and session.is_training_thread:
            stream = session.stream
            if self.has_own_timeout:
                phase = session.client.enter(native.Phase.SYNC, stream)
            else:
                phase = self.group.begin_wait(self.description, self.request, self.transfer, stream)
        try:
            yield
        except GradsyncError:
            raise
        except RuntimeError as error:
            if session.is_open and not self.has_own_timeout and _PEER_IS_GONE.search(str(error)):
                session.client.explain_failure(frames.as_text(str(error)), self.description)
            raise
        finally:
            if phase is not None:
                session.client.enter(phase, session.stream)


def waiting_for(pending: PendingCall | None) -> AbstractContextManager[None]:
    return nullcontext() if pending is None else pending.waiting()
