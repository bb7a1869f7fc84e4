"""State of a strategy that must outlive any one model or route, such as connections to helper processes."""

import functools
from typing import Any, TypeVar

_State = TypeVar("_State")


class ProcessState:
    """Holds one instance of each state class. Strategies access it through their `CommContext`."""

    def __init__(self) -> None:
        self._instances: dict[type, Any] = {}

    def get_instance(self, state_class: type[_State]) -> _State:
        """Return the instance of `state_class`, which the first call constructs with no arguments."""
        if state_class not in self._instances:
            self._instances[state_class] = state_class()
        instance: _State = self._instances[state_class]
        return instance


@functools.cache
def get_process_state() -> ProcessState:
    """Return the default state, which objects that a script constructs itself also use."""
    return ProcessState()
