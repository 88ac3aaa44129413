"""TCP simultaneous open, through NATs that keep a port's mapping whatever its destination."""

import asyncio
import contextlib
import socket
from typing import TYPE_CHECKING

from pulsecast.node.net.addresses import Address, tune_outbound

if TYPE_CHECKING:
    from pulsecast.node.net.p2p.host import Circuit

PUNCH_S = 6.0  # both ends must be dialling at once, and either may start late
RETRY_S = 0.2


async def punch(circuit: "Circuit") -> socket.socket | None:
    return await meet(circuit.punch_from, circuit.punch_to) if circuit.punch_to else None


async def meet(local: Address, remote: Address) -> socket.socket | None:
    """Connect from `local`, which an open connection already uses, while the peer does the same."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + PUNCH_S
    while loop.time() < deadline:
        with contextlib.suppress(OSError), socket.socket(local.family) as connection:
            tune_outbound(connection)
            connection.bind(local[1:])
            async with asyncio.timeout_at(deadline):
                await loop.sock_connect(connection, remote[1:])
            return socket.socket(fileno=connection.detach())
        await asyncio.sleep(RETRY_S)
    return None
