"""Reaching a peer at one of its addresses, and saying which step failed if none will do."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from pulsecast.node.errors import JoinError
from pulsecast.node.net.addresses import Address, tune

if TYPE_CHECKING:
    from pulsecast.node.net.p2p.host import Stream

CONNECT_S = 5.0
STAGGER_S = 0.25  # before the next address is tried as well


async def connect(address: Address) -> socket.socket:
    loop = asyncio.get_running_loop()
    places = [address]
    if address.kind.startswith("dns"):
        try:
            found = await loop.getaddrinfo(
                *address[1:], family=address.family, type=socket.SOCK_STREAM
            )
        except (OSError, UnicodeError):
            raise JoinError("name lookup", f"{address.host} is unknown; check it and DNS") from None
        places = [Address.of(str(entry[4][0]), address.port) for entry in found]
    cause = "it has no address"
    for place in places:
        try:
            return await _connect(place)
        except TimeoutError:
            cause = "no answer; check firewalls, and --announce on that node"
        except OSError as error:
            cause = f"{os.strerror(error.errno or 0).lower()}; check that the node is running there"
    raise JoinError("connect", f"{address}: {cause}")


async def first_to_answer(
    addresses: list[Address], attempt: Callable[[Address], Awaitable["Stream"]]
) -> "Stream":
    """Try the addresses in order, a little apart. Raises the error of the one that got furthest."""
    errors = [JoinError("connect", "no usable address is known")]
    waiting, running = list(addresses), set[asyncio.Future["Stream"]]()
    try:
        while waiting or running:
            if waiting:
                running.add(asyncio.ensure_future(attempt(waiting.pop(0))))
            done, _ = await asyncio.wait(
                running, timeout=STAGGER_S if waiting else None, return_when=asyncio.FIRST_COMPLETED
            )
            for task in done:
                running.discard(task)
                try:
                    return task.result()
                except JoinError as error:
                    errors.append(error)
    finally:
        for task in running:
            task.cancel()
            task.add_done_callback(_discard)
    raise max(errors[1:] or errors, key=lambda error: JoinError.STAGES.index(error.stage))


async def _connect(place: Address) -> socket.socket:
    connection = socket.socket(place.family)
    try:
        tune(connection)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # for hole punching
        async with asyncio.timeout(CONNECT_S):
            await asyncio.get_running_loop().sock_connect(connection, place[1:])
    except BaseException:
        connection.close()
        raise
    return connection


def _discard(task: asyncio.Future["Stream"]) -> None:
    if not task.cancelled() and not task.exception():
        task.result().close()
