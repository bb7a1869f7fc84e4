"""Patches DeepSpeed, so that each engine's ZeRO collectives use the Plan's route."""

import functools
from collections.abc import Callable
from typing import Any
from weakref import finalize

from rackline.adapters.context import AdapterContext
from rackline.adapters.deepspeed_engine import ZeroEngineState
from rackline.adapters.deepspeed_stage3 import Stage3EngineState
from rackline.adapters.deepspeed_stage12 import Stage12EngineState

MODULE_NAME = "deepspeed.runtime.engine"
STATE_CLASSES: dict[str, Callable[[Any, AdapterContext], ZeroEngineState]] = {
    "DeepSpeedZeroOptimizer": Stage12EngineState,
    "DeepSpeedZeroOptimizer_Stage3": Stage3EngineState,
}
"""The state class for each optimizer class name. A subclass may communicate differently."""


class DeepSpeedAdapter:
    """Attaches to DeepSpeed engines, once `patch_module` has been called."""

    def __init__(self, context: AdapterContext) -> None:
        self._context = context

    def patch_module(self, engine_module: Any) -> None:
        """Patch `engine_module`, so that each new DeepSpeedEngine is attached."""
        original = engine_module.DeepSpeedEngine.__init__

        @functools.wraps(original)
        def init(engine: Any, /, *arguments: Any, **keywords: Any) -> None:
            original(engine, *arguments, **keywords)
            self._attach_engine(engine)

        engine_module.DeepSpeedEngine.__init__ = init

    def _attach_engine(self, engine: Any) -> None:
        with self._context.try_attach("this release of DeepSpeed"):
            self._context.check_world_size()
            if (name := type(engine.optimizer).__name__) not in STATE_CLASSES:
                raise NotImplementedError(f"its DeepSpeed optimizer is {name}, not that of ZeRO-1, 2 or 3")
            finalize(engine, STATE_CLASSES[name](engine, self._context).close)
