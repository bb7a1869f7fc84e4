"""ZeRO-3: each rank has a flat shard of every parameter, and gathers them on demand."""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rackline.adapters.context import AdapterContext
from rackline.adapters.deepspeed_engine import ZeroEngineState
from rackline.adapters.patching import Wrapper
from rackline.adapters.sharded_parameter import ShardedParameter

_PRIVATE_PREFIX = "_DeepSpeedZeroOptimizer_Stage3__"


class _TimedWork:
    def __init__(self, finish: Callable[[], object], context: AdapterContext, device: torch.device) -> None:
        self._finish, self._context, self._device = finish, context, device

    def wait(self) -> None:
        finish, self._finish = self._finish, lambda: None
        with self._context.measure_wait(self._device):
            finish()


class Stage3EngineState(ZeroEngineState):
    """The state of a ZeRO-3 engine.

    Persistent parameters, checkpoints and `GatheredParameters` use DeepSpeed's own, exact all-gather.
    """

    def __init__(self, engine: Any, context: AdapterContext) -> None:
        optimizer = engine.optimizer
        has_zero_plus_plus = (
            optimizer.zero_hpz_partition_size > 1
            or optimizer.all2all_process_group
            or engine.zero_quantized_weights()
        )
        if has_zero_plus_plus or optimizer.params_in_nvme_and_cpu:
            raise NotImplementedError("it uses ZeRO++ or offloads its parameters to NVMe")
        self._is_in_forward = self._is_training = False
        self._is_refresh_due = self._has_stepped = False
        # It is not the optimizer's `dp_process_group`, which is a clone of it by default.
        process_groups = {tensor.ds_process_group for tensor in engine.module.parameters()}
        if len(process_groups) != 1:
            raise NotImplementedError("its ZeRO-3 parameters are sharded over several process groups")
        super().__init__(
            engine, context, process_groups.pop(), gather_count=2 if optimizer.reduce_scatter else 1
        )
        engine.module.register_forward_pre_hook(self._begin_forward, prepend=True)
        engine.module.register_forward_hook(self._end_forward, always_call=True)

    def _describe_parameter(self, key: int, tensor: Any) -> ShardedParameter:
        shard_numel, reference = tensor.ds_tensor.ds_numel, weakref.ref(tensor)
        # The padding is uninitialized memory.
        unpadded_numel = max(0, tensor.ds_numel - dist.get_rank(self._process_group) * shard_numel)

        def get_shard() -> Tensor:
            shard: Tensor = reference().ds_tensor[:unpadded_numel]  # type: ignore[union-attr]
            return shard

        # Under DeepSpeed's autocast, some parameters are gathered in a lower precision.
        dtype = getattr(tensor, "comm_dtype", tensor.ds_tensor.dtype)
        return ShardedParameter(
            key,
            tuple(tensor.ds_shape),
            shard_numel,
            dtype,
            tensor.requires_grad,
            None if tensor.ds_persist else get_shard,
        )

    def _list_wrappers(self, engine: Any) -> list[tuple[Any, str, Wrapper]]:
        return [
            (engine.optimizer, f"{_PRIVATE_PREFIX}avg_scatter_grads", self._scatter_gradients),
            (engine.optimizer, f"{_PRIVATE_PREFIX}avg_scatter_contiguous_grads", self._average_gradients),
            *(
                (tensor, "all_gather_coalesced", self._gather_weights)
                for tensor in engine.module.parameters()
            ),
        ]

    def _observe_step(self) -> AbstractContextManager[None]:
        self._has_stepped = True
        return self.group.observe_optimizer_step()

    @torch._disable_dynamo
    def _begin_forward(self, module: torch.nn.Module, _: object) -> None:
        self._is_in_forward = self._is_refresh_due = True
        self._is_training = module.training

    @torch._disable_dynamo
    def _end_forward(self, *_: object) -> None:
        self._is_in_forward = self._is_refresh_due = self._is_training = False

    def _refresh_cache(self) -> None:
        """Detect changed weights at the first all-gather of a forward pass or after an optimizer step.

        It cannot precede that gather: inside `GatheredParameters`, a rank may run forward passes alone.
        """
        if self.group.cache and (self._is_refresh_due or self._has_stepped):
            self.group.cache.refresh(require_exact=not self._is_training)
        self._is_refresh_due = self._has_stepped = False

    def _average_gradients(self, original: Wrapper, buffer: Tensor, communication_data_type: Any) -> Any:
        with self._replace_all_reduce(self._optimizer.ipg_buckets[communication_data_type].params):
            return original(buffer, communication_data_type)

    def _scatter_gradients(self, original: Wrapper, tensors: Sequence[Any], *arguments: Any) -> Any:
        parameters, index = self._list_parameters(tensors), self._begin_bucket(tensors)

        def reduce_scatter(
            default: Wrapper, output: Tensor, input: Tensor, group: Any = None, **keywords: Any
        ) -> Any:
            numels = [parameter.shard_numel for parameter in parameters]
            if keywords != {"async_op": False} or not self._can_replace(group) or sum(numels) != len(output):
                return default(output, input, group=group, **keywords)
            columns = input.detach().view(self._world_size, -1).split_with_sizes(numels, dim=1)
            for tensor, shards in zip(tensors, columns, strict=True):
                _zero_padding(shards, tensor.ds_numel)
            layouts = self.group.get_shard_layouts(parameters, index)
            self.group.reduce_scatter(output.detach(), input.detach(), layouts, 1, index).wait()
            return None

        with self._replace_collective("reduce_scatter_fn", reduce_scatter):
            return original(tensors, *arguments)

    def _gather_weights(self, original: Wrapper, tensors: Any, *arguments: Any, **keywords: Any) -> Any:
        """Call `original` with its all-gather replaced.

        DeepSpeed sorts `tensors`, and gathers them in one call for each dtype or for each tensor.
        """
        tensors = sorted(tensors, key=lambda tensor: tensor.ds_id)
        pending_by_dtype: defaultdict[torch.dtype, deque[ShardedParameter]] = defaultdict(deque)
        if not (any(arguments) or any(keywords.values())):
            for parameter in self._list_parameters(tensors):
                pending_by_dtype[parameter.dtype].append(parameter)

        def all_gather(
            default: Wrapper, output: Tensor, input: Tensor, group: Any = None, async_op: bool = False
        ) -> Any:
            pending, parameters, numel = pending_by_dtype[input.dtype], [], 0
            while pending and numel < input.numel():
                parameters.append(pending.popleft())
                numel += parameters[-1].shard_numel
            if not (async_op and self._can_replace(group) and 0 < numel == input.numel()):
                pending_by_dtype.clear()
                work = default(output, input, group=group, async_op=async_op)
                return work and _TimedWork(work.wait, self._context, self._device)
            self._refresh_cache()
            finish = self.group.gather(output, input.detach(), parameters, self._is_in_forward)
            return _TimedWork(finish, self._context, self._device)

        with self._replace_collective("allgather_fn", all_gather):
            return original(tensors, *arguments, **keywords)


def _zero_padding(shards: Tensor, numel: int) -> None:
    """Zero the values of `shards` beyond `numel`.

    `shards` has a row for each rank. A NaN in its uninitialized padding would propagate in a codec.
    """
    if numel < shards.numel():
        row, column = divmod(numel, shards.shape[1])
        shards[row, column:] = 0
        shards[row + 1 :] = 0
