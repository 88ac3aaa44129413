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

from pulsecast.codec import chain as chains
from pulsecast.codec import frames
from pulsecast.codec.checkpoint import Checkpoint
from pulsecast.codec.errors import CodecError, DamagedBlockError
from pulsecast.codec.layout import Block
from pulsecast.codec.listing import WEIGHTS_SUFFIX, Listing
from pulsecast.codec.parallel import ordered_map
from pulsecast.codec.table import BlockTable, Bytes, Weights, digest
from pulsecast.node.errors import ClosedError
from pulsecast.node.options import Options
from pulsecast.node.store.archive import Archive, BadVersionError, LostError
from pulsecast.node.store.held import Difference, Held, read_checked, read_or_none
from pulsecast.node.store.vaults import DiskVault, Draft, MemoryVault, Vault
from pulsecast.protocol import events, messages
from pulsecast.protocol.core import Saved
from pulsecast.protocol.history import NO_ORDER
from pulsecast.protocol.identity import PeerId
from pulsecast.protocol.records import Version

if TYPE_CHECKING:
    from pulsecast.codec.steps import Changes

log = logging.getLogger("pulsecast")


@dataclass
class _Snapshot:
    anchor: Version
    table: BlockTable
    draft: Draft
    blocks: dict[int, tuple[bytes, Version]] = field(default_factory=dict)  # hash, and of what


