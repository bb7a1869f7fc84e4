"""Listening sockets that work in IPv4, IPv6 and dual-stack clusters."""

import socket


def create_listener(host: str, port: int) -> socket.socket:
    """Return a listening TCP socket. An empty `host` means every IPv4 and IPv6 address."""
    is_dual_stack = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual_stack or ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, dualstack_ipv6=is_dual_stack, backlog=1024)
