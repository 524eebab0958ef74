"""The roll call, among threads that share a store in which earlier ranks have left their keys."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist
from support.harness import PATIENCE

import gradsync
from gradsync._session.roll_call import RollCall

RANKS = 4


def attend(store, rank, answer, delay=0.0, timeout=PATIENCE):
    time.sleep(delay)  # Varies the order of arrival.
    with RollCall(store, rank, RANKS, timedelta(seconds=timeout)).agreed(
        answer, ",".join
    ) as result:
        return result


@pytest.mark.parametrize("seed", range(5))
def test_no_rank_takes_the_result_of_an_earlier_round(seed):
    dice, store = random.Random(seed), dist.HashStore()
    with ThreadPoolExecutor(RANKS) as pool:
        for turn in range(8):
            ranks = list(range(RANKS))
            if dice.random() < 0.4:  # A rank dies first, and leaves the round open.
                absent = ranks.pop(dice.randrange(RANKS))
                for call in [pool.submit(attend, store, rank, "lost", 0, 0.05) for rank in ranks]:
                    with pytest.raises(gradsync.CoordinatorError, match="not joined"):
                        call.result()
                ranks = sorted([*ranks, absent])
            answers = [f"{turn}.{rank}" for rank in ranks]
            calls = [
                pool.submit(attend, store, rank, answers[rank], dice.random() / 50)
                for rank in ranks
            ]
            assert [call.result() for call in calls] == [",".join(answers)] * RANKS
