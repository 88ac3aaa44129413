"""TCP simultaneous open, through NATs that keep a port's mapping whatever its destination."""

import asyncio
import socket

from pulsecast.node.errors import JoinError
from pulsecast.node.net.addresses import Address, tune

PUNCH_S = 6.0
RETRY_S = 0.2


async def punch(local: Address, remote: Address) -> socket.socket:
    """Connect from `local`, which an open connection already uses, while the peer does the same."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + PUNCH_S
    while loop.time() < deadline and local.kind == remote.kind:
        connection = socket.socket(local.family)
        try:
            tune(connection)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            connection.bind(local[1:])
            async with asyncio.timeout_at(deadline):
                await loop.sock_connect(connection, remote[1:])
            return socket.socket(fileno=connection.detach())
        except OSError:
            pass
        finally:
            connection.close()
        await asyncio.sleep(RETRY_S)
    raise JoinError("connect", f"no hole could be punched to {remote}")
