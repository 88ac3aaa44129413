"""What simulated nodes store and send: either the real thing, or tokens that stand for its size.

Both kinds have real manifests, signatures and piece hashes, so the core checks them as usual.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.arrays import ArrayWeights
from pulsecast.codec.model.layout import BLOCK_BYTES
from pulsecast.codec.model.table import BlockTable, digest
from pulsecast.node.options import Options
from pulsecast.node.publish.encoder import Encoder, PatchStream
from pulsecast.node.publish.segmenter import SEGMENTS_PER_PATCH
from pulsecast.node.runtime.state import StateFolder
from pulsecast.node.store.content import ContentStore, LostError
from pulsecast.node.store.seeds import Seed
from pulsecast.node.store.store import Store
from pulsecast.protocol import masks
from pulsecast.protocol.actions import FrameRun
from pulsecast.protocol.events import SnapshotOpened
from pulsecast.protocol.wire import records
from pulsecast.protocol.wire.identity import Key
from pulsecast.protocol.wire.messages import BlockFrame, NoBase, WantBlock
from pulsecast.protocol.wire.records import Manifest, Order, Version
from pulsecast.protocol.wire.segments import Segment, StreamHeader
from pulsecast.sim.scenario import Scenario

SNAPSHOT_SHARE = 0.67  # of raw bf16, as whole-block frames
_SEED = digest(b"seed")  # stands for the hash of each of its blocks


class SimulatedStore(Protocol):
    """One node's store."""

    content: ContentStore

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

    def __init__(self, scenario: Scenario) -> None:
        self.content = ContentStore(None)
        self._scenario = scenario
        self._count = -(-scenario.model_bytes // BLOCK_BYTES)
        self._applied: Version | None = None
        self._pieces: dict[bytes, int] = {}
        self._anchor: Version | None = None
        self._blocks: dict[int, Version] = {}
        self._is_seeded = False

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
        self._anchor = anchor
        latest = max((anchor, *self._blocks.values()), key=lambda version: version.order)
        hashes = _hashes(self.content.blob(anchor.manifest.result))
        bases = dict.fromkeys(range(self._count * self._is_seeded), _SEED)
        return SnapshotOpened(anchor.id, hashes, masks.of(self._blocks), latest.id, bases)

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
        if at is None:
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
        sound = not anchor or sum(v.id in known for v in self._blocks.values()) == self._count
        for version in chain:
            whole = self._pieces.get(version.patch_name, 0).bit_count() == version.manifest.pieces
            sound = sound and whole and at is not None and version.manifest.previous == at.id
            at = version
        assert at
        self._applied, self._anchor, self._blocks = at, None, {}
        for version in chain:
            self.content.put_blob(version.manifest.result, _table(version.order, self._count))
        return at.manifest.result if sound else b"garbage"

    def publish(
        self, key: Key, step: int, order: Order, heartbeat: int, segments: list[bytes] | None
    ) -> Version:
        table, base = _table(order, self._count), self._applied
        size = self._scenario.patch_bytes(step - 1) if base else 0
        piece_bytes = records.piece_bytes_for(size) if base else 0
        pieces = range(-(-size // piece_bytes) if base else 0)
        hashes = [records.piece_hash(_piece(order, index)) for index in pieces]
        stream = None
        if base and segments is not None and size > piece_bytes:
            header = StreamHeader(*order, heartbeat, base.id, piece_bytes)
            whole, stream = hashes[: size // piece_bytes], header.name
            batch = max(len(whole) // SEGMENTS_PER_PATCH, 1)
            for number, first in enumerate(range(0, len(whole), batch)):
                run = whole[first : first + batch]  # with one frame in each piece
                fields = b"".join(run), first * piece_bytes, [piece_bytes] * len(run)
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

    def __init__(self, scenario: Scenario) -> None:
        self.store = Store(None, Options(name="sim", store="memory", threads=1))
        self.content = self.store.content
        self.put_piece, self.piece = self.content.put_piece, self.content.piece
        self.open_snapshot, self.store_block = self.store.open_snapshot, self.store.store_block
        self.decode_ahead = self.store.decode_ahead
        self._scenario = scenario

    def serve_block(self, request: WantBlock) -> BlockFrame | NoBase | None:
        return self.store.serve_block(request, compress=True)

    def size_of(self, frame: memoryview) -> int:
        return len(frame)

    def plant_seed(self) -> None:
        self.store.seed = Seed(lambda: _weights(self._first()))

    def _first(self) -> NDArray[np.float16]:
        rng = np.random.default_rng([abs(self._scenario.seed), 0])
        return rng.normal(0, 0.02, max(self._scenario.model_bytes // 2, 8)).astype(np.float16)

    def apply(self, anchor: Version | None, chain: Sequence[Version]) -> bytes:
        return BlockTable.of(self.store.apply(anchor, chain).weights).version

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
        return encoder.sign(encoded, listing, step, order, heartbeat)

    def copy_from(self, origin: SimulatedStore, version: Version) -> None:
        assert isinstance(origin, RealStore)
        if origin is not self and (local := origin.store.applied):
            for name, blob in local.blobs.items():
                self.content.put_blob(name, blob)
            staging = self.store.weights.stage(local.listing)
            for index, block in enumerate(local.layout.blocks):
                staging.write(index, local.read(block), local.table.hashes[index])
            self.store.expose(self.store.commit(version, local.table, local.listing, staging))


def _weights(flat: NDArray[np.float16]) -> ArrayWeights:
    parts = np.array_split(flat, min(max(len(flat) >> 17, 1), 99))
    return ArrayWeights({f"layers.{n:02}": part for n, part in enumerate(parts)})


def _piece(order: Order, index: int) -> bytes:
    return b"%d.%d.%d" % (*order, index)


@lru_cache(maxsize=64)
def _table(order: Order, blocks: int) -> bytes:
    return blake3(b"%d.%d" % order).digest(32 * blocks)


@lru_cache(maxsize=8)
def _hashes(table: bytes) -> list[bytes]:
    return [table[start : start + 32] for start in range(0, len(table), 32)]
