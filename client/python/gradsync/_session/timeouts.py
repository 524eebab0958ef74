"""How long a rank waits for the others."""

from datetime import timedelta

import torch.distributed as dist

from gradsync._base.load import native
from gradsync._compat import torch_private as private

# By the name of the group. Not every backend tells its timeout.
given_timeouts: dict[str, timedelta] = {}


def timeout_for(group: dist.ProcessGroup | None) -> timedelta:
    """The user's GRADSYNC_TIMEOUT, or else as long as PyTorch would wait in `group`."""
    pytorch_timeout = None
    if group is not None:
        pytorch_timeout = given_timeouts.get(group.group_name) or private.timeout_of(group)
    return timeout_or(pytorch_timeout)


def timeout_or(pytorch_timeout: timedelta | None) -> timedelta:
    return native.duration_setting("GRADSYNC_TIMEOUT", pytorch_timeout or dist.default_pg_timeout)
