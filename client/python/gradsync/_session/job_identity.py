"""What identifies a job, and how the process that decides it tells the job's other processes."""

import json
import re
import secrets
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from gradsync._base.settings import setting
from gradsync._errors import CoordinatorError

if TYPE_CHECKING:
    from torch.distributed import Store

CREDENTIAL_VARIABLES = [
    "GRADSYNC_ADMIN_TOKEN",
    "GRADSYNC_ADMIN_TOKEN_FILE",
    "GRADSYNC_JOB_SECRET",
    "GRADSYNC_JOB_SECRET_FILE",
    "GRADSYNC_TLS_CA",
    "GRADSYNC_TLS_CERT",
    "GRADSYNC_TLS_KEY",
    "GRADSYNC_TOKEN_FILE",
]
"""The credentials that the user may have set for a shared coordinator.

A shared coordinator is one that runs apart from any job. When a job starts its own coordinator
instead, these variables are hidden from that coordinator and from the ranks.
"""


@dataclass(frozen=True)
class Job:
    """A job's identity and its coordinator. coordinator_bindings.cc reads the fields by name."""

    coordinator: str
    """The coordinator's address, as host:port."""
    name: str
    launch_id: int = field(repr=False)
    """Random, so that two launches under one name never mix."""
    generation: int
    """Grows each time that the job's ranks are restarted."""
    one_node: bool
    """Whether all ranks are known to be on one node."""
    own_token: str = field(default="", repr=False)
    """The token of the coordinator that the job started for itself. Empty for a shared one."""

    def environment(self) -> dict[str, str]:
        """Returns the variables through which the launcher passes this job to its ranks."""
        own = {**dict.fromkeys(CREDENTIAL_VARIABLES, ""), "GRADSYNC_TOKEN": self.own_token}
        return {
            **(own if self.own_token else {}),
            "GRADSYNC_COORDINATOR": self.coordinator,
            "GRADSYNC_JOB": self.name,
            "GRADSYNC_LAUNCH_ID": str(self.launch_id),
            "GRADSYNC_GENERATION": str(self.generation),
        }

    @classmethod
    def from_launcher(cls) -> "Job":
        """Reads the job from the variables that `environment` gave."""
        return cls(
            setting("GRADSYNC_COORDINATOR"),
            setting("GRADSYNC_JOB"),
            int(setting("GRADSYNC_LAUNCH_ID")),
            int(setting("GRADSYNC_GENERATION")),
            setting("LOCAL_WORLD_SIZE") == setting("WORLD_SIZE") != "",
        )


def unique_job_name(script: str) -> str:
    """Returns the name of the script with a random suffix, such as "train-3fa9c1"."""
    stem = re.sub(r"[^\w.-]", "", Path(script).stem, flags=re.ASCII).strip("-")
    return f"{stem[:40] or 'job'}-{secrets.token_hex(3)}"


def new_launch_id() -> int:
    """Returns a random id. It is never zero, which in the protocol means that there is no id."""
    return secrets.randbits(63) + 1


def encode(outcome: Job | CoordinatorError) -> str:
    """Returns the job as text, or else the error that kept its coordinator from starting."""
    return json.dumps(asdict(outcome) if isinstance(outcome, Job) else {"error": str(outcome)})


def publish(store: "Store", key: str, outcome: Job | CoordinatorError) -> None:
    store.set(key, encode(outcome))


def look_up(store: "Store", key: str, store_host: str) -> Job:
    """Waits for `publish`, and then does as `decode`."""
    return decode(store.get(key).decode(), store_host)


def decode(text: str, store_host: str) -> Job:
    """Returns the job that `encode` was given, or raises its CoordinatorError.

    An address without a host means that the coordinator runs on the store's node. `store_host`, the
    name by which this process reaches that node, is then filled in.
    """
    fields = json.loads(text)
    if "error" in fields:
        raise CoordinatorError(fields["error"])
    job = Job(**fields)
    if not job.coordinator.startswith(":"):
        return job
    host = f"[{store_host.strip('[]')}]" if ":" in store_host else store_host
    return replace(job, coordinator=host + job.coordinator)
