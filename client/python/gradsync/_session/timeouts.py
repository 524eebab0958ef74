"""Chooses how long a rank may wait for the other members of a group."""

from datetime import timedelta

import torch.distributed as dist

from gradsync._base.load import native
from gradsync._compat import torch_private as private

# The timeouts that the script gave to PyTorch, by the name of the group. They are recorded because
# not every backend exposes its timeout.
given_timeouts: dict[str, timedelta] = {}


def timeout_for(group: dist.ProcessGroup | None) -> timedelta:
    """Returns GRADSYNC_TIMEOUT if that is set, or else PyTorch's timeout for `group`."""
    pytorch_timeout = None
    if group is not None:
        pytorch_timeout = given_timeouts.get(group.group_name) or private.timeout_of(group)
    return timeout_or(pytorch_timeout)


def timeout_or(pytorch_timeout: timedelta | None) -> timedelta:
    """Returns GRADSYNC_TIMEOUT if that is set, or else `pytorch_timeout`, or PyTorch's default."""
    return native.duration_setting("GRADSYNC_TIMEOUT", pytorch_timeout or dist.default_pg_timeout)
