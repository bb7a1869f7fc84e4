"""ZeRO-1 and ZeRO-2: every rank has all weights, and gathers the other ranks' shards after each step.

That all-gather is never compressed. One rank alone may save the module's `state_dict()`, after its peers
have exited, so the weights could not be made exact at that point.
"""

import math
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from rackline.adapters.context import AdapterContext
from rackline.adapters.deepspeed_engine import ZeroEngineState
from rackline.adapters.patching import Wrapper
from rackline.adapters.sharded_parameter import ShardedParameter


class Stage12EngineState(ZeroEngineState):
    """Replaces the all-reduce of the gradients and the all-gather of the updated weights."""

    def __init__(self, engine: Any, context: AdapterContext) -> None:
        super().__init__(engine, context, engine.optimizer.dp_process_group, gather_count=1)

    def _describe_parameter(self, key: int, tensor: Any) -> ShardedParameter:
        shard_numel = math.ceil(tensor.numel() / self._world_size)
        return ShardedParameter(key, tuple(tensor.shape), shard_numel, tensor.dtype, tensor.requires_grad)

    def _list_wrappers(self, engine: Any) -> list[tuple[Any, str, Wrapper]]:
        if not hasattr(engine.optimizer, "ipg_buckets"):
            raise AttributeError("its optimizer has no ipg_buckets")
        return [(engine.optimizer, "average_tensor", self._average_gradients)]

    def _average_gradients(self, original: Wrapper, tensor: Tensor, communication_data_type: Any) -> None:
        entries = self._optimizer.ipg_buckets[communication_data_type].params
        tensors = [self._optimizer.bit16_groups[group][index] for group, index, _ in entries]
        with self._replace_all_reduce(tensors):
            original(tensor, communication_data_type)

    def _observe_step(self) -> AbstractContextManager[None]:
        return self._replace_collective("all_gather_into_tensor", self._gather_weights)

    def _gather_weights(
        self, original: Wrapper, output: Tensor, shard: Tensor, group: Any = None, **keywords: Any
    ) -> Any:
        is_flat_group = any(output is flat for flat in self._optimizer.bit16_groups_flat)
        if keywords or not (is_flat_group and self._can_replace(group)):
            return original(output, shard, group, **keywords)
        self.group.all_gather(output.detach(), shard.detach()).wait()
        return None
