"""A test double of NCCL's backend, for CPU tensors. It fails on any difference in launch order.

Like NCCL, the double returns from a call at once, and runs all calls in the order in which they
were made, sends and receives included. A call waits for its peers until the backend is aborted, and
then completes with invalid data. Unlike NCCL, the ranks first compare their collectives.
"""

import contextlib
import queue
import threading
import zlib
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, _create_work_from_future

NAME = "ordered"


class OrderedDouble(Backend):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.log = []
        """A description of each call, in the order in which they were made."""
        self.aborted = threading.Event()
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._calls = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def getBackendName(self):
        return NAME

    def abort(self):
        self.aborted.set()

    def _submit(self, method, tensor, *arguments):
        description = f"{method} {tensor.dtype} {tensor.numel()}"
        self.log.append(description)
        future = torch.futures.Future()
        self._calls.put((method, description, tensor, arguments, future))
        return _create_work_from_future(future)

    def _serve(self):
        while True:
            method, description, tensor, arguments, future = self._calls.get()
            try:
                self._compare(description)
                self._wait(getattr(self._gloo, method)(*arguments))
            except InterruptedError:
                tensor.detach().fill_(77)
            except AssertionError as error:
                future.set_exception(RuntimeError(error))
                continue
            future.set_result([tensor])
            del tensor, arguments, future

    def _compare(self, description):
        # The tests send and receive only between two ranks, so both make one at this position.
        digest = zlib.crc32(description.replace("recv", "send").encode())
        extremes = torch.tensor([digest, -digest])
        self._wait(self._gloo.allreduce(extremes, dist.ReduceOp.MAX))
        assert extremes.tolist() == [digest, -digest], f"another rank is not at {description}"

    def _wait(self, work):
        while not self.aborted.is_set():
            with contextlib.suppress(RuntimeError):
                return work.wait(timedelta(milliseconds=50))
            if work.is_completed():
                with contextlib.suppress(RuntimeError):
                    return work.wait()
                self.aborted.wait()  # A peer is gone, which leaves NCCL's kernel waiting.
        raise InterruptedError

    def allreduce(self, tensors, options):
        return self._submit("allreduce", tensors[0], tensors, options)

    def broadcast(self, tensors, options):
        return self._submit("broadcast", tensors[0], tensors, options)

    def allgather(self, outputs, inputs, options):
        return self._submit("allgather", inputs[0], outputs, inputs, options)

    def all_gather_single(self, output, tensor, options):
        return self._submit("all_gather_single", tensor, output, tensor, options)

    def send(self, tensors, peer, tag):
        return self._submit("send", tensors[0], tensors, peer, tag)

    def recv(self, tensors, peer, tag):
        return self._submit("recv", tensors[0], tensors, peer, tag)


def new_group():
    """Returns a group of all ranks, and its backend."""
    made = []

    def create(*arguments):
        made.append(OrderedDouble(*arguments))
        return made[0]

    dist.Backend.register_backend(NAME, create, devices=["cpu"])
    return dist.new_group(backend=NAME), made[0]
