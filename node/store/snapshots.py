"""Whole blocks: collecting them for a snapshot, and serving them to others."""

import threading
from collections.abc import Sequence

from pulsecast.codec.errors import DamagedBlockError
from pulsecast.codec.model.table import BlockTable, Bytes, Weights, digest
from pulsecast.codec.patch import frames
from pulsecast.node.store.content import LostError
from pulsecast.node.store.local import LocalVersion, read_checked, read_or_none
from pulsecast.node.store.staging import Staging
from pulsecast.protocol import events
from pulsecast.protocol.wire import messages
from pulsecast.protocol.wire.records import Version


class PartialSnapshot:
    """The blocks of a snapshot that have arrived so far. Any thread may use it."""

    def __init__(self, anchor: Version, table: BlockTable, staging: Staging) -> None:
        self.anchor, self.table, self.staging = anchor, table, staging
        self.blocks: dict[int, tuple[bytes, Version]] = {}  # each one's hash, and its version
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

    def close(self) -> list[bytes]:
        """Let no late block be written over one that has moved on. Returns the blocks' hashes."""
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._writers)
        return [self.blocks[index][0] for index in sorted(self.blocks)]

    def take_from(
        self, donors: Sequence[Weights], index: int, versions: Sequence[tuple[Version, BlockTable]]
    ) -> None:
        """Copy a block from the first donor that has it as it is in one of `versions`."""
        layout = self.table.layout
        block = layout.blocks[index]
        fits = {t.hashes[index]: v for v, t in versions[::-1] if t.layout.hash == layout.hash}
        for donor in donors:
            data = read_or_none(donor, block) if block in donor.layout.block_index else None
            if data is not None and (name := digest(data)) in fits:
                self.put(index, data, name, fits[name])
                return

    def opened(self) -> events.SnapshotOpened:
        versions = (self.anchor, *(version for _, version in self.blocks.values()))
        latest = max(versions, key=lambda version: version.order)
        mask = sum(1 << index for index in self.blocks)
        return events.SnapshotOpened(self.anchor.id, [*self.table.hashes], mask, latest.id)


def serve_block(
    request: messages.WantBlock,
    local: LocalVersion | None,
    snapshot: PartialSnapshot | None,
    compress: bool,
) -> messages.BlockFrame | None:
    """The block that was asked for, or the same block at a later version, checked as it is read."""
    index = request.index
    if local and request.hash in local.index_by_hash:
        block = local.layout.blocks[local.index_by_hash[request.hash]]
        data, name, at = local.read(block), request.hash, request.anchor
        # Equal bytes may be of another dtype where they are wanted, and planes depend on it.
        same_layout = local.layout.hash == request.layout and index < len(local.table.hashes)
        block = local.layout.blocks[index] if same_layout else block
        compress &= same_layout and block.size_bytes == len(data)
    elif snapshot and snapshot.table.layout.hash == request.layout and index in snapshot.blocks:
        block, (name, version) = snapshot.table.layout.blocks[index], snapshot.blocks[index]
        at = request.anchor if name == request.hash else version.id
        try:
            data = read_checked(snapshot.staging, block, name)
        except DamagedBlockError:  # it is being rolled forward just now
            return None
    elif local and local.layout.hash == request.layout and index < len(local.table.hashes):
        block = local.layout.blocks[index]
        data, name, at = local.read(block), local.table.hashes[index], local.version.id
    else:
        return None
    frame = frames.encode_whole(block, data, name, compress)
    return messages.BlockFrame(request.anchor, index, at, memoryview(frame))
