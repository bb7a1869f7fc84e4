"""The switch aggregator, a software model, against the best routes among the hosts alone.

Name sections to run only those: `python -m benchmarks.switch speed loss top-k-loss recall top-k`.
"""

import functools
import statistics
import sys
from dataclasses import replace
from itertools import pairwise
from unittest.mock import patch

import torch
import torch.distributed as dist

from benchmarks.network import create_rack_network
from benchmarks.profiled_training import (
    LEARNING_RATE,
    Workload,
    compute_loss,
    format_profile_columns,
    get_cpu_utilization,
    get_step_seconds,
    list_exchange_seconds,
    profile_training,
    run_on_routes,
)
from benchmarks.results import Plot, Target, format_spread, publish_results
from benchmarks.training import build_member, build_network_plan, run_ranks, with_fixed_route
from examples.char_lm import CharTransformer, Corpus
from rackline.adapters import get_adapters
from rackline.codecs import ErrorFeedback, Layout, create_compressor, topk
from rackline.plan import Aggregator, Route, RouteRequest
from rackline.plan.reasons import describe_route
from rackline.sync import Bucket, CommContext, Communicator, Parameter
from rackline.sync.offload.tree import AggregatorTree, create_compressors

PORT_BANDWIDTH, MEMORY_BYTES = 10e9, 32 * 2**20
LOSS_STEP_COUNT, GLOBAL_BATCH_SIZE = 300, 8
LOSS_METHOD = (
    f"with AdamW for {LOSS_STEP_COUNT} steps on a cosine schedule. All runs have the same initial weights "
    f"and global batches of {GLOBAL_BATCH_SIZE}, from one seed."
)
RECALL_STEPS = (0, 8, 16)
HOST_TOP_K_DENSITY = 0.045
"""The density of the all-gathered baseline. It is below the switch's, which favors the hosts."""
EXACT_REQUEST = RouteRequest(fidelity="exact")
SWITCH_TOP_K = RouteRequest(offload="switch", codec="topk")
SOFTWARE_MODEL_NOTE = "An aggregator is a software model on a CPU, with a 10 Gbit/s port and 32 MiB."


def create_network(racks, nic=None):
    return create_rack_network(racks, nic, extra=[(rack, PORT_BANDWIDTH) for rack in range(len(racks))])


def build_plan(network, racks, request):
    """Return the plan that the cost model selects, given an aggregator in each rack."""
    aggregators = tuple(
        Aggregator(
            **vars(build_member(network, sum(racks) + rack, rack)),
            memory=MEMORY_BYTES,
            workers=tuple(range(sum(racks[:rack]), sum(racks[: rack + 1]))),
            parent=0 if rack else None,
        )
        for rack in range(len(racks))
    )
    plan = with_fixed_route(build_network_plan(network, request, sum(racks), aggregators=aggregators))
    return plan if plan.offload == "switch" else replace(plan, aggregators=())


def get_received_kilobytes(profiles):
    return statistics.mean(profile.received_bytes for profile in profiles) / 1000


def measure_speed():
    rows, targets = [], []
    for nic in (10e6, 40e6):
        with create_network([8], nic) as network:
            plans = [build_plan(network, [8], RouteRequest(offload=offload)) for offload in ("none", "auto")]
            hosts, switch = runs = [
                run_ranks(network, profile_training, network, Workload(6, batch_size=1), plan=plan)
                for plan in plans
            ]
        for plan, profiles in zip(plans, runs, strict=True):
            rows.append(
                {
                    "NIC, Mbit/s": f"{nic / 1e6:.0f}",
                    "Route": describe_route(plan),
                    "kB to a worker": f"{get_received_kilobytes(profiles):.0f}",
                    "Exchange, ms": format_spread(list_exchange_seconds(profiles), 1000),
                    **format_profile_columns(profiles),
                }
            )
        host_seconds, switch_seconds = (statistics.median(list_exchange_seconds(run)) for run in runs)
        speedup, is_selected = host_seconds / switch_seconds, plans[1].offload == "switch"
        targets.append(
            Target(
                f"Exchange against the best host route, at {nic / 1e6:.0f} Mbit/s",
                "`auto` selects the switch; at least 1.5x",
                f"{'selected' if is_selected else 'not selected'}; {speedup:.2f}x "
                f"(whole step {get_step_seconds(hosts) / get_step_seconds(switch):.2f}x, "
                f"at {get_cpu_utilization(switch):.0%} CPU utilization)",
                is_selected and speedup >= 1.5,
            )
        )
    publish_results(
        "switch",
        title="Switch aggregator: against the best host route",
        method=(
            f"{SOFTWARE_MODEL_NOTE} Eight workers in one rack train the character transformer with AdamW, on "
            "one sample each, at fidelity `high`. The cost model selects both routes, one with offloads "
            "ruled out. A host route carries the gradients 1.75 times each way and the switch once, so the "
            "limit is 1.75x. The exchange runs from the last worker's first bucket to the end of its "
            "backward pass. All nine processes share the machine's cores, so near 100% CPU utilization "
            "those bound the step, and not the link. Times are the median and the extremes of six steps."
        ),
        rows=rows,
        targets=targets,
    )


