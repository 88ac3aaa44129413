"""Outsiders get nothing, and garbage or floods leave a node serving its honest peers."""

import asyncio
import contextlib
import random
import socket

import pytest

from pulsecast.node import encoder
from pulsecast.node.net.addresses import Address
from pulsecast.node.net.dialling import connect
from pulsecast.node.net.framing import single_chunk
from pulsecast.node.net.host import Host
from pulsecast.node.net.lane import PREAMBLE
from pulsecast.node.net.link import Conversation
from pulsecast.protocol import messages
from pulsecast.protocol.handshake import Credentials
from pulsecast.protocol.identity import Key
from pulsecast.protocol.invite import Invite
from tests.fleet import until
from tests.models import Trainee

KEY = Key(bytes(32))


def converse(invite, talk):
    """Run `talk` on a real libp2p stream to the invite's node."""
    contact = Invite.decode(invite).bootstrap[0]

    async def main():
        host = Host(KEY, lambda _: None)
        await host.start()
        try:
            stream = await host.open(
                await connect(Address.parse(contact.addresses[0])), contact.peer
            )
            return await asyncio.wait_for(talk(Conversation(stream)), 30)
        finally:
            await host.stop()

    return asyncio.run(main())


def hello(invite, secret):
    known = Invite.decode(invite)
    return Credentials(KEY.peer_id, known.publisher, secret).hello(known.publisher, (), True)


def still_syncs(pair):
    version = pair[0].publish(Trainee(seed=9).weights(), 99)
    assert pair[1].wait(99, timeout=30).hash == version.hash


@pytest.mark.parametrize("opening", ["no secret", "a wrong secret", "no hello"])
def test_without_the_secret_there_is_nothing_but_a_refusal(pair, opening):
    invite = pair[0].invite
    pair[0].publish(Trainee().weights()).result()

    async def talk(conversation):
        secret = bytes(16) if opening == "a wrong secret" else None
        await conversation.send(
            messages.WantPeers() if opening == "no hello" else hello(invite, secret)
        )
        heard = []
        with contextlib.suppress(ConnectionError):
            while True:
                heard.append(await conversation.receive())
                await conversation.send(messages.WantPeers())
        return heard

    assert [type(message) for message in converse(invite, talk)] == [messages.Refusal]


def test_garbage_and_idle_sockets_on_the_port(pair):
    rng, address = random.Random(0), Address.parse(pair[0].addresses[0].partition("/p2p")[0])
    openings = [b"", PREAMBLE, b"\x13/multistream/1.0.0\n", b"\x13/multistream/1.0.0\n\x07/noise\n"]
    with contextlib.ExitStack() as idle:
        for number in range(300):
            connection = idle.enter_context(socket.create_connection(address[1:], timeout=10))
            if number % 2:
                with contextlib.suppress(OSError):
                    connection.sendall(rng.choice(openings) + rng.randbytes(rng.randint(1, 3000)))
        with socket.create_connection(address[1:], timeout=10) as connection:
            connection.sendall(PREAMBLE + bytes(16))  # the bulk lane, with no ticket
            assert connection.recv(100) == b""
        still_syncs(pair)


@pytest.mark.parametrize(
    ("flood", "cause"),
    [
        (messages.encode(messages.WantPeers()), "flood"),
        (messages.encode(messages.WantBlock(bytes(32), 0, bytes(32), bytes(32))), "more at once"),
        (bytearray(b"\x0b\xc1"), "malformed"),
        (None, "over the limit"),
    ],
    ids=["peer lists", "blocks", "nonsense", "an endless message"],
)
def test_a_member_that_floods_and_never_reads_is_dropped(pair, flood, cause):
    invite = pair[0].invite

    async def talk(conversation):
        await conversation.send(hello(invite, Invite.decode(invite).secret))
        await conversation.receive()
        await conversation.send(messages.Ready(False))
        data = single_chunk(flood) * 2000 if flood else (1 << 30).to_bytes(4, "little")
        with contextlib.suppress(ConnectionError):
            await conversation.carrier.write(data)
        await asyncio.to_thread(until, lambda: pair[0].status().last_error, 20)

    converse(invite, talk)
    assert cause in pair[0].status().last_error
    still_syncs(pair)


def test_a_version_whose_files_would_leave_the_folder_is_refused_and_no_peer_is_blamed(
    pair, monkeypatch
):
    pair[0].publish(Trainee().weights(), 0)
    pair[1].wait(0, timeout=30)
    real = encoder.File
    monkeypatch.setattr(encoder, "File", lambda name, *rest: real(f"../{name}", *rest))
    pair[0].publish(Trainee(seed=1).weights(), 1).result()
    until(lambda: "safe file name" in (pair[1].status().last_error or ""))
    assert (pair[1].latest.step, pair[1].status().peers) == (0, 1)
    monkeypatch.undo()
    still_syncs(pair)
