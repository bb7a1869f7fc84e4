"""Runs a function as every rank of a job on a shaped network, with or without the runtime."""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.network import Host, Network
from rackline.adapters import install
from rackline.plan import Level, Member, Plan, Route, RouteRequest
from rackline.plan.routes import select_route
from rackline.worker.log import log_message
from rackline.worker.recorder import get_recorder

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo"])
_ports = iter(range(20000, 30000, 4))


def build_member(network: Network, host: int, index: int = 0) -> Member:
    name = f"host{host}"
    return Member(name, index, network.hosts[host].address, (name, f"rack{network.hosts[host].rack}"))


def build_network_plan(
    network: Network, request: RouteRequest | None = None, workers: int | None = None, **fields: Any
) -> Plan:
    """Return the Plan for a worker on each of the first `workers` hosts, from correct node labels."""
    members = [build_member(network, host, host) for host in range(len(network.hosts))]
    nics = {member.node: host.nic for member, host in zip(members, network.hosts, strict=True) if host.nic}
    uplinks = {member.domains[1]: network.uplink for member in members if network.uplink}
    levels = (Level("node", bandwidths=nics), Level("rack", bandwidths=uplinks))
    plan = Plan(workers=tuple(members[:workers]), levels=levels, **fields)
    # The processes share the cores, which the planner would learn from a CPU limit.
    return select_route(
        replace(plan, cpu_share=min(1, os.cpu_count() / len(plan.members))), request or RouteRequest()
    )


def with_fixed_route(plan: Plan, route: Route | None = None) -> Plan:
    """Return `plan` with `route`, by default its own, and with route tuning disabled."""
    return replace(plan.with_route(route or plan.route), alternatives=(), tuning=None)


def assign_addresses(plan: Plan) -> Plan:
    """Return `plan` with unique ports and a token, unless it has them."""
    return plan if plan.token else replace(plan, port=(port := next(_ports)), token=f"{os.getpid()}-{port}")


def run_ranks(
    network: Network,
    function: Callable[..., Any],
    *arguments: Any,
    plan: Plan | None = None,
    hosts: Sequence[int] | None = None,
    timeout: float = 600,
    role_cores: set[int] | None = None,
) -> list[Any]:
    """Return each rank's `function(*arguments)`, called with the gloo world ready.

    With a `plan`, the runtime attaches, and every member runs on the host that has its address.
    Without one it is plain PyTorch, one rank on each of `hosts`. `role_cores` confines the plan's roles.
    """
    plan = plan and assign_addresses(plan)
    port = plan.port if plan else next(_ports)
    by_address = {host.address: host for host in network.hosts}
    roles = []
    if plan:
        ranks = [by_address[plan.get_worker(rank).host] for rank in range(plan.world_size)]
        engines = plan.workers if plan.engine_cores else ()
        for role, members in (
            ("server", plan.servers),
            ("aggregator", plan.aggregators),
            ("engine", engines),
        ):
            roles += [(by_address[member.host], role, index) for index, member in enumerate(members)]
    else:
        ranks = [network.hosts[host] for host in hosts] if hosts else network.hosts
    env = {"MASTER_ADDR": ranks[0].address, "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "eth0"}

    pipes = [_context.Pipe(duplex=False) for _ in ranks]
    processes = [
        _context.Process(target=_run_role, args=(host, env, plan, role, index, role_cores))
        for host, role, index in roles
    ]
    for rank, (host, (_, sender)) in enumerate(zip(ranks, pipes, strict=True)):
        local_rank = rank % plan.processes_per_worker if plan else 0
        rank_env = env | {"RANK": str(rank), "WORLD_SIZE": str(len(ranks)), "LOCAL_RANK": str(local_rank)}
        processes.append(
            _context.Process(target=_run_rank, args=(host, rank_env, plan, sender, function, arguments))
        )
    try:
        # The fork server reads these variables when it imports torch. The caller's environment is restored.
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1", TORCH_CPP_LOG_LEVEL="ERROR"):
            for process in processes:
                process.start()
        for _, sender in pipes:
            sender.close()
        return _collect_results([receiver for receiver, _ in pipes], time.monotonic() + timeout)
    finally:
        for process in (process for process in reversed(processes) if process.pid):
            process.join(0.2)
            process.kill()
            process.join()


def _collect_results(receivers: list[Connection], deadline: float) -> list[Any]:
    results = {}
    while pending := [receiver for receiver in receivers if receiver not in results]:
        if not (ready := wait(pending, deadline - time.monotonic())):
            raise TimeoutError("the ranks did not finish")
        results |= {receiver: receiver.recv() for receiver in ready}  # EOFError if a rank died
    return [results[receiver] for receiver in receivers]


def _enter_host(host: Host, env: dict[str, str]) -> None:
    host.enter_namespace()
    os.environ.update(env)
    torch.set_num_threads(1)


def _run_role(
    host: Host, env: dict[str, str], plan: Plan, role: str, index: int, cores: set[int] | None
) -> None:
    from rackline.sync.offload import serve

    _enter_host(host, env)
    if cores:
        os.sched_setaffinity(0, cores)
    serve(plan, role, index, log_message)


def _run_rank(
    host: Host,
    env: dict[str, str],
    plan: Plan | None,
    result: Connection,
    function: Callable[..., Any],
    arguments: tuple,
) -> None:
    _enter_host(host, env)
    if plan:
        install(plan, get_recorder())
    dist.init_process_group("gloo")
    value = function(*arguments)
    dist.barrier()
    result.send(value)


class _GradientSource(torch.nn.Module):
    """Produces dense random gradients with almost no compute."""

    def __init__(self, gradient_bytes: int, tensors: int) -> None:
        super().__init__()
        rows = max(1, gradient_bytes // 4 // tensors // 256)
        self.weights = torch.nn.ParameterList(torch.zeros(rows, 256) for _ in range(tensors))
        self.gradient = torch.randn(rows, 256, generator=torch.Generator().manual_seed(dist.get_rank()))

    def forward(self) -> list[torch.Tensor]:
        return [weight.view_as(weight) for weight in self.weights]


def time_exchanges(
    gradient_bytes: int,
    steps: int = 5,
    warm_up: int = 2,
    tensors: int = 8,
    before_step: Callable[[int], None] = lambda step: None,
) -> list[float]:
    """For `run_ranks`: return the seconds of each backward pass, whose only work is the all-reduce."""
    module = _GradientSource(gradient_bytes, tensors)
    model = DistributedDataParallel(module, init_sync=False)
    seconds = []
    for step in range(-warm_up, steps):
        before_step(step)
        outputs = model()
        dist.barrier()
        start = time.perf_counter()
        torch.autograd.backward(outputs, [module.gradient] * tensors)
        seconds.append(time.perf_counter() - start)
        model.zero_grad()
    return seconds[warm_up:]


def get_slowest_times(seconds_by_rank: Sequence[Sequence[float]]) -> list[float]:
    """Return each step's time on its slowest rank."""
    return [max(step) for step in zip(*seconds_by_rank, strict=True)]
