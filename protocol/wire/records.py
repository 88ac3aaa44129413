"""What a publisher signs: a manifest for each version, and heads that name the newest."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, TypeAlias

import msgspec
from blake3 import blake3

from pulsecast.protocol.errors import MALFORMED, PeerError, TooNewError
from pulsecast.protocol.wire.identity import Key, PeerId, is_signed_by

Hash: TypeAlias = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Order: TypeAlias = tuple[int, int]  # (epoch, sequence)

PIECES_PER_PATCH = (256, 512)  # with fewer, a hop waits longer; with more, haves grow
PIECES_PER_RUN = 25  # of a part's blocks; each run wastes about one, so 4% of a patch in all
END_RUNS = 2  # a patch's first and last pieces, which every part needs, waste as much as these
MAX_FINE_PIECES = 8192  # that a patch is cut into for the sake of parts
GOOD_PIECE_BYTES = 128 << 10  # 5 ms at 200 Mbit/s
MIN_PIECE_BYTES = 16 << 10  # below this, a message's own cost outweighs its bytes
MAX_PIECE_BYTES = 4 << 20  # as large as a block
PIECE_HASH_BYTES = 16  # a forger needs a second preimage, not a collision
MAX_UNITS = 1 << 22  # pieces in a patch, or blocks in a model
MAX_BLOB_BYTES = 256 << 20
_HEAD_DOMAIN = b"pulsecast head 1\0"
SIGNATURE_BYTES = 64
_CACHED_MANIFEST_BYTES = 64 << 10


class File(msgspec.Struct, array_like=True, frozen=True):
    """A side file, or the header of a safetensors file."""

    name: str
    blob: Hash
    blob_bytes: Count


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that is needed to fetch and check one version."""

    epoch: Count
    sequence: Count
    step: int
    result: Hash  # the version hash, which is also the hash of the block table
    table_bytes: Count
    layout: Hash
    blocks: Count
    model_bytes: Count
    files: tuple[File, ...]
    previous: Hash | None = None  # with the rest, absent from a version that has no patch
    base: Hash | None = None
    patch_bytes: Count = 0
    piece_bytes: Count = 0
    piece_hashes: bytes = b""
    owed: Count = 0  # weights that a budget held back, by which this version lags the trainer
    stream: Hash | None = None  # the name under which pieces went out ahead of this

    @property
    def pieces(self) -> int:
        return len(self.piece_hashes) // PIECE_HASH_BYTES

    def piece_size(self, index: int) -> int:
        return min(self.piece_bytes, self.patch_bytes - index * self.piece_bytes)

    def has_piece(self, index: int, name: bytes) -> bool:
        start = index * PIECE_HASH_BYTES
        return name == self.piece_hashes[start : start + PIECE_HASH_BYTES]


class Head(msgspec.Struct, frozen=True):
    """The publisher's word that a manifest is the newest, renewed with each heartbeat."""

    epoch: Count
    sequence: Count
    step: int
    heartbeat: Count
    manifest: Hash

    @property
    def order(self) -> Order:
        return self.epoch, self.sequence


@dataclass(frozen=True, eq=False)
class Version:
    """A manifest with a head that vouches for it, both as the exact bytes that were signed."""

    id: bytes
    order: Order
    manifest: Manifest
    encoded: bytes
    signed_head: bytes

    @property
    def is_provisional(self) -> bool:
        """Whether it only stands for a stream of segments, and has no manifest or head yet."""
        return not self.signed_head

    @property
    def patch_name(self) -> bytes:
        """What a store keeps the patch under, which is the same before and after the manifest."""
        return self.manifest.stream or self.id

    @classmethod
    def sign(cls, manifest: Manifest, key: Key, heartbeat: int) -> "Version":
        encoded = msgspec.msgpack.encode(manifest)
        named = blake3(encoded).digest()
        head = Head(manifest.epoch, manifest.sequence, manifest.step, heartbeat, named)
        return cls(named, head.order, manifest, encoded, sign_head(head, key))

    @classmethod
    def unverified(cls, signed_head: bytes, encoded: bytes) -> "Version":
        """One that this machine has checked before. Raises one of `MALFORMED` if it is damaged."""
        manifest = msgspec.msgpack.decode(encoded, type=Manifest)
        order = manifest.epoch, manifest.sequence
        return cls(blake3(encoded).digest(), order, manifest, encoded, signed_head)

    @staticmethod
    def verify(signed_head: bytes, encoded: bytes, publisher: PeerId) -> "Version":
        """Raises `PeerError` unless the publisher signed this manifest, and it makes sense."""
        is_small = len(encoded) <= _CACHED_MANIFEST_BYTES
        return (Version._verify if is_small else Version._verify.__wrapped__)(
            signed_head, encoded, publisher
        )

    @staticmethod
    @lru_cache(maxsize=16)  # a simulation's nodes all check the same few
    def _verify(signed_head: bytes, encoded: bytes, publisher: PeerId) -> "Version":
        head = verify_head(signed_head, publisher)
        if blake3(encoded).digest() != head.manifest:
            raise PeerError("sent a manifest that its head does not name")
        try:
            manifest = msgspec.msgpack.decode(encoded, type=Manifest)
        except MALFORMED as error:
            raise TooNewError(f"a manifest cannot be read ({error})") from None
        if (manifest.epoch, manifest.sequence) != head.order or not _is_consistent(manifest):
            raise PeerError("sent a manifest that contradicts itself or its head")
        return Version(head.manifest, head.order, manifest, encoded, signed_head)


