"""Finds each rank's number of samples in a step, from the shapes of the model's inputs.

The order of a sampler's batches does not identify the current batch: a script may cache, skip or discard
them. So a step counts as balanced only if some input dimension, taken over all ranks, equals the sizes of a
batch that a `BalancedSampler` has produced. Any other step gets DDP's equal weights.
"""

from collections.abc import Container, Sequence

from rackline.sync.decentralized.partitioner import BatchPartitioner

MAX_DIMENSION_COUNT = 12
"""The number of a forward pass's input dimensions that are recorded. Later dimensions are ignored."""


class SamplerRegistry:
    """Records the batches that a process's `BalancedSampler`s draw, for its strategies."""

    def __init__(self) -> None:
        self.drawn_sizes: set[tuple[int, ...]] = set()
        """The sizes by rank of every batch so far. They outlive their sampler, as cached batches do."""
        self._last_drawn: BatchPartitioner | None = None

    def record_draw(self, partitioner: BatchPartitioner, sizes: tuple[int, ...]) -> None:
        """Record that `partitioner` has produced a batch with `sizes`."""
        self.drawn_sizes.add(sizes)
        self._last_drawn = partitioner

    def acquire_partitioner(self, owner: object, world_size: int) -> BatchPartitioner | None:
        """Return the partitioner that was drawn from since `owner`'s last step, unless another owns it."""
        partitioner = self._last_drawn
        if not partitioner or len(partitioner.sizes) != world_size or partitioner.owner not in (None, owner):
            return None
        partitioner.owner, self._last_drawn = owner, None
        return partitioner


class InputRecorder:
    """Summarizes the input shapes of one rank's forward passes in a step."""

    def __init__(self, samplers: SamplerRegistry, rank: int) -> None:
        self._samplers, self._rank = samplers, rank
        self._passes: list[Sequence[int]] = []

    @property
    def pass_count(self) -> int:
        return len(self._passes)

    def record_pass(self, input_dimensions: Sequence[int]) -> None:
        """Record a forward pass, given the concatenated shapes of its input tensors."""
        self._passes.append((*input_dimensions, *(0,) * MAX_DIMENSION_COUNT)[:MAX_DIMENSION_COUNT])

    def pop_row(self) -> list[int]:
        """End the step. Return the last pass's dimensions, then each dimension's sum over the passes."""
        passes, self._passes = self._passes or [(0,) * MAX_DIMENSION_COUNT], []
        # A prefetching thread may add to the set, so it is copied first.
        drawn_sizes = list(self._samplers.drawn_sizes)
        own_sizes = {sizes[self._rank] for sizes in drawn_sizes if self._rank < len(sizes)}
        totals = [sum(size for size in sizes if size in own_sizes) for sizes in zip(*passes, strict=True)]
        return [*passes[-1], *totals]


def find_sample_counts(
    rows: Sequence[Sequence[int]], drawn_sizes: Container[tuple[int, ...]]
) -> tuple[int, ...] | None:
    """Return each rank's sample count from its `InputRecorder.pop_row`, or None if no batch matches."""
    columns = list(zip(*rows, strict=True))
    matches = [
        totals
        for sizes, totals in zip(columns[:MAX_DIMENSION_COUNT], columns[MAX_DIMENSION_COUNT:], strict=True)
        if sizes in drawn_sizes
    ]
    # A feature dimension can equal an even batch size, but it does not vary with the rank.
    return max(matches, key=lambda totals: len(set(totals)) > 1, default=None)
