"""The container's memory accounting, from cgroup v2 or v1."""

import contextlib
import math
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_oom_kill_count() -> int:
    """Return how many of the container's processes the kernel has killed for lack of memory."""
    return _read_counters("memory.events", "memory/memory.oom_control").get("oom_kill", 0)


def get_memory_headroom() -> float:
    """Return the container's memory limit minus its anonymous and shared memory, in bytes."""
    limit = _read_first_file("memory.max", "memory/memory.limit_in_bytes").strip()
    if not limit.isdecimal():
        return math.inf
    counters = _read_counters("memory.stat", "memory/memory.stat")
    return int(limit) - sum(counters.get(name, 0) for name in ("anon", "rss", "shmem"))


def _read_counters(*names: str) -> dict[str, int]:
    return {key: int(value) for key, value in map(str.split, _read_first_file(*names).splitlines())}


def _read_first_file(*names: str) -> str:
    for name in names:
        with contextlib.suppress(OSError):
            return (_CGROUP_ROOT / name).read_text()
    return ""
