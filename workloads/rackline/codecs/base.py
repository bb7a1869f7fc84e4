"""The compressor interface."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rackline.codecs.layout import Layout

PAYLOAD_ALIGNMENT = 4
FLOAT16_MAX = 65504.0
VALUE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclass
class FeedbackState:
    """The state of one stream of values. `ErrorFeedback` owns it and a compressor updates it."""

    residual: Tensor
    """The compression error that has not been sent yet: float32, in layout order."""
    statistics: Tensor | None = None
    """Accumulated squared errors and squared norms, in a format that the compressor defines."""
    should_measure_error: bool = False
    """Whether this call adds to `statistics`."""
    warm_starts: dict[int, Tensor] = field(default_factory=dict)
    """Starting points of an iterative compressor, by block offset."""


class Compressor(ABC):
    """Compresses and decompresses chunks of one layout. It is stateless, so threads may share it.

    A payload decompresses to the same bits on every rank and device. An Inf or NaN in the input yields
    an Inf or NaN at the same index of the output, and possibly at others. On CUDA, work is queued on the
    current stream without host synchronization.

    Values are flat contiguous tensors of any of `VALUE_DTYPES`. Anything else raises ValueError.
    """

    payload_bytes: int
    """The payload size: a multiple of `PAYLOAD_ALIGNMENT`, so that payloads can be concatenated in one
    buffer."""
    needs_error_feedback = True

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout = layout
        self.device = device

    def compress(
        self,
        values: Tensor,
        out: Tensor | None = None,
        *,
        weight: float = 1.0,
        state: FeedbackState | None = None,
    ) -> Tensor:
        """Return the uint8 payload of `weight * values`, in `out` if given. `values` is not modified.

        `ErrorFeedback` passes `state`, whose residual is then fed back and updated.
        """
        if out is None:
            out = torch.empty(self.payload_bytes, dtype=torch.uint8, device=self.device)
        self._validate_values(values)
        self._validate_payloads(out, expected_ndim=1)
        if self.payload_bytes:
            self._compress(values.detach(), out, weight, state)
        return out

    def decompress(self, payload: Tensor, out: Tensor | None = None) -> Tensor:
        """Return the values of `payload`, in `out` if given and otherwise as float32."""
        if out is None:
            out = torch.empty(self.layout.numel, dtype=torch.float32, device=self.device)
        self._validate_payloads(payload, expected_ndim=1)
        return self.decompress_reduce(payload.unsqueeze(0), out, accumulate=False)

    def decompress_reduce(self, payloads: Tensor, out: Tensor, accumulate: bool = True) -> Tensor:
        """Sum the values of the rows of `payloads` in row order, onto `out` or overwriting it. Return `out`.

        `payloads` is uint8 of shape [peer_count, payload_bytes], with a row stride that is a multiple of
        `PAYLOAD_ALIGNMENT`. The sum is computed in float32 or wider, and rounded once to the dtype of `out`.
        Feedback can exceed the range of float16, so codecs that use it saturate a finite sum instead.
        """
        self._validate_values(out)
        self._validate_payloads(payloads, expected_ndim=2)
        if self.payload_bytes and len(payloads):
            self._decompress_reduce(payloads, out, accumulate)
        elif not accumulate:
            out.zero_()
        return out

    def get_error_statistics(self, state: FeedbackState | None) -> Tensor:
        """Return each block's (squared error, squared norm) in `state`, or zeros if none was measured."""
        return torch.zeros(len(self.layout.blocks), 2, dtype=torch.float32, device=self.device)

    @abstractmethod
    def _compress(
        self, values: Tensor, payload: Tensor, weight: float, state: FeedbackState | None
    ) -> None: ...

    @abstractmethod
    def _decompress_sum(self, payloads: Tensor, total: Tensor, accumulate: bool) -> None:
        """Sum the values of one or more payloads onto or over `total`, which is float32 or float64."""

    def _decompress_reduce(self, payloads: Tensor, out: Tensor, accumulate: bool) -> None:
        total = out
        if out.element_size() < torch.float32.itemsize:
            total = out.float() if accumulate else torch.empty_like(out, dtype=torch.float32)
        self._decompress_sum(payloads, total, accumulate)
        if out.dtype == torch.float16 and self.needs_error_feedback:
            # Adding `total * 0` turns a non-finite value into NaN, so that a real overflow is preserved.
            total = total.clamp(-FLOAT16_MAX, FLOAT16_MAX).add_(total.mul_(0))
        if total is not out:
            out.copy_(total)

    def _validate_values(self, values: Tensor) -> None:
        if values.dtype not in VALUE_DTYPES or values.shape != (self.layout.numel,):
            raise ValueError(
                f"{type(self).__name__} needs a flat floating-point tensor of {self.layout.numel} elements, "
                f"not {values.dtype} of shape {tuple(values.shape)}"
            )
        if not values.is_contiguous():
            raise ValueError(f"{type(self).__name__} needs contiguous values, not stride {values.stride(0)}")

    def _validate_payloads(self, payloads: Tensor, expected_ndim: int) -> None:
        shape = tuple(payloads.shape)
        if payloads.dtype != torch.uint8 or len(shape) != expected_ndim or shape[-1] != self.payload_bytes:
            raise ValueError(
                f"{type(self).__name__} needs a {expected_ndim}-dimensional uint8 tensor of "
                f"{self.payload_bytes} elements per payload, not {payloads.dtype} of shape {shape}"
            )


def round_up(size: int, multiple: int = PAYLOAD_ALIGNMENT) -> int:
    """Return the smallest multiple of `multiple` that is at least `size`."""
    return -(-size // multiple) * multiple


def zero_if_not_finite(tensors: list[Tensor], checksum: Tensor) -> None:
    """Zero `tensors` if the scalar `checksum` is Inf or NaN. The host reads it only on a CPU."""
    has_overflowed = ~checksum.isfinite()
    if not checksum.is_cpu or has_overflowed:
        for tensor in tensors:
            tensor.masked_fill_(has_overflowed.to(tensor.device), 0)
