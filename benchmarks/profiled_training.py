"""Trains the character transformer, and measures what the gradient exchange costs a training process."""

import functools
import gc
import math
import operator
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.network import Network
from benchmarks.results import format_spread
from benchmarks.training import with_fixed_route
from examples.char_lm import CharTransformer, Corpus
from rackline.adapters import get_adapters, install
from rackline.plan import Route

LEARNING_RATE = 2e-3
"""The example's own."""


@dataclass(frozen=True)
class Workload:
    """The model and its training. The default is the example's transformer, with 1.4M parameters."""

    step_count: int
    batch_size: int = 4
    """Of one rank."""
    context: int = 64
    width: int = 192
    warm_up_step_count: int = 5
    """Not timed. After them, DDP has rebuilt its buckets and the precisions have been updated twice."""
    should_validate: bool = False
    seed: int = 0
    cores: frozenset[int] | None = None
    """The cores to which the training processes are confined."""


@dataclass(frozen=True)
class Profile:
    """One rank's measurements. Amounts are for one step."""

    step_seconds: list[float]
    exchange_seconds: list[float]
    """From the first bucket to the end of backward. Empty under DDP's own all-reduce."""
    exchange_cpu_seconds: float
    """In the hook and in every thread but the script's own, including system calls."""
    total_cpu_seconds: float
    received_bytes: float
    """By the kernel's counter, so with packet headers and acknowledgments."""
    cpu_utilization: float
    """The fraction of the time for which the machine's cores ran any process or interrupt."""
    validation_loss: float | None


class _HookTimer:
    def __init__(self) -> None:
        self.cpu_seconds = 0.0
        self.first_call_time: float | None = None

    def time_call(self, function: Callable, *arguments: object) -> object:
        self.first_call_time = self.first_call_time or time.perf_counter()
        start = time.thread_time()
        result = function(*arguments)
        self.cpu_seconds += time.thread_time() - start
        return result


def _read_cpu_ticks() -> tuple[int, int]:
    """Return the busy and the idle clock ticks of all cores."""
    fields = Path("/proc/stat").read_text(encoding="ascii").split()
    user, nice, system, idle, io_wait, interrupt, soft_interrupt = map(int, fields[1:8])
    return user + nice + system + interrupt + soft_interrupt, idle + io_wait


def compute_loss(model: torch.nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


class TrainingRun:
    """One rank's model and optimizer under `run_ranks`. Its constructor runs the warm-up steps.

    The global batches depend on the seed and their size, not on the number of ranks.

    `hook` is a DDP communication hook whose state is a dictionary.
    """

    def __init__(self, network: Network, workload: Workload, hook: Callable | None = None) -> None:
        self._network, self._workload = network, workload
        if workload.cores:
            for thread in Path("/proc/self/task").iterdir():
                os.sched_setaffinity(int(thread.name), workload.cores)
        torch.manual_seed(workload.seed)
        self._data = Corpus(workload.context)
        self._model = model = DistributedDataParallel(CharTransformer(workload.width), init_sync=False)
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
        total_step_count = workload.warm_up_step_count + workload.step_count
        self._scheduler = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer,
            lambda step: min((step + 1) / 20, (1 + math.cos(math.pi * step / total_step_count)) / 2),
        )
        self._generator = torch.Generator().manual_seed(workload.seed)
        self._timer = timer = _HookTimer()
        self._exchange_seconds: list[float] = []
        if hook:
            model.register_comm_hook({}, lambda state, bucket: timer.time_call(hook, state, bucket))
        for _ in range(workload.warm_up_step_count):
            self._run_step()
        state = get_adapters().ddp.models.get(model)
        if state and state.hook and (communicator := state.hook.communicator):
            communicator.all_reduce = functools.partial(timer.time_call, communicator.all_reduce)

    def profile_steps(self, step_count: int) -> Profile:
        """Train for `step_count` steps, and return this rank's Profile of them."""
        self._exchange_seconds = []
        initial_counters, initial_ticks = self._read_counters(), _read_cpu_ticks()
        step_seconds = [self._run_step() for _ in range(step_count)]
        busy_ticks, idle_ticks = map(operator.sub, _read_cpu_ticks(), initial_ticks)
        amounts = [total / step_count for total in map(operator.sub, self._read_counters(), initial_counters)]
        loss = None
        if self._workload.should_validate and dist.get_rank() == 0:
            with torch.no_grad():
                loss = compute_loss(self._model.module, *self._data.validation).item()
        return Profile(
            step_seconds, self._exchange_seconds, *amounts, busy_ticks / (busy_ticks + idle_ticks), loss
        )

    def _run_step(self) -> float:
        rank, world_size = dist.get_rank(), dist.get_world_size()
        start, self._timer.first_call_time = time.perf_counter(), None
        self._optimizer.zero_grad()
        batch = self._data.sample_batch(self._workload.batch_size * world_size, self._generator)
        compute_loss(self._model, *(tensor.chunk(world_size)[rank] for tensor in batch)).backward()
        if self._timer.first_call_time:
            self._exchange_seconds.append(time.perf_counter() - self._timer.first_call_time)
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()
        self._scheduler.step()
        return time.perf_counter() - start

    def _read_counters(self) -> tuple[float, float, int]:
        dist.barrier()
        received_bytes = self._network.read_received_bytes(dist.get_rank())
        dist.barrier()
        exchange_cpu_seconds = time.process_time() - time.thread_time() + self._timer.cpu_seconds
        return exchange_cpu_seconds, time.process_time(), received_bytes


