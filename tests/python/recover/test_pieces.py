"""The parts of recovery that need no process: slots, the schedule, hashes and layouts."""

import random
import threading

import pytest
import torch

from gradsync._recover import schedule
from gradsync._recover.node.free_memory import free_bytes
from gradsync._recover.node.slots import Slots
from gradsync._recover.node.writer import Order, Writer
from gradsync._recover.snapshots import Place
from gradsync._recover.state import hashes
from gradsync._recover.storage import parts
from gradsync._recover.storage.directory import Directory


@pytest.mark.parametrize("seed", range(20))
def test_the_kept_snapshot_and_one_being_written_are_never_overwritten(seed):
    dice, slots, keep, read = random.Random(seed), Slots(), "", {}
    for step in range(60):
        name = parts.snapshot_name(step, "0" * 8)
        for _ in range(writers := dice.randint(1, 2)):
            slots.reserve(name, keep, "part", 8, writers).map()[0] = step
        if dice.random() < 0.7:  # Otherwise some rank was killed, or had no memory.
            slots.find(name).unfinished["part"], keep = 0, name
            if dice.random() < 0.3:
                read[step] = slots.find(name)
                read[step].readers += 1
        if keep:
            assert slots.find(keep).whole_parts()["part"].map()[0] == parts.step_of(keep)
        assert all(slot.memories["part"].map()[0] == at for at, slot in read.items())
        if read and dice.random() < 0.3:
            read.popitem()[1].readers -= 1


@pytest.mark.parametrize(("step", "cost"), [(0.001, 0.005), (0.05, 0.3), (0.7, 0.3), (30, 1)])
def test_snapshots_keep_to_their_budget_and_come_when_due(step, cost):
    plan, interval = schedule.Schedule(), schedule.interval_for(cost)
    trained, gaps = 0.0, []
    while len(gaps) < 20:
        trained += step
        if plan.count_step():
            if trained >= interval:
                gaps.append(trained)
                trained = 0.0
            plan.plan(interval - trained, step)
    assert all(cost / gap <= 0.03 and gap <= interval + 2 * step for gap in gaps)


def test_the_hash_for_gpus_tells_near_copies_apart():
    base = torch.eye(1500, dtype=torch.float64)
    nudged = base.clone()
    nudged[-1, -1] = nudged[-1, -1].nextafter(torch.tensor(2.0, dtype=torch.float64))
    odd = torch.arange(8, dtype=torch.uint8)
    tensors = [base, nudged, -base, base.flip(0), odd[1:], odd[:7], odd[:4]]
    found = hashes.hash_on_device(tensors)
    assert len(set(found)) == len(tensors)
    assert found == hashes.hash_on_device([each.clone() for each in tensors])


def test_ranks_shares_make_up_the_replicated_part():
    tensors = {
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(1j),
        "half": torch.randn(33).bfloat16(),
        "flags": torch.rand(7) > 0.5,
    }
    layout = parts.Layout(parts.Part({"note": float("inf")}, tensors))
    for size in range(1, 9):
        memory = bytearray(layout.size)
        view = torch.frombuffer(memory, dtype=torch.uint8)
        layout.write_header(view)
        for rank in range(size):
            for key, start, end in Place(rank, [list(range(size))]).share_of(tensors):
                layout.write_tensor(key, view, start, end)
        part = parts.unpack(memory)
        assert part.header == layout.part.header
        torch.testing.assert_close(part.tensors, tensors, rtol=0, atol=0, check_stride=True)


def test_each_rank_has_one_backup_on_another_node():
    nodes = [[0, 1, 2], [3], [4, 5]]
    places = [Place(rank, nodes) for rank in range(6)]
    assert [place.backup for place in places] == [3, 3, 3, 4, 0, 1]
    assert [place.backed_up for place in places] == [[4], [5], [], [0, 1, 2], [3], []]


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/job/step", "job", {"memory.max": 900, "memory.current": 800}),
        (
            "4:memory:/job",
            "memory/job",
            {"memory.limit_in_bytes": 900, "memory.usage_in_bytes": 800},
        ),
    ],
)
def test_free_memory_heeds_the_limit_of_a_cgroup(tmp_path, membership, folder, files):
    counters = "inactive_file 30\ntotal_inactive_file 30\nshmem 500\n"
    texts = {f"sys/fs/cgroup/{folder}/{name}": text for name, text in files.items()}
    texts |= {f"sys/fs/cgroup/{folder}/memory.stat": counters, "proc/self/cgroup": membership}
    for name, text in {**texts, "proc/meminfo": "MemAvailable:   64 kB\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert free_bytes(tmp_path) == 130


def test_a_partial_snapshot_saved_after_a_failure_does_not_get_a_whole_one_pruned(tmp_path):
    directory, slots, empty = Directory(str(tmp_path), 2), Slots(), parts.pack(parts.Part({}, {}))
    writer = Writer(directory, threading.RLock(), 0, print)

    def write(step, names, saved_step):
        name, memories = parts.snapshot_name(step, "0" * 8), {}
        for part in names:
            memories[part] = slots.reserve(name, "", part, len(empty), 1)
            memories[part].map().write(bytes(empty.tolist()))
        writer.submit(Order(slots.find(name), memories, *saved_step))
        writer.join()

    write(1, parts.all_parts(2), [writer.saved_step])
    write(2, ["rank-0"], [])
    write(3, ["rank-0"], [writer.saved_step])  # The other node has yet to write its part.
    assert any(map(directory.is_whole, directory.snapshots().values()))
