"""The worker group of a loop, and NumPy collectives over torch.distributed."""

import functools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rackline.loops.errors import LoopError

Array = NDArray[Any]
WaitCallback = Callable[[], object]

DEFAULT_TIMEOUT = timedelta(minutes=30)
"""The torch.distributed default. A failed peer closes its connections, which usually raises before the
timeout."""
_SMALL_MESSAGE_BYTES = 1024


class WorkerGroup:
    """The processes that run a loop: this worker's `rank`, the worker `count`, and their collectives.

    The collectives use point-to-point messages, so they support any dtype and sums are deterministic. All
    workers must make the same collective calls in the same order.
    """

    def __init__(self, rank: int = 0, count: int = 1, group: Any = None) -> None:
        self.rank, self.count, self._group = rank, count, group

    def send(self, array: Array, peer: int, tag: int = 0) -> WaitCallback:
        """Start sending `array` to `peer`, and return a callback that waits for completion."""
        return self._start_transfer(self._group.send, np.require(array, requirements=["C", "W"]), peer, tag)

    def receive(self, array: Array, peer: int, tag: int = 0) -> WaitCallback:
        """Start receiving into `array` from `peer`, and return a callback that waits for completion."""
        if array.flags.c_contiguous:
            return self._start_transfer(self._group.recv, array, peer, tag)
        staging_buffer = np.empty(array.shape, array.dtype)
        wait_for_receive = self.receive(staging_buffer, peer, tag)

        def wait() -> None:
            wait_for_receive()
            array[...] = staging_buffer

        return wait

    @staticmethod
    def _start_transfer(operation: Callable[..., Any], array: Array, peer: int, tag: int) -> WaitCallback:
        import torch

        if not array.size:
            return lambda: None
        wait: WaitCallback = operation([torch.from_numpy(array.reshape(-1).view(np.uint8))], peer, tag).wait
        return wait

    def all_to_all(self, outgoing: Sequence[Array], incoming: Sequence[Array]) -> None:
        """Send `outgoing[peer]` to each worker and receive `incoming[peer]` from it."""
        peers = [(self.rank + offset) % self.count for offset in range(1, self.count)]
        waits = [self.receive(incoming[peer], peer) for peer in peers]
        waits += [self.send(outgoing[peer], peer) for peer in peers]
        incoming[self.rank][...] = outgoing[self.rank]
        for wait in waits:
            wait()

    def all_to_all_variable(self, outgoing: Sequence[Array]) -> list[Array]:
        """Run an all-to-all in which receivers do not know the first-axis lengths, and return the arrays."""
        lengths = np.empty((self.count, 1), np.int64)
        self.all_to_all([np.array([len(array)]) for array in outgoing], list(lengths))
        local_array = outgoing[self.rank]
        incoming = [np.empty((length, *local_array.shape[1:]), local_array.dtype) for length in lengths[:, 0]]
        self.all_to_all(outgoing, incoming)
        return incoming

    def all_gather_json(self, value: Any, call_name: str = "") -> list[Any]:
        """Return every worker's JSON-serializable `value`, in rank order.

        Each public operation starts with this collective and passes its `call_name`. Raises LoopError if the
        workers pass different names.
        """
        if self.count == 1:
            return [value]
        text = json.dumps([call_name, value]).encode()
        # Most values fit in a fixed-size message, which saves the round that exchanges lengths.
        small_message = np.array(
            [text if len(text) <= _SMALL_MESSAGE_BYTES else json.dumps([call_name]).encode()],
            f"S{_SMALL_MESSAGE_BYTES}",
        )
        buffers = np.empty((self.count, 1), small_message.dtype)
        self.all_to_all([small_message] * self.count, list(buffers))
        messages = [json.loads(buffer) for buffer in buffers[:, 0]]
        for rank, (peer_call_name, *_) in enumerate(messages):
            if peer_call_name != messages[0][0]:
                raise LoopError(
                    f"worker 0 called {messages[0][0]} and worker {rank} called {peer_call_name}: "
                    "every worker must make these calls, in the same order"
                )
        if min(map(len, messages)) == 1:
            large_messages = self.all_to_all_variable([np.frombuffer(text, np.uint8)] * self.count)
            messages = [json.loads(buffer.tobytes()) for buffer in large_messages]
        return [peer_value for _, peer_value in messages]

    def all_gather(self, blocks: Sequence[Array]) -> None:
        """Fill each `blocks[rank]` from that rank. A ring in rank order minimizes cross-rack traffic."""
        for offset in range(self.count - 1):
            wait_for_receive = self.receive(
                blocks[(self.rank + offset + 1) % self.count], (self.rank + 1) % self.count
            )
            wait_for_send = self.send(blocks[(self.rank + offset) % self.count], (self.rank - 1) % self.count)
            wait_for_receive()
            wait_for_send()

    def broadcast(self, array: Array) -> None:
        """Overwrite `array` with the values of rank 0."""
        self.all_gather([array, *[array[:0]] * (self.count - 1)])

    def all_reduce(self, array: Array) -> Array:
        """Return the elementwise sum of `array` over all workers."""
        if array.nbytes <= _SMALL_MESSAGE_BYTES:
            gathered = np.empty((self.count, *array.shape), array.dtype)
            self.all_to_all([array] * self.count, list(gathered))
            return np.asarray(gathered.sum(0, array.dtype))
        total = np.array(array, order="C")
        blocks = np.array_split(total.reshape(-1), self.count)
        for offset in range(1, self.count):
            target = blocks[(self.rank + offset + 1) % self.count]
            addend = np.empty_like(target)
            wait_for_receive = self.receive(addend, (self.rank + 1) % self.count)
            wait_for_send = self.send(blocks[(self.rank + offset) % self.count], (self.rank - 1) % self.count)
            wait_for_receive()
            wait_for_send()
            target += addend
        self.all_gather(blocks)
        return total

    @contextmanager
    def propagate_errors(self, call_name: str = "") -> Iterator[None]:
        """Raise an exception from the `with` block on every worker, so that no worker blocks on a peer."""
        try:
            yield
        except Exception as error:
            self.all_gather_json(f"{type(error).__name__}: {error}", call_name)
            raise
        for rank, peer_error in enumerate(self.all_gather_json(None, call_name)):
            if peer_error:
                raise LoopError(f"worker {rank} failed with {peer_error}")


@functools.cache
def workers() -> WorkerGroup:
    """Return the worker group defined by RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.

    The first call connects to the peers. Without those variables the group has one worker.
    """
    if int(os.environ.get("WORLD_SIZE") or 1) == 1:
        return WorkerGroup()
    from torch.distributed import distributed_c10d as dist
    from torch.distributed.rendezvous import rendezvous

    from rackline.sync.gloo import create_gloo_group

    # A separate process group lets the script initialize the default group at any time.
    store, rank, count = next(rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    prefixed_store = dist.PrefixStore(f"rackline/loops/{attempt}", store)
    return WorkerGroup(rank, count, create_gloo_group(prefixed_store, rank, count, DEFAULT_TIMEOUT))
