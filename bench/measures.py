"""The benchmarks that scripts/bench runs. Each gives its figures, against their targets."""

import collections
import itertools
import json
import os
import secrets
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import grpc
import torch

from namespaces import two_hosts
from step_time import compare, spread, take_turns
from training_job import DDP, FSDP, GRADSYNC, NO_SYNC, WATCHED_FSDP, Setup, kibibytes, running_job

_GLOO = {"GRADSYNC_SHARED_MEMORY": "0"}
_NOTHING_AVERAGED = "replica-drift=ignore,straggler=ignore"
_CHECKS = ["missing-gradient", "straggler", "non-finite", "replica-drift", "stall"]


@dataclass(frozen=True)
class Figure:
    """One measured result. A lower value is better."""

    name: str
    value: float
    target: float | None
    detail: str
    samples: Sequence[float] = ()
    """The measurements behind `value`, from which its spread is drawn."""

    @property
    def is_missed(self) -> bool:
        return self.target is not None and not self.value <= self.target


def _ratio(
    name: str, ours: list[float], peer: list[float], target: float | None, detail: str
) -> Figure:
    ratios = [a / b for a, b in zip(ours, peer, strict=True)]
    return Figure(name, statistics.median(ratios), target, detail, ratios)


def _ms(seconds: list[float], digits: int = 1) -> str:
    return spread([1e3 * each for each in seconds], digits) + " ms"


def _json_lines(*words: object) -> list[Any]:
    output = subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True)
    return [json.loads(line) for line in output.stdout.splitlines()]


@contextmanager
def _daemon(
    programs: Path, host: str, prefix: Sequence[str] = ()
) -> Iterator[tuple[int, dict[str, str]]]:
    """Runs a coordinator. Yields its pid, and the environment that points a job at it."""
    command = [
        *prefix,
        programs / "gradsyncd",
        "--listen",
        f"{host}:0",
        "--insecure",
        "--owner-pid",
        str(os.getpid()),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.pid, {"GRADSYNC_COORDINATOR": process.stdout.readline().split()[-1]}
        finally:
            process.terminate()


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
            f"{result.model}; a step with no synchronisation {_ms(result.seconds[NO_SYNC], 0)}; "
            f"overhead {_ms(ours, 0)}, DDP's {_ms(stock, 0)} with {result.ddp_options}; "
            f"the step takes {spread(result.over_ddp(), 2)} of DDP's"
        )
        samples = [each / statistics.median(stock) for each in ours]
        yield Figure(workload, result.overhead_over_ddps(), 0.4, detail, samples)


def all_reduce(programs: Path) -> Iterator[Figure]:
    """An all-reduce's time over a peer's"""
    mpirun = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "--mca", "btl", "self,vader"]
    with tempfile.TemporaryDirectory() as scratch:
        sizes = _json_lines(*mpirun, "-n", 2, programs / "all_reduce", scratch)
    for peer, speed_up in {"Open MPI": 1.5, "Gloo": 4}.items():
        for size in sizes:
            ours, theirs = size["gradsync"], size[peer]
            detail = f"{_ms(ours, 2)} against {_ms(theirs, 2)}"
            yield _ratio(f"{size['MiB']} MiB, {peer}", ours, theirs, 1 / speed_up, detail)


def network(programs: Path) -> Iterator[Figure]:
    """A step's time over DDP's, at 1 Gbit/s"""
    shaping = "tc qdisc add dev data root tbf rate 1gbit burst 256kb latency 20ms"
    skipping = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    with two_hosts() as hosts, _daemon(programs, "10.77.1.1", hosts[0].prefix) as (_, coordinator):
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
                detail = f"{_ms(ours, 0)} against {_ms(stock, 0)} with {result.ddp_options}"
                yield _ratio(f"{workload}, {name}", ours, stock, limit, detail)


