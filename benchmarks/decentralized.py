"""Decentralized peers against DDP, with a slow link and a slow worker that the labels do not show."""

import statistics
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.network import create_rack_network
from benchmarks.results import Plot, Target, format_spread, publish_results
from benchmarks.training import build_network_plan, get_slowest_times, run_ranks, time_exchanges
from examples.digits import ConvNet, DigitsDataset
from rackline.plan import RouteRequest
from rackline.worker import BalancedSampler

NIC_BANDWIDTH, SLOW_LINK_BANDWIDTH = 1e9, 1e8
BATCH_SIZE, STEP_COUNT, SECONDS_PER_SAMPLE = 16, 44, 0.003
WARM_UP_STEP_COUNT = 12
SLOWDOWN_STEP = 12
MIB = 2**20
DECENTRALIZED_REQUEST = RouteRequest(strategy="decentralized", fidelity="exact")


def train_digits(is_balanced):
    """Return each step's seconds and the validation loss."""
    torch.manual_seed(0)
    data, module = DigitsDataset(), ConvNet()
    model = DistributedDataParallel(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    images, labels = data.sample_batch(
        STEP_COUNT * BATCH_SIZE * dist.get_world_size(), torch.Generator().manual_seed(0)
    )
    sample_seconds = SECONDS_PER_SAMPLE * (3 if dist.get_rank() == 3 else 1)
    seconds = []
    for indices in BalancedSampler(labels, BATCH_SIZE, max_batch_size=None if is_balanced else BATCH_SIZE):
        start = time.perf_counter()
        time.sleep(sample_seconds * len(indices))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[indices]), labels[indices]).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    with torch.no_grad():
        inputs, targets = data.validation
        return seconds, torch.nn.functional.cross_entropy(module.eval()(inputs), targets).item()


def time_exchanges_with_slowdown(network):
    def throttle_link_at_step(step):
        if step == SLOWDOWN_STEP and dist.get_rank() == 0:
            network.add_slow_link(0, 1, SLOW_LINK_BANDWIDTH)

    return time_exchanges(4 * MIB, steps=30, before_step=throttle_link_at_step)


def main():
    runs = {}
    for name, has_slow_link, request, is_balanced in [
        ("DDP, slow link and slow worker", True, None, False),
        ("Trees alone", True, DECENTRALIZED_REQUEST, False),
        ("Trees and balancing", True, DECENTRALIZED_REQUEST, True),
        ("DDP, slow worker only", False, None, False),
        ("Balancing alone, slow worker only", False, DECENTRALIZED_REQUEST, True),
    ]:
        with create_rack_network([4], NIC_BANDWIDTH) as network:
            if has_slow_link:
                network.add_slow_link(0, 1, SLOW_LINK_BANDWIDTH)
            results = run_ranks(
                network, train_digits, is_balanced, plan=request and build_network_plan(network, request)
            )
        runs[name] = (
            get_slowest_times([seconds for seconds, _ in results])[WARM_UP_STEP_COUNT:],
            results[0][1],
        )

    with create_rack_network([4], NIC_BANDWIDTH) as network:
        ring_seconds, peer_seconds = (
            get_slowest_times(run_ranks(network, time_exchanges, 16 * MIB, 15, plan=plan))
            for plan in (None, build_network_plan(network, DECENTRALIZED_REQUEST))
        )
        slowdown_seconds = get_slowest_times(
            run_ranks(
                network,
                time_exchanges_with_slowdown,
                network,
                plan=build_network_plan(network, DECENTRALIZED_REQUEST),
            )
        )

    ddp_seconds, trees_only, combined_seconds, ddp_slow_worker_seconds, balancing_only = (
        statistics.mean(seconds) for seconds, _ in runs.values()
    )
    ddp_loss, _, combined_loss, *_ = (loss for _, loss in runs.values())
    overhead = statistics.mean(peer_seconds) / statistics.mean(ring_seconds) - 1
    threshold_seconds = 2 * statistics.median(slowdown_seconds[:SLOWDOWN_STEP])
    recovery_step_count = next(
        (
            index
            for index in range(len(slowdown_seconds))
            if max(slowdown_seconds[SLOWDOWN_STEP + index :][:3], default=threshold_seconds)
            < threshold_seconds
        ),
        None,
    )
    rows = [
        {"Run": name, "Step, ms": format_spread(seconds, 1000), "Validation loss": f"{loss:.4f}"}
        for name, (seconds, loss) in runs.items()
    ]
    rows += [
        {"Run": f"{name}, 16 MiB on uniform links", "Step, ms": format_spread(seconds, 1000)}
        for name, seconds in (("DDP's ring", ring_seconds), ("Peers", peer_seconds))
    ]
    publish_results(
        "decentralized",
        title="Decentralized peers",
        method=(
            "Four workers on 1 Gbit/s NICs train the digits network in exact mode, on the same global "
            "batches. The link between ranks 0 and 1, which DDP's ring uses, runs at 100 Mbit/s. Each "
            "sample also costs 3 ms of sleep, and 9 ms on the slow worker: this stands in for accelerators "
            "of different speeds. Steps are the median and the 10th to 90th percentile after step "
            f"{WARM_UP_STEP_COUNT}; ratios are of means, so they include the link measurements. Trees alone "
            f"gain {ddp_seconds / trees_only:.2f}x, and balancing alone "
            f"{ddp_slow_worker_seconds / balancing_only:.2f}x (its limit is 2.5x). In the plot, the link "
            f"slows down at step {SLOWDOWN_STEP} of averaging 4 MiB."
        ),
        rows=rows,
        targets=[
            Target(
                "Against DDP, with a slow link and a slow worker",
                "at least 2x at the same loss",
                f"{ddp_seconds / combined_seconds:.2f}x, loss {combined_loss / ddp_loss - 1:+.2%}",
                ddp_seconds / combined_seconds >= 2 and combined_loss <= ddp_loss * 1.01,
            ),
            Target(
                "Steps to adapt to a slowed link",
                "at most 10",
                str(recovery_step_count),
                recovery_step_count is not None and recovery_step_count <= 10,
            ),
            Target("Cost over a ring on uniform links", "at most 25%", f"{overhead:+.0%}", overhead <= 0.25),
        ],
        plot=Plot("step", "seconds", {"Peers": list(enumerate(slowdown_seconds))}),
    )


if __name__ == "__main__":
    main()
