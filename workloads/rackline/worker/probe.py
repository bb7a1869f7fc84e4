"""Measures flows between nodes. `rackline probe` selects the flows, runs this in a job and reads the result.

Every rank runs `python -m rackline.worker.probe SCHEDULE`, with its node's name in RACKLINE_NODE.
"""

import itertools
import json
import os
import sys
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rackline.worker.probe_format import NODE_VARIABLE, RESULT_PREFIX, STREAM_COUNTS, Flow, FlowMeasurement

_PROCESS_GROUP_TIMEOUT = timedelta(seconds=120)
_MAX_IN_FLIGHT_CHUNKS = 4
_MIN_CHUNK_WORDS, _MAX_CHUNK_WORDS = 1 << 11, 1 << 18
_WORD_BYTES = 8
_CHUNK_SECONDS = 0.005
_WARM_UP_FRACTION = 0.3
"""The warm-up time as a fraction of the measured time, during which TCP's congestion window converges."""
_SENDER_RANK, _RECEIVER_RANK = 0, 1

_Arrival = tuple[float, int]
"""A time, and the bytes received until then."""
_StreamKey = tuple[int, int]
"""The index of a flow, and of one of its connections."""


def measure_flows(
    node_names: Sequence[str], rounds: Sequence[Sequence[Flow]], seconds: float, local_node: str
) -> list[list[FlowMeasurement]]:
    """Run each round forward and then in reverse, for `seconds` each, and return every flow's measurement."""
    actual_nodes = sorted(_all_gather_json(local_node))
    if actual_nodes != sorted(node_names):
        raise SystemExit(
            f"the probe needs one worker on each of {sorted(node_names)}, but ran on {actual_nodes}"
        )
    store, local_index = c10d._get_default_store(), node_names.index(local_node)
    results: list[list[FlowMeasurement]] = []
    for forward_flows in rounds:
        reverse_flows = [flow[::-1] for flow in forward_flows]
        for stream_count, flows in zip(STREAM_COUNTS, (forward_flows, reverse_flows), strict=True):
            stream_ranks = {
                (flow_index, stream_index): flow.index(local_index)
                for flow_index, flow in enumerate(flows)
                if local_index in flow
                for stream_index in range(stream_count)
            }
            run_store = c10d.PrefixStore(f"probe/{len(results)}", store)
            throughputs, cpu_demand = _run_streams(run_store, stream_ranks, seconds)
            reports = _all_gather_json([local_index, list(throughputs.items()), cpu_demand])
            all_throughputs = dict(pair for _, pairs, _ in reports for pair in pairs)
            cpu_demands = {node_index: demand for node_index, _, demand in reports}
            results.append(
                [
                    FlowMeasurement(
                        round(all_throughputs[flow_index]),
                        round(max(cpu_demands[source], cpu_demands[target]), 2),
                    )
                    for flow_index, (source, target) in enumerate(flows)
                ]
            )
    return results


def _all_gather_json(value: Any) -> list[Any]:
    # Through the store, because torch's object collectives need NumPy, which an image may lack.
    store, rank = c10d._get_default_store(), dist.get_rank()
    sequence_number = store.add(f"probe/sequence/{rank}", 1)
    store.set(f"probe/values/{sequence_number}/{rank}", json.dumps(value))
    keys = [f"probe/values/{sequence_number}/{peer}" for peer in range(dist.get_world_size())]
    return list(map(json.loads, store.multi_get(keys)))


def _run_streams(
    store: Any, stream_ranks: dict[_StreamKey, int], seconds: float
) -> tuple[dict[int, float], float]:
    """Return the bit/s of each flow that this node receives, and the CPU demand of its busiest thread."""

    def create_group(key: _StreamKey) -> Any:
        # One group per stream, because a group has one connection and one thread that serves it.
        return dist.ProcessGroupGloo(
            c10d.PrefixStore(str(key), store), stream_ranks[key], 2, _PROCESS_GROUP_TIMEOUT
        )

    # All nodes connect in the same order, so that none deadlocks.
    groups = {key: create_group(key) for key in sorted(stream_ranks)}
    with ThreadPoolExecutor(max(len(groups), 1)) as pool:
        dist.barrier()
        start_time = time.monotonic() + _WARM_UP_FRACTION * seconds
        end_time = start_time + seconds
        senders = [
            pool.submit(_send_chunks, groups[key], end_time + 0.05 * seconds)
            for key, rank in stream_ranks.items()
            if rank == _SENDER_RANK
        ]
        receivers = {
            key: pool.submit(_receive_chunks, groups[key])
            for key, rank in stream_ranks.items()
            if rank == _RECEIVER_RANK
        }
        cpu_demand = _measure_cpu_demand(start_time, end_time)
        throughputs: dict[int, float] = {}
        for (flow_index, _), receiver in receivers.items():
            arrivals = receiver.result()
            byte_count = _interpolate_bytes(arrivals, end_time) - _interpolate_bytes(arrivals, start_time)
            throughputs[flow_index] = throughputs.get(flow_index, 0) + 8 * byte_count / seconds
        for sender in senders:
            sender.result()
    dist.barrier()
    return throughputs, cpu_demand


