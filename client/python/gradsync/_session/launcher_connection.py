"""The connection to a job's coordinator from a process that is not a rank. It needs no PyTorch."""

import threading
from collections.abc import Container

from gradsync._base.load import native
from gradsync._errors import finding_from
from gradsync._session.job_identity import Job
from gradsync._session.notifier import Notifier


class LauncherConnection:
    """Prints and posts the findings for which the coordinator picks this connection.

    `pids` maps each rank whose exit the owner will report to its process id, and may be empty.
    """

    def __init__(self, job: Job, world_size: int, pids: dict[int, int], notifier: Notifier) -> None:
        self.job, self._world_size, self._notifier = job, world_size, notifier
        self._mailbox = native.PythonMailbox.for_findings()
        self.client = native.CoordinatorClient.for_launcher(job, world_size, pids, self._mailbox)
        self._thread = threading.Thread(target=self._pass_on, name="gradsync", daemon=True)
        self._thread.start()

    def _pass_on(self) -> None:
        while (found := self._mailbox.next_finding()) is not None:
            self._notifier.post_finding(finding_from(found))

    def speaks_for_job(self, local_ranks: Container[int]) -> bool:
        """Whether the launcher of `local_ranks` is the one to post a failure that has no finding.

        That is the first rank's launcher. If the coordinator is away, it may have been lost with
        that launcher's node, so then the last rank's launcher posts too.
        """
        is_last = self._world_size - 1 in local_ranks
        return 0 in local_ranks or (is_last and self.client.is_coordinator_away())

    def close(self) -> native.Finding | None:
        """Disconnects, and returns the finding that stopped the job, if any."""
        self.client.close("", "", False)
        self._mailbox.close()
        self._thread.join()
        return self.client.finding()
