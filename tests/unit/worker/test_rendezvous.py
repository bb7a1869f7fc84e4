import socket
import time
from datetime import timedelta

import pytest

from rackline.worker.rendezvous import wait_for_store


@pytest.fixture
def store_socket(monkeypatch):
    """A socket at MASTER_ADDR and MASTER_PORT that does not listen yet."""
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", str(server.getsockname()[1]))
        yield server


def test_wait_for_store_returns_at_first_poll_after_store_listens(store_socket, monkeypatch):
    delays = []
    monkeypatch.setattr(time, "sleep", lambda seconds: (delays.append(seconds), store_socket.listen()))
    wait_for_store("env://", 1, 2, None)
    assert delays == [0.02]


@pytest.mark.parametrize(
    ("url", "rank", "timeout"),
    [
        ("env://", 0, None),
        ("file:///store", 1, None),
        ("tcp://:port", 1, None),
        ("env://", 1, timedelta(0, 0, 1)),
    ],
    ids=["store host", "file store", "invalid port", "expired timeout"],
)
def test_wait_for_store_returns_immediately_for_unhandled_arguments(
    store_socket, monkeypatch, url, rank, timeout
):
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    wait_for_store(url, rank, 2, timeout)
    assert len(delays) <= 1
