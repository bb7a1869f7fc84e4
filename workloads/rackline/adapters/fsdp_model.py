"""The process groups and units of one FSDP2 model."""

import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from rackline.adapters.context import AdapterContext
from rackline.adapters.fsdp_overlap import DeferredReductions
from rackline.adapters.fsdp_unit import FsdpUnit
from rackline.adapters.sharded_group import ShardedGroup
from rackline.adapters.sharded_parameter import ShardedParameter
from rackline.plan.sharded_cost import FSDP_GATHER_COUNT


class FsdpModelState:
    """The state of one FSDP2 model, which it references weakly.

    Raises NotImplementedError, with the cause, if it cannot attach.
    """

    def __init__(
        self, shared_state: Any, context: AdapterContext, is_default_collective: Callable[[object], bool]
    ) -> None:
        param_groups = _list_param_groups(shared_state)
        _check_support(param_groups, context, is_default_collective)
        self._context, self._device = context, param_groups[0].device
        self.reductions = DeferredReductions()
        self._fsdp_params = [weakref.proxy(param) for group in param_groups for param in group.fsdp_params]
        """The FSDPParams, indexed by parameter key."""
        self._optimizer_steps: dict[int, ExitStack] = {}

        keys, self._units = itertools.count(), []
        units_by_group = defaultdict(list)
        for index, param_group in enumerate(param_groups):
            shard_group, replica_group = _get_process_groups(param_group)
            shard_count = shard_group.size() if shard_group else 1
            parameters = [
                _describe_parameter(next(keys), param, shard_count) for param in param_group.fsdp_params
            ]
            unit = FsdpUnit(index, param_group, shared_state, parameters, self.reductions)
            self._units.append(unit)
            if shard_group:
                units_by_group[shard_group, FSDP_GATHER_COUNT].append(unit)
            if replica_group and hasattr(param_group, "_all_reduce_comm"):
                units_by_group[replica_group, 0].append(unit)
        if not units_by_group:
            raise NotImplementedError(
                "FSDP shards it over one rank, and this torch has no hook for its replicas"
            )
        self.groups = [self._create_group(*key, units) for key, units in units_by_group.items()]
        for group in self.groups:
            group.status_groups = self.groups
        if [group.gather_count for group in self.groups] == [FSDP_GATHER_COUNT, 0]:
            shards, replicas = self.groups
            if shards.plan.world_size * replicas.plan.world_size == context.plan.world_size:
                replicas.tune_with_shard_group(shards)
        self.groups[0].report_status()

    def list_units_by_parameter(self, shared_state: Any) -> Iterator[tuple[Any, FsdpUnit]]:
        """Yield each FSDPParam of the model, with its unit."""
        for param_group, unit in zip(_list_param_groups(shared_state), self._units, strict=True):
            yield from ((param, unit) for param in param_group.fsdp_params)

    def begin_forward(self, is_training: bool) -> None:
        """Update the routes and the weight caches, which are exact unless `is_training`.

        All ranks of a shard group run the root's forward pass, whereas one may skip an optimizer step.
        """
        with self._context.measure_wait(self._device):
            for group in self.groups:
                if group.gather_count:
                    group.update_route()
                if group.cache:
                    group.cache.refresh(require_exact=not is_training)

    def end_backward(self) -> None:
        """Wait for the deferred reductions, and update the routes of the replica groups.

        Those routes cannot be updated in a forward pass, which one replica may run alone.
        """
        self.reductions.finish_reductions()
        for group in self.groups:
            if not group.gather_count and group.has_reduced:
                group.update_route()

    def begin_optimizer_step(self, optimizer: Optimizer) -> None:
        """Start to attribute changes of this model's parameters to `optimizer`. Call it before any step."""
        ids = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        keys = [key for key, param in enumerate(self._fsdp_params) if id(param.sharded_param) in ids]
        if keys:
            stack = self._optimizer_steps[id(optimizer)] = ExitStack()
            for group in self.groups:
                stack.enter_context(group.observe_optimizer_step(keys))

    def end_optimizer_step(self, optimizer: Optimizer) -> None:
        """Stop attributing parameter changes to `optimizer`. Call it after any step."""
        if stack := self._optimizer_steps.pop(id(optimizer), None):
            stack.close()

    def close(self) -> None:
        """Release the groups' threads and buffers."""
        for group in self.groups:
            group.close()

    def _create_group(
        self, process_group: dist.ProcessGroup, gather_count: int, units: list[FsdpUnit]
    ) -> ShardedGroup:
        parameters = [unit.parameters for unit in units]
        if not gather_count:
            parameters = [[replace(parameter, get_shard=None) for parameter in unit] for unit in parameters]
        agree_on_error_bound = functools.partial(self._agree_on_error_bound, process_group)
        group = ShardedGroup(
            self._context, "FSDP", process_group, self._device, parameters, gather_count, agree_on_error_bound
        )
        for unit in units:
            if gather_count:
                unit.shards = group
            else:
                unit.replicas = group
        return group

    def _agree_on_error_bound(self, group: dist.ProcessGroup) -> float:
        ids = {id(param.sharded_param) for param in self._fsdp_params}
        return self._context.optimizers.agree_on_error_bound(ids, group, self._device)


def _list_param_groups(shared_state: Any) -> list[Any]:
    """Return the non-empty FSDPParamGroups. Older releases have at most one for each module."""
    return [
        group
        for state in shared_state.all_states
        for group in (
            state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        )
        if group and group.fsdp_params
    ]


def _get_process_groups(param_group: Any) -> list[dist.ProcessGroup | None]:
    """Return the groups over which `param_group` is sharded and replicated, where they have several ranks."""
    names = ("shard_process_group", "replicate_process_group")
    groups = [getattr(param_group.mesh_info, name, None) for name in names]
    return [group if group and group.size() > 1 else None for group in groups]


def _check_support(
    param_groups: list[Any], context: AdapterContext, is_default_collective: Callable[[object], bool]
) -> None:
    context.check_world_size()
    if not any(any(_get_process_groups(group)) for group in param_groups):
        raise NotImplementedError("there is only one rank in its FSDP mesh")
    if len({group.device for group in param_groups}) > 1 or param_groups[0].device.type not in (
        "cpu",
        "cuda",
    ):
        raise NotImplementedError("its model is not on the CPU or on one CUDA device")
    for group, name in itertools.product(
        param_groups, ("_all_gather_comm", "_reduce_scatter_comm", "_all_reduce_comm")
    ):
        collective = getattr(group, name, None)
        if collective and not is_default_collective(collective):
            raise NotImplementedError(f"it gives FSDP a collective of its own, {type(collective).__name__}")


def _describe_parameter(key: int, param: Any, shard_count: int) -> ShardedParameter:
    shard_shape, dim = param.padded_sharded_param_size, param.fsdp_placement.dim
    shape = (shard_count * shard_shape[0], *shard_shape[1:])
    # An extension transforms its shard for each gather, and FSDP pads uneven shards of later dimensions then.
    is_cacheable = not hasattr(param._sharded_local_tensor, "fsdp_pre_all_gather") and (
        dim == 0 or param._orig_size[dim] % shard_count == 0
    )
    proxy = weakref.proxy(param)

    def get_shard() -> torch.Tensor:
        shard: torch.Tensor = proxy._sharded_param_data
        return shard

    return ShardedParameter(
        key,
        shape,
        shard_shape.numel(),
        param.param_dtype or param.orig_dtype,
        param.sharded_param.requires_grad,
        get_shard if is_cacheable and not param.orig_dtype.is_complex else None,
    )
