"""The parts of watching that only a GPU uses, against test doubles of its streams and events."""

import _thread
import queue
import types
from collections import Counter

import torch
import torch.distributed as dist
from support.frameworks import Training
from support.harness import on_ranks

from gradsync._base import frames
from gradsync._base.load import native
from gradsync._compat import torch_private as private
from gradsync._watch import calls, watcher
from gradsync._watch.readback import Readback, ReadbackQueue


def test_results_are_delivered_in_order_and_only_once_they_have_arrived():
    results, delivered, slow = ReadbackQueue(), [], Readback(torch.tensor([1, 2]))
    slow._copied = event_double = types.SimpleNamespace(query=lambda: False)
    results.add([slow, Readback([3])], lambda *lists: delivered.append(lists))
    results.add([Readback([4])], lambda *lists: delivered.append(lists))
    assert delivered == []
    event_double.query = lambda: True
    results.poll()
    assert delivered == [([1, 2], [3]), ([4],)]


def test_check_on_the_device_finds_nan_and_infinity_and_cannot_overflow():
    values = [[1, torch.nan, 2], [-torch.inf, 0], [6e4, 6e4]]
    tensors = [torch.tensor(each, dtype=torch.float16) for each in values] + [torch.ones(2)]
    assert private.largest_magnitudes(tensors).isfinite().tolist() == [False, False, True, True]


@on_ranks(2)
def test_only_the_training_streams_waits_inside_a_pass_count_as_waiting():
    training = Training("by hand").train(2)
    session, phases = watcher.current().session, []
    dist.all_reduce(torch.ones(1), async_op=True).wait()

    def wait():
        phases.append(session.client.enter(native.Phase.OTHER, 0))
        session.client.enter(phases[-1], 0)

    def wait_on_each_stream(_phase):
        for address in (session.compute_stream, 7):
            calls.around_stream_wait(types.SimpleNamespace(cuda_stream=address), wait)

    training.net.pause = wait_on_each_stream
    training.train(1)
    wait_on_each_stream("input")
    assert [phase.name for phase in phases] == [
        "SYNC",
        "FORWARD",
        "SYNC",
        "BACKWARD",
        "OTHER",
        "OTHER",
    ]


@on_ranks(2)
def test_call_site_on_autograds_own_thread_is_the_line_of_the_backward():
    training, sites = Training("by hand"), queue.SimpleQueue()

    def call_on_a_thread_without_frames(_gradient):
        # Counter only consumes the calls, so the thread has only the standard library's frames.
        _thread.start_new_thread(Counter, (map(sites.put, map(frames.caller, [True])),))
        sites.put(sites.get())

    loss = training.model(training.batch()).sum()
    loss.register_hook(call_on_a_thread_without_frames)
    loss.backward()
    assert sites.get()[0].endswith("is_the_line_of_the_backward, through backward")
