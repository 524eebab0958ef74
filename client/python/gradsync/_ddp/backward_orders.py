"""Opens the launch order of each process group for the length of one backward.

client/reduce/launch_order.h has the rule. This module tells it which models expect a step, and
keeps their broadcasts of buffers ahead of their buckets.
"""

from gradsync._base.load import native
from gradsync._ddp.parameter_set import ParameterSet


class BackwardOrders:
    """`sets` are all the live parameter sets of the process."""

    def __init__(self, sets: list[ParameterSet]) -> None:
        # For each order, the models whose forward waits for a step.
        self._expected: dict[native.LaunchOrder, list[ParameterSet]] = {}
        for each in sets:
            if each.needs_order:
                expected = self._expected.setdefault(each.launch_order, [])
                if each.expects_step and each.is_trainable and _uses_own_backend(each):
                    expected.append(each)
        for order, expected in self._expected.items():
            order.begin_backward([each.reducer.id for each in expected if each.reducer])

    def may_overlap(self, parameter_set: ParameterSet) -> bool:
        """Whether a model that this backward steps may launch buckets from now on."""
        if not parameter_set.needs_order:
            return True
        # A rank that ran a training forward has broadcast the buffers before all buckets. Ranks
        # reach several models in different orders, so only a single one can do that here.
        others = [
            each
            for each in self._expected.get(parameter_set.launch_order, [])
            if each is not parameter_set
        ]
        if others:
            return not any(each.owes_buffer_broadcast for each in [parameter_set, *others])
        parameter_set.make_owed_buffer_broadcast()
        return _uses_own_backend(parameter_set)

    def end(self, raised: bool) -> None:
        for order in self._expected:
            order.abandon_backward(raised)


def _uses_own_backend(parameter_set: ParameterSet) -> bool:
    """False for a model that has moved to a device for which its group has another backend."""
    assert parameter_set.session is not None
    group = parameter_set.session.group(parameter_set.torch_group, parameter_set.device)
    return group is not None and group.launch_order is parameter_set.launch_order
