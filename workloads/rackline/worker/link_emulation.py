"""The runtime's part of `rackline run --emulate-links`: routes gloo's connections through the run's relays.

The ranks of a gloo group exchange their listening addresses through the group's store. Rewriting those
addresses redirects every group, whether the script or the runtime has created it.
"""

import json
import os
import re
import socket
import sys
from typing import Any

from rackline.import_hooks import ImportHooks

CONTROL_PATH_VARIABLE = "RACKLINE_EMULATOR_SOCKET"
"""The Unix socket on which the emulator takes requests for relays."""
NODE_VARIABLE = "RACKLINE_EMULATED_NODE"

_LOOPBACK_SOCKADDR = re.compile(rb"\x02\x00(?P<port>..)\x7f\x00\x00\x01", re.DOTALL)
"""Linux's `sockaddr_in` for 127.0.0.1."""
# Of two ranks, gloo makes the one with the higher IP address connect, and the other one accept. Both of
# these addresses are local, and they sort below and above the 127.0.0.1 that each rank listens on.
_ACCEPTING_PEER_HOST, _CONNECTING_PEER_HOST = "0.0.0.0", "127.0.0.2"


def install_link_emulation() -> None:
    """Patch ProcessGroupGloo when it is imported, if this process's links are emulated."""
    if CONTROL_PATH_VARIABLE in os.environ:
        sys.meta_path.insert(0, ImportHooks(before={}, after={"torch.distributed": patch_gloo}))


def patch_gloo(distributed: Any) -> None:
    """Make every new gloo group connect to other nodes through relays. Takes `torch.distributed`."""

    class RedirectingStore(distributed.Store):  # type: ignore[misc]
        def __init__(self, store: Any) -> None:
            super().__init__()
            self._store = store

        def set(self, key: str, value: bytes) -> None:
            self._store.set(f"{key}/node", os.environ[NODE_VARIABLE])
            self._store.set(key, value)

        def get(self, key: str) -> bytes:
            value = self._store.get(key)
            return _redirect_address(value, self._store.get(f"{key}/node").decode())

        def wait(self, *arguments: Any) -> None:
            self._store.wait(*arguments)

    original_init = distributed.ProcessGroupGloo.__init__
    stores: list[RedirectingStore] = []  # The group's C++ reference does not keep the Python object alive.

    def init(group: Any, store: Any, *arguments: Any, **keywords: Any) -> None:
        redirecting_store = RedirectingStore(store)
        stores.append(redirecting_store)
        original_init(group, redirecting_store, *arguments, **keywords)

    distributed.ProcessGroupGloo.__init__ = init


def _redirect_address(value: bytes, peer_node: str) -> bytes:
    """Return `value`, which a rank on `peer_node` has stored, with the address that this rank must use."""
    node, match = os.environ[NODE_VARIABLE], _LOOPBACK_SOCKADDR.search(value)
    if peer_node == node or not match:
        return value
    host, port = _CONNECTING_PEER_HOST, int.from_bytes(match["port"], "big")
    if node < peer_node:
        host, port = _ACCEPTING_PEER_HOST, _request_relay(node, peer_node, port)
    address = port.to_bytes(2, "big") + socket.inet_aton(host)
    return value[: match.start("port")] + address + value[match.end() :]


def _request_relay(node: str, peer_node: str, peer_port: int) -> int:
    """Return a loopback port that forwards one connection from `node` to `peer_port` on `peer_node`."""
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as response:
        connection.connect(os.environ[CONTROL_PATH_VARIABLE])
        connection.sendall(json.dumps([node, peer_node, peer_port]).encode() + b"\n")
        return int(response.readline())
