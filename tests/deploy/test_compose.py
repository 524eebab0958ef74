"""deploy/compose.yaml on a real engine, with the C++ trainer."""

import re

import numpy as np
import pytest
from circle_oracle import output_weights
from engine import run, wait_for
from images import ROOT, base
from stack import FOR_EVER, WORKERS


def assert_trained_rightly(stack):
    """Returns the number of steps."""
    endings = [stack.ending(worker) for worker in WORKERS]
    assert [code for code, _ in endings] == [0, 0, 0], endings
    pattern = r"after (\d+) steps, the output weights are (.*)"
    ((steps, weights),) = {re.search(pattern, output).groups() for _, output in endings}
    np.testing.assert_allclose(
        np.float64(weights.split()), output_weights(3, int(steps)), atol=1e-3
    )
    return int(steps)


def test_training_across_containers_matches_the_oracle_each_time(stack):
    for _ in range(2):
        stack.up(STEPS=200)
        assert assert_trained_rightly(stack) == 200
    assert [job["state"] for job in stack.jobs()] == ["JOB_STATE_FINISHED"] * 2
    assert stack.findings() == []


def test_the_images_are_not_roots_and_show_no_token(stack):
    stack.up(STEPS=FOR_EVER)
    stack.await_steps(1)
    for service in ["coordinator", "worker-1"]:
        assert run("docker", "exec", stack.container(service), "id", "-u") == "10001\n"
        shown = "".join(stack.docker(command, service) for command in ["inspect", "top"])
        shown += run("sh", "-c", 'docker logs "$0" 2>&1', stack.container(service))
        assert not any(secret.read_text() in shown for secret in stack.secrets.iterdir())
    tools = "command -v python3 nvcc || true"
    assert run("docker", "run", "--rm", "--network=none", base("compiler"), "sh", "-c", tools) == ""


@pytest.mark.parametrize("fault", ["kill", "pause", "disconnect"])
def test_a_lost_worker_is_named(stack, fault):
    stack.up(STEPS=FOR_EVER, GRADSYNC_TIMEOUT="10s")
    stack.await_steps(20)
    words = ["network", "disconnect", f"{stack.name}_default"] if fault == "disconnect" else [fault]
    stack.docker(*words, "worker-1")
    kind = "rank-died" if fault == "kill" else "rank-silent"
    for survivor in ["worker-0", "worker-2"]:
        code, output = stack.ending(survivor)
        assert code == 1 and re.search(f"cpp_trainer: .*{kind}.*rank 1 ", output), output
    findings = stack.findings()
    assert {(each["kind"], *each["ranks"]) for each in findings} == {(kind, 1)}
    assert findings[-1]["culprits"][0]["host"] == "worker-1"


def test_a_coordinator_killed_in_mid_job_loses_nothing(stack):
    stack.up(STEPS=FOR_EVER)
    before = stack.await_steps(20)
    stack.docker("pause", "worker-2")
    (warning,) = wait_for(stack.findings)
    stack.docker("unpause", "worker-2")
    stack.await_steps(int(stack.jobs()[0]["steps"]) + 5)
    stack.docker("kill", "coordinator")
    stack.docker("start", "coordinator")
    wait_for(
        lambda: (
            stack.docker("inspect", "--format={{.State.Health.Status}}", "coordinator")
            == "healthy\n"
        )
    )
    after = stack.await_steps(int(stack.await_steps(1)["steps"]) + 20)
    stack.docker("kill", "--signal=TERM", "worker-1")
    assert assert_trained_rightly(stack) >= int(after["steps"])
    (job,) = stack.jobs()
    assert (job["id"], job["state"]) == (before["id"], "JOB_STATE_FINISHED")
    assert warning in stack.findings() and warning["kind"] == "rank-silent"


def test_training_goes_on_when_the_coordinators_container_is_removed(stack):
    stack.up(STEPS=FOR_EVER)
    before = int(stack.await_steps(20)["steps"])
    stack.docker("rm", "--force", "coordinator")
    wait_for(lambda: "is away" in stack.output("worker-0"))
    stack.docker("kill", "--signal=TERM", "worker-1")
    assert assert_trained_rightly(stack) > before
    assert stack.output("worker-0").count("is away") == 1


def test_a_wrong_token_is_refused(stack):
    stack.up("coordinator")
    wait_for(
        lambda: (
            stack.docker("inspect", "--format={{.State.Health.Status}}", "coordinator")
            == "healthy\n"
        )
    )
    (stack.secrets / "worker-token").write_text("not-the-token-that-it-read")
    stack.up()
    for worker in WORKERS:
        code, output = stack.ending(worker)
        assert code == 1 and "token is wrong" in output, output
    assert stack.jobs() == []


def test_the_overrides_are_valid(stack):
    stack.files += [ROOT / "deploy/compose.pytorch.yaml", ROOT / "deploy/compose.gpu.yaml"]
    merged = stack.compose("--profile", "metrics", "config")
    assert merged.count("driver: nvidia") == 3 and "prometheus" in merged
