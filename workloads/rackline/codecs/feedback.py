"""Error feedback: the compression error of one step is added to the input of later steps."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from rackline.codecs.base import Compressor, FeedbackState, zero_if_not_finite
from rackline.codecs.layout import Block

ERROR_SAMPLING_INTERVAL = 4
"""The number of calls between error measurements, each of which costs three passes over the values."""


class ErrorFeedback:
    """The residual of one stream of values. A range that is compressed twice a step needs two instances."""

    def __init__(self, compressor: Compressor) -> None:
        self._compressor = compressor
        self._state: FeedbackState | None = None
        self._call_count = 0

    @property
    def compressor(self) -> Compressor:
        """The current compressor.

        Assigning a compressor with the same `numel` keeps the residual and resets `error_statistics`.
        """
        return self._compressor

    @compressor.setter
    def compressor(self, compressor: Compressor) -> None:
        if compressor.layout.numel != self._compressor.layout.numel:
            raise ValueError(
                f"cannot replace a compressor of {self._compressor.layout.numel} values "
                f"by one of {compressor.layout.numel}"
            )
        self._compressor = compressor
        self.reset_error_statistics()

    @property
    def error_statistics(self) -> Tensor:
        """Each block's (squared quantization error, squared input norm): float32 [block_count, 2].

        They are summed on the device over a sample of the calls since `reset_error_statistics`, including
        the first. They are zero for exact blocks, and for codecs that do not quantize.
        """
        return self._compressor.get_error_statistics(self._state)

    def reset_error_statistics(self) -> None:
        """Start a new measurement of `error_statistics`."""
        self._call_count = 0
        if self._state:
            self._state.statistics = None

    @property
    def residual(self) -> Tensor | None:
        """The unsent error as float32 in layout order. None before first use, or if the codec needs none."""
        return self._state.residual if self._state else None

    def compress(self, values: Tensor, out: Tensor | None = None, *, weight: float = 1.0) -> Tensor:
        """Return the payload of `weight * values` plus feedback, in `out` if given. `values` is unchanged."""
        return self.compressor.compress(values, out, weight=weight, state=self.begin_compression())

    def begin_compression(self) -> FeedbackState | None:
        """Count a call of the compressor, and return the state to pass to it, if it needs one."""
        if not self.compressor.needs_error_feedback:
            return None
        state = self._ensure_state()
        state.should_measure_error = self._call_count % ERROR_SAMPLING_INTERVAL == 0
        self._call_count += 1
        return state

    def ensure_residual(self) -> Tensor:
        """Return the residual, allocating it if necessary, even for a codec without error feedback."""
        return self._ensure_state().residual

    def flush_residual(self, out: Tensor) -> None:
        """Add the residual to `out`, which has the compressor's layout, and zero it."""
        if self._state:
            out.add_(self._state.residual)
            self._state.residual.zero_()

    def state_dict(self) -> dict[tuple[int, int], Tensor]:
        """Return views of the residual, by (parameter key, offset in the parameter)."""
        if self._state is None:
            return {}
        return {(block.key, block.start): residual for block, residual in self._split_residual()}

    def _ensure_state(self) -> FeedbackState:
        if self._state is None:
            numel, device = self.compressor.layout.numel, self.compressor.device
            self._state = FeedbackState(torch.zeros(numel, dtype=torch.float32, device=device))
        return self._state

    def _split_residual(self) -> Iterator[tuple[Block, Tensor]]:
        blocks = self.compressor.layout.blocks
        residuals = self.ensure_residual().split_with_sizes([block.length for block in blocks])
        return zip(blocks, residuals, strict=True)


def reset_residuals_on_overflow(feedbacks: Iterable[ErrorFeedback], results: Iterable[Tensor]) -> None:
    """Zero every residual if any of a step's `results` holds an Inf or NaN. Call it between steps.

    The script skips that step and lowers its loss scale. The residuals belong to discarded gradients at
    the old scale, and may be very large even in chunks that stayed finite.
    """
    residuals = [feedback.residual for feedback in feedbacks if feedback.residual is not None]
    if residuals and (sums := [result.sum(dtype=torch.float32) for result in results]):
        zero_if_not_finite(residuals, torch.stack(sums).sum())
