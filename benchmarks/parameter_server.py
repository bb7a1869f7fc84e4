"""Parameter servers against a ring, and bounded staleness when a random worker straggles in each step."""

import copy
import functools
import math
import random
import statistics
import sys
import time
from itertools import chain

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.network import create_rack_network
from benchmarks.profiled_training import Workload, compute_loss, profile_training, run_on_routes
from benchmarks.results import Plot, Target, format_spread, publish_results
from benchmarks.training import build_member, build_network_plan, get_slowest_times, run_ranks, time_exchanges
from examples.char_lm import CharTransformer, Corpus
from examples.digits import ConvNet, DigitsDataset
from rackline.plan import Route, RouteRequest

WORKER_COUNT = 4
MIB = 2**20
EXCHANGE_SETTINGS = [(200e6, 16, 8), (400e6, 16, 8), (400e6, 16, 1), (400e6, 2, 8)]
"""A NIC's bit/s, MiB of gradients, and tensors."""
STEP_WIDTH, STEP_SETTINGS = 128, [(200e6, 2.4, None), (400e6, 2.4, None)]
STEP_COUNT, STALE_STEP_COUNT, SNAPSHOT_INTERVAL, STRAGGLER_SECONDS = 60, 140, 10, 0.06
TASKS = {
    "Digits": lambda: (DigitsDataset(), ConvNet(16), 16, 1e-3),
    "Transformer": lambda: (Corpus(32), CharTransformer(64, 2, 32), 4, 2e-3),
}
"""Data, model, batch and learning rate. The last two are the examples' own."""
TASK_SEED_PAIRS = [("Digits", 0), ("Digits", 1), ("Digits", 2), ("Transformer", 0)]


def build_server_plan(network, **fields):
    servers = tuple(
        build_member(network, host, host - WORKER_COUNT) for host in range(WORKER_COUNT, len(network.hosts))
    )
    request = RouteRequest(strategy="parameter-server", fidelity="exact")
    return build_network_plan(network, request, WORKER_COUNT, servers=servers, **fields)


def time_training_steps(network, width):
    """For `run_ranks`: return the seconds of whole steps of a transformer of `width`."""
    return profile_training(
        network, Workload(9, batch_size=1, width=width, warm_up_step_count=2)
    ).step_seconds


def time_ring_and_servers(nic):
    """Yield each setting at `nic` with its name, and the seconds on DDP's ring and through servers."""
    settings = [setting for setting in EXCHANGE_SETTINGS + STEP_SETTINGS if setting[0] == nic]
    with create_rack_network([2 * WORKER_COUNT], nic) as network:
        plan, names, runs = build_server_plan(network), [], []
        for _, mebibytes, tensor_count in settings:
            if tensor_count is None:
                names.append(f"Training step, {mebibytes} MiB")
                call = functools.partial(time_training_steps, network, STEP_WIDTH)
            else:
                names.append(f"Exchange, {mebibytes} MiB in {tensor_count} tensors")
                pass_count = 3 if mebibytes > 2 else 9
                call = functools.partial(time_exchanges, mebibytes * MIB, pass_count, 2, tensor_count)
            runs += [(Route.exact("allreduce", 2), call), (plan.route, call)]
        results = run_ranks(network, run_on_routes, runs, plan=plan)
    seconds = list(map(get_slowest_times, zip(*results, strict=True)))
    yield from zip(settings, names, seconds[0::2], seconds[1::2], strict=True)


def compare_with_ring():
    rows, targets = [], []
    results = chain.from_iterable(map(time_ring_and_servers, (200e6, 400e6)))
    for (nic, mebibytes, tensor_count), name, ring, servers in results:
        speedup = statistics.median(ring) / statistics.median(servers)
        rows.append(
            {
                "Run": name,
                "NIC, Mbit/s": f"{nic / 1e6:.0f}",
                "DDP's ring, ms": format_spread(ring, 1000),
                "Servers, ms": format_spread(servers, 1000),
                "The NIC's limit, ms": f"{8000 * mebibytes * MIB / nic:.0f}",
                "Speedup": f"{speedup:.2f}x",
            }
        )
        goal = 1.4 if (mebibytes, tensor_count) == (16, 8) else 1
        targets.append(
            Target(
                f"{name}, at {nic / 1e6:.0f} Mbit/s", f"at least {goal}x", f"{speedup:.2f}x", speedup >= goal
            )
        )
    publish_results(
        "parameter_server",
        title="Parameter servers",
        method=(
            "Four workers and four servers average exact gradients. A ring sends 1.5 times the gradients "
            "through each NIC and the servers need them once, so the limit is 1.5x. A training step is that "
            f"of a character transformer of width {STEP_WIDTH}. All eight processes share the machine's "
            "cores, which matters more on a faster link or a smaller model. Times are the median and the "
            "extremes of three passes, or of nine below 16 MiB."
        ),
        rows=rows,
        targets=targets,
    )


