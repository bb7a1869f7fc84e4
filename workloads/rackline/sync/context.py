"""The context that a process needs to communicate with the other ranks of a group."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from rackline.sync.process_state import ProcessState, get_process_state

DEFAULT_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class CommContext:
    """One rank's membership of a group. Ranks are indexes within the group."""

    rank: int
    store: dist.Store
    """The store that the group's ranks share, with a prefix that no other Communicator uses."""
    timeout: timedelta = DEFAULT_TIMEOUT
    """The timeout for an operation with a live peer."""
    device: torch.device = torch.device("cpu")  # noqa: RUF009 - immutable
    """The device of the tensors."""
    device_group: dist.ProcessGroup | None = None
    """A group of the script that contains these ranks, if it can send from `device`, as NCCL can."""
    global_ranks: Sequence[int] | None = None
    """Each rank's index in the default process group. None if they are the same."""
    process_state: ProcessState = field(default_factory=get_process_state)

    @classmethod
    def from_process_group(
        cls, group: dist.ProcessGroup, device: torch.device, global_ranks: Sequence[int] | None = None
    ) -> "CommContext":
        """Return a new context for `group`, or for the subset `global_ranks` of it. It does not block.

        The ranks must create their contexts for one set of ranks in the same order.
        """
        ranks = tuple(global_ranks or dist.get_process_group_ranks(group))
        rank = ranks.index(dist.get_rank())
        store = get_runtime_store(f"group/{len(ranks)}/{ranks[0]}/{zlib.crc32(repr(ranks).encode())}")
        sequence_number = store.add(f"contexts/{rank}", 1)
        # Only gloo and NCCL expose their timeout, and not through the wrapper that debug mode adds.
        options = getattr(group._get_backend(device), "options", None)
        return cls(
            rank,
            dist.PrefixStore(str(sequence_number), store),
            getattr(options, "_timeout", DEFAULT_TIMEOUT),
            device,
            group if uses_nccl(group, device) else None,
            ranks,
        )


def get_runtime_store(prefix: str) -> dist.Store:
    """Return the default process group's store, under a `prefix` that the script does not use."""
    return dist.PrefixStore(f"rackline/{prefix}", dist.distributed_c10d._get_default_store())


def uses_nccl(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Return whether `group` sends tensors of `device` through NCCL."""
    return device.type == "cuda" and "cuda:nccl" in dist.get_backend_config(group)
