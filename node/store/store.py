"""Turning patches and blocks into committed versions, and serving blocks back."""

import contextlib
import logging
import shutil
import threading
from collections.abc import Sequence
from pathlib import Path

from pulsecast.codec.errors import CodecError, DamagedBlockError, UnknownMethodError
from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.files.writing import Stamps, stamps_of
from pulsecast.codec.model.table import BlockTable, Weights, digest
from pulsecast.codec.parallel import for_each
from pulsecast.codec.patch import frames
from pulsecast.codec.patch.chain import Chain
from pulsecast.node.errors import ClosedError
from pulsecast.node.options import Options
from pulsecast.node.store.content import BadVersionError, ContentStore, LostError
from pulsecast.node.store.local import Difference, LocalVersion, read_or_none
from pulsecast.node.store.shelf import Shelf, reopened
from pulsecast.node.store.snapshots import OpenSnapshot, serve_block
from pulsecast.node.store.staging import BadFrameError, DiskStaging, Staging
from pulsecast.node.store.weights import DiskWeightStore, MemoryWeightStore, WeightStore
from pulsecast.protocol import events
from pulsecast.protocol.actions import FramePlace
from pulsecast.protocol.core import Saved
from pulsecast.protocol.history import NO_ORDER
from pulsecast.protocol.wire import messages
from pulsecast.protocol.wire.identity import PeerId
from pulsecast.protocol.wire.records import Version

log = logging.getLogger("pulsecast")


