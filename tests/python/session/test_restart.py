"""A coordinator that dies, or a stream that breaks, costs training nothing."""

import os
import random
import signal
import threading

import torch
import torch.distributed as dist
from support.harness import launch, reports, run_ranks, wait_for, write_script
from support.oracle import Branches, data, integers, seeded
from torch import nn

from gradsync import DistributedDataParallel as DDP
from gradsync._session import own_job

STEPS_PER_KILL = 4


def train_while_killing(rank, kills):
    model, table = DDP(seeded(Branches), bucket_cap_mb=0), DDP(nn.Embedding(9, 4, sparse=True))
    optimizer = torch.optim.SGD([*model.parameters(), *table.parameters()], 0.01)
    pair, killed, killer = dist.new_group([1, 2]), set(), None
    for step in range(50 * STEPS_PER_KILL + 2):
        if rank == 0 and step % STEPS_PER_KILL == 0 and len(killed) < kills:
            if killer is not None:
                killer.join()
            own = own_job._own_coordinator(True)
            pid = wait_for(lambda: {own._process.pid} - killed).pop()  # noqa: B023
            killed.add(pid)
            killer = threading.Timer(random.uniform(0, 0.02), os.kill, (pid, signal.SIGKILL))
            killer.start()
        optimizer.zero_grad()
        x = data((3, 4), rank, step) + table(integers(9, (3,), rank, step))
        loss = model(x, [0, 1] if rank else [0]).square().mean()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss.detach(), async_op=True).wait()
        if rank > 0:
            dist.barrier(pair)
    weights = [p.detach().numpy().tobytes() for p in optimizer.param_groups[0]["params"]]
    return len(killed), model._gradsync.reducer.plan_version, weights


def test_fifty_kills_leave_the_weights_bit_identical():
    disturbed, undisturbed = (run_ranks(train_while_killing, 3, kills) for kills in (50, 0))
    assert disturbed[0][0] == 50
    assert [result[1:] for result in disturbed] == [undisturbed[0][1:]] * 3


CUT_AND_MEND = """
import subprocess, time
import gradsync, torch
import torch.distributed as dist
from support.oracle import Branches, Twins

def set_cable(state):
    subprocess.run(["ip", "link", "set", "dev", "control", state], check=True)

dist.init_process_group("gloo")
twins, found = Twins(Branches).train(), []
gradsync.on_finding(found.append)
warned = torch.zeros(1)
if dist.get_rank() == 1:
    set_cable("down")
while not warned.item():
    twins.train(steps=1)
    time.sleep(0.1)
    warned += any(finding.kind == "rank-silent" for finding in found)
    dist.all_reduce(warned, dist.ReduceOp.MAX)
if dist.get_rank() == 1:
    set_cable("up")
twins.train()
print("trained")
"""


def test_rank_that_is_cut_off_from_the_coordinator_is_named_and_trains_on(tmp_path, two_hosts):
    script = write_script(tmp_path, CUT_AND_MEND)
    nodes = [
        launch(
            script,
            ranks=1,
            options=["--nnodes", 2, "--node-rank", node, "--master-addr", two_hosts[0].address],
            prefix=host.prefix,
            env={"GLOO_SOCKET_IFNAME": "data"},
        )
        for node, host in enumerate(two_hosts)
    ]
    assert all(node.wait().code == 0 and "trained" in node.output for node in reversed(nodes))
    (warning,) = reports(nodes[0].output)
    assert "warning (rank-silent): rank 1 is cut off" in warning
