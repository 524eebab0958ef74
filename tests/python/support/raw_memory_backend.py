"""A test double of NCCL's backend, for CPU tensors. Gloo moves the bytes.

Like NCCL, the double accepts any tensor that is contiguous in its own memory format, moves the
tensor's raw memory, and delays calls until coalescing ends. It has no `options`, so gradsync cannot
read its timeout.
"""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, _create_work_from_future


def raw(tensor):
    assert tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
    return tensor.as_strided([tensor.numel()], [1])


def each_raw(tensors):
    return [each_raw(it) if isinstance(it, list) else raw(it) for it in tensors]


def finished_work():
    (future := torch.futures.Future()).set_result([])
    return _create_work_from_future(future)


class RawMemoryDouble(Backend):
    supports_coalescing = property(lambda self: True)

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._put_off = None

    def getBackendName(self):
        return "raw"

    def start_coalescing(self):
        self._put_off = []

    def end_coalescing(self):
        calls, self._put_off = self._put_off, None
        for work in [call() for call in calls]:
            work.wait()
        return finished_work()

    def _run(self, method, *arguments):
        def call():
            return getattr(self._gloo, method)(*arguments)

        if self._put_off is not None:
            return self._put_off.append(call)
        call().wait()
        return finished_work()

    def send(self, tensors, peer, tag):
        return self._run("send", each_raw(tensors), peer, tag)

    def recv(self, tensors, peer, tag):
        return self._run("recv", each_raw(tensors), peer, tag)

    def allreduce(self, tensors, options):
        return self._run("allreduce", each_raw(tensors), options)

    def allreduce_coalesced(self, tensors, options):
        return self._run("allreduce_coalesced", each_raw(tensors), options)

    def broadcast(self, tensors, options):
        return self._run("broadcast", each_raw(tensors), options)

    def reduce(self, tensors, options):
        return self._run("reduce", each_raw(tensors), options)

    def allgather(self, outputs, inputs, options):
        return self._run("allgather", each_raw(outputs), each_raw(inputs), options)

    def all_gather_single(self, output, tensor, options):
        return self._run("all_gather_single", raw(output), raw(tensor), options)

    def gather(self, outputs, inputs, options):
        return self._run("gather", each_raw(outputs), each_raw(inputs), options)

    def scatter(self, outputs, inputs, options):
        return self._run("scatter", each_raw(outputs), each_raw(inputs), options)

    def reduce_scatter(self, outputs, inputs, options):
        return self._run("reduce_scatter", each_raw(outputs), each_raw(inputs), options)

    def reduce_scatter_single(self, output, tensor, options):
        return self._run("reduce_scatter_single", raw(output), raw(tensor), options)

    def alltoall(self, outputs, inputs, options):
        return self._run("alltoall", each_raw(outputs), each_raw(inputs), options)

    def all_to_all_single(self, output, tensor, output_splits, input_splits, options):
        return self._run("all_to_all_single", raw(output), raw(tensor), [], [], options)


def new_group():
    dist.Backend.register_backend("raw", RawMemoryDouble, devices=["cpu"])
    return dist.new_group(backend="raw")