class Store:
    def __init__(self, folder: Path | None, options: Options) -> None:
        self.archive = Archive(folder)
        self.vault: Vault = DiskVault(folder, options.keep) if folder else MemoryVault()
        self.held: Held | None = None
        self.keep_differences = False
        self.stopping = threading.Event()
        self._threads = options.threads
        self._seed = Checkpoint(options.seed) if options.seed else None
        self._snapshot: _Snapshot | None = None
        self._floor = NO_ORDER  # of `current`, known even if its manifest is damaged

    def load(self, publisher: PeerId) -> Saved:
        """What earlier runs left. An applied version with no `held` needs repair."""
        saved = self.archive.load(publisher)
        if isinstance(self.vault, DiskVault):
            known = {version.id: version for version in saved.versions}
            saved.anchor = next(filter(known.get, self.vault.unfinished_anchors()), None)
            if saved.anchor is None and self.vault.current:
                self.vault.tidy(None)
            if current := self.vault.current:
                self._floor = current.order
                for version in saved.versions:
                    is_named = version.manifest.result.hex().startswith(current.hash)
                    if version.order == current.order and is_named:
                        saved.applied = version.id
                        self._reopen(version, current.path)
        return saved

    def is_sound(self, held: Held) -> bool:
        """Whether the version's folder is still, byte for byte, what was signed."""
        try:
            for name, contents in held.listing.contents.items() if held.folder else ():
                with (Path(held.folder or "") / name).open("rb") as file:
                    is_weights = name.endswith(WEIGHTS_SUFFIX)
                    size = held.listing.headers[name].file_bytes if is_weights else len(contents)
                    if file.read(len(contents)) != contents or file.seek(0, 2) != size:
                        return False
            for block in held.layout.blocks:
                self.check_running()
                held.read(block)
        except (OSError, DamagedBlockError):
            return False
        return True

    def open_snapshot(self, anchor: Version, chain: Sequence[Version]) -> events.SnapshotOpened:
        table = self.archive.table(anchor)
        listing = self.archive.listing(anchor, table)
        versions = list(zip((anchor, *chain), self._chain(table, chain).tables, strict=True))
        earlier, self._snapshot = self._snapshot, None
        donors = self.vault.donors(listing)
        if isinstance(self.vault, MemoryVault):
            donors += [earlier.draft] if earlier else []
            donors += [self.held.weights] if self.held else []
        donors += [self._seed] if self._seed else []
        snapshot = _Snapshot(anchor, table, self.vault.draft(listing, anchor))
        self.archive.sync(anchor)

        def reuse(index: int) -> None:
            self.check_running()
            block = table.layout.blocks[index]
            fits = {
                t.hashes[index]: v for v, t in versions[::-1] if t.layout.hash == table.layout.hash
            }
            for donor in donors:
                data = read_or_none(donor, block) if block in donor.layout.block_index else None
                if data is not None and (name := digest(data)) in fits:
                    snapshot.draft.write(block, data)
                    snapshot.blocks[index] = name, fits[name]
                    return

        list(ordered_map(reuse, range(len(table.hashes)), self._threads))
        self.vault.tidy(snapshot.draft)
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
        if isinstance(self.vault, MemoryVault) and frames.method_of(frame) is frames.Method.RAW:
            data = data.copy()  # or it would keep the whole of a receive buffer alive
        snapshot.draft.write(block, data)
        snapshot.blocks[index] = table.hashes[index], at
        return True

    def serve_block(self, request: messages.WantBlock, compress: bool) -> messages.Block | None:
        """Raises DamagedBlockError if the applied version has rotted."""
        held, snapshot, index = self.held, self._snapshot, request.index
        if held and request.hash in held.index_by_hash:
            block = held.layout.blocks[held.index_by_hash[request.hash]]
            data, name, at = held.read(block), request.hash, request.anchor
            # Equal bytes may be of another dtype where they are wanted, and planes depend on it.
            same_layout = held.layout.hash == request.layout and index < len(held.table.hashes)
            block = held.layout.blocks[index] if same_layout else block
            compress &= same_layout and block.size_bytes == len(data)
        elif snapshot and snapshot.table.layout.hash == request.layout and index in snapshot.blocks:
            block, (name, version) = snapshot.table.layout.blocks[index], snapshot.blocks[index]
            at = request.anchor if name == request.hash else version.id
            try:
                data = read_checked(snapshot.draft, block, name)
            except DamagedBlockError:  # it is being rolled forward just now
                return None
        elif held and held.layout.hash == request.layout and index < len(held.table.hashes):
            block = held.layout.blocks[index]
            data, name, at = held.read(block), held.table.hashes[index], held.version.id
        else:
            return None
        frame = frames.encode_whole(block, data, name, compress)
        return messages.Block(request.anchor, index, at, memoryview(frame))

    def apply(self, anchor: Version | None, versions: Sequence[Version]) -> Held:
        """Roll the snapshot at `anchor`, or the applied version, through `versions`, and commit."""
        snapshot, held = self._snapshot if anchor else None, self.held
        if snapshot:
            source: Weights = snapshot.draft
            base, hashes = snapshot.table, [snapshot.blocks[i][0] for i in sorted(snapshot.blocks)]
        elif held and anchor is None:
            source, base, hashes = held.weights, held.table, held.table.hashes
        else:
            raise DamagedBlockError("the stored version is incomplete")
        target = versions[-1] if versions else anchor
        assert target
        if target.order < self._floor:
            raise BadVersionError(target, "it is older than the version that is already here")
        chain = self._chain(base, versions)
        listing = self.archive.listing(target, chain.table)
        in_place = snapshot is not None and snapshot.draft.listing.entries == listing.entries
        draft = snapshot.draft if snapshot and in_place else self.vault.draft(listing)
        starts = dict(zip(base.layout.blocks, hashes, strict=True))

        def roll(block: Block) -> "list[Changes] | None":
            self.check_running()
            links = chain.remaining(block, starts.get(block))
            if links is None:
                raise DamagedBlockError("a stored block is of a version that was abandoned")
            if not links:
                if not in_place:
                    draft.write(block, read_checked(source, block, starts[block]))
                return []
            data, changes = self._roll(source, block, starts.get(block), links, versions)
            draft.write(block, data)
            is_light = (
                changes and sum(len(step.positions) for step in changes) < block.size_bytes / 50
            )
            return changes if self.keep_differences and is_light else None

        try:
            blocks = chain.table.layout.blocks
            changes = dict(zip(blocks, ordered_map(roll, blocks, self._threads), strict=True))
            for table in chain.tables[1:]:
                self.archive.put_blob(table.version, table.encoded)
            difference = None
            if self.keep_differences and not snapshot and base.layout.hash == listing.layout.hash:
                difference = Difference(base.version, {b: c for b, c in changes.items() if c != []})
            return self.adopt(target, chain.table, draft, difference)
        except BaseException:
            if not in_place:
                self.vault.discard(draft)
            raise

    def copy_in(self, weights: Weights, listing: Listing) -> tuple[Draft, BlockTable]:
        """Write a version that has no patch."""
        draft = self.vault.draft(listing)

        def copy(block: Block) -> bytes:
            self.check_running()
            data = weights.read(block)
            draft.write(block, data if data.flags.owndata else data.copy())
            return digest(data)

        try:
            hashes = list(ordered_map(copy, weights.layout.blocks, self._threads))
        except BaseException:
            self.vault.discard(draft)
            raise
        return draft, BlockTable(weights.layout, hashes)

    def adopt(
        self,
        version: Version,
        table: BlockTable,
        draft: Draft,
        difference: Difference | None = None,
    ) -> Held:
        self.archive.sync(version)
        folder = self.vault.commit(draft, version)
        self.held = Held(version, table, draft.listing, draft, folder, difference)
        self._floor, self._snapshot, self._seed = version.order, None, None
        return self.held

    def tidy(self) -> None:
        with contextlib.suppress(OSError):
            self.vault.tidy(self._snapshot.draft if self._snapshot else None)

    def make_room(self) -> None:
        """The disk is full, and a new version matters more than the old ones."""
        if isinstance(self.vault, DiskVault):
            self.vault.prune(keep=1)

    def _reopen(self, version: Version, folder: Path) -> None:
        with contextlib.suppress(LostError, BadVersionError, CodecError, OSError):
            table = self.archive.table(version)
            listing = self.archive.listing(version, table)
            self.held = Held(version, table, listing, Checkpoint(folder, listing), folder)

    def _chain(self, base: BlockTable, versions: Sequence[Version]) -> chains.Chain:
        chain = chains.Chain(base)
        for version in versions:
            try:
                chain.extend(self.archive.patch(version))
            except CodecError as error:
                raise BadVersionError(version, error) from None
        return chain

    def _table_after(self, snapshot: _Snapshot, chain: Sequence[Version]) -> BlockTable:
        """Each table is worked out once, from the one before it, and then kept as a blob."""
        with contextlib.suppress(LostError):
            return self.archive.table(chain[-1])
        base = self._table_after(snapshot, chain[:-1]) if len(chain) > 1 else snapshot.table
        table = self._chain(base, chain[-1:]).table
        self.archive.put_blob(table.version, table.encoded)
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
                self.archive.patch(versions[link.position])
                raise BadVersionError(versions[link.position], error) from None
            changes.append(change)
        assert data is not None
        sparse = [change for change in changes if change is not None]
        return data, sparse if len(sparse) == len(changes) else None

    def check_running(self) -> None:
        if self.stopping.is_set():
            raise ClosedError
