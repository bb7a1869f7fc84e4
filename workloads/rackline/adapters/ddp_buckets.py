"""Makes DDP's buckets small enough for communication to overlap the backward pass of a small model."""

import dataclasses
from typing import Any

import torch.distributed as dist

from rackline.sync.hierarchical import MIN_COMPRESSED_SHARD_NUMEL

DEFAULT_BUCKET_BYTES = 25 * 2**20
MIN_BUCKET_BYTES_PER_RANK = 4 * MIN_COMPRESSED_SHARD_NUMEL
TARGET_BUCKET_COUNT = 16
"""The number of buckets for a small model. Every exchange but the last bucket's can overlap backward."""


def list_trainable_ids(model: Any) -> list[int]:
    """Return the ids of the parameters of the DDP `model` that require gradients."""
    return [id(parameter) for parameter in model.module.parameters() if parameter.requires_grad]


def shrink_buckets(model: Any, gradient_bytes: int, initial_trainable_ids: list[int]) -> bool:
    """Make the DDP `model` rebuild its reducer with smaller buckets, as it does when it is unpickled.

    Returns False, and does nothing, if the script set the bucket size or a new reducer would behave
    differently.
    """
    min_bytes = MIN_BUCKET_BYTES_PER_RANK * max(4, dist.get_world_size())
    bucket_bytes = max(min_bytes, gradient_bytes // TARGET_BUCKET_COUNT)
    if model.bucket_bytes_cap != DEFAULT_BUCKET_BYTES or bucket_bytes >= DEFAULT_BUCKET_BYTES:
        return False
    if model.device_type != "cpu" or model.process_group is not dist.group.WORLD:
        return False
    # A new reducer would omit parameters that are temporarily frozen, as in alternating GAN updates.
    if list_trainable_ids(model) != initial_trainable_ids:
        return False
    # A static graph records its first iteration, which a new reducer would not observe.
    if model.static_graph and model._static_graph_delay_allreduce_enqueued:
        return False
    changes = {"bucket_bytes_cap": bucket_bytes}
    if config := getattr(model, "_bucket_config", None):
        changes["_bucket_config"] = dataclasses.replace(config, bucket_bytes_cap=bucket_bytes)
    originals = {name: getattr(model, name) for name in changes}
    model.__setstate__(model.__getstate__() | changes)
    # torch.compile splits its graphs at this size.
    vars(model).update(originals)
    return True
