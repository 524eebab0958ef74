"""`--notify`, against a test double of a webhook."""

import os
import signal
import sys

import pytest
from support.foreign import EXEC, JOB, job, meeting
from support.harness import Command, free_port, launch, wait_for, write_script
from support.webhook import SECRET, WebhookDouble

from gradsync._session import notifier


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def webhook():
    with WebhookDouble() as double:
        yield double


def test_a_warning_and_a_death_are_posted_once_and_the_address_is_kept(tmp_path, webhook):
    env = {"FAULT": "kill:0", "GRADSYNC_HISTORY": str(tmp_path), "GRADSYNC_JOB": "bert"}
    env["LOGLEVEL"] = "DEBUG"  # torchrun then logs its settings and the ranks' environment.
    options = "--notify", webhook.url, "--on-finding", "missing-gradient=warn"
    ended = launch(JOB, "plain", tmp_path, options=options, env=env).wait()
    *warnings, error = sorted(webhook.texts, reverse=True)
    assert warnings and all("warning (missing-gradient)" in text for text in warnings)
    assert error.startswith("gradsync error:\n```\njob bert\nerror (rank-died): rank 0 was killed")
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"rank 0 was killed" in stored and SECRET not in ended.output + stored.decode("latin-1")


@pytest.mark.parametrize("launcher", ["exec", "install"])
def test_the_first_ranks_death_is_posted_under_another_launcher(tmp_path, webhook, launcher):
    env = meeting(FAULT="kill:0", GRADSYNC_NOTIFY=webhook.url, INSTALL="before")
    ended = Command(*EXEC * (launcher == "exec"), *job("spawn", tmp_path), env=env).wait()
    (text,) = webhook.texts
    assert "error (rank-died): rank 0 " in text and SECRET not in ended.output


def test_a_healthy_job_posts_nothing_and_leaves_no_process(tmp_path, webhook):
    env = meeting(GRADSYNC_NOTIFY=webhook.url, INSTALL="before")
    Command(*job("spawn", tmp_path), env=env).succeed()
    assert webhook.requests == 0


def test_a_schedulers_signal_to_all_processes_is_no_fault(tmp_path, webhook):
    flags = "--notify", webhook.url
    running = Command("setsid", *EXEC, *flags, *job("spawn", tmp_path), env=meeting(FAULT="wait:1"))
    wait_for(lambda: "waiting" in running.output_so_far())
    os.killpg(running.process.pid, signal.SIGTERM)
    assert running.wait().code == -signal.SIGTERM
    assert webhook.requests == 0 and "gradsync" not in running.output


def test_a_command_that_fails_without_a_finding_is_posted(webhook):
    ended = Command(*EXEC, "--notify", webhook.url, "sh", "-c", "env; exit 3").wait()
    assert ended.code == 3 and SECRET not in ended.output
    assert "exited with 3" in webhook.texts[0]


def test_the_loss_of_the_coordinators_node_is_posted(tmp_path, webhook, daemon):
    script = write_script(
        tmp_path,
        """
        import os, signal, sys, torch
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        if torch.distributed.get_rank() == 0:
            for pid in int(sys.argv[1]), os.getppid(), os.getpid():
                os.kill(pid, signal.SIGKILL)
        model(torch.ones(1)).backward()
        """,
    )
    env = meeting(WORLD_SIZE="2", GRADSYNC_NOTIFY=webhook.url, **daemon.env)
    command = *EXEC, sys.executable, script, daemon.process.pid
    tasks = [Command(*command, env={**env, "RANK": str(rank)}) for rank in range(2)]
    assert [task.wait().code for task in tasks] == [-9, 1]
    daemon.kill()
    assert len(webhook.texts) == 1 and "exited with 1" in webhook.texts[0]


def test_a_webhook_that_never_answers_holds_nothing_up(tmp_path):
    with WebhookDouble(*[None] * 99) as silent:
        flags = "--notify", silent.url, "--on-finding", "missing-gradient=warn"
        ended = Command(*EXEC, *flags, *job("spawn", tmp_path), env=meeting()).wait()
        assert ended.code == 0 and silent.requests >= 1
    assert "cannot post to the webhook" in ended.output and SECRET not in ended.output


@pytest.mark.parametrize(
    ("statuses", "requests", "delivered", "complaint"),
    [
        ([503, 429], 3, 1, "HTTP status 503; trying again"),
        ([404], 1, 0, "HTTP status 404"),
        ([302], 1, 0, "HTTP status 302"),
        ([500] * 4, 4, 0, "HTTP status 500"),
    ],
)
def test_only_a_passing_failure_is_tried_again(
    monkeypatch, capsys, statuses, requests, delivered, complaint
):
    monkeypatch.setattr(notifier, "_SECONDS_BEFORE_ATTEMPTS", [0] * 4)
    monkeypatch.setattr(notifier, "_SECONDS_AT_EXIT", 1000)
    with WebhookDouble(*statuses) as double:
        sender = notifier.Notifier(double.url)
        sender.post("note", "job", "never posted")
        sender.post("error", "job", "report")
        sender.close()
    assert (double.requests, len(double.texts)) == (requests, delivered)
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line


def test_an_error_overtakes_warnings_that_hang():
    with WebhookDouble(None) as double:
        sender = notifier.Notifier(double.url)
        sender.post("warning", "job", "first")
        wait_for(lambda: double.requests)
        sender.post("warning", "job", "second")
        sender.post("error", "job", "third")
        assert "third" in wait_for(lambda: double.texts)[0]


def test_a_closed_port_is_named_without_the_address():
    port = free_port()
    ended = Command(*EXEC, "--notify", f"http://127.0.0.1:{port}/{SECRET}", "false").wait()
    assert "Connection refused" in ended.output
    assert SECRET not in ended.output and str(port) not in ended.output


@pytest.mark.parametrize(
    "url",
    [
        "",
        "127.0.0.1/S3",
        "file:///S3",
        "http://",
        "http://127.0.0.1:x/S3",
        "http://127.0.0.1/S3 b",
        "http://me:S3@127.0.0.1/",
        "http://[S3/",
    ],
)
def test_a_bad_address_is_refused_and_not_shown(url):
    ended = Command(*EXEC, "--notify", url, "true").wait()
    assert ended.code == 1 and "http:// or https://" in ended.output and "S3" not in ended.output


@pytest.mark.parametrize("copies", [1, 500])
def test_names_stay_text(copies):
    name = "<!channel> <@U1> <http://x|y> @here ``` *bold* [a](b) &lt;"
    text = notifier.message_text("error", name, name * copies)
    heading, body, rest = text.split("```")
    assert (heading, rest) == ("gradsync error:\n", "") and len(text) <= 2000
    assert not {"<", ">", "`"} & set(body) and "@here" not in body and "@U1" not in body
    assert "&lt;!channel&gt;" in body and "&amp;lt;" in body
