"""The entry point of a server, aggregator or engine process."""

import os
import signal
import threading
import traceback
from collections.abc import Callable
from pkgutil import resolve_name
from queue import SimpleQueue
from typing import NoReturn

import torch.distributed as dist

from rackline.plan import Plan
from rackline.plan.model import Role
from rackline.sync.offload.rendezvous import register_role, wait_until_requested
from rackline.sync.offload.service import ExitCallback, PeerLostError, Service

_SERVICES_BY_ROLE = {
    "server": "rackline.sync.offload.parameter_server:ParameterServer",
    "aggregator": "rackline.sync.offload.aggregator:Aggregator",
    "engine": "rackline.sync.offload.engine:Engine",
}


def serve(plan: Plan, role: Role, index: int, log_message: Callable[[str], None]) -> NoReturn:
    """Run `role` until the workers disconnect or a signal arrives, then exit the process.

    The exit code is 1 only for an error in the role itself. After the loss of a peer it is 0, so that the
    peer is reported as the root cause. `log_message` receives the cause of the exit.
    """
    exit_causes: SimpleQueue[BaseException | None] = SimpleQueue()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: exit_causes.put(None))
    # Python handles no signal while its main thread waits in gloo.
    threading.Thread(target=_run_service, args=(plan, role, index, exit_causes.put), daemon=True).start()
    error, exit_code = exit_causes.get(), 0
    if error:
        log_message(f"{role} {index} stops: {error}")
        if not _is_peer_failure(error):
            traceback.print_exception(error)
            exit_code = 1
    # A normal exit would wait for threads that are blocked in gloo, or abort when one of them wakes.
    os._exit(exit_code)


def _run_service(plan: Plan, role: Role, index: int, request_exit: ExitCallback) -> None:
    try:
        if (store := wait_until_requested(plan, role)) is not None:
            service: Service = resolve_name(_SERVICES_BY_ROLE[role])(plan, index, store, request_exit)
            register_role(store, index)
            service.run()
    except Exception as error:
        request_exit(error)
    else:
        request_exit(None)


def _is_peer_failure(error: BaseException) -> bool:
    # Gloo's errors have no class of their own, but they name the source file that raised them.
    is_gloo_error = "third_party/gloo" in str(error)
    return is_gloo_error or isinstance(error, PeerLostError | ConnectionError | dist.DistNetworkError)
