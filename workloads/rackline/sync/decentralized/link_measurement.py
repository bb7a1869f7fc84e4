"""Measures the link between every pair of ranks, and decides when to repeat the measurement."""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from rackline.sync.decentralized.trees import LinkRates
from rackline.sync.executor import Exchange
from rackline.sync.transport import Transport, Work

TABLE_TAG, PROBE_TAG = 2**29, 2**29 + 1
MIN_PROBE_BYTES, MAX_PROBE_BYTES = 2**19, 2**22
"""The bounds of the probe size. A smaller probe would mostly measure latency and the switches' buffers."""
SLOWDOWN_FACTOR = 1.3
MAX_MEASUREMENT_FRACTION = 0.02
"""The fraction of training time spent on periodic measurements, which detect recovered links."""


def all_gather_row(
    transport: Transport, row: Sequence[float], tag: int = TABLE_TAG
) -> tuple[Tensor, list[Work]]:
    """Return a table with every rank's `row`, and the messages that must complete before it is read."""
    table = torch.empty(len(transport.members), len(row), dtype=torch.float64, device="cpu")
    table[transport.rank] = torch.tensor(row, dtype=torch.float64, device="cpu")
    peers = [peer for peer in transport.members if peer != transport.rank]
    receives = [transport.receive(table[peer], peer, tag) for peer in peers]
    return table, receives + [transport.send(table[transport.rank], peer, tag) for peer in peers]


def measure_links(transport: Transport, gradient_bytes: int, run: Callable[[Exchange], None]) -> LinkRates:
    """Measure and return the link rates of `transport`, identical on every rank.

    It takes about half the time of an all-reduce of `gradient_bytes`. In round k, rank r sends to rank r + k.
    `run` must block until an exchange has ended.
    """
    rank, world_size = transport.rank, len(transport.members)
    probe_bytes = min(max(gradient_bytes // world_size, MIN_PROBE_BYTES), MAX_PROBE_BYTES)
    send_buffer, recv_buffer = torch.zeros(2, probe_bytes, dtype=torch.uint8, device="cpu")
    rates: list[float] = []

    def run_round(shift: int) -> Exchange:
        receive = transport.receive(recv_buffer, (rank - shift) % world_size, PROBE_TAG)
        _, barrier = all_gather_row(transport, [0.0])
        yield barrier
        start_time = time.perf_counter()
        send = transport.send(send_buffer, (rank + shift) % world_size, PROBE_TAG, raw_bytes=0)
        yield [receive]
        rates.append(probe_bytes / max(time.perf_counter() - start_time, 1e-6))
        yield [send]

    for shift in range(1, world_size):
        run(run_round(shift))
    table, works = all_gather_row(transport, rates)
    run(iter([works]))
    return infer_link_rates([transport.members[peer].domains for peer in range(world_size)], table.tolist())


def infer_link_rates(domains: Sequence[Sequence[str]], receive_rates: Sequence[Sequence[float]]) -> LinkRates:
    """Return the links' rates, where `receive_rates[rank][k - 1]` is what `rank` measured in round k.

    The rate of a NIC or uplink is its maximum throughput in any round.
    """
    links, world_size = LinkRates(domains, {}), len(domains)
    for shift in range(1, world_size):
        inbound_rates: defaultdict[Hashable, float] = defaultdict(float)
        for rank in range(world_size):
            source, rate = (rank - shift) % world_size, receive_rates[rank][shift - 1]
            pair, *shared_links = links.list_path_links(source, rank)
            links.rates[pair] = min(rate, links.rates.get(pair, rate))
            for inbound_link in shared_links[1::2]:
                inbound_rates[inbound_link] += rate
        for link, rate in inbound_rates.items():
            links.rates[link] = max(rate, links.rates.get(link, rate))
    return links


class MeasurementTrigger:
    """Decides when to measure the links.

    Every rank records the same times, so all measure at the same step.
    """

    def __init__(self) -> None:
        self._recent_seconds: deque[float] = deque(maxlen=3)
        self._baseline_seconds: float | None = None
        self._training_seconds = self._measurement_seconds = 0.0

    def record_step(self, exchange_seconds: float, step_seconds: float, measurement_seconds: float) -> None:
        """Record a step's times, and the duration of the last measurement. An exchange of 0 s is ignored."""
        self._measurement_seconds = measurement_seconds
        self._training_seconds += step_seconds
        if exchange_seconds:
            self._recent_seconds.append(exchange_seconds)
        if len(self._recent_seconds) == self._recent_seconds.maxlen:
            median, baseline = statistics.median(self._recent_seconds), self._baseline_seconds
            self._baseline_seconds = median if baseline is None else 0.9 * baseline + 0.1 * median

    def is_due(self) -> bool:
        """Return whether exchanges have slowed down, or training has amortized the last measurement."""
        baseline = self._baseline_seconds
        has_slowed = baseline is not None and min(self._recent_seconds) > baseline * SLOWDOWN_FACTOR
        return has_slowed or self._training_seconds * MAX_MEASUREMENT_FRACTION >= self._measurement_seconds

    def reset(self) -> None:
        """Start a new baseline, after a measurement."""
        self._recent_seconds.clear()
        self._baseline_seconds, self._training_seconds = None, 0.0
