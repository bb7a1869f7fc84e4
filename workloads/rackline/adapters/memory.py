"""Measures a device's memory headroom for the runtime's buffers, above the script's peak allocation."""

import re
import resource
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakSet

import torch

from rackline.plan import Route
from rackline.plan.codec_registry import CODECS, RESIDUAL_FREE_CODEC

MAX_MEMORY_FACTOR = 1.5
"""Residuals and message buffers take at most this many times the gradients' size as float32."""
CGROUP_DIRECTORY = Path("/sys/fs/cgroup")


def needs_residuals(route: Route) -> bool:
    """Return whether a codec of `route` uses error feedback."""
    return route != without_residuals(route)


def without_residuals(route: Route) -> Route:
    """Return `route` with `RESIDUAL_FREE_CODEC` in place of each codec that uses error feedback."""
    min_ratio = CODECS[RESIDUAL_FREE_CODEC].ratio
    codecs = (codec if CODECS[codec].ratio >= min_ratio else RESIDUAL_FREE_CODEC for codec in route.codecs)
    return replace(route, codecs=tuple(codecs))


def is_gpu(device: torch.device) -> bool:
    """Return whether `device` has memory of its own, which CUDA's allocator reports."""
    return device.type == "cuda"


@dataclass(eq=False)
class MemoryReservation:
    """The memory that one model's buffers may take on `device`. It ends when it is garbage-collected."""

    device: torch.device
    size_bytes: float = 0.0
    is_peak_known: bool = False
    """Whether an optimizer whose state was already allocated has stepped since this reservation began."""


class MemoryTracker:
    """The peak GPU memory of a process, and the memory that its models have reserved beyond the peak."""

    def __init__(self) -> None:
        self._reservations: WeakSet[MemoryReservation] = WeakSet()
        self._peak_bytes: dict[torch.device, int] = {}
        self._stepped_optimizers: WeakSet[object] = WeakSet()

    def create_reservation(self, device: torch.device) -> MemoryReservation:
        """Return an empty reservation on `device`, and record that device's peak from now on."""
        reservation = MemoryReservation(device)
        self._reservations.add(reservation)
        if is_gpu(device):
            self._peak_bytes.setdefault(device, 0)
        return reservation

    def sum_other_reservations(self, own: MemoryReservation) -> float:
        """Return the bytes that other models have reserved on the device of `own`.

        Buffers are allocated in later steps, so the headroom alone would promise each model the same memory.
        """
        return sum(
            reservation.size_bytes
            for reservation in self._reservations
            if reservation is not own and reservation.device == own.device
        )

    def record_optimizer_step(self, optimizer: object) -> None:
        """Sample the peaks, and mark them as known if `optimizer` has taken a step before."""
        self.record_peaks()
        if optimizer in self._stepped_optimizers:
            for reservation in self._reservations:
                reservation.is_peak_known = True
        else:
            self._stepped_optimizers.add(optimizer)

    def record_peaks(self) -> None:
        """Sample torch's peaks. A script that logs them may reset them in every step."""
        for device, peak_bytes in self._peak_bytes.items():
            # `max_memory_allocated` would flatten and sort all of the statistics.
            statistics = torch.cuda.memory_stats_as_nested_dict(device)
            self._peak_bytes[device] = max(peak_bytes, statistics["allocated_bytes"]["all"]["peak"])

    def get_device_headroom(self, device: torch.device) -> float:
        """Return the bytes that the GPU `device`, which has had a reservation, has beyond the peak."""
        self.record_peaks()
        free_bytes, _ = torch.cuda.mem_get_info(device)
        return free_bytes + torch.cuda.memory_reserved(device) - self._peak_bytes[device]


def get_host_memory_headroom(process_count: int) -> float:
    """Return the host bytes beyond its peak that each of a pod's `process_count` processes can use.

    It is limited by the node's available memory and the container's cgroup v2 limit, where Linux shows them.
    """
    available_bytes, unused_peak_bytes = float("inf"), 0
    with suppress(OSError):
        available_bytes = 1024 * _read_counter(Path("/proc/meminfo"), "MemAvailable")
        resident_kibibytes = _read_counter(Path("/proc/self/status"), "VmRSS")
        unused_peak_bytes = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - resident_kibibytes)
    with suppress(OSError, ValueError):  # Without a limit, the file holds "max".
        limit_bytes = int((CGROUP_DIRECTORY / "memory.max").read_text())
        used_bytes = sum(_read_counter(CGROUP_DIRECTORY / "memory.stat", name) for name in ("anon", "shmem"))
        available_bytes = min(available_bytes, limit_bytes - used_bytes)
    return available_bytes / process_count - max(0, unused_peak_bytes)


def _read_counter(path: Path, name: str) -> int:
    match = re.search(rf"^{name}:?\s+(\d+)", path.read_text(), re.MULTILINE)
    if match is None:
        raise OSError(f"{path} has no counter {name}")
    return int(match[1])
