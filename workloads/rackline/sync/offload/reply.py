"""The reply format: a role's compressed sum and the error statistics of that compression.

The workers cannot measure that error themselves, and their precision controller must count it.
"""

import torch
from torch import Tensor

from rackline.codecs import Compressor, ErrorFeedback
from rackline.codecs.feedback import ERROR_SAMPLING_INTERVAL

_STATISTICS_BYTES_PER_BLOCK = 2 * torch.float32.itemsize


def get_reply_bytes(compressor: Compressor) -> int:
    """Return the size of a reply: the payload, then each block's squared error and squared norm."""
    return compressor.payload_bytes + _STATISTICS_BYTES_PER_BLOCK * len(compressor.layout.blocks)


def split_reply(compressor: Compressor, reply: Tensor) -> tuple[Tensor, Tensor]:
    """Return views of the payload and of the [block_count, 2] statistics. Leading dimensions are kept."""
    payload, statistics = reply.tensor_split([compressor.payload_bytes], dim=-1)
    return payload, statistics.view(torch.float32).unflatten(-1, (len(compressor.layout.blocks), 2))


def write_reply(feedback: ErrorFeedback, total: Tensor, reply: Tensor) -> None:
    """Compress `total` into `reply`."""
    payload, statistics = split_reply(feedback.compressor, reply)
    feedback.reset_error_statistics()
    feedback.compress(total, payload)
    # A role measures every step and a worker only a sample, so this gives their roundings equal weight.
    torch.div(feedback.error_statistics, ERROR_SAMPLING_INTERVAL, out=statistics)
