"""Patches FSDP2, so that each model gets an `FsdpModelState` at its first forward pass.

The collectives are substituted in each call, and not through `set_custom_all_gather` and related methods. So
nothing is stored on the model, and the script may still set custom collectives.
"""

import functools
from typing import Any
from weakref import WeakKeyDictionary, finalize

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from rackline.adapters.context import AdapterContext
from rackline.adapters.fsdp_model import FsdpModelState
from rackline.adapters.fsdp_unit import FsdpUnit
from rackline.adapters.patching import Wrapper, patch_attributes

MODULE_NAME = "torch.distributed.fsdp._fully_shard._fsdp_state"


class FsdpAdapter:
    """Attaches to FSDP2 models, once `patch_module` has been called."""

    def __init__(self, context: AdapterContext) -> None:
        self._context = context
        self.models: WeakKeyDictionary[Any, FsdpModelState | None] = WeakKeyDictionary()
        """Each model's state, keyed by its FSDPStateContext. None if the model is not attached."""
        self._units: WeakKeyDictionary[Any, FsdpUnit] = WeakKeyDictionary()
        """The unit of each FSDPParam."""
        self._has_optimizer_hooks = False

    def patch_module(self, state_module: Any) -> None:
        """Patch FSDP2's `state_module`. Raises AttributeError if a patched attribute is missing."""
        from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group

        state, param_group = state_module.FSDPState, state_module.FSDPParamGroup
        self._default_all_gather = _fsdp_collectives.DefaultAllGather
        self._default_reduce_scatter = _fsdp_collectives.DefaultReduceScatter
        self._default_all_reduce = getattr(_fsdp_collectives, "DefaultAllReduce", None)
        wrappers: list[tuple[Any, str, Wrapper]] = [
            (state, "_root_pre_forward", self._begin_forward),
            (state, "_root_post_backward_final_callback", self._end_backward),
            (param_group, "unshard", self._measure_wait),
            (param_group, "wait_for_unshard", self._measure_wait),
            (param_group, "post_backward", self._measure_wait),
            (_fsdp_param_group, "foreach_all_gather", self._all_gather),
            (_fsdp_param_group, "foreach_reduce", self._reduce_gradients),
        ]
        patch_attributes(wrappers)

    def _begin_forward(self, original: Wrapper, state: Any, *arguments: Any, **keywords: Any) -> Any:
        state._lazy_init()
        shared_state = state._state_ctx
        if shared_state not in self.models:
            self.models[shared_state] = None
            with self._context.try_attach(f"torch {torch.__version__}"):
                self.models[shared_state] = self._attach_model(shared_state)
        model = self.models[shared_state]
        if model and shared_state.iter_forward_root is None and state._is_root:
            # It precedes the original, which orders FSDP's streams after the current one.
            model.begin_forward(is_training=state._modules[0].training)
        return original(state, *arguments, **keywords)

    def _attach_model(self, shared_state: Any) -> FsdpModelState:
        model = FsdpModelState(shared_state, self._context, self._is_default_collective)
        self._units.update(model.list_units_by_parameter(shared_state))
        finalize(shared_state, model.close)
        if not self._has_optimizer_hooks:
            self._has_optimizer_hooks = True
            self._context.optimizers.observe_compiled_steps()
            register_optimizer_step_pre_hook(self._begin_optimizer_step)
            register_optimizer_step_post_hook(self._end_optimizer_step)
        return model

    def _is_default_collective(self, collective: object) -> bool:
        return type(collective) in (
            self._default_all_gather,
            self._default_reduce_scatter,
            self._default_all_reduce,
        )

    @torch._disable_dynamo
    def _begin_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        # The list holds the keys, so that no model is collected during the loop.
        for _shared_state, model in list(self.models.items()):
            if model:
                model.begin_optimizer_step(optimizer)

    @torch._disable_dynamo
    def _end_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        for _shared_state, model in list(self.models.items()):
            if model:
                model.end_optimizer_step(optimizer)

    def _end_backward(self, original: Wrapper, state: Any) -> None:
        with self._context.measure_wait(state._device):
            original(state)
            if model := self.models.get(state._state_ctx):
                model.end_backward()

    def _measure_wait(self, original: Wrapper, param_group: Any, *arguments: Any, **keywords: Any) -> Any:
        with self._context.measure_wait(param_group.device):
            return original(param_group, *arguments, **keywords)

    def _all_gather(self, original: Wrapper, fsdp_params: list[Any], *arguments: Any, **keywords: Any) -> Any:
        if not (unit := self._units.get(fsdp_params[0])):
            return original(fsdp_params, *arguments, **keywords)
        replacements = {self._default_all_gather: unit.all_gather}
        return _call_with_collectives(original, replacements, fsdp_params, *arguments, **keywords)

    def _reduce_gradients(
        self, original: Wrapper, fsdp_params: list[Any], *arguments: Any, **keywords: Any
    ) -> Any:
        if not (unit := self._units.get(fsdp_params[0])):
            return original(fsdp_params, *arguments, **keywords)
        replacements = {
            self._default_reduce_scatter: unit.reduce_scatter,
            self._default_all_reduce: unit.all_reduce,
        }
        with unit.reduce_gradients(fsdp_params):
            return _call_with_collectives(original, replacements, fsdp_params, *arguments, **keywords)


class _SubstituteCollective:
    """An implementation of FSDP's `Comm` that calls `replacement`, with `default` as the first argument."""

    def __init__(self, default: Any, replacement: Wrapper) -> None:
        self.allocate = default.allocate
        self._call = functools.partial(replacement, default)

    def __call__(self, **keywords: Any) -> Any:
        return self._call(**keywords)


def _call_with_collectives(
    original: Wrapper, replacements: dict[Any, Any], *arguments: Any, **keywords: Any
) -> Any:
    """Call `original`, with a substitute for each argument whose type is a key of `replacements`."""

    def substitute_argument(argument: Any) -> Any:
        replacement = replacements.get(type(argument))
        return _SubstituteCollective(argument, replacement) if replacement else argument

    return original(
        *map(substitute_argument, arguments),
        **{name: substitute_argument(value) for name, value in keywords.items()},
    )
