"""Tokens and TLS."""

import base64
import json
import os
import ssl
from pathlib import Path

import grpc
import pytest
import trustme
from support.harness import BIN, Command, Daemon, gradsyncctl, run_ranks, try_ranks
from support.oracle import Twins, mlp
from support.stock_client import ScriptedJob, bearer, channel_to, generated, hello, refusal

import gradsync

WORKER, ADMIN = "worker-0123456789abcdef", "admin-0123456789abcdef"
UNAUTHENTICATED = grpc.StatusCode.UNAUTHENTICATED
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="a network namespace needs root")


@pytest.fixture
def guarded(tmp_path):
    (tmp_path / "worker").write_bytes(WORKER.encode() + b"\r\n")
    (tmp_path / "admin").write_text(ADMIN + "\n")
    flags = ["--token-file", tmp_path / "worker", "--admin-token-file", tmp_path / "admin"]
    flags += ["--data-dir", tmp_path / "data"]
    with Daemon(*flags, ctl_env={"GRADSYNC_ADMIN_TOKEN": ADMIN}) as daemon:
        yield daemon
        kept = b"".join(path.read_bytes() for path in (tmp_path / "data").iterdir())
        assert "0123456789abcdef" not in daemon.log() and b"0123456789abcdef" not in kept


def train_rightly(rank):
    Twins(mlp).train()


def assert_refused(env, *phrases):
    for outcome in try_ranks(train_rightly, 2, env=env):
        assert type(outcome.error) is gradsync.CoordinatorError, outcome
        assert all(phrase in str(outcome.error) for phrase in phrases), outcome.error
        assert "0123456789abcdef" not in outcome.stderr


def test_workers_need_the_worker_token(guarded, tmp_path):
    run_ranks(
        train_rightly, 2, env={**guarded.env, "GRADSYNC_TOKEN_FILE": str(tmp_path / "worker")}
    )
    assert_refused(guarded.env, "token is missing", "GRADSYNC_TOKEN")
    assert_refused({**guarded.env, "GRADSYNC_TOKEN": WORKER + "0"}, "token is wrong")
    assert_refused({**guarded.env, "GRADSYNC_TOKEN": ADMIN}, "mixed up")
    assert len(guarded.jobs()) == 1


@pytest.mark.parametrize("token", ["", WORKER, ADMIN[:-1]])
def test_every_admin_call_and_page_needs_the_admin_token(guarded, token):
    service = generated("admin_pb2").DESCRIPTOR.services_by_name["AdminService"]
    with ScriptedJob(guarded.address, "theirs", token=WORKER, launch_id=5):
        with channel_to(guarded.address) as channel:
            for method in service.methods:
                call = channel.unary_unary(f"/{service.full_name}/{method.name}")
                with pytest.raises(grpc.RpcError) as raised:
                    call(b"\n\x06theirs", metadata=bearer(token))
                assert raised.value.code() == UNAUTHENTICATED
        for page in ["", "main.js", "metrics", "api/jobs", "api/job?job=theirs"]:
            assert guarded.get(page, dict(bearer(token)))[0] == 401
            assert guarded.get(page, dict(bearer(ADMIN)))[0] == 200
        assert guarded.jobs()[0]["state"] == "JOB_STATE_RUNNING"
    login = "Basic " + base64.b64encode(f"anyone:{ADMIN}".encode()).decode()
    assert guarded.get("", {"Authorization": login})[0] == 200
    assert gradsyncctl("health", env=guarded.env).stdout == "serving\n"


def test_a_jobs_name_is_not_enough_to_join_or_replace_it(guarded):
    key = {"launch_id": 987654321987, "secret": b"hush-hush"}
    with ScriptedJob(guarded.address, "theirs", token=WORKER, **key) as job:
        for guess in [{}, {"launch_id": 1}, {**key, "secret": b"hush"}, {**key, "launch_id": 0}]:
            for generation in [0, 1]:
                intruder = hello("theirs", rank=1, generation=generation, **guess)
                code, details = refusal(guarded.address, intruder, token=WORKER)
                assert code != grpc.StatusCode.DEADLINE_EXCEEDED and "node-0" not in details
        job.step()
        shown = guarded.ctl("status", "--json") + guarded.log()
        assert guarded.findings() == []
    assert "987654321987" not in shown and "hush" not in shown and "aHVzaC1o" not in shown


def probe_own_coordinator(rank):
    twins = Twins(mlp).train()
    if rank == 0:
        (coordinator,) = json.loads(gradsyncctl("status", "--json").stdout)["coordinators"]
        token = Path(f"/proc/{coordinator['pid']}/environ").read_text().split("GRADSYNC_TOKEN=")[1]
        assert token[:64] not in Path(f"/proc/{coordinator['pid']}/cmdline").read_text()
        probe = gradsyncctl(
            "jobs", "--coordinator", coordinator["address"], env={"XDG_RUNTIME_DIR": os.getcwd()}
        )
        assert "admin token is missing" in probe.stderr
        assert refusal(coordinator["address"], hello("intruder"))[0] == UNAUTHENTICATED
    twins.train()


