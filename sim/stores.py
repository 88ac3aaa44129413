"""What simulated nodes store and send: either the real thing, or tokens that stand for its size.

Both kinds have real manifests, signatures and piece hashes, so the core checks them as usual.
"""

import contextlib
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from random import Random
from typing import NamedTuple, Protocol

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from pulsecast.codec.errors import DamagedBlockError
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.arrays import ArrayWeights
from pulsecast.codec.model.layout import BLOCK_BYTES
from pulsecast.codec.model.table import BlockTable, digest
from pulsecast.codec.patch.host_copy import View
from pulsecast.node.options import Options
from pulsecast.node.publish.encoder import Encoder, PatchStream
from pulsecast.node.publish.segmenter import SEGMENTS_PER_PATCH
from pulsecast.node.runtime.state import StateFolder
from pulsecast.node.store.content import ContentStore, LostError
from pulsecast.node.store.local import LocalVersion
from pulsecast.node.store.part import as_mask
from pulsecast.node.store.seeds import Seed
from pulsecast.node.store.store import Store
from pulsecast.protocol import masks
from pulsecast.protocol.actions import FrameRun
from pulsecast.protocol.context import ALL
from pulsecast.protocol.events import Located, SnapshotOpened
from pulsecast.protocol.wire import records
from pulsecast.protocol.wire.identity import Key
from pulsecast.protocol.wire.messages import BlockFrame, NoBase, WantBlock
from pulsecast.protocol.wire.records import Manifest, Order, Version
from pulsecast.protocol.wire.segments import Segment, StreamHeader
from pulsecast.sim.scenario import Scenario

SNAPSHOT_SHARE = 0.67  # of raw bf16, as whole-block frames
MAX_BLOCKS = 8192  # past this, each token stands for several, or a snapshot would take hours
INDEX_BYTES = 64
_SEED = digest(b"seed")  # stands for the hash of each of its blocks


class Share(NamedTuple):
    """The `number`th of so many parts, each of which lies in `runs` stretches of the model."""

    number: int
    parts: int
    runs: int

    def members(self, count: int) -> list[int]:
        """Of so many blocks, or tensors."""
        return [
            n
            for n in range(count)
            if n * self.runs * self.parts // count % self.parts == self.number
        ]


WHOLE = Share(0, 1, 1)


class SimulatedStore(Protocol):
    """One node's store."""

    content: ContentStore

    @property
    def part(self) -> int:
        """The blocks that it holds of the applied version."""

    @property
    def is_rotten(self) -> bool: ...

    def rot(self, rng: Random) -> None:
        """Spoil one block of the applied version."""

    def locate(self, version: Version) -> Located: ...

    def put_piece(self, version: Version, index: int, data: bytes) -> None: ...
    def piece(self, version: Version, index: int) -> bytes: ...
    def open_snapshot(self, anchor: Version, chain: Sequence[Version]) -> SnapshotOpened: ...
    def store_block(
        self, anchor: Version, chain: Sequence[Version], index: int, frame: memoryview
    ) -> bool: ...
    def serve_block(self, request: WantBlock) -> BlockFrame | NoBase | None: ...
    def plant_seed(self) -> None: ...
    def size_of(self, frame: memoryview) -> int:
        """On the wire."""

    def apply(self, anchor: Version | None, chain: Sequence[Version]) -> bytes:
        """The version hash of what the node would now expose, worked out from what it holds."""

    def decode_ahead(self, version: Version, places: Sequence[FrameRun]) -> None: ...

    def publish(
        self, key: Key, step: int, order: Order, heartbeat: int, segments: list[bytes] | None
    ) -> Version:
        """Make and sign the next version. Its segments, if they are wanted, go into the list."""

    def copy_from(self, origin: "SimulatedStore", version: Version) -> None: ...


