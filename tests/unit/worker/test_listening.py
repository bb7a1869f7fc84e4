import socket

from rackline.worker.listening import create_listener


def test_empty_host_listens_on_ipv4_and_ipv6():
    with (
        create_listener("", 0) as listener,
        socket.create_connection(("127.0.0.1", listener.getsockname()[1])),
    ):
        assert (listener.family == socket.AF_INET6) is socket.has_dualstack_ipv6()
