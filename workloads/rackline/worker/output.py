"""Relays the command's output to the container's log, and classifies a failure by its last lines."""

import contextlib
import os
import re
import select
import stat
import threading

from rackline.plan.progress import has_peer_loss_error

_BUFFER_BYTES = 1 << 16
"""The retained output's size, which exceeds torchrun's report on many processes."""
_TAIL_CHARACTERS = 2000
"""Earlier output may mention connection errors that the script recovered from."""
_DRAIN_TIMEOUT_SECONDS = 5
_STDOUT_FILENO, _STDERR_FILENO = 1, 2
_TORCHRUN_REPORT = re.compile(
    r"^Traceback \(most recent call last\):\n(?: .*\n)+\S+\.ChildFailedError: ?\n=+\n"
    r"(?s:.*?)^Root Cause (?s:.*?)^  traceback : (?:To enable .*\n|(?P<cause>(?s:.*?)))^=+$\n?"
    r"|^.*Sending process \d+ closing signal \w+\n",
    re.MULTILINE,
)
_START_ERRORS = {
    r"can't open file '([\w./-]{1,200})': \[Errno 2\].*": "the script {} does not exist",
    r"No module named '?([\w.]{1,200})'?": "the module {} is not installed",
    r"sh: (?:line )?\d+: (?:exec: )?([\w./-]{1,200}): (?:command )?not found": "the program {} is missing",
    r'File "([\w./<>-]{1,200})", line \d+\n.*\n.*\n(?:Syntax|Indentation)Error: .*': "{} has a syntax error",
}
"""Patterns of final errors that a restart cannot fix. Only the name is reported, no other log text."""
_TRACEBACK_FRAME = re.compile(r'File ".*", line \d+')


class _StreamRelay:
    """A pipe that is copied to the file descriptor `target`, and whose last bytes are kept."""

    def __init__(self, target: int) -> None:
        self._target, self._buffer = target, b""
        self._reader, self.writer = os.pipe()
        self._copied = threading.Condition()
        self._thread = threading.Thread(target=self._copy_until_closed, daemon=True)
        self._thread.start()

    @property
    def tail(self) -> str:
        """The end of the output, without torchrun's failure report, which exceeds the tail's length."""
        return _TORCHRUN_REPORT.sub(r"\g<cause>", self._buffer.decode(errors="replace"))[-_TAIL_CHARACTERS:]

    def wait_until_copied(self) -> None:
        with self._copied:
            self._copied.wait_for(lambda: not self._wait_for_data(0), _DRAIN_TIMEOUT_SECONDS)

    def clear_tail(self) -> None:
        self._buffer = b""

    def close(self) -> None:
        os.close(self.writer)
        self._thread.join(_DRAIN_TIMEOUT_SECONDS)

    def _wait_for_data(self, timeout_seconds: float | None) -> bool:
        return bool(select.select([self._reader], [], [], timeout_seconds)[0])

    def _copy_until_closed(self) -> None:
        while self._wait_for_data(None):
            with self._copied:
                if not (data := os.read(self._reader, _BUFFER_BYTES)):
                    break
                self._buffer = (self._buffer + data)[-_BUFFER_BYTES:]
                with contextlib.suppress(OSError):
                    while data:
                        data = data[os.write(self._target, data) :]
                self._copied.notify_all()
        os.close(self._reader)


class OutputRelay:
    """Relays the `stdout` and `stderr` pipes of the processes. Their text is written only to the log."""

    def __init__(self) -> None:
        self._stderr_relay = _StreamRelay(_STDERR_FILENO)
        # Only a pipe can be replaced by another without a visible change for the script.
        self._stdout_relay = (
            _StreamRelay(_STDOUT_FILENO) if stat.S_ISFIFO(os.fstat(_STDOUT_FILENO).st_mode) else None
        )
        self.stderr = self._stderr_relay.writer
        self.stdout = self._stdout_relay.writer if self._stdout_relay else None
        self._relays = list(filter(None, (self._stdout_relay, self._stderr_relay)))

    def wait_until_copied(self) -> None:
        """Wait until the output so far has been copied. Call it after the processes have exited."""
        for relay in self._relays:
            relay.wait_until_copied()

    def clear_tail(self) -> None:
        """Exclude the output so far from the classification of later failures."""
        for relay in self._relays:
            relay.clear_tail()

    def close(self) -> None:
        """Copy the remaining output and close the pipes."""
        for relay in self._relays:
            relay.close()

    def has_peer_loss_error(self) -> bool:
        """Return whether the output ends with an error that another rank's failure causes."""
        return has_peer_loss_error(self._get_error_tail())

    def find_start_error(self) -> str:
        """Return the missing or invalid file with which the output ends, as a clause, or an empty string."""
        tail = self._get_error_tail().rstrip()
        for pattern, description in _START_ERRORS.items():
            if match := re.search(f"{pattern}$", tail):
                return description.format(match[1])
        return ""

    def _get_error_tail(self) -> str:
        stderr_tail = self._stderr_relay.tail
        stdout_tail = self._stdout_relay.tail if self._stdout_relay else ""
        # After `2>&1` the error is in standard output.
        is_redirected = not stderr_tail.strip() or (
            _TRACEBACK_FRAME.search(stdout_tail) and not _TRACEBACK_FRAME.search(stderr_tail)
        )
        return stdout_tail if is_redirected else stderr_tail
