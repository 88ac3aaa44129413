"""One core, told lies and nonsense."""

import contextlib
from random import Random

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pulsecast.node.net.framing import Chunker, Outbox, Reassembler
from pulsecast.protocol import actions, events
from pulsecast.protocol.core import Core
from pulsecast.protocol.errors import InviteError, PeerError, RefusedError
from pulsecast.protocol.settings import Settings
from pulsecast.protocol.wire import messages, records
from pulsecast.protocol.wire.handshake import Credentials
from pulsecast.protocol.wire.identity import Key
from pulsecast.protocol.wire.invite import Invite
from pulsecast.protocol.wire.messages import Announce, Contact, Piece, Priority
from pulsecast.protocol.wire.records import Manifest, Version

KEY, OTHER = Key(bytes(32)), Key(bytes([1] * 32))
MANIFEST = Manifest(
    1,
    2,
    3,
    bytes(32),
    9,
    bytes(32),
    1,
    9,
    (),
    bytes(32),
    bytes(32),
    4,
    4,
    records.piece_hash(b"good"),
)
VERSION = Version.sign(MANIFEST, KEY, 0)
ANNOUNCE = Announce(VERSION.signed_head, VERSION.encoded, 0)


def told(*said):
    """What a fresh core does about the last of these, while a bystander is connected too."""
    core = Core("me", KEY.peer_id, [], Settings(), Random(0), 0.0)
    for peer in ("peer", "bystander"):
        core.handle(events.Connected(peer, (), False), 0.0)
    return [core.handle(events.Received("peer", message), 0.0) for message in said][-1]


def test_a_sound_head_is_passed_on_and_a_sound_piece_is_stored():
    assert actions.Send("bystander", ANNOUNCE) in told(ANNOUNCE)
    assert isinstance(told(ANNOUNCE, Piece(VERSION.id, 0, b"good"))[0], actions.StorePiece)


@pytest.mark.parametrize(
    "lies",
    [
        [Announce(Version.sign(MANIFEST, OTHER, 0).signed_head, VERSION.encoded, 0)],
        [Announce(VERSION.signed_head.replace(b"step\x03", b"step\x04"), VERSION.encoded, 0)],
        [Announce(VERSION.signed_head, VERSION.encoded.replace(b"step\x03", b"step\x04"), 0)],
        [
            Announce(
                KEY.sign(VERSION.signed_head[64:]) + VERSION.signed_head[64:], VERSION.encoded, 0
            )
        ],
        [ANNOUNCE, Piece(VERSION.id, 0, b"evil")],
        [ANNOUNCE, Piece(VERSION.id, 1, b"good")],
    ],
    ids=["another swarm", "head", "manifest", "no domain", "piece", "piece's place"],
)
def test_a_forgery_is_neither_stored_nor_passed_on_and_its_sender_is_dropped(lies):
    (drop,) = told(*lies)
    assert (type(drop), drop.peer, drop.blamed) == (actions.Drop, "peer", True)


def test_a_proof_of_membership_is_useless_on_another_connection():
    listener = Credentials("listener", KEY.peer_id, b"secret")
    hello = Credentials("member", KEY.peer_id, b"secret").hello("listener", (), True)
    assert listener.admit("member", hello, dialling=False) == hello
    for peer, message in (("thief", hello), ("member", listener.hello("member", (), False))):
        with pytest.raises(RefusedError):
            listener.admit(peer, message, dialling=False)
    with pytest.raises(RefusedError, match="upgrade"):
        listener.admit("member", msgspec.structs.replace(hello, wire_version=1), dialling=False)


@given(st.integers(0, 200), st.text(max_size=2))
def test_a_changed_invite_is_refused_or_the_same(at, text):
    invite = Invite((Contact(KEY.peer_id, ("/ip4/192.0.2.1/tcp/1",)),), KEY.peer_id, bytes(16))
    encoded = invite.encode()
    with contextlib.suppress(InviteError):
        assert Invite.decode(encoded[:at] + text + encoded[at + 1 :]) == invite


@given(
    st.lists(st.tuples(st.sampled_from(Priority), st.binary(min_size=1))),
    st.integers(1, 40),
    st.binary(),
)
def test_framing_puts_urgent_messages_first_and_survives_garbage(sent, size, garbage):
    outbox, joiner, received = Outbox(), Reassembler(), []
    for priority, data in sent:
        outbox.put(priority, tuple(memoryview(p) for p in (data[:2], data[2:]) if p), None)
    chunker = Chunker(outbox)
    while chunks := b"".join(chunker.take(size, Priority.CONTROL).runs):
        received += [*joiner.feed(chunks[:3]), *joiner.feed(chunks[3:])]
    assert received == [data for _, data in sorted(sent, key=lambda item: item[0])]
    with contextlib.suppress(PeerError):
        assert sum(map(len, joiner.feed(garbage))) <= len(garbage)


@pytest.mark.parametrize("size", [1, 65_535, 65_536, 4 << 20])
def test_a_block_sent_in_parts_is_the_same_message(size):
    block = messages.BlockFrame(
        bytes(32), 7, bytes(32), None, memoryview(Random(0).randbytes(size))
    )
    outbox, joiner, received = Outbox(), Reassembler(), []
    outbox.put(Priority.BLOCK, messages.encode_in_parts(block), None)
    chunker = Chunker(outbox)
    while chunks := b"".join(chunker.take(100_000, Priority.CONTROL).runs):
        received += joiner.feed(chunks)
    assert received == [messages.encode(block)]
    assert messages.decode(received[0]) == block
