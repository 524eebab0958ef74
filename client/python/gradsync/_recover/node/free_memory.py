"""How much memory this process may still take without the kernel killing anything."""

import re
from contextlib import suppress
from pathlib import Path

# For each version of cgroups: the files of the limit and the usage, and the counters of the cache.
_V2 = "", "memory.max", "memory.current", ("inactive_file", "active_file")
_V1 = (
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)


def _number(name: str, text: str) -> int:
    found = re.search(rf"^{name}:?\s+(\d+)", text, re.M)
    return int(found[1]) if found else 0


def free_bytes(root: Path = Path("/")) -> int:
    """The least of the host's available memory, and the room under each cgroup's limit."""
    free = _number("MemAvailable", (root / "proc/meminfo").read_text()) * 1024
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for mount, limit_file, usage_file, caches in _V1, _V2:
            if mount not in controllers.split(","):
                continue
            for group in Path(path), *Path(path).parents:
                folder = root / "sys/fs/cgroup" / mount / group.relative_to("/")
                with suppress(OSError, ValueError):  # The group is not visible, or has no limit.
                    counters = (folder / "memory.stat").read_text()
                    room = int((folder / limit_file).read_text())
                    room -= int((folder / usage_file).read_text())
                    free = min(free, room + sum(_number(name, counters) for name in caches))
    return free
