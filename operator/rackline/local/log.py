"""A bounded buffer of a pod's output, which any number of readers can follow."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncIterator

MAX_LINE_COUNT = 10_000


class Notifier:
    """Wakes all tasks that are waiting when `notify` is called."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self) -> None:
        await self._event.wait()


class LogBuffer:
    """The last MAX_LINE_COUNT lines of a pod's output."""

    def __init__(self) -> None:
        self.lines: deque[str] = deque(maxlen=MAX_LINE_COUNT)
        self._total_line_count = 0
        self._closed = False
        self._updated = Notifier()

    def append(self, line: str) -> None:
        self.lines.append(line)
        self._total_line_count += 1
        self._updated.notify()

    def close(self) -> None:
        self._closed = True
        self._updated.notify()

    async def read(self, follow: bool, tail: int | None = None) -> AsyncIterator[str]:
        """Yield the last `tail` lines, or all. With `follow`, continue until the buffer is closed."""
        position = 0 if tail is None else max(0, self._total_line_count - tail)
        while True:
            unread_count, position = self._total_line_count - position, self._total_line_count
            for line in reversed(list(itertools.islice(reversed(self.lines), unread_count))):
                yield line
            if position == self._total_line_count:
                if self._closed or not follow:
                    return
                await self._updated.wait()
