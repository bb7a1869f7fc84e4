"""Displays a local run in the terminal: its plan, its workers' output, and live progress."""

import asyncio
import contextlib
import signal
import time

from rich.console import Console, Group
from rich.live import Live
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from rackline.cli.job_view import sanitize_text
from rackline.cli.plan_view import render_plan
from rackline.local import LocalRun
from rackline.local.machine import list_unsupported_fields
from rackline.spec.status import Status
lazy from rackline.server.loopback import serve_local_dashboard

_PROGRESS_INTERVAL_SECONDS = 10
"""The time between progress lines when the output is not a terminal, and cannot be redrawn."""
_PHASE_STYLES = {"Succeeded": "bold green", "Failed": "bold red", "Restarting": "bold yellow"}
_SOURCE_STYLE = Style(dim=True)


class RunDisplay:
    """Prints output lines above a live area that shows each pod's progress bar and the job's progress.

    Each `Console.print` lays out its text and redraws the live area, which would throttle a verbose script.
    The lines of one event loop iteration are therefore printed together, and plain ones are not parsed.
    """

    def __init__(self, console: Console) -> None:
        self.console = console
        self._progress_bars: dict[str, str] = {}
        self._job_progress = Text()
        self._print_times: dict[str, float] = {}
        self._pending_segments: list[Segment] = []
        self.live = Live(
            console=console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            get_renderable=self._render_live_area,
        )

    def print_output(self, source: str, line: str) -> None:
        """Print a `line` of the pod `source`. A trailing carriage return updates its progress bar instead."""
        content = line.removesuffix("\r")
        if line.endswith("\r"):
            if content:
                self._progress_bars[source] = content
                if self._should_print_progress(source):
                    self._queue_line(source, content)
            return
        progress_bar = self._progress_bars.pop(source, None)
        self._queue_line(source, content or progress_bar or "")

    def set_job_progress(self, text: Text) -> None:
        if text != self._job_progress:
            self._job_progress = text
            if self._should_print_progress(""):
                self.console.print(text)

    def flush_output(self) -> None:
        """Print the queued lines, and the progress bars that have no terminating newline."""
        for source in list(self._progress_bars):
            self.print_output(source, "")
        self._print_pending_lines()

    def _queue_line(self, source: str, content: str) -> None:
        if not self._pending_segments:
            asyncio.get_running_loop().call_soon(self._print_pending_lines)
        self._pending_segments.append(Segment(f"{source} | ", _SOURCE_STYLE))
        if content.isprintable():
            self._pending_segments.append(Segment(f"{content}\n"))
        else:
            self._pending_segments += Text.from_ansi(content).render(self.console, end="\n")

    def _print_pending_lines(self) -> None:
        segments, self._pending_segments = self._pending_segments, []
        if segments:
            self.console.print(Segments(segments), crop=False)

    def _should_print_progress(self, source: str) -> bool:
        """Return whether a progress line of `source` is due. A terminal shows it in the live area instead."""
        now = time.monotonic()
        is_due = now - self._print_times.setdefault(source, now) > _PROGRESS_INTERVAL_SECONDS
        if is_due:
            self._print_times[source] = now
        return is_due and not self.console.is_terminal

    def _render_live_area(self) -> Group:
        # Rich's refresh thread calls this, so the dictionary is copied.
        progress_bars = (
            Text.assemble((f"{source} | ", _SOURCE_STYLE), Text.from_ansi(content))
            for source, content in self._progress_bars.copy().items()
        )
        return Group(*progress_bars, self._job_progress)


def create_display(*, stderr: bool = False) -> RunDisplay:
    """Return a RunDisplay that writes to standard error if `stderr` is true, else to standard output."""
    return RunDisplay(Console(stderr=stderr, soft_wrap=True, highlight=False))


async def run_and_display(run: LocalRun, display: RunDisplay, dashboard_port: int | None) -> int:
    """Print the plan of `run` and execute it, with a dashboard unless `dashboard_port` is None.

    Returns the command's exit code.
    """
    display.console.print(render_plan(run.plan), soft_wrap=False)
    if ignored_fields := ", ".join(list_unsupported_fields(run.job.spec.template["spec"])):
        display.console.print(Text(f"A local run leaves out {sanitize_text(ignored_fields)}.", "yellow"))
    if run.link_emulator:
        display.console.print(
            Text("The links are emulated: gloo's traffic is slowed to their bandwidths.", "yellow")
        )
    async with contextlib.AsyncExitStack() as stack:
        if dashboard_port is not None:
            address = await stack.enter_async_context(serve_local_dashboard(run, dashboard_port))
            display.console.print(f"Dashboard: {address}")
        return await supervise_run(run, display)


async def supervise_run(run: LocalRun, display: RunDisplay) -> int:
    """Run `run` to completion, stop it on a signal, and print its result. Return the exit code."""
    received_signals: list[int] = []

    def stop_run(signal_number: int) -> None:
        display.console.print("Killing." if received_signals else "Stopping; Ctrl-C again kills the workers.")
        received_signals.append(signal_number)
        run.delete()

    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_run, signal_number)
    with display.live:
        status_task = asyncio.create_task(_display_status_changes(run, display))
        await run.run()
        status_task.cancel()
        display.flush_output()

    status = run.job.status
    if progress := _format_progress(status):
        display.console.print(progress)
    if run.link_emulator and not run.has_emulated_traffic:
        display.console.print(Text("warning: no gloo traffic crossed the emulated links.", "yellow"))
    display.console.print(_format_phase(status) if status.finished else "Stopped.")
    if received_signals:
        return 128 + received_signals[0]
    return 0 if status.phase == "Succeeded" else 1


async def _display_status_changes(run: LocalRun, display: RunDisplay) -> None:
    event_count = 0
    while True:
        await run.changed.wait()
        status = run.job.status
        if not status.finished:
            if len(run.events) > event_count:
                display.console.print(_format_phase(status))
            display.set_job_progress(_format_progress(status))
        event_count = len(run.events)


def _format_phase(status: Status) -> Text:
    style = _PHASE_STYLES.get(status.phase or "", "bold")
    return Text.assemble((f"{status.phase}: ", style), sanitize_text(status.message))


def _format_progress(status: Status) -> Text:
    if not (progress := status.progress) or not progress.step:
        return Text()
    values_by_template = {
        "step {}": progress.step,
        "loss {}": progress.display.loss,
        "{} a step": progress.display.step_time,
        "{} waiting for the network": progress.display.network_wait,
        "{} saved": progress.display.saved,
    }
    parts = [template.format(value) for template, value in values_by_template.items() if value is not None]
    return Text(", ".join(parts), "cyan")