def _send_chunks(group: Any, end_time: float) -> None:
    """Send until `end_time`.

    A chunk's first word is the size of a later chunk, or 0, so that the receiver can post its receives early.
    """
    buffers = deque(torch.zeros(_MAX_CHUNK_WORDS, dtype=torch.int64) for _ in range(_MAX_IN_FLIGHT_CHUNKS))
    sizes, works = deque([_MIN_CHUNK_WORDS] * _MAX_IN_FLIGHT_CHUNKS), deque[Any]()
    start_time, sent_words = time.monotonic(), 0
    while sizes:
        if len(works) == _MAX_IN_FLIGHT_CHUNKS:
            works.popleft().wait()
        buffers.rotate()
        chunk, now = buffers[0][: sizes.popleft()], time.monotonic()
        next_size = 0
        if now < end_time:
            target_size = int(sent_words * _CHUNK_SECONDS / max(now - start_time, 10 * _CHUNK_SECONDS))
            next_size = min(max(target_size, _MIN_CHUNK_WORDS), _MAX_CHUNK_WORDS)
            sizes.append(next_size)
        chunk[0] = next_size
        works.append(group.send([chunk], _RECEIVER_RANK, 0))
        sent_words += len(chunk)
    for work in works:
        work.wait()


def _receive_chunks(group: Any) -> list[_Arrival]:
    buffers = [torch.zeros(_MAX_CHUNK_WORDS, dtype=torch.int64) for _ in range(_MAX_IN_FLIGHT_CHUNKS)]
    pending = deque(
        (buffer, _MIN_CHUNK_WORDS, group.recv([buffer[:_MIN_CHUNK_WORDS]], _SENDER_RANK, 0))
        for buffer in buffers
    )
    arrivals = [(time.monotonic(), 0)]
    while pending:
        buffer, size, work = pending.popleft()
        work.wait()
        arrivals.append((time.monotonic(), arrivals[-1][1] + _WORD_BYTES * size))
        if next_size := int(buffer[0]):
            pending.append((buffer, next_size, group.recv([buffer[:next_size]], _SENDER_RANK, 0)))
    return arrivals


def _interpolate_bytes(arrivals: list[_Arrival], timestamp: float) -> float:
    """Return the bytes received until `timestamp`."""
    for (start_time, start_bytes), (end_time, end_bytes) in itertools.pairwise(arrivals):
        if timestamp < end_time:
            fraction = max(timestamp - start_time, 0) / max(end_time - start_time, 1e-9)
            return start_bytes + (end_bytes - start_bytes) * fraction
    return arrivals[-1][1]


def _measure_cpu_demand(start_time: float, end_time: float) -> float:
    """Return the largest fraction of the interval for which one thread was running or runnable."""
    samples = []
    for sample_time in (start_time, end_time):
        time.sleep(max(sample_time - time.monotonic(), 0))
        seconds_by_thread = {}
        for path in Path("/proc/self/task").glob("*/schedstat"):
            with suppress(OSError):  # The thread has exited.
                seconds_by_thread[path] = sum(map(int, path.read_text().split()[:2])) / 1e9
        samples.append(seconds_by_thread)
    first, last = samples
    max_seconds = max((last[thread] - first[thread] for thread in first.keys() & last.keys()), default=0)
    return max_seconds / (end_time - start_time)


def main() -> None:
    schedule = json.loads(sys.argv[1])
    dist.init_process_group("gloo", timeout=_PROCESS_GROUP_TIMEOUT)
    results = measure_flows(
        schedule["nodes"], schedule["rounds"], schedule["seconds"], os.environ[NODE_VARIABLE]
    )
    if dist.get_rank() == 0:
        print(RESULT_PREFIX + json.dumps(results), flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
