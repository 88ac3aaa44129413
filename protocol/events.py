"""What a driver tells the core."""

from enum import Enum
from typing import NamedTuple

import msgspec

from pulsecast.protocol.wire.catalogue import Entry
from pulsecast.protocol.wire.identity import PeerId
from pulsecast.protocol.wire.messages import Announce, Contact, Message, Priority
from pulsecast.protocol.wire.records import Order, Version


class Event(msgspec.Struct, frozen=True, gc=False):
    """Something that has happened."""


class Tick(Event, frozen=True):
    """The core's deadline has come."""


class Connected(Event, frozen=True):
    """A member has passed the handshake."""

    peer: PeerId
    addresses: tuple[str, ...]
    dialled: bool
    via: PeerId | None = None  # the neighbour that relays the link


class Disconnected(Event, frozen=True):
    """A link has closed, or a `Dial` has failed."""

    peer: PeerId


class Received(Event, frozen=True):
    peer: PeerId
    message: Message


class Misbehaved(Event, frozen=True):
    """What a neighbour sent is not even a message."""

    peer: PeerId
    reason: str


class Receiving(Event, frozen=True):
    """Part of a long message has arrived."""

    peer: PeerId


class Drained(Event, frozen=True):
    """One `Serve` action is done: its answer has left, or there was nothing to send."""

    peer: PeerId
    priority: Priority


class Encoded(Event, frozen=True):
    """This node has signed a segment, and stored the pieces that it vouches for."""

    segment: bytes


class Abandoned(Event, frozen=True):
    """No manifest will follow the segments that this node has signed."""


class Located(Event, frozen=True):
    """Where a patch's frames lie. With no bounds, its index cannot be read from its end alone."""

    version: bytes
    bounds: list[int]  # where each block's own frame begins, and where the last ends
    repeats: list[tuple[int, int]] = []  # a block, and the earlier one whose frame it shares


class Published(Event, frozen=True):
    """This node has signed a version, and stored its manifest, patch and blobs."""

    version: Version
    applied: bool  # its weights are stored too
    located: Located | None = None  # for the sake of neighbours that are parts


class SnapshotOpened(Event, frozen=True):
    """The blocks of the anchor, and those that were already on this machine."""

    anchor: bytes
    hashes: list[bytes]
    have: int
    latest: bytes  # the latest version that any held block is of
    bases: dict[int, bytes] = {}  # the hashes of what the seed has in the place of the others
    part: int = -1  # the blocks that this node is to hold, which by default are all


class BlockChecked(Event, frozen=True):
    anchor: bytes
    index: int
    sound: bool  # and if so, stored
    is_too_new: bool = False  # its frame is of an unknown kind, so it could not be checked


class Applied(Event, frozen=True):
    version: bytes


class Spent(NamedTuple):
    """What taking a version has cost an engine."""

    pause_s: float = 0.0  # besides any verification within it
    verification_s: float = 0.0


NOTHING_SPENT = Spent()


class Serving(Event, frozen=True):
    """What this worker's engine now runs, which may be behind what it has applied."""

    name: str
    version: Version | None
    is_verified: bool = False
    spent: Spent = NOTHING_SPENT
    trouble: str = ""  # with this and the following, as in `Report`
    is_idle: bool = False
    has_left: bool = False
    has_failed: bool = False


class Introduced(Event, frozen=True):
    """These members follow this model, or publish it."""

    contacts: list[Contact]


class Pinned(Event, frozen=True):
    """From now on, this is the one step to apply."""

    step: int


class Kept(Event, frozen=True):
    """The versions that the store could serve whole."""

    orders: list[Order]
    has_seed: bool = False


class MirrorRead(Event, frozen=True):
    """The mirror's head has changed. None of this has been checked."""

    announce: Announce
    entries: list[Entry]
    with_hash: Entry | None = None  # the last whose version hash is the one that is pinned


class Fault(Enum):
    """What made the store fail."""

    STORE = "the store cannot be written"
    DAMAGE = "stored blocks do not match their hashes"
    PATCH = "the publisher signed a version that cannot be applied"


class Failed(Event, frozen=True):
    """An `Apply` or an `OpenSnapshot` has ended without changing what the node exposes."""

    version: bytes
    fault: Fault


class Retry(Event, frozen=True):
    """Whatever the store has failed to do should be tried again now."""


class Damaged(Event, frozen=True):
    """A block of the applied version does not match its hash."""


class BlocksFound(Event, frozen=True):
    """The store has a new source of blocks on this machine, which an open snapshot may use."""


class PartGrew(Event, frozen=True):
    """The store now wants more blocks than it holds."""


class Lost(Event, frozen=True):
    """A patch, blob or snapshot that the core counts as stored is not; `name` is its hash."""

    name: bytes
