"""The benchmarks that scripts/bench runs. Each gives its figures, against their targets."""

import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from coordination import coordinator, flood, lost_node, vote, vote_scale
from figures import Figure, daemon, json_lines, milliseconds, ratio
from namespaces import two_hosts
from recovery import recovery, snapshots
from step_time import compare, spread, take_turns
from training_job import DDP, FSDP, GRADSYNC, NO_SYNC, WATCHED_FSDP, Setup, kibibytes, running_job

_GLOO = {"GRADSYNC_SHARED_MEMORY": "0"}
_NOTHING_AVERAGED = "replica-drift=ignore,straggler=ignore"
_CHECKS = ["missing-gradient", "straggler", "non-finite", "replica-drift", "stall"]


def overhead(_: Path) -> Iterator[Figure]:
    """A step's overhead over that of DDP at its best"""
    rounds = {
        "mlp": 100,
        "distilbert": 24,
        "distilbert-idle-head": 24,
        "resnet18": 60,
        "experts": 80,
    }
    for workload, steps in rounds.items():
        result = compare(Setup(workload), steps)
        ours, stock = result.overheads(GRADSYNC), result.overheads(DDP)
        detail = (
            f"{result.model}; a step with no synchronisation "
            f"{milliseconds(result.seconds[NO_SYNC], 0)}; overhead {milliseconds(ours, 0)}, "
            f"DDP's {milliseconds(stock, 0)} with {result.ddp_options}; "
            f"the step takes {spread(result.over_ddp(), 2)} of DDP's"
        )
        samples = [each / statistics.median(stock) for each in ours]
        yield Figure(workload, result.overhead_over_ddps(), 0.4, detail, samples)


def all_reduce(programs: Path) -> Iterator[Figure]:
    """An all-reduce's time over a peer's"""
    mpirun = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "--mca", "btl", "self,vader"]
    with tempfile.TemporaryDirectory() as scratch:
        sizes = json_lines(*mpirun, "-n", 2, programs / "all_reduce", scratch)
    for peer, speed_up in {"Open MPI": 1.5, "Gloo": 4}.items():
        for size in sizes:
            ours, theirs = size["gradsync"], size[peer]
            detail = f"{milliseconds(ours, 2)} against {milliseconds(theirs, 2)}"
            yield ratio(f"{size['MiB']} MiB, {peer}", ours, theirs, 1 / speed_up, detail)


def network(programs: Path) -> Iterator[Figure]:
    """A step's time over DDP's, at 1 Gbit/s"""
    shaping = "tc qdisc add dev data root tbf rate 1gbit burst 256kb latency 20ms"
    skipping = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    with two_hosts() as hosts, daemon(programs, "10.77.1.1", hosts[0].prefix) as (_, coordinator):
        for host in hosts:
            subprocess.run([*host.prefix, *shaping.split()], check=True)
        env = {**coordinator, "GLOO_SOCKET_IFNAME": "data"}
        for workload, target, others in [
            (
                "resnet18",
                1.03,
                {"bfloat16 on the wire": (GRADSYNC, {"wire_dtype": torch.bfloat16})},
            ),
            (
                "resnet18-idle-third",
                0.75,
                {"DDP skipping": (DDP, {**skipping, "bucket_cap_mb": 4})},
            ),
            ("resnet18-collectives", 1.03, {}),
        ]:
            result = compare(Setup(workload, hosts=hosts, env=env), 20, others=others)
            stock = result.seconds[DDP]
            for name, limit in {GRADSYNC: target, **dict.fromkeys(others)}.items():
                ours = result.seconds[name]
                detail = f"{milliseconds(ours, 0)} against {milliseconds(stock, 0)}"
                detail += f" with {result.ddp_options}"
                yield ratio(f"{workload}, {name}", ours, stock, limit, detail)


