"""Patches DistributedDataParallel, so that each model gets a `DdpModelState` when it is first trained.

By then the script has registered any hook of its own. Nothing here waits for other ranks during a forward
pass, since a script may run one on a single rank: the runtime communicates only where DDP reduces gradients.
"""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from rackline.adapters.context import AdapterContext
from rackline.adapters.ddp_buckets import list_trainable_ids
from rackline.adapters.ddp_model import DdpModelState
from rackline.adapters.ddp_reductions import create_observed_engine, is_in_backward
from rackline.adapters.gradient_order import get_gradient_order_registry
from rackline.adapters.staleness import StalenessTracker
from rackline.plan import Plan


class DdpAdapter:
    """Patches DistributedDataParallel.

    Raises AttributeError, and patches nothing, if this torch release lacks a method that it wraps.
    """

    def __init__(self, context: AdapterContext) -> None:
        self._context = context
        self._staleness = StalenessTracker()
        self.models: WeakKeyDictionary[DistributedDataParallel, DdpModelState | None] = WeakKeyDictionary()
        """Each model's state, or None if it is unsupported. Scripts copy and pickle models, so it is not
        stored on them."""
        self._initial_trainable_ids: WeakKeyDictionary[DistributedDataParallel, list[int]] = (
            WeakKeyDictionary()
        )
        """Each model's trainable parameter ids. Models are in construction order, which is identical on all
        ranks, unlike the order of first use."""
        self._states: list[tuple[ref[DistributedDataParallel], DdpModelState]] = []
        """The states of the supported models in that order. Every backward pass iterates over it, which
        is several times cheaper than over a weak dictionary. It is replaced, never modified."""
        self._notify_join_context = staticmethod(self._wrap_notify_join(Join.notify_join_context))
        self._engine = create_observed_engine(self._begin_backward, self._end_backward)
        ddp: Any = DistributedDataParallel
        prepare_for_backward = self._wrap_prepare_for_backward(dist.Reducer.prepare_for_backward)
        wrappers = [
            (ddp, "__init__", self._wrap_init(ddp.__init__)),
            (ddp, "__setstate__", self._wrap_setstate(ddp.__setstate__)),
            (ddp, "forward", self._wrap_forward(ddp.forward)),
            (ddp, "join_hook", self._wrap_join_hook(ddp.join_hook)),
            (ddp, "register_comm_hook", self._wrap_register_comm_hook(ddp.register_comm_hook)),
            (dist.Reducer, "prepare_for_backward", prepare_for_backward),
        ]
        if hasattr(ddp, "finalize_backward"):  # Older releases always finalize within the backward pass.
            wrappers.append((ddp, "finalize_backward", self._wrap_finalize_backward(ddp.finalize_backward)))
        for owner, name, wrapper in wrappers:
            setattr(owner, name, wrapper)

    def _call_state_method(
        self, model: DistributedDataParallel, call: Callable[[DdpModelState], None]
    ) -> None:
        """Run `call` on the state of `model`.

        If a private torch attribute is missing, leave the model unattached.
        """
        try:
            if model not in self.models:
                trainable_ids = self._initial_trainable_ids.setdefault(model, list_trainable_ids(model))
                new_state = self.models[model] = DdpModelState(
                    model, self._context, self._staleness, trainable_ids
                )
                self._rebuild_state_list()
                get_gradient_order_registry().record_order(model, new_state.plan)
                # Install the engine lazily, so that a script without DDP keeps the default engine.
                torch.autograd.Variable._execution_engine = self._engine
            if state := self.models[model]:
                call(state)
        except (AttributeError, KeyError, TypeError) as error:
            self.models[model] = None
            self._rebuild_state_list()
            self._context.report_not_attached(
                f"the runtime does not support torch {torch.__version__} ({error})"
            )

    def _attach_model(self, model: DistributedDataParallel) -> Plan | None:
        """Create the state of `model` before its first forward pass, and return its Plan."""
        self._call_state_method(model, lambda state: None)
        state = self.models[model]
        return state.plan if state else None

    def _rebuild_state_list(self) -> None:
        self._states = [
            (ref(model, self._remove_collected_states), state)
            for model in list(self._initial_trainable_ids)
            if (state := self.models.get(model))
        ]

    def _remove_collected_states(self, _: object) -> None:
        self._states = [(model_ref, state) for model_ref, state in self._states if model_ref() is not None]

    @torch._disable_dynamo
    def _begin_backward(self) -> None:
        for _, state in self._states:
            if state.reductions:
                state.reductions.begin_backward()

    @torch._disable_dynamo
    def _end_backward(self) -> None:
        for model_ref, state in self._states:
            if (model := model_ref()) is not None:
                state.end_backward(model)

    def _wrap_init(self, original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def init(model: DistributedDataParallel, /, *arguments: Any, **keywords: Any) -> None:
            original(model, *arguments, **keywords)
            self._initial_trainable_ids[model] = list_trainable_ids(model)
            get_gradient_order_registry().register_model(model, self._attach_model)

        return init

    def _wrap_setstate(self, original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def set_state(model: DistributedDataParallel, state: object) -> None:
            original(model, state)
            self._initial_trainable_ids[model] = list_trainable_ids(model)

        return set_state

    def _wrap_forward(self, original: Callable[..., Any]) -> Callable[..., Any]:
        # `torch.compiler.disable` would import dynamo, for a second or more, in every process.
        @torch._disable_dynamo
        def run_pre_forward(model: DistributedDataParallel, inputs: object) -> None:
            self._call_state_method(model, lambda state: state.begin_forward(model, inputs))

        def forward(model: DistributedDataParallel, /, *inputs: Any, **keywords: Any) -> Any:
            if torch.is_grad_enabled():
                run_pre_forward(model, (inputs, keywords))
            return original(model, *inputs, **keywords)

        return functools.wraps(original)(torch._disable_dynamo(forward, recursive=False))

    def _wrap_prepare_for_backward(self, original: Callable[..., None]) -> Callable[..., None]:
        # DDP calls it after a forward pass outside `no_sync`. Lightning's manual optimization calls it too.
        def prepare_for_backward(reducer: object, /, *arguments: Any, **keywords: Any) -> None:
            original(reducer, *arguments, **keywords)
            for model_ref, state in self._states:
                if state.reductions and (model := model_ref()) is not None and model.reducer is reducer:
                    state.reductions.expect_reduction()

        untraced: Callable[..., None] = torch._disable_dynamo(prepare_for_backward)
        return untraced

    def _wrap_finalize_backward(self, original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def finalize_backward(model: DistributedDataParallel) -> None:
            original(model)
            if not is_in_backward() and (state := self.models.get(model)):
                state.end_backward(model)

        untraced: Callable[..., None] = torch._disable_dynamo(finalize_backward)
        return untraced

    def _wrap_join_hook(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def join_hook(model: DistributedDataParallel, **keywords: Any) -> Any:
            # DDP calls it in every forward pass, so only a script that uses `join()` pays for the wrapper.
            Join.notify_join_context = self._notify_join_context  # type: ignore[assignment]
            # A rank without inputs participates in every exchange but never runs a forward pass.
            self._call_state_method(model, lambda state: state.enter_join(model))
            return original(model, **keywords)

        return join_hook

    def _wrap_notify_join(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @torch._disable_dynamo
        def notify_join_context(joinable: Any) -> Any:
            active_count = original(joinable)
            state = self.models.get(joinable) if isinstance(joinable, DistributedDataParallel) else None
            if state:
                state.set_active_rank_count(joinable, active_count)
            return active_count

        return notify_join_context

    def _wrap_register_comm_hook(self, original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def register_comm_hook(model: DistributedDataParallel, state: object, hook: Any) -> None:
            model_state = self.models.get(model)
            if model_state and model_state.hook:
                model._check_comm_hook(hook)
                model_state.hook.user_hook = functools.partial(hook, state)
            else:
                original(model, state, hook)
            if model_state:
                model_state.delegate_to_user_hook()

        return register_comm_hook
