"""Roles exit with the job, and the death of a process makes no other hang."""

import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from rackline.sync import Bucket, Parameter, SyncError
from rackline.sync.offload import engine_socket
from tests.cluster import wait_until
from tests.integration.offload.jobs import (
    build_engine_plan,
    build_server_plan,
    build_switch_plan,
    create_communicator,
    run_job,
    start_roles,
    wait_for_exit_codes,
)
from tests.ranks import create_context, run_ranks

pytestmark = pytest.mark.slow

parametrize_roles = pytest.mark.parametrize(
    "plan", [build_server_plan(), build_switch_plan(), build_engine_plan()], ids=["servers", "switch", "nic"]
)


def run_step(communicator, size=2**20):
    return communicator.all_reduce(Bucket(torch.ones(size), (Parameter(0, (size,)),))).wait()


def train_until_process_is_killed(rank, plan, role_pid, delay):
    """Train until rank 2 kills `role_pid`, or itself, after `delay` seconds."""
    communicator = create_communicator(plan, create_context())
    run_step(communicator)
    dist.barrier()
    if rank == 2:
        killer = threading.Timer(delay, os.kill, (role_pid or os.getpid(), signal.SIGKILL))
        killer.start()
        if not delay:
            killer.join()
    with pytest.raises(RuntimeError, match="gradient exchange"):
        while True:
            run_step(communicator)
    # Survivors stay alive until all have raised, so that none is released by another's exit.
    store = create_context("survivors").store
    store.set(str(rank), "")
    store.wait([str(survivor) for survivor in range(3 if role_pid else 2)])
    return True


@parametrize_roles
@pytest.mark.parametrize("delay", [0, 0.05])
def test_worker_death_raises_in_other_workers(plan, delay):
    assert run_job(plan, train_until_process_is_killed, None, delay, may_die={2}) == [True, True, None]


@parametrize_roles
@pytest.mark.parametrize(("role_index", "delay"), [(0, 0), (1, 0.05)])
def test_role_death_raises_in_all_workers_and_other_roles_exit_zero(plan, role_index, delay):
    with start_roles(plan) as (plan, roles):
        assert run_ranks(3, train_until_process_is_killed, plan, roles[role_index].pid, delay) == [True] * 3
        assert wait_for_exit_codes(roles) == [
            -signal.SIGKILL if index == role_index else 0 for index in range(len(roles))
        ]


def train_with_pause(rank, plan):
    communicator = create_communicator(plan, create_context(timeout=timedelta(seconds=240)))
    run_step(communicator)
    # Longer than the watchdog's interval, first for all ranks and then for one.
    time.sleep(1.2 if rank else 3.5)
    return run_step(communicator).mean().item()


def test_pause_between_steps_does_not_trigger_watchdog():
    assert run_job(build_switch_plan(), train_with_pause) == [pytest.approx(1)] * 3


def train_one_step(rank, plan):
    return run_step(create_communicator(plan, create_context())).mean().item()


def train_until_all_roles_connect(rank, plan):
    """Train one step and wait for all roles to connect: an unconnected role would not see the store close."""
    result = train_one_step(rank, plan)
    connection_count = plan.world_size + len(plan.servers) + 2 * len(plan.workers)

    def are_roles_connected():
        tables = "".join(table.read_text() for table in Path("/proc/net").glob("tcp*"))
        return tables.count(f":{plan.store_port:04X} 01 ") >= connection_count

    if rank == 0:
        wait_until(are_roles_connected, "every role to reach the store")
    dist.barrier()
    return result


def test_unused_roles_exit_with_workers():
    plan = build_server_plan(engine_cores=1)
    assert run_job(plan, train_until_all_roles_connect) == [pytest.approx(1)] * 3


def terminate_roles(rank, plan, pids):
    run_step(create_communicator(plan, create_context()))
    dist.barrier()
    if rank == 0:
        for pid in pids:
            os.kill(pid, signal.SIGTERM)
        while any(os.path.exists(f"/proc/{pid}") for pid in pids):  # noqa: PTH110
            time.sleep(0.02)
    dist.barrier()


def test_serving_and_idle_roles_exit_zero_on_sigterm():
    with start_roles(build_server_plan(server_count=1, engine_cores=1)) as (plan, roles):
        run_ranks(3, terminate_roles, plan, [role.pid for role in roles])
        assert wait_for_exit_codes(roles) == [0] * 4


def reduce_shared_bucket(rank, plan):
    bucket = torch.full((1000,), float(rank))
    view = bucket[500:]
    communicator = create_communicator(plan, create_context())
    communicator.all_reduce(Bucket(bucket, (Parameter(0, (1000,)),))).wait()
    mappings = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/torch_" in line
    ]
    return view.mean().item(), [line.endswith("(deleted)") for line in mappings]


def test_engine_reduces_bucket_in_place_in_unlinked_shared_memory():
    assert run_job(build_engine_plan(), reduce_shared_bucket) == [(pytest.approx(1), [True])] * 3


def train_with_full_shared_memory(rank, plan):
    if rank == 1:
        engine_socket.SHARED_MEMORY_DIRECTORY = "/proc"  # which has no free space
    with pytest.raises(RuntimeError, match="no space for" if rank == 1 else "gradient exchange"):
        run_step(create_communicator(plan, create_context()))
    dist.barrier()


@pytest.mark.parametrize(
    "plan", [build_engine_plan(), build_engine_plan(racks=(1, 1), processes_per_worker=2)]
)
def test_full_shared_memory_raises_in_every_rank(plan):
    run_job(plan, train_with_full_shared_memory)


def connect_to_missing_server(rank, plan):
    with pytest.raises(SyncError, match="timed out after 1 s: server 0 on node s0 did not register"):
        create_communicator(plan, create_context(timeout=timedelta(seconds=1)))


def test_rendezvous_timeout_names_missing_role():
    with start_roles(replace(build_server_plan(racks=(1,)), servers=())) as (plan, _):
        run_ranks(1, connect_to_missing_server, replace(build_server_plan(racks=(1,)), port=plan.port))


def train_different_models(rank, plan):
    with pytest.raises(RuntimeError, match="gradient exchange"):
        run_step(create_communicator(plan, create_context()), 1000 + rank)


def test_server_rejects_ranks_with_different_models():
    with start_roles(build_server_plan(server_count=1)) as (plan, roles):
        run_ranks(3, train_different_models, plan)
        assert wait_for_exit_codes(roles) == [1]


SLOW_RANK_SCRIPT = """
import os, sys, time, torch, torch.distributed as dist
from rackline.plan import Plan
from rackline.sync import Bucket, CommContext, Parameter
from rackline.sync.staleness import StaleGradientQueue
child = os.fork()
communicator = StaleGradientQueue(Plan.from_json(sys.argv[1]), CommContext(int(not child), dist.HashStore()))
for step in range(4):
    time.sleep(0.5 * (not child and step >= 2))
    result = communicator.all_reduce(Bucket(torch.ones(2**20), (Parameter(0, (2**20,)),))).wait()
assert result.eq(1).all()
if child:
    import atexit
    atexit._run_exitfuncs()
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_stale_rank_drains_its_pushes_before_exit():
    with start_roles(build_server_plan(racks=(1, 1), staleness=2)) as (plan, roles):
        env = os.environ | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        env["PYTHONPATH"] = ""  # Excludes tests/startup, which would skip the garbage collections at exit.
        command = [sys.executable, "-c", SLOW_RANK_SCRIPT, plan.to_json()]
        completed = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
        assert completed.returncode == 0, completed.stderr
        assert wait_for_exit_codes(roles) == [0, 0]
