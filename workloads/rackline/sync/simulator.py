"""Runs every rank of a job in one process, with real Communicators and an in-memory transport.

The results have the same bits as on real ranks. Use it to study a codec's loss, or a schedule at world sizes
beyond a test cluster's.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from rackline.codecs import Parameter
from rackline.codecs.precision import STRICT_ERROR_BOUND
from rackline.plan import Member, Plan
from rackline.sync.backend import Backend
from rackline.sync.bucket import Bucket
from rackline.sync.communicator import Communicator
from rackline.sync.context import CommContext
from rackline.sync.executor import DoneCallback, Exchange, Executor, SyncError
from rackline.sync.precision_controller import PrecisionController, is_update_step
from rackline.sync.transport import Transport, Work


@dataclass(slots=True)
class _PostedMessage:
    tensor: Tensor
    is_send: bool
    is_done: bool = False


@dataclass(slots=True)
class _RunningExchange:
    exchange: Exchange
    pending_works: Sequence[Work] = ()


@dataclass
class _SharedState:
    unmatched: defaultdict[tuple[int, int, int], deque[_PostedMessage]] = field(
        default_factory=lambda: defaultdict(deque)
    )
    """The unmatched messages by source, destination and tag. A queue holds only sends or only receives."""
    running: list[_RunningExchange] = field(default_factory=list)
    callbacks: list[DoneCallback] = field(default_factory=list)


class _InMemoryTransport(Transport):
    def __init__(self, rank: int, members: dict[int, Member], state: _SharedState) -> None:
        super().__init__(rank, members)
        self._state = state

    def _send(self, tensor: Tensor, peer: int, tag: int) -> Any:
        return self._post_message((self.rank, peer, tag), _PostedMessage(tensor, is_send=True))

    def _receive(self, tensor: Tensor, peer: int, tag: int) -> Any:
        return self._post_message((peer, self.rank, tag), _PostedMessage(tensor, is_send=False))

    def _post_message(self, key: tuple[int, int, int], message: _PostedMessage) -> _PostedMessage:
        queue = self._state.unmatched[key]
        if not queue or queue[0].is_send == message.is_send:
            queue.append(message)
            return message
        other = queue.popleft()
        send, receive = (message, other) if message.is_send else (other, message)
        receive.tensor.copy_(send.tensor)
        send.is_done = receive.is_done = True
        return message


class _InMemoryBackend(Backend, Executor):
    def __init__(self, plan: Plan, context: CommContext, state: _SharedState) -> None:
        super().__init__(plan, context)
        self.device, self._state = context.device, state

    def create_executor(self, max_in_flight: int, rounds_per_thread: int = 1) -> Executor:
        return self

    def submit(self, exchanges: Sequence[Exchange], on_done: DoneCallback) -> None:
        self._state.running += map(_RunningExchange, exchanges)
        self._state.callbacks.append(on_done)

    def _create_transport(self, members: dict[int, Member], interface: str | None) -> Transport:
        return _InMemoryTransport(self.context.rank, members, self._state)


class SimulatedJob:
    """The Communicators of all ranks of `plan`, whose route must be `hierarchical` or `allreduce`."""

    def __init__(
        self, plan: Plan, device: torch.device | str = "cpu", error_bound: float = STRICT_ERROR_BOUND
    ) -> None:
        """Create the Communicators.

        `error_bound` is the optimizer's, which `all_reduce` applies as the DDP adapter does.
        """
        self._error_bound, self._step_count = error_bound, 0
        self.controllers: list[PrecisionController] = []
        self._state, store = _SharedState(), dist.HashStore()
        contexts = [CommContext(rank, store, device=torch.device(device)) for rank in range(plan.world_size)]
        self.communicators = [
            Communicator(plan, context, _InMemoryBackend(plan, context, self._state)) for context in contexts
        ]

    def all_reduce(
        self, gradients: Sequence[Tensor], parameters: tuple[Parameter, ...], weight: float | None = None
    ) -> Tensor:
        """Run one step on each rank's flat `gradients`, in place, and return rank 0's result."""
        if not self.controllers:
            keys = [parameter.key for parameter in parameters]
            self.controllers = [
                PrecisionController(communicator, keys) for communicator in self.communicators
            ]
        results = self.run_collective(
            lambda rank, communicator: communicator.all_reduce(Bucket(gradients[rank], parameters), weight)
        )
        self._step_count += 1
        if is_update_step(self._step_count):
            statistics = torch.stack(
                [controller.collect_statistics() for controller in self.controllers]
            ).sum(0)
            for controller in self.controllers:
                controller.apply_statistics(statistics, self._error_bound)
        return results[0]

    def run_collective(self, start: Callable[[int, Communicator], Future[Tensor]]) -> list[Tensor]:
        """Call `start(rank, communicator)` for each rank, and return the outputs.

        Raises SyncError if the ranks deadlock.
        """
        futures = [start(rank, communicator) for rank, communicator in enumerate(self.communicators)]
        while self._state.running:
            self._run_round()
        callbacks, self._state.callbacks = self._state.callbacks, []
        for on_done in callbacks:
            on_done(None)
        return [future.wait() for future in futures]

    def _run_round(self) -> None:
        """Advance all exchanges by one round, so that each tag's messages are posted in chunk order."""
        running, self._state.running = self._state.running, []
        if not all(work.handle.is_done for task in running for work in task.pending_works):
            raise SyncError("The simulated ranks deadlock: a round has a message that no peer matches.")
        for task in running:
            works = next(task.exchange, None)
            if works is not None:
                self._state.running.append(_RunningExchange(task.exchange, works))
