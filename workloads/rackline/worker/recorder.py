"""Records a training process's progress, and sends it to the launcher in a heartbeat."""

import atexit
import contextlib
import functools
import os
import statistics
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any, SupportsFloat

from rackline.plan import Progress, Route, Sample, Traffic
from rackline.plan.progress import MAX_SAMPLES, Measurements, StepTiming, sum_traffic
from rackline.worker.log import log_message
from rackline.worker.runtime_directory import RuntimeDirectory

HEARTBEAT_INTERVAL_SECONDS = 1.0
WINDOW_STEPS = 21
"""Step time is a median over this many steps, so that an evaluation or a checkpoint does not distort it."""
OVERDUE_SECONDS, OVERDUE_STEPS = 10.0, 5
"""After both this long and this many step times with no step, the heartbeat includes the Python stack."""
MAX_STACK_DEPTH = 20
_INT64_LIMIT = 2**63
"""Readers reject a Progress that holds a number of this magnitude, as the API server would."""


_RawSample = tuple[int, float, tuple[float, ...], float | None]
"""A step, its time, the recent step durations and the loss. A reader converts it to a Sample."""


class SampleHistory:
    """A bounded history that keeps every n-th sample, and doubles n when it is full."""

    def __init__(self) -> None:
        self._samples: list[_RawSample] = []
        self._latest: _RawSample | None = None
        self._added_count, self._stride = 0, 1
        self.first_sample_added = threading.Event()

    def add_sample(self, sample: _RawSample) -> None:
        """Add `sample`. The next sample replaces it unless its index is a multiple of the stride."""
        if self._added_count % self._stride == 0:
            self._samples.append(sample)
            if len(self._samples) == MAX_SAMPLES:
                self._samples, self._stride = self._samples[::2], self._stride * 2
        self._added_count += 1
        self._latest = sample
        if self._added_count == 1:
            self.first_sample_added.set()

    def set_latest_loss(self, step: int, loss: float | None) -> None:
        """Replace the loss of the latest sample, if that is of `step`."""
        if (latest := self._latest) and latest[0] == step:
            self._latest = (*latest[:3], loss)
            if self._samples[-1] is latest:
                self._samples[-1] = self._latest

    def get_samples(self) -> tuple[Sample, ...]:
        """Return the retained samples, ending with the latest."""
        samples, latest = self._samples.copy(), self._latest
        if latest and samples and samples[-1][:2] != latest[:2]:
            samples.append(latest)
        return tuple(_build_sample(*sample) for sample in samples)


@functools.lru_cache(2 * MAX_SAMPLES)
def _build_sample(step: int, timestamp: float, durations: tuple[float, ...], loss: float | None) -> Sample:
    return Sample(step, round(timestamp, 3), _get_median(durations), loss)


