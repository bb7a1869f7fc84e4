"""The process group over which the ranks coordinate commits."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


def has_process_group() -> bool:
    """Return whether the default process group is initialized."""
    return dist.is_available() and dist.is_initialized()


class RankGroup:
    """The default process group's ranks, or this process alone, spread evenly over `node_count` pods.

    It has a gloo group of its own, so it neither waits for a GPU nor interleaves with the script's
    collectives. All ranks must create it, and call its methods, in the same order.
    """

    def __init__(self, node_count: int) -> None:
        self.rank, self.world_size = (
            (dist.get_rank(), dist.get_world_size()) if has_process_group() else (0, 1)
        )
        self.local_world_size = max(1, self.world_size // node_count)
        self.local_rank = self.rank % self.local_world_size
        self._process_groups: list[Any] = []
        self._group = self.create_process_group() if self.world_size > 1 else None
        self._work: dist.Work | None = None
        self._values = torch.empty(0, device="cpu")

    def create_process_group(self) -> Any:
        """Return a new gloo group of these ranks, or None without a default process group."""
        if not has_process_group():
            return None
        self._process_groups.append(dist.new_group(backend="gloo"))
        return self._process_groups[-1]

    def broadcast_json(self, value: Any, source_rank: int) -> Any:
        """Return the `value` of `source_rank`, after a round trip through JSON."""
        data = bytearray(json.dumps(value).encode())
        if self._group:
            size = torch.tensor([len(data)], device="cpu")
            self._group.broadcast(size, source_rank).wait()
            if self.rank != source_rank:
                data = bytearray(int(size))
            self._group.broadcast(torch.frombuffer(data, dtype=torch.uint8), source_rank).wait()
        return json.loads(data)

    def start_max_reduction(self, values: Sequence[float]) -> None:
        """Start to compute the elementwise maximum of the ranks' `values`."""
        self._values = torch.tensor(values, dtype=torch.float64, device="cpu")
        if self._group:
            self._work = self._group.allreduce(self._values, dist.ReduceOp.MAX)

    def finish_max_reduction(self) -> list[float]:
        """Wait for the last reduction, and return its result."""
        if self._work:
            self._work.wait()
        return self._values.tolist()

    def run_barrier(self) -> None:
        """Wait for all ranks."""
        self.start_max_reduction([0])
        self.finish_max_reduction()

    def close(self) -> None:
        """Wait for the last reduction, and destroy the groups unless the script has done so."""
        with contextlib.suppress(RuntimeError):  # A peer has failed.
            self.finish_max_reduction()
        self._work = self._group = None
        while self._process_groups:
            with contextlib.suppress(ValueError):
                dist.destroy_process_group(self._process_groups.pop())
