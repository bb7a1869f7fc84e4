"""The base class of the adapters for each ZeRO stage.

DeepSpeed sends norms and overflow flags through the same functions as gradients. So a collective is replaced
only for the duration of a method that reduces gradients or gathers weights, and only if the sizes match.
"""

import math
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor

from rackline.adapters.context import AdapterContext
from rackline.adapters.patching import Wrapper, patch_attributes
from rackline.adapters.sharded_group import ShardedGroup
from rackline.adapters.sharded_parameter import ShardedParameter
from rackline.codecs.precision import get_error_bound
from rackline.sync import Bucket, Parameter

WEIGHT_UNIT_COUNT = 16
"""The approximate number of weight units. They are updated separately, to overlap the forward pass."""
MIN_UNIT_NUMEL = 2**19


class ZeroEngineState(ABC):
    """The state of one ZeRO engine, which it references weakly.

    Raises NotImplementedError, with the cause, if it cannot attach.
    """

    def __init__(self, engine: Any, context: AdapterContext, process_group: Any, gather_count: int) -> None:
        self._context, self._optimizer = context, weakref.proxy(engine.optimizer)
        self._process_group, self._device = process_group, engine.device
        self._world_size = dist.get_world_size(self._process_group)
        if self._world_size == 1:
            raise NotImplementedError("there is only one rank in its data-parallel group")
        if engine.has_moe_layers:
            raise NotImplementedError("its DeepSpeed model has expert-parallel layers")
        if self._device.type not in ("cpu", "cuda"):
            raise NotImplementedError("its model is not on the CPU or on one CUDA device")
        self._applied_step_count = self._bucket_count = 0
        self._reduced_ids: set[int] = set()
        """The ids of the parameters reduced in this backward pass. A repeated id begins the next pass."""
        self._parameter_by_id = {
            id(tensor): self._describe_parameter(key, tensor)
            for key, tensor in enumerate(engine.module.parameters())
        }
        error_bound = get_error_bound([type(engine.optimizer.optimizer).__name__])
        patch_attributes(
            [(engine, "_take_model_step", self._run_optimizer_step), *self._list_wrappers(engine)]
        )
        self.group = ShardedGroup(
            context,
            f"ZeRO-{int(engine.zero_optimization_stage())}",
            self._process_group,
            self._device,
            _split_into_units(list(self._parameter_by_id.values())),
            gather_count,
            lambda: error_bound,
        )
        self.group.report_status()
        # DeepSpeed steps the inner optimizer once for each parameter group.
        context.stop_counting_optimizer_steps()

    def close(self) -> None:
        """Release the threads and buffers."""
        self.group.close()
        self._process_group = None

    @abstractmethod
    def _describe_parameter(self, key: int, tensor: Any) -> ShardedParameter: ...

    @abstractmethod
    def _list_wrappers(self, engine: Any) -> list[tuple[Any, str, Wrapper]]: ...

    @abstractmethod
    def _observe_step(self) -> AbstractContextManager[None]: ...

    def _run_optimizer_step(self, original: Wrapper, *arguments: Any, **keywords: Any) -> None:
        with self._observe_step():
            original(*arguments, **keywords)
        self._reset_buckets()
        if not self._optimizer.overflow:
            self._applied_step_count += 1
        # With several parameter groups, the first step would be mistaken for the script's peak memory.
        if self._applied_step_count > 1:
            with self._context.measure_wait(self._device):
                self.group.update_route()
        self._context.record_step()

    def _list_parameters(self, tensors: Sequence[Any]) -> list[ShardedParameter]:
        """Return the ShardedParameters of `tensors`, or an empty list if one is not in the module."""
        if all(id(tensor) in self._parameter_by_id for tensor in tensors):
            return [self._parameter_by_id[id(tensor)] for tensor in tensors]
        return []

    def _can_replace(self, group: Any) -> bool:
        return group is self._process_group and not self.group.is_native

    def _begin_bucket(self, tensors: Sequence[Any]) -> int:
        """Return the index, within the backward pass, of the bucket of the gradients of `tensors`.

        Each index has its own residuals, so the micro-batches of a step must share their indexes.
        """
        self.group.has_reduced = True
        if not self._reduced_ids.isdisjoint(map(id, tensors)):
            self._reset_buckets()
        self._reduced_ids.update(map(id, tensors))
        self._bucket_count += 1
        return self._bucket_count - 1

    def _reset_buckets(self) -> None:
        self._reduced_ids.clear()
        self._bucket_count = 0

    def _replace_all_reduce(self, tensors: Sequence[Any]) -> AbstractContextManager[None]:
        """Return a context in which an all-reduce of the concatenated gradients of `tensors` is replaced."""
        parameters = tuple(Parameter(entry.key, entry.shape) for entry in self._list_parameters(tensors))
        numel = sum(math.prod(parameter.shape) for parameter in parameters)
        index = self._begin_bucket(tensors)

        def all_reduce(original: Wrapper, tensor: Tensor, *arguments: Any, **keywords: Any) -> Any:
            is_default_sum = not arguments and keywords.keys() == {"group"}
            if not (is_default_sum and self._can_replace(keywords["group"]) and tensor.shape == (numel,)):
                return original(tensor, *arguments, **keywords)
            self.group.all_reduce(Bucket(tensor.detach(), parameters, index, is_last=False), 1).wait()
            return None

        return self._replace_collective("all_reduce", all_reduce)

    @contextmanager
    def _replace_collective(self, name: str, replacement: Wrapper) -> Iterator[None]:
        """Patch `deepspeed.comm.<name>` to call and time `replacement(original, ...)` in this context."""
        module = sys.modules["deepspeed.comm"]
        original: Callable[..., Any] = getattr(module, name)

        def run_collective(*arguments: Any, **keywords: Any) -> Any:
            with self._context.measure_wait(self._device):
                return replacement(original, *arguments, **keywords)

        setattr(module, name, run_collective)
        try:
            yield
        finally:
            setattr(module, name, original)


def _split_into_units(parameters: Sequence[ShardedParameter]) -> list[list[ShardedParameter]]:
    numels = [math.prod(parameter.shape) for parameter in parameters]
    unit_numel = max(MIN_UNIT_NUMEL, sum(numels) // WEIGHT_UNIT_COUNT)
    units: dict[int, list[ShardedParameter]] = {}
    offset = 0
    for parameter, numel in zip(parameters, numels, strict=True):
        units.setdefault(offset // unit_numel, []).append(parameter)
        offset += numel
    return list(units.values())