class Store:
    """All that one node holds, and the steps from one applied version to the next.

    Its methods block. `store_block` and `serve_block` may run on any thread at any time; the others
    run one at a time.
    """

    def __init__(self, folder: Path | None, options: Options) -> None:
        self.is_on_disk = folder is not None
        self.content = ContentStore(folder)
        self.weights: WeightStore = (
            DiskWeightStore(folder, options.keep) if folder else MemoryWeightStore()
        )
        self.shelf = Shelf(folder, self.content)
        self.applied: LocalVersion | None = None
        self.commits = 0  # counts the versions that have become `applied`, repairs too
        self.trainers_copy: Weights | None = None  # on a publisher: a last source of blocks
        self.unwritten: dict[bytes, Weights] = {}  # on a publisher: its own versions, by id
        self.keep_differences = False
        self.stopping = threading.Event()
        self._threads = options.threads
        self._seed = Checkpoint(options.seed) if options.seed else None
        self._snapshot: OpenSnapshot | None = None
        self._next: Staging | None = None  # what has been decoded ahead, on the applied version
        self._stamps: Stamps | None = None  # of the applied folder, when it was last checked
        self._floor = NO_ORDER  # of `current`, known even if its manifest is damaged

    def load(self, publisher: PeerId) -> Saved:
        """What earlier runs left. With `saved.applied` set and `applied` not, it needs repair."""
        saved = self.content.load(publisher)
        if isinstance(self.weights, DiskWeightStore):
            known = {version.id: version for version in saved.versions}
            saved.anchor = next(filter(known.get, self.weights.unfinished_anchors()), None)
            if saved.anchor is None and self.weights.current:
                self.weights.tidy()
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
            self._stamps = stamps_of(local.folder) if local.folder else None
            local.check_folder(self.check_running)
        except (OSError, DamagedBlockError):
            return False
        return True

    def open_snapshot(self, anchor: Version, chain: Sequence[Version]) -> events.SnapshotOpened:
        table = self.content.table(anchor)
        listing = self.content.listing(anchor, table)
        versions = list(zip((anchor, *chain), self._chain(table, chain).tables, strict=True))
        earlier, self._snapshot, self._next = self._snapshot, None, None
        if earlier:
            earlier.close()
        donors = self.weights.donors(listing)
        donors += [earlier.staging] if earlier and not self.is_on_disk else []
        local = self.applied and self.applied.weights
        donors += filter(None, (local, self._seed, self.trainers_copy))
        staging = self.weights.stage_snapshot(listing, anchor, earlier.staging if earlier else None)
        snapshot = OpenSnapshot(anchor, table, staging)
        self.content.sync(anchor)

        def reuse(index: int) -> None:
            self.check_running()
            snapshot.take_from(donors, index, versions)

        for_each(reuse, range(len(table.hashes)), self._threads)
        self.weights.tidy(staging)
        self._snapshot = snapshot
        is_retry = earlier and earlier.anchor.id == anchor.id  # as while the disk is full
        if (self._seed or snapshot.blocks) and not is_retry:
            counts = len(snapshot.blocks), len(table.hashes)
            log.info("%d of the snapshot's %d blocks are already on this machine", *counts)
        return snapshot.opened()

    def store_block(
        self, anchor: Version, chain: Sequence[Version], index: int, frame: memoryview
    ) -> bool:
        """Returns whether the frame is that block of the last version of `chain`.

        Raises `UnknownMethodError` if only a later release could tell.
        """
        snapshot = self._snapshot
        if snapshot is None or snapshot.anchor.id != anchor.id:
            raise LostError(anchor.id)
        table = self._table_after(snapshot, chain) if chain else snapshot.table
        try:
            if frames.result_hash(frame) != table.hashes[index]:
                return False
            data = frames.decode(frame, table.layout.blocks[index]).data
        except UnknownMethodError:
            raise
        except CodecError:
            return False
        snapshot.put(index, data, table.hashes[index], chain[-1] if chain else anchor)
        return True

    def serve_block(
        self, request: messages.WantBlock, compress: bool, exactly: Version | None = None
    ) -> messages.Block | None:
        """Raises `DamagedBlockError` if the applied version has rotted."""
        applied = self.applied
        if exactly and (kept := self.shelf.borrow(exactly, applied)) and kept is not applied:
            with contextlib.suppress(DamagedBlockError):
                return serve_block(request, kept, None, compress)
        return serve_block(request, applied, self._snapshot, compress)

    def decode_ahead(self, version: Version, places: Sequence[FramePlace]) -> None:
        """Decode some frames of the next patch. Whatever goes wrong, `apply` will find again."""
        local = self.applied
        if local is None or self._snapshot or version.manifest.previous != local.version.id:
            return

        def decode(place: FramePlace) -> None:
            self.check_running()
            frame = self.content.patches.read(version.patch_name, place.offset, place.size_bytes)
            if place.block < len(staging.hashes) and len(frame) == place.size_bytes:
                start = local.table.hashes[place.block]
                source = staging if staging.hashes[place.block] == start else local.weights
                staging.roll(place.block, source, start, [frame])

        with contextlib.suppress(OSError, CodecError, BadFrameError):
            staging = self._stage_next(local, local.listing)
            for_each(decode, places, self._threads)

    def apply(self, anchor: Version | None, versions: Sequence[Version]) -> LocalVersion:
        """Roll the snapshot at `anchor`, or the applied version, through `versions`, and commit."""
        snapshot, local = self._snapshot if anchor else None, self.applied
        if snapshot:
            source: Weights = snapshot.staging
            base, hashes = snapshot.table, snapshot.close()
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
        if snapshot:
            fits = snapshot.staging.fits(listing)
            staging = snapshot.staging if fits else self.weights.stage(listing)
        else:
            staging = self._stage_next(local, listing)
            if local and isinstance(staging, DiskStaging):
                staging.share_with(local, chain.table)
        starts = dict(zip(base.layout.blocks, hashes, strict=True))
        own = self.unwritten.get(target.id)

        def roll(index: int) -> None:
            self.check_running()
            block, wanted = staging.layout.blocks[index], chain.table.hashes[index]
            if staging.hashes[index] == wanted:
                return
            if own and (data := read_or_none(own, block)) is not None and digest(data) == wanted:
                staging.write(index, data, wanted)
                return
            origin: Weights = staging
            start = staging.hashes[index]
            if start is None or (links := chain.remaining(block, start)) is None:
                origin, start = source, starts.get(block)
                links = chain.remaining(block, start)
            if links is None:
                raise DamagedBlockError("a stored block is of a version that was abandoned")
            try:
                staging.roll(index, origin, start, [link.frame() for link in links])
            except BadFrameError as error:
                version = versions[links[error.position].position]
                self.content.patch(version)  # which raises if only our copy of it is at fault
                raise BadVersionError(version, error) from None

        try:
            for_each(roll, range(len(staging.hashes)), self._threads)
            for table in chain.tables[1:]:
                self.content.put_blob(table.version, table.encoded)
            is_patched = self.keep_differences and not snapshot
            difference = _difference(base, chain.table, staging) if is_patched else None
            return self.adopt(target, chain.table, listing, staging, difference)
        except BaseException:
            if staging is not source:
                self.weights.discard(staging)
                self._next = None
            raise

    def adopt(
        self,
        version: Version,
        table: BlockTable,
        listing: Listing,
        staging: Staging,
        difference: Difference | None = None,
    ) -> LocalVersion:
        """Commit `staging`, all of whose blocks are those of `table`."""
        self.content.sync(version)
        weights, folder = self.weights.commit(staging, version)
        return self.expose(LocalVersion(version, table, listing, weights, folder, difference))

    def expose(self, local: LocalVersion) -> LocalVersion:
        """Make this the applied version, wherever its weights are."""
        self.applied, self._floor, self.commits = local, local.version.order, self.commits + 1
        self._snapshot = self._next = self._seed = None
        self._stamps = stamps_of(local.folder) if local.folder else None
        self.unwritten.pop(local.version.id, None)
        self.content.spare_blobs = local.blobs
        return local

    def write_folder(self) -> None:
        """Put an applied version that is held elsewhere on disk too, for a restart."""
        local, weights = self.applied, self.weights
        if not (local and isinstance(weights, DiskWeightStore)) or (
            weights.current and weights.current.order >= local.version.order
        ):
            return
        staging = weights.stage(local.listing)

        def copy(index: int) -> None:
            self.check_running()
            staging.roll(index, local.weights, local.table.hashes[index], [])

        try:
            for_each(copy, range(len(local.table.hashes)), self._threads)
            weights.commit(staging, local.version)
        finally:
            self.tidy()

    def is_in_place(self, local: LocalVersion) -> bool:
        """Whether a version's folder is as it was left. What describes it is restored."""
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
        if not (is_current and all((local.folder / n).exists() for n in local.listing.contents)):
            return False
        return stamps_of(local.folder) == self._stamps or self.is_sound(local)

    def tidy(self) -> None:
        with contextlib.suppress(OSError):
            self.weights.tidy(self._snapshot.staging if self._snapshot else None, self._next)

    def prepare_next(self) -> None:
        """Get the next version's files ready while nothing waits for them, if there is room."""
        local = self.applied
        if local and local.folder and not (self._next or self._snapshot):
            try:
                staging = self._stage_next(local, local.listing)
                assert isinstance(staging, DiskStaging)
                if shutil.disk_usage(local.folder).free > 2 * local.layout.size_bytes:
                    staging.files.reserve()
            except OSError:
                self._drop_next()

    def close(self) -> None:
        """Leave no folder behind that was only kept at hand."""
        self._drop_next()
        if isinstance(self.weights, DiskWeightStore) and self.applied:
            with contextlib.suppress(OSError):
                self.weights.prune_unused()

    def make_room(self) -> None:
        """The disk is full, and a new version matters more than the old ones."""
        if isinstance(self.weights, DiskWeightStore):
            with contextlib.suppress(OSError):
                self.weights.prune(keep=1)

    def _reopen(self, version: Version, folder: Path) -> None:
        if local := reopened(self.content, version, folder):
            self.applied, self.content.spare_blobs = local, local.blobs

    def _chain(self, base: BlockTable, versions: Sequence[Version]) -> Chain:
        chain = Chain(base)
        for version in versions:
            try:
                chain.extend(self.content.patch(version))
            except CodecError as error:
                raise BadVersionError(version, error) from None
        return chain

    def _table_after(self, snapshot: OpenSnapshot, chain: Sequence[Version]) -> BlockTable:
        """Each table is worked out once, from the one before it, and then kept as a blob."""
        with contextlib.suppress(LostError):
            return self.content.table(chain[-1])
        base = self._table_after(snapshot, chain[:-1]) if len(chain) > 1 else snapshot.table
        table = self._chain(base, chain[-1:]).table
        self.content.put_blob(table.version, table.encoded)
        return table

    def _stage_next(self, local: LocalVersion | None, listing: Listing) -> Staging:
        if self._next and not self._next.fits(listing):
            self._drop_next()
        self._next = self._next or self.weights.stage(listing, local.weights if local else None)
        self._next.keeps_routes = self.keep_differences
        return self._next

    def _drop_next(self) -> None:
        if self._next:
            self.weights.discard(self._next)
        self._next = None

    def check_running(self) -> None:
        if self.stopping.is_set():
            raise ClosedError


def _difference(base: BlockTable, table: BlockTable, staging: Staging) -> Difference | None:
    if base.layout.hash != table.layout.hash:
        return None
    hashes = enumerate(zip(base.hashes, table.hashes, strict=True))
    blocks = table.layout.blocks
    changed = {blocks[i]: staging.changes_since(i, old) for i, (old, new) in hashes if old != new}
    return Difference(base.version, changed)
