"""Jobs that are killed at random instants end exactly as jobs that are not."""

import random

import pytest
from support.harness import GLOO, reports
from support.recovery import kills, outcome, resumed_steps, start

STEPS_APART = 8


def assert_survives(tmp_path, kind, count, seed=0, ranks=2, env=None, whole_job=0.25):
    dice, env = random.Random(seed), env or {}
    steps = (count * STEPS_APART // 10 + 2) * 10
    # A snapshot takes most of each step, and is being written to the directory most of the time.
    plan = [
        (
            3 + STEPS_APART * number + dice.randrange(4),
            "job" if dice.random() < whole_job else dice.randrange(ranks),
            dice.uniform(0, 0.03),
        )
        for number in range(count)
    ]
    start(kind, tmp_path / "calm", steps, ranks=ranks, env=env).succeed()

    options = "--recover", tmp_path / "state", "--max-restarts", count
    output = ""
    for _ in range(1 + sum(victim == "job" for _, victim, _ in plan)):
        job = start(kind, tmp_path / "out", steps, *options, ranks=ranks, env=env | kills(*plan))
        output += job.wait(patience=180 + 40 * count).output
    assert job.code == 0, output
    assert outcome(tmp_path / "out") == outcome(tmp_path / "calm"), output
    assert not [line for line in reports(output) if "warning (recovery)" in line], output
    # The job went on from the step before each rank's kill, or from a later one.
    resumed = resumed_steps(output)
    assert len(resumed) >= count - (plan[0][1] == "job"), output
    for (step, victim, _), found in zip(reversed(plan), reversed(resumed), strict=False):
        assert victim == "job" or found >= step - 1, output


def test_a_plain_loop(tmp_path):
    assert_survives(tmp_path, "plain", 3, seed=4, whole_job=0.4)


@pytest.mark.parametrize("kind", ["zero", "fsdp2", "trainer", "lightning"])
def test_other_ways_to_train(tmp_path, kind):
    assert_survives(tmp_path, kind, 1, whole_job=0)


def test_three_ranks_whose_sums_depend_on_a_changing_plan(tmp_path):
    assert_survives(tmp_path, "branches", 1, ranks=3, env=GLOO, whole_job=0)


@pytest.mark.long
def test_fifty_kills_of_a_plain_loop(tmp_path):
    assert_survives(tmp_path, "plain", 50, seed=1)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["fsdp2", "trainer", "lightning"])
def test_ten_kills(tmp_path, kind):
    assert_survives(tmp_path, kind, 10, seed=2)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["zero", "accelerate", "branches"])
def test_four_kills_of_three_ranks(tmp_path, kind):
    assert_survives(tmp_path, kind, 4, seed=3, ranks=3, env=GLOO)