class Recorder:
    """Collects one rank's metrics.

    The `record_*` methods run on the training path, so they only store raw values. Medians, rounding and
    serialization are left to the heartbeat thread.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._attach_status = Progress()
        self._exchange_count = self._report_count = 0
        self._reported_step: int | None = None
        self._resumed_step: int | None = 0
        self._is_resume_explicit = False
        self._first_step_at: float | None = None
        self._last_step_at: float | None = None
        self._state_message = ""
        self._stepped_at = self._wait_ended_at = time.monotonic()
        self._is_waiting = False
        self._is_device_waiting: Callable[[], bool] = lambda: False
        self._step_durations: deque[float] = deque(maxlen=WINDOW_STEPS)
        self._wait_durations: deque[float] = deque(maxlen=WINDOW_STEPS)
        self._data_durations: deque[float] = deque(maxlen=WINDOW_STEPS)
        self._loss: float | None = None
        self._has_reported_loss = False
        self._history = SampleHistory()
        self.first_step_taken = self._history.first_sample_added
        self._traffic_sources: list[Callable[[], Iterable[Traffic]]] = []

    def record_attach_status(
        self, attached: bool, reason: str, route: Route | None = None, gradient_bytes: int | None = None
    ) -> None:
        """Record whether the runtime reduces a model's gradients. The largest attached model is reported."""
        current = self._attach_status
        if self._rank == 0 and RuntimeDirectory.from_environment() and reason != current.reason:
            log_message(reason)
        is_same_model = gradient_bytes == current.gradient_bytes
        if is_same_model or (attached, gradient_bytes or 0) >= (
            bool(current.attached),
            current.gradient_bytes or 0,
        ):
            self._attach_status = Progress(
                attached=attached, reason=reason, route=route, gradient_bytes=gradient_bytes
            )

    def add_reason(self, sentence: str) -> None:
        """Append `sentence` to the attach status's reason, unless it is there already."""
        current = self._attach_status
        if sentence not in current.reason:
            self.record_attach_status(
                bool(current.attached), f"{current.reason} {sentence}", current.route, current.gradient_bytes
            )

    def add_traffic_source(self, get_traffic: Callable[[], Iterable[Traffic]]) -> None:
        """Include the counters that `get_traffic` returns in every heartbeat."""
        self._traffic_sources.append(get_traffic)

    def record_measurements(self, gradient_bytes: int | None, measurements: Measurements) -> None:
        """Record `measurements` if they are of the model that the attach status describes."""
        if gradient_bytes == self._attach_status.gradient_bytes:
            self._attach_status = replace(self._attach_status, measurements=measurements)

    def record_resume(self, step: int | None, *, is_inferred: bool = False) -> None:
        """Continue the step counter from `step`, or from 0 if it is None, which means unknown.

        An inferred `step` applies only before the first step, and never replaces an explicit one.
        """
        if is_inferred and (self._is_resume_explicit or self._counted_steps):
            return
        self._resumed_step = step if step is not None and 0 <= step < _INT64_LIMIT // 2 else None
        self._is_resume_explicit = not is_inferred

    def record_state_message(self, message: str) -> None:
        """Record why the training state is not kept. An empty `message` clears it."""
        self._state_message = message

    def record_step_start(self) -> None:
        """Record the start of a gradient exchange, which counts as one step."""
        self._record_steps(1 if self._exchange_count else 0)
        self._exchange_count += 1
        # The first backward pass may compile for a long time, which must not look like waiting.
        self._is_waiting = self._exchange_count > 1

    def record_step_end(self, waited_seconds: float | None, data_seconds: float | None = None) -> None:
        """Record the end of a step, and its waits for gradients and for input. None is unmeasured."""
        self._is_waiting = False
        if data_seconds is not None:
            self._data_durations.append(data_seconds)
        if waited_seconds is not None:
            self._wait_durations.append(waited_seconds)
        if not self._report_count:
            self._record_sample()

    def record_wait_start(self) -> None:
        """Record that the process enters one of a sharded model's collectives."""
        self._is_waiting = True

    def record_wait_end(self) -> None:
        """Record the end of the collective. It counts as progress, since an evaluation takes no steps."""
        self._is_waiting, self._wait_ended_at = False, time.monotonic()

    def record_device_wait(self, is_pending: Callable[[], bool]) -> None:
        """Count the process as waiting while `is_pending()`, which the heartbeat thread calls."""
        self._is_device_waiting = is_pending

    def record_report(self, loss: float | None, step: float | None) -> None:
        """Record the script's values. An unrepresentable `loss` becomes None; such a `step` is ignored."""
        previous_step = self._step
        self._report_count += 1
        if step is not None and 0 <= step < _INT64_LIMIT:
            if self._reported_step is None:
                self._record_first_reported_step(int(step))
            self._reported_step = int(step)
        if loss is not None:
            self._loss, self._has_reported_loss = _get_representable(loss), True
        if not self._exchange_count:
            self._record_steps(self._step - previous_step if self._report_count > 1 else 0)
        self._record_sample()

    def record_observed_loss(self, loss: float) -> None:
        """Record a loss that the runtime has observed, unless the script reports its own."""
        if not self._has_reported_loss:
            self._loss = _get_representable(loss)
            self._history.set_latest_loss(self._step, self._loss)

    def get_progress(self) -> Progress:
        """Return this process's metrics."""
        step_seconds, wait_seconds = _get_median(self._step_durations), _get_median(self._wait_durations)
        network_wait = None
        if step_seconds and wait_seconds is not None:
            network_wait = round(min(wait_seconds / step_seconds, 1), 4)
        return replace(
            self._attach_status,
            resumed_step=self._resumed_step,
            first_step_at=self._first_step_at and round(self._first_step_at, 3),
            last_step_at=self._last_step_at and round(self._last_step_at, 3),
            state_message=self._state_message,
            step=self._step,
            step_seconds=step_seconds,
            network_wait=network_wait,
            loss=self._loss,
            traffic=sum_traffic(
                counter for get_traffic in self._traffic_sources for counter in get_traffic()
            ),
            history=self._history.get_samples(),
        )

    def build_heartbeat(self) -> dict[str, Any]:
        """Return the heartbeat for the launcher. Its times are monotonic, a clock that both share."""
        stepped_at = max(self._stepped_at, self._wait_ended_at)
        step_seconds, wait_seconds = _get_median(self._step_durations), _get_median(self._wait_durations)
        timing = None
        if step_seconds and wait_seconds is not None:
            timing = StepTiming(step_seconds, wait_seconds, _get_median(self._data_durations)).to_dict()
        overdue_at = stepped_at + max(OVERDUE_SECONDS, OVERDUE_STEPS * (step_seconds or 0))
        is_overdue = step_seconds is not None and time.monotonic() > overdue_at
        return {
            "timing": timing,
            "stack": _format_main_thread_stack() if is_overdue else [],
            "rank": self._rank,
            "pid": os.getpid(),
            "time": time.monotonic(),
            "step": self._counted_steps,
            "stepped_at": stepped_at,
            "waiting": self._is_waiting or self._is_device_waiting(),
            "progress": self.get_progress().to_dict(),
        }

    @property
    def has_attach_status(self) -> bool:
        """Whether `record_attach_status` has been called."""
        return self._attach_status.attached is not None

    @property
    def _counted_steps(self) -> int:
        return self._exchange_count or self._report_count

    @property
    def _step(self) -> int:
        if self._reported_step is None:
            return (self._resumed_step or 0) + self._counted_steps
        return self._reported_step

    def _record_first_reported_step(self, step: int) -> None:
        if not self._is_resume_explicit:
            self._resumed_step = max(step - self._counted_steps, 0)

    def _record_steps(self, step_count: int) -> None:
        now = time.monotonic()
        if step_count > 0:
            self._step_durations.append((now - self._stepped_at) / step_count)
        self._stepped_at, self._last_step_at = now, time.time()
        if self._first_step_at is None:
            self._first_step_at = self._last_step_at

    def _record_sample(self) -> None:
        self._history.add_sample((self._step, time.time(), tuple(self._step_durations), self._loss))


