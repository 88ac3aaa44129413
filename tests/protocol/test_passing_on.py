"""One core, whose neighbours pass on what others sent."""

from random import Random

from msgspec.structs import replace

from pulsecast.protocol import events
from pulsecast.protocol.core import Core, Saved
from pulsecast.protocol.settings import Settings
from pulsecast.protocol.wire import messages
from pulsecast.protocol.wire.records import Version
from tests.protocol.test_core import KEY, MANIFEST


def core_with(saved, *peers):
    core = Core("me", KEY.peer_id, [], Settings(explore=False), Random(0), 0.0, saved)
    for peer in peers:
        core.handle(events.Connected(peer, (), False), 0.0)
    return core


def hears(core, *said, peer="relay"):
    return [act for message in said for act in core.handle(events.Received(peer, message), 0.0)]


def test_pieces_that_the_origin_has_passed_on_leave_room_for_the_takers_requests():
    manifest = replace(MANIFEST, patch_bytes=4 * 512, piece_hashes=MANIFEST.piece_hashes * 512)
    version = Version.sign(manifest, KEY, 0)
    core = core_with(Saved([version], version.id, {version.id: -1}), KEY.peer_id, "taker")
    hears(core, messages.PassOn(version.id, list(range(400)), "taker"), peer=KEY.peer_id)
    hears(core, messages.Want(version.id, [500]), peer="taker")
    assert core.uploads._pieces[core.context.neighbours["taker"]].queued[-1].index == 500
