"""The collectives of one FSDP2 parameter group: the parameters of one `fully_shard` call."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from rackline.adapters.fsdp_overlap import DeferredReductions
from rackline.adapters.sharded_group import ShardedGroup
from rackline.adapters.sharded_parameter import ShardedParameter
from rackline.sync import Bucket, Parameter


class _GatherWork(dist.Work):
    """Wraps the `finish` callback of an all-gather, because FSDP waits only for instances of `dist.Work`."""

    def __init__(self, finish: Callable[[], object]) -> None:
        super().__init__()
        self._finish = finish

    def wait(self, *_: object, **__: object) -> bool:
        finish, self._finish = self._finish, lambda: None
        finish()
        return True


class FsdpUnit:
    """The collectives of one unit.

    Each takes FSDP's `default` collective, and calls it on the native route.
    """

    def __init__(
        self,
        index: int,
        param_group: Any,
        shared_state: Any,
        parameters: Sequence[ShardedParameter],
        reductions: DeferredReductions,
    ) -> None:
        self.parameters = parameters
        self.shards: ShardedGroup | None = None
        self.replicas: ShardedGroup | None = None
        self._index, self._reductions = index, reductions
        self._param_group, self._shared_state = weakref.proxy(param_group), weakref.proxy(shared_state)
        self._parameter_by_id = dict(zip(map(id, param_group.fsdp_params), parameters, strict=True))
        self._is_replicated = hasattr(param_group.mesh_info, "replicate_process_group")
        self._reduced_params: Sequence[Any] = ()
        self._deferred: Future[Tensor] | None = None

    def all_gather(
        self, default: Any, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> Any:
        """Gather the unit's weights. On a CPU, which has no streams, FSDP must wait for the result."""
        # With an integer `reshard_after_forward`, backward gathers over a smaller group.
        if (
            not self.shards
            or self.shards.is_native
            or group is not self._param_group.mesh_info.shard_process_group
        ):
            return default(output_tensor, input_tensor, group, async_op)
        forward_root = self._shared_state.iter_forward_root
        is_cache_refreshed = forward_root is not None and forward_root._is_root
        work = _GatherWork(
            self.shards.gather(output_tensor, input_tensor, self.parameters, is_cache_refreshed)
        )
        if output_tensor.is_cpu or async_op:
            return work
        work.wait()
        return None

    @contextmanager
    def reduce_gradients(self, fsdp_params: Sequence[Any]) -> Iterator[None]:
        """Return the context in which FSDP reduces the gradients of `fsdp_params`, and stores the results."""
        self._reduced_params = fsdp_params
        try:
            yield
            if self._deferred:
                self._reductions.add_reduction(self._deferred, fsdp_params)
        finally:
            self._reduced_params, self._deferred = (), None

    def reduce_scatter(
        self,
        default: Any,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: Any,
        op: Any,
        async_op: bool = False,
    ) -> Any:
        """Reduce the gradients over the shard group."""
        if not (self.shards and self._begin_reduction(self.shards, input_tensor)):
            return default(output_tensor, input_tensor, group, op, async_op)
        should_defer = not self._is_replicated and self._can_defer(input_tensor, op)
        parameters = [self._parameter_by_id[id(param)] for param in self._reduced_params]
        result = torch.empty_like(output_tensor) if should_defer else output_tensor
        layouts = self.shards.get_shard_layouts(parameters, self._index)
        future = self.shards.reduce_scatter(
            result, input_tensor, layouts, self._get_weight(op, group), self._index
        )
        self._finish_reduction(future, output_tensor, should_defer)
        return None

    def all_reduce(self, default: Any, tensor: Tensor, group: Any, op: Any, async_op: bool = False) -> Any:
        """Reduce this rank's shard of the gradients over HSDP's replicas."""
        if not (self.replicas and self._begin_reduction(self.replicas, tensor)):
            return default(tensor, group, op, async_op)
        should_defer = self._can_defer(tensor, op)
        parameters = tuple(
            Parameter(self._parameter_by_id[id(param)].key, tuple(param.padded_sharded_param_size))
            for param in self._reduced_params
        )
        bucket = Bucket(tensor.clone() if should_defer else tensor, parameters, self._index, is_last=False)
        self._finish_reduction(
            self.replicas.all_reduce(bucket, self._get_weight(op, group)), tensor, should_defer
        )
        return None

    def _begin_reduction(self, group: ShardedGroup, gradients: Tensor) -> bool:
        """Mark `group` as having reduced, and return whether its route applies to `gradients`."""
        group.has_reduced = True
        return not group.is_native and gradients.is_floating_point() and gradients.numel() > 0

    def _get_weight(self, op: Any, group: dist.ProcessGroup) -> float:
        if op == dist.ReduceOp.SUM:
            return 1
        divisor: float = group.size() if op == dist.ReduceOp.AVG else self._param_group.gradient_divide_factor
        return 1 / divisor

    def _can_defer(self, gradients: Tensor, op: Any) -> bool:
        """Return whether the reduction of `gradients` can complete asynchronously.

        FSDP must only cast and accumulate the result: it divides after a SUM, and hooks read it.
        """
        return bool(
            gradients.is_cpu
            and self._shared_state.post_backward_final_callback_queued
            and op != dist.ReduceOp.SUM
            and self._param_group._all_reduce_hook is None
            and not any(param.sharded_param._post_accumulate_grad_hooks for param in self._reduced_params)
        )

    def _finish_reduction(self, future: Future[Tensor], output: Tensor, should_defer: bool) -> None:
        if should_defer:
            output.zero_()
            self._deferred = future
        else:
            future.wait()
