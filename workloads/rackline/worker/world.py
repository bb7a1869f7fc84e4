"""Checks that the processes that train form the planned world: one process group over all pods."""

import functools
import inspect
import multiprocessing
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from rackline.plan import Plan
from rackline.worker.context import ProcessContext
from rackline.worker.preload import call_in_script_process
from rackline.worker.recorder import get_recorder
from rackline.worker.rendezvous import wait_for_store
from rackline.worker.runtime_directory import Event

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_OPT_OUT_HINT = "If the processes are meant to train separately, set spec.independentWorkers: true."


class WorldGuard:
    """Observes `init_process_group` and optimizer steps in one process.

    `attach` is called with the Plan, adjusted to the actual process count, only when the process has joined
    the planned world. Any other process group therefore never reports a route.
    """

    def __init__(self, context: ProcessContext, attach: Callable[[Plan], None]) -> None:
        self._context, self._attach = context, attach
        self._optimizer_hook: Any = None
        self._unplanned_world_size: int | None = None

    def patch_init_process_group(self, c10d: Any) -> None:
        """Wrap `init_process_group` in the module `torch.distributed.distributed_c10d`."""
        original = c10d.init_process_group
        signature = inspect.signature(original)

        @functools.wraps(original)
        def init_process_group(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            if call.arguments.get("backend") == "fake":
                return original(*args, **kwargs)
            # A wrong group may never complete its rendezvous, so check the arguments first.
            if self._context.is_in_pod and (requested := _get_requested_rank_and_size(call.arguments)):
                self._check_process_group(*requested)
                if self._context.node_count > 1 and self._is_planned_world(*requested):
                    self._replace_loopback_address(call.arguments)
            result = original(*call.args, **call.kwargs)
            self._handle_process_group(c10d.get_rank(), c10d.get_world_size())
            return result

        c10d.init_process_group = init_process_group
        original_rendezvous = c10d.rendezvous

        def rendezvous(
            url: str, rank: int = -1, world_size: int = -1, **kwargs: Any
        ) -> Iterator[tuple[Any, int, int]]:
            wait_for_store(url, rank, world_size, kwargs.get("timeout"))
            # Generations share the store's address, so a process on a node that was partitioned could
            # otherwise reach the store of a later one.
            plan = self._context.plan
            for store, actual_rank, actual_world_size in original_rendezvous(url, rank, world_size, **kwargs):
                if plan.generation > plan.attempt:
                    store = c10d.PrefixStore(f"generation-{plan.generation}", store)
                yield store, actual_rank, actual_world_size

        c10d.rendezvous = rendezvous

    def register_optimizer_hook(self, optimizer_module: Any) -> None:
        """Fail the job at an optimizer step outside the planned world. Takes `torch.optim.optimizer`."""
        call_in_script_process(lambda: self._register_step_check(optimizer_module))

    def _register_step_check(self, optimizer_module: Any) -> None:
        context = self._context
        has_peers = context.node_count > 1 or int(os.environ.get("LOCAL_WORLD_SIZE") or 1) > 1
        if has_peers and self._is_check_enabled():
            self._optimizer_hook = optimizer_module.register_optimizer_step_pre_hook(
                self._check_optimizer_step
            )

    def _is_check_enabled(self) -> bool:
        # Once the pod has joined the world, other groups and optimizers are auxiliary: evaluation, export.
        context = self._context
        return (
            context.is_in_pod
            and not context.plan.independent_workers
            and not context.directory.has_event(Event.WORLD_FORMED)
        )

    def _is_planned_world(self, rank: int, world_size: int) -> bool:
        """Return whether each pod has an equal, consecutive range of the ranks, in the Plan's order."""
        context = self._context
        ranks_per_node, remainder = divmod(world_size, context.node_count)
        if remainder or not ranks_per_node:
            return False
        if not context.is_in_pod:
            return world_size == context.plan.world_size or os.environ.get("LOCAL_WORLD_SIZE") == str(
                ranks_per_node
            )
        if context.copy_rank is not None:
            return (rank, world_size) == (self._get_copy_global_rank(), context.plan.world_size)
        if context.node_count > 1 and context.is_standalone:
            return False
        # With independent workers, a group inside the first pod can have the planned numbers by chance.
        if context.plan.independent_workers and _is_child_process() and context.node_count > 1:
            return False
        return rank // ranks_per_node == context.node_rank

    def _get_copy_global_rank(self) -> int:
        context = self._context
        return context.node_rank * context.plan.processes_per_worker + (context.copy_rank or 0)

    def _check_process_group(self, rank: int, world_size: int) -> None:
        context = self._context
        if context.can_relaunch and self._has_launch_mode_mismatch(rank, world_size):
            context.request_relaunch()
        # A group of one, or a standalone one, may only prepare data. It is an error once it trains.
        if world_size == 1 or context.is_standalone or self._is_planned_world(rank, world_size):
            return
        # WORLD_FORMED alone is not enough: two pods' single-node groups can form one by accident.
        is_auxiliary = context.is_in_world or (context.is_under_launcher and not self._is_check_enabled())
        if not context.plan.independent_workers and not is_auxiliary:
            context.fail_job(self._describe_unplanned_group(rank, world_size))

    def _has_launch_mode_mismatch(self, rank: int, world_size: int) -> bool:
        context = self._context
        if context.copy_rank is None:
            is_single_rank = world_size == context.node_count and not _is_child_process()
            return is_single_rank and context.plan.processes_per_worker > 1
        # Each copy has started ranks of its own, with multiprocessing or with a RANK that it set.
        has_own_rank = os.environ.get("RANK") != str(self._get_copy_global_rank())
        starts_ranks = _is_child_process() or (has_own_rank and world_size == context.plan.world_size)
        return starts_ranks and world_size > 1 and not self._is_planned_world(rank, world_size)

    def _replace_loopback_address(self, arguments: dict[str, Any]) -> None:
        """Redirect a loopback rendezvous address, which other pods cannot reach, to the first worker."""
        host = self._context.plan.workers[0].host
        url = urlsplit(arguments.get("init_method") or "env://")
        if url.scheme == "env" and os.environ.get("MASTER_ADDR") in _LOOPBACK_HOSTS:
            os.environ["MASTER_ADDR"] = host
        elif url.scheme == "tcp" and url.hostname in _LOOPBACK_HOSTS:
            arguments["init_method"] = url._replace(netloc=f"{host}:{url.port}").geturl()

    def _handle_process_group(self, rank: int, world_size: int) -> None:
        context = self._context
        if not self._is_planned_world(rank, world_size):
            self._unplanned_world_size = world_size
            if context.plan.independent_workers or not context.is_in_pod:
                reason = f"its process group of {world_size} is not the job's {context.plan.world_size} ranks"
                get_recorder().record_attach_status(False, f"The script runs untouched: {reason}.")
            return
        context.mark_world_formed()
        if self._optimizer_hook:
            self._optimizer_hook.remove()
        plan = context.plan
        # Servers, aggregators and engines have been started for the planned process count.
        if not plan.has_helpers:
            plan = replace(plan, processes_per_worker=world_size // context.node_count)
        self._attach(plan)

    def _check_optimizer_step(self, *_: object) -> None:
        if not self._is_check_enabled():
            return
        context = self._context
        if context.is_standalone:
            cause = "torchrun --standalone --nnodes=1 trains a separate model in each pod. Remove both flags."
        else:
            group = "a process group of 1" if self._unplanned_world_size else "no process group"
            cause = (
                f"The script took an optimizer step with {group}, so each of the job's "
                f"{context.plan.world_size} processes would train a separate model. Call "
                "torch.distributed.init_process_group() with no rank or world_size, and wrap the model in "
                "DistributedDataParallel; for one process, set spec.workers and spec.processesPerWorker to 1."
            )
        context.fail_job(f"{cause} {_OPT_OUT_HINT}")

    def _describe_unplanned_group(self, rank: int, world_size: int) -> str:
        context = self._context
        if _is_child_process():
            fix = (
                "In each spawned process, pass rank=NODE_RANK * nprocs + index and "
                "world_size=GROUP_WORLD_SIZE * nprocs, from those environment variables."
            )
        else:
            fix = "Pass no rank or world_size, or set spec.processesPerWorker to the script's ranks per pod."
        return (
            f"init_process_group got rank={rank} and world_size={world_size} in the pod of node rank "
            f"{context.node_rank}, but the job is one world of {context.node_count} pods with "
            f"processesPerWorker={context.plan.processes_per_worker}, ranked in pod order. {fix} "
            f"{_OPT_OUT_HINT}"
        )


def _is_child_process() -> bool:
    """Return whether multiprocessing, or torch.multiprocessing, started this process."""
    return multiprocessing.parent_process() is not None


def _get_requested_rank_and_size(arguments: dict[str, Any]) -> tuple[int, int] | None:
    """Return the rank and world size that `init_process_group` will use, if `arguments` determine them."""
    rank, world_size = arguments.get("rank", -1), arguments.get("world_size", -1)
    try:
        if (arguments.get("init_method") or "env://").startswith("env://"):
            rank = os.environ["RANK"] if rank == -1 else rank
            world_size = os.environ["WORLD_SIZE"] if world_size == -1 else world_size
        rank, world_size = int(rank), int(world_size)
    except (KeyError, TypeError, ValueError):
        return None  # torch reports the invalid argument.
    return (rank, world_size) if rank >= 0 and world_size > 0 else None
