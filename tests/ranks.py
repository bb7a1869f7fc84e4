"""Runs a function on several gloo ranks, forked from a process into which conftest.py preloads torch."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from rackline.adapters import install
from rackline.sync import CommContext
from rackline.worker.recorder import get_recorder

RANK_TIMEOUT = timedelta(seconds=600)

_context = multiprocessing.get_context("forkserver")


def run_ranks(world_size, function, *arguments, may_die=()):
    """Return each rank's `function(rank, *arguments)`, called with the default process group initialized.

    `function` must be importable. The first rank to raise or die fails the test, except that ranks in
    `may_die` may be killed, and then return None. No process outlives the call.
    """
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        processes = [
            _context.Process(target=_run_rank, args=(directory, rank, world_size, function, arguments))
            for rank in range(world_size)
        ]
        try:
            for process in processes:
                process.start()
            _wait_for_ranks(processes, directory, may_die)
        finally:
            for process in processes:
                if process.pid:
                    process.kill()
                    process.join()
        paths = [directory / f"{rank}.result" for rank in range(world_size)]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]


def create_context(name="", **fields):
    """Return a context for a Communicator inside `run_ranks`. Each Communicator needs its own `name`."""
    store = dist.PrefixStore(f"test/{name}", dist.distributed_c10d._get_default_store())
    return CommContext(dist.get_rank(), store, **{"timeout": RANK_TIMEOUT, **fields})


def install_plan(plan):
    """Attach the adapters to this process, as the launcher does."""
    install(plan, get_recorder())


def _wait_for_ranks(processes, directory, may_die):
    running = {process.sentinel: rank for rank, process in enumerate(processes)}
    deadline = time.monotonic() + RANK_TIMEOUT.total_seconds()
    while running:
        exited = wait(running, deadline - time.monotonic())
        assert exited, f"ranks {sorted(running.values())} hang"
        for rank in map(running.pop, exited):
            processes[rank].join()
            errors = sorted(directory.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
            assert not errors, f"rank {errors[0].stem} raised:\n{errors[0].read_text()}"
            exit_code = processes[rank].exitcode
            assert exit_code == 0 or rank in may_die, f"rank {rank} exited with {exit_code}"


def _run_rank(directory, rank, world_size, function, arguments):
    os.environ.update(
        RANK=str(rank), WORLD_SIZE=str(world_size), MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo"
    )
    torch.set_num_threads(1)
    gc.freeze()  # A full collection would write to every inherited object, and so copy its page.
    # With more ranks than cores, gloo's socket thread would preempt a lock's holder and spin on the lock.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        store = dist.FileStore(str(directory / "store"), -1)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=RANK_TIMEOUT)
        (directory / f"{rank}.result").write_bytes(pickle.dumps(function(rank, *arguments)))
    except BaseException:
        (directory / f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)
