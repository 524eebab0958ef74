"""Predicts a group's next collective from those before it, so that the call need not be awaited.

All members have made the same calls so far, so all predict the same one. Members that make it
therefore match each other. A member that makes another call waits for the coordinator, which stops
the job, and no data moves without that member.
"""

from collections.abc import Hashable

_CONTEXTS_KEPT = 8192


class CallPredictor:
    def __init__(self) -> None:
        # FSDP gathers a layer in both forward and backward, so one call is too little context.
        self._last_two: tuple[Hashable, Hashable] = None, None
        self._successors: dict[Hashable, Hashable] = {}

    def note(self, call: Hashable) -> bool:
        """Takes every call of the group, as a value that is equal for calls that match.

        Returns whether this one was predicted.
        """
        context, self._last_two = self._last_two, (self._last_two[1], call)
        if self._successors.get(context) == call:
            return True
        if len(self._successors) == _CONTEXTS_KEPT:
            self._successors.clear()
        self._successors[context] = call
        return False
