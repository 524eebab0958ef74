"""What `Resumable` restores and where `loop` goes on, for a failure in each step in turn."""

import collections
import dataclasses
import enum
import itertools
import random

import numpy
import pytest
import torch
from support.recovery import Failure, LauncherDouble
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import gradsync


class Training:
    """A small model, whose `step` fails at the step `fail_at`."""

    def __init__(self, fail_at, **more):
        torch.manual_seed(0)
        random.seed(0)
        numpy.random.seed(0)
        self.model = nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.5), nn.Linear(4, 1))
        self.optimizer = torch.optim.Adam(self.model[0].parameters(), 0.1)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        self.seen, self.steps_here, self._fail_at = [], 0, fail_at
        more |= {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        self.loop = gradsync.Resumable(seen=self.seen, nothing=None, **more).loop

    def step(self, item):
        if len(self.seen) == self._fail_at:
            raise Failure
        x = torch.as_tensor(item, dtype=torch.float32).reshape(-1, 1)
        self.seen.append(x.flatten().tolist())
        self.optimizer.zero_grad(set_to_none=False)
        self.model(x + random.random() + numpy.random.rand()).sum().backward()
        self.optimizer.step()
        self.steps_here += 1

    def result(self, *more):
        values = [(p.tolist(), p.grad.tolist()) for p in self.model.parameters() if p.requires_grad]
        return self.steps_here, (self.seen, values, *more)


class Jittered(Dataset):
    loads = 0

    def __init__(self):
        self.own = numpy.random.default_rng(0)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        Jittered.loads += 1
        return index + torch.rand(()).item() + self.own.random()


class Stream(IterableDataset):
    def __iter__(self):
        return (random.random() for _ in range(6))


def over(make_loader, fail_at):
    training = Training(fail_at)
    loader = make_loader()
    for _ in training.loop(range(2)):
        for batch in training.loop(loader):
            training.step(batch)
    return training.result()


def shuffled(fail_at):
    return over(lambda: DataLoader(Jittered(), 2, shuffle=True), fail_at)


def own_generator(fail_at):
    generator = torch.Generator().manual_seed(5)
    return over(lambda: DataLoader(Jittered(), 2, shuffle=True, generator=generator), fail_at)


def workers(fail_at):
    options = {"num_workers": 2, "multiprocessing_context": "fork"}
    return over(lambda: DataLoader(Jittered(), 2, shuffle=True, **options), fail_at)


def numbered_with_workers(fail_at):
    training, generator = Training(fail_at), torch.Generator().manual_seed(5)
    options = {"generator": generator, "num_workers": 1, "multiprocessing_context": "fork"}
    loader = DataLoader(Jittered(), 2, shuffle=True, **options)
    for _ in training.loop(range(2)):
        for number, batch in training.loop(enumerate(loader, 10)):
            training.step(batch * number)
    return training.result()


def streamed(fail_at):
    return over(lambda: DataLoader(Stream(), 2), fail_at)


def endless(fail_at):
    training, loader = Training(fail_at), DataLoader(range(6), 2, shuffle=True)
    batches = (batch for _ in itertools.count() for batch in loader)
    for _, batch in training.loop(zip(range(8), batches, strict=False)):
        training.step(batch)
    return training.result()


def code_before_the_inner_loop(fail_at):
    training = Training(fail_at)
    for epoch in training.loop(range(3)):
        training.scheduler.step()
        if epoch == 1:
            training.optimizer.add_param_group({"params": training.model[2].parameters()})
            training.model[0].bias.requires_grad_(False)
            training.model[1].eval()
        for batch in training.loop(torch.randperm(4).split(2)):
            training.step(batch)
    return training.result()


def sibling_loops_and_breaks(fail_at):
    training = Training(fail_at)
    first, second = (
        DataLoader(range(4), 2, shuffle=True, generator=torch.Generator().manual_seed(seed))
        for seed in (1, 2)
    )
    for _ in training.loop(range(2)):
        for batch in training.loop(first):
            training.step(batch)
        for number, value in training.loop(enumerate(itertools.count(random.random()))):
            training.step(value)
            if number == 1:
                break
        for _, batch in training.loop(enumerate(second)):
            training.step(batch)
    return training.result()


def three_levels_under_a_plain_one(fail_at):
    training = Training(fail_at)
    for _ in range(2):
        for chunk in training.loop(DataLoader(Jittered(), 3, shuffle=True)):
            for value in training.loop(chunk[:2]):
                training.step(value)
    return training.result()


class Counting:
    """A loader with a state of its own, which could not be replayed."""

    def __init__(self):
        self.at = 0

    def __iter__(self):
        while self.at < 6:
            self.at += 1
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def stateful_loader(fail_at):
    training = Training(fail_at)
    for value in training.loop(Counting()):
        training.step(value)
    return training.result()


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


@dataclasses.dataclass
class Best:
    loss: float
    phase: Phase


Pair = collections.namedtuple("Pair", "first second")


def kinds_of_state(fail_at):
    tensor, inner = torch.zeros(2, 3).t(), nn.BatchNorm1d(1)
    inner.register_buffer("cache", torch.zeros(1), persistent=False)
    notes = {"inner": inner, "held": (tensor,), "recent": collections.deque(maxlen=2), "gone": 1}
    generator = random.Random(1)
    training = Training(fail_at, notes=notes, tensor=tensor, generator=generator)
    for value in training.loop(range(4)):
        training.step(value)
        notes.pop("gone", None)
        tensor[0] += generator.random()
        inner(torch.randn(3, 1))
        inner.cache = torch.ones(value + 1)
        notes["recent"].append(numpy.float32(value) / 3)
        notes.setdefault("counts", collections.defaultdict(int))[value % 2, "key"] += 2**70
        notes[value] = Pair(Best(float("inf"), Phase.LATE), numpy.eye(2) * value), {b"\xff", 1j}
    assert notes.pop("inner") is inner and notes["held"][0] is tensor
    plain = {key: repr(each[0] if isinstance(key, int) else each) for key, each in notes.items()}
    return training.result(plain, notes[1][1], [b.tolist() for b in inner.buffers()])


SCRIPTS = [
    shuffled,
    own_generator,
    workers,
    numbered_with_workers,
    streamed,
    endless,
    code_before_the_inner_loop,
    sibling_loops_and_breaks,
    three_levels_under_a_plain_one,
    stateful_loader,
    kinds_of_state,
]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("script", SCRIPTS)
def test_it_ends_the_same_wherever_it_fails(tmp_path, script):
    steps, calm = script(None)
    for fail_at in range(1, steps):
        launcher = LauncherDouble(tmp_path / str(fail_at))
        assert launcher.attempt(script, fail_at).error == "failed"
        resumed = launcher.attempt(script, None)
        assert not resumed.error, resumed.error
        assert resumed.value[1] == calm, fail_at
        assert resumed.value[0] <= steps - fail_at + (script is sibling_loops_and_breaks)
        assert all("resumed from step" in text for text in resumed.findings)
        launcher.keeper.close(finished=True)


def count_loads(fail_at):
    shuffled(fail_at)
    return Jittered.loads


def test_skipped_samples_are_not_loaded(tmp_path):
    launcher = LauncherDouble(tmp_path)
    launcher.attempt(count_loads, 5)
    assert launcher.attempt(count_loads, None).value == 2


def two_runs(fail_at):
    return shuffled(None)[1], own_generator(fail_at)


def test_a_second_run_resumes_after_the_first_is_done_again(tmp_path):
    launcher = LauncherDouble(tmp_path)
    launcher.attempt(two_runs, 4)
    resumed = launcher.attempt(two_runs, None)
    first, (_, second) = two_runs(None)
    assert resumed.value == (first, (2, second))
    assert "training run 2 of this script" in resumed.findings[0]


def test_without_recover_it_does_nothing():
    items = [1, 2]
    assert gradsync.Resumable(anything=3).loop(items) is items
