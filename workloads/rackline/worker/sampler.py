"""A batch sampler that lets the decentralized strategy move work away from slow ranks."""

import math
from collections.abc import Iterator, Sequence, Sized

import torch
import torch.distributed as dist
from torch.utils.data import Sampler

from rackline.sync.decentralized.batch_sizes import SamplerRegistry
from rackline.sync.decentralized.partitioner import BatchPartitioner
from rackline.sync.process_state import get_process_state
from rackline.worker.runtime_directory import RuntimeDirectory


class BalancedSampler(Sampler[list[int]]):
    """A batch sampler that sizes each rank's batch by its speed.

    Use it as `DataLoader(dataset, batch_sampler=BalancedSampler(dataset, batch_size=32))`.

    A global batch has `batch_size` samples for each rank, and each sample is drawn once an epoch. Under
    `strategy: decentralized`, fast ranks take more of it, up to `max_batch_size` (by default 1.5 times
    `batch_size`; it must fit in memory), and gradients are weighted to match. Elsewhere the split is even.
    The loss must be a mean over the rank's batch.

    If the job is resized, the global batch keeps its original size, so each rank's share changes.

    Raises ValueError if `batch_size` is out of range, or if `dataset` has fewer samples than there are ranks.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        max_batch_size: int | None = None,
    ) -> None:
        self._rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        global_batch_size = batch_size * _get_base_world_size(world_size)
        rank_batch_size = math.ceil(global_batch_size / world_size)
        if max_batch_size is None:
            max_batch_size = rank_batch_size * 3 // 2
        if global_batch_size < world_size or rank_batch_size > max_batch_size:
            raise ValueError(
                f"batch_size must be between 1 and max_batch_size ({max_batch_size}), not {batch_size}"
                if global_batch_size == batch_size * world_size
                else f"the job was resized to {world_size} ranks, which cannot share the global batch of "
                f"{global_batch_size} with 1 to max_batch_size ({max_batch_size}) samples each"
            )
        if len(dataset) < world_size:
            raise ValueError(f"dataset has {len(dataset)} samples, fewer than the {world_size} ranks")
        self._sample_count, self._shuffle, self._seed, self._epoch = len(dataset), shuffle, seed, 0
        self._partitioner = BatchPartitioner(
            len(dataset), global_batch_size, max_batch_size, world_size, drop_last
        )

    def set_epoch(self, epoch: int) -> None:
        """Select the shuffle of the next iteration, as `DistributedSampler.set_epoch` does."""
        self._epoch = epoch

    def __len__(self) -> int:
        return self._partitioner.batch_count

    def __iter__(self) -> Iterator[list[int]]:
        order: Sequence[int] = range(self._sample_count)
        if self._shuffle:
            generator = torch.Generator().manual_seed(self._seed + self._epoch)
            order = torch.randperm(self._sample_count, generator=generator).tolist()
        self._partitioner.begin_epoch()
        return self._generate_batches(order)

    def _generate_batches(self, order: Sequence[int]) -> Iterator[list[int]]:
        samplers = get_process_state().get_instance(SamplerRegistry)
        while batch := self._partitioner.draw_batch():
            samplers.record_draw(self._partitioner, batch.sizes)
            yield [order[index] for index in batch.get_range(self._rank)]


def _get_base_world_size(world_size: int) -> int:
    """Return the size that the process group of `world_size` ranks had before the job was resized."""
    directory = RuntimeDirectory.from_environment()
    plan = directory.read_plan() if directory else None
    if not plan or not plan.base_worker_count or plan.independent_workers or world_size % len(plan.workers):
        return world_size
    return world_size // len(plan.workers) * plan.base_worker_count
