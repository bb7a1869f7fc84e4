"""Takes and restores the snapshots of one training run, in sync with the other ranks."""

import contextlib
import math
import os
import statistics
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rackline.adapters import get_adapters
from rackline.adapters.gradient_order import get_gradient_order_registry
from rackline.adapters.replicas import list_replicated_tensors
from rackline.adapters.residuals import get_residual_registry
from rackline.worker.context import ProcessContext
from rackline.worker.log import log_message
from rackline.worker.recorder import get_recorder
from rackline.worker.runtime_directory import Event
from rackline.worker.state.connection import SECRET_FILE_NAME, StateClient
from rackline.worker.state.discovery import discover_run
from rackline.worker.state.generators import get_generator_states
from rackline.worker.state.group import RankGroup
from rackline.worker.state.records import StateError
from rackline.worker.state.restore import (
    GENERATORS_KEY,
    GRADIENT_ORDERS_KEY,
    RESIDUALS_KEY,
    read_state,
    read_values,
)
from rackline.worker.state.schedule import ROUNDS_PER_INTERVAL, RoundValues, SnapshotSchedule
from rackline.worker.state.termination import SigtermDeferral
from rackline.worker.state.writer import Slot, Snapshot, SnapshotWriter

if TYPE_CHECKING:
    from rackline.worker.state.persistence import CheckpointWriter

INTERVAL_VARIABLE = "RACKLINE_STATE_INTERVAL"
BLOCKING_ROUND_STEP_SECONDS = 0.5
"""The step time from which a round is synchronous, so that a stop does not need another step."""
ASSUMED_COPY_BYTES_PER_SECOND = 4e9
"""The rate that estimates the cost of the first snapshots, whose measured time is mostly page faults."""
_UNTIMED_SNAPSHOT_COUNT = 2
"""One for each slot."""
_COST_WINDOW, _STEP_WINDOW = 9, 21

StateGetter = Callable[[], dict[str, Any]]


