"""`relay.py FD PORT`: forwards each connection on an inherited listening socket to a loopback port.

A socket stays in the network namespace that created it, so this exposes a private port to the host.
"""

import asyncio
import socket
import sys
from contextlib import closing, suppress


async def copy_stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError), closing(writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


async def serve_relay(listener: socket.socket, port: int) -> None:
    async def forward_connection(
        client_reader: asyncio.StreamReader, client_writer: asyncio.StreamWriter
    ) -> None:
        with suppress(OSError), closing(client_writer):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(copy_stream(client_reader, writer), copy_stream(reader, client_writer))

    server = await asyncio.start_server(forward_connection, sock=listener)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve_relay(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])))
