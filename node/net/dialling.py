"""Reaching a peer at one of its addresses, and saying which step failed if none will do."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from pulsecast.node.errors import JoinError
from pulsecast.node.net import dnsaddr
from pulsecast.node.net.addresses import Address, parse_all, tune_outbound
from pulsecast.protocol.wire.messages import MAX_ADDRESSES, Contact

if TYPE_CHECKING:
    from pulsecast.node.net.p2p.host import Stream

CONNECT_S = 5.0  # Linux has sent its first packet three times by then
STAGGER_S = 0.25  # before the next address is tried as well


async def addresses_of(contact: Contact) -> list[Address]:
    """Those of a peer's addresses that can be dialled, with each `/dnsaddr` looked up."""
    found, failure = [], None
    for address in parse_all(contact.addresses):
        if address.kind != "dnsaddr":
            found.append(address)
            continue
        try:
            records = await asyncio.to_thread(dnsaddr.look_up, address.host)
            found += parse_all(tuple(place for place, peer in records if peer == contact.peer))
        except JoinError as error:
            failure = error
    if not found:
        listed = ", ".join(contact.addresses) or "none"
        raise failure or JoinError("connect", f"no TCP address is known; its addresses: {listed}")
    return found[:MAX_ADDRESSES]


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
    """Try the addresses in order, a little apart. Raises the error that says most."""
    errors: dict[Address, JoinError] = {}
    waiting, running = list(addresses), dict[asyncio.Future["Stream"], Address]()
    try:
        while waiting or running:
            if waiting:
                address = waiting.pop(0)
                running[asyncio.ensure_future(attempt(address))] = address
            done, _ = await asyncio.wait(
                running, timeout=STAGGER_S if waiting else None, return_when=asyncio.FIRST_COMPLETED
            )
            for task in done:
                address = running.pop(task)
                try:
                    return task.result()
                except JoinError as error:
                    errors[address] = error
    finally:
        for task in running:
            task.cancel()
            task.add_done_callback(_discard)
    raise _most_telling(errors)


def _most_telling(errors: dict[Address, JoinError]) -> JoinError:
    """The one that got furthest, on another machine if there is one.

    A peer also lists addresses that every machine has, such as loopback and Docker's bridge.
    Whatever answers there, perhaps this very node, says nothing about the peer.
    """
    elsewhere = [error for address, error in errors.items() if not address.is_this_machine]
    return max(
        elsewhere or errors.values(),
        key=lambda error: JoinError.STAGES.index(error.stage),
        default=JoinError("connect", "no usable address is known"),
    )


async def _connect(place: Address) -> socket.socket:
    connection = socket.socket(place.family)
    try:
        tune_outbound(connection)
        async with asyncio.timeout(CONNECT_S):
            await asyncio.get_running_loop().sock_connect(connection, place[1:])
    except BaseException:
        connection.close()
        raise
    return connection


def _discard(task: asyncio.Future["Stream"]) -> None:
    if not task.cancelled() and not task.exception():
        task.result().close()
