"""Validates and bounds the data that pods report, which users' code controls."""

from dataclasses import replace
from itertools import islice

import orjson

from rackline.plan import Progress

MAX_PROGRESS_BYTES = 128 * 1024

_MAX_INT64 = 2**63 - 1
_MAX_EXIT_CODE = 255
_MAX_TIMESTAMP = 2**33
_MAX_LEVELS = 16
_MAX_RANKS = 256
_MAX_SAMPLES = 256
_MAX_STACK_DEPTH, _MAX_FRAME_LENGTH = 20, 200


def truncate_text(text: str, max_length: int = 600) -> str:
    """Return `text`, shortened to `max_length` characters with a final ellipsis if it is longer."""
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def read_progress(text: str | bytes, *, with_history: bool = True) -> Progress | None:
    """Parse `text` as a Progress of bounded size. Return None if it is invalid or a value is out of range."""
    try:
        data = orjson.loads(text)  # Unlike json, orjson rejects NaN and invalid Unicode.
        progress = Progress.from_dict(data if with_history else {**data, "history": []})
    except ValueError, TypeError:
        return None
    values = [
        progress.step,
        progress.step_seconds or 0,
        progress.network_wait or 0,
        progress.resumed_step or 0,
        *(count for level in progress.traffic for count in (level.raw_bytes, level.sent_bytes)),
    ]
    if "token" not in data or not all(0 <= value <= _MAX_INT64 for value in values):
        return None
    times = (progress.first_step_at or 0, progress.last_step_at or 0)
    if not (0 <= progress.exit_code <= _MAX_EXIT_CODE and 0 <= min(times) <= max(times) <= _MAX_TIMESTAMP):
        return None
    ranks = tuple(
        replace(
            rank,
            stack=tuple(truncate_text(frame, _MAX_FRAME_LENGTH) for frame in rank.stack[-_MAX_STACK_DEPTH:]),
        )
        if rank.stack
        else rank
        for rank in progress.ranks[:_MAX_RANKS]
    )
    measurements = progress.measurements
    if measurements:
        measurements = replace(
            measurements, bandwidths=dict(islice(measurements.bandwidths.items(), _MAX_LEVELS))
        )
    return replace(
        progress,
        measurements=measurements,
        reason=truncate_text(progress.reason),
        state_message=truncate_text(progress.state_message),
        traffic=progress.traffic[:_MAX_LEVELS],
        ranks=ranks,
        history=progress.history[-_MAX_SAMPLES:],
    )
