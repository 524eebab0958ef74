"""Times a training step with no synchronisation, with stock DDP and with gradsync.

The three take turns, one step each and in rotating order, so that all meet the same noise. Exits
with 1 if gradsync's gradients are wrong, or if it is slower than --require-ratio allows.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import torch

from bucket_trace import chrome_trace
from one_host import ranks_share_a_gpu
from training_job import DDP, GRADSYNC, NO_SYNC, Job, RankFailedError, Workload, running_job

VARIANTS = [NO_SYNC, DDP, GRADSYNC]
_MOST_PLANS = 20


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="cpu uses Gloo, and cuda NCCL"
    )
    counts = {
        "steps": (30, 2, "timed steps of each variant"),
        "warmup": (4, 1, "untimed steps after gradsync's last change of plan"),
        "ranks": (2, 2, "ranks of each job"),
        "threads": (1, 1, "PyTorch's threads in each rank"),
        "layers": (6, 1, "transformer layers"),
        "batch": (2, 1, "sequences for each rank"),
        "length": (32, 1, "tokens in a sequence, up to 512"),
    }
    for name, (default, _, meaning) in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{meaning} ({default})")
    parser.add_argument("--require-ratio", type=float, metavar="R", help="of gradsync to DDP")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write a trace for Perfetto")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures")
    options = parser.parse_args()

    for name, (_, least, _) in counts.items():
        if getattr(options, name) < least:
            parser.error(f"--{name} must be at least {least}")
    if options.length > 512:
        parser.error("--length must be at most 512")
    for path in filter(None, [options.trace, options.json]):
        if not path.parent.is_dir():
            parser.error(f"{path.parent} is not a directory")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch sees none")
    return options


def describe_hardware(workload: Workload) -> str:
    if workload.device == "cpu":
        return f"Gloo, on {len(os.sched_getaffinity(0))} CPU cores"
    sharing = ", which they share through sockets" if ranks_share_a_gpu(workload.ranks) else ""
    return f"NCCL, on {torch.cuda.get_device_name()}{sharing}"


def take_turns(jobs: dict[str, Job], step: int) -> dict[str, float]:
    """One step of each variant. A step lasts as long as its slowest rank."""
    first = step % len(VARIANTS)
    order = VARIANTS[first:] + VARIANTS[:first]
    return {variant: max(jobs[variant].ask("timed_step", step)) for variant in order}


def warm_up(jobs: dict[str, Job], steady_steps: int) -> int:
    """Steps until gradsync has kept its plan for `steady_steps`. Returns how many that took."""
    plans = []
    while plans.count(plan := jobs[GRADSYNC].ask("plan_version")[0]) < steady_steps:
        plans.append(plan)
        if len(set(plans)) > _MOST_PLANS:
            raise RankFailedError("gradsync's plan does not settle")
        take_turns(jobs, len(plans))
    return len(plans)


def wrong_gradients(jobs: dict[str, Job], scratch: Path) -> list[str]:
    """Holds gradsync's gradients against DDP's, and against the mean of the unsynchronised ones."""
    local, stock, ours = (
        [torch.load(path, mmap=True) for path in jobs[name].ask("save_gradients", scratch / name)]
        for name in (NO_SYNC, DDP, GRADSYNC)
    )
    # Some gradients, such as a key's bias, are zero but for rounding.
    noise = 1e-6 * max(gradient.abs().max() for gradient in stock[0].values())
    problems = []
    for name, gradient in ours[0].items():
        if not all(torch.equal(gradient, other[name]) for other in ours[1:]):
            problems.append(f"{name} differs between ranks")
        mean = sum(rank[name] for rank in local) / len(local)
        for source, wanted in {"DDP's": stock[0][name], "the ranks' mean": mean}.items():
            if not (gradient - wanted).abs().max() <= 1e-4 * wanted.abs().max() + noise:
                problems.append(f"{name} differs from {source}")
    return problems


def quartiles(values: list[float]) -> list[float]:
    return statistics.quantiles(values, n=4, method="inclusive")


def ratio_quartiles(rounds: list[dict[str, float]], variant: str, peer: str) -> list[float]:
    """Steps are compared within their round, which cancels slow changes in the host's load."""
    return quartiles([seconds[variant] / seconds[peer] for seconds in rounds])


def table(rounds: list[dict[str, float]]) -> str:
    def cell(values: list[float], digits: int) -> str:
        low, median, high = (f"{value:.{digits}f}" for value in values)
        return f"{median} ({low} to {high})".ljust(28)

    headings = ["ms: median (quartiles)", f"over {NO_SYNC}", f"over {DDP}"]
    lines = [" " * 10 + "".join(heading.ljust(28) for heading in headings)]
    for position, variant in enumerate(VARIANTS):
        cells = [cell(quartiles([seconds[variant] * 1e3 for seconds in rounds]), 1)]
        cells += [cell(ratio_quartiles(rounds, variant, peer), 3) for peer in VARIANTS[:position]]
        lines.append(variant.ljust(10) + "".join(cells))
    return "\n".join(line.rstrip() for line in lines)


def benchmark(options: argparse.Namespace) -> list[str]:
    """Prints the results, and returns what is wrong with them."""
    workload = Workload(**{name: getattr(options, name) for name in Workload.__annotations__})
    hardware = describe_hardware(workload)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        jobs = {v: stack.enter_context(running_job(v, workload, scratch)) for v in VARIANTS}
        tensors, elements = jobs[GRADSYNC].ask("size")[0]
        print(
            f"DistilBERT: {elements / 1e6:.1f} M float32 parameters in {tensors} tensors, "
            f"batch {workload.batch}, length {workload.length}, SGD\n"
            f"{workload.ranks} ranks over {hardware}; PyTorch {torch.__version__}",
            flush=True,
        )
        untimed = warm_up(jobs, options.warmup)
        rounds = [take_turns(jobs, untimed + 1 + step) for step in range(options.steps)]
        traces = jobs[GRADSYNC].ask("last_trace")
        print(f"{options.steps} steps each, after {untimed} untimed\n\n{table(rounds)}\n")
        print(f"gradsync's last step, on rank 0:\n{traces[0].chart()}\n", flush=True)
        problems = wrong_gradients(jobs, scratch)
    if not problems:
        print("Gradients agree with DDP's and with the ranks' mean, and are equal on all ranks.")

    ratio = ratio_quartiles(rounds, GRADSYNC, DDP)[1]
    if options.trace:
        options.trace.write_text(json.dumps(chrome_trace(traces)))
    if options.json:
        figures = {
            "workload": asdict(workload),
            "hardware": hardware,
            "median_seconds": {v: statistics.median(r[v] for r in rounds) for v in VARIANTS},
            "gradsync_over_ddp": ratio,
            "gradients_agree": not problems,
            "buckets": len(traces[0].buckets),
            "buckets_during_backward": min(trace.launched_during_backward for trace in traces),
            "seconds_by_round": rounds,
        }
        options.json.write_text(json.dumps(figures, indent=2) + "\n")
    if options.require_ratio is not None and not ratio <= options.require_ratio:
        problems.append(f"gradsync takes {ratio:.3f} of DDP's time, over {options.require_ratio}")
    return problems


def main() -> int:
    try:
        problems = benchmark(parse_arguments())
    except RankFailedError as error:
        problems = [str(error)]
    for problem in problems:
        print(f"step_time: {problem}", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
