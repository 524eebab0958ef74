"""Shows when one step's buckets left and came back, beside its backward."""

from dataclasses import dataclass
from typing import Any

_MIB = 1024 * 1024
_COLUMNS = 48


@dataclass(frozen=True)
class BucketTrace:
    """Times are the host's, in seconds from the start of backward."""

    backward_ended: float
    buckets: list[tuple[int, float, float | None]]
    """Bytes, launch and arrival. Over the script's process group, arrivals are not known."""

    @property
    def launched_during_backward(self) -> int:
        return sum(launched < self.backward_ended for _, launched, _ in self.buckets)

    def spans(self) -> list[tuple[str, float, float]]:
        """The name, start and end of backward and of each bucket."""
        return [("backward", 0.0, self.backward_ended)] + [
            (f"bucket {index}, {size / _MIB:.1f} MiB", launched, arrived or launched)
            for index, (size, launched, arrived) in enumerate(self.buckets)
        ]

    def chart(self) -> str:
        spans = self.spans()
        scale = (_COLUMNS - 1) / max(end for _, _, end in spans)
        lines = [f"{'':22}{'from ms':>8}{'to ms':>8}"]
        for name, start, end in spans:
            first, last = round(start * scale), round(end * scale)
            bar = " " * first + "#" * (last - first + 1)
            lines.append(f"{name:22}{start * 1e3:8.1f}{end * 1e3:8.1f}  |{bar:{_COLUMNS}}|")
        count = f"{self.launched_during_backward} of {len(self.buckets)}"
        return "\n".join([*lines, f"{count} buckets left before backward ended."])


def chrome_trace(by_rank: list[BucketTrace]) -> dict[str, Any]:
    """In the format that Perfetto opens: a process for each rank, and a track for each span."""
    events: list[dict[str, Any]] = []
    for rank, trace in enumerate(by_rank):
        label = {"name": f"rank {rank}"}
        events.append({"ph": "M", "pid": rank, "name": "process_name", "args": label})
        for track, (name, start, end) in enumerate(trace.spans()):
            microseconds = {"ts": start * 1e6, "dur": (end - start) * 1e6}
            events.append({"ph": "X", "pid": rank, "tid": track, "name": name, **microseconds})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
