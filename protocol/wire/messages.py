"""Everything that neighbours say to each other.

On the wire a message is its number in `KINDS`, one byte, then its fields as a msgpack array. One
about a model that has a grant follows `TAGGED` and that grant's tag.
All nodes of a swarm speak one wire version. Only `Hello` and `Refusal` must keep their numbers and
their first fields for good, since by them two releases find out that they differ.
"""

from enum import IntEnum
from functools import cached_property
from typing import Annotated, Any, ClassVar, TypeAlias

import msgspec
from msgspec import Meta

from pulsecast.protocol.errors import MALFORMED, PeerError
from pulsecast.protocol.wire.records import MAX_PIECE_BYTES, MAX_UNITS, Count, Hash, piece_hash
from pulsecast.protocol.wire.segments import MAX_SEGMENT_BYTES

MAX_ADDRESSES = 16  # of one node
MAX_INDICES = 1024
GATEWAYS = 16  # members that fetch for a site; each is linked to all the others

Text: TypeAlias = Annotated[str, Meta(max_length=300)]
Addresses: TypeAlias = Annotated[tuple[Text, ...], Meta(max_length=MAX_ADDRESSES)]
Index: TypeAlias = Annotated[int, Meta(ge=0, lt=MAX_UNITS)]
Indices: TypeAlias = Annotated[list[Index], Meta(max_length=MAX_INDICES)]
Rank: TypeAlias = Annotated[int, Meta(ge=0, le=GATEWAYS)]
Mask: TypeAlias = Annotated[bytes, Meta(max_length=MAX_UNITS // 8)]
SignedHead: TypeAlias = Annotated[bytes, Meta(max_length=1024)]

BLOB_PART_BYTES = 4 << 20
MAX_REPORTS = 1024
MAX_LISTED_PATCHES = 1024
UNKNOWN_AGE_MS = 1 << 40  # of a head that may have been signed at any time
MAX_KEPT = 64
MAX_PARTNERS = 24
MAX_TIMINGS = 8
MAX_FOLLOWED = 256  # models on one node
MAX_LISTINGS = 64
TAG_BYTES = 8
TAGGED = b"\xff"  # before a tag, which is before a message about a model that has a grant

Tag: TypeAlias = Annotated[bytes, Meta(max_length=TAG_BYTES)]
Tags: TypeAlias = Annotated[tuple[Tag, ...], Meta(max_length=MAX_FOLLOWED)]
Record: TypeAlias = Annotated[bytes, Meta(max_length=8192)]


class Priority(IntEnum):
    """Lower goes first, and overtakes a message that is half sent."""

    CONTROL = 0
    PIECE = 1
    BLOCK = 2


MAX_MESSAGE_BYTES = {
    Priority.CONTROL: 16 << 20,
    Priority.PIECE: MAX_PIECE_BYTES + (64 << 10),
    Priority.BLOCK: MAX_PIECE_BYTES + (64 << 10),
}


class Contact(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A member, and where it may be dialled."""

    peer: Text
    addresses: Addresses


class Message(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Anything that one neighbour sends another."""

    priority: ClassVar[Priority] = Priority.CONTROL


class Hello(Message, frozen=True):
    """The dialler's first message, and the listener's answer."""

    wire_version: int
    publisher: Text | None
    proof: Annotated[bytes, Meta(max_length=32)] | None
    addresses: Addresses
    name: Text = ""
    certificate: Annotated[bytes, Meta(max_length=2048)] | None = None  # offers the bulk lane
    ticket: Annotated[bytes, Meta(max_length=16)] | None = None  # the listener's, to enter it
    punch_to: Text | None = None  # on a punched link, where the sender will dial the lane from
    instance: Annotated[bytes, Meta(max_length=16)] = b""  # new at each start of the process
    tags: Tags = (b"",)  # as in `Following`


class Ready(Message, frozen=True):
    """The dialler's last word in the handshake: which lane the link will use."""

    bulk_lane: bool


class Refusal(Message, frozen=True):
    reason: Text
    wire_version: int = 1  # the sender's


class Ping(Message, frozen=True):
    number: Count


class Pong(Message, frozen=True):
    number: Count


class WantPeers(Message, frozen=True):
    pass


class Peers(Message, frozen=True):
    """Other members, each with the sender's round trip to it in ms if they are neighbours."""

    contacts: Annotated[list[tuple[Contact, Count | None]], Meta(max_length=64)]
    crowded: bool  # the sender has more neighbours than it wants


class Announce(Message, frozen=True):
    """A head, with its manifest unless the receiver is known to have that."""

    head: SignedHead
    manifest: bytes | None
    age_ms: Count  # since the publisher signed it, as far as the sender knows


class NextSegment(Message, frozen=True):
    """A signed segment. Each node passes them on in order."""

    signed: Annotated[bytes, Meta(max_length=MAX_SEGMENT_BYTES)]


class WantManifests(Message, frozen=True):
    """Asks for an `Announce` of `version` and of its ancestors that are later than `after`."""

    version: Hash
    after: tuple[Count, Count]


class Holdings(Message, frozen=True):
    """The version that the sender can serve blocks of, and patches that it holds whole."""

    applied: Hash | None
    patches: Annotated[list[Hash], Meta(max_length=MAX_LISTED_PATCHES)]
    kept: Annotated[tuple[Hash, ...], Meta(max_length=MAX_KEPT)] = ()  # for an exact `WantBlock`
    is_selective: bool = False  # it applies only some steps
    oldest: tuple[Count, Count] | None = None  # the first version that it can code differences from
    has_seed: bool = False


class Part(Message, frozen=True):
    """The sender holds only some blocks of this layout. Without it, a node holds them all."""

    layout: Hash | None
    held: Mask
    carried: Mask | None  # those whose frames it fetches, or None for whole patches


class Lean(Message, frozen=True):
    """To a part: fetch the pieces that the sender carries too, or no longer."""

    after: tuple[Count, Count] | None  # for the versions after this one


class Have(Message, frozen=True):
    """More pieces of a patch, as a little-endian bit mask."""

    version: Hash
    mask: Mask


class HaveBlocks(Message, frozen=True):
    """More blocks of a snapshot that the sender is still fetching, at `anchor` or later."""

    anchor: Hash
    mask: Mask


class Want(Message, frozen=True):
    version: Hash
    indices: Indices


class Piece(Message, frozen=True, dict=True, gc=True):
    priority = Priority.PIECE
    version: Hash
    index: Index
    data: bytes

    @cached_property
    def hash(self) -> bytes:
        return piece_hash(self.data)


class WantBlock(Message, frozen=True):
    """Asks for the block with `hash`, or failing that for the same block at a later version."""

    anchor: Hash
    index: Index
    hash: Hash
    layout: Hash
    is_exact: bool = False  # a later version is of no use, so keep the anchor at hand
    base: Hash | None = None  # of the block in its place in the asker's seed, for a difference
    needs_base: bool = False  # the whole block is not wanted
    base_of: Hash | None = None  # the version that `base` is of, if it is no seed's


class NoBase(Message, frozen=True):
    """The answer to a `WantBlock` that needs a base which the sender lacks."""

    anchor: Hash
    index: Index


class BlockFrame(Message, frozen=True):
    priority = Priority.BLOCK
    anchor: Hash
    index: Index
    at: Hash  # the version that this is a block of
    base: Hash | None  # that was asked for, if the frame is a difference from it
    frame: memoryview  # of the received message, since copying every block would be slow


class Cancel(Message, frozen=True):
    """Withdraws a `Want`, or with `block` a `WantBlock`."""

    version: Hash
    index: Index
    block: bool


class Missing(Message, frozen=True):
    """The blameless answer to any request: the sender does not have that, or not any more."""

    name: Hash  # of the version, anchor or blob
    index: Index
    block: bool


class WantBlob(Message, frozen=True):
    blob: Hash
    part: Index


class BlobPart(Message, frozen=True):
    priority = Priority.PIECE
    blob: Hash
    part: Index
    compressed: bytes


class Site(Message, frozen=True):
    """The sender's place in its site, sent whenever that changes."""

    name: Text  # as it was configured, or empty
    mates: Annotated[list[Contact], Meta(max_length=GATEWAYS)]  # its first-ranked neighbours
    first: Text  # the first gateway, who stands for the site
    rank: Rank | None  # among the gateways, if it is one
    gateways: Rank
    has_origin: bool = False
    is_spared: bool = False  # the origin sends to other sites itself, and its mates should not
    welcome: Rank = 0  # gateways of each site that the origin has room for, or 0 for none
    welcomes_loners: bool = False  # and whether it has for sites of one worker
    reads_mirror: bool = False  # it would for the whole site
    is_riding: bool = False  # this is not its first model


class Claim(Message, frozen=True):
    """The sender is fetching these units from outside its site, so its mates need not."""

    version: Hash
    indices: Indices
    block: bool
    is_fed: bool | None = None  # passes on what the publisher's last `Coming` said


class Coming(Message, frozen=True):
    """The sender, which is upstream of a gateway, is sending it these pieces unasked."""

    version: Hash
    indices: Indices
    is_fed: bool  # from the origin: it will send all that the site lacks, until it says otherwise


class Partners(Message, frozen=True):
    """From the origin: gateways of other sites, which this one should keep links to."""

    contacts: Annotated[list[Contact], Meta(max_length=MAX_PARTNERS)]


class Reach(Message, frozen=True):
    """To the origin: gateways of other sites that this one has links to, and their round trips."""

    round_trips_ms: Annotated[dict[Text, Count], Meta(max_length=MAX_PARTNERS)]


class PassOn(Message, frozen=True):
    """From the origin: send these pieces to that neighbour."""

    version: Hash
    indices: Indices
    to: Text


class PiecePart(Message, frozen=True):
    """One of `count` consecutive runs of an encoded `Piece`. It never reaches the core."""

    priority = Priority.PIECE
    number: Count
    index: Rank
    count: Rank
    data: memoryview


class Timing(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """How one version went on one worker, in microseconds. A stage that is not over is None."""

    order: tuple[Count, Count]
    downloaded_ago: Count  # before the report was made
    applying: Count | None = None
    waiting: Count | None = None
    pause: Count | None = None
    verification: Count | None = None


class Report(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What one worker serves."""

    peer: Text  # the end of the worker's peer id
    number: Count  # grows with each change
    name: Text
    serving: tuple[Count, Count] | None  # epoch and sequence
    step: int | None
    link_rate: Count = 0  # bytes a second that it has lately downloaded at; 0 if it cannot tell
    is_verified: bool = False  # the live weights have been checked against that version
    site: Text = ""  # its name, or else the end of its first gateway's peer id
    site_bytes: tuple[Count, Count] = (0, 0)  # from other sites and to them, since it started
    is_isolated: bool = False  # it can reach no member but the publisher
    is_selective: bool = False  # it applies only some steps, so nobody should wait for it
    timings: Annotated[tuple[Timing, ...], Meta(max_length=MAX_TIMINGS)] = ()
    cores: Count = 1  # that it decodes on
    age_us: Count = 0  # since it was made, which each hop adds to
    knows_of: tuple[Count, Count] = (0, 0)  # the newest version that it has heard of
    part: tuple[Count, Count] | None = None  # if it is one: its bytes, and its runs of blocks
    trouble: Text = ""  # what keeps it from serving the newest version
    is_idle: bool = False  # it has weights, and nothing that would serve them
    has_left: bool = False  # of its own accord
    has_failed: bool = False  # it serves nothing, though it has an engine that should


class Reports(Message, frozen=True):
    """On their way to the publisher."""

    reports: Annotated[list[Report], Meta(max_length=MAX_REPORTS)]


class Following(Message, frozen=True):
    """The models that the sender wants on this link, each by its grant's tag."""

    tags: Tags


class Introductions(Message, frozen=True):
    """Members that follow a model which the sender does not."""

    tag: Tag
    contacts: Annotated[list[Contact], Meta(max_length=16)]


class Listing(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """One model: its signed grant, and its trainer's signed whereabouts."""

    grant: Record
    whereabouts: Record | None = None


class Listings(Message, frozen=True):
    """Every member keeps the latest of these, and passes them on."""

    listings: Annotated[list[Listing], Meta(max_length=MAX_LISTINGS)]


class NewSecret(Message, frozen=True):
    """A signed rotation, with the secret that it names."""

    rotation: bytes
    secret: Annotated[bytes, Meta(max_length=64)]


OF_THE_SWARM = Following, Introductions, Listings, NewSecret  # and not of any one model
KINDS: tuple[type[Message], ...] = (
    *(Hello, Refusal, Ping, Pong, WantPeers, Peers, Announce, WantManifests, Holdings, Have),
    *(HaveBlocks, Want, Piece, WantBlock, BlockFrame, Cancel, Missing, WantBlob, BlobPart),
    *(Ready, Reports, NextSegment, Site, Claim, Coming, PiecePart, Partners, Reach, PassOn),
    *(NoBase, Part, Lean, *OF_THE_SWARM),
)
_NUMBERS = {kind: number for number, kind in enumerate(KINDS)}
_DECODERS: list[msgspec.msgpack.Decoder[Any]] = [msgspec.msgpack.Decoder(kind) for kind in KINDS]
_BIN_32 = b"\xc6"  # how msgpack begins 64 KiB or more of bytes
_ENCODER = msgspec.msgpack.Encoder()


def encode(message: Message) -> bytearray:
    buffer = bytearray([_NUMBERS[type(message)]])
    _ENCODER.encode_into(message, buffer, 1)
    return buffer


def encode_in_parts(message: Message) -> tuple[memoryview, ...]:
    """The same bytes as `encode` gives, with a large frame or piece left where it is."""
    last = {BlockFrame: "frame", Piece: "data"}.get(type(message))
    if last is None or len(bulk := getattr(message, last)) < 1 << 16:
        return (memoryview(encode(message)),)
    start = encode(msgspec.structs.replace(message, **{last: b""}))[:-2]
    return memoryview(start + _BIN_32 + len(bulk).to_bytes(4, "big")), memoryview(bulk)


def untagged(data: memoryview) -> tuple[bytes, Message]:
    """`decode`, for a message that may have a tag."""
    if data[:1] != TAGGED:
        return b"", decode(data)
    return bytes(data[1 : 1 + TAG_BYTES]), decode(data[1 + TAG_BYTES :])


def decode(data: bytes | bytearray | memoryview) -> Message:
    if not data or data[0] >= len(KINDS):
        raise PeerError("sent a message of no known kind")
    try:
        message: Message = _DECODERS[data[0]].decode(memoryview(data)[1:])
    except MALFORMED as error:
        raise PeerError(f"sent a malformed {KINDS[data[0]].__name__}: {error}") from None
    return message
