"""The precisions of the quantizing codecs, and how `adaptive` selects one for each parameter.

A precision is a number of quantization levels. An error is relative: the norm of the quantization error
divided by the norm of the input. Independent roundings add in squares, so a route that rounds a value
`rounding_count` times in succession has `sqrt(rounding_count)` times the error of one rounding.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

WORD_BITS = 16


@dataclass(frozen=True)
class Quantizer:
    """Uniform levels around zero. Their spacing follows the magnitudes in each row.

    It is `max(spacing_per_mean * mean magnitude, largest magnitude / max_magnitude)`.
    """

    level_count: int
    values_per_word: int
    spacing_per_mean: float
    """The spacing, in mean magnitudes, that approximately minimizes the error for a normal distribution."""
    max_magnitude: float
    """The largest magnitude, in level spacings. It widens the spacing of a heavy-tailed or sparse row, to
    limit clipping."""
    nominal_error: float
    """The error on normally distributed values."""
    gain: float = 1.0
    """The value of level 1, in level spacings."""

    @property
    def max_level(self) -> int:
        return self.level_count // 2

    @property
    def bits_per_value(self) -> float:
        return WORD_BITS / self.values_per_word


QUANTIZERS = {
    quantizer.level_count: quantizer
    for quantizer in (
        # With 3 levels, the least-error gain sends 81% of the gradient and the rest late, and that lag
        # makes momentum oscillate. This gain sends 110%, because values below the threshold still lag.
        Quantizer(3, 10, 1.53, 3.0, 0.55, gain=1.36),
        Quantizer(5, 6, 1.05, 3.5, 0.29),
        Quantizer(9, 5, 0.67, 5.5, 0.175),
        Quantizer(15, 4, 0.42, 8.5, 0.112),
        Quantizer(39, 3, 0.1, 19.5, 0.046),
        Quantizer(255, 2, 0.0, 127.0, 0.007),
    )
}
PRECISIONS = tuple(QUANTIZERS)
MAX_PRECISION = PRECISIONS[-1]

ELEMENTWISE_OPTIMIZERS = frozenset({"SGD", "FusedSGD", "Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam"})
ELEMENTWISE_ERROR_BOUND = 0.25
STRICT_ERROR_BOUND = 0.09
"""The error bound for unknown optimizers and for Muon, which amplifies the error in small singular
directions."""
DECREASE_THRESHOLD = 0.85
"""A precision is lowered only if its error would be under this fraction of the bound, to avoid flapping."""


def get_error_bound(optimizer_class_names: Iterable[str]) -> float:
    """Return the relative error that all the named optimizers tolerate. It is strictest if none is named."""
    names = set(optimizer_class_names)
    return ELEMENTWISE_ERROR_BOUND if names and names <= ELEMENTWISE_OPTIMIZERS else STRICT_ERROR_BOUND


def get_initial_precision(error_bound: float, rounding_count: int) -> int:
    """Return the lowest precision whose nominal error over `rounding_count` roundings meets `error_bound`."""
    return _get_lowest_precision(error_bound / math.sqrt(max(rounding_count, 1)))


def get_relative_error(statistics: Iterable[Sequence[float]], rounding_count: int) -> float | None:
    """Return the route's error from (squared error, squared norm) pairs, or None if none is usable."""
    usable = [pair for pair in statistics if math.isfinite(sum(pair)) and pair[1] > 0]
    if not usable:
        return None
    squared_error, squared_norm = map(sum, zip(*usable, strict=True))
    return math.sqrt(max(rounding_count, 1) * squared_error / squared_norm)


def select_precisions(
    precisions: Mapping[int, int],
    statistics: Mapping[int, Sequence[float]],
    error_bound: float,
    rounding_count: int,
) -> dict[int, int]:
    """Return the next precision for each parameter key of `precisions`.

    `statistics` holds each key's (squared error, squared norm), measured at `precisions` and summed over
    ranks and roundings. A precision rises if the route's error exceeds `error_bound`, and falls if it is
    under the threshold, but never below `get_initial_precision`. A key without usable statistics (unused,
    exact or overflowed) keeps its precision.
    """
    min_precision = get_initial_precision(error_bound, rounding_count)
    selected = {}
    for key, precision in precisions.items():
        error = get_relative_error([statistics.get(key, (0, 0))], rounding_count)
        if error:
            nominal_bound = error_bound * QUANTIZERS[precision].nominal_error / error
            if error > error_bound:
                precision = _get_lowest_precision(nominal_bound)
            else:
                precision = min(precision, _get_lowest_precision(DECREASE_THRESHOLD * nominal_bound))
        selected[key] = max(precision, min_precision)
    return selected


def _get_lowest_precision(max_nominal_error: float) -> int:
    sufficient = (
        precision for precision in PRECISIONS if QUANTIZERS[precision].nominal_error <= max_nominal_error
    )
    return next(sufficient, MAX_PRECISION)