def record_learning_curve(task, seed, step_count):
    """Return each snapshot's (seconds, validation loss). The ranks share the evaluation, which is untimed."""
    rank = dist.get_rank()
    torch.manual_seed(seed)
    data, module, batch_size, learning_rate = TASKS[task]()
    model = DistributedDataParallel(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate, fused=True)
    generator, stragglers = torch.Generator().manual_seed(WORKER_COUNT * seed + rank), random.Random(seed)
    times, snapshots, start = [], [], time.perf_counter()
    for step in range(1, step_count + 1):
        if stragglers.randrange(WORKER_COUNT) == rank:
            time.sleep(STRAGGLER_SECONDS)
        optimizer.zero_grad()
        compute_loss(model, *data.sample_batch(batch_size, generator)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % SNAPSHOT_INTERVAL == 0:
            times.append(time.perf_counter() - start)
            snapshots.append(copy.deepcopy(module))
    dist.barrier()
    with torch.no_grad():
        shard = [tensor[rank::WORKER_COUNT] for tensor in data.validation]
        curve = torch.tensor([times, [compute_loss(snapshot, *shard) for snapshot in snapshots]])
    dist.all_reduce(curve[0], dist.ReduceOp.MAX)
    dist.all_reduce(curve[1].div_(WORKER_COUNT))
    return curve.T.tolist()


def record_learning_curves(step_count):
    return [record_learning_curve(*run, step_count) for run in TASK_SEED_PAIRS]


def measure_staleness():
    with create_rack_network([WORKER_COUNT + 2], 1e9) as network:
        synchronous = run_ranks(network, record_learning_curves, STEP_COUNT, plan=build_server_plan(network))[
            0
        ]
        stale = run_ranks(
            network, record_learning_curves, STALE_STEP_COUNT, plan=build_server_plan(network, staleness=2)
        )[0]
    rows, speedups = [], {}
    for (task, seed), synchronous_curve, stale_curve in zip(TASK_SEED_PAIRS, synchronous, stale, strict=True):
        seconds, target = min(synchronous_curve, key=lambda point: point[1])
        index = next((index for index, (_, loss) in enumerate(stale_curve) if loss <= target), None)
        stale_seconds = math.inf if index is None else stale_curve[index][0]
        step_speedup = synchronous_curve[-1][0] / STEP_COUNT / (stale_curve[-1][0] / STALE_STEP_COUNT)
        speedups.setdefault(task, []).append(seconds / stale_seconds)
        rows.append(
            {
                "Model": task,
                "Seed": seed,
                "Target loss": f"{target:.3f}",
                "Synchronous, s": f"{seconds:.2f}",
                "Staleness 2, s": "not reached" if index is None else f"{stale_seconds:.2f}",
                "Steps that staleness 2 took": f"over {STALE_STEP_COUNT}"
                if index is None
                else (index + 1) * SNAPSHOT_INTERVAL,
                "Gain a step": f"{step_speedup:.2f}x",
            }
        )
    publish_results(
        "parameter_server_staleness",
        title="Bounded staleness",
        method=(
            "Four workers and two servers on 1 Gbit/s NICs train small versions of the two example models "
            f"with AdamW. In each step one worker, drawn at random, sleeps {1000 * STRAGGLER_SECONDS:.0f} "
            f"ms. The target is the best validation loss of {STEP_COUNT} synchronous steps, evaluated every "
            f"{SNAPSHOT_INTERVAL}. Both runs have the same learning rate, batches and stragglers. Stale "
            "steps are faster, but more are needed, and how many more depends on the model. This is early "
            "in training, and says nothing of the loss at convergence. The plot is the first row."
        ),
        rows=rows,
        targets=[
            Target(
                f"{task}: time to the target loss, synchronous over staleness 2",
                "above 1x",
                f"{format_spread(task_speedups, digits=2)}x" if min(task_speedups) else "not reached",
                min(task_speedups) > 1,
            )
            for task, task_speedups in speedups.items()
        ],
        plot=Plot("seconds", "validation loss", {"Synchronous": synchronous[0], "Staleness 2": stale[0]}),
    )


if __name__ == "__main__":
    sections = {"ring": compare_with_ring, "staleness": measure_staleness}
    for section in sys.argv[1:] or sections:
        sections[section]()