def train_to_validation_loss(racks, request, **model_options):
    """Return rank 0's profile."""
    batch_size = GLOBAL_BATCH_SIZE // sum(racks)
    workload = Workload(LOSS_STEP_COUNT - 5, batch_size, should_validate=True, **model_options)
    with create_network(racks) as network:
        plan = build_plan(network, racks, request)
        return run_ranks(network, profile_training, network, workload, plan=plan)[0]


def measure_loss():
    model_options, request = {"width": 64, "context": 16}, RouteRequest(offload="switch", codec="adaptive")
    exact_loss = train_to_validation_loss([1], EXACT_REQUEST, **model_options).validation_loss
    rows, targets = [{"Run": "Exact, in one process", "Validation loss": f"{exact_loss:.4f}"}], []
    for name, racks in (("One rack of 8", [8]), ("2 racks of 2", [2, 2])):
        loss = train_to_validation_loss(racks, request, **model_options).validation_loss
        change = loss / exact_loss - 1
        rows.append({"Run": name, "Validation loss": f"{loss:.4f}"})
        targets.append(
            Target(f"{name}: loss against exact", "within 0.5%", f"{change:+.2%}", change <= 0.005)
        )
    publish_results(
        "switch_loss",
        title="Switch aggregator: validation loss with `adaptive`",
        method=f"{SOFTWARE_MODEL_NOTE} A character transformer of width 64 trains {LOSS_METHOD}",
        rows=rows,
        targets=targets,
    )


def measure_top_k_loss():
    exact, sparse = train_to_validation_loss([1], EXACT_REQUEST), train_to_validation_loss([2], SWITCH_TOP_K)
    change = sparse.validation_loss / exact.validation_loss - 1
    byte_ratio = sum(parameter.nbytes for parameter in CharTransformer().parameters()) / sparse.received_bytes
    publish_results(
        "switch_top_k_loss",
        title="Switch aggregator: validation loss with `topk`",
        method=(
            f"{SOFTWARE_MODEL_NOTE} The character transformer trains {LOSS_METHOD} The scaling, the bits of "
            "a value and the residual's decay were chosen on an MLP, an LSTM and a transformer of a twelfth "
            "the size. Bytes are the kernel's count, with packet headers and acknowledgments."
        ),
        rows=[
            {"Run": name, "Validation loss": f"{profile.validation_loss:.4f}"}
            for name, profile in (("Exact, in one process", exact), ("One rack of 2", sparse))
        ],
        targets=[
            Target("Loss against exact", "within 3%", f"{change:+.2%}", change <= 0.03),
            Target("Bytes to a worker, of float32", "at most 1/30", f"1/{byte_ratio:.1f}", byte_ratio >= 30),
        ],
    )