def _get_representable(loss: float) -> float | None:
    return loss if abs(loss) < _INT64_LIMIT else None  # NaN also compares false.


def _format_main_thread_stack() -> list[str]:
    """Format the main thread's stack as file and function names.

    Source lines are omitted, because they could contain secrets and the status is not a log.
    """
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = list(traceback.walk_stack(frame))[:MAX_STACK_DEPTH] if frame else []
    return [
        f"{outer.f_code.co_filename}:{line} in {outer.f_code.co_name}" for outer, line in reversed(frames)
    ]


def _get_median(window: Collection[float]) -> float | None:
    # The copy is atomic, and the training thread may append to `window` at any time.
    return round(statistics.median(tuple(window)), 6) if window else None


def _start_heartbeat(recorder: Recorder, directory: RuntimeDirectory, rank: int) -> None:
    lock, pid = threading.Lock(), os.getpid()

    def write_heartbeat() -> None:
        if os.getpid() == pid:
            # A full disk must not end the training.
            with lock, contextlib.suppress(OSError):
                directory.write_heartbeat(rank, recorder.build_heartbeat())

    def write_heartbeats_forever() -> None:
        # The first step is reported at once, so that a generation that is killed early counts as progress.
        write_heartbeat()
        while not recorder.first_step_taken.wait(HEARTBEAT_INTERVAL_SECONDS):
            write_heartbeat()
        while True:
            write_heartbeat()
            time.sleep(HEARTBEAT_INTERVAL_SECONDS)

    threading.Thread(target=write_heartbeats_forever, name="rackline-heartbeat", daemon=True).start()
    atexit.register(write_heartbeat)


def _get_process_rank() -> int:
    # The processes of `mp.spawn` all inherit their parent's RANK.
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return int(os.environ.get("RANK") or 0)


@functools.cache
def _get_recorder_for_pid(pid: int) -> Recorder:
    rank = _get_process_rank()
    recorder = Recorder(rank)
    if directory := RuntimeDirectory.from_environment():
        _start_heartbeat(recorder, directory, rank)
    return recorder


def get_recorder() -> Recorder:
    """Return this process's Recorder. A forked process gets a new one."""
    return _get_recorder_for_pid(os.getpid())


def report(loss: SupportsFloat | None = None, step: int | None = None) -> None:
    """Show `loss` in the job's status and charts. Rank 0's values count; outside a job, nothing happens.

    Pass `step` if the script resumes from checkpoints. Otherwise gradient exchanges are counted. A `step`
    below 0 or from 2**63 is ignored.
    """
    loss_value = None if loss is None else float(loss.item() if hasattr(loss, "item") else loss)
    is_float_step = isinstance(step, float)  # int() raises for infinity and NaN.
    get_recorder().record_report(loss_value, step if step is None or is_float_step else int(step))
