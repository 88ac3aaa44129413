"""What a mirror holds, and under which names. docs/formats.md describes it.

Only the head and the manifests are signed. The rest says where to look, and is checked by hash.
"""

from typing import Annotated

import msgspec
from blake3 import blake3

from pulsecast.protocol.errors import MALFORMED, PeerError, TooNewError
from pulsecast.protocol.wire.messages import SignedHead
from pulsecast.protocol.wire.records import MAX_PIECE_BYTES, Count, Hash, Manifest, Order, Version

HEAD = "head"
GRANT = "grant"  # in a model's folder, beside a mirror for each of its keys
OWNER = "owner"  # the peer id of the publisher that may write, from before its first version
MAGIC, FORMAT_VERSION = b"PCMIRROR", 1
MAX_HEAD_BYTES = 4096
MAX_ENTRIES = 100_000
MAX_INDEX_BYTES = 64 << 20
MAX_MANIFEST_BYTES = 80 << 20  # with the hashes of as many pieces as a patch may have


class Entry(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """One version that can be had from a mirror alone."""

    order: tuple[Count, Count]
    id: Hash
    step: int
    patch_bytes: Count  # 0 if its patch is not there
    has_snapshot: bool

    @classmethod
    def of(cls, version: Version, has_patch: bool, has_snapshot: bool) -> "Entry":
        step, size = version.manifest.step, version.manifest.patch_bytes
        return cls(version.order, version.id, step, size * has_patch, has_snapshot)

    @property
    def folder(self) -> str:
        return f"versions/{self.order[0]}.{self.order[1]}-{self.id.hex()[:16]}"


class MirrorIndex(msgspec.Struct, frozen=True):
    """Oldest first. An entry without a snapshot has a patch that follows the entry before it."""

    entries: Annotated[list[Entry], msgspec.Meta(min_length=1, max_length=MAX_ENTRIES)]
    blobs: list[tuple[Hash, Order]]  # each with the last version that names it

    @classmethod
    def decode(cls, data: bytes, name: bytes) -> "MirrorIndex":
        try:
            if blake3(data).digest() == name:
                return msgspec.msgpack.decode(data, type=cls)
        except MALFORMED:
            pass
        raise PeerError("has a damaged index")


class Pointer(msgspec.Struct, frozen=True):
    """The file `head`, which is written last, and is the only one that changes."""

    signed_head: SignedHead
    index: Hash

    def encode(self) -> bytes:
        return MAGIC + bytes([FORMAT_VERSION]) + msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> "Pointer":
        if len(data) <= len(MAGIC) or not data.startswith(MAGIC):
            raise PeerError(f"has a file `{HEAD}` that is damaged, or not pulsecast's")
        if (found := data[len(MAGIC)]) != FORMAT_VERSION:
            raise TooNewError(f"has format version {found}; upgrade pulsecast")
        try:
            return msgspec.msgpack.decode(data[len(MAGIC) + 1 :], type=cls)
        except MALFORMED:
            raise PeerError(f"has a damaged `{HEAD}`") from None


def pieces_per_part(manifest: Manifest) -> int:
    """Parts are whole files, since not every web server sends ranges."""
    return MAX_PIECE_BYTES // manifest.piece_bytes


def index_path(name: bytes) -> str:
    return f"indexes/{name.hex()}"


def blob_path(name: bytes, part: int) -> str:
    return f"blobs/{name.hex()}.{part}"


def difference_name(index: int, base: bytes) -> str:
    """Of a snapshot's block, as a frame against the block with that hash."""
    return f"block.{index}.{base.hex()[:16]}"
