"""A job's identity, and the coordinator that a job starts for itself."""

import json
import re
import secrets
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from torch.distributed import Store

from gradsync._base.settings import setting
from gradsync._errors import CoordinatorError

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
"""What the user may have set for a standing coordinator."""


@dataclass(frozen=True)
class Job:
    coordinator: str
    name: str
    launch_id: int = field(repr=False)
    generation: int
    own_token: str = field(default="", repr=False)
    """That of the job's own coordinator. Empty for a standing one."""

    def environment(self) -> dict[str, str]:
        """What a launcher tells its ranks."""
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
        return cls(
            setting("GRADSYNC_COORDINATOR"),
            setting("GRADSYNC_JOB"),
            int(setting("GRADSYNC_LAUNCH_ID")),
            int(setting("GRADSYNC_GENERATION")),
        )


def unique_job_name(script: str) -> str:
    stem = re.sub(r"[^\w.-]", "", Path(script).stem, flags=re.ASCII).strip("-")
    return f"{stem[:40] or 'job'}-{secrets.token_hex(3)}"


def new_launch_id() -> int:
    return secrets.randbits(63) + 1


def publish(store: Store, key: str, outcome: Job | CoordinatorError) -> None:
    """Tells the job's other processes who they are, or why there is no coordinator."""
    fields = asdict(outcome) if isinstance(outcome, Job) else {"error": str(outcome)}
    store.set(key, json.dumps(fields))


def look_up(store: Store, key: str, store_host: str) -> Job:
    """Waits for `publish`."""
    fields = json.loads(store.get(key))
    if "error" in fields:
        raise CoordinatorError(fields["error"])
    job = Job(**fields)
    if not job.coordinator.startswith(":"):
        return job
    host = f"[{store_host.strip('[]')}]" if ":" in store_host else store_host
    return replace(job, coordinator=host + job.coordinator)
