"""Failures that people have reported against DDP. None sets `find_unused_parameters`."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import architectures
from support.harness import on_ranks
from support.oracle import Twins, assert_close, integers

import gradsync


def tokens(*key):
    return integers(architectures.VOCABULARY, (3, 7), *key)


@on_ranks(2)
def test_early_exit_heads_trained_in_two_stages():
    def stage(trained):
        def work(model, rank, step):
            logits = model(tokens(rank, step))[trained]
            sum(F.cross_entropy(each, integers(3, (3,), rank)) for each in logits).backward()

        return work

    twins = Twins(architectures.EarlyExitRoberta).train(stage(slice(-1, None)))
    assert twins.model.module.heads[0].weight.grad is None
    twins.model = gradsync.DistributedDataParallel(twins.model.module)
    twins.train(stage(slice(-1)))
    assert twins.model.module.heads[0].weight.grad is not None
    assert twins.model.module.heads[-1].weight.grad is None


@on_ranks(2)
def test_several_objectives_and_backwards_per_step():
    def work(model, rank, step):
        for index, task in enumerate(["masked", "contrast", "sentiment"]):
            model(task, tokens(rank, step, index))["loss"].backward()

    Twins(architectures.MultiTaskBert, bucket_cap_mb=0.004).train(work, steps=6)


@on_ranks(2)
def test_five_forwards_and_one_backward_with_an_unused_head():
    def work(model, rank, step):
        scores = torch.stack([model(tokens(rank, step, choice)) for choice in range(5)], 1)
        F.cross_entropy(scores, integers(5, (3,), rank, step)).backward()

    twins = Twins(architectures.ChoiceRoberta).train(work)
    assert twins.model.module.pretrained.lm_head.dense.weight.grad is None


@on_ranks(3)
def test_gather_of_strided_logits_and_a_scalar_loss():
    def answer(model, rank, step):
        start, end = integers(7, (2, 3), rank, step)
        result = model(tokens(rank, step), start_positions=start, end_positions=end)
        return result.loss, torch.stack([result.start_logits, result.end_logits], -1)[..., 0]

    twins = Twins(architectures.span_bert).train(lambda *args: answer(*args)[0].backward())
    with torch.no_grad():
        loss, logits = answer(twins.model, dist.get_rank(), 100)
        assert loss.dim() == 0 and not logits.is_contiguous()
        for position, mine in enumerate([loss, logits]):
            gathered = [torch.empty(mine.shape, dtype=mine.dtype) for _ in range(3)]
            dist.all_gather(gathered, mine)
            for rank, theirs in enumerate(gathered):
                assert_close(theirs, answer(twins.plain, rank, 100)[position], f"rank {rank}")


@on_ranks(2)
def test_forward_that_reads_its_first_parameter():
    def work(model, rank, step):
        model(tokens(rank, step)).square().mean().backward()

    Twins(architectures.SelfInspectingBert).train(work)


@pytest.mark.parametrize("reentrant", [True, False])
@on_ranks(2)
def test_gradient_checkpointing_with_tied_embeddings(reentrant):
    def build():
        model = architectures.masked_bert()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    def work(model, rank, step):
        batches = [tokens(rank, step, half) for half in range(2)]
        sum(model(batch, labels=batch).loss for batch in batches).backward()

    Twins(build, bucket_cap_mb=0.002).train(work)
