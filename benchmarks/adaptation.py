"""The route that the ranks select from measurements, against the best forced route."""

import time
from dataclasses import replace
from statistics import mean, median

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.headline_script import BATCH_SIZE, CharConvNet, compute_loss
from benchmarks.network import Network, create_rack_network
from benchmarks.results import Target, publish_results
from benchmarks.training import build_network_plan, run_ranks, with_fixed_route
from examples.char_lm import Corpus
from rackline.adapters import get_adapters, install
from rackline.plan import Plan, RouteRequest
from rackline.plan.network import Network as PlanNetwork
from rackline.plan.reasons import describe_route
from rackline.plan.route_candidates import list_permitted_routes
from rackline.worker.recorder import get_recorder

ADAPTATION_STEPS, SCREENING_STEPS, TIMED_STEPS, FAST_TIMED_STEPS = 20, 5, 20, 100
FINALIST_COUNT = 2
SLOW_UPLINK, FAST_UPLINK, NIC_BANDWIDTH = 2e8, 2e9, 1e10

METHOD_DESCRIPTION = f"""\
The headline's convolutional model on two racks of one host, so that each rank has a core. Default settings
run for {ADAPTATION_STEPS} steps after the start, or after the link has slowed. Every route that `high`
permits is timed for {SCREENING_STEPS} steps. The fastest {FINALIST_COUNT} then alternate with the default
for {TIMED_STEPS} steps in the same processes, and the table has the medians. On the fast network, default
settings alternate with plain DDP for {FAST_TIMED_STEPS} steps, and the table has the means, which include
the ranks' periodic exchange of step times."""


class Trainer:
    """One model under `plan`, or under plain DDP if that is None."""

    def __init__(self, plan: Plan | None, corpus: Corpus) -> None:
        torch.manual_seed(0)
        self._corpus, self._generator = corpus, torch.Generator().manual_seed(dist.get_rank())
        self.model = DistributedDataParallel(CharConvNet(), init_sync=False)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3)
        forward = DistributedDataParallel.forward
        self._forward = forward if plan else forward.__wrapped__
        if plan:
            install(plan, get_recorder())
        self.run_steps(3)

    def run_steps(self, count: int) -> list[float]:
        """Return the seconds of each of `count` steps."""
        dist.barrier()
        seconds = []
        for _ in range(count):
            start = time.perf_counter()
            self._optimizer.zero_grad()
            batch = self._corpus.sample_batch(BATCH_SIZE, self._generator)
            compute_loss(lambda inputs: self._forward(self.model, inputs), *batch).backward()
            self._optimizer.step()
            seconds.append(time.perf_counter() - start)
        return seconds

    def describe_route(self) -> str:
        """Return a description of the model's current route."""
        return describe_route(get_adapters().ddp.models[self.model].plan)


def time_in_alternation(trainers: list[Trainer], step_count: int) -> list[list[float]]:
    """Return each trainer's step times, measured in alternating blocks of ten steps.

    An extra first step of each block is discarded, because it includes the other trainers' time.
    """
    seconds = [[] for _ in trainers]
    for _ in range(step_count // 10):
        for trainer, samples in zip(trainers, seconds, strict=True):
            samples += trainer.run_steps(11)[1:]
    return seconds


def compare_with_forced_routes(network: Network, plan: Plan, slows_down: bool) -> dict[str, object]:
    corpus = Corpus()
    adaptive = Trainer(plan, corpus)
    if slows_down:
        adaptive.run_steps(2 * ADAPTATION_STEPS)
        if dist.get_rank() == 0:
            network.set_uplink_bandwidth(SLOW_UPLINK)
    adaptive.run_steps(ADAPTATION_STEPS if slows_down else ADAPTATION_STEPS - 3)
    route = adaptive.describe_route()

    true_plan = build_network_plan(replace(network, uplink=SLOW_UPLINK))
    routes = list_permitted_routes(PlanNetwork(true_plan), RouteRequest())
    forced = [Trainer(with_fixed_route(true_plan, route), corpus) for route in routes]
    screening = torch.tensor([median(trainer.run_steps(SCREENING_STEPS)) for trainer in forced])
    dist.all_reduce(screening)
    finalists = [forced[index] for index in screening.argsort()[:FINALIST_COUNT]]
    seconds, *forced_seconds = map(median, time_in_alternation([adaptive, *finalists], TIMED_STEPS))
    best_seconds = min(forced_seconds)
    return build_row(
        route, seconds, finalists[forced_seconds.index(best_seconds)].describe_route(), best_seconds
    )


def compare_with_plain_ddp(plan: Plan) -> dict[str, object]:
    corpus = Corpus()
    trainers = [Trainer(plan, corpus), Trainer(None, corpus)]
    for trainer in trainers:
        trainer.run_steps(2 * ADAPTATION_STEPS)
    seconds, plain_seconds = map(mean, time_in_alternation(trainers, FAST_TIMED_STEPS))
    return build_row(trainers[0].describe_route(), seconds, "plain DDP", plain_seconds)


def build_row(route: str, seconds: float, baseline: str, baseline_seconds: float) -> dict[str, object]:
    return {
        "Selected route": route,
        "Step, ms": round(1000 * seconds, 1),
        "Baseline": baseline,
        "Its step, ms": round(1000 * baseline_seconds, 1),
    }


def main() -> None:
    rows = {}
    for name, slows_down in (
        ("Labels say 2 Gbit/s, the uplinks have 200 Mbit/s", False),
        ("Uplinks slow from 2 Gbit/s to 200 Mbit/s", True),
    ):
        with create_rack_network(
            (1, 1), NIC_BANDWIDTH, FAST_UPLINK if slows_down else SLOW_UPLINK
        ) as network:
            plan = build_network_plan(replace(network, uplink=FAST_UPLINK))
            rows[name] = run_ranks(network, compare_with_forced_routes, network, plan, slows_down, plan=plan)[
                0
            ]
    with create_rack_network((1, 1), nic=None) as network:
        plan = build_network_plan(network)
        rows["Unshaped links, no labels"] = run_ranks(network, compare_with_plain_ddp, plan, plan=plan)[0]
    targets = []
    for (name, row), limit in zip(rows.items(), (0.1, 0.1, 0.02), strict=True):
        overhead = row["Step, ms"] / row["Its step, ms"] - 1
        targets.append(
            Target(name, f"within {limit:.0%} of the baseline", f"{overhead:+.1%}", overhead <= limit)
        )
    publish_results(
        "adaptation",
        title="Wrong labels, a link that slows, and a fast network",
        method=METHOD_DESCRIPTION,
        rows=[{"Network": name, **row} for name, row in rows.items()],
        targets=targets,
    )


if __name__ == "__main__":
    main()
