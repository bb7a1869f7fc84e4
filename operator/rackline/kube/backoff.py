"""Exponential backoff for requeues and reconnections."""

from dataclasses import dataclass

_MAX_EXPONENT = 64
"""The exponent limit, which prevents a float overflow at any retry count."""


@dataclass(frozen=True, slots=True)
class ExponentialBackoff:
    """A delay that starts at `initial_seconds` and is multiplied by `factor`, up to `max_seconds`."""

    initial_seconds: float
    max_seconds: float
    factor: float = 2.0

    def get_delay(self, retry_count: int) -> float:
        """Return the seconds to wait after `retry_count` previous retries."""
        return min(self.initial_seconds * self.factor ** min(retry_count, _MAX_EXPONENT), self.max_seconds)