class Checkpointer:
    """Takes and restores the snapshots of one training run.

    All ranks must create it, then call `restore_state` once and `commit_step` after every step.

    `identity` is JSON that distinguishes this run from the script's others. With a `directory`, the state is
    written there on a graceful stop and every `persist_seconds`.
    """

    def __init__(
        self,
        context: ProcessContext,
        identity: object,
        directory: Path | None,
        persist_seconds: float = math.inf,
    ) -> None:
        self._context, self._pid = context, os.getpid()
        self._schedule = SnapshotSchedule(_read_fixed_interval())
        self._group = RankGroup(context.node_count if context.is_in_world else 1)
        self._client = _create_client(context)
        self._discovery = discovery = discover_run(context, self._group, self._client, identity, directory)
        self._writer = SnapshotWriter(self._client, discovery.run, self._group, self._list_replicated_tensors)
        self._checkpoint_writer: CheckpointWriter | None = None
        if discovery.directory:
            from rackline.worker.state import persistence

            # The first write is immediate, so that a wrong directory shows before it is needed.
            delay_seconds = persist_seconds if discovery.has_checkpoint or math.isinf(persist_seconds) else 0
            self._checkpoint_writer = persistence.CheckpointWriter(
                discovery.directory, discovery.suffix, self._group, persist_seconds, delay_seconds
            )
        self.sigterm = SigtermDeferral(context.directory)
        self.step = discovery.reader.step if discovery.reader else 0
        self.saved_world_size = discovery.reader.world_size if discovery.reader else self._group.world_size
        """The world size of the snapshot that is restored, or else the current one."""
        self.directory = discovery.directory
        self.is_first_run = discovery.run.endswith("-0")
        """Whether no earlier run of this generation had the same `identity`."""
        self._committed_at = time.perf_counter()
        self._step_durations: deque[float] = deque(maxlen=_STEP_WINDOW)
        self._write_durations: deque[float] = deque(maxlen=_COST_WINDOW)
        self._copy_durations: deque[float] = deque(maxlen=_COST_WINDOW)
        self._round_durations: deque[float] = deque(maxlen=_COST_WINDOW)
        self._assumed_cost_seconds = math.inf
        self._written_step = self._copied_step = -1
        self._written_count = 0
        self._has_persisted_since_round = False
        """The pending round was started before the last write to the directory, so its delay is stale."""
        self._failure_cause = self._sent_failure_cause = self._memory_message = self._reported_message = ""
        self._is_round_pending = self._is_persist_due = self._is_stop_agreed = self._has_stopped = False

    def read_values(self) -> dict[str, Any] | None:
        """Return the state that `restore_state` will return, without its tensors."""
        reader = self._discovery.reader
        return read_values(reader, self._group.rank) if reader else None

    def restore_state(
        self, get_current_state: StateGetter, module_names: Collection[str] = ()
    ) -> dict[str, Any] | None:
        """Load the adapters' state and return the rest for the caller to load, or None if there is none.

        `module_names` are the keys of the state that belong to torch modules. See `read_state`.
        """
        state, reader, group = None, self._discovery.reader, self._group
        if reader:
            with contextlib.closing(reader):
                state = read_state(reader, group.rank, group.world_size, get_current_state(), module_names)
            get_recorder().record_resume(self.step)
            source = "memory" if self._discovery.snapshot_id else self.directory
            self._log_message(f"resumed at step {self.step} from {source}")
        get_residual_registry().load_state_dict(state.pop(RESIDUALS_KEY) if state else {})
        get_gradient_order_registry().load_state_dict(state.pop(GRADIENT_ORDERS_KEY) if state else {})
        self.prune_snapshots(self._discovery.snapshot_id)
        # No rank may write a snapshot until all launchers have pruned.
        group.run_barrier()
        self._committed_at = time.perf_counter()
        return state

    def prune_snapshots(self, retained_snapshot_id: list[int] | None) -> None:
        """Delete this run's snapshots from this pod's launcher, except `retained_snapshot_id`."""
        if self._client and self._group.local_rank == 0:
            with (
                contextlib.suppress(OSError),
                contextlib.closing(self._client.connect(self._client.node_rank)) as connection,
            ):
                connection.call_operation("prune", run=self._discovery.run, snapshot_id=retained_snapshot_id)

    def commit_step(self, get_state: StateGetter) -> bool:
        """Count a step, and take a snapshot if one is due. Return True, once, if the job is being stopped."""
        self.step += 1
        self._step_durations.append(time.perf_counter() - self._committed_at)
        schedule = self._schedule
        is_round_due = schedule.is_round_due(self.step)
        if is_round_due:
            self._finish_round()
            if schedule.step_seconds >= BLOCKING_ROUND_STEP_SECONDS and not self._is_stop_agreed:
                self._start_round()
                self._finish_round()
                is_round_due = False
        should_stop = self._is_stop_agreed and not self._has_stopped
        if should_stop:
            self._save_for_stop(get_state)
        elif schedule.is_snapshot_due(self.step):
            self._take_snapshot(get_state, self._is_persist_due)
        if is_round_due:
            self._start_round()
        self._committed_at = time.perf_counter()
        return should_stop

    def close(self) -> None:
        """Release this process's resources. The launchers keep the snapshots."""
        if os.getpid() != self._pid:
            return
        self.sigterm.uninstall()
        if self._checkpoint_writer:
            self._checkpoint_writer.wait_for_write()
        self._group.close()
        self._writer.close()

    def _start_round(self) -> None:
        started_at, checkpoint_writer = time.perf_counter(), self._checkpoint_writer
        if self._writer.is_copy_pending and self._writer.has_copy_finished():
            self._finish_copy()
        cost_seconds = self._assumed_cost_seconds
        if self._write_durations:
            windows = (self._write_durations, self._copy_durations, self._round_durations)
            write_seconds, copy_seconds, round_seconds = (
                statistics.median_low(window or [0]) for window in windows
            )
            round_count = min(self._schedule.interval, ROUNDS_PER_INTERVAL)
            cost_seconds = write_seconds + copy_seconds + round_count * round_seconds
        self._sent_failure_cause, self._failure_cause = self._failure_cause, ""
        values = RoundValues(
            negated_copied_step=-self._copied_step,
            failed_rank=self._group.rank if self._sent_failure_cause else -1,
            cost_seconds=cost_seconds,
            step_seconds=statistics.median_low(self._step_durations),
            is_stopping=self._context.directory.has_event(Event.POD_STOPPING),
            persist_delay_seconds=checkpoint_writer.get_delay_seconds() if checkpoint_writer else math.inf,
        )
        self._group.start_max_reduction(values)
        self._schedule.record_round_start(self.step)
        self._is_round_pending = True
        self._round_durations.append(time.perf_counter() - started_at)

    def _finish_round(self) -> None:
        if not self._is_round_pending:
            return
        self._is_round_pending = False
        values, previous_durable_step = (
            RoundValues(*self._group.finish_max_reduction()),
            self._schedule.durable_step,
        )
        self._schedule.apply_round(self.step, values)
        self._is_stop_agreed = bool(values.is_stopping)
        self._is_persist_due = values.persist_delay_seconds <= 0 and not self._has_persisted_since_round
        self._has_persisted_since_round = False
        if values.failed_rank >= 0:
            cause = self._group.broadcast_json(self._sent_failure_cause, int(values.failed_rank))
            self._memory_message = f"The training state is not kept in memory: {cause}."
        elif self._schedule.durable_step != previous_durable_step:
            self._memory_message = ""
        self._report_messages()

    def _report_messages(self) -> None:
        directory_message = self._checkpoint_writer.error_message if self._checkpoint_writer else ""
        if (message := f"{self._memory_message} {directory_message}".strip()) != self._reported_message:
            self._reported_message = message
            get_recorder().record_state_message(message)
            if message:
                self._log_message(message)

    def _take_snapshot(self, get_state: StateGetter, should_persist: bool) -> None:
        snapshot = None
        self._schedule.record_snapshot(self.step)
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()  # The step's own work is not the snapshot's cost.
        self._finish_copy()
        started_at = time.perf_counter()
        try:
            snapshot = self._writer.capture_state(self.step, get_state() | self._get_runtime_state())
            captured_at = time.perf_counter()
            slot = self._acquire_slot(snapshot)
            acquired_at = time.perf_counter()
            snapshot = self._writer.write_snapshot(snapshot, slot)
            self._writer.start_copy(slot, self._schedule.retained_steps, self._schedule.durable_step)
        except (StateError, OSError) as error:
            self._record_failure(error)
        else:
            if self._written_count >= _UNTIMED_SNAPSHOT_COUNT:
                self._write_durations.append(captured_at - started_at + time.perf_counter() - acquired_at)
            else:
                byte_count = sum(tensor.nbytes for tensor in snapshot.tensors)
                self._assumed_cost_seconds = byte_count / ASSUMED_COPY_BYTES_PER_SECOND
            self._written_step = self.step
            self._written_count += 1
        if self._schedule.interval == 1:
            # No rank can finish the next step before this one joins it, so a failure repeats only that step.
            self._finish_copy()
        if should_persist and self._checkpoint_writer:
            self._is_persist_due, self._has_persisted_since_round = False, self._is_round_pending
            self._checkpoint_writer.start_write(self.step, snapshot)
            if not (snapshot and snapshot.buffers):
                # Without a copy in memory, the write reads the tensors that the next step changes.
                self._checkpoint_writer.wait_for_write()

    def _acquire_slot(self, snapshot: Snapshot) -> Slot:
        retained_steps, checkpoint_writer = self._schedule.retained_steps, self._checkpoint_writer
        if checkpoint_writer and (active_step := checkpoint_writer.active_step) is not None:
            with contextlib.suppress(StateError):
                return self._writer.acquire_slot(snapshot, [*retained_steps, active_step])
            checkpoint_writer.wait_for_write()
        return self._writer.acquire_slot(snapshot, retained_steps)

    def _finish_copy(self) -> None:
        if self._writer.is_copy_pending:
            started_at = time.perf_counter()
            try:
                cost_seconds = self._writer.finish_copy()
                self._copy_durations.append(max(cost_seconds, time.perf_counter() - started_at))
                self._copied_step = self._written_step
            except (StateError, OSError) as error:
                self._record_failure(error)

    def _record_failure(self, error: Exception) -> None:
        self._failure_cause = str(error)
        if isinstance(error, OSError):
            self._failure_cause = f"the pod's launcher cannot be reached ({error})"
            self._writer.close()

    def _save_for_stop(self, get_state: StateGetter) -> None:
        self._has_stopped = True
        with contextlib.suppress(OSError):
            self._context.directory.record_event(Event.POD_STOPPING)
        # The first round frees a slot. The second blocks each pod until no peer needs it for a copy.
        self._finish_copy()
        self._start_round()
        self._finish_round()
        self._take_snapshot(get_state, should_persist=True)
        self._finish_copy()
        if self._checkpoint_writer:
            self._checkpoint_writer.wait_for_write()
        self._start_round()
        self._finish_round()
        self._log_message(f"stopping after step {self.step}")

    def _get_runtime_state(self) -> dict[str, Any]:
        return {
            GENERATORS_KEY: get_generator_states(),
            RESIDUALS_KEY: get_residual_registry().state_dict(),
            GRADIENT_ORDERS_KEY: get_gradient_order_registry().state_dict(),
        }

    def _list_replicated_tensors(self) -> Iterable[Tensor]:
        return list_replicated_tensors(get_adapters()) if self._context.is_in_world else ()

    def _log_message(self, message: str) -> None:
        if self._group.rank == 0:
            log_message(message)


def _create_client(context: ProcessContext) -> StateClient | None:
    secret_path = context.directory.root / SECRET_FILE_NAME
    if not (context.is_in_pod and secret_path.exists()):
        return None
    return StateClient(context.plan, context.node_rank, secret_path.read_text(encoding="ascii"))


def _read_fixed_interval() -> int | None:
    if not (value := os.environ.get(INTERVAL_VARIABLE)):
        return None
    if not value.isdecimal() or int(value) < 1:
        raise ValueError(f"{INTERVAL_VARIABLE} must be a number of steps, at least 1, not {value!r}")
    return int(value)
