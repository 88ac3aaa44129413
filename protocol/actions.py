"""What the core tells a driver to do. Actions take effect in the order given."""

from typing import NamedTuple

import msgspec

from pulsecast.protocol.wire.identity import PeerId
from pulsecast.protocol.wire.messages import Contact, Message, WantBlob, WantBlock
from pulsecast.protocol.wire.records import Version


class Action(msgspec.Struct, frozen=True, gc=False):
    """Something for the driver to do."""


class Dial(Action, frozen=True):
    """Answer with `Connected` or `Disconnected`."""

    contact: Contact


class DialThrough(Action, frozen=True):
    """Open a circuit through the neighbour `via`, and punch a hole. Answer as for `Dial`."""

    peer: PeerId
    via: PeerId
    may_relay: bool  # if no hole opens, the circuit itself becomes the link


class Widen(Action, frozen=True):
    """Give the link all its connections now. After a pause each one starts slowly, so more help."""

    peer: PeerId


class Drop(Action, frozen=True):
    """Close the link. The core has forgotten it, and needs no `Disconnected`."""

    peer: PeerId
    reason: str
    blamed: bool


class Send(Action, frozen=True):
    peer: PeerId
    message: Message


class ServePiece(Action, frozen=True):
    """Each `Serve` sends stored data or `Missing`, and is answered with `Drained`."""

    peer: PeerId
    version: Version
    index: int


class ServeBlock(Action, frozen=True):
    peer: PeerId
    request: WantBlock
    exactly: Version | None = None  # the anchor, if only that will do
    to_base: tuple[Version, ...] = ()  # from a kept version to the request's `base_of`


class ServeBlob(Action, frozen=True):
    peer: PeerId
    request: WantBlob


class StoreVersion(Action, frozen=True):
    version: Version


class StorePiece(Action, frozen=True):
    """The piece has been checked. Answer only if it cannot be stored, with `Lost`."""

    version: Version
    index: int
    data: bytes


class StoreBlob(Action, frozen=True):
    name: bytes
    data: bytes


class OpenSnapshot(Action, frozen=True):
    """Replace any open snapshot, keeping blocks that fit. Answer with `SnapshotOpened`."""

    anchor: Version
    chain: tuple[Version, ...]  # stored patches that follow it, for blocks at later versions
    is_from_applied: bool = False  # differences are to be from that version, and not from the seed


class StoreBlock(Action, frozen=True):
    """Check a block of the last version of `chain`, or of the anchor; answer `BlockChecked`."""

    anchor: Version
    chain: tuple[Version, ...]
    index: int
    frame: memoryview


class FrameRun(NamedTuple):
    """Where in a patch the frames of some consecutive blocks lie."""

    first_block: int
    offset: int
    sizes: list[int]  # 0 for a block that has no frame of its own


class DecodeAhead(Action, frozen=True):
    """These frames of a patch are stored. Decoding them now spares `Apply` the work.

    It must not change what the node exposes, and has no answer.
    """

    version: Version  # which may be provisional
    frames: list[FrameRun]


class Locate(Action, frozen=True):
    """Both ends of this patch are stored. Read its index, and answer with `Located`."""

    version: Version


class Apply(Action, frozen=True):
    """Roll the open snapshot, or else the applied version, through `chain`, and commit it.

    Answer with `Applied` or `Failed`.
    """

    anchor: Version | None
    chain: tuple[Version, ...]


class Forget(Action, frozen=True):
    """Delete the manifests and patches that go by these names, and these blobs."""

    versions: list[bytes]
    blobs: list[bytes]


class Alarm(Action, frozen=True):
    """Something that a person should look at."""

    text: str


class Warn(Action, frozen=True):
    """Something that keeps this node from its goal, for now."""

    text: str


class Upgrade(Action, frozen=True):
    """Something has come that only a later release can read. Tell the user so."""

    cause: str


class Outranked(Action, frozen=True):
    """The swarm follows a later head than this publisher's, left by an earlier run of it."""
