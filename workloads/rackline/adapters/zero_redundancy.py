"""Replaces the broadcasts of ZeroRedundancyOptimizer by an all-gather that crosses each link once.

It is always exact: the parameters are the optimizer's only copy of the weights, and replicas must match.
"""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rackline.adapters.context import AdapterContext
from rackline.adapters.ddp import DdpAdapter
from rackline.adapters.patching import Wrapper, patch_attributes
from rackline.plan.cost import is_native
from rackline.sync import Communicator

MODULE_NAME = "torch.distributed.optim.zero_redundancy_optimizer"
MAX_BATCH_NUMEL = 2**24
"""The number of values in one all-gather batch, unless one parameter from each rank exceeds it."""


class ZeroRedundancyAdapter:
    """Gathers the optimizer's weights through its DDP model's Communicator, unless the route is native."""

    def __init__(self, context: AdapterContext, ddp: DdpAdapter) -> None:
        self._context, self._ddp = context, ddp

    def patch_module(self, module: Any) -> None:
        """Patch the parameter broadcast of ZeroRedundancyOptimizer in `module`."""
        if hasattr(module.ZeroRedundancyOptimizer, "_partition_parameters"):
            patch_attributes([(module.ZeroRedundancyOptimizer, "_sync_params", self._sync_parameters)])

    def _sync_parameters(self, original: Wrapper, optimizer: Any) -> None:
        partitions = [
            [parameter.data for group in groups for parameter in group["params"]]
            for groups in optimizer._partition_parameters()
        ]
        communicator = self._find_communicator(optimizer)
        devices = {tensor.device for partition in partitions for tensor in partition}
        if communicator is None or devices != {communicator.context.device}:
            original(optimizer)
            return
        with self._context.measure_wait(communicator.context.device):
            for dtype in sorted({tensor.dtype for partition in partitions for tensor in partition}, key=str):
                batches = [_split_partition(partition, dtype, len(partitions)) for partition in partitions]
                for index, batch in enumerate(zip_longest(*batches, fillvalue=())):
                    _gather_batch(communicator, batch, f"weights/{dtype}/{index}")

    def _find_communicator(self, optimizer: Any) -> Communicator | None:
        """Return the Communicator of the newest DDP model with the optimizer's ranks and first parameter."""
        first = next(parameter for group in optimizer.param_groups for parameter in group["params"])
        for model, state in reversed(list(self._ddp.models.items())):
            if any(parameter is first for parameter in model.parameters()):
                hook = state.hook if state and state.plan and not is_native(state.plan.route) else None
                ranks = map(dist.get_process_group_ranks, (model.process_group, optimizer.process_group))
                return hook.communicator if hook and next(ranks) == next(ranks) else None
        return None


def _split_partition(
    partition: Sequence[Tensor], dtype: torch.dtype, rank_count: int
) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    numel = 0
    for tensor in (tensor for tensor in partition if tensor.dtype == dtype):
        if batch and numel + tensor.numel() > MAX_BATCH_NUMEL // rank_count:
            yield batch
            batch, numel = [], 0
        batch.append(tensor)
        numel += tensor.numel()
    if batch:
        yield batch


def _gather_batch(communicator: Communicator, tensors_by_rank: Sequence[Sequence[Tensor]], key: str) -> None:
    tensors = [tensor for owned in tensors_by_rank for tensor in owned]
    numels = [sum(tensor.numel() for tensor in owned) for owned in tensors_by_rank]
    values = torch.cat([tensor.reshape(-1) for tensor in tensors])
    local_shard = values.split_with_sizes(numels)[communicator.context.rank]
    communicator.all_gather(values, local_shard, shards=numels, key=key).wait()
    for tensor, result in zip(
        tensors, values.split_with_sizes([tensor.numel() for tensor in tensors]), strict=True
    ):
        tensor.copy_(result.view(tensor.shape))
