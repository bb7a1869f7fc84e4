import os

import numba

from tests.cluster import find_free_port
from tests.ranks import run_ranks


def run_workers(worker_count, function, *arguments, jit_enabled=False, **options):
    """Run `function(*arguments)` in `worker_count` processes with env:// rendezvous; return the results."""
    port = find_free_port()
    return run_ranks(worker_count, _run_worker, port, jit_enabled, function, arguments, **options)


def _run_worker(rank, port, jit_enabled, function, arguments):
    os.environ.update(MASTER_PORT=str(port), XDG_CACHE_HOME=os.devnull)
    numba.config.DISABLE_JIT = not jit_enabled
    return function(*arguments)
