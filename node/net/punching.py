"""TCP simultaneous open, through NATs that keep a port's mapping whatever its destination."""

import asyncio
import contextlib
import socket
from typing import TYPE_CHECKING

from pulsecast.node.net.addresses import Address, tune_outbound
from pulsecast.protocol.identity import PeerId

if TYPE_CHECKING:
    from pulsecast.node.net.p2p.host import Circuit

PUNCH_S = 6.0  # both ends must be dialling at once, and either may start late
RETRY_S = 0.2


class Puncher:
    """One punch at a time for each peer.

    Of two calls that cross, the lower id lets only one come this far, unless it runs an older
    release. Both ends then go on with that node's call, to agree on who starts the handshake.
    """

    def __init__(self, me: PeerId) -> None:
        self._me = me
        self._running: dict[PeerId, tuple[bool, asyncio.Task[socket.socket | None]]] = {}

    async def punch(self, circuit: "Circuit", is_caller: bool) -> socket.socket | None:
        peer, is_preferred = circuit.peer, is_caller == (self._me < circuit.peer)
        if circuit.punch_to is None:
            return None
        if peer in self._running:
            was_preferred, rival = self._running[peer]
            if was_preferred and not is_preferred:
                await asyncio.wait([rival])
                return None
            rival.cancel()
        task = asyncio.create_task(meet(circuit.punch_from, circuit.punch_to))
        mine = self._running[peer] = is_preferred, task
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            if self._running.get(peer) is mine:
                del self._running[peer]
        return None if task.cancelled() else task.result()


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