def host_time(_: Path) -> Iterator[Figure]:
    """The host's time for synchronisation over DDP's, on a backend that moves nothing

    A job whose GPU waits for the host feels this. The tensors are so small that copying them costs
    next to nothing. A bucket's cost is the difference between one bucket and one for each tensor.
    The job has one rank, so that no rank waits for another. Buffers take two ranks.
    """
    setup = Setup("narrow-4", ranks=1, env=_GLOO, moves_nothing=True)

    def overheads(workload: str, bucket_cap_mb: float, steps: int) -> dict[str, torch.Tensor]:
        """By wrapper, a row for each round: microseconds on the clock, and of the thread's CPU."""
        for job in jobs:
            job.ask("wrap", {"bucket_cap_mb": bucket_cap_mb}, workload)
        rounds = [[max(job.ask("host_seconds", steps)) for job in jobs] for _ in range(31)]
        plain, stock, ours = torch.tensor(rounds[1:]).mul(1e6).unbind(1)
        return {DDP: stock - plain, GRADSYNC: ours - plain}

    with ExitStack() as stack:
        jobs = [stack.enter_context(running_job(each, setup)) for each in (NO_SYNC, DDP, GRADSYNC)]
        small = overheads("narrow-4", 25, 200)
        one_bucket, many = (overheads("narrow-200", cap, 12) for cap in (25, 1e-5))
    with ExitStack() as stack:
        setup = replace(setup, ranks=2, env={**_GLOO, "GRADSYNC_ON_FINDING": _NOTHING_AVERAGED})
        jobs = [stack.enter_context(running_job(each, setup)) for each in (NO_SYNC, DDP, GRADSYNC)]
        buffers = overheads("narrow-200-buffers", 25, 8)
    bucket = {each: (many[each] - one_bucket[each].median(0).values) / 199 for each in many}
    for name, costs, column in [
        ("a step of 4 tensors", small, 0),
        ("the same, in the thread's CPU time", small, 1),
        ("a step of 200 tensors", one_bucket, 0),
        ("a step of 200 tensors and 150 buffers", buffers, 0),
        ("each further bucket", bucket, 0),
    ]:
        stock, ours = (costs[each][:, column].tolist() for each in (DDP, GRADSYNC))
        samples = [each / statistics.median(stock) for each in ours]
        detail = f"{spread(ours, 1)} us against {spread(stock, 1)}"
        yield Figure(name, statistics.median(samples), 1, detail, samples)


def diagnostics(_: Path) -> Iterator[Figure]:
    """The diagnostics' share of a DistilBERT step, in percent

    A step's noise would drown it. So it is taken from steps that average DistilBERT's gradients and
    compute nothing, a hundred at a time so that each lot has one check for drift.
    """
    policies = {"on": "", "off": ",".join(f"{kind}=ignore" for kind in _CHECKS)}
    with running_job(GRADSYNC, Setup("distilbert")) as job, tempfile.TemporaryDirectory() as stores:
        step, costs = statistics.median(take_turns({GRADSYNC: job}, 5)[GRADSYNC]), []
        for number in range(6):
            seconds = {}
            for name in sorted(policies, reverse=number % 2 == 1):
                env, store = (
                    {"GRADSYNC_ON_FINDING": policies[name]},
                    Path(stores, f"{name}{number}"),
                )
                seconds[name] = max(job.ask("timed_synchronisation", 100, env, store))
            costs.append(seconds["on"] - seconds["off"])
    shares = [100 * cost / step for cost in costs]
    detail = f"{milliseconds(costs)} of a step of {step * 1e3:.0f} ms"
    yield Figure("all on, against off", statistics.median(shares), 1, detail, shares)


def sharded(_: Path) -> Iterator[Figure]:
    """A step under FSDP2 with all checks on, over one without

    Two jobs of a large model differ by several percent even if both are stock, with the luck of
    their memory. So that model's checks are also turned off and on within one job.
    """
    for workload, steps, target in [("narrow-4", 600, 1.1), ("distilbert", 30, None)]:
        with ExitStack() as stack:
            jobs = {
                w: stack.enter_context(running_job(w, Setup(workload)))
                for w in (FSDP, WATCHED_FSDP)
            }
            stock, ours = take_turns(jobs, steps).values()
        yield ratio(
            f"{workload}, over stock",
            ours,
            stock,
            target,
            f"{milliseconds(ours)} against {milliseconds(stock)}",
        )
    with running_job(WATCHED_FSDP, Setup("distilbert")) as job:
        job.ask("train", 10)
        seconds: dict[bool, list[float]] = {True: [], False: []}
        for step, is_on in enumerate([True, False, False, True] * 25):
            job.ask("watch", is_on)
            seconds[is_on].append(job.time_step(step))
    detail = f"{milliseconds(seconds[True])} against {milliseconds(seconds[False])}"
    yield ratio("distilbert, over itself unwatched", seconds[True], seconds[False], 1.02, detail)


