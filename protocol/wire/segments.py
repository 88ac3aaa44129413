"""Segments: what a publisher signs while it encodes, so that pieces can leave before it is done.

The segments of one patch make up a *stream*. They vouch for pieces and say where frames lie, so
workers can trade and decode. Only the manifest, which follows, lets a version be exposed.
"""

from functools import lru_cache
from typing import Annotated

import msgspec
from blake3 import blake3

from pulsecast.protocol.errors import MALFORMED, PeerError, TooNewError
from pulsecast.protocol.wire.identity import Key, PeerId, is_signed_by
from pulsecast.protocol.wire.records import (
    MAX_PIECE_BYTES,
    MAX_UNITS,
    PIECE_HASH_BYTES,
    SIGNATURE_BYTES,
    Count,
    Hash,
)

MAX_SEGMENT_BYTES = 1 << 20
_DOMAIN = b"pulsecast segment 1\0"


class StreamHeader(msgspec.Struct, array_like=True, frozen=True):
    """What all segments of one stream have in common."""

    epoch: Count
    sequence: Count
    attempt: Count  # grows, since a version that was given up is tried again under its number
    previous: Hash  # the version that the patch applies to
    piece_bytes: Annotated[int, msgspec.Meta(gt=0, le=MAX_PIECE_BYTES)]

    @property
    def name(self) -> bytes:
        return blake3(_DOMAIN + msgspec.msgpack.encode((*self.rank, self.previous))).digest()

    @property
    def rank(self) -> tuple[int, int, int]:
        return self.epoch, self.sequence, self.attempt


class Segment(msgspec.Struct, array_like=True, frozen=True):
    """The next whole pieces of a patch, and its next frames, which may end in a later piece."""

    header: StreamHeader
    number: Annotated[int, msgspec.Meta(ge=0, lt=MAX_UNITS)]  # from 0
    piece_hashes: bytes
    offset: Count  # in the patch, of the first of these frames
    frame_sizes: list[Count]  # one for each block in turn; 0 if it has no frame of its own

    def sign(self, key: Key) -> bytes:
        body = msgspec.msgpack.encode(self)
        return key.sign(_DOMAIN + body) + body

    @staticmethod
    @lru_cache(maxsize=16)  # each arrives from every neighbour
    def verify(signed: bytes, publisher: PeerId) -> "Segment":
        """Raises `PeerError` unless the publisher signed it."""
        signature, body = signed[:SIGNATURE_BYTES], signed[SIGNATURE_BYTES:]
        if not is_signed_by(publisher, _DOMAIN + body, signature):
            raise PeerError("sent a segment that the publisher did not sign")
        try:
            segment = msgspec.msgpack.decode(body, type=Segment)
        except MALFORMED as error:
            raise TooNewError(f"a segment cannot be read ({error})") from None
        if len(segment.piece_hashes) % PIECE_HASH_BYTES:
            raise TooNewError("a segment has piece hashes of an unknown size")
        return segment
