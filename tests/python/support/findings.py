"""Helpers for tests that provoke a finding and then check it."""

import pickle
import queue
import threading

import torch.distributed as dist

import gradsync
from support.harness import PATIENCE, all_reports
from support.oracle import mlp, plain_step


def assert_stopped(outcomes, error_type, culprit, *phrases, ranks=None):
    """Checks that `ranks` (by default, all) raised `error_type`, and returns its finding.

    The finding must blame only `culprit`, contain all of `phrases`, and have been printed once.
    """
    for rank in range(len(outcomes)) if ranks is None else ranks:
        error = outcomes[rank].error
        assert type(error) is error_type, outcomes[rank]
        assert error.finding.ranks == (culprit,), error
        assert all(phrase in str(error) for phrase in phrases), error
    stops = [line for line in all_reports(outcomes) if "] error" in line]
    assert len(stops) == 1 and error.finding.summary in stops[0]
    assert pickle.loads(pickle.dumps(error)).finding == error.finding
    return error.finding


def train(steps, **options):
    model = gradsync.DistributedDataParallel(mlp(), **options)
    for step in range(steps):
        plain_step(model, dist.get_rank(), step)
    return model


def wait_until_stopped(model):
    """Blocks until the job is stopped, without raising, like a rank that is busy elsewhere."""
    client, never = model._gradsync.session.client, threading.Event()
    while client.finding() is None:
        never.wait(0.05)


class Findings:
    """Collects the findings that reach this rank after this object is made."""

    def __init__(self):
        self._queue = queue.SimpleQueue()
        gradsync.on_finding(self._queue.put)

    def next(self, kind):
        while (finding := self._queue.get(timeout=PATIENCE)).kind != kind:
            pass
        return finding


def only_warning(outcomes, kind):
    """Checks that a job succeeded and printed one finding, a warning. Returns its whole text."""
    assert [outcome.exit_code for outcome in outcomes] == [0] * len(outcomes), outcomes
    (report,) = all_reports(outcomes)
    assert f"warning ({kind})" in report
    printed = "".join(outcome.stderr for outcome in outcomes).splitlines()
    return "\n".join(line for line in printed if line.startswith("[gradsync]"))