def memory(_: Path) -> Iterator[Figure]:
    """A rank's peak memory less DDP's, in MiB"""

    def peak(wrapper: str, env: dict[str, str], views: bool) -> float:
        setup = Setup("distilbert", env=env, keeps_freed_memory=False)
        with running_job(wrapper, setup, {"gradient_as_bucket_view": views}) as job:
            job.ask("train", 5)
            return max(job.ask("memory", "VmHWM")) / 1024

    for views in (False, True):
        stock = peak(DDP, {}, views)
        for route, env in {"shared memory": {}, "Gloo": _GLOO}.items():
            ours = peak(GRADSYNC, env, views)
            name = route + ", bucket views" * views
            yield Figure(name, ours - stock, 40, f"{ours:.0f} MiB against {stock:.0f}")


def growth(programs: Path) -> Iterator[Figure]:
    """How cost grows with the job"""
    runs = json_lines(programs / "core_scale")
    base, *larger, wide = (run["seconds"] for run in runs)
    medians = [statistics.median(seconds) for seconds in (base, *larger)]
    detail = (
        ", ".join(f"{each * 1e6:.1f}" for each in medians) + " us for 1,000, 10,000 and 100,000"
    )
    detail += f"; at most {runs[2]['KiB_per_rank']:.0f} KiB for each rank of the largest"
    yield Figure(
        "the core's time per rank, most over least", max(medians) / min(medians), 2, detail
    )
    detail = f"{statistics.median(wide) * 1e6:.1f} us per rank for 10,000 parameters"
    yield ratio("the core, ten times the parameters", wide, base, 10, detail)

    with ExitStack() as stack:
        jobs = {
            (wrapper, size): stack.enter_context(running_job(wrapper, Setup(f"narrow-{size}")))
            for size in (800, 8000)
            for wrapper in (NO_SYNC, GRADSYNC)
        }
        seconds = take_turns(jobs, 30)
    small, large = (
        [a - b for a, b in zip(seconds[GRADSYNC, size], seconds[NO_SYNC, size], strict=True)]
        for size in (800, 8000)
    )
    jobs_growth = statistics.median(seconds[NO_SYNC, 8000]) / statistics.median(
        seconds[NO_SYNC, 800]
    )
    detail = f"{milliseconds(small)} for 800 tensors and {milliseconds(large)} for 8,000"
    detail += "; the target is the growth of the step itself"
    value = statistics.median(large) / statistics.median(small)
    yield Figure("overhead, ten times the parameters", value, jobs_growth, detail)


def long_run(programs: Path) -> Iterator[Figure]:
    """Growth of memory over 100,000 steps, in MiB"""
    with (
        daemon(programs, "127.0.0.1") as (pid, env),
        running_job(GRADSYNC, Setup("narrow-4", env=env, keeps_freed_memory=False)) as job,
    ):
        sizes = []
        for steps in (2_000, 100_000):
            job.ask("train", steps)
            sizes.append((max(job.ask("memory", "VmRSS")) / 1024, kibibytes(pid, "VmRSS") / 1024))
    for name, before, after in zip(("a rank", "the coordinator"), *sizes, strict=True):
        yield Figure(name, after - before, 1, f"from {before:.1f} MiB to {after:.1f}")


MEASURES: dict[str, Callable[[Path], Iterator[Figure]]] = {
    each.__name__.replace("_", "-"): each
    for each in (
        overhead,
        all_reduce,
        network,
        host_time,
        diagnostics,
        sharded,
        memory,
        vote,
        vote_scale,
        lost_node,
        snapshots,
        recovery,
        coordinator,
        flood,
        growth,
        long_run,
    )
}
