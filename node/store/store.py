"""Turning patches and blocks into committed versions, and serving blocks back.

These methods block, and run in threads. `apply`, `open_snapshot` and `adopt` run one at a time;
`store_block` and `serve_block` may run beside them.
"""

import contextlib
import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pulsecast.codec.errors import CodecError, DamagedBlockError
from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.codec.files.listing import WEIGHTS_SUFFIX, Listing
from pulsecast.codec.model.layout import Block
from pulsecast.codec.model.table import BlockTable, Bytes, Weights, digest
from pulsecast.codec.parallel import ordered_map
from pulsecast.codec.patch import chain as chains
from pulsecast.codec.patch import frames
from pulsecast.node.errors import ClosedError
from pulsecast.node.options import Options
from pulsecast.node.store.content import BadVersionError, ContentStore, LostError
from pulsecast.node.store.local import Difference, LocalVersion, read_checked, read_or_none
from pulsecast.node.store.weights import DiskWeightStore, MemoryWeightStore, Staging, WeightStore
from pulsecast.protocol import events, messages
from pulsecast.protocol.core import Saved
from pulsecast.protocol.history import NO_ORDER
from pulsecast.protocol.identity import PeerId
from pulsecast.protocol.records import Version

if TYPE_CHECKING:
    from pulsecast.codec.patch.steps import Changes

log = logging.getLogger("pulsecast")


@dataclass
class _Snapshot:
    anchor: Version
    table: BlockTable
    staging: Staging
    blocks: dict[int, tuple[bytes, Version]] = field(default_factory=dict)  # hash, and of what


