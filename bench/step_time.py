"""Times a training step with no synchronisation, with DDP at its best, and with gradsync.

DDP's options are tried first, and the two fastest go on. Then the jobs take turns, one step each
in rotating order, so that all meet the same noise. Exits with 1 if gradsync's gradients are wrong.
"""

import argparse
import inspect
import json
import statistics
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bucket_trace import BucketTrace, chrome_trace
from training_job import DDP, GRADSYNC, NO_SYNC, Job, RankFailedError, Setup, running_job
from workloads import WORKLOADS

Options = dict[str, Any]
_UNTIMED_STEPS = 3
_TRIAL_STEPS = 4


def quartiles(values: list[float]) -> list[float]:
    return statistics.quantiles(values, n=4, method="inclusive")


def spread(values: list[float], digits: int) -> str:
    low, median, high = (f"{value:.{digits}f}" for value in quartiles(values))
    return f"{median} ({low} to {high})"


def describe(options: Options) -> str:
    return ", ".join(n if v is True else f"{n}={v}" for n, v in options.items()) or "defaults"


def ddp_candidates(unused: str) -> list[Options]:
    """The options under which DDP gives the right gradients for such a model."""
    needed: Options = {"find_unused_parameters": True} if unused else {}
    views = {**needed, "gradient_as_bucket_view": True}
    candidates = [needed, views, {**views, "bucket_cap_mb": 4}, {**views, "bucket_cap_mb": 100}]
    if unused != "varying":
        static = {"gradient_as_bucket_view": True, "static_graph": True}
        candidates += [static, {**static, "bucket_cap_mb": 4}]
    if (
        "batched_grad_copy"
        in inspect.signature(torch.nn.parallel.DistributedDataParallel).parameters
    ):
        candidates += [{**each, "batched_grad_copy": True} for each in (needed, views)]
    return candidates


def fastest_ddp(setup: Setup, unused: str) -> list[Options]:
    candidates, medians = ddp_candidates(unused), []
    with running_job(DDP, setup) as job:
        for options in candidates:
            job.ask("wrap", options)
            seconds = [job.time_step(step) for step in range(_UNTIMED_STEPS + _TRIAL_STEPS)]
            medians.append(statistics.median(seconds[_UNTIMED_STEPS:]))
    return [candidates[i] for i in sorted(range(len(medians)), key=medians.__getitem__)[:2]]


def take_turns(jobs: dict[str, Job], steps: int) -> dict[str, list[float]]:
    names, seconds = list(jobs), {name: [] for name in jobs}
    for step in range(_UNTIMED_STEPS + steps):
        for name in names[step % len(names) :] + names[: step % len(names)]:
            seconds[name].append(jobs[name].time_step(step))
    return {name: taken[_UNTIMED_STEPS:] for name, taken in seconds.items()}


def wrong_gradients(*jobs: Job) -> list[str]:
    """Holds gradsync's gradients against DDP's, and against the mean of the unsynchronised ones."""
    with tempfile.TemporaryDirectory() as scratch:
        local, stock, ours = (
            [
                torch.load(f, mmap=True)
                for f in job.ask("save_gradients", Path(scratch, job.wrapper))
            ]
            for job in jobs
        )
    # Some gradients, such as a key's bias, are zero but for rounding.
    noise = 1e-6 * max(gradient.abs().max() for gradient in stock[0].values())
    problems = [f"{name} is missing" for name in set().union(*local) - ours[0].keys()]
    for name, gradient in ours[0].items():
        if not all(torch.equal(gradient, other[name]) for other in ours[1:]):
            problems.append(f"{name} differs between ranks")
        mean = sum(rank.get(name, 0) for rank in local) / len(local)
        for source, wanted in {"DDP's": stock[0][name], "the ranks' mean": mean}.items():
            if not (gradient - wanted).abs().max() <= 1e-4 * wanted.abs().max() + noise:
                problems.append(f"{name} differs from {source}")
    return problems


