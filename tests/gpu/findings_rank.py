"""A rank under `gradsync run`, whose job has one fault after another. The last rank is the culprit.

Arguments: DEVICE BACKEND SCRATCH skips|applies, which says what the optimizer does with a NaN.
"""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import gradsync
import models
import notes
from rank import Rank

_MOST_STEPS = 400


def _strided_collectives_are_right(rank):
    values = torch.arange(12.0, device=rank.device).view(3, 4)
    results = []
    for async_op in (False, True):
        strided = values.t().contiguous().t() if rank.index else values.repeat(1, 2)[:, :4]
        if (work := dist.all_reduce(strided, async_op=async_op)) is not None:
            work.wait()
        results.append(torch.equal(strided, values * rank.world_size))
    if rank.device.type == "cpu" or dist.get_backend() != "gloo":  # Gloo sends no GPU's memory.
        sent = torch.arange(24.0, device=rank.device).view(1, 2, 3, 4)
        sent = sent.contiguous(memory_format=torch.channels_last)
        pairs = (dist.isend, sent), (dist.irecv, got := torch.zeros_like(sent))
        for work in dist.batch_isend_irecv([dist.P2POp(*it, 1 - rank.index) for it in pairs]):
            work.wait()
        results.append(torch.equal(got, sent))
    return all(results)


def keep_busy(device, seconds):
    """On a GPU the host runs ahead, so only the GPU's own times show this."""
    if device.type == "cpu":
        time.sleep(seconds)
    else:
        torch.cuda._sleep(int(seconds * 1.5e9))


def main(device_type, backend, scratch, with_nan):
    rank, scratch = Rank.start(device_type, backend), Path(scratch)
    is_culprit = rank.index == rank.world_size - 1

    @gradsync.on_finding
    def leave_note(finding):
        if finding.severity != "note":
            facts = {"ranks": finding.ranks, "summary": finding.summary}
            notes.leave(scratch, finding.kind, rank.index, **facts)

    notes.leave(scratch, "strided", rank.index, right=_strided_collectives_are_right(rank))
    net = models.mlp(64, 64, 64).to(rank.device)
    model = rank.wrap(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05 if is_culprit else 0.01)
    if is_culprit:
        net.register_forward_hook(lambda *_: keep_busy(rank.device, 0.05))
    for step in range(_MOST_STEPS):
        batch = torch.randn(4, 64, device=rank.device)
        optimizer.zero_grad()
        model(batch * torch.nan if is_culprit and step == 5 else batch).square().mean().backward()
        if step != 5 or with_nan == "applies":
            optimizer.step()
        if step % 2:
            rank.runtime.synchronize()


if __name__ == "__main__":
    main(*sys.argv[1:])
