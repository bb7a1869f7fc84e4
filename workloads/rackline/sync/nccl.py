"""The transport for tensors on a GPU: batches of sends and receives on the script's own process group."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from rackline.plan import Member, Plan
from rackline.sync.backend import Backend
from rackline.sync.context import CommContext
from rackline.sync.executor import DoneCallback, Exchange, Executor
from rackline.sync.transport import Transport


class NcclBackend(Backend):
    """A backend on `context.device_group`. It creates no NCCL communicator and no thread."""

    def __init__(self, plan: Plan, context: CommContext) -> None:
        super().__init__(plan, context)
        self.device = context.device

    def create_executor(self, max_in_flight: int, rounds_per_thread: int = 1) -> Executor:
        return BatchedP2PExecutor()

    def _create_transport(self, members: dict[int, Member], interface: str | None) -> Transport:
        return NcclTransport(self.context, members)


class NcclTransport(Transport):
    """A transport that only describes messages. `BatchedP2PExecutor` launches them when they are yielded."""

    def __init__(self, context: CommContext, members: Mapping[int, Member]) -> None:
        super().__init__(context.rank, members)
        self._group = context.device_group
        self._global_ranks = context.global_ranks or range(max(members) + 1)

    def _send(self, tensor: Tensor, peer: int, tag: int) -> Any:
        return dist.P2POp(dist.isend, tensor, self._global_ranks[peer], self._group, tag)

    def _receive(self, tensor: Tensor, peer: int, tag: int) -> Any:
        return dist.P2POp(dist.irecv, tensor, self._global_ranks[peer], self._group, tag)


class BatchedP2PExecutor(Executor):
    """Launches exchanges as batches of NCCL sends and receives.

    NCCL deadlocks unless all ranks launch their operations in one order.

    So the caller's thread launches them, in sequence with the script's collectives. Each batch advances
    every running exchange by one round and admits one more, so that the levels overlap. An exchange must
    yield equally often on all ranks.
    """

    def submit(self, exchanges: Sequence[Exchange], on_done: DoneCallback) -> None:
        queued = deque(exchanges)
        running: list[Exchange] = []
        while queued or running:
            if queued:
                running.append(queued.popleft())
            rounds = [(exchange, next(exchange, None)) for exchange in running]
            running = [exchange for exchange, works in rounds if works is not None]
            if batch := [work.handle for _, works in rounds for work in works or ()]:
                for handle in dist.batch_isend_irecv(batch):
                    handle.wait()  # With NCCL the stream waits, and the host does not.
        on_done(None)
