"""When to take snapshots.

The ranks' clocks differ, so ranks act only at *polls*: steps, agreed in advance, at which they
share their measurements. All then make the same decisions from the same numbers.
"""

import math
from datetime import timedelta

from gradsync._base.load import native
from gradsync._base.settings import setting

_SHARE_OF_TIME = 0.02
_SHORTEST_INTERVAL_SECONDS = 1.0
# Steps may become slower, so the next poll is never planned further ahead than this.
_LONGEST_LOOK_AHEAD_SECONDS = 2.0


def fixed_interval(default: float) -> float:
    """The seconds in GRADSYNC_SNAPSHOT_INTERVAL, or `default`. Raises ValueError if it is bad."""
    if not setting("GRADSYNC_SNAPSHOT_INTERVAL"):
        return default
    return native.duration_setting("GRADSYNC_SNAPSHOT_INTERVAL", timedelta()).total_seconds()


def interval_for(cost: float) -> float:
    """The seconds to train between two snapshots that each take `cost` seconds."""
    return fixed_interval(max(_SHORTEST_INTERVAL_SECONDS, cost / _SHARE_OF_TIME))


class Schedule:
    def __init__(self) -> None:
        self.stride = 1
        """The steps from the last poll to the next."""
        self._steps_left = 1

    def count_step(self) -> bool:
        """Returns whether the ranks poll now. If so, call `plan` with what they have agreed."""
        self._steps_left -= 1
        return self._steps_left == 0

    def plan(self, seconds_to_snapshot: float, seconds_per_step: float) -> None:
        ahead = min(seconds_to_snapshot, _LONGEST_LOOK_AHEAD_SECONDS)
        steps = math.ceil(ahead / max(seconds_per_step, 1e-6))
        self.stride = self._steps_left = max(1, min(steps, 2 * self.stride))
