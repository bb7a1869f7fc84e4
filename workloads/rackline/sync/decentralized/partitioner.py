"""Splits each global batch among the ranks. The sampler draws from it, and the strategy rebalances it."""

import heapq
import statistics
import threading
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

MIN_REBALANCE_SPEEDUP = 1.1
SPEED_WINDOW_STEP_COUNT = 3


class GlobalBatch(NamedTuple):
    """Consecutive samples of an epoch's order, from `start`, split among the ranks by `sizes`."""

    start: int
    sizes: tuple[int, ...]

    def get_range(self, rank: int) -> range:
        """Return the indexes of the samples of `rank`, in the epoch's order."""
        start = self.start + sum(self.sizes[:rank])
        return range(start, start + self.sizes[rank])


class BatchPartitioner:
    """Splits global batches by rank speed.

    A DataLoader prefetches, so new sizes start at the first batch that no rank has drawn.
    """

    def __init__(
        self, sample_count: int, global_batch_size: int, max_batch_size: int, world_size: int, drop_last: bool
    ) -> None:
        batch_size, larger_count = divmod(global_batch_size, world_size)
        self.sizes = (batch_size + 1,) * larger_count + (batch_size,) * (world_size - larger_count)
        """The latest split of a full batch."""
        self.can_draw = threading.Event()
        """An event that is cleared while the ranks agree on the first batch of new sizes."""
        self.can_draw.set()
        self._size_limits = (min(2, batch_size), max_batch_size)
        self._global_batch_size = global_batch_size
        self.batch_count, remainder = divmod(sample_count, self._global_batch_size)
        self._sample_count = sample_count - remainder if drop_last else sample_count
        # A remainder that cannot give every rank a sample joins the previous batch.
        if not drop_last and remainder >= world_size:
            self.batch_count += 1
        self._speeds: deque[Sequence[float]] = deque(maxlen=SPEED_WINDOW_STEP_COUNT)
        self.begin_epoch()

    def begin_epoch(self) -> None:
        """Restart at the first batch, with the latest sizes."""
        self.owner: object = None
        """The only strategy that may rebalance: the first to train in this epoch."""
        self.request_count = 0
        self._sizes_by_first_batch = [(0, self.sizes)]

    def draw_batch(self) -> GlobalBatch | None:
        """Return the epoch's next batch, or None after the last."""
        self.can_draw.wait()
        index = self.request_count
        if index == self.batch_count:
            return None
        self.request_count += 1
        start = index * self._global_batch_size
        sizes = next(sizes for first, sizes in reversed(self._sizes_by_first_batch) if first <= index)
        if index == self.batch_count - 1 and (total := self._sample_count - start) != self._global_batch_size:
            sizes = apportion_samples(total, sizes, 1, total)
        return GlobalBatch(start, sizes)

    def rebalance_sizes(self, speeds: Sequence[float], first_undrawn_batch: int) -> None:
        """Record `speeds` in samples per second, and resize from `first_undrawn_batch` if that is faster.

        Fixed costs distort the speeds, but repeated calls converge. All ranks must pass the same arguments.
        """
        self._speeds.append(speeds)
        if len(self._speeds) < SPEED_WINDOW_STEP_COUNT:
            return
        medians: list[float] = [statistics.median(history) for history in zip(*self._speeds, strict=True)]
        balanced_sizes = apportion_samples(self._global_batch_size, medians, *self._size_limits)

        def estimate_seconds(sizes: Sequence[int]) -> float:
            return max(size / speed for size, speed in zip(sizes, medians, strict=True))

        if estimate_seconds(self.sizes) > estimate_seconds(balanced_sizes) * MIN_REBALANCE_SPEEDUP:
            self.sizes = balanced_sizes
            self._sizes_by_first_batch.append((first_undrawn_batch, balanced_sizes))
            self._speeds.clear()


def apportion_samples(total: int, speeds: Sequence[float], min_size: int, max_size: int) -> tuple[int, ...]:
    """Return the sizes within the limits that sum to `total` and minimize the slowest rank's time."""
    sizes = [min_size] * len(speeds)
    heap = sorted(((min_size + 1) / speed, rank) for rank, speed in enumerate(speeds))
    for _ in range(total - sum(sizes)):
        _, rank = heapq.heappop(heap)
        sizes[rank] += 1
        if sizes[rank] < max_size:
            heapq.heappush(heap, ((sizes[rank] + 1) / speeds[rank], rank))
    return tuple(sizes)