def unverified_manifest(record: bytes) -> Manifest:
    """From a stored pair of head and manifest. Raises one of `MALFORMED` if it is damaged."""
    encoded = msgspec.msgpack.decode(record, type=tuple[bytes, bytes])[1]
    return msgspec.msgpack.decode(encoded, type=Manifest)


def versions_between(have: Order, newest: Order) -> int:
    """A publisher that has lost its state, and its swarm, counts from 1 again in a later epoch."""
    return max(newest[1] - have[1], 1) if have < newest else 0


def piece_hash(data: bytes) -> bytes:
    return blake3(data).digest(PIECE_HASH_BYTES)


def piece_bytes_for(patch_bytes: int) -> int:
    """Each hop waits behind a few pieces, so a large patch gets more pieces before larger ones."""
    fewest, most = (-(-patch_bytes // count) for count in PIECES_PER_PATCH)
    return min(max(min(fewest, GOOD_PIECE_BYTES), most, MIN_PIECE_BYTES), MAX_PIECE_BYTES)


def finer_for_parts(piece_bytes: int, patch_bytes: int, runs: int) -> int:
    """A part fetches whole pieces, so one that has many runs of blocks needs small ones."""
    fine = patch_bytes // min(PIECES_PER_RUN * (runs + END_RUNS), MAX_FINE_PIECES)
    return min(piece_bytes, max(fine, MIN_PIECE_BYTES)) if runs else piece_bytes


def sign_head(head: Head, key: Key) -> bytes:
    body = msgspec.msgpack.encode(head)
    return key.sign(_HEAD_DOMAIN + body) + body


@lru_cache(maxsize=256)  # each head arrives from every neighbour
def verify_head(signed: bytes, publisher: PeerId) -> Head:
    signature, body = signed[:SIGNATURE_BYTES], signed[SIGNATURE_BYTES:]
    if not is_signed_by(publisher, _HEAD_DOMAIN + body, signature):
        raise PeerError("sent a head that the publisher did not sign")
    try:
        return msgspec.msgpack.decode(body, type=Head)
    except MALFORMED as error:
        raise TooNewError(f"a head cannot be read ({error})") from None


def unverified_head(signed: bytes) -> Head:
    try:
        return msgspec.msgpack.decode(signed[SIGNATURE_BYTES:], type=Head)
    except MALFORMED:
        raise PeerError("sent a malformed head") from None


def _is_consistent(manifest: Manifest) -> bool:
    blob_sizes = [manifest.table_bytes, *(file.blob_bytes for file in manifest.files)]
    if max(blob_sizes) > MAX_BLOB_BYTES or max(manifest.blocks, manifest.pieces) > MAX_UNITS:
        return False
    if manifest.previous is None or manifest.base is None:
        return manifest.previous is manifest.base and not manifest.piece_hashes
    return (
        0 < manifest.piece_bytes <= MAX_PIECE_BYTES
        and 0 < manifest.pieces == -(-manifest.patch_bytes // manifest.piece_bytes)
        and len(manifest.piece_hashes) % PIECE_HASH_BYTES == 0
    )
