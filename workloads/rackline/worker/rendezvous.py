"""Shortens the wait for rank 0's TCPStore.

After a refused connection, torch's client sleeps for about 0.5 s, and 1.5 times as long after each further
one. A rank that is ready before rank 0 would therefore delay every start and restart.
"""

import contextlib
import os
import socket
import time
from datetime import timedelta
from urllib.parse import urlsplit

_MAX_POLL_SECONDS = 30.0
"""The polling timeout, after which torch's own retries and error messages apply."""
_CONNECT_TIMEOUT_SECONDS = 1.0
_MIN_INTERVAL_SECONDS = 0.02
_MAX_JOB_ATTEMPTS_PER_SECOND = 500
"""The total connection rate of all ranks. Each attempt is also a DNS query."""


def wait_for_store(url: str, rank: int, world_size: int, timeout: timedelta | None) -> None:
    """Wait until the store of the init method `url` accepts connections, unless this rank hosts it.

    The arguments are those of `torch.distributed.rendezvous`, which reports any that are invalid.
    """
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        parts = urlsplit(url)
        if parts.scheme not in ("env", "tcp") or parts.query:
            return
        host, port = parts.hostname, parts.port
        if parts.scheme == "env":
            host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            rank = int(os.environ["RANK"]) if rank == -1 else rank
            world_size = int(os.environ["WORLD_SIZE"]) if world_size == -1 else world_size
        if rank > 0 and host and port:
            timeout_seconds = min(
                _MAX_POLL_SECONDS, timeout.total_seconds() if timeout else _MAX_POLL_SECONDS
            )
            interval_seconds = max(_MIN_INTERVAL_SECONDS, world_size / _MAX_JOB_ATTEMPTS_PER_SECOND)
            _poll_port(host, port, interval_seconds, timeout_seconds)


def _poll_port(host: str, port: int, interval_seconds: float, timeout_seconds: float) -> None:
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        try:
            socket.create_connection((host, port), _CONNECT_TIMEOUT_SECONDS).close()
        except ConnectionRefusedError:
            time.sleep(interval_seconds)
            continue
        except OSError:
            pass  # Any other error is not retried, and torch reports it.
        return
