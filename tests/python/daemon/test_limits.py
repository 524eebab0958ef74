"""One coordinator among many jobs, some of which ask for too much."""

import os
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc
import pytest
import torch
import torch.distributed as dist
from support.harness import PATIENCE, Daemon, on_ranks, run_ranks, try_ranks, wait_for
from support.oracle import Twins, mlp
from support.stock_client import (
    OPEN_WORLD,
    ScriptedJob,
    Stream,
    channel_to,
    declaration,
    hello,
    refusal,
    request,
)
from torch import nn

import gradsync

CODE = grpc.StatusCode


def test_what_is_past_a_limit_is_refused_by_name(daemon):
    def registering(names):
        return [hello("big", world_size=1), request(**OPEN_WORLD), declaration(names)]

    for messages, code, phrase in [
        ([hello("n" * 1025)], CODE.INVALID_ARGUMENT, "1024"),
        ([hello("big", world_size=2**17 + 1)], CODE.INVALID_ARGUMENT, "131072"),
        (registering(["n" * 1025]), CODE.INVALID_ARGUMENT, "1024"),
        (registering(map(str, range(2**18 + 1))), CODE.INVALID_ARGUMENT, "262144"),
        ([bytes(65 << 20)], CODE.RESOURCE_EXHAUSTED, str(64 << 20)),
    ]:
        found, details = refusal(daemon.address, *messages)
        assert found == code and phrase in details, details
    with ScriptedJob(daemon.address, "n" * 1024, parameters=["n" * 1024]) as job:
        job.step()


def test_jobs_and_ranks_are_limited_while_they_live():
    with Daemon("--max-jobs", 2, "--max-ranks", 5) as daemon, ScriptedJob(daemon.address, "one"):
        code, details = refusal(daemon.address, hello("wide", world_size=4))
        assert code == CODE.RESOURCE_EXHAUSTED and "--max-ranks" in details
        with ScriptedJob(daemon.address, "two"):
            code, details = refusal(daemon.address, hello("three", world_size=1))
            assert code == CODE.RESOURCE_EXHAUSTED and "--max-jobs" in details
        with ScriptedJob(daemon.address, "three", ranks=3) as job:
            job.step()
        assert daemon.metric('refusals_total{reason="limit"}') == 2


def connect(address):
    host, port = address.removeprefix("http://").rstrip("/").rsplit(":", 1)
    return socket.create_connection((host.strip("[]"), int(port)), timeout=PATIENCE)


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "[::1]:0"])
@pytest.mark.parametrize("port", ["address", "dashboard"])
def test_mute_connections_make_way_and_displace_no_rank(listen, port):
    with Daemon("--max-unregistered", 8, listen=listen) as daemon, ExitStack() as stack:
        job = stack.enter_context(ScriptedJob(daemon.address, "early"))
        mute = [stack.enter_context(connect(getattr(daemon, port))) for _ in range(40)]
        for connection in mute[:32]:
            with suppress(ConnectionResetError):
                while connection.recv(4096):
                    pass
        job.step()
        stack.enter_context(ScriptedJob(daemon.address, "late")).step()
        assert daemon.metric('refusals_total{reason="unregistered"}') >= 32


def test_a_worker_that_stops_reading_holds_up_only_itself(daemon):
    greeting = hello("deaf", world_size=1)
    greeting.hello.vote_address = bytes(1000)
    queries = request(batch={"messages": [{"address_query": {}}] * 1000})
    with channel_to(daemon.address) as channel, ScriptedJob(daemon.address, "other") as other:
        deaf = Stream(channel)
        deaf.send(greeting, *[queries.SerializeToString()] * 200)
        wait_for(lambda: other.step() or daemon.metric('refusals_total{reason="unread"}'))
        deaf.close()
        other.step()
        assert daemon.findings("other") == []


def flood(address, over):
    def messages():
        yield hello("flood", world_size=1).SerializeToString()
        heartbeat = request(heartbeat={"phase": "PHASE_OTHER"}).SerializeToString()
        while not over.is_set():
            yield heartbeat

    with channel_to(address) as channel:
        for _ in channel.stream_stream("/gradsync.v1.WorkerService/Attach")(messages()):
            if over.is_set():
                break


def send_garbage(address, over):
    dice = random.Random(0)
    while not over.wait(0.05):
        garbage = b"\xff" + dice.randbytes(dice.randrange(1, 2000))
        assert refusal(address, hello("garbage"), garbage)[0] == CODE.INVALID_ARGUMENT
        with connect(address) as plain:
            plain.sendall(garbage)


def train_beside_the_others(rank, meeting, doomed):
    store = dist.FileStore(meeting, -1)
    twins = Twins(mlp).train()
    if store.add("training", 1) == 36:
        store.set("all training", "")
    store.get("go on")
    if doomed and rank == 1:
        os.kill(os.getpid(), 9)
    twins.train(steps=20)


def test_twenty_jobs_of_which_one_dies_one_floods_and_one_sends_garbage(tmp_path):
    meeting, over = str(tmp_path / "store"), threading.Event()
    store = dist.FileStore(meeting, -1)
    with Daemon("--data-dir", tmp_path) as daemon, ThreadPoolExecutor(20) as pool:

        def start(run, name):
            env = {**daemon.env, "GRADSYNC_JOB": name}
            return pool.submit(run, train_beside_the_others, 2, meeting, name == "doomed", env=env)

        healthy = [start(run_ranks, f"healthy-{index}") for index in range(17)]
        doomed = start(try_ranks, "doomed")
        try:
            store.get("all training")
            pests = [pool.submit(pest, daemon.address, over) for pest in [flood, send_garbage]]
            wait_for(lambda: daemon.metric("stream_pauses_total"))
            wait_for(lambda: daemon.metric('refusals_total{reason="malformed"}'))
            store.set("go on", "")
            for job in healthy:
                job.result()
        finally:
            store.set("go on", "")
            over.set()
        for pest in pests:
            pest.result()
        survivor, _ = doomed.result()
        assert type(survivor.error) is gradsync.RankDiedError and survivor.error.finding.ranks == (
            1,
        )
        assert {finding["job"] for finding in daemon.findings()} <= {"doomed", "garbage", "flood"}
        finished = [j for j in daemon.jobs("--last", 9999) if j["state"] == "JOB_STATE_FINISHED"]
        assert [job["steps"] for job in finished] == ["24"] * 17


@on_ranks(1)
def test_a_long_parameter_name_is_refused_with_the_limit():
    with pytest.raises(ValueError, match="has 1025 bytes; the limit is 1024"):
        gradsync.DistributedDataParallel(nn.ParameterDict({"w" * 1025: torch.ones(1)}))
