"""Runs the exchanges of many chunks at once, so that communication overlaps compression.

An exchange is a generator that posts messages and yields those that it must wait for; each yield ends a
round. Gloo can block on only one message at a time, so each round has a thread, and an exchange moves from
thread to thread. Every thread handles the exchanges in the order of submission. That order is the same on
all ranks, so they cannot deadlock.
"""

import atexit
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from queue import SimpleQueue

from rackline.sync.transport import Transport, Work

WATCHDOG_INTERVAL_SECONDS = 1.0
CLOSE_TIMEOUT_SECONDS = 5.0


class SyncError(RuntimeError):
    """A collective failed. The Communicator cannot be used again."""


Exchange = Iterator[Sequence[Work]]
DoneCallback = Callable[[SyncError | None], None]


class Executor(ABC):
    """Runs exchanges to completion."""

    @abstractmethod
    def submit(self, exchanges: Sequence[Exchange], on_done: DoneCallback) -> None:
        """Call `on_done` when `exchanges` and all earlier ones have ended, or with the first error."""

    def close(self) -> None:  # noqa: B027
        """Release the executor's threads. Running exchanges fail on this rank and on its peers."""


@dataclass
class _Task:
    exchange: Exchange
    on_done: DoneCallback | None = None
    pending_works: Sequence[Work] = ()
    is_done: bool = False


class ThreadedExecutor(Executor):
    """A pipeline of threads, with a watchdog that detects dead peers."""

    def __init__(
        self, transports: Sequence[Transport], max_in_flight: int, rounds_per_thread: int = 1
    ) -> None:
        """Create the executor.

        `max_in_flight` bounds the memory that messages take. `transports` are aborted after an error.
        """
        self._transports = transports
        self._in_flight = threading.Semaphore(max_in_flight)
        self._rounds_per_thread = rounds_per_thread
        self._lock = threading.RLock()
        self._tasks: deque[_Task] = deque()
        self._error: SyncError | None = None
        self._stopped = threading.Event()
        self._queues: list[SimpleQueue[_Task | None]] = []
        self._threads: list[threading.Thread] = []
        self._blocking_works: dict[int, Work] = {}
        """The Work on which each stage's thread is blocked."""
        self._start_thread(self._run_watchdog)
        # A daemon thread that returns from torch while the interpreter shuts down aborts the process.
        atexit.register(self.close)

    def submit(self, exchanges: Sequence[Exchange], on_done: DoneCallback) -> None:
        tasks = [_Task(exchange) for exchange in exchanges or [iter(())]]
        tasks[-1].on_done = on_done
        with self._lock:
            if self._error:
                on_done(self._error)
                return
            self._tasks.extend(tasks)
            for task in tasks:
                self._get_queue(0).put(task)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._fail_tasks(SyncError("The gradient exchange was shut down."), abort_if_idle=False)
        deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))

    def _start_thread(self, target: Callable[..., None], *arguments: int) -> None:
        thread = threading.Thread(target=target, args=arguments, name="rackline-sync", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _get_queue(self, stage: int) -> "SimpleQueue[_Task | None]":
        if stage == len(self._queues):
            with self._lock:
                self._queues.append(SimpleQueue())
                self._start_thread(self._run_stage, stage)
        return self._queues[stage]

    def _run_stage(self, stage: int) -> None:
        while not self._error and (task := self._queues[stage].get()):
            if stage == 0:
                self._in_flight.acquire()
            try:
                self._advance_task(task, stage)
            except Exception as cause:
                self._fail_tasks(_build_error(cause, self._blocking_works.get(stage)))

    def _advance_task(self, task: _Task, stage: int) -> None:
        for _ in range(self._rounds_per_thread):
            self._wait_for_works(task, stage)
            if self._error:
                return
            works = next(task.exchange, None)
            if works is None:
                self._complete_task(task)
                return
            task.pending_works = works
        self._get_queue(stage + 1).put(task)

    def _wait_for_works(self, task: _Task, stage: int) -> None:
        for work in task.pending_works:
            self._blocking_works[stage] = work
            work.wait()
        self._blocking_works.pop(stage, None)
        task.pending_works = ()

    def _complete_task(self, task: _Task) -> None:
        self._in_flight.release()
        with self._lock:
            task.is_done = True
            while self._tasks and self._tasks[0].is_done:
                self._notify_first_task(None)

    def _notify_first_task(self, error: SyncError | None) -> None:
        # An idle thread still refers to its last task, which must not keep the caller's tensors alive.
        task = self._tasks.popleft()
        on_done, task.on_done = task.on_done, None
        if on_done:
            on_done(error)

    def _run_watchdog(self) -> None:
        previous: dict[int, Work] = {}
        while not self._stopped.wait(WATCHDOG_INTERVAL_SECONDS):
            current = dict(self._blocking_works)
            for stage, work in current.items():
                if previous.get(stage) is work:
                    self._check_peer(stage, work)
            previous = current

    def _check_peer(self, stage: int, work: Work) -> None:
        try:
            work.transport.check_peer(work.peer)
        except RuntimeError as cause:
            # The peer may have sent its last message and then exited normally.
            self._stopped.wait(WATCHDOG_INTERVAL_SECONDS)
            if self._blocking_works.get(stage) is work:
                self._fail_tasks(_build_error(cause, work))

    def _fail_tasks(self, error: SyncError, abort_if_idle: bool = True) -> None:
        with self._lock:
            if self._error:
                return
            self._error = error
            self._stopped.set()
            for queue in self._queues:
                queue.put(None)
            self._in_flight.release()
            # Aborting discards what the kernel has not yet sent, so closing an idle executor must not.
            if self._tasks or abort_if_idle:
                for transport in self._transports:
                    transport.abort()
            while self._tasks:
                self._notify_first_task(error)


def _build_error(cause: Exception, work: Work | None) -> SyncError:
    peer = f" while waiting for a peer on {work.transport.members[work.peer].node}" if work else ""
    error = SyncError(f"The gradient exchange failed{peer}: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error
