"""Plans with roles, and jobs whose roles are real processes."""

import multiprocessing
import os
import socket
import uuid
from contextlib import contextmanager
from dataclasses import replace

import torch

from rackline.plan import Aggregator, Route
from rackline.sync import Communicator
from rackline.sync.offload import serve
from rackline.sync.staleness import StaleGradientQueue
from rackline.worker.log import log_message
from tests.plans import build_member, build_placed_plan
from tests.ranks import RANK_TIMEOUT, run_ranks


def create_communicator(plan, context):
    """Return a connected Communicator, or a queue of them if `plan` has staleness."""
    if plan.staleness:
        return StaleGradientQueue(plan, context)
    communicator = Communicator(plan, context)
    communicator.connect()
    return communicator


def build_route(strategy, codec="none", offload="none"):
    """Return a route with `codec` between racks."""
    return Route(strategy, ("none", codec), ("mesh", "mesh"), offload)


def build_server_plan(codec="none", racks=(2, 1), server_count=2, **fields):
    servers = tuple(build_member(index % len(racks), f"s{index}", index) for index in range(server_count))
    plan = build_placed_plan(racks, servers=servers, **fields)
    return plan.with_route(build_route("parameter-server", codec))


def build_switch_plan(codec="none", racks=(2, 1), memory=2**22, parents=None, **fields):
    """Return a plan with an aggregator in each rack. `parents` defaults to the first for all others."""
    parents = parents or [None, *[0] * (len(racks) - 1)]
    aggregators = tuple(
        Aggregator(
            **vars(build_member(rack, f"a{rack}", rack)),
            memory=memory,
            workers=tuple(range(sum(racks[:rack]), sum(racks[: rack + 1]))),
            parent=parent,
        )
        for rack, parent in enumerate(parents)
    )
    plan = build_placed_plan(racks, aggregators=aggregators, **fields)
    return plan.with_route(build_route("hierarchical", codec, "switch"))


def build_engine_plan(codec="none", racks=(2, 1), **fields):
    plan = build_placed_plan(racks, engine_cores=1, **fields)
    return plan.with_route(build_route("hierarchical", codec, "nic"))


def run_role(plan, role, index):
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    serve(plan, role, index, log_message)


@contextmanager
def start_roles(plan, target=run_role):
    """Yield `plan` with a port and token of its own, and the processes of its roles."""
    with socket.socket() as reservation:
        # Bound but not listening: the store can use the port, and no outgoing connection can.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        plan = replace(plan, port=reservation.getsockname()[1] - 1, token=uuid.uuid4().hex)
        members_by_role = {
            "server": plan.servers,
            "aggregator": plan.aggregators,
            "engine": plan.workers if plan.engine_cores else (),
        }
        processes = [
            multiprocessing.get_context("forkserver").Process(target=target, args=(plan, role, index))
            for role, members in members_by_role.items()
            for index in range(len(members))
        ]
        try:
            for process in processes:
                process.start()
            yield plan, processes
        finally:
            for process in processes:
                if process.pid:
                    process.kill()
                    process.join()


def wait_for_exit_codes(processes):
    for process in processes:
        process.join(RANK_TIMEOUT.total_seconds())
    return [process.exitcode for process in processes]


def run_job(plan, function, *arguments, may_die=()):
    """Return each rank's `function(rank, plan, *arguments)`. The roles must then exit with code 0."""
    with start_roles(plan) as (plan, roles):
        results = run_ranks(plan.world_size, function, plan, *arguments, may_die=may_die)
        assert wait_for_exit_codes(roles) == [0] * len(roles)
    return results
