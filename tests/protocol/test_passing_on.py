"""One core, whose neighbours pass on what others sent."""

from random import Random

import pytest
from msgspec.structs import replace

from pulsecast.protocol import actions, events, messages, slices
from pulsecast.protocol.core import Core, Saved
from pulsecast.protocol.features import FEATURES
from pulsecast.protocol.records import Manifest, Version
from pulsecast.protocol.settings import Settings
from tests.protocol.test_core import KEY, MANIFEST

HASH = bytes(32)
ANCHOR = Version.sign(Manifest(1, 1, 1, HASH, 9, HASH, 1, 9, ()), KEY, 0)
FRAME = Random(0).randbytes(200_000)
SOUND = slices.split(messages.Block(ANCHOR.id, 0, ANCHOR.id, memoryview(FRAME)), len(FRAME))
HAS_IT = messages.HaveBlocks(ANCHOR.id, b"\1")


def core_with(saved, *peers):
    core = Core("me", KEY.peer_id, [], Settings(explore=False), Random(0), 0.0, saved)
    for peer in peers:
        core.handle(events.Connected(peer, (), False, None, FEATURES), 0.0)
    return core


def hears(core, *said, peer="relay"):
    return [act for message in said for act in core.handle(events.Received(peer, message), 0.0)]


def sent(found, kind):
    return [act.message for act in found if isinstance(getattr(act, "message", None), kind)]


@pytest.fixture
def joiner():
    """It has asked the relay for the only block, which the relay is still getting."""
    core = core_with(Saved([ANCHOR], blobs={HASH}, anchor=ANCHOR.id), "relay", "next")
    hears(core, messages.Announce(ANCHOR.signed_head, ANCHOR.encoded, 0))
    core.handle(events.SnapshotOpened(ANCHOR.id, [HASH], 0, ANCHOR.id), 0.0)
    offer = messages.HaveBlocks(ANCHOR.id, b""), messages.Getting(ANCHOR.id, 1)
    assert sent(hears(core, *offer), messages.WantBlock)
    return core


@pytest.mark.parametrize("count", [1, len(SOUND)])
def test_a_lie_with_the_right_tag_does_not_spoil_the_relays_next_answer(joiner, count):
    lies = [replace(part, count=count, data=b"lie", is_unchecked=True) for part in SOUND[:count]]
    found = hears(joiner, *lies, HAS_IT)
    found += joiner.handle(events.BlockChecked(ANCHOR.id, 0, False), 0.0)
    found += hears(joiner, *SOUND)
    frames = [bytes(act.frame) for act in found if isinstance(act, actions.StoreBlock)]
    assert frames == [b"lie" * count, FRAME]
    assert "relay" in joiner.context.neighbours


def test_a_wrong_block_that_its_sender_vouched_for_gets_it_banned(joiner):
    hears(joiner, *SOUND[:-1], replace(SOUND[-1], data=b"lie"))
    joiner.handle(events.BlockChecked(ANCHOR.id, 0, False), 0.0)
    assert joiner.address_book.is_banned("relay")


def test_a_block_that_stops_coming_ends_the_answer_that_was_passing_it_on(joiner):
    hears(joiner, SOUND[1])
    request = messages.WantBlock(ANCHOR.id, 0, HASH, HASH, in_slices=True)
    lent = sent(hears(joiner, request, peer="next") + hears(joiner, SOUND[0]), messages.Slice)
    assert lent == [replace(SOUND[number], is_unchecked=True) for number in (1, 0)]
    joiner.handle(events.Disconnected("relay"), 0.0)
    ending = actions.FinishBlock("next", messages.Busy(ANCHOR.id, 0))
    assert ending in joiner.handle(events.Tick(), slices.LOOK_S)


def test_pieces_that_the_origin_has_passed_on_leave_room_for_the_takers_requests():
    manifest = replace(MANIFEST, patch_bytes=4 * 512, piece_hashes=MANIFEST.piece_hashes * 512)
    version = Version.sign(manifest, KEY, 0)
    core = core_with(Saved([version], version.id, {version.id: -1}), KEY.peer_id, "taker")
    hears(core, messages.PassOn(version.id, list(range(400)), "taker"), peer=KEY.peer_id)
    hears(core, messages.Want(version.id, [500]), peer="taker")
    assert core.context.neighbours["taker"].queued[False][-1].index == 500
