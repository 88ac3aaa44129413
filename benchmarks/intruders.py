"""Peers that misbehave, on real sockets and libp2p streams, towards a node on this machine."""

import asyncio
import contextlib
import random
import secrets
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from pulsecast.node.net.addresses import Address
from pulsecast.node.net.dialling import connect
from pulsecast.node.net.framing import single_chunk
from pulsecast.node.net.lane import PREAMBLE
from pulsecast.node.net.link import HandshakeChannel
from pulsecast.node.net.p2p.host import Host
from pulsecast.protocol.wire import messages
from pulsecast.protocol.wire.handshake import Credentials
from pulsecast.protocol.wire.identity import Key
from pulsecast.protocol.wire.invite import Invite

MAX_FLOOD_BYTES = 64 << 20  # well past what both ends' windows hold
FLOODS = {
    "peer lists": single_chunk(messages.encode(messages.WantPeers())),
    "blocks": single_chunk(messages.encode(messages.WantBlock(bytes(32), 0, bytes(32), bytes(32)))),
    "absent pieces": single_chunk(messages.encode(messages.Want(bytes(32), [0]))),
    "nonsense": single_chunk(bytearray(b"\x0b\xc1")),
    "an endless message": (1 << 30).to_bytes(4, "little"),
}


def address_in(invite: str) -> Address:
    address = Address.parse(Invite.decode(invite).bootstrap[0].addresses[0])
    assert address.is_loopback
    return address


def converse(
    invite: str,
    secret: bytes | None,
    talk: Callable[[HandshakeChannel, messages.Hello], Awaitable[Any]],
) -> Any:
    """Run `talk` on a stream from a new identity. It gets the hello that `secret` would give."""
    known, key = Invite.decode(invite), Key(secrets.token_bytes(32))
    peer = known.bootstrap[0].peer
    hello = Credentials(key.peer_id, known.publisher, secret).hello(peer, (), True)

    async def main() -> Any:
        host = Host(key, lambda _: None)
        await host.start()
        try:
            stream = await host.open(await connect(address_in(invite)), peer)
            stream.admit()  # or our own limits on outsiders would hang up before the node does
            return await asyncio.wait_for(talk(HandshakeChannel(stream), hello), 90)
        finally:
            await host.stop()

    return asyncio.run(main())


def flood(invite: str, kind: str) -> bool:
    """Join, then send without ever reading. Returns whether the node hung up."""

    async def talk(channel: HandshakeChannel, hello: messages.Hello) -> bool:
        await channel.send(hello)
        await channel.receive()
        await channel.send(messages.Ready(False))
        burst = FLOODS[kind] * 2000
        try:
            for _ in range(MAX_FLOOD_BYTES // len(burst)):
                await channel.carrier.write(burst)
        except ConnectionError:
            return True
        return False

    return bool(converse(invite, Invite.decode(invite).secret, talk))


def litter(invite: str, sockets: contextlib.ExitStack, count: int = 300) -> None:
    """Open connections, half of them idle and half with garbage after a plausible start."""
    rng, address = random.Random(0), address_in(invite)
    openings = [b"", PREAMBLE, b"\x13/multistream/1.0.0\n", b"\x13/multistream/1.0.0\n\x07/noise\n"]
    for number in range(count):
        connection = sockets.enter_context(socket.create_connection(address[1:], timeout=10))
        if number % 2:
            with contextlib.suppress(OSError):
                connection.sendall(rng.choice(openings) + rng.randbytes(rng.randint(1, 3000)))