def compute_recalls():
    """Return the switch's recall, the hosts' recall and the switch's unscaled recall, at `RECALL_STEPS`."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    data, model = Corpus(), CharTransformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    generator = torch.Generator().manual_seed(rank)
    parameters = tuple(Parameter(key, tuple(weight.shape)) for key, weight in enumerate(model.parameters()))
    layout = Layout.from_parameters(parameters)
    is_candidate = torch.cat([torch.full((block.length,), not block.is_exact) for block in layout.blocks])
    plan, recalls = get_adapters().context.plan, []
    ranges = list(pairwise((0, *AggregatorTree(plan).get_chunk_boundaries("topk", layout), layout.numel)))
    compressors = [create_compressors("topk", layout.slice(*bounds))[1] for bounds in ranges]

    def compute_selection_mask(values):
        parts = zip(compressors, values.split([stop - start for start, stop in ranges]), strict=True)
        replies = [compressor.decompress(compressor.compress(part)) for compressor, part in parts]
        return is_candidate & (torch.cat(replies) != 0)

    for step in range(max(RECALL_STEPS) + 1):
        optimizer.zero_grad()
        compute_loss(model, *data.sample_batch(4 if step in RECALL_STEPS else 1, generator)).backward()
        gradients = torch.cat([weight.grad.flatten() for weight in model.parameters()])
        dist.all_reduce(total := gradients.clone())
        if step in RECALL_STEPS:
            dist.all_reduce(host_sum := gradients * compute_selection_mask(gradients))
            # A new Communicator has no residual, so it sees this step's gradients alone.
            communicator = Communicator(plan, CommContext(rank, dist.HashStore()))
            switch_sum = communicator.all_reduce(Bucket(gradients, parameters)).wait()
            communicator.close()
            is_expected, is_sent = compute_selection_mask(total), switch_sum != 0
            unscaled_indices = (total * is_candidate).abs().topk(int(is_expected.sum())).indices
            hits = (
                is_sent[is_expected],
                compute_selection_mask(host_sum)[is_expected],
                is_sent[unscaled_indices],
            )
            recalls.append([is_found.float().mean().item() for is_found in hits])
        for weight, (_, values) in zip(
            model.parameters(), Bucket(total, parameters).split_by_parameter(), strict=True
        ):
            weight.grad.copy_(values.view_as(weight) / world_size)
        optimizer.step()
    return recalls


def measure_recall():
    rows, targets = [], []
    for name, racks in (("One rack of 8", [8]), ("2 racks of 4", [4, 4]), ("4 racks of 2", [2] * 4)):
        with create_network(racks) as network:
            plan = build_plan(network, racks, SWITCH_TOP_K)
            switch, hosts, unscaled = zip(*run_ranks(network, compute_recalls, plan=plan)[0], strict=True)
        rows.append(
            {
                "Job": name,
                "Switch, %": format_spread(switch, 100, 1),
                "Hosts, %": format_spread(hosts, 100, 1),
                "Switch, of the unscaled top k, %": format_spread(unscaled, 100, 1),
            }
        )
        targets.append(
            Target(f"{name}: lowest recall", "at least 95%", f"{min(switch):.1%}", min(switch) >= 0.95)
        )
    publish_results(
        "switch_recall",
        title="Switch aggregator: recall of the global top k",
        method=(
            f"{SOFTWARE_MODEL_NOTE} The gradients are the character transformer's at steps "
            f"{', '.join(map(str, RECALL_STEPS))}, as one bucket. The reference is the top k of each chunk "
            "of their exact sum over 8 workers, scaled by row and column as on the switch, without the "
            "small tensors that are always sent whole. For the hosts, each selects as many of its own "
            "values, and the largest of their sum count. The last column is the overlap with the k largest "
            "unscaled sums of the bucket, which the switch does not aim for, since selecting those costs "
            "more loss. Figures are the median and the extremes."
        ),
        rows=rows,
        targets=targets,
    )


class AllGatherTopKHook:
    """The top-k host baseline of the papers: every worker all-gathers the other workers' entries."""

    def __init__(self, density):
        self._density = density

    def __call__(self, feedbacks, bucket):
        values, world_size = bucket.buffer(), dist.get_world_size()
        key = tuple(map(id, bucket.parameters()))
        if key not in feedbacks:
            layout = Layout.from_parameters(enumerate(parameter.shape for parameter in bucket.parameters()))
            with patch.object(topk, "TOP_K_DENSITY", self._density):
                feedbacks[key] = ErrorFeedback(create_compressor("topk", layout))
        payload = feedbacks[key].compress(values, weight=1 / world_size)
        payloads = payload.new_empty(world_size, len(payload))

        def sum_payloads(gathered):
            gathered.wait()
            return feedbacks[key].compressor.decompress_reduce(payloads, values, accumulate=False)

        return dist.all_gather(list(payloads), payload, async_op=True).get_future().then(sum_payloads)


