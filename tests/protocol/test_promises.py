"""One core, and what it does about peers that are slow, behind, silent or too many."""

from random import Random

import msgspec
import pytest
import zstandard
from blake3 import blake3

from pulsecast.protocol import actions, events
from pulsecast.protocol.core import Core, Saved
from pulsecast.protocol.settings import Settings
from pulsecast.protocol.wire import messages
from pulsecast.protocol.wire.messages import Announce, BlobPart, Contact, Have, Holdings, Piece
from pulsecast.protocol.wire.records import File, Version, piece_hash, versions_between
from tests.protocol.test_core import KEY, MANIFEST

CONFIG = b"a config"


def chain(length, **fields):
    """Versions whose patches are each the same two pieces."""
    fields = {
        "patch_bytes": 8,
        "piece_hashes": piece_hash(b"good") * 2,
        "model_bytes": 1000,
    } | fields
    versions, previous = [], bytes(32)
    for sequence in range(1, length + 1):
        manifest = msgspec.structs.replace(MANIFEST, sequence=sequence, previous=previous, **fields)
        versions.append(Version.sign(manifest, KEY, 0))
        previous = versions[-1].id
    return versions


class Node:
    """A core that has applied `applied`, with one neighbour, and a clock that the test moves."""

    def __init__(self, applied, contacts=(), **settings):
        saved = Saved([applied], applied.id, contacts=list(contacts))
        self.core = Core("me", KEY.peer_id, [], Settings(**settings), Random(0), 0.0, saved)
        self.now, self.done = 0.0, []
        self.handle(events.Connected("peer", (), False))

    def handle(self, event):
        self.done += self.core.handle(event, self.now)

    def hear(self, *said, peer="peer"):
        for message in said:
            is_version = isinstance(message, Version)
            message = Announce(message.signed_head, message.encoded, 0) if is_version else message
            self.handle(events.Received(peer, message))

    def wait(self, seconds, *chatter):
        for _ in range(4 * seconds):
            self.now += 0.25
            self.hear(*chatter)
            self.handle(events.Tick())

    def did(self, kind):
        return [action for action in self.done if isinstance(action, kind)]

    def applying(self):
        return [version.id for apply in self.did(actions.Apply) for version in apply.chain]

    def sent(self, kind):
        return [send.message for send in self.did(actions.Send) if isinstance(send.message, kind)]


@pytest.mark.parametrize(
    ("blob", "cause"), [(b"A config", "hash"), (bytes(10**7), "size")], ids=["altered", "a bomb"]
)
def test_a_forged_blob_is_refused_and_its_sender_cannot_come_straight_back(blob, cause):
    name = blake3(CONFIG).digest()
    first, second = chain(2, files=(File("config.json", name, len(CONFIG)),))
    node = Node(first)
    node.hear(second, BlobPart(name, 0, zstandard.compress(blob)))
    node.handle(events.Connected("peer", (), False))
    dropped, refused = node.did(actions.Drop)
    assert (cause in dropped.reason, dropped.blamed, refused.reason) == (True, True, "banned")
    assert not node.did(actions.StoreBlob)


def test_a_slow_peer_is_asked_again_and_not_dropped():
    first, second = chain(2)
    node = Node(first)
    node.hear(second, Holdings(first.id, [second.id]))
    node.wait(50, messages.Pong(0))
    assert len(node.sent(messages.Want)) > 2
    node.hear(Piece(second.id, 0, b"good"), Piece(second.id, 1, b"good"))
    assert (node.did(actions.Drop), node.applying()) == ([], [second.id])


def test_a_failing_store_is_tried_ever_more_rarely_until_it_works():
    first, second, third = chain(3)
    node = Node(first)

    def offer(version):
        node.hear(version, Holdings(version.id, [version.id]))
        node.hear(Piece(version.id, 0, b"good"), Piece(version.id, 1, b"good"))

    def wait_after_failing(version):
        tries, failed_at = len(node.applying()), node.now
        for _ in range(3):  # as each write that was under way fails
            node.handle(events.Failed(version.id, events.Fault.STORE))
        while len(node.applying()) == tries and node.now < failed_at + 100:
            node.wait(1, messages.Pong(0))
        return node.now - failed_at

    offer(second)
    assert [wait_after_failing(second) for _ in range(6)] == [2, 4, 8, 16, 30, 30]
    node.handle(events.Applied(second.id))
    offer(third)
    assert wait_after_failing(third) == 2


