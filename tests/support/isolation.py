"""Runs a program in a network namespace of its own, from which it can reach one port on our loopback.

It is for programs that listen on every interface. Run as a module, it is the part inside the namespace.
"""

import asyncio
import ctypes
import fcntl
import signal
import socket
import struct
import sys

_SIOCSIFFLAGS, _IFF_UP, _PR_SET_PDEATHSIG = 0x8914, 1, 1
SERVED = 9443


def relay(connect):
    async def copy(reader, writer):
        try:
            while data := await reader.read(2**16):
                writer.write(data)
                await writer.drain()
        finally:
            writer.close()

    async def handle(reader, writer):
        far_reader, far_writer = await connect()
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer), return_exceptions=True)

    return handle


async def isolated(argv, port, path):
    """The server that carries its connections out through the socket at `path`, and the command to run."""
    server = await asyncio.start_unix_server(relay(lambda: asyncio.open_connection("127.0.0.1", port)), path)
    return server, ["unshare", "--user", "--map-root-user", "--net", sys.executable, __file__, str(port), path, *argv]


async def inward(port, path):
    """A server on our loopback that leads to the program's port `SERVED`."""
    return await asyncio.start_server(relay(lambda: asyncio.open_unix_connection(f"{path}.in")), "127.0.0.1", port)


async def _inside(port, path, *argv):
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    await asyncio.start_server(relay(lambda: asyncio.open_unix_connection(path)), "127.0.0.1", int(port))
    await asyncio.start_unix_server(relay(lambda: asyncio.open_connection("127.0.0.1", SERVED)), f"{path}.in")
    prctl = ctypes.CDLL(None).prctl
    child = await asyncio.create_subprocess_exec(*argv, preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL))
    return await child.wait()


if __name__ == "__main__":
    sys.exit(asyncio.run(_inside(*sys.argv[1:])))
