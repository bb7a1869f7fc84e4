import os
import socket
import subprocess
import sys


def test_message_and_newline_are_one_write_to_unbuffered_stderr():
    # A datagram socket preserves the boundaries between writes.
    reader, writer = socket.socketpair(type=socket.SOCK_DGRAM)
    with reader, writer:
        script = "from rackline.worker.log import log_message; log_message('text')"
        subprocess.run(
            [sys.executable, "-c", script],
            stderr=writer,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            check=True,
        )
        assert reader.recv(100) == b"rackline: text\n"
