"""Runs a worker's command once for each generation that the operator starts in this pod."""

import contextlib
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

from rackline.plan import Plan, Progress
from rackline.plan.directive import Directive
from rackline.worker.barrier import StartupBarrier, wait_at_barrier
from rackline.worker.cgroup import get_oom_kill_count
from rackline.worker.control import ControlChannel, notify_first_worker
from rackline.worker.endpoint import Endpoint
from rackline.worker.log import log_message
from rackline.worker.monitor import Monitor
from rackline.worker.output import OutputRelay
from rackline.worker.runner import POLL_INTERVAL_SECONDS, CommandResult, CommandRunner
from rackline.worker.runtime_directory import Event, RuntimeDirectory
from rackline.worker.services import LauncherService
from rackline.worker.supervisor import Supervisor

_SIGKILL_EXIT_CODE = 137
_SIGTERM_EXIT_CODE = 143


class GenerationLoop:
    """Runs the generations of worker `index`. `plan` is the Plan for which its pod was created."""

    def __init__(
        self, plan: Plan, index: int, directory: RuntimeDirectory, services: Sequence[LauncherService]
    ) -> None:
        self._plan, self._index, self._directory, self._services = plan, index, directory, services
        self.monitor = Monitor(directory, plan.token)
        self._output = OutputRelay()
        self._supervisor = Supervisor(self._output.stdout, self._output.stderr, on_stop=self._record_stop)
        self._channel = ControlChannel(plan, self._supervisor.interrupt_poll)
        self.endpoint = Endpoint(self._get_served_progress, self._channel, services)
        self._final_progress: Progress | None = None
        self._transferred_generation: int | None = None

    def get_progress(self) -> Progress:
        """Return the Progress of the generation that started last, with its failure, if any."""
        # A report must never attribute one generation's steps or failure to the next, so read this first.
        generation = self._plan.generation if self._plan.can_restart_in_place else None
        has_snapshot = any(service.has_snapshot for service in self._services)
        return self._final_progress or replace(
            self.monitor.get_progress(),
            generation=generation,
            has_snapshot=has_snapshot,
            has_transferred_state=generation is not None and generation == self._transferred_generation,
        )

    def run_command(self, command: Sequence[str], env: dict[str, str]) -> int:
        """Run generations until one succeeds or the pod must exit, and return the pod's exit code."""
        with self._supervisor:
            runner = CommandRunner(command, env, self._directory, self._supervisor, self._channel)
            self.endpoint.get_preloaded_modules = runner.get_preloaded_modules
            exit_code = self._run_generation(runner)
            while exit_code is None or (self._is_failure_restartable() and self._wait_for_directive()):
                runner.prepare_restart()
                if not (directive := self._wait_for_start()):
                    exit_code = exit_code or _SIGTERM_EXIT_CODE
                    break
                self._enter_generation(directive)
                exit_code = self._run_generation(runner)
            self._supervisor.kill_daemon()
            self._output.close()
            for service in self._services:
                service.close()
        if self._supervisor.is_stop_requested and env.get("RACKLINE_FAIL_ON_STOP"):
            return exit_code or _SIGTERM_EXIT_CODE
        return exit_code

    def _get_served_progress(self) -> Progress:
        # A command that exits in a terminating pod has not failed. The pod's status reports the cause.
        progress = self.get_progress()
        return replace(progress, exit_code=0) if self._supervisor.is_stop_requested else progress

    def _run_generation(self, runner: CommandRunner) -> int | None:
        """Return the command's exit code, or None if a directive has stopped it."""
        plan = self._plan
        node_rank = [member.index for member in plan.workers].index(self._index)
        for service in self._services:
            service.start_generation(plan, node_rank, plan.generation)
        if not self._wait_at_startup_barrier(node_rank):
            return _SIGTERM_EXIT_CODE if self._supervisor.is_stop_requested else None
        if plan.is_provisional:
            return self._run_provisional_generation()
        oom_kill_count = get_oom_kill_count()
        result = runner.run(plan, node_rank)
        if self._is_superseded() and not self._supervisor.is_stop_requested:
            return None
        was_oom_killed = result.exit_code == _SIGKILL_EXIT_CODE and get_oom_kill_count() > oom_kill_count
        self._final_progress = self._build_final_progress(result, was_oom_killed)
        return self._final_progress.exit_code

    def _run_provisional_generation(self) -> int | None:
        """Transfer the state if this pod is departing, and wait for a directive (None) or a stop."""
        if self._index in self._plan.departing_indexes:
            threading.Thread(target=self._transfer_state, args=(self._plan,), daemon=True).start()
        while not self._supervisor.is_stop_requested:
            if self._is_superseded():
                return None
            self._supervisor.poll(POLL_INTERVAL_SECONDS)
        return _SIGTERM_EXIT_CODE

    def _transfer_state(self, plan: Plan) -> None:
        for service in self._services:
            service.transfer_state()
        self._transferred_generation = plan.generation
        notify_first_worker(plan)

    def _wait_at_startup_barrier(self, node_rank: int) -> bool:
        def should_abort() -> bool:
            self._supervisor.poll(0)
            return self._supervisor.is_stop_requested or self._is_superseded()

        self.endpoint.barrier = StartupBarrier(self._plan) if node_rank == 0 else None
        if not self.endpoint.barrier:
            return wait_at_barrier(self._plan, str(node_rank), should_abort)
        is_released = self.endpoint.barrier.wait(should_abort)
        self._channel.add_notification()
        return is_released

    def _build_final_progress(self, result: CommandResult, was_oom_killed: bool) -> Progress:
        self._output.wait_until_copied()
        progress = self.get_progress()
        if result.world_error:
            log_message(result.world_error)
            # Some ranks may have selected a route before another rank failed the check.
            return Progress(
                token=progress.token, world_error=result.world_error, failed_at=result.failed_at, exit_code=1
            )
        if self._directory.has_event(Event.POD_STOPPING) and not self._supervisor.is_stop_requested:
            # The ranks followed a stop in another pod, so they have not finished their work.
            return replace(progress, exit_code=_SIGTERM_EXIT_CODE, failed_at=time.time(), peer_lost=True)
        if not result.exit_code:
            return progress
        has_stepped = any(rank.step for rank in progress.ranks)
        return replace(
            progress,
            exit_code=result.exit_code,
            failed_at=result.failed_at,
            oom_killed=was_oom_killed,
            peer_lost=self._output.has_peer_loss_error(),
            start_error=result.start_error or ("" if has_stepped else self._output.find_start_error()),
        )

    def _is_failure_restartable(self) -> bool:
        progress = self._final_progress
        return bool(progress and progress.exit_code and progress.generation is not None)

    def _is_superseded(self) -> bool:
        return self._channel.directive.generation > self._plan.generation

    def _wait_for_directive(self) -> bool:
        """Report the failure, and return whether the operator has responded with a directive."""
        failed_at = time.monotonic()
        notify_first_worker(self._plan)
        while not self._is_superseded():
            if self._supervisor.is_stop_requested or self._channel.has_contact_expired(failed_at):
                return False
            self._supervisor.poll(POLL_INTERVAL_SECONDS)
        return True

    def _wait_for_start(self) -> Directive | None:
        """Return the directive that starts the next generation, or None if the pod is stopping."""
        while not self._supervisor.is_stop_requested:
            if (directive := self._channel.directive).should_start:
                return directive
            self._supervisor.poll(POLL_INTERVAL_SECONDS)
        return None

    def _enter_generation(self, directive: Directive) -> None:
        # The endpoint has no authentication, so a directive cannot change the processes' environment.
        plan = replace(
            directive.plan or self._plan,
            generation=directive.generation,
            restart_count=directive.restart_count,
            env=self._plan.env,
        )
        self._output.wait_until_copied()
        self._output.clear_tail()
        self._directory.reset_generation(plan)
        self._plan, self._final_progress = plan, None
        log_message(f"restarting in place: generation {plan.generation}, world size {plan.world_size}")

    def _record_stop(self) -> None:
        # A full disk must not prevent signal forwarding.
        with contextlib.suppress(OSError):
            self._directory.record_event(Event.POD_STOPPING)