def test_an_earlier_head_does_not_replace_a_later_one():
    first, second, third = chain(3)
    node = Node(first)
    node.hear(third, second)
    node.handle(events.Connected("newcomer", (), False))
    assert node.sent(Announce)[-1].head == third.signed_head


def test_a_version_that_was_never_finished_does_not_hold_back_the_one_before():
    first, second, third = chain(3)
    node = Node(first)
    node.hear(
        second, third, *(Piece(v.id, i, b"good") for v, i in [(third, 0), (second, 0), (second, 1)])
    )
    node.wait(1)
    assert node.applying() == [second.id]


@pytest.mark.parametrize("mask", [b"\1", b"\3"], ids=["half way", "done"])
def test_a_patch_is_not_pruned_while_a_neighbour_is_fetching_it(mask):
    first, *later = chain(4)
    node = Node(first, keep_patches=1)
    for version in later:
        node.hear(version, Piece(version.id, 0, b"good"), Piece(version.id, 1, b"good"))
        node.hear(Have(later[0].id, mask))
        node.handle(events.Applied(version.id))
    forgotten = {name for forget in node.did(actions.Forget) for name in forget.versions}
    assert forgotten == {first.id, later[1].id} | ({later[0].id} if mask == b"\3" else set())


def test_a_frozen_peer_is_dropped_within_15_s_and_not_blamed():
    node = Node(*chain(1))
    node.wait(10)
    assert not node.did(actions.Drop)
    node.wait(5)
    assert [(drop.peer, drop.blamed) for drop in node.did(actions.Drop)] == [("peer", False)]


def test_a_node_with_enough_neighbours_but_no_heartbeat_is_stale_and_looks_elsewhere():
    node = Node(
        *chain(1), [Contact("far", ("there",))], random_links=0, near_links=0, least_links=0
    )
    node.wait(14, messages.Pong(0))
    assert (node.core.history.is_stale, node.did(actions.Dial)) == (False, [])
    node.wait(4, messages.Pong(0))
    assert node.core.history.is_stale
    assert [dial.contact.peer for dial in node.did(actions.Dial)] == ["far"]


def test_a_full_node_still_lets_the_publisher_in():
    node = Node(*chain(1), max_links=1)
    for peer in ("another", KEY.peer_id):
        node.handle(events.Connected(peer, (), False))
    assert [(drop.peer, drop.reason) for drop in node.did(actions.Drop)] == [("another", "no room")]


def test_what_a_neighbour_only_relays_cannot_get_it_banned():
    node = Node(*chain(1))
    report = messages.Reports([messages.Report("far", 0, "far", None, None)])
    node.hear(*[report] * 6000)
    node.hear(messages.Ping(7))
    assert (node.did(actions.Drop), node.sent(messages.Pong)) == ([], [messages.Pong(7)])


def test_a_neighbour_that_does_not_read_cannot_keep_a_patch_from_the_others():
    first, second = chain(2)
    node = Node(first)
    node.hear(Holdings(first.id, []), messages.WantBlob(bytes(32), 0))  # never drained
    node.handle(events.Published(second, applied=False))
    node.handle(events.Connected("newcomer", (), False))
    node.wait(6, messages.Pong(0))
    assert actions.Send("newcomer", Holdings(first.id, [second.id])) in node.done


def test_a_publisher_that_counts_from_one_again_is_still_ahead():
    assert [versions_between((5, 40), newest) for newest in [(5, 40), (6, 43), (6, 1)]] == [0, 3, 1]


def test_a_lone_slow_source_is_never_left_idle_for_a_round_trip():
    first, second = chain(2, patch_bytes=400, piece_hashes=piece_hash(b"good") * 100)
    node = Node(first)
    node.hear(messages.Pong(1), second, Holdings(second.id, [second.id]))
    for answered in range(20):
        node.now += 0.2
        asked = [index for want in node.sent(messages.Want) for index in want.indices]
        node.hear(Piece(second.id, asked[answered], b"good"))
    assert sum(len(want.indices) for want in node.sent(messages.Want)) == 20 + 4
