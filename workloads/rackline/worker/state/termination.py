"""Defers a graceful stop's SIGTERM to the next commit."""

import contextlib
import os
import signal
import sys
import threading
from typing import Any, NoReturn

from rackline.worker.context import ProcessContext
from rackline.worker.runtime_directory import Event, RuntimeDirectory


class SigtermDeferral:
    """A SIGTERM handler that defers the signal during a graceful stop, and otherwise exits immediately."""

    def __init__(self, directory: RuntimeDirectory) -> None:
        self._directory, self._pid = directory, os.getpid()
        self._previous_handler: Any = None

    @property
    def is_installed(self) -> bool:
        """Whether this handler is installed. It is not if the script handles SIGTERM itself."""
        return isinstance(signal.getsignal(signal.SIGTERM), SigtermDeferral)

    def install(self, should_replace: bool = False) -> None:
        """Install the handler. An existing handler is kept unless `should_replace` is true."""
        handler = signal.SIG_DFL if self.is_installed else signal.getsignal(signal.SIGTERM)
        if (handler == signal.SIG_DFL or should_replace) and _is_main_thread():
            self._previous_handler = handler
            signal.signal(signal.SIGTERM, self)
            # A process that is blocked in a collective cannot run this handler.
            self._directory.record_event(Event.STATE_KEPT)

    def uninstall(self) -> None:
        """Restore the previous handler."""
        handler: object = signal.getsignal(signal.SIGTERM)
        if handler is self and _is_main_thread():
            signal.signal(signal.SIGTERM, self._previous_handler)

    def __call__(self, *_: object) -> None:
        if os.getpid() != self._pid or not self._directory.has_event(Event.POD_STOPPING):
            terminate_process()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def terminate_process() -> NoReturn:
    """End the process as an unhandled SIGTERM would, so no `finally` block saves a half-trained model."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            stream.flush()
    os._exit(128 + signal.SIGTERM)


def patch_worker_signals(context: ProcessContext, signal_handling: Any) -> None:
    """Protect DataLoader workers from a stop signal. Takes `torch.utils.data._utils.signal_handling`.

    torchrun signals a rank's whole process group, and a rank raises as soon as one of its workers dies.
    """
    original = signal_handling._set_worker_signal_handlers

    def set_worker_signal_handlers() -> None:
        original()
        if context.is_under_launcher:
            os.setpgid(0, 0)

    signal_handling._set_worker_signal_handlers = set_worker_signal_handlers
