"""A real `gradsyncd`, as operators and other programs meet it."""

import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch.distributed as dist
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from support.harness import BIN, Command, free_port, gradsyncctl, run_ranks, status, try_ranks
from support.oracle import Branches, Twins, data, mlp
from support.stock_client import channel_to, hello, refusal, request

import gradsync


def uneven_branches(rank):
    def work(model, rank, step):
        model(data((3, 4), rank, step), [0, 1] if rank == 2 else [0]).sum().backward()

    return Twins(lambda: Branches(3)).train(work, steps=5)


def train_uneven_branches(rank):
    uneven_branches(rank)


def test_status_names_the_missing_gradients_and_their_ranks(daemon):
    run_ranks(train_uneven_branches, 3, env={**daemon.env, "GRADSYNC_JOB": "branchy"})
    (job,) = status(daemon.address)["coordinators"][0]["jobs"]
    assert (job["key"]["name"], job["state"]) == ("branchy", "JOB_STATE_FINISHED")
    assert [int(rank["steps"]) for rank in job["ranks"]] == [5, 5, 5]
    (model,) = job["sets"]
    missing = {m["parameter"]: (m["ranks"], m["never_used"]) for m in model["missing_gradients"]}
    assert len(missing) == 8
    assert missing["branches.1.0.weight"] == ([0, 1], False)
    assert missing["branches.2.2.bias"] == ([0, 1, 2], True)
    text = gradsyncctl("status", "--coordinator", daemon.address).stdout
    assert "branchy" in text and "branches.1.0.weight" in text


def look_for_own_coordinator(rank):
    twins = uneven_branches(rank)
    found = gradsyncctl("status").stdout
    twins.train(steps=1)
    return found


def test_status_finds_a_jobs_own_coordinator(tmp_path):
    env = {"GRADSYNC_JOB": "found-me", "XDG_RUNTIME_DIR": str(tmp_path)}
    found = run_ranks(look_for_own_coordinator, 2, env=env)
    assert all("found-me" in text and "127.0.0.1:" in text for text in found)


def test_health_and_reflection(daemon):
    with channel_to(daemon.address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health_pb2.HealthCheckResponse.SERVING
        request = reflection_pb2.ServerReflectionRequest(list_services="")
        (reply,) = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
            iter([request])
        )
    names = {service.name for service in reply.list_services_response.service}
    assert {"gradsync.v1.WorkerService", "gradsync.v1.AdminService"} <= names


def test_taken_port(daemon):
    second = Command(BIN / "gradsyncd", "--listen", daemon.address).wait()
    assert second.code == 1 and daemon.address in second.output and "in use" in second.output


def test_unreachable_coordinator():
    address = f"127.0.0.1:{free_port()}"
    result = gradsyncctl("status", "--coordinator", address)
    assert result.returncode == 1 and address in result.stderr


@pytest.mark.parametrize("command", ["gradsync", "gradsyncd", "gradsyncctl"])
def test_commands_explain_themselves(command):
    assert "usage" in Command(BIN / command, "--help").succeed().lower()
    mistyped = Command(BIN / command, "--no-such-flag").wait()
    assert mistyped.code == 2 and "--no-such-flag" in mistyped.output


def train_around_a_pause(rank, store_path):
    store = dist.FileStore(store_path, -1)
    twins = Twins(mlp).train()
    store.set("paused", "")
    store.get("resume")
    twins.train()


def just_wrap(rank):
    Twins(mlp)


def test_bad_clients_are_refused_and_disturb_no_job(daemon, tmp_path):
    env = {**daemon.env, "GRADSYNC_JOB": "healthy"}
    store = dist.FileStore(str(tmp_path / "store"), -1)
    with ThreadPoolExecutor() as pool:
        healthy = pool.submit(run_ranks, train_around_a_pause, 2, str(tmp_path / "store"), env=env)
        try:
            store.get("paused")
            unopened = request(operation={"group": 9, "exchange": {}})
            code = grpc.StatusCode
            for messages, expected, phrase in [
                ([hello("healthy")], code.ALREADY_EXISTS, "healthy"),
                ([hello("other", version=7)], code.FAILED_PRECONDITION, "version"),
                ([hello("other", rank=2)], code.INVALID_ARGUMENT, "rank 2"),
                ([unopened], code.INVALID_ARGUMENT, "hello"),
                ([hello("other"), unopened], code.INVALID_ARGUMENT, "handle 9"),
                ([b"\xff\xff\xff"], code.INVALID_ARGUMENT, "parse"),
            ]:
                found, details = refusal(daemon.address, *messages)
                assert found == expected and phrase in details.lower(), details
            host, port = daemon.address.split(":")
            with socket.create_connection((host, int(port))) as plain:
                plain.sendall(b"GET / HTTP/1.0\r\n\r\n")
            for outcome in try_ranks(just_wrap, 2, env=env):
                assert type(outcome.error) is gradsync.CoordinatorError, outcome
                assert "healthy" in str(outcome.error)
        finally:
            store.set("resume", "")
        healthy.result()


@pytest.mark.skipif(os.geteuid() != 0, reason="a network namespace needs root")
def test_binds_to_loopback_by_default():
    """In a namespace of its own, where the default port is free."""
    script = 'ip link set lo up && exec "$0"'
    command = ["unshare", "--net", "sh", "-c", script, BIN / "gradsyncd"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as daemon:
        said = daemon.stdout.readline()
        daemon.terminate()
    assert said == "listening on 127.0.0.1:29470\n"
