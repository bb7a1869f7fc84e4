"""Adaptive precisions, outliers and route changes, under DDP with every kind of role in one job."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from rackline.adapters import get_adapters
from rackline.codecs.precision import ELEMENTWISE_ERROR_BOUND, STRICT_ERROR_BOUND
from tests.integration.adapters.ddp_scripts import DDP
from tests.integration.offload.jobs import build_route, build_server_plan, build_switch_plan, run_job
from tests.ranks import install_plan

pytestmark = pytest.mark.slow

WEIGHT_SHAPE = (96, 256)
ROUTES_BY_NAME = {
    "servers": build_route("parameter-server", "adaptive"),
    "switch": build_route("hierarchical", "adaptive", "switch"),
    "nic": build_route("hierarchical", "adaptive", "nic"),
    "trees": build_route("decentralized", "adaptive"),
}
STALENESS_BY_ROUTE = dict.fromkeys(ROUTES_BY_NAME, 0) | {"stale-servers": 1}


class UnknownOptimizer(torch.optim.SGD):
    """An optimizer that Rackline does not recognize, so the strict error bound applies."""


class GradientSource(torch.nn.Module):
    """A module whose two weights have its input as their gradients."""

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.zeros(WEIGHT_SHAPE) for _ in range(2))

    def forward(self, gradients):
        return (torch.stack(list(self.weights)) * gradients).sum()


def generate_gradients(step):
    """Return each rank's gradients: normal for the first weight, and heavy-tailed for the second."""
    generator = torch.Generator().manual_seed(step)
    gradients = torch.randn(dist.get_world_size(), 2, *WEIGHT_SHAPE, generator=generator)
    gradients[:, 1] *= torch.randn(WEIGHT_SHAPE, generator=generator).mul(0.7).exp()
    return gradients


def run_step(model, optimizer, gradients):
    optimizer.zero_grad()
    model(gradients[dist.get_rank()]).backward()
    optimizer.step()
    return torch.stack([weight.grad for weight in model.parameters()])


def get_relative_errors(actual, expected):
    return ((actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)).tolist()


def measure_errors(plan, optimizer_class):
    """Return each weight's error and precision once adapted, and the largest norm after an outlier."""
    model = DDP(GradientSource())
    optimizer = optimizer_class(model.parameters(), lr=0)
    for step in range(10):
        actual = run_step(model, optimizer, generate_gradients(step))
    expected = generate_gradients(step - plan.staleness).mean(0)
    hook = get_adapters().ddp.models[model].hook
    precisions = dict((hook._queue.communicators[0] if plan.staleness else hook.communicator).precisions)
    outlier = generate_gradients(10)
    outlier[1] *= 1e6
    norms = [run_step(model, optimizer, outlier).norm()]
    norms += [run_step(model, optimizer, generate_gradients(step)).norm() for step in range(11, 15)]
    return {
        "errors": get_relative_errors(actual, expected),
        "precisions": precisions,
        "norm_after_outlier": float(max(norms[plan.staleness + 1 :]) / expected.norm()),
    }


def change_routes(plan):
    """Return each step's gradients and errors, with a change of route every second step."""
    install_plan(plan.with_route(ROUTES_BY_NAME["servers"]))
    model = DDP(GradientSource())
    optimizer, results = UnknownOptimizer(model.parameters(), lr=0), []
    hosts, native = build_route("hierarchical", "int8"), build_route("allreduce")
    for route in [
        *ROUTES_BY_NAME.values(),
        hosts,
        ROUTES_BY_NAME["nic"],
        native,
        ROUTES_BY_NAME["switch"],
        ROUTES_BY_NAME["servers"],
        None,
    ]:
        for _ in range(2):
            gradients = generate_gradients(len(results))
            actual = run_step(model, optimizer, gradients)
            results.append((actual, max(get_relative_errors(actual, gradients.mean(0)))))
        if route:
            get_adapters().ddp.models[model].hook.configure(route)
    return results


def run_scripts(rank, plan):
    results = {"route_changes": change_routes(plan)}
    for name, staleness in STALENESS_BY_ROUTE.items():
        routed_plan = replace(
            plan.with_route(ROUTES_BY_NAME[name.removeprefix("stale-")]), staleness=staleness
        )
        install_plan(routed_plan)
        for optimizer_class in (torch.optim.SGD, UnknownOptimizer):
            results[name, optimizer_class] = measure_errors(routed_plan, optimizer_class)
    return results


@pytest.fixture(scope="module")
def results():
    return run_job(build_switch_plan(servers=build_server_plan().servers, engine_cores=1), run_scripts)


@pytest.mark.parametrize("route", STALENESS_BY_ROUTE)
@pytest.mark.parametrize(
    ("optimizer_class", "bound"),
    [(torch.optim.SGD, ELEMENTWISE_ERROR_BOUND), (UnknownOptimizer, STRICT_ERROR_BOUND)],
)
def test_adaptive_error_stays_within_optimizer_bound(results, route, optimizer_class, bound):
    # The bound is on the rounding error. The residual that is fed back adds up to 10% to one step's.
    assert max(results[0][route, optimizer_class]["errors"]) < 1.1 * bound
    assert all(result[route, optimizer_class] == results[0][route, optimizer_class] for result in results)


@pytest.mark.parametrize("route", STALENESS_BY_ROUTE)
def test_precisions_depend_on_measured_error_and_optimizer(results, route):
    elementwise, strict = (
        results[0][route, kind]["precisions"] for kind in (torch.optim.SGD, UnknownOptimizer)
    )
    assert elementwise[0] < elementwise[1]
    assert elementwise[0] < strict[0]


@pytest.mark.parametrize("route", STALENESS_BY_ROUTE)
def test_outlier_does_not_increase_later_gradient_norms(results, route):
    assert results[0][route, torch.optim.SGD]["norm_after_outlier"] < 1.5


def test_route_changes_keep_gradients_accurate_and_identical(results):
    for step, (actual, error) in enumerate(results[0]["route_changes"]):
        assert error < 2 * STRICT_ERROR_BOUND, step
        assert all(torch.equal(result["route_changes"][step][0], actual) for result in results)
