"""One rank's cached copies of some parameters' shards, and their updates over the slow links."""

from collections.abc import Sequence
from enum import IntEnum

import torch
from torch import Tensor
from torch.futures import Future
from torch.nn.functional import pad

from rackline.adapters.sharded_parameter import ShardedParameter, build_shard_layouts, compute_fingerprint
from rackline.sync import Communicator


class WeightChange(IntEnum):
    """The kind of difference between shards and their cached copies. Ranks all-reduce it with MAX."""

    NONE = 0
    STEPPED = 1
    """An optimizer has changed them, so a compressed delta is sent."""
    MODIFIED = 2
    """They may have changed outside an optimizer step, so they are sent uncompressed, when gathered."""


class WeightBucket:
    """Caches the shards of `parameters`, which have one dtype, for the ranks in `cache_group`."""

    def __init__(
        self,
        parameters: Sequence[ShardedParameter],
        cache_group: Sequence[int],
        rank: int,
        device: torch.device,
    ) -> None:
        self.parameters, self.change = parameters, WeightChange.MODIFIED
        self.is_exact = False
        """Whether the last update was uncompressed."""
        self._numels = [parameter.shard_numel for parameter in parameters]
        self._layouts, self._own_index = build_shard_layouts(parameters, cache_group), cache_group.index(rank)
        with torch.inference_mode(False):
            self._copies = torch.empty(
                len(cache_group), sum(self._numels), dtype=parameters[0].dtype, device=device
            )
            views = self._copies.split_with_sizes(self._numels, dim=1)
            # These are tensors, so that a GPU is synchronized only once for all buckets. They are updated in
            # place: FSDP's all-gather stream could otherwise read one after the default stream reuses it.
            self._fingerprint = compute_fingerprint(self._read_shards())
            flags = self._fingerprint.new_zeros(3, dtype=torch.bool)
            self._is_modified, self._has_stepped, self._changes_in_forward = flags.unbind()
        self.copies_by_key = {parameter.key: view for parameter, view in zip(parameters, views, strict=True)}
        """Each parameter's cached shards, with one row per rank of the cache group."""
        self._update: Future[Tensor] | None = None

    def begin_optimizer_step(self) -> None:
        """Record any change since the shards were last read as external to this optimizer step."""
        self._is_modified |= self._has_changed(self._read_shards())

    def end_optimizer_step(self) -> None:
        """Attribute the change since `begin_optimizer_step` to the optimizer."""
        values = self._read_shards()
        has_changed = self._has_changed(values)
        self._has_stepped |= has_changed
        # A difference from an Inf or NaN would propagate to other values permanently.
        self._is_modified |= has_changed & ~values.sum(dtype=torch.float32).isfinite()

    def detect_change(self) -> Tensor:
        """Return this rank's WeightChange since the last call, as a scalar tensor."""
        is_modified = self._is_modified | self._changes_in_forward | self._has_changed(self._read_shards())
        step_change = torch.where(self._has_stepped, int(WeightChange.STEPPED), int(WeightChange.NONE))
        self._is_modified.zero_()
        self._has_stepped.zero_()
        return torch.where(is_modified, int(WeightChange.MODIFIED), step_change).to(self._copies.device)

    def start_update(self, communicator: Communicator, compress: bool) -> None:
        """Start an all-gather on `communicator` that updates the copies.

        `compress` applies only to STEPPED.
        """
        values = self._read_shards()
        if self.change == WeightChange.MODIFIED:
            # A model may change weights in its forward pass, as a momentum encoder does.
            self._changes_in_forward |= self._has_changed(values)
        self.is_exact = not (compress and self.change == WeightChange.STEPPED and values.is_floating_point())
        self.change = WeightChange.NONE
        values, output = values.to(self._copies.device), self._copies.view(-1)
        if not self.is_exact:
            # The copy lacks the error of the last update, so the difference feeds that back.
            values, output = values.sub_(self._copies[self._own_index]), torch.empty_like(output)
        self._update = communicator.all_gather(
            output, values, shards=self._layouts, key=str(self.parameters[0].key), compress=not self.is_exact
        )

    def finish_update(self) -> None:
        """Wait for the update, and apply it. Raises SyncError if it has failed."""
        update, self._update = self._update, None
        if update:
            result = update.wait()
            if not self.is_exact:
                self._copies.view(-1).add_(result)

    def _has_changed(self, values: Tensor) -> Tensor:
        fingerprint = compute_fingerprint(values)
        has_changed = (fingerprint != self._fingerprint).any()
        self._fingerprint.copy_(fingerprint)
        return has_changed

    @torch.no_grad()
    def _read_shards(self) -> Tensor:
        shards = [parameter.get_shard() for parameter in self.parameters if parameter.get_shard]
        padded = [
            shard if shard.numel() == numel else pad(shard, (0, numel - shard.numel()))
            for shard, numel in zip(shards, self._numels, strict=True)
        ]
        return torch.cat(padded, out=shards[0].new_empty(sum(self._numels), dtype=self._copies.dtype))