def profile_training(network: Network, workload: Workload, hook: Callable | None = None) -> Profile:
    """Train under `run_ranks`, and return this rank's Profile. See `TrainingRun`."""
    return TrainingRun(network, workload, hook).profile_steps(workload.step_count)


def run_on_routes(runs: Sequence[tuple[Route, Callable[[], object]]]) -> list[object]:
    """For `run_ranks`: call each function with its route as the plan's, in the same processes."""
    context, results = get_adapters().context, []
    for route, function in runs:
        install(with_fixed_route(context.plan, route), context.progress)
        results.append(function())
        gc.collect()
    return results


def profile_alternating_routes(
    network: Network, workload: Workload, routes: Sequence[Route], run_count: int
) -> list[list[Profile]]:
    """For `run_ranks`: train a model on each route in alternating runs, and return each route's Profiles.

    The speed of shared cores drifts within seconds, so only adjacent runs are comparable.
    """
    trainings = run_on_routes(
        [(route, functools.partial(TrainingRun, network, workload)) for route in routes]
    )
    profiles = [
        training.profile_steps(workload.step_count // run_count)
        for _ in range(run_count)
        for training in trainings
    ]
    return [profiles[index :: len(routes)] for index in range(len(routes))]


def list_step_seconds(profiles: Sequence[Profile]) -> list[float]:
    """Return each step's mean time over the ranks, which drift apart when they share cores."""
    return list(map(statistics.mean, zip(*(profile.step_seconds for profile in profiles), strict=True)))


def get_step_seconds(profiles: Sequence[Profile]) -> float:
    return statistics.median(list_step_seconds(profiles))


def list_exchange_seconds(profiles: Sequence[Profile]) -> list[float]:
    """Return each step's exchange on the rank that started it last, and so waited for no other."""
    return list(map(min, zip(*(profile.exchange_seconds for profile in profiles), strict=True)))


def get_exchange_cpu_seconds(profiles: Sequence[Profile]) -> float:
    return statistics.mean(profile.exchange_cpu_seconds for profile in profiles)


def get_cpu_utilization(profiles: Sequence[Profile]) -> float:
    return statistics.mean(profile.cpu_utilization for profile in profiles)


def format_profile_columns(profiles: Sequence[Profile]) -> dict[str, str]:
    return {
        "Step, ms": format_spread(list_step_seconds(profiles), 1000),
        "Worker CPU in the exchange, ms": f"{1000 * get_exchange_cpu_seconds(profiles):.1f}",
        "CPU utilization": f"{get_cpu_utilization(profiles):.0%}",
    }
