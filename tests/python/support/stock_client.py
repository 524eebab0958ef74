"""Speaks the protocol with stock `grpcio` and generated code, as a third party would."""

import functools
import importlib
import queue
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import grpc
import pytest

import gradsync
from support.harness import PATIENCE

PROTO = Path(__file__).parents[3] / "proto"
_STOP = 3


@functools.cache
def _generate():
    out = tempfile.TemporaryDirectory()
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO}"]
    protoc += [f"--python_out={out.name}", f"--grpc_python_out={out.name}"]
    subprocess.run([*protoc, *PROTO.glob("gradsync/v1/*.proto")], check=True)
    gradsync.__path__.append(f"{out.name}/gradsync")
    return out


def generated(module):
    _generate()
    return importlib.import_module(f"gradsync.v1.{module}")


def channel_to(address):
    """Returns a channel with its own TCP connection, which gRPC would otherwise share."""
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(address, options)


def request(**fields):
    return generated("worker_pb2").AttachRequest(**fields)


def hello(name, rank=0, version=3, world_size=2, **key):
    job = {"name": name, "world_size": world_size, **key}
    process = {"rank": rank, "host": f"node-{rank // 8}", "pid": 1000 + rank}
    return request(hello={"protocol_version": version, "job": job, "process": process})


def bearer(token):
    return [("authorization", f"Bearer {token}")] if token else []


class Stream:
    """One `Attach` call, held open until it is closed."""

    def __init__(self, channel, token=""):
        self._outbox = queue.SimpleQueue()
        parse = generated("worker_pb2").AttachResponse.FromString
        attach = channel.stream_stream("/gradsync.v1.WorkerService/Attach", None, parse)
        self.call = attach(iter(self._outbox.get, None), timeout=PATIENCE, metadata=bearer(token))

    def send(self, *messages):
        for message in messages:
            self._outbox.put(message if isinstance(message, bytes) else message.SerializeToString())

    def address(self):
        """Waits for the answer to an `AddressQuery`."""
        for message in self.call:
            assert message.notice.finding.severity != _STOP, str(message)
            if message.HasField("peer_address"):
                return message.peer_address
        raise AssertionError("the stream ended")

    def stop(self):
        """Waits for the finding that stops the job, and returns it."""
        return next(m.notice.finding for m in self.call if m.notice.finding.severity == _STOP)

    def close(self):
        self._outbox.put(None)


def refusal(address, *messages, token=""):
    """Sends messages or bytes on a worker stream, and returns how the coordinator ends it."""
    with channel_to(address) as channel, pytest.raises(grpc.RpcError) as raised:
        stream = Stream(channel, token)
        stream.send(*messages)
        try:
            list(stream.call)
        finally:
            stream.close()
    return raised.value.code(), raised.value.details()


def declaration(names, name="Net"):
    spec = {"dtype": "DATA_TYPE_FLOAT32", "shape": {"sizes": [1 << 21]}}
    specs = [{"name": each, **spec} for each in names]
    register = {"name": name, "parameters": {"backend": "BACKEND_CPU", "specs": specs}}
    return request(operation={"register_set": register})


OPEN_WORLD = {"open_group": {"name": "world"}}

# One Python process plays all the ranks, and on a busy host it can fall seconds behind. So the
# findings that depend on time are turned off.
_UNTIMED = [
    {"kind": f"FINDING_KIND_{kind}", "action": "ACTION_IGNORE"} for kind in ["RANK_SILENT", "STALL"]
]


class ScriptedJob:
    """A test double of a job's ranks. They train nothing, and report what they are told to."""

    def __init__(self, address, name, ranks=2, parameters=("a", "b"), token="", model="Net", **key):
        self._channels = [channel_to(address) for _ in range(0, ranks, 64)]
        self.streams = [Stream(self._channels[rank // 64], token) for rank in range(ranks)]
        self._parameters = sorted(parameters)
        self._over = threading.Event()
        for rank, stream in enumerate(self.streams):
            greeting = hello(name, rank, world_size=ranks, **key)
            greeting.MergeFrom(
                request(hello={"settings": {"policies": _UNTIMED}, "vote_address": b"x"})
            )
            stream.send(greeting, request(**OPEN_WORLD), declaration(self._parameters, model))
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()
        buckets = [{"parameters": [i], "launch": "LAUNCH_EAGER"} for i in range(len(parameters))]
        plan = {"version": 2, "buckets": buckets[::-1]}
        self.streams[0].send(request(new_plan={"set": 1, "plan": plan}))
        self._await_reading()

    def _beat(self):
        while not self._over.wait(1):
            for stream in self.streams:
                stream.send(request(heartbeat={"phase": "PHASE_OTHER"}))

    def _await_reading(self):
        """Returns once the coordinator has read all that was sent, which no answer would show."""
        for stream in self.streams:
            stream.send(request(address_query={}))
        for stream in self.streams:
            stream.address()

    def step(self, input_us=lambda rank: 1000, unused=lambda rank: ()):
        for rank, stream in enumerate(self.streams):
            used = [i for i, name in enumerate(self._parameters) if name not in unused(rank)]
            bits = sum(1 << i for i in used).to_bytes((len(self._parameters) + 7) // 8, "little")
            times = {"forward_us": 2000, "backward_us": 4000, "optimizer_us": 500}
            buckets = len(self._parameters)
            report = {
                "set": 1,
                "plan_version": 2,
                "used": bits,
                "dense": bits,
                "times": {"input_us": input_us(rank), **times},
                "bucket_ready_us": [4000 * (i + 1) // buckets - rank % 8 for i in range(buckets)],
            }
            stream.send(request(operation={"step": {"reports": [report]}}))
        self._await_reading()

    def fail(self, rank, error):
        """Makes `rank` leave with `error`, and returns the finding that the other ranks get."""
        self.streams[rank].send(request(goodbye={"error": error}))
        self.streams[rank - 1].send(
            request(operation={"collective": {"kind": "COLLECTIVE_KIND_BARRIER"}})
        )
        return self.streams[rank - 1].stop()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._over.set()
        self._heart.join()
        for stream in self.streams:
            stream.send(request(goodbye={}))
        for stream in self.streams:
            try:
                list(stream.call)
            except grpc.RpcError as error:
                assert error.code() == grpc.StatusCode.UNAVAILABLE, error
            stream.close()
        for channel in self._channels:
            channel.close()


HOSTILE = '<img src=x onerror="document.title=1">\x1b[31m\n\'); DROP TABLE jobs;--\\"é'
"""A name with characters that are special to a browser, a terminal, Prometheus or SQL."""