@dataclass
class Comparison:
    model: str
    ddp_options: str
    seconds: dict[str, list[float]]
    traces: list[BucketTrace]

    def overheads(self, name: str) -> list[float]:
        """Steps are compared within their round, which cancels slow changes in the host's load."""
        return [a - b for a, b in zip(self.seconds[name], self.seconds[NO_SYNC], strict=True)]

    def overhead_over_ddps(self, name: str = GRADSYNC) -> float:
        return statistics.median(self.overheads(name)) / statistics.median(self.overheads(DDP))

    def over_ddp(self, name: str = GRADSYNC) -> list[float]:
        return [a / b for a, b in zip(self.seconds[name], self.seconds[DDP], strict=True)]

    def table(self) -> str:
        lines = [f"{self.model}\nDDP at its best: {self.ddp_options}"]
        headings = ["step, ms", "overhead, ms", "step over DDP's"]
        rows = [("median (quartiles)", headings)]
        for name, seconds in self.seconds.items():
            overheads = [1e3 * each for each in self.overheads(name)]
            cells = spread([1e3 * s for s in seconds], 1), spread(overheads, 1)
            rows.append((name, [*cells, spread(self.over_ddp(name), 2)]))
        lines += [f"{name:32}" + "".join(f"{c:28}" for c in cells).rstrip() for name, cells in rows]
        return "\n".join([*lines, f"Overhead over DDP's: {self.overhead_over_ddps():.2f}"])


def compare(
    setup: Setup,
    steps: int,
    tune: bool = True,
    others: dict[str, tuple[str, Options]] | None = None,
) -> Comparison:
    """`others` are further jobs, by name: their wrapper and its options."""
    with ExitStack() as stack:
        jobs = {name: stack.enter_context(running_job(name, setup)) for name in (NO_SYNC, GRADSYNC)}
        tensors, elements, unused = jobs[NO_SYNC].ask("describe")[0]
        best = fastest_ddp(setup, unused) if tune else ddp_candidates(unused)[1:2]
        finalists = {describe(options): (DDP, options) for options in best}
        for name, (wrapper, options) in {**finalists, **(others or {})}.items():
            jobs[name] = stack.enter_context(running_job(wrapper, setup, options))
        seconds = take_turns(jobs, steps)
        traces = jobs[GRADSYNC].ask("last_trace")
        winner = min(finalists, key=lambda name: statistics.median(seconds[name]))
        if problems := wrong_gradients(jobs[NO_SYNC], jobs[winner], jobs[GRADSYNC]):
            raise RankFailedError("; ".join(problems[:5]))
    seconds[DDP] = seconds[winner]
    model = f"{setup.workload}: {elements / 1e6:.1f} M float32 parameters in {tensors} tensors"
    kept = {name: seconds[name] for name in (NO_SYNC, DDP, GRADSYNC, *(others or ()))}
    return Comparison(model, winner, kept, traces)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(WORKLOADS), default="distilbert")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=30, help="timed steps of each job (30)")
    parser.add_argument("--no-tuning", action="store_true", help="give DDP only bucket views")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write a trace for Perfetto")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures")
    options = parser.parse_args()
    if min(options.steps, options.ranks) < 2:
        parser.error("--steps and --ranks must be at least 2")
    for path in filter(None, [options.trace, options.json]):
        if not path.parent.is_dir():
            parser.error(f"{path.parent} is not a directory")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch sees none")

    try:
        setup = Setup(options.model, options.device, options.ranks)
        result = compare(setup, options.steps, tune=not options.no_tuning)
    except RankFailedError as error:
        print(f"step_time: {error}", file=sys.stderr)
        return 1
    print(f"{result.table()}\n\ngradsync's last step, on rank 0:\n{result.traces[0].chart()}\n")
    print("Gradients agree with DDP's and with the ranks' mean, and are equal on all ranks.")
    if options.trace:
        options.trace.write_text(json.dumps(chrome_trace(result.traces)))
    if options.json:
        figures = {
            "model": result.model,
            "ddp_options": result.ddp_options,
            "median_seconds": {name: statistics.median(s) for name, s in result.seconds.items()},
            "gradsync_over_ddp": statistics.median(result.over_ddp()),
            "buckets": len(result.traces[0].buckets),
            "buckets_during_backward": min(t.launched_during_backward for t in result.traces),
            "seconds": result.seconds,
        }
        options.json.write_text(json.dumps(figures, indent=2) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
