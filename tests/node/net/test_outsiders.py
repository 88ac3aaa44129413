"""Outsiders get nothing, and garbage or floods leave a node serving its honest peers."""

import asyncio
import contextlib
import socket

import numpy as np
import pytest

from benchmarks import intruders
from pulsecast.codec import version_hash
from pulsecast.codec.model.table import digest
from pulsecast.node import BlockingSubscriber
from pulsecast.node.net import transport
from pulsecast.node.net.lane import PREAMBLE
from pulsecast.node.net.p2p import relay
from pulsecast.node.publish import encoder
from pulsecast.node.tuning import Tuning
from pulsecast.protocol.wire import messages
from tests.fleet import LOOPBACK, until, with_options
from tests.models import Trainee


def still_syncs(pair):
    version = pair[0].publish(Trainee(seed=9).weights(), 99)
    assert pair[1].wait(99, timeout=30).hash == version.hash


@pytest.mark.parametrize("opening", ["no secret", "a wrong secret", "no hello"])
def test_without_the_secret_there_is_nothing_but_a_refusal(pair, opening):
    invite = pair[0].invite
    pair[0].publish(Trainee().weights()).result()

    async def talk(channel, hello):
        await channel.send(messages.WantPeers() if opening == "no hello" else hello)
        heard = []
        with contextlib.suppress(ConnectionError):
            while True:
                heard.append(await channel.receive())
                await channel.send(messages.WantPeers())
        return heard

    heard = intruders.converse(invite, bytes(16) if opening == "a wrong secret" else None, talk)
    assert [type(message) for message in heard] == [messages.Refusal]


def test_a_long_message_before_the_handshake_is_not_waited_for(pair):
    async def talk(channel, hello):
        await channel.carrier.write((100_000 << 3).to_bytes(4, "little"))
        with pytest.raises(ConnectionError):
            await asyncio.wait_for(channel.receive(), transport.HANDSHAKE_S / 2)

    intruders.converse(pair[0].invite, None, talk)


def test_an_outsider_cannot_fill_memory_by_ignoring_its_window(pair):
    async def talk(channel, hello):
        pipe, call = channel.carrier._pipe, channel.carrier._host.call
        stream = await call(pipe.open_stream, relay.HOP)  # which is refused, and left unread
        stream.send_window = 1 << 40
        with pytest.raises(ConnectionError):
            for _ in range(64):
                await call(stream.write, bytes(1 << 20))

    intruders.converse(pair[0].invite, None, talk)
    still_syncs(pair)


@with_options(({"tuning": Tuning(opening_s=600)}, {}))  # so only their number can get them closed
def test_garbage_and_idle_sockets_on_the_port(pair):
    address = intruders.address_in(pair[0].invite)
    with contextlib.ExitStack() as sockets:
        oldest = sockets.enter_context(socket.create_connection(address[1:], timeout=30))
        intruders.litter(pair[0].invite, sockets, 400)
        assert oldest.recv(100) == b""
        with socket.create_connection(address[1:], timeout=30) as connection:
            connection.sendall(PREAMBLE + bytes(16))  # the bulk lane, with no ticket
            assert connection.recv(100) == b""
        still_syncs(pair)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("peer lists", "flood"),
        ("blocks", "more at once"),
        ("absent pieces", "does not read"),
        ("nonsense", "malformed"),
        ("an endless message", "over the limit"),
    ],
)
def test_a_member_that_floods_and_never_reads_is_dropped(pair, kind, cause, caplog):
    caplog.set_level("DEBUG", "pulsecast")
    assert intruders.flood(pair[0].invite, kind)
    until(lambda: cause in caplog.text, 10)
    still_syncs(pair)


@pytest.mark.parametrize("claim", ["its own hash", "the signed hash"])
def test_a_peer_that_sends_a_wrong_block_is_dropped_and_the_rest_supply_it(
    pair, monkeypatch, claim, caplog
):
    publisher, liar = pair
    version = publisher.publish(Trainee(layers=12).weights())
    liar.wait(timeout=30)

    def wrong_block(request, *_):
        data = np.zeros(liar.latest._local.layout.blocks[request.index].size_bytes, np.uint8)
        named = digest(data) if claim == "its own hash" else request.hash
        frame = memoryview(b"\0" + named + data.tobytes())
        return messages.BlockFrame(request.anchor, request.index, request.anchor, None, frame)

    monkeypatch.setattr(liar._thread.service.store, "serve_block", wrong_block)
    upload = publisher._thread.service.transport.upload
    upload.limit = 2e5  # until the liar has been asked as well
    with BlockingSubscriber([liar.invite, publisher.invite], listen=LOOPBACK) as worker:
        until(lambda: "sent a block that is not the signed version's" in caplog.text)
        upload.limit = None
        assert version_hash(worker.wait(timeout=30).weights()) == version.hash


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
