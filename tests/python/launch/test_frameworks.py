"""Trainer, PEFT, Accelerate and Lightning, unmodified, against themselves under torchrun."""

from pathlib import Path

import torch
from support.harness import launch

JOBS = Path(__file__).with_name("framework_jobs.py")


def test_same_results_as_under_torchrun_and_each_resumes_the_others_checkpoints(tmp_path):
    def run(name, *arguments, **options):
        launch(JOBS, tmp_path / name, *arguments, **options).succeed(patience=400)
        first, second = (torch.load(tmp_path / name / f"rank{rank}.pt") for rank in range(2))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        return first

    stock = run("stock", "--flag", "--whole", launcher=["torchrun"])
    ours = run("ours", "--whole", "--resume", tmp_path / "stock")
    back = run("back", "--flag", "--resume", tmp_path / "ours", launcher=["torchrun"])

    assert (len(stock), len(ours), len(back)) == (5, 10, 5)
    for results in (ours, back):
        expected = {name: stock[name.replace("resumed", "whole")] for name in results}
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-5)