def host_time(_: Path) -> Iterator[Figure]:
    """The host's time for synchronisation over DDP's, on a backend that moves nothing

    A job whose GPU waits for the host feels this. The tensors are so small that copying them costs
    next to nothing. A bucket's cost is the difference between one bucket and one for each tensor.
    The job has one rank, so that the coordinator has a core of its own. Buffers take two ranks.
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
    detail = f"{_ms(costs)} of a step of {step * 1e3:.0f} ms"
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
        yield _ratio(
            f"{workload}, over stock", ours, stock, target, f"{_ms(ours)} against {_ms(stock)}"
        )
    with running_job(WATCHED_FSDP, Setup("distilbert")) as job:
        job.ask("train", 10)
        seconds: dict[bool, list[float]] = {True: [], False: []}
        for step, is_on in enumerate([True, False, False, True] * 25):
            job.ask("watch", is_on)
            seconds[is_on].append(job.time_step(step))
    detail = f"{_ms(seconds[True])} against {_ms(seconds[False])}"
    yield _ratio("distilbert, over itself unwatched", seconds[True], seconds[False], 1.02, detail)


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


def coordinator(programs: Path) -> Iterator[Figure]:
    """The coordinator, with connected ranks"""
    load = programs / "coordinator_load", programs / "gradsyncd"
    for peer, target in [("echo", 1.25), ("waiting-echo", None)]:
        (run,) = _json_lines(*load, 1024, 20, f"--beside-{peer}")
        ours, echo = run["cpu_seconds"], run["echo_cpu_seconds"]
        detail = f"{_ms(ours, 0)} of CPU a step, against {_ms(echo, 0)}"
        yield _ratio(f"1,024: CPU over the {peer.replace('-', ' ')}'s", ours, echo, target, detail)
    detail = f"the echo has {run['echo_KiB_per_rank']:.0f}"
    yield Figure("1,024: peak KiB for each rank", run["KiB_per_rank"], 64, detail)
    (run,) = _json_lines(*load, 4096, 4)
    detail = f"no false alarm in 40 steps of {_ms(run['step_seconds'], 0)}"
    yield Figure("4,096: seconds to stop all", run["stop_seconds"], 2, detail)


@contextmanager
def _flood(address: str) -> Iterator[None]:
    """A job of one rank, which sends heartbeats as fast as the coordinator reads them."""
    hello = b"\n\x1a\x08\x02\x12\x14\n\x10" + secrets.token_hex(8).encode() + b" \x01\x1a\x00"
    messages = itertools.chain([hello], itertools.repeat(b"\x1a\x02\x08\x01"))
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        pongs = channel.stream_stream("/gradsync.v1.WorkerService/Attach")(messages)
        next(itertools.islice(pongs, 1000, None))  # Its burst is over.
        reader = threading.Thread(target=_drain, args=[pongs])
        reader.start()
        yield
        assert not pongs.done(), "the flood ended early"
        pongs.cancel()
        reader.join()


def _drain(call: Iterator[bytes]) -> None:
    with suppress(grpc.RpcError):
        collections.deque(call, maxlen=0)


def flood(programs: Path) -> Iterator[Figure]:
    """A job's step while its coordinator is flooded

    Its model is so small that the step is mostly a round trip to the coordinator. The flooding
    process takes CPU from the job whatever it aims at, so the peer is a flood of another daemon.
    """
    with (
        _daemon(programs, "127.0.0.1") as (_, env),
        _daemon(programs, "127.0.0.1") as (_, other_env),
        running_job(GRADSYNC, Setup("narrow-4", env=env)) as job,
    ):

        def step_seconds(flooded: dict[str, str] | None) -> float:
            with _flood(flooded["GRADSYNC_COORDINATOR"]) if flooded else nullcontext():
                began = time.perf_counter()
                job.ask("train", 2000)
                return (time.perf_counter() - began) / 2000

        aims = [("own", env), ("other", other_env), ("none", None)]
        seconds: dict[str, list[float]] = {name: [] for name, _ in aims}
        for name, flooded in (aims + aims[::-1]) * 5:
            seconds[name].append(step_seconds(flooded))
    for name, peer, target in [("a flood of another", "other", 1.1), ("no flood", "none", None)]:
        detail = f"{_ms(seconds['own'], 2)} against {_ms(seconds[peer], 2)}"
        yield _ratio(f"over {name}", seconds["own"], seconds[peer], target, detail)


def growth(programs: Path) -> Iterator[Figure]:
    """How cost grows with the job"""
    base, *larger, wide = (run["seconds"] for run in _json_lines(programs / "core_scale"))
    medians = [statistics.median(seconds) for seconds in (base, *larger)]
    detail = (
        ", ".join(f"{each * 1e6:.1f}" for each in medians) + " us for 1,000, 10,000 and 100,000"
    )
    yield Figure(
        "the core's time per rank, most over least", max(medians) / min(medians), 2, detail
    )
    detail = f"{statistics.median(wide) * 1e6:.1f} us per rank for 10,000 parameters"
    yield _ratio("the core, ten times the parameters", wide, base, 10, detail)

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
    detail = f"{_ms(small)} for 800 tensors and {_ms(large)} for 8,000"
    detail += "; the target is the growth of the step itself"
    value = statistics.median(large) / statistics.median(small)
    yield Figure("overhead, ten times the parameters", value, jobs_growth, detail)


def long_run(programs: Path) -> Iterator[Figure]:
    """Growth of memory over 100,000 steps, in MiB"""
    with (
        _daemon(programs, "127.0.0.1") as (pid, env),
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
        coordinator,
        flood,
        growth,
        long_run,
    )
}
