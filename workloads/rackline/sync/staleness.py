"""Bounded staleness: every rank applies the sum from `staleness` steps ago, so none waits for a newer one."""

import atexit
import math
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from rackline.plan import Plan, Traffic
from rackline.plan.progress import sum_traffic
from rackline.sync.bucket import Bucket
from rackline.sync.communicator import Communicator
from rackline.sync.context import CommContext
from rackline.sync.precision_controller import PrecisionController

_StepBuckets = list[tuple[Bucket, Future[Tensor]]]


class StaleGradientQueue:
    """The queue of steps in flight.

    A Communicator holds one step at a time, so the steps in flight rotate over `staleness + 1` of them.
    """

    def __init__(self, plan: Plan, context: CommContext, keys: Sequence[int] = ()) -> None:
        """Create the queue.

        `keys` are those of the parameters whose precision `update_precisions` controls.
        """
        self.communicators = [Communicator(plan, context) for _ in range(plan.staleness + 1)]
        self._controllers = [PrecisionController(communicator, keys) for communicator in self.communicators]
        for communicator in self.communicators:
            communicator.connect()  # Eagerly, so that a slow rank does not delay a later step.
        self.is_synchronous = False
        """Whether each step applies its current sum, and older sums are discarded."""
        self.overflow_count = 0
        """The number of steps whose result held an Inf or NaN."""
        self._step_count = 0
        self._last_overflow_step = -math.inf
        self._in_flight: deque[_StepBuckets] = deque([[]])
        self._outputs: _StepBuckets = []
        """The current step's buckets, with the futures that were returned for them."""

    def all_reduce(self, bucket: Bucket, weight: float | None = None) -> Future[Tensor]:
        """Submit `bucket`, and return a Future of the sum of `staleness` steps ago, or zeros at first.

        Only a step's last bucket blocks, so a rank that is ahead still finishes its backward pass.
        """
        copy = replace(bucket, values=bucket.values.clone())
        communicator = self.communicators[self._step_count % len(self.communicators)]
        self._in_flight[-1].append((copy, communicator.all_reduce(copy, weight)))
        if self._step_count < len(self.communicators):
            # Exit handlers run newest first, and a new executor has added one that would abort.
            atexit.unregister(self._drain_steps)
            atexit.register(self._drain_steps)
        future: Future[Tensor] = Future(devices=[copy.values.device] if copy.values.is_cuda else None)
        self._outputs.append((bucket, future))
        if bucket.is_last:
            self._end_step()
        return future

    def update_precisions(self, group: dist.ProcessGroup, error_bound: float) -> None:
        """Update the precisions over `group` for `error_bound`.

        It waits for the queued steps and keeps them.
        """
        for step in self._in_flight:
            _wait_for_step(step)
        statistics = torch.stack([controller.collect_statistics() for controller in self._controllers]).sum(0)
        statistics = statistics.to(self.communicators[0].context.device)
        dist.all_reduce(statistics, group=group)
        for controller in self._controllers:
            controller.apply_statistics(statistics, error_bound)

    def get_traffic(self) -> tuple[Traffic, ...]:
        """Return the bytes that this rank has sent over each level's links."""
        return sum_traffic(
            traffic for communicator in self.communicators for traffic in communicator.get_traffic()
        )

    def close(self) -> None:
        """Close the Communicators. Pending pushes finish first, because slower ranks need them."""
        if all(future.done() for step in self._in_flight for _, future in step):
            self._drain_steps()
        else:
            threading.Thread(target=self._drain_steps, name="rackline-drain").start()

    def _end_step(self) -> None:
        self._step_count += 1
        results = self._pop_results()
        self._in_flight.append([])
        sums = {key: values for bucket, _ in results for key, values in bucket.split_by_parameter()}
        outputs, self._outputs = self._outputs, []
        for bucket, future in outputs:
            for key, gradient in bucket.split_by_parameter():
                if key in sums:
                    gradient.copy_(sums[key])
                else:
                    gradient.zero_()
            future.set_result(bucket.values)

    def _pop_results(self) -> _StepBuckets:
        """Wait for the step whose sums the current one applies, and return it. An empty step means zeros."""
        results: _StepBuckets = []
        while self._in_flight and (self.is_synchronous or len(self._in_flight) == len(self.communicators)):
            results = self._in_flight.popleft()
            _wait_for_step(results)
        if all(bucket.values.sum(dtype=torch.float32).isfinite() for bucket, _ in results):
            return results
        # The steps that were in flight overflow for the same cause, which the script has since fixed.
        is_repeated = self._step_count - self._last_overflow_step <= len(self.communicators)
        if is_repeated and not self.is_synchronous:
            return []
        self._last_overflow_step = self._step_count
        self.overflow_count += 1
        return results

    def _drain_steps(self) -> None:
        atexit.unregister(self._drain_steps)
        for _, future in [entry for step in self._in_flight for entry in step]:
            with suppress(RuntimeError):
                future.wait()
        for communicator in self.communicators:
            communicator.close()


def _wait_for_step(step: _StepBuckets) -> None:
    for _, future in step:
        future.wait()
