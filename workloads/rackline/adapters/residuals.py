"""Saves and restores the error-feedback residuals of a process's Communicators."""

import functools
import weakref
from typing import Any

from rackline.sync import Communicator


class ResidualRegistry:
    """Identifies a Communicator by its creation order relative to the last `load_state_dict`.

    That order is stable across restarts, even if the script skips an earlier phase.
    """

    def __init__(self) -> None:
        self._communicators: list[weakref.ref[Communicator]] = []
        self._first_index = 0
        self._pending_states: dict[int, dict[str, Any]] = {}

    def register_communicator(self, communicator: Communicator) -> None:
        """Add a new `communicator`, and load any state that is pending for it."""
        if state := self._pending_states.pop(self._first_index + len(self._communicators), None):
            communicator.load_state_dict(state)
        self._communicators.append(weakref.ref(communicator))

    def state_dict(self) -> dict[int, dict[str, Any]]:
        """Return each Communicator's state. Call it between steps."""
        # Discard states that no Communicator loaded in the first step: they are stale.
        self._pending_states = {}
        communicators = enumerate((reference() for reference in self._communicators), self._first_index)
        return {index: communicator.state_dict() for index, communicator in communicators if communicator}

    def load_state_dict(self, state_dict: dict[int, dict[str, Any]]) -> None:
        """Load `state_dict` into the Communicators, including those that the next step creates."""
        self._pending_states, self._first_index = dict(state_dict), -len(self._communicators)
        for index, reference in enumerate(self._communicators, self._first_index):
            state, communicator = self._pending_states.pop(index, None), reference()
            if state and communicator:
                communicator.load_state_dict(state)


@functools.cache
def get_residual_registry() -> ResidualRegistry:
    """Return this process's ResidualRegistry."""
    return ResidualRegistry()
