"""Polling for asynchronous conditions."""

import time
from collections.abc import Callable


def wait_until[T](
    predicate: Callable[[], T | None],
    description: str | Callable[[], str] = "a condition",
    timeout: float = 60,
    interval: float = 0.1,
) -> T:
    """Poll `predicate` every `interval` seconds, and return its first truthy result.

    Raises TimeoutError after `timeout` seconds. `description` names the condition in that error, and may be a
    function that reports the last state.
    """
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        if time.monotonic() > deadline:
            condition = description() if callable(description) else description
            raise TimeoutError(f"timed out after {timeout:g} s waiting for {condition}")
        time.sleep(interval)
    return value