def test_a_jobs_own_coordinator_makes_its_own_tokens(tmp_path):
    run_ranks(probe_own_coordinator, 2, env={"XDG_RUNTIME_DIR": str(tmp_path)})


def test_a_daemon_without_tokens_shows_jobs_only_to_its_own_user(daemon, tmp_path):
    stranger = {**daemon.env, "XDG_RUNTIME_DIR": str(tmp_path)}
    with ScriptedJob(daemon.address, "mine"):
        for words in (["stacks", "mine"], ["abort", "mine"]):
            assert "admin token is missing" in gradsyncctl(*words, env=stranger).stderr
        assert daemon.get("api/jobs", {})[0] == 401
        assert [job["state"] for job in daemon.jobs()] == ["JOB_STATE_RUNNING"]


def test_host_names_are_resolved_by_the_c_library(daemon):
    """Only getaddrinfo takes 127.1 for 127.0.0.1. gRPC's own resolver would ask DNS for it."""
    address = daemon.address.replace("127.0.0.1", "127.1")
    run_ranks(train_rightly, 2, env={"GRADSYNC_COORDINATOR": address})
    assert gradsyncctl("health", "--coordinator", address).returncode == 0


@needs_root
@pytest.mark.parametrize("host", ["0.0.0.0", "[::]"])
def test_beyond_loopback_a_token_is_needed(host, tmp_path):
    alone = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    refused = Command(*alone, BIN / "gradsyncd", "--listen", f"{host}:0").wait()
    assert refused.code == 2 and "needs a token" in refused.output
    (tmp_path / "token").write_text(WORKER)
    for flags in [["--insecure"], ["--token-file", tmp_path / "token"]]:
        with Daemon(*flags, listen=f"{host}:0", prefix=alone) as daemon:
            assert daemon.address.startswith(host)


@pytest.mark.parametrize(
    ("contents", "phrase"), [(None, "No such file"), ("\n", "empty"), ("one\ntwo", "--token-file")]
)
def test_bad_token_files(tmp_path, contents, phrase):
    if contents is not None:
        (tmp_path / "token").write_text(contents)
    daemon = Command(BIN / "gradsyncd", "--token-file", tmp_path / "token").wait()
    assert daemon.code != 0 and phrase in daemon.output and "two" not in daemon.output


def certify(directory, name):
    """Writes an authority, and a certificate and key of its making. Returns their variables."""
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1", "localhost")
    pems = {
        "CA": authority.cert_pem,
        "CERT": certificate.cert_chain_pems[0],
        "KEY": certificate.private_key_pem,
    }
    for kind, pem in pems.items():
        pem.write_to_path(directory / f"{name}.{kind}")
    return {f"GRADSYNC_TLS_{kind}": str(directory / f"{name}.{kind}") for kind in pems}


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(tmp_path, mutual):
    server, client = certify(tmp_path, "server"), certify(tmp_path, "client")
    flags = ["--tls-cert", server["GRADSYNC_TLS_CERT"], "--tls-key", server["GRADSYNC_TLS_KEY"]]
    trust = {"GRADSYNC_TLS_CA": server["GRADSYNC_TLS_CA"]}
    good, bad = trust, [{}, {"GRADSYNC_TLS_CA": client["GRADSYNC_TLS_CA"]}]
    browser = ssl.create_default_context(cafile=server["GRADSYNC_TLS_CA"])
    if mutual:
        flags += ["--tls-client-ca", client["GRADSYNC_TLS_CA"]]
        good, bad = {**client, **trust}, [trust, server]
    with Daemon(*flags, ctl_env=good) as daemon:
        run_ranks(train_rightly, 2, env={**daemon.env, **good})
        for env in bad:
            result = gradsyncctl("jobs", env={**daemon.env, **env})
            assert result.returncode == 1 and "GRADSYNC_TLS_C" in result.stderr
        assert_refused({**daemon.env, **bad[0], "GRADSYNC_CONNECT_TIMEOUT": "1"}, "GRADSYNC_TLS_C")
        assert len(daemon.jobs()) == 1 and daemon.dashboard.startswith("https://")
        if mutual:
            with pytest.raises(OSError):
                daemon.get("metrics", tls=browser)
            browser.load_cert_chain(client["GRADSYNC_TLS_CERT"], client["GRADSYNC_TLS_KEY"])
        assert daemon.get("metrics", tls=browser)[0] == 200


def test_a_key_that_does_not_fit_is_named(tmp_path):
    ours, theirs = certify(tmp_path, "ours"), certify(tmp_path, "theirs")
    flags = ["--tls-cert", ours["GRADSYNC_TLS_CERT"], "--tls-key", theirs["GRADSYNC_TLS_KEY"]]
    daemon = Command(BIN / "gradsyncd", *flags).wait()
    assert daemon.code != 0 and "theirs.KEY" in daemon.output