class Store:
    def __init__(self, folder: Path | None, options: Options) -> None:
        self.is_on_disk = folder is not None
        self.content = ContentStore(folder)
        self.weights: WeightStore = (
            DiskWeightStore(folder, options.keep) if folder else MemoryWeightStore()
        )
        self.applied: LocalVersion | None = None
        self.trainers_copy: Weights | None = None  # on a publisher: a last source of blocks
        self.keep_differences = False
        self.stopping = threading.Event()
        self._threads = options.threads
        self._seed = Checkpoint(options.seed) if options.seed else None
        self._snapshot: _Snapshot | None = None
        self._floor = NO_ORDER  # of `current`, known even if its manifest is damaged

    def load(self, publisher: PeerId) -> Saved:
        """What earlier runs left. An applied version with no `held` needs repair."""
        saved = self.content.load(publisher)
        if isinstance(self.weights, DiskWeightStore):
            known = {version.id: version for version in saved.versions}
            saved.anchor = next(filter(known.get, self.weights.unfinished_anchors()), None)
            if saved.anchor is None and self.weights.current:
                self.weights.tidy(None)
            if current := self.weights.current:
                self._floor = current.order
                for version in saved.versions:
                    is_named = version.manifest.result.hex().startswith(current.hash)
                    if version.order == current.order and is_named:
                        saved.applied = version.id
                        self._reopen(version, current.path)
        return saved

    def is_sound(self, local: LocalVersion) -> bool:
        """Whether the version's folder is still, byte for byte, what was signed."""
        try:
            for name, contents in local.listing.contents.items() if local.folder else ():
                with (Path(local.folder or "") / name).open("rb") as file:
                    is_weights = name.endswith(WEIGHTS_SUFFIX)
                    size = local.listing.headers[name].file_bytes if is_weights else len(contents)
                    if file.read(len(contents)) != contents or file.seek(0, 2) != size:
                        return False
            for block in local.layout.blocks:
                self.check_running()
                local.read(block)
        except (OSError, DamagedBlockError):
            return False
        return True

    def open_snapshot(self, anchor: Version, chain: Sequence[Version]) -> events.SnapshotOpened:
        table = self.content.table(anchor)
        listing = self.content.listing(anchor, table)
        versions = list(zip((anchor, *chain), self._chain(table, chain).tables, strict=True))
        earlier, self._snapshot = self._snapshot, None
        donors = self.weights.donors(listing)
        if isinstance(self.weights, MemoryWeightStore):
            donors += [earlier.staging] if earlier else []
        donors += filter(None, (self.applied and self.applied.weights, self._seed))
        trainers_copy = self.trainers_copy
        donors += [trainers_copy] if trainers_copy else []
        snapshot = _Snapshot(anchor, table, self.weights.stage(listing, anchor))
        self.content.sync(anchor)

        def reuse(index: int) -> None:
            self.check_running()
            block = table.layout.blocks[index]
            fits = {
                t.hashes[index]: v for v, t in versions[::-1] if t.layout.hash == table.layout.hash
            }
            for donor in donors:
                data = read_or_none(donor, block) if block in donor.layout.block_index else None
                if data is not None and donor is trainers_copy:
                    data = data.copy()  # the trainer may be refilling it
                if data is not None and (name := digest(data)) in fits:
                    snapshot.staging.write(block, data)
                    snapshot.blocks[index] = name, fits[name]
                    return

        list(ordered_map(reuse, range(len(table.hashes)), self._threads))
        self.weights.tidy(snapshot.staging)
        self._snapshot = snapshot
        is_retry = earlier and earlier.anchor.id == anchor.id  # as while the disk is full
        if (self._seed or snapshot.blocks) and not is_retry:
            counts = len(snapshot.blocks), len(table.hashes)
            log.info("%d of the snapshot's %d blocks are already on this machine", *counts)
        latest = max(
            (v for _, v in snapshot.blocks.values()), key=lambda v: v.order, default=anchor
        )
        mask = sum(1 << index for index in snapshot.blocks)
        return events.SnapshotOpened(anchor.id, table.hashes, mask, latest.id)

    def store_block(
        self, anchor: Version, chain: Sequence[Version], index: int, frame: memoryview
    ) -> bool:
        """Returns whether the frame is that block of the last version of `chain`."""
        snapshot = self._snapshot
        if snapshot is None or snapshot.anchor.id != anchor.id:
            raise LostError(anchor.id)
        at, table = (
            (chain[-1], self._table_after(snapshot, chain)) if chain else (anchor, snapshot.table)
        )
        block = table.layout.blocks[index]
        try:
            if frames.result_hash(frame) != table.hashes[index]:
                return False
            data = frames.decode(frame, block).data
        except CodecError:
            return False
        if (
            isinstance(self.weights, MemoryWeightStore)
            and frames.method_of(frame) is frames.Method.RAW
        ):
            data = data.copy()  # or it would keep the whole of a receive buffer alive
        snapshot.staging.write(block, data)
        snapshot.blocks[index] = table.hashes[index], at
        return True

    def serve_block(self, request: messages.WantBlock, compress: bool) -> messages.Block | None:
        """Raises DamagedBlockError if the applied version has rotted."""
        local, snapshot, index = self.applied, self._snapshot, request.index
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
        return messages.Block(request.anchor, index, at, memoryview(frame))

    def apply(self, anchor: Version | None, versions: Sequence[Version]) -> LocalVersion:
        """Roll the snapshot at `anchor`, or the applied version, through `versions`, and commit."""
        snapshot, local = self._snapshot if anchor else None, self.applied
        if snapshot:
            source: Weights = snapshot.staging
            base, hashes = snapshot.table, [snapshot.blocks[i][0] for i in sorted(snapshot.blocks)]
        elif local and anchor is None:
            source, base, hashes = local.weights, local.table, local.table.hashes
        else:
            raise DamagedBlockError("the stored version is incomplete")
        target = versions[-1] if versions else anchor
        assert target
        if target.order < self._floor:
            raise BadVersionError(target, "it is older than the version that is already here")
        chain = self._chain(base, versions)
        listing = self.content.listing(target, chain.table)
        in_place = snapshot is not None and snapshot.staging.listing.entries == listing.entries
        staging = snapshot.staging if snapshot and in_place else self.weights.stage(listing)
        starts = dict(zip(base.layout.blocks, hashes, strict=True))

        def roll(block: Block) -> "list[Changes] | None":
            self.check_running()
            links = chain.remaining(block, starts.get(block))
            if links is None:
                raise DamagedBlockError("a stored block is of a version that was abandoned")
            if not links:
                if not in_place:
                    staging.write(block, read_checked(source, block, starts[block]))
                return []
            data, changes = self._roll(source, block, starts.get(block), links, versions)
            staging.write(block, data)
            is_light = (
                changes and sum(len(step.positions) for step in changes) < block.size_bytes / 50
            )
            return changes if self.keep_differences and is_light else None

        try:
            blocks = chain.table.layout.blocks
            changes = dict(zip(blocks, ordered_map(roll, blocks, self._threads), strict=True))
            for table in chain.tables[1:]:
                self.content.put_blob(table.version, table.encoded)
            difference = None
            if self.keep_differences and not snapshot and base.layout.hash == listing.layout.hash:
                difference = Difference(base.version, {b: c for b, c in changes.items() if c != []})
            return self.adopt(target, chain.table, staging, difference)
        except BaseException:
            if not in_place:
                self.weights.discard(staging)
            raise

    def copy_in(self, weights: Weights, listing: Listing) -> tuple[Staging, BlockTable]:
        """Write a version that has no patch."""
        staging = self.weights.stage(listing)

        def copy(block: Block) -> bytes:
            self.check_running()
            data = weights.read(block)
            staging.write(block, data if data.flags.owndata else data.copy())
            return digest(data)

        try:
            hashes = list(ordered_map(copy, weights.layout.blocks, self._threads))
        except BaseException:
            self.weights.discard(staging)
            raise
        return staging, BlockTable(weights.layout, hashes)

    def adopt(
        self,
        version: Version,
        table: BlockTable,
        staging: Staging,
        difference: Difference | None = None,
    ) -> LocalVersion:
        self.content.sync(version)
        folder = self.weights.commit(staging, version)
        self.applied = LocalVersion(version, table, staging.listing, staging, folder, difference)
        self._floor, self._snapshot, self._seed = version.order, None, None
        self.content.spare_blobs = staging.listing.blobs | {table.version: table.encoded}
        return self.applied

    def is_in_place(self, local: LocalVersion) -> bool:
        """Whether a version's folder is still there. What describes it is restored if need be."""
        if local.folder is None or not isinstance(self.weights, DiskWeightStore):
            return True
        with contextlib.suppress(OSError):
            if not self.content.manifests.read(local.version.id, size=1):
                self.content.sync(local.version)
            for name, blob in self.content.spare_blobs.items():
                if blob and not self.content.blobs.read(name, size=1):
                    self.content.put_blob(name, blob)
        current = self.weights.current
        is_current = current is not None and current.path == local.folder
        return is_current and all((local.folder / n).exists() for n in local.listing.contents)

    def tidy(self) -> None:
        with contextlib.suppress(OSError):
            self.weights.tidy(self._snapshot.staging if self._snapshot else None)

    def make_room(self) -> None:
        """The disk is full, and a new version matters more than the old ones."""
        if isinstance(self.weights, DiskWeightStore):
            with contextlib.suppress(OSError):
                self.weights.prune(keep=1)

    def _reopen(self, version: Version, folder: Path) -> None:
        with contextlib.suppress(LostError, BadVersionError, CodecError, OSError):
            table = self.content.table(version)
            listing = self.content.listing(version, table)
            self.applied = LocalVersion(
                version, table, listing, Checkpoint(folder, listing), folder
            )
            self.content.spare_blobs = listing.blobs | {table.version: table.encoded}

    def _chain(self, base: BlockTable, versions: Sequence[Version]) -> chains.Chain:
        chain = chains.Chain(base)
        for version in versions:
            try:
                chain.extend(self.content.patch(version))
            except CodecError as error:
                raise BadVersionError(version, error) from None
        return chain

    def _table_after(self, snapshot: _Snapshot, chain: Sequence[Version]) -> BlockTable:
        """Each table is worked out once, from the one before it, and then kept as a blob."""
        with contextlib.suppress(LostError):
            return self.content.table(chain[-1])
        base = self._table_after(snapshot, chain[:-1]) if len(chain) > 1 else snapshot.table
        table = self._chain(base, chain[-1:]).table
        self.content.put_blob(table.version, table.encoded)
        return table

    def _roll(
        self,
        source: Weights,
        block: Block,
        start: bytes | None,
        links: Sequence[chains.Link],
        versions: Sequence[Version],
    ) -> "tuple[Bytes, list[Changes] | None]":
        needs_base = start is not None and links[0].needs_base
        data = read_or_none(source, block) if needs_base else None
        changes = []
        for link in links:
            try:
                data, change = frames.decode(link.frame(), block, data)
            except CodecError as error:
                if needs_base and start:
                    read_checked(source, block, start)
                self.content.patch(versions[link.position])
                raise BadVersionError(versions[link.position], error) from None
            changes.append(change)
        assert data is not None
        sparse = [change for change in changes if change is not None]
        return data, sparse if len(sparse) == len(changes) else None

    def check_running(self) -> None:
        if self.stopping.is_set():
            raise ClosedError
