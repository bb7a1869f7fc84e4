"""Runs one pod as local processes, and maintains its status as a kubelet would."""

import asyncio
import contextlib
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from rackline.lifecycle import PodSlot
from rackline.lifecycle.containers import RuntimeImage
from rackline.lifecycle.names import ENGINE_CONTAINER
from rackline.lifecycle.phases import to_datetime
from rackline.lifecycle.pod_builder import build_pod
from rackline.local import machine
from rackline.local.log import LogBuffer
from rackline.plan import Plan
from rackline.spec.base import Object
from rackline.spec.job import TrainingJob
from rackline.spec.labels import PodRole
from rackline.worker.injection import PACKAGE_DIR
from rackline.worker.processes import ProcessTable, send_signal
from rackline.worker.references import defer_rank_references, expand_references

MAX_LINE_BYTES = 1 << 16
_OUTPUT_DRAIN_TIMEOUT_SECONDS = 2


def _format_timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()


class LocalPod:
    """A pod's processes, log and manifest.

    `output` receives the pod's label and each line of output. `extra_env` is added to each process's
    environment.
    """

    def __init__(
        self,
        job: TrainingJob,
        slot: PodSlot,
        plan: Plan,
        output: Callable[[str, str], None],
        extra_env: dict[str, str],
    ) -> None:
        self.manifest = build_pod(job, slot, plan, RuntimeImage(image=""))
        self.manifest["metadata"]["creationTimestamp"] = to_datetime(time.time()).isoformat()
        self.manifest["spec"]["nodeName"] = slot.node
        self.manifest["status"] = {"phase": "Pending"}
        self.name: str = self.manifest["metadata"]["name"]
        self.log = LogBuffer()
        self._slot, self._plan, self._on_output = slot, plan, output
        self._extra_env = extra_env
        container = defer_rank_references(job.spec.template["spec"]["containers"][0])
        is_worker = slot.role == PodRole.WORKER
        self._command = [*container["command"], *(container.get("args") or ())] if is_worker else []
        self._redrawn_line: str | None = None
        """The last progress bar update. It is logged only if no later text overwrites it."""
        self._stop_requested = asyncio.Event()
        self._kill_requested = asyncio.Event()

    async def run(self, on_change: Callable[[], None]) -> None:
        """Run the pod until all its processes have exited, calling `on_change` after each status change."""
        async with contextlib.AsyncExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rackline-")))
            (directory / "plan.json").write_text(self._plan.to_json(), encoding="utf-8")
            (termination_log := directory / "termination-log").touch()
            spec = self.manifest["spec"]
            for engine in (entry for entry in spec["initContainers"] if entry["name"] == ENGINE_CONTAINER):
                process = await self._start_process(stack, directory, engine, [])
                stack.callback(asyncio.create_task(self._watch_engine(process, on_change)).cancel)
            main = await self._start_process(stack, directory, spec["containers"][0], self._command)
            self._set_state("Running", {"running": {"startedAt": _format_timestamp(time.time())}})
            on_change()
            exit_code = await self._wait_or_terminate(main)
            finished_at = _format_timestamp(time.time())
            message = termination_log.read_text(encoding="utf-8")
        self.log.close()
        terminated = {"exitCode": exit_code, "finishedAt": finished_at, "message": message}
        self._set_state("Failed" if exit_code else "Succeeded", {"terminated": terminated})
        on_change()

    def delete(self) -> None:
        """Mark the pod as deleted and stop it."""
        metadata = self.manifest["metadata"]
        metadata.setdefault("deletionTimestamp", _format_timestamp(time.time() + self._grace_period_seconds))
        metadata["deletionGracePeriodSeconds"] = self._grace_period_seconds
        self.stop()

    def stop(self) -> None:
        """Send SIGTERM, and SIGKILL after the grace period."""
        self._stop_requested.set()

    def kill(self) -> None:
        """Send SIGKILL without waiting for the grace period."""
        self._stop_requested.set()
        self._kill_requested.set()

    @property
    def _grace_period_seconds(self) -> int:
        return int(self.manifest["spec"].get("terminationGracePeriodSeconds", 30))

    def _set_state(self, phase: str, state: Object) -> None:
        container = {"name": self.manifest["spec"]["containers"][0]["name"], "state": state}
        self.manifest["status"] |= {"phase": phase, "containerStatuses": [container]}

    async def _watch_engine(self, process: asyncio.subprocess.Process, on_change: Callable[[], None]) -> None:
        state = {"terminated": {"exitCode": await _wait_for_exit_code(process)}}
        self.manifest["status"]["initContainerStatuses"] = [{"name": ENGINE_CONTAINER, "state": state}]
        on_change()

    async def _start_process(
        self, stack: contextlib.AsyncExitStack, directory: Path, container: Object, command: Sequence[str]
    ) -> asyncio.subprocess.Process:
        options = {
            "plan": directory / "plan.json",
            "scratch": directory,
            "host": machine.LOOPBACK_ADDRESS,
            "termination-log": directory / "termination-log",
        }
        # Use a separate pipe: asyncio delays reporting an exit while an orphan holds its own pipe open.
        read_fd, write_fd = os.pipe()
        with os.fdopen(write_fd, "wb") as output:
            process = await asyncio.create_subprocess_exec(
                sys.executable,
                PACKAGE_DIR / "worker" / "boot" / "launch.py",
                *(f"--{name}={value}" for name, value in options.items()),
                "--",
                *(
                    expand_references(argument, machine.resolve_container_env(container))
                    for argument in command
                ),
                env=machine.build_environment(container, self._plan, self._slot.index) | self._extra_env,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        stack.push_async_callback(
            self._clean_up_process, process, asyncio.create_task(self._copy_output(read_fd))
        )
        return process

    async def _wait_or_terminate(self, process: asyncio.subprocess.Process) -> int:
        exit_task = asyncio.create_task(_wait_for_exit_code(process))
        if not await _wait_for_exit(exit_task, self._stop_requested, None):
            send_signal(process.pid, signal.SIGTERM)
            if not await _wait_for_exit(exit_task, self._kill_requested, self._grace_period_seconds):
                _kill_process_tree(process)
        return await exit_task

    async def _clean_up_process(
        self, process: asyncio.subprocess.Process, copy_task: asyncio.Task[None]
    ) -> None:
        _kill_process_tree(process)
        await process.wait()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(copy_task, _OUTPUT_DRAIN_TIMEOUT_SECONDS)

    async def _copy_output(self, descriptor: int) -> None:
        reader, partial_line = asyncio.StreamReader(), b""
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(descriptor, "rb")
        )
        with contextlib.closing(transport):
            while data := await reader.read(MAX_LINE_BYTES):
                # Progress bars end their lines with a carriage return.
                lines = (partial_line + data).splitlines(keepends=True)
                partial_line = (
                    lines.pop() if lines[-1][-1] not in b"\r\n" and len(lines[-1]) < MAX_LINE_BYTES else b""
                )
                for line in lines:
                    self._write_line(line)
            if partial_line:
                self._write_line(partial_line)
            if self._redrawn_line is not None:
                self._write_line(b"\n")

    def _write_line(self, line: bytes) -> None:
        source, text = f"{self._slot.role}-{self._slot.index}", line.decode(errors="replace").rstrip("\r\n")
        if line.endswith(b"\r"):
            if text:
                self._redrawn_line = text
                self._on_output(source, f"{text}\r")
            return
        text, self._redrawn_line = text or self._redrawn_line or "", None
        self.log.append(text)
        self._on_output(source, text)


async def _wait_for_exit_code(process: asyncio.subprocess.Process) -> int:
    exit_code = await process.wait()
    return exit_code if exit_code >= 0 else 128 - exit_code


async def _wait_for_exit(
    exit_task: asyncio.Task[int], interruption: asyncio.Event, timeout_seconds: float | None
) -> bool:
    """Return whether the process exited before `interruption` was set and before the timeout."""
    interruption_task = asyncio.create_task(interruption.wait())
    await asyncio.wait(
        [exit_task, interruption_task], timeout=timeout_seconds, return_when=asyncio.FIRST_COMPLETED
    )
    interruption_task.cancel()
    return exit_task.done()


def _kill_process_tree(process: asyncio.subprocess.Process) -> None:
    """Kill the process group and all descendants in other groups, such as torchrun's workers."""
    descendants = ProcessTable().get_descendants(process.pid) if process.returncode is None else ()
    for pid in [*descendants, -process.pid]:
        send_signal(pid, signal.SIGKILL)
