"""Notes what a rank's collectives say about its training, and labels those that move parameters.

A collective's size does not say which parameters it holds. So ranks that use different parameters
of one size would add up their gradients without an error. The labels let the vote see that.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradsync._compat import c10d_calls
from gradsync._compat import torch_private as private
from gradsync._compat.torch_private.sharding import Move
from gradsync._observe.announcements import Label
from gradsync._observe.waiting import PendingCall, waiting_for
from gradsync._watch import discovery, watcher
from gradsync._watch.watcher import Watcher, watching

_BY_HAND_ADVICE = (
    "All ranks must reduce the same parameters' gradients, in the same order. Give a parameter "
    "whose .grad is None a gradient of zeros, and reduce that."
)


class _Thread(threading.local):
    label: Label | None = None
    """Set while a framework moves parameters or gradients."""


_thread = _Thread()


@watching
def _begin_move(watcher: Watcher, describe: Callable[[], Move]) -> Label | None:
    move = describe()
    if not move.keys or (model := watcher.model_with(move.keys[0])) is None:
        return None
    indices = tuple(map(model.index_of.get, move.keys))
    if None in indices:  # The framework's unit spans models, so no one model can name its contents.
        return None
    if move.gradients is not None and watcher.is_in_backward and private.runs_eagerly():
        model.note_gradients(indices, move.gradients)  # type: ignore[arg-type]
    return model.label(indices, move.gradients is not None, move.advice)  # type: ignore[arg-type]


def around_move(describe: Callable[[], Move], run: Callable[[], Any]) -> Any:
    if torch.compiler.is_compiling():
        return run()
    outer, _thread.label = _thread.label, _begin_move(describe)
    try:
        return run()
    finally:
        _thread.label = outer


def _is_uneven(arguments: dict[str, Any]) -> bool:
    """Whether an all_to_all gives the ranks different amounts."""
    sizes = [*arguments.get("input_split_sizes", ()), *arguments.get("output_split_sizes", ())]
    lists = [arguments.get("input_tensors"), arguments.get("output_tensors")]
    return len(set(sizes or map(Tensor.numel, c10d_calls.tensors_in(lists)))) > 1


def _label_by_hand(watcher: Watcher, tensors: list[Tensor], node: Any) -> Label | None:
    """Labels a reduction of the script's own, if its tensor is the gradient of one parameter.

    `node` is the node of autograd whose hook makes the call, if any.
    """
    # The stages of a pipeline may tie parameters that have different names.
    if len(tensors) != 1 or watcher.sends_to_peers or not private.is_plain(tensor := tensors[0]):
        return None
    if tensor.layout is not torch.strided:
        return None
    if node is None:
        model, index = watcher.gradients.get(tensor.data_ptr(), (None, 0))
    else:
        model = next((m for m in watcher.models if id(node.variable) in m.index_of), None)
        index = model.index_of[id(node.variable)] if model else 0
    read = model.gradient_readers.get(index) if model else None
    gradient = read() if read else None
    if model is None or gradient is None or gradient.layout is not torch.strided:
        return None
    if (gradient.data_ptr(), gradient.numel()) != (tensor.data_ptr(), tensor.numel()):
        return None
    if node is not None and private.runs_eagerly():
        model.note_gradients([index], [gradient])
    return model.label((index,), True, _BY_HAND_ADVICE)


@watching
def label(
    watcher: Watcher, operator: c10d_calls.Operator, ranks: list[int], arguments: dict[str, Any]
) -> Label | None:
    """Notes what the call shows, and returns its label if its contents are known."""
    kind, in_backward = operator.kind, private.in_backward()
    if not watcher.session.is_training_thread or c10d_calls.is_own_call():
        return None
    if kind in ("send", "recv"):
        watcher.sends_to_peers = True
        return None
    in_pass = in_backward or watcher.forwards_running > 0
    if _thread.label is not None:
        watcher.has_synchronised |= in_pass or watcher.may_be_averaging
        return _thread.label
    watcher.has_synchronised |= in_pass
    if kind == "all_to_all" and in_backward:
        watcher.routes_activations = True
        if not watcher.has_uneven_load and _is_uneven(arguments):
            watcher.has_uneven_load = True
            watcher.session.client.note_uneven_load()

    # A script reduces gradients after backward, or from the hooks of their accumulators.
    node = private.current_node() if in_backward else None
    moves_activations = watcher.forwards_running > 0 or (
        node is not None and not hasattr(node, "variable")
    )
    watcher.splits_layers |= moves_activations and in_backward
    if "reduce" not in kind:
        watcher.has_mixed |= in_pass and kind == "all_to_all"
        return None
    found, members = None, tuple(sorted(ranks))
    watcher.reductions[members] += 1
    if watcher.may_be_averaging and not moves_activations:
        tensors = list(c10d_calls.tensors_in(arguments.get(operator.reads)))
        watcher.has_synchronised = True
        watcher.reduced[members] += sum(map(Tensor.numel, tensors))
        found = None if discovery.open_wrappers() else _label_by_hand(watcher, tensors, node)
    watcher.has_mixed |= in_pass and found is None
    return found


def announced(pending: PendingCall, label: Label | None) -> None:
    if (active := watcher.current()) is not None and active.session.is_training_thread:
        active.last_call = pending
        if label is not None:
            active.unmatched[id(pending.group)] = pending


def await_labelled_calls(watcher: Watcher) -> None:
    """Waits until the vote has compared the labelled calls that went ahead unchecked.

    Those are the asynchronous ones, and all on a GPU. The host waits for the other ranks' hosts to
    have made the calls, and never for a GPU.
    """
    while watcher.unmatched:
        _, pending = watcher.unmatched.popitem()
        with pending.waiting():
            pending.group.await_match(pending.request)


@private.never_compiled
def around_stream_wait(stream: Any, wait: Callable[[], None]) -> None:
    """Counts it as waiting, and not as work, when the training stream waits for another stream.

    That is how a framework on a GPU waits for its collectives inside forward and backward.
    """
    active = watcher.current()
    if active is None or not (active.forwards_running or active.is_in_backward):
        return wait()
    is_training_stream = stream.cuda_stream == active.session.compute_stream
    with waiting_for(active.last_call if is_training_stream else None):
        return wait()
