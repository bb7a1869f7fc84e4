"""Patches FullyShardedDataParallel (FSDP1), whose communication hook covers the gradients only.

The hook is set only for the duration of each reduction, so that the script may still register a hook.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rackline.adapters.context import AdapterContext
from rackline.adapters.patching import Wrapper, patch_attributes
from rackline.adapters.sharded_group import ShardedGroup
from rackline.adapters.sharded_parameter import ShardedParameter
from rackline.codecs import Layout, Parameter
from rackline.plan.sharded_cost import FSDP_GATHER_COUNT

MODULE_NAME = "torch.distributed.fsdp.fully_sharded_data_parallel"
SUPPORTED_STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP")
PADDING_KEY = -1


class Fsdp1Adapter:
    """Attaches to FSDP1 models, once `patch_module` has been called."""

    def __init__(self, context: AdapterContext) -> None:
        self._context = context
        self._groups: weakref.WeakKeyDictionary[Any, ShardedGroup | None] = weakref.WeakKeyDictionary()
        """The group of each root module. None if the module is not attached."""
        self._units: weakref.WeakKeyDictionary[Any, tuple[ShardedGroup, int, list[Layout]]] = (
            weakref.WeakKeyDictionary()
        )
        """Each FlatParamHandle's group, index and shard layouts."""

    def patch_module(self, module: Any) -> None:
        """Patch FSDP1's `module`. Raises AttributeError if a patched attribute is missing."""
        from torch.distributed.fsdp import _runtime_utils

        patch_attributes(
            [
                (module, "_root_pre_forward", self._begin_forward),
                (module, "_pre_forward_unshard", self._measure_wait),
                (_runtime_utils, "_pre_backward_hook", self._measure_wait),
                (_runtime_utils, "_post_backward_hook", self._measure_wait),
                (_runtime_utils, "_post_backward_final_callback", self._measure_wait),
                (_runtime_utils, "_reduce_grad", self._reduce_gradients),
            ]
        )

    def _begin_forward(self, original: Wrapper, state: Any, *arguments: Any) -> Any:
        inputs = original(state, *arguments)
        if state._is_root:
            if state not in self._groups:
                self._groups[state] = None
                with self._context.try_attach(f"torch {torch.__version__}"):
                    self._groups[state] = self._create_group(state)
            if group := self._groups[state]:
                with self._context.measure_wait(state.compute_device):
                    group.update_route()
        return inputs

    def _create_group(self, root: Any) -> ShardedGroup:
        self._context.check_world_size()
        for state in root._all_fsdp_states:
            if (
                state.sharding_strategy.name not in SUPPORTED_STRATEGIES
                or state.process_group is not root.process_group
            ):
                raise NotImplementedError(
                    "its FSDP1 modules are not all sharded over one group of several ranks"
                )
            if state._comm_hook:
                raise NotImplementedError("it has a communication hook of its own")
        if root.compute_device.type not in ("cpu", "cuda"):
            raise NotImplementedError("its model is not on the CPU or on one CUDA device")
        keys, units, layouts = itertools.count(), [], []
        for handle in root._all_handles:
            flat, dtype = handle.flat_param, handle._fwd_bwd_param_dtype
            parameters, shard_numel = list(_list_flat_parameters(flat, keys)), flat._sharded_size.numel()
            numel = sum(math.prod(shape) for _, shape in parameters)
            full_layout = Layout.from_parameters(
                [*parameters, Parameter(PADDING_KEY, (root.world_size * shard_numel - numel,))]
            )
            layouts.append(
                [
                    full_layout.slice(rank * shard_numel, (rank + 1) * shard_numel)
                    for rank in range(root.world_size)
                ]
            )
            units.append(
                [
                    ShardedParameter(
                        key, shape, math.ceil(math.prod(shape) / root.world_size), dtype, flat.requires_grad
                    )
                    for key, shape in parameters
                    if key != PADDING_KEY
                ]
            )
        agree_on_error_bound = functools.partial(
            self._context.optimizers.agree_on_error_bound,
            set(map(id, root.parameters())),
            root.process_group,
            root.compute_device,
        )
        group = ShardedGroup(
            self._context,
            "FSDP1",
            root.process_group,
            root.compute_device,
            units,
            FSDP_GATHER_COUNT,
            agree_on_error_bound,
        )
        for index, handle in enumerate(root._all_handles):
            self._units[handle] = group, index, layouts[index]
        weakref.finalize(root, group.close)
        group.report_status()
        return group

    def _measure_wait(self, original: Wrapper, state: Any, *arguments: Any) -> Any:
        with self._context.measure_wait(state.compute_device):
            return original(state, *arguments)

    def _reduce_gradients(self, original: Wrapper, state: Any, handle: Any) -> None:
        if handle in self._units and state._comm_hook is None:
            group, index, layouts = self._units[handle]
            group.has_reduced = True

            def reduce_scatter(_: object, gradients: Tensor, output: Tensor) -> None:
                weight = 1 / (state._gradient_predivide_factor * state._gradient_postdivide_factor)
                group.reduce_scatter(output, gradients, layouts, weight, index).wait()

            if not group.is_native:
                state._comm_hook = reduce_scatter
                try:
                    original(state, handle)
                finally:
                    state._comm_hook = None
                return
        original(state, handle)


def _list_flat_parameters(flat: Any, keys: Iterator[int]) -> Iterator[Parameter]:
    """Yield the parts of the FlatParameter `flat`, with the padding that aligns them."""
    shapes = iter(flat._shapes)
    for numel, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=True):
        yield Parameter(PADDING_KEY, (numel,)) if is_padding else Parameter(next(keys), tuple(next(shapes)))
