"""Uneven inputs: a rank that is out of data follows the others' steps with zeros.

The loop that follows is in client/reduce/join.h. This module lends it the models' buffers, and
serves both the wrapper's `join()` and PyTorch's `Join`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, JoinHook

from gradsync._base.load import native
from gradsync._compat import tensor_views
from gradsync._compat import torch_private as private
from gradsync._ddp.parameter_set import ParameterSet


class Follower(JoinHook):
    """One rank's part in a loop with uneven inputs. All ranks make one as the loop begins.

    native/step_bindings.cc uses `leave_divisor`, `refuse_uneven`, `before_step` and `after_step` by
    name.
    """

    def __init__(
        self, parameter_set: ParameterSet, leave_divisor: bool, refuse_uneven: bool = False
    ) -> None:
        self._set = parameter_set
        self.leave_divisor, self.refuse_uneven = leave_divisor, bool(refuse_uneven)
        # During a step: each model, its count of steps before, and its buffers.
        self._lent: list[tuple[ParameterSet, int, tensor_views.Borrowed]] = []
        ParameterSet.refresh_all()
        if parameter_set.reducer is None:
            parameter_set.register()
        assert parameter_set.session is not None
        parameter_set.session.require_open()
        for each in self._sets():
            # Changes are normally agreed in a step, but a rank with no data would take none.
            if each.reducer is not None and each.reducer.has_changes:
                each.register()
        self._steps_before = {id(each.reducer): _steps(each) for each in self._sets()}
        parameter_set.join_depth += 1

    def main_hook(self) -> None:
        """PyTorch's `Join` calls this for each forward that the other ranks make."""
        flag = _tell_of_step(self._set, False)
        if flag.item() != 0:
            native.follow_one_step(self._set.group, self, self._stream(), 1)

    def post_hook(self, is_last_joiner: bool) -> None:
        self.follow_to_the_end(followed=0 if is_last_joiner else 1)

    def follow_to_the_end(self, followed: int = 0) -> None:
        """Follows until all are out of data, then takes the state of a rank that trained last."""
        parameter_set = self._set
        last = native.follow_to_the_end(parameter_set.group, self, self._stream(), followed)
        for each in self._sets():
            # A rank follows every model of the group without running its optimizers, so any
            # model that has stepped during the loop is out of date there.
            if each is parameter_set or _steps(each) > self._steps_before.get(id(each.reducer), 0):
                each.share_state(last, with_buffers=each.options.sync_buffers)

    def before_step(self) -> list[native.Reducer]:
        """Lends each model's buffers to its reducer, for the followed step to overwrite."""
        ParameterSet.refresh_all()
        self._lent = [(each, _steps(each), each.borrow_buffers()) for each in self._sets()]
        reducers = []
        for each, _, buffers in self._lent:
            assert each.reducer is not None
            each.reducer.declare_buffers(buffers.views)
            if each.bucket_views is not None:
                each.bucket_views.move_out(each)
            reducers.append(each.reducer)
        return reducers

    def after_step(self) -> None:
        """Keeps the buffers that the step brought. A following rank drops the gradients."""
        lent, self._lent = self._lent, []
        for each, steps_before, buffers in lent:
            buffers.give_back()
            if _steps(each) > steps_before:
                each.buffer_sync.reset()
            if each.comm_hook is not None:
                each.comm_hook.take_averages()

    def _stream(self) -> int:
        return tensor_views.current_stream(self._set.device)

    def _sets(self) -> list[ParameterSet]:
        """The registered parameter sets of the group."""
        registered = [each for each in ParameterSet.live() if each.reducer is not None]
        return [each for each in registered if each.group is self._set.group]


@contextmanager
def joining(
    parameter_set: ParameterSet, leave_divisor: bool, refuse_uneven: bool
) -> Iterator[None]:
    follower = Follower(parameter_set, leave_divisor, refuse_uneven)
    try:
        yield
        follower.follow_to_the_end()
    finally:
        parameter_set.join_depth -= 1


def tell_join(wrapper: Any, parameter_set: ParameterSet, will_step: bool) -> None:
    """Inside PyTorch's `Join`, tells the ranks that are out of data of a forward.

    `Join` counts forwards with one collective. A second says whether this forward leads to a step.
    """
    if private.is_in_join(wrapper):
        Join.notify_join_context(wrapper)
        _tell_of_step(parameter_set, will_step)
        parameter_set.has_told_join = will_step


def _tell_of_step(parameter_set: ParameterSet, will_step: bool) -> torch.Tensor:
    flag = torch.full((1,), float(will_step), device=parameter_set.device)
    dist.all_reduce(flag, group=parameter_set.torch_group)
    return flag


def _steps(parameter_set: ParameterSet) -> int:
    return parameter_set.reducer.steps if parameter_set.reducer else 0