def measure_top_k():
    switch, gathered = "Switch", f"Hosts, all-gathered, {HOST_TOP_K_DENSITY:.1%}"
    sparser, reselected = (
        f"Hosts, all-gathered, {topk.TOP_K_DENSITY:.0%}",
        f"Hosts, hierarchical, {topk.TOP_K_DENSITY:.0%}",
    )
    hooks = {
        gathered: AllGatherTopKHook(HOST_TOP_K_DENSITY),
        sparser: AllGatherTopKHook(topk.TOP_K_DENSITY),
    }
    workload = Workload(3, batch_size=1, context=16, warm_up_step_count=2)
    rows, runs = [], {}
    for worker_count, nic, names in (
        (2, 1e9, (switch, gathered)),
        (16, 1e9, (switch, gathered)),
        (16, 20e6, (switch, gathered, sparser, reselected)),
    ):
        with create_network([worker_count], nic) as network:
            plan, native = build_plan(network, [worker_count], SWITCH_TOP_K), Route.exact("allreduce", 2)
            routes = {switch: plan.route, reselected: replace(plan.route, offload="none")}
            train = functools.partial(profile_training, network, workload)
            calls = [(routes.get(name, native), functools.partial(train, hooks.get(name))) for name in names]
            results = run_ranks(network, run_on_routes, calls, plan=plan)
            for name, *profiles in zip(names, *results, strict=True):
                runs[worker_count, nic, name] = profiles
                rows.append(
                    {
                        "Workers": worker_count,
                        "NIC, Mbit/s": f"{nic / 1e6:.0f}",
                        "Run": name,
                        "kB to a worker": f"{get_received_kilobytes(profiles):.0f}",
                        **format_profile_columns(profiles),
                    }
                )
    targets = []
    for nic in (1e9, 20e6):
        switch_profiles = runs[16, nic, switch]
        reduction = 1 - get_step_seconds(switch_profiles) / get_step_seconds(runs[16, nic, gathered])
        targets.append(
            Target(
                f"Step time saved against host top-k at {HOST_TOP_K_DENSITY:.1%}, "
                f"16 workers at {nic / 1e6:.0f} Mbit/s",
                "at least 75% (the paper: up to 91%)",
                f"{reduction:.0%}, at {get_cpu_utilization(switch_profiles):.0%} CPU utilization",
                reduction >= 0.75,
            )
        )
    kilobytes = {
        name: [(count, get_received_kilobytes(runs[count, 1e9, name])) for count in (2, 16)]
        for name in (switch, gathered)
    }
    switch_growth, host_growth = (large / small for (_, small), (_, large) in kilobytes.values())
    targets.append(
        Target(
            "Bytes to a worker, 16 workers over 2",
            "constant, while the hosts' grow",
            f"{switch_growth:.2f}x; all-gathered {host_growth:.1f}x",
            switch_growth < 1.1 < host_growth,
        )
    )
    publish_results(
        "switch_scaling",
        title="Switch aggregator: top-k against top-k at the hosts",
        method=(
            f"{SOFTWARE_MODEL_NOTE} The character transformer trains in one rack, on one short sample a "
            "worker. The switch selects about a tenth of the values. The hosts' `topk` codec selects "
            f"{topk.TOP_K_DENSITY:.0%} and loses more accuracy, so it is also run at "
            f"{HOST_TOP_K_DENSITY:.1%}. At the switch's density it would send nearly as much as a ring. "
            "The hierarchical route selects again at each sum. Where the CPU utilization nears 100%, the "
            "cores bound the step and the network does not. Bytes are the kernel's count. Steps are the "
            "median and the extremes of three."
        ),
        rows=rows,
        targets=targets,
        plot=Plot("workers", "kB to a worker", kilobytes),
    )


BENCHMARKS_BY_SECTION = {
    "speed": measure_speed,
    "loss": measure_loss,
    "top-k-loss": measure_top_k_loss,
    "recall": measure_recall,
    "top-k": measure_top_k,
}

if __name__ == "__main__":
    for section in sys.argv[1:] or BENCHMARKS_BY_SECTION:
        BENCHMARKS_BY_SECTION[section]()
