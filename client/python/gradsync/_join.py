"""Uneven inputs: a rank that is out of data follows the others' steps."""

from collections.abc import Iterator
from contextlib import contextmanager

from gradsync import _tensors
from gradsync._parameter_set import ParameterSet


@contextmanager
def joining(parameters: ParameterSet, leave_divisor: bool, refuse_uneven: bool) -> Iterator[None]:
    if parameters.reducer is None:
        parameters.register()
    assert parameters.session is not None
    parameters.session.require_open()
    steps_before = {id(each.reducer): _steps(each) for each in _sets_beside(parameters)}
    yield

    ParameterSet.refresh_all()
    sets = _sets_beside(parameters)
    borrowed = []
    for each in sets:
        assert each.reducer is not None
        borrowed.append(each.borrow_buffers())
        each.reducer.declare_buffers(borrowed[-1].views)
    stream = _tensors.current_stream(parameters.device)
    last = parameters.group.follow(leave_divisor, refuse_uneven, stream)
    for each, buffers in zip(sets, borrowed, strict=True):
        buffers.give_back()
        # A joined rank follows every model of the group, and its optimizers have stood still.
        if each is parameters or _steps(each) > steps_before.get(id(each.reducer), 0):
            each.share_state(last, with_buffers=each.options.sync_buffers)


def _sets_beside(parameters: ParameterSet) -> list[ParameterSet]:
    """The registered sets of its group, itself included."""
    registered = [each for each in ParameterSet.live() if each.reducer is not None]
    return [each for each in registered if each.group is parameters.group]


def _steps(parameters: ParameterSet) -> int:
    return parameters.reducer.steps if parameters.reducer else 0
