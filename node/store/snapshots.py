"""Whole blocks: collecting them for a snapshot, and serving them to others."""

import contextlib
import threading
from collections.abc import Sequence
from functools import partial

from cachetools import LRUCache

from pulsecast.codec.errors import DamagedBlockError
from pulsecast.codec.model.table import UNKNOWN, BlockTable, Bytes, Hashes, Weights, digest
from pulsecast.codec.patch import frames
from pulsecast.node.store.content import LostError
from pulsecast.node.store.local import LocalVersion, read_checked, read_or_none
from pulsecast.node.store.part import as_mask
from pulsecast.node.store.seeds import Seed
from pulsecast.node.store.staging import Staging
from pulsecast.protocol import events, masks
from pulsecast.protocol.wire import messages
from pulsecast.protocol.wire.records import Version

LATER_TABLES = 4  # sources are seldom further apart than that


class PartialSnapshot:
    """The blocks of a snapshot that have arrived so far. Any thread may use it."""

    def __init__(
        self, anchor: Version, table: BlockTable, staging: Staging, seed: Seed | None
    ) -> None:
        self.anchor, self.table, self.staging = anchor, table, staging
        self.blocks: dict[int, tuple[bytes, Version]] = {}  # each one's hash, and its version
        self.seed, self.bases = seed, dict[int, bytes]()  # the hashes of its blocks that differ
        self.as_differences: set[int] = set()  # the blocks that have come so
        self.later = LRUCache[bytes, BlockTable](LATER_TABLES)  # by their versions' ids
        self.later_lock = threading.Lock()
        self._writers, self._is_closed = 0, False
        self._changed = threading.Condition()

    def put(self, index: int, data: Bytes, name: bytes, version: Version) -> None:
        """Store a block that has been checked. Raises `LostError` once the snapshot is closed."""
        with self._changed:
            if self._is_closed:
                raise LostError(self.anchor.id)
            self._writers += 1
        try:
            self.staging.write(index, data, name)
            self.blocks[index] = name, version
        finally:
            with self._changed:
                self._writers -= 1
                self._changed.notify_all()

    def close(self) -> Hashes:
        """Let no late block be written over one that has moved on. Returns the blocks' hashes."""
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._writers)
        indices = range(len(self.table.hashes))
        return Hashes.of(
            self.blocks[index][0] if index in self.blocks else UNKNOWN for index in indices
        )

    def take_from(
        self, donors: Sequence[Weights], index: int, versions: Sequence[tuple[Version, BlockTable]]
    ) -> None:
        """Copy a block from the first donor, or the seed, that has it as in one of `versions`."""
        layout = self.table.layout
        block = layout.blocks[index]
        fits = {t.hashes[index]: v for v, t in versions[::-1] if t.layout.hash == layout.hash}
        for donor in donors:
            data = read_or_none(donor, block) if block in donor.layout.block_index else None
            if data is not None and (name := digest(data)) in fits:
                self.put(index, data, name, fits[name])
                return
        if self.seed and (base := self.seed.hash_of(block)):
            if base not in fits:
                self.bases[index] = base
            elif (data := self.seed.read_exactly(block, base)) is not None:
                self.put(index, data, base, fits[base])

    def decoded(self, index: int, frame: memoryview) -> Bytes:
        """Raises `CodecError` if the frame is at fault, and `LostError` if the seed has changed."""
        block, seed, base = self.table.layout.blocks[index], self.seed, self.bases.get(index)
        if not (seed and base and frames.method_of(frame).needs_base):
            return frames.decode(frame, block).data
        if (old := seed.read_exactly(block, base)) is None:
            raise LostError(self.anchor.id)
        data = frames.decode(frame, block, old, in_place=True).data
        seed.share(base, bytes(frame))
        return data

    def opened(self) -> events.SnapshotOpened:
        versions = (self.anchor, *(version for _, version in self.blocks.values()))
        latest = max(versions, key=lambda version: version.order)
        hashes, mask = [*self.table.hashes], masks.of(self.blocks)
        part = as_mask(self.table.held)
        return events.SnapshotOpened(self.anchor.id, hashes, mask, latest.id, self.bases, part)


def serve_block(
    request: messages.WantBlock,
    local: LocalVersion | None,
    snapshot: PartialSnapshot | None,
    seed: Seed | None,
    compress: bool,
) -> messages.BlockFrame | messages.NoBase | None:
    """The block that was asked for, or the same block at a later version, checked as it is read."""
    index, is_alike, is_unfinished = request.index, True, False
    if local and request.hash in local.index_by_hash:
        block = local.layout.blocks[local.index_by_hash[request.hash]]
        read, name, at = partial(local.read, block), request.hash, request.anchor
        # Equal bytes may be of another dtype where they are wanted, and frames depend on it.
        is_alike = local.layout.hash == request.layout and index < len(local.table.hashes)
        if is_alike := is_alike and local.layout.block_sizes[index] == block.size_bytes:
            block = local.layout.blocks[index]
    elif snapshot and snapshot.table.layout.hash == request.layout and index in snapshot.blocks:
        block, (name, version) = snapshot.table.layout.blocks[index], snapshot.blocks[index]
        at = request.anchor if name == request.hash else version.id
        read, is_unfinished = partial(read_checked, snapshot.staging, block, name), True
    elif local and local.layout.hash == request.layout and index < len(local.table.hashes):
        if local.lacks(index):
            return None
        block = local.layout.blocks[index]
        read, name, at = partial(local.read, block), local.table.hashes[index], local.version.id
    else:
        return None
    with contextlib.suppress(*[DamagedBlockError] * is_unfinished):  # it is being rolled forward
        frame = None
        if seed and request.base and is_alike:
            frame = seed.difference(block, request.base, name, read, is_fast=not compress)
        if frame is None and request.needs_base:
            return messages.NoBase(request.anchor, index)
        base = request.base if frame else None
        frame = frame or frames.encode_whole(block, read(), name, compress and is_alike)
        return messages.BlockFrame(request.anchor, index, at, base, memoryview(frame))
    return None
