"""A chunk, the part of a collective that one exchange sends, and the compression state of its shards."""

from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction

import torch
from torch import Tensor

from rackline.codecs import ErrorFeedback, Layout, create_compressor
from rackline.plan.codec_registry import get_wire_ratio

CACHE_LINE_NUMEL = 16


class ChunkShard:
    """A range of a chunk in one codec. With codec `none`, values are sent in their own dtype, uncopied.

    The methods take the values of the whole chunk.
    """

    def __init__(self, chunk: "Chunk", codec: str, start: int, stop: int) -> None:
        self.codec, self.start, self.stop = codec, start, stop
        self._device, self._keeps_residual = chunk.device, chunk.keeps_residuals
        self.raw_bytes = self.payload_bytes = (stop - start) * chunk.dtype.itemsize
        self.feedback: ErrorFeedback | None = None
        self.set_layout(chunk.layout)

    def set_layout(self, chunk_layout: Layout) -> None:
        """Apply the precisions of `chunk_layout`, and keep the residual."""
        if self.codec == "none":
            return
        layout = chunk_layout.slice(self.start, self.stop)
        if self.feedback is None:
            self.feedback = ErrorFeedback(create_compressor(self.codec, layout, self._device))
        elif self.feedback.compressor.layout != layout:
            self.feedback.compressor = create_compressor(self.codec, layout, self._device)
        self.payload_bytes = self.feedback.compressor.payload_bytes

    def allocate_recv_buffer(self, peer_count: int = 1) -> Tensor:
        """Return an uninitialized uint8 buffer with a row for each peer's payload."""
        return torch.empty(peer_count, self.payload_bytes, dtype=torch.uint8, device=self._device)

    def compress(self, values: Tensor, out: Tensor | None = None) -> Tensor:
        """Return the payload of this range of `values`, in `out` if given."""
        shard_values = values[self.start : self.stop]
        if self.feedback:
            compressor = self.feedback if self._keeps_residual else self.feedback.compressor
            return compressor.compress(shard_values, out)
        payload = shard_values.view(torch.uint8)
        return payload if out is None else out.copy_(payload)

    def decompress_reduce(self, payloads: Tensor, values: Tensor, accumulate: bool = True) -> None:
        """Sum the rows of `payloads` in order, onto this range of `values` or overwriting it."""
        shard_values = values[self.start : self.stop]
        if self.feedback:
            self.feedback.compressor.decompress_reduce(payloads, shard_values, accumulate)
            return
        for index, row in enumerate(payloads.view(values.dtype)):
            if accumulate or index:
                shard_values.add_(row)
            else:
                shard_values.copy_(row)


class Chunk:
    """The metadata and residuals of a chunk. It is reused in every step, and does not hold the values."""

    def __init__(
        self,
        layout: Layout,
        dtype: torch.dtype,
        device: torch.device,
        *,
        index: int = 0,
        bucket_index: int = 0,
        shard_offsets: Sequence[int] | None = None,
        keeps_residuals: bool = True,
    ) -> None:
        """Create a chunk.

        `shard_offsets` gives the boundaries of a reduce-scatter's or all-gather's shards.
        """
        self.layout, self.dtype, self.device = layout, dtype, device
        self.index, self.bucket_index, self.keeps_residuals = index, bucket_index, keeps_residuals
        self._shard_offsets = shard_offsets
        self._shards: dict[tuple[str, int, int, str], ChunkShard] = {}
        self._strategy_feedback: ErrorFeedback | None = None

    def get_offset(self, fraction: Fraction) -> int:
        """Return the offset in the chunk of a schedule's boundary `fraction`."""
        if self._shard_offsets:
            return self._shard_offsets[int(fraction * (len(self._shard_offsets) - 1))]
        numel = self.layout.numel
        return numel if fraction == 1 else round_down_to_cache_line(int(numel * fraction))

    def get_shard(self, codec: str, start: int = 0, stop: int | None = None, stream: str = "") -> ChunkShard:
        """Return the shard for a range. One that is compressed twice a step needs a `stream` for each."""
        if get_wire_ratio(codec, self.dtype.itemsize) == 1:
            codec = "none"  # It would not shrink half-precision values.
        key = (codec, start, self.layout.numel if stop is None else stop, stream)
        if key not in self._shards:
            self._shards[key] = ChunkShard(self, *key[:3])
        return self._shards[key]

    def get_residual(self) -> Tensor:
        """Return a float32 residual that the strategy updates itself. It is reset and saved too."""
        if self._strategy_feedback is None:
            self._strategy_feedback = ErrorFeedback(create_compressor("none", self.layout, self.device))
        return self._strategy_feedback.ensure_residual()

    def list_feedbacks(self, codec: str | None = None) -> Iterable[ErrorFeedback]:
        """Return the ErrorFeedbacks of the shards in `codec`, or all of them if it is None."""
        feedbacks = [shard.feedback for shard in self._shards.values() if codec in (None, shard.codec)]
        return filter(None, [*feedbacks, None if codec else self._strategy_feedback])

    def set_precisions(self, precisions: Mapping[int, int]) -> bool:
        """Apply `precisions`, by parameter key, and return whether the layout changed."""
        layout = self.layout.with_precisions(precisions)
        if layout == self.layout:
            return False
        self.layout = layout
        for shard in self._shards.values():
            shard.set_layout(layout)
        return True


def round_down_to_cache_line(offset: int) -> int:
    """Return the largest multiple of `CACHE_LINE_NUMEL` that is at most `offset`."""
    return offset // CACHE_LINE_NUMEL * CACHE_LINE_NUMEL


def get_even_boundaries(numel: int, part_count: int) -> list[int]:
    """Return the inner boundaries of `part_count` nearly equal ranges of `numel` values."""
    return [round_down_to_cache_line(numel * part // part_count) for part in range(1, part_count)]