class TokenStore:
    """A store of short tokens, each of which stands for a piece or a block."""

    def __init__(self, scenario: Scenario, share: Share) -> None:
        self.content = ContentStore(None)
        self._scenario = scenario
        self._count = min(-(-scenario.model_bytes // BLOCK_BYTES), MAX_BLOCKS)
        self.part = ALL if share == WHOLE else masks.of(share.members(self._count))
        self._own, self._rotten = self.part & (1 << self._count) - 1, 0
        self._applied: Version | None = None
        self._pieces: dict[bytes, int] = {}
        self._anchor: Version | None = None
        self._blocks: dict[int, Version] = {}
        self._is_seeded = False

    @property
    def is_rotten(self) -> bool:
        return bool(self._rotten)

    def rot(self, rng: Random) -> None:
        self._rotten |= 1 << masks.pick(self._own, rng) if self._own else 0

    def locate(self, version: Version) -> Located:
        return Located(version.id, _bounds(version.manifest.patch_bytes, self._count))

    def plant_seed(self) -> None:
        self._is_seeded = True

    def size_of(self, frame: memoryview) -> int:
        scenario, whole = self._scenario, SNAPSHOT_SHARE * self._scenario.model_bytes
        is_difference = frame[-len(_SEED) :] == _SEED
        return round(
            ((scenario.seed_patch_mb or 0) * 1e6 if is_difference else whole) / self._count
        )

    def put_piece(self, version: Version, index: int, data: bytes) -> None:
        if data == _piece(version.order, index):
            self._pieces[version.patch_name] = self._pieces.get(version.patch_name, 0) | 1 << index

    def piece(self, version: Version, index: int) -> bytes:
        is_sound = self._pieces.get(version.patch_name, 0) >> index & 1
        return _piece(version.order, index) if is_sound else b"garbage"

    def open_snapshot(self, anchor: Version, chain: Sequence[Version]) -> SnapshotOpened:
        usable = {version.id for version in (anchor, *chain)}
        self._blocks = {index: at for index, at in self._blocks.items() if at.id in usable}
        if self._applied and self._applied.id == anchor.id:
            self._blocks = (
                dict.fromkeys(masks.members(self._own & ~self._rotten), anchor) | self._blocks
            )
        self._anchor = anchor
        latest = max((anchor, *self._blocks.values()), key=lambda version: version.order)
        hashes = _hashes(self.content.blob(anchor.manifest.result))
        bases = dict.fromkeys(range(self._count * self._is_seeded), _SEED)
        return SnapshotOpened(
            anchor.id, hashes, masks.of(self._blocks), latest.id, bases, self.part
        )

    def store_block(
        self, anchor: Version, chain: Sequence[Version], index: int, frame: memoryview
    ) -> bool:
        at = chain[-1] if chain else anchor
        if self._anchor is None or self._anchor.id != anchor.id:
            raise LostError(anchor.id)
        if is_sound := frame in (at.id, at.id + _SEED * self._is_seeded):
            self._blocks[index] = at
        return is_sound

    def serve_block(self, request: WantBlock) -> BlockFrame | NoBase | None:
        is_exact = self._applied is not None and self._applied.id == request.anchor
        at = self._applied if is_exact else self._blocks.get(request.index, self._applied)
        is_applied = is_exact or request.index not in self._blocks
        if at is None or (is_applied and not (self._own & ~self._rotten) >> request.index & 1):
            return None
        if request.needs_base and not self._is_seeded:
            return NoBase(request.anchor, request.index)
        base = request.base if self._is_seeded else None
        frame = memoryview(at.id + (base or b""))
        return BlockFrame(request.anchor, request.index, at.id, base, frame)

    def decode_ahead(self, version: Version, places: Sequence[FrameRun]) -> None:
        """Tokens need no decoding, and the host counts the time."""

    def apply(self, anchor: Version | None, chain: Sequence[Version]) -> bytes:
        at = anchor or self._applied
        known = {version.id for version in (anchor, *chain) if version}
        sound = (
            not anchor or sum(v.id in known for v in self._blocks.values()) == self._own.bit_count()
        )
        for version in chain:
            whole = self._has_its_frames(version)
            sound = sound and whole and at is not None and version.manifest.previous == at.id
            at = version
        assert at
        self._applied, self._anchor, self._blocks = at, None, {}
        self._rotten *= anchor is None
        for version in chain if self.part == ALL else ():
            self.content.put_blob(version.manifest.result, _table(version.order, self._count))
        return at.manifest.result if sound else b"garbage"

    def _has_its_frames(self, version: Version) -> bool:
        manifest, have = version.manifest, self._pieces.get(version.patch_name, 0)
        if self.part == ALL:
            return have.bit_count() == manifest.pieces
        bounds, size = _bounds(manifest.patch_bytes, self._count), manifest.piece_bytes
        spans = (range(bounds[first], bounds[end]) for first, end in masks.runs(self.part))
        return all(
            have >> n & 1 for s in spans if s for n in range(s[0] // size, s[-1] // size + 1)
        )

    def publish(
        self, key: Key, step: int, order: Order, heartbeat: int, segments: list[bytes] | None
    ) -> Version:
        table, base = _table(order, self._count), self._applied
        size = self._scenario.patch_bytes(step - 1) if base else 0
        piece_bytes = records.piece_bytes_for(size) if base else 0
        piece_bytes = records.finer_for_parts(piece_bytes, size, self._scenario.part_runs)
        pieces = range(-(-size // piece_bytes) if base else 0)
        hashes = [records.piece_hash(_piece(order, index)) for index in pieces]
        stream = None
        if base and segments is not None and size > piece_bytes:
            header = StreamHeader(*order, heartbeat, base.id, piece_bytes)
            whole, stream = hashes[: size // piece_bytes], header.name
            batch = max(len(whole) // SEGMENTS_PER_PATCH, 1)
            # Without parts it is enough, and quicker, to have one frame in each piece.
            bounds = [*range(0, size + 1, piece_bytes)]
            bounds, done = _bounds(size, self._count) if self._scenario.part_runs else bounds, 0
            for number, first in enumerate(range(0, len(whole), batch)):
                run = whole[first : first + batch]
                end = min(bisect_left(bounds, (first + len(run)) * piece_bytes), len(bounds) - 1)
                sizes = [stop - start for start, stop in pairwise(bounds[done : end + 1])]
                fields, done = (b"".join(run), bounds[done], sizes), end
                segments.append(Segment(header, number, *fields).sign(key))
        manifest = Manifest(
            *order,
            step=step,
            result=digest(table),
            table_bytes=len(table),
            layout=bytes(32),
            blocks=self._count,
            model_bytes=self._scenario.model_bytes,
            files=(),
            previous=base.id if base else None,
            base=base.manifest.result if base else None,
            patch_bytes=size,
            piece_bytes=piece_bytes,
            piece_hashes=b"".join(hashes),
            stream=stream,
        )
        version = Version.sign(manifest, key, heartbeat)
        self._pieces[version.patch_name] = (1 << len(pieces)) - 1
        if base is None:
            self.copy_from(self, version)
        return version

    def copy_from(self, origin: SimulatedStore, version: Version) -> None:
        self._applied = version
        self.content.put_blob(version.manifest.result, _table(version.order, self._count))


class RealStore:
    """A real node's store in memory, with the real codec, on an fp16 model of random weights."""

    def __init__(self, scenario: Scenario, share: Share, tables: dict[bytes, BlockTable]) -> None:
        """`tables` are those of all that the publisher has signed, to hold a part against."""
        names = [_name(n) for n in share.members(_tensors(scenario.model_bytes // 2))]
        only = None if share == WHOLE else names or [_name(0)]
        self.store = Store(None, Options(name="sim", store="memory", threads=1, only=only))
        self._tables, self.locate = tables, self.store.content.locate
        self.content = self.store.content
        self.put_piece, self.piece = self.content.put_piece, self.content.piece
        self.open_snapshot, self.store_block = self.store.open_snapshot, self.store.store_block
        self.decode_ahead = self.store.decode_ahead
        self._scenario, self._has_rotted = scenario, False

    @property
    def part(self) -> int:
        return as_mask(self.store.applied.table.held if self.store.applied else None)

    @property
    def is_rotten(self) -> bool:
        local = self.store.applied
        return bool(self._has_rotted and local and self._hash_of(local) != local.table.version)

    def rot(self, rng: Random) -> None:
        if (local := self.store.applied) and isinstance(local.weights, View):
            block = local.weights.host.blocks[rng.choice(local.table.hashes.known.nonzero()[0])]
            block[rng.randrange(len(block))] ^= 1
            self._has_rotted = True

    def serve_block(self, request: WantBlock) -> BlockFrame | NoBase | None:
        with contextlib.suppress(DamagedBlockError):
            return self.store.serve_block(request, compress=True)
        return None

    def size_of(self, frame: memoryview) -> int:
        return len(frame)

    def plant_seed(self) -> None:
        self.store.seed = Seed(lambda: _weights(self._first()))

    def _first(self) -> NDArray[np.float16]:
        rng = np.random.default_rng([abs(self._scenario.seed), 0])
        return rng.normal(0, 0.02, max(self._scenario.model_bytes // 2, 8)).astype(np.float16)

    def apply(self, anchor: Version | None, chain: Sequence[Version]) -> bytes:
        self._has_rotted &= anchor is None
        return self._hash_of(self.store.apply(anchor, chain))

    def _hash_of(self, local: LocalVersion) -> bytes:
        """Of its weights, with the publisher's in the place of those that a part lacks."""
        hashes = self._tables[local.table.version].hashes.copy()
        for index in local.table.hashes.known.nonzero()[0].tolist():
            hashes[index] = digest(local.weights.read(local.layout.blocks[index]))
        return BlockTable(local.layout, hashes).version

    def publish(
        self, key: Key, step: int, order: Order, heartbeat: int, segments: list[bytes] | None
    ) -> Version:
        rng, local = np.random.default_rng([abs(self._scenario.seed), step]), self.store.applied
        if local is None:
            flat = self._first()
        else:
            flat = np.concatenate([local.read(block) for block in local.layout.blocks]).view("f2")
            changes = min(self._scenario.patch_bytes(step - 1), len(flat))  # about a byte each
            flat.view(np.uint16)[rng.integers(0, len(flat), changes)] ^= 1
        weights = _weights(flat)
        listing = Listing.for_layout(weights.layout, {"config.json": b"%d" % (step // 2)})
        state = StateFolder(None, "worker")
        state.key = key
        encoder = Encoder(self.store, state, Options(name="sim", threads=1), None)
        collected, is_fast = [] if segments is None else segments, self._scenario.codec == "fast"
        stream = PatchStream(
            order, heartbeat, lambda news: collected.extend(news[:1] if news else ())
        )
        how = is_fast, None if segments is None else stream
        encoded = encoder.encode(local, weights, listing, False, *how)
        self._tables[encoded.table.version] = encoded.table
        return encoder.sign(encoded, listing, step, order, heartbeat)

    def copy_from(self, origin: SimulatedStore, version: Version) -> None:
        assert isinstance(origin, RealStore)
        if origin is not self and (local := origin.store.applied):
            for name, blob in local.blobs.items():
                self.content.put_blob(name, blob)
            self.store.trainers_copy = local
            self.store.open_snapshot(version, ())
            self.store.apply(version, ())
            self.store.trainers_copy = None


def _weights(flat: NDArray[np.float16]) -> ArrayWeights:
    parts = np.array_split(flat, _tensors(len(flat)))
    return ArrayWeights({_name(n): part for n, part in enumerate(parts)})


def _tensors(weights: int) -> int:
    return min(max(weights >> 17, 1), 99)


def _name(tensor: int) -> str:
    return f"layers.{tensor:02}"


@lru_cache(maxsize=8)
def _bounds(patch_bytes: int, blocks: int) -> list[int]:
    """Of frames that are all of one size."""
    return [max(patch_bytes - INDEX_BYTES, 0) * n // blocks for n in range(blocks + 1)]


def _piece(order: Order, index: int) -> bytes:
    return b"%d.%d.%d" % (*order, index)


@lru_cache(maxsize=64)
def _table(order: Order, blocks: int) -> bytes:
    return blake3(b"%d.%d" % order).digest(32 * blocks)


@lru_cache(maxsize=8)
def _hashes(table: bytes) -> list[bytes]:
    return [table[start : start + 32] for start in range(0, len(table), 32)]
