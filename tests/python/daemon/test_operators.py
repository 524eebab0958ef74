"""`gradsyncctl`, the admin service and the metrics."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest
from support.findings import train, wait_until_stopped
from support.harness import PATIENCE, gradsyncctl, launch, try_ranks, wait_for, write_script
from support.oracle import plain_step
from support.stock_client import HOSTILE, ScriptedJob, bearer, channel_to, generated

import gradsync
from gradsync._base.load import program

DEPLOY = Path(__file__).parents[3] / "deploy"
COMMANDS = [
    "jobs",
    "status",
    "watch",
    "findings",
    "stacks",
    "abort",
    "trace",
    "dashboard",
    "health",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_its_own_help(command):
    text = gradsyncctl(command, "--help").stdout
    assert text.startswith(f"Usage: gradsyncctl {command} ") and "--json" in text
    assert f"\n  {command} " in gradsyncctl("--help").stdout


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ([], "a command is missing"),
        (["stats"], '"stats"'),
        (["abort"], "needs a job"),
        (["abort", ""], "needs a job"),
        (["status", "a", "b"], '"b"'),
        (["status", "--reason", "x"], "only for abort"),
        (["jobs", "--last", "-1"], "whole number"),
        (["jobs", "--coordinator", "unix:/x"], "HOST:PORT"),
        (["jobs", "--admin-token", "secret"], "in a file"),
    ],
)
def test_bad_command_lines(words, phrase):
    result = gradsyncctl(*words)
    assert result.returncode == 2 and phrase in result.stderr, result.stderr


def test_a_stock_client_lists_jobs_and_findings(daemon):
    with ScriptedJob(daemon.address, "doomed") as job:
        job.fail(1, "ValueError: bad batch")
    admin, token = generated("admin_pb2"), bearer(daemon.made_token)
    with ScriptedJob(daemon.address, "well", ranks=3), channel_to(daemon.address) as channel:
        stub = generated("admin_pb2_grpc").AdminServiceStub(channel)
        jobs = stub.ListJobs(admin.ListJobsRequest(), metadata=token).jobs
        (finding,) = stub.ListFindings(admin.ListFindingsRequest(), metadata=token).findings
        with pytest.raises(grpc.RpcError) as raised:
            stub.GetJob(admin.GetJobRequest(job="nobody"), metadata=token)
    assert [(job.name, job.world_size, job.state) for job in jobs] == [
        ("doomed", 2, admin.JOB_STATE_STOPPED),
        ("well", 3, admin.JOB_STATE_RUNNING),
    ]
    assert (finding.job_id, finding.kind, finding.ranks) == (jobs[0].id, "rank-left", [1])
    assert raised.value.code() == grpc.StatusCode.NOT_FOUND


def loads_a_batch_forever(model):
    wait_until_stopped(model)


def hang_on_rank_2(rank):
    model = train(3)
    if rank == 2:
        loads_a_batch_forever(model)
    plain_step(model, rank, 3)


def test_stacks_show_a_hang_and_abort_ends_it(daemon):
    def places():
        result = gradsyncctl("stacks", "--json", env=daemon.env)
        found = json.loads(result.stdout or "{}").get("places", [])
        hung = [place["ranks"] for place in found] == [[0, 1], [2]]
        return hung and "loads_a_batch_forever" in found[1]["observation"] and found

    with ThreadPoolExecutor() as pool:
        job = pool.submit(try_ranks, hang_on_rank_2, 3, env={**daemon.env, "GRADSYNC_JOB": "hung"})
        wait_for(lambda: (found := places()) and "plain_step" in found[0]["observation"])
        assert "\nranks 0-1: " in daemon.ctl("stacks", "hung")
        assert 'stopped job "hung"' in daemon.ctl("abort", "hung", "--reason", "node repair")
        for outcome in job.result():
            assert type(outcome.error) is gradsync.AbortedError, outcome
            assert "node repair" in str(outcome.error)
    again = gradsyncctl("abort", "hung", env=daemon.env)
    assert again.returncode == 1 and "not running" in again.stderr


def test_a_command_for_one_job_does_not_guess_between_two(daemon):
    with ScriptedJob(daemon.address, "one"), ScriptedJob(daemon.address, "two"):
        result = gradsyncctl("stacks", env=daemon.env)
        assert result.returncode == 1
        assert all(job["id"] in result.stderr for job in daemon.jobs())
        daemon.ctl("abort", daemon.jobs("two")[0]["id"])
        assert [job["state"] for job in daemon.jobs()] == ["JOB_STATE_RUNNING", "JOB_STATE_STOPPED"]


def test_watch_follows_a_job_to_its_end(daemon):
    command = [
        "timeout",
        str(PATIENCE),
        program("gradsyncctl"),
        "watch",
        "watched",
        "--json",
        "--interval=1",
    ]
    with ScriptedJob(daemon.address, "watched") as job:
        watch = subprocess.Popen(
            [*command, "--coordinator", daemon.address], stdout=subprocess.PIPE
        )
        lines = map(json.loads, watch.stdout)
        assert next(lines)["job"]["steps"] == "0"
        job.step()
        assert next(lines)["job"]["steps"] == "1"
        job.fail(1, "out of memory")
    with watch:
        rest = list(lines)
    assert watch.returncode == 0
    assert [line["finding"]["kind"] for line in rest if "finding" in line] == ["rank-left"]
    assert "out of memory" in daemon.ctl("watch", "watched")


def test_a_trace_covers_every_step_with_nested_slices(daemon, tmp_path):
    with ScriptedJob(daemon.address, "traced") as job:
        for _ in range(300):
            job.step(input_us=lambda rank: 1000 + 8000 * rank)
    said = daemon.ctl("trace", "--json", "--output", tmp_path / "trace.json")
    events = json.loads(Path(json.loads(said)["file"]).read_text())["traceEvents"]
    threads = {e["args"]["name"]: e["tid"] for e in events if e["name"] == "thread_name"}
    for rank in range(2):
        slices = [e for e in events if e["ph"] == "X" and e["tid"] == threads[f"rank {rank}"]]
        assert sum(e["dur"] for e in slices if e["name"] == "input") == 299 * (1000 + 8000 * rank)
        step_end = phase_end = 0
        for each in slices:
            assert each["ts"] == phase_end
            if each["name"].startswith("step"):
                assert each["ts"] == step_end
                step_end += each["dur"]
            else:
                phase_end += each["dur"]
        assert phase_end == step_end
    unwritable = gradsyncctl("trace", "--output", tmp_path / "no" / "such", env=daemon.env)
    assert unwritable.returncode == 1 and "No such file" in unwritable.stderr


def test_a_job_can_be_examined_after_its_own_coordinator_has_ended(tmp_path):
    env = {"GRADSYNC_HISTORY": str(tmp_path / "history"), "XDG_RUNTIME_DIR": str(tmp_path)}
    assert "no coordinator" in gradsyncctl("jobs", env=env).stderr
    script = write_script(
        tmp_path,
        """
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        for step in range(9):
            if (step, dist.get_rank()) == (5, 1):
                os.kill(os.getpid(), 9)
            model(torch.ones(2)).sum().backward()
        """,
    )
    assert launch(script, env=env).wait().code != 0
    (job,) = json.loads(gradsyncctl("jobs", "--json", env=env).stdout)["jobs"]
    assert (job["state"], job["steps"]) == ("JOB_STATE_STOPPED", "5")
    for command in ["findings", "status"]:
        assert "error (rank-died): rank 1" in gradsyncctl(command, env=env).stdout
    assert '"step 4"' in gradsyncctl("trace", "--output", "-", env=env).stdout
    assert "not running" in gradsyncctl("stacks", env=env).stderr


def promtool(*words, text=None):
    result = subprocess.run(["promtool", *words], input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_names_stay_text_in_the_terminal_and_in_metrics(daemon):
    with ScriptedJob(daemon.address, HOSTILE, parameters=[HOSTILE, "b"], model=HOSTILE) as job:
        for _ in range(3):
            job.step(unused=lambda rank: [HOSTILE])
        metrics = daemon.get("metrics")[1]
        shown = [daemon.ctl("stacks")]
        job.fail(1, HOSTILE)
    promtool("check", "metrics", text=metrics)
    shown += [daemon.ctl(command, HOSTILE) for command in ["jobs", "status", "findings", "watch"]]
    for text in [*shown, metrics, daemon.log()]:
        assert "<img src=x" in text and "\x1b" not in text and "\n');" not in text
    assert daemon.jobs()[0]["name"] == HOSTILE
    assert (
        HOSTILE
        in json.loads(daemon.ctl("trace", "--output", "-"))["traceEvents"][-1]["args"]["job"]
    )


def test_metrics_count_what_happened_in_bounded_space(daemon):
    with ScriptedJob(daemon.address, "counted", ranks=3) as job:
        job.step()
        labels = f'{{id="{daemon.jobs()[0]["id"]}",name="counted"}}'
        assert [daemon.metric(m) for m in ["jobs", "ranks", f"job_steps_total{labels}"]] == [
            1,
            3,
            1,
        ]
        job.fail(2, "gone")
    assert daemon.metric('findings_total{kind="rank-left",severity="error"}') == 1
    assert "counted" not in daemon.get("metrics")[1]
    with ExitStack() as jobs:
        for index in range(110):
            jobs.enter_context(ScriptedJob(daemon.address, f"job {index}", ranks=1))
        assert daemon.metric("jobs") == 110
        assert daemon.get("metrics")[1].count("\ngradsync_job_ranks{") == 100


def test_the_alert_rules_fire_and_name_real_metrics(daemon):
    rules = DEPLOY / "prometheus" / "alerts.yml"
    promtool("check", "rules", rules)
    promtool("test", "rules", Path(__file__).with_name("alerts_test.yml"))
    promtool("check", "config", "--syntax-only", rules.with_name("prometheus.yml"))
    with ScriptedJob(daemon.address, "any"):
        served = set(re.findall(r"gradsync_\w+", daemon.get("metrics")[1]))
    assert set(re.findall(r"gradsync_\w+", rules.read_text())) <= served
