"""Uneven inputs: a rank that is out of data follows the others' steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, JoinHook

from gradsync._compat import tensor_views
from gradsync._compat import torch_private as private
from gradsync._ddp.parameter_set import ParameterSet


class Follower(JoinHook):
    """One rank's part in a loop with uneven inputs. All ranks make one as the loop begins."""

    def __init__(
        self, parameters: ParameterSet, leave_divisor: bool, refuse_uneven: bool = False
    ) -> None:
        self._parameters = parameters
        self._leave_divisor, self._refuse_uneven = leave_divisor, refuse_uneven
        ParameterSet.refresh_all()
        if parameters.reducer is None:
            parameters.register()
        assert parameters.session is not None
        parameters.session.require_open()
        for each in self._sets():
            # A rank with no data at all would have no step in which to agree on them.
            if each.reducer is not None and each.reducer.has_changes:
                each.register()
        self._steps_before = {id(each.reducer): _steps(each) for each in self._sets()}
        parameters.joins += 1

    def main_hook(self) -> None:
        """PyTorch's `Join` calls this for each forward that the other ranks make."""
        flag = _tell_of_step(self._parameters, False)
        if flag.item() != 0:
            self._follow(1)

    def post_hook(self, is_last_joiner: bool) -> None:
        self.follow_to_the_end(followed=0 if is_last_joiner else 1)

    def follow_to_the_end(self, followed: int = 0) -> None:
        """Then gives every rank the state of one that trained to the end."""
        parameters, group = self._parameters, self._parameters.group
        followed += self._as_absent(
            lambda stream: group.skip_open_steps(self._leave_divisor, stream)
        )
        while (last := self._follow(followed)) is None:
            followed += 1
        for each in self._sets():
            # A joined rank follows every model of the group, and its optimizers have stood still.
            if each is parameters or _steps(each) > self._steps_before.get(id(each.reducer), 0):
                each.share_state(last, with_buffers=each.options.sync_buffers)

    def _follow(self, followed: int) -> int | None:
        options = self._leave_divisor, self._refuse_uneven, followed
        last: int | None = self._as_absent(
            lambda stream: self._parameters.group.follow(*options, stream)
        )
        return last

    def _as_absent(self, take_step: Callable[[int], Any]) -> Any:
        """Takes at most one step, with zeros, and keeps only the buffers that it brings."""
        ParameterSet.refresh_all()
        before = [(each, _steps(each), each.borrow_buffers()) for each in self._sets()]
        for each, _, buffers in before:
            assert each.reducer is not None
            each.reducer.declare_buffers(buffers.views)
            if each.views is not None:
                each.views.move_out(each)
        result = take_step(tensor_views.current_stream(self._parameters.device))
        for each, steps, buffers in before:
            buffers.give_back()
            if _steps(each) > steps:
                each.buffer_sync.reset()
            if each.hook is not None and _steps(each) > steps:
                each.hook.after_verdict(each, contributes=False)
        return result

    def _sets(self) -> list[ParameterSet]:
        """The registered sets of the group."""
        registered = [each for each in ParameterSet.live() if each.reducer is not None]
        return [each for each in registered if each.group is self._parameters.group]


@contextmanager
def joining(parameters: ParameterSet, leave_divisor: bool, refuse_uneven: bool) -> Iterator[None]:
    follower = Follower(parameters, leave_divisor, refuse_uneven)
    try:
        yield
        follower.follow_to_the_end()
    finally:
        parameters.joins -= 1


def tell_join(wrapper: Any, parameters: ParameterSet, will_step: bool) -> None:
    """PyTorch's `Join` counts forwards, so inside it each one makes two small collectives."""
    if private.is_in_join(wrapper):
        Join.notify_join_context(wrapper)
        _tell_of_step(parameters, will_step)
        parameters.has_told_join = will_step


def _tell_of_step(parameters: ParameterSet, will_step: bool) -> torch.Tensor:
    flag = torch.full((1,), float(will_step), device=parameters.device)
    dist.all_reduce(flag, group=parameters.torch_group)
    return flag


def _steps(parameters: ParameterSet) -> int:
    return parameters.reducer.steps if parameters.reducer else 0
