"""Sums the compression error of many shards by parameter."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from rackline.codecs import ErrorFeedback


def collect_error_statistics(
    keys: Sequence[int],
    feedbacks: Iterable[ErrorFeedback],
    remote_statistics: Sequence[tuple[int, Sequence[float]]],
    device: torch.device,
) -> Tensor:
    """Return a CPU tensor with a row of (squared error, squared norm) for each of `keys`.

    It sums the statistics of `feedbacks`, which are reset, and the (key, pair) entries of
    `remote_statistics`. They are concatenated on `device`, so that the host waits for one copy.
    """
    block_keys, pairs = [key for key, _ in remote_statistics], [pair for _, pair in remote_statistics]
    statistics = [torch.tensor(pairs, dtype=torch.float32, device=device).view(-1, 2)]
    for feedback in feedbacks:
        block_keys += [block.key for block in feedback.compressor.layout.blocks]
        statistics.append(feedback.error_statistics.to(device))
        feedback.reset_error_statistics()
    # A block that belongs to no parameter is added to an extra row, which is dropped.
    rows = {key: row for row, key in enumerate(keys)}
    indexes = torch.tensor([rows.get(key, len(rows)) for key in block_keys], dtype=torch.int64, device="cpu")
    total = torch.zeros(len(rows) + 1, 2, dtype=torch.float32, device="cpu")
    return total.index_add_(0, indexes, torch.cat(statistics).cpu())[:-1]
