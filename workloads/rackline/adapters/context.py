"""The state and interfaces that the adapters of a process share."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
import torch.distributed as dist

from rackline.adapters.device_marker import DeviceMarker
from rackline.adapters.memory import MemoryTracker
from rackline.adapters.optimizers import OptimizerRegistry
from rackline.adapters.steps import StepCounter, is_capturing
from rackline.adapters.waits import InputTimer, WaitTimer
from rackline.plan import Plan, Route, Traffic
from rackline.plan.progress import Measurements


class ProgressSink(Protocol):
    """Receives the metrics for the job's status. `rackline.worker.recorder` implements it."""

    def record_attach_status(
        self, attached: bool, reason: str, route: Route | None = None, gradient_bytes: int | None = None
    ) -> None: ...

    def add_reason(self, sentence: str, /) -> None: ...

    def add_traffic_source(self, get_traffic: Callable[[], Iterable[Traffic]], /) -> None: ...

    def record_step_start(self) -> None: ...

    def record_step_end(self, wait_seconds: float | None, data_seconds: float | None = None, /) -> None: ...

    def record_measurements(self, gradient_bytes: int | None, measurements: Measurements, /) -> None: ...

    def record_wait_start(self) -> None: ...

    def record_wait_end(self) -> None: ...

    def record_device_wait(self, is_pending: Callable[[], bool], /) -> None: ...


class AdapterContext:
    """The Plan, the progress sink, and the observers of optimizers, steps and memory."""

    plan: Plan
    progress: ProgressSink

    def __init__(self) -> None:
        self.steps, self.memory = StepCounter(), MemoryTracker()
        self.optimizers = OptimizerRegistry(self._on_optimizer_step)
        self.waits, self.inputs = WaitTimer(), InputTimer()
        self.patch_errors: list[str] = []
        self._reported_wait_seconds = 0.0
        self._has_adapted_model = self._has_reported = self._is_waiting = False

    def configure(self, plan: Plan, progress: ProgressSink) -> None:
        """Set the `plan` and the `progress` sink for models that attach later."""
        self.plan, self.progress = plan, progress

    def check_world_size(self) -> None:
        """Raise NotImplementedError if the world size differs from `plan.world_size`."""
        if (world_size := dist.get_world_size()) != self.plan.world_size:
            raise NotImplementedError(
                f"it has {world_size} ranks, and the job was planned for {self.plan.world_size}"
            )

    @contextmanager
    def try_attach(self, release: str) -> Iterator[None]:
        """Suppress and report a NotImplementedError, or an error that indicates an unsupported `release`."""
        try:
            yield
        except NotImplementedError as cause:
            self.report_not_attached(str(cause))
        except (AttributeError, KeyError, TypeError) as error:
            self.report_not_attached(f"the runtime does not support {release} ({error})")

    def report_not_attached(self, cause: str) -> None:
        """Report that the script runs without the runtime, because of `cause`."""
        self.report_status(False, f"The script runs untouched: {cause}.")

    def report_status(
        self, attached: bool, reason: str, route: Route | None = None, gradient_bytes: int | None = None
    ) -> None:
        """Report whether the runtime is `attached` to a model, with the `reason` and the `route`."""
        self._has_reported = True
        self.progress.record_attach_status(attached, reason, route, gradient_bytes)

    @contextmanager
    def measure_wait(self, device: torch.device) -> Iterator[None]:
        """Count the time that `device` spends in this context as network wait. Contexts may be nested."""
        if self._is_waiting:
            yield
            return
        self._is_waiting = True
        self.progress.record_wait_start()
        try:
            with self.waits.measure_interval(device):
                yield
            self.record_device_wait(device)
        finally:
            self._is_waiting = False
            self.progress.record_wait_end()

    def record_device_wait(self, device: torch.device) -> None:
        """Report the rank as waiting until `device`, if it is a GPU, completes the collectives queued so far.

        The host returns from a hung NCCL call, and then spins in a synchronization, which looks like work.
        """
        if device.type == "cuda" and not is_capturing(device):
            self.progress.record_device_wait(DeviceMarker(device).is_pending)

    def record_step(self) -> None:
        """Report a step and the network wait since the previous step, or None if no wait was measured."""
        previous_seconds, self._reported_wait_seconds = self._reported_wait_seconds, self.waits.total_seconds
        self.progress.record_step_start()
        self.progress.record_step_end(self._reported_wait_seconds - previous_seconds or None)

    def stop_counting_optimizer_steps(self) -> None:
        """Stop counting optimizer steps, because an adapter counts the training steps from now on."""
        if not self._has_adapted_model:
            self._has_adapted_model = True
            self.steps.reset()

    def _on_optimizer_step(self, optimizer: object) -> None:
        self.inputs.begin_wait()
        self.memory.record_optimizer_step(optimizer)
        if self._has_adapted_model:
            return
        if not self._has_reported:
            cause = "it trains without DistributedDataParallel, FSDP (FSDP2 from torch 2.9) or ZeRO"
            self.report_not_attached(", or ".join([cause, *self.patch_errors]))
        if self.steps.begins_step(id(optimizer)):
            self.record_step()
