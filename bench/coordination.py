"""The benchmarks of the vote and the coordinator: what they cost a job, and how they scale."""

import collections
import itertools
import secrets
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import grpc

from figures import Figure, daemon, json_lines, milliseconds, ratio
from lost_node import seconds_to_go_on
from slow_link import delayed
from step_time import compare, take_turns
from training_job import DDP, GRADSYNC, Setup, running_job


def vote(programs: Path) -> Iterator[Figure]:
    """What agreeing on each operation costs a job on one host"""
    with ExitStack() as stack:
        jobs = {w: stack.enter_context(running_job(w, Setup("narrow-4"))) for w in (DDP, GRADSYNC)}
        for name in ("all_reduce", "barrier"):
            rounds = [
                [max(job.ask("small_collective_seconds", name, 100)) for job in jobs.values()]
                for _ in range(40)
            ]
            stock, ours = map(list, zip(*rounds, strict=True))
            detail = f"{milliseconds(ours, 3)} against {milliseconds(stock, 3)}"
            yield ratio(f"a small {name}, over stock's", ours, stock, 1.5, detail)
        stock, ours = take_turns(jobs, 600).values()
    detail = f"{milliseconds(ours, 2)} against {milliseconds(stock, 2)}"
    yield ratio("a tiny model's step, over DDP's", ours, stock, 0.6, detail)

    result = compare(Setup("mlp"), 100)
    ours, stock = result.overheads(GRADSYNC), result.overheads(DDP)
    detail = f"{milliseconds(ours)} against {milliseconds(stock)} with {result.ddp_options}"
    samples = [each / statistics.median(stock) for each in ours]
    name = "overhead of 800 small tensors, over DDP's"
    yield Figure(name, result.overhead_over_ddps(), 0.33, detail, samples)

    with daemon(programs, "127.0.0.1") as (_, env), ExitStack() as stack:
        jobs = {}
        for seconds in (0, 0.02):
            address = stack.enter_context(delayed(env["GRADSYNC_COORDINATOR"], seconds))
            setup = Setup("narrow-4", env={"GRADSYNC_COORDINATOR": address})
            jobs[seconds] = stack.enter_context(running_job(GRADSYNC, setup))
        near, far = take_turns(jobs, 600).values()
    detail = f"{milliseconds(far, 2)} against {milliseconds(near, 2)}"
    yield ratio("a step with the coordinator 20 ms further off", far, near, 1.05, detail)


def vote_scale(programs: Path) -> Iterator[Figure]:
    """The vote of one step in a large job: the busiest member's CPU time, in ms"""
    for run in json_lines(programs / "vote_scale", "real", 8, 64, 1024):
        detail = f"{run['step_seconds'] * 1e3:.2f} ms a vote, with all of them on this host"
        yield Figure(f"{run['members']:,} processes", run["busiest_seconds"] * 1e3, None, detail)
    runs = json_lines(programs / "vote_scale", "simulated", 1000, 100_000)
    # The target is the growth of the logarithm, with a quarter more for whole levels of the tree.
    for run, target in zip(runs, [None, 2.1e3 * runs[0]["busiest_seconds"]], strict=True):
        detail = (
            f"depth {run['depth']}; the root has {run['children']} children and moves "
            f"{run['busiest_bytes']:,} bytes, of {run['bytes']:,} in all"
        )
        yield Figure(f"{run['members']:,} simulated", run["busiest_seconds"] * 1e3, target, detail)


def lost_node(_: Path) -> Iterator[Figure]:
    """Going on after an elastic job's first node is lost, over torchrun's time"""
    launchers = [["torchrun"], ["gradsync", "run"]]
    rounds = [list(map(seconds_to_go_on, launchers)) for _ in range(3)]
    stock, ours = map(list, zip(*rounds, strict=True))
    detail = f"{statistics.median(ours):.1f} s against {statistics.median(stock):.1f}"
    yield ratio("two nodes of one rank", ours, stock, 1.25, detail)


def coordinator(programs: Path) -> Iterator[Figure]:
    """The coordinator, with connected ranks that take ten steps a second"""
    load = programs / "coordinator_load", programs / "gradsyncd"
    (run,) = json_lines(*load, 1024, 20, "--beside-echo")
    ours, echo = run["cpu_seconds"], run["echo_cpu_seconds"]
    detail = f"{milliseconds(ours)} of CPU a step, against {milliseconds(echo)}"
    yield ratio("1,024: CPU over an echo of each step", ours, echo, 0.25, detail)
    detail = f"the echo has {run['echo_KiB_per_rank']:.0f}"
    yield Figure("1,024: peak KiB for each rank", run["KiB_per_rank"], 64, detail)
    (run,) = json_lines(*load, 4096, 4)
    detail = f"no false alarm in 50 steps, each with {milliseconds(run['cpu_seconds'], 0)} of CPU"
    yield Figure("4,096: seconds to stop all", run["stop_seconds"], 2, detail)


@contextmanager
def _flood(address: str) -> Iterator[None]:
    """A job of one rank, which sends heartbeats as fast as the coordinator reads them."""
    hello = b"\n\x1a\x08\x03\x12\x14\n\x10" + secrets.token_hex(8).encode() + b" \x01\x1a\x00"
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

    Its model is so small that any wait would show. The flooding process takes CPU from the job
    whatever it aims at, so the peer is a flood of another daemon.
    """
    with (
        daemon(programs, "127.0.0.1") as (_, env),
        daemon(programs, "127.0.0.1") as (_, other_env),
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
        detail = f"{milliseconds(seconds['own'], 2)} against {milliseconds(seconds[peer], 2)}"
        yield ratio(f"over {name}", seconds["own"], seconds[peer], target, detail)
