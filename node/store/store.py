"""Turning patches and blocks into committed versions, and serving blocks back."""

import contextlib
import dataclasses
import functools
import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from pulsecast.codec.errors import (
    CheckpointError,
    CodecError,
    DamagedBlockError,
    UnknownMethodError,
)
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.layout import Numbers
from pulsecast.codec.model.table import UNKNOWN, BlockTable, Hashes, Weights
from pulsecast.codec.parallel import for_each
from pulsecast.codec.patch import frames
from pulsecast.codec.patch.chain import BadFrameError, Chain
from pulsecast.codec.patch.change_log import ChangeLog, Mark
from pulsecast.node.errors import ClosedError, NodeError
from pulsecast.node.options import Options
from pulsecast.node.store.content import BadVersionError, ContentStore, LostError
from pulsecast.node.store.folders import Folders
from pulsecast.node.store.kept import KeptVersions, reopened
from pulsecast.node.store.local import LocalVersion, RemoteWeights, refuse_to_grow
from pulsecast.node.store.part import ModelPart, as_mask
from pulsecast.node.store.seeds import Seed
from pulsecast.node.store.snapshots import PartialSnapshot, serve_block
from pulsecast.node.store.staging import MemoryStaging, Staging, Step, Work
from pulsecast.node.store.weights import Committed, WeightStore
from pulsecast.protocol import events
from pulsecast.protocol.actions import FrameRun
from pulsecast.protocol.context import ALL
from pulsecast.protocol.core import Saved
from pulsecast.protocol.history import NO_ORDER
from pulsecast.protocol.wire import messages
from pulsecast.protocol.wire.grants import Grant
from pulsecast.protocol.wire.records import Version

log = logging.getLogger("pulsecast")


class Store:
    """All that one node holds, and the steps from one applied version to the next.

    Its methods block. `store_block` and `serve_block` may run on any thread at any time; the others
    run one at a time.
    """

    def __init__(
        self,
        folder: Path | None,
        options: Options,
        on_damage: Callable[[Version], None] = lambda _: None,
        wants_changes: Callable[[], bool] = lambda: False,
        grow: Callable[[LocalVersion, str, Any], LocalVersion] = refuse_to_grow,
        applies_in_memory: bool = False,
    ) -> None:
        """Any thread may call these three: at damage, as a block changes, and for one it lacks."""
        self.is_on_disk = folder is not None
        self.content = ContentStore(folder)
        self.weights = Folders(folder, options.keep) if folder else WeightStore()
        self._room = WeightStore() if applies_in_memory else self.weights  # for what arrives
        self.part, self._grow = ModelPart(options.patterns) if options.patterns else None, grow
        self.kept = KeptVersions(folder, self.content, options.tuning.lent_s)
        self.applied: LocalVersion | None = None
        self.in_folder: LocalVersion | None = None  # the version that `current` is
        self.commits = 0  # counts the versions that have become `applied`, repairs too
        self.trainers_copy: Weights | None = None  # on a publisher: a last source of blocks
        self.stopping = threading.Event()
        self._threads, self._tuning = options.threads, options.tuning
        self._on_damage, self._wants_changes = on_damage, wants_changes
        self.seed = Seed.at(options.seed) if options.seed else None
        self._snapshot: PartialSnapshot | None = None
        self._next: Staging | None = None  # what has been decoded ahead, on the applied version
        self._floor = NO_ORDER  # of `current`, known even if its manifest is damaged

    def load(self, grant: Grant) -> Saved:
        """What earlier runs left. With `saved.applied` set and `applied` not, it needs repair."""
        saved = self.content.load(grant)
        self._floor, folder = self.weights.recover(saved) or (NO_ORDER, None)
        version = next((each for each in saved.versions if each.id == saved.applied), None)
        if version and folder and (old := reopened(self.content, version, folder)):
            kept = Committed(old.weights, self.weights.log_for(old.layout), folder)
            self.applied = self.in_folder = self._local(version, old.table, old.listing, kept)
            self.content.spare_blobs = old.listing.blobs
            self.content.remember(old.table)
        return self._without_inherited(saved, grant)

    def inherit(self, grant: Grant) -> Saved:
        """The key has been replaced. Of what the old one signed, only the applied version stays."""
        if self._snapshot:
            self._snapshot.close()
        self._snapshot = self._next = None
        saved, local = self.content.load(grant), self.applied
        if local:
            others = (each for each in saved.versions if each.id != local.version.id)
            saved.versions, saved.applied = [*others, local.version], local.version.id
            saved.part = ALL if local.table.held is None else as_mask(local.table.held)
            saved.blobs |= {local.table.version} if local.table.held is None else set()
        return self._without_inherited(saved, grant)

    def _without_inherited(self, saved: Saved, grant: Grant) -> Saved:
        kept = {saved.applied, self.in_folder and self.in_folder.version.id}
        gone = [v for v in saved.versions if v.order[0] not in grant.epochs and v.id not in kept]
        with contextlib.suppress(OSError):
            self.content.forget([name for v in gone for name in (v.id, v.patch_name)], [])
        saved.versions = [version for version in saved.versions if version not in gone]
        known = {version.id for version in saved.versions}
        saved.pieces = {name: mask for name, mask in saved.pieces.items() if name in known}
        return saved

    def open_snapshot(
        self, anchor: Version, chain: Sequence[Version], is_from_applied: bool = False
    ) -> events.SnapshotOpened:
        whole = self.content.table(anchor)
        listing, table = self.content.listing(anchor, whole), self._own_part(anchor, whole)
        tables = table, *(hop.table for hop in self._chain(table, chain).hops)
        versions = [*zip((anchor, *chain), tables, strict=True)]
        earlier, self._snapshot, self._next = self._snapshot, None, None
        if earlier:
            earlier.close()
        before = earlier.staging if earlier else None
        donors = self.weights.donors(listing, before)
        local = self.applied and self.applied.weights
        donors += filter(None, (local, self.trainers_copy))
        staging = self._room.stage_snapshot(listing, anchor, before, table.held)
        seed = Seed(lambda: local) if is_from_applied and local else self.seed
        snapshot = PartialSnapshot(anchor, table, staging, seed)
        self.content.sync(anchor, whole)

        def reuse(index: int) -> None:
            self.check_running()
            snapshot.take_from(donors, index, versions)

        own = table.hashes.known.nonzero()[0].tolist()
        for_each(reuse, own, self._threads)
        self.weights.tidy(staging)
        self._snapshot = snapshot
        is_retry = earlier and earlier.anchor.id == anchor.id  # as while the disk is full
        if snapshot.blocks and not is_retry:
            counts = len(snapshot.blocks), len(own)
            log.info("%d of the snapshot's %d blocks are already on this machine", *counts)
        if seed and own and not (snapshot.blocks or snapshot.bases or is_retry):
            log.warning("the seed has none of this model's tensors in its dtypes")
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
            if not UNKNOWN != frames.result_hash(frame) == table.hashes[index]:
                return False
            data = snapshot.decoded(index, frame)
        except UnknownMethodError:
            raise
        except CodecError:
            return False
        snapshot.put(index, data, table.hashes[index], chain[-1] if chain else anchor)
        if frames.method_of(frame).needs_base:
            snapshot.as_differences.add(index)
        return True

    def serve_block(
        self,
        request: messages.WantBlock,
        compress: bool,
        exactly: Version | None = None,
        to_base: Sequence[Version] = (),
    ) -> messages.BlockFrame | messages.NoBase | None:
        """Raises `DamagedBlockError` if the applied version has rotted."""
        applied, exported = self.applied, self.in_folder
        is_remote = applied and isinstance(applied.weights, RemoteWeights)
        if applied and is_remote and exported and exported.version is applied.version:
            applied = exported  # which spares the trainer's ranks
        seed = self.kept.as_seed(to_base, applied) if to_base else self.seed
        if exactly and (kept := self.kept.borrow(exactly, applied)) and kept is not applied:
            with contextlib.suppress(DamagedBlockError):
                return serve_block(request, kept, None, seed, compress)
        return serve_block(request, applied, self._snapshot, seed, compress)

    def decode_ahead(self, version: Version, runs: Sequence[FrameRun]) -> None:
        """Decode some frames of the next patch. Whatever goes wrong, `apply` will find again."""
        local = self.applied
        if local is None or self._snapshot or version.manifest.previous != local.version.id:
            return
        read_at = functools.partial(self.content.patches.read, version.patch_name)
        places, bases = np.concatenate([*map(_places, runs)]), local.table.hashes
        places = places[(places[:, 2] > 0) & (places[:, 0] < len(bases))]
        places = places[bases.known[places[:, 0]]]  # which leaves out what a part lacks
        blocks, firsts = np.unique(places[:, 0], return_index=True)
        places = places[firsts]

        def roll(place: list[int]) -> None:
            self.check_running()
            index, offset, size_bytes = place
            if len(frame := read_at(offset, size_bytes)) == size_bytes:
                source = staging if staging.hashes[index] == bases[index] else local.weights
                staging.roll(index, source, bases[index], [frame])

        with contextlib.suppress(OSError, CodecError, BadFrameError):
            staging = self._stage_next(local, local.listing)
            self._advance(staging, blocks, local.weights, bases, [Step(read_at, places, bases)])
            held = staging.hashes.at(blocks)
            is_left = ~held.differ_from(bases.at(blocks)) | ~held.known
            for_each(roll, places[is_left].tolist(), self._threads)

    def apply(self, anchor: Version | None, versions: Sequence[Version]) -> LocalVersion:
        """Roll the snapshot at `anchor`, or the applied version, through `versions`, and commit."""
        snapshot, local = self._snapshot if anchor else None, self.applied
        if snapshot:
            source: Weights = snapshot.staging
            base, hashes = snapshot.table, snapshot.close()
            if count := len(snapshot.as_differences):
                log.info(
                    "%d of the snapshot's blocks came as differences from what was here", count
                )
        elif local and anchor is None:
            source, base, hashes = local.weights, local.table, local.table.hashes
        else:
            raise DamagedBlockError("the stored version is incomplete")
        target = versions[-1] if versions else anchor
        assert target
        if target.order < self._floor:
            raise BadVersionError(target, "it is older than the version that is already here")
        if not snapshot and isinstance(ahead := self._next, MemoryStaging):
            table = BlockTable(base.layout, ahead.hashes.copy())
            if table.version == target.manifest.result:  # so the patch need not be read again
                return self.expose(self.commit(target, table, self._listing(target, table), ahead))
        chain = self._chain(base, versions)
        listing = self._listing(target, chain.table)
        if snapshot:
            fits = snapshot.staging.fits(listing)
            staging = snapshot.staging if fits else self._room.stage(listing)
        else:
            staging = self._stage_next(local, listing)
            if local:
                staging.share_with(local, chain.table)
        try:
            self._roll(staging, source, BlockTable(base.layout, hashes), chain, versions)
            return self.expose(self.commit(target, chain.table, listing, staging))
        except BaseException:
            if staging is not source:
                staging.discard()
                self._next = None
            raise

    def restore(self, base: Version, folder: Path, versions: Sequence[Version]) -> None:
        """On a publisher: write the folder of a version that has none, from an earlier one's."""
        if (old := reopened(self.content, base, folder)) is None:
            raise LostError(base.id)
        chain = self._chain(old.table, versions)
        listing = self._listing(versions[-1], chain.table)
        staging = self.weights.stage(listing)
        try:
            self._roll(staging, old.weights, old.table, chain, versions)
            self.commit(versions[-1], chain.table, listing, staging)
        except BaseException:
            staging.discard()
            raise

    def commit(
        self, version: Version, table: BlockTable, listing: Listing, staging: Staging
    ) -> LocalVersion:
        """Make `staging`, all of whose blocks are those of `table`, last."""
        keeper = self._room if isinstance(staging, MemoryStaging) else self.weights
        if keeper is self.weights:
            self.content.sync(version, table if self.is_on_disk else None)
        local = self._local(version, table, listing, keeper.commit(staging, version))
        if local.folder and not (self.in_folder and self.in_folder.version.order > version.order):
            self.in_folder = local
        return local

    def expose(self, local: LocalVersion) -> LocalVersion:
        """Make this the applied version, wherever its weights are."""
        self.applied, self._floor, self.commits = local, local.version.order, self.commits + 1
        self._snapshot = self._next = None
        self.content.spare_blobs = local.listing.blobs
        self.content.remember(local.table)
        return local

    def expose_own(
        self, version: Version, table: BlockTable, listing: Listing, weights: Weights
    ) -> None:
        """On a publisher, whose host copy or whose trainer's ranks hold what it has just signed."""
        self.expose(
            self._local(version, table, listing, Committed(weights, ChangeLog(table.layout)))
        )

    def export(self, is_due: bool, local: LocalVersion | None = None) -> LocalVersion | None:
        """Write the folder of a version that is elsewhere: if that is due, or `current` is spoilt.

        By default that is the applied one. Returns the version as a folder has it.
        """
        local, last = local or self.applied, self.in_folder
        if not (self.is_on_disk and local) or local.folder:
            return local if self.is_on_disk else None
        if last and (last.version is local.version or not is_due) and self.is_sound(last):
            return last
        staging = self.weights.stage(local.listing)

        def copy(index: int) -> None:
            self.check_running()
            data = local.fetch(local.layout.blocks[index])
            staging.write(index, data, local.table.hashes[index])

        try:
            blocks = np.arange(len(staging.hashes))
            self._advance(staging, blocks, local.weights, local.table.hashes, [])
            for_each(copy, blocks[~staging.hashes.known].tolist(), self._threads)
            return self.commit(local.version, local.table, local.listing, staging)
        finally:
            self.tidy()

    def is_sound(self, local: LocalVersion) -> bool:
        """Whether its folder, if it has one, is as it was signed. What describes it is restored."""

        def check() -> bool:
            with contextlib.suppress(OSError, DamagedBlockError):
                dataclasses.replace(local, on_damage=lambda _: None).check_folder(
                    self.check_running
                )
                return True
            return False

        with contextlib.suppress(OSError):
            if not self.content.manifests.read(local.version.id, size=1):
                self.content.sync(local.version)
            for name, blob in self.content.spare_blobs.items():
                if blob and not self.content.blobs.read(name, size=1):
                    self.content.put_blob(name, blob)
            if local.folder and not self.content.blobs.read(local.table.version, size=1):
                self.content.sync(local.version, local.table)
        if (folder := local.folder) is None:
            return True
        is_whole = all((folder / name).exists() for name in local.listing.contents)
        return is_whole and self.weights.is_unchanged(check)

    def tidy(self) -> None:
        with contextlib.suppress(OSError):
            self.weights.tidy(self._snapshot.staging if self._snapshot else None, self._next)

    def prepare_next(self) -> None:
        """Get the next version's room ready while nothing waits for it."""
        if (local := self.applied) and not (self._next or self._snapshot):
            try:
                self._room.reserve(self._stage_next(local, local.listing))
            except OSError:
                self._drop_next()

    def close(self) -> None:
        """Leave no folder behind that was only kept at hand."""
        self._drop_next()
        if self.applied:
            with contextlib.suppress(OSError):
                self.weights.prune()

    def make_room(self) -> None:
        """The disk is full, and a new version matters more than the old ones."""
        with contextlib.suppress(OSError):
            self.weights.prune(is_urgent=True)

    def _local(
        self, version: Version, table: BlockTable, listing: Listing, kept: Committed
    ) -> LocalVersion:
        kept.log.settle(table.hashes)
        mark = Mark(kept.log, table.version, self._wants_changes)
        calls = self._on_damage, self._tuning, self._grow
        return LocalVersion(version, table, listing, kept.weights, kept.folder, mark, *calls)

    def _own_part(self, version: Version, table: BlockTable) -> BlockTable:
        """A pattern that has never matched is the user's mistake, and stops the node."""
        try:
            return table.cut_to(self.part.blocks(table.layout) if self.part else None)
        except CheckpointError as error:
            raise (
                BadVersionError(version, error) if self.applied else NodeError(str(error))
            ) from None

    def _listing(self, version: Version, table: BlockTable) -> Listing:
        """Files seldom change, and the header of a large model takes long to read."""
        last = self.applied
        is_alike = last and last.layout.hash == table.layout.hash == version.manifest.layout
        if last and is_alike and last.version.manifest.files == version.manifest.files:
            return last.listing
        return self.content.listing(version, table)

    def _roll(
        self,
        staging: Staging,
        source: Weights,
        held: BlockTable,
        chain: Chain,
        versions: Sequence[Version],
    ) -> None:
        """Bring `staging` to the end of `chain`. `held` has the hashes of `source`'s blocks."""
        steps = []
        for patch, before, table, _ in chain.hops:
            self.content.remember(table)
            if table.layout.hash == staging.layout.hash:
                framed = ((patch.sizes > 0) & before.known).nonzero()[0]
                steps.append(Step(patch.read_at, patch.places(framed), before))
        left = staging.hashes.differ_from(chain.table.hashes).nonzero()[0]
        self._advance(staging, left, source, held.hashes, steps)

        def roll(index: int) -> None:
            self.check_running()
            block, origin = staging.layout.blocks[index], cast(Weights, staging)
            start: bytes | None = staging.hashes[index]
            if start == UNKNOWN or (path := chain.remaining(block, start)) is None:
                there = held.layout.block_index.get(block)
                origin, start = source, None if there is None else held.hashes[there]
                path = chain.remaining(block, start)
            if path is None:
                raise DamagedBlockError("a stored block is of a version that was abandoned")
            try:
                staging.roll(index, origin, start, [each.frame() for each in path])
            except BadFrameError as error:
                version = versions[path[error.position].position]
                raise self.content.blame(version, error, bool(self.part)) from None

        left = staging.hashes.differ_from(chain.table.hashes).nonzero()[0]
        for_each(roll, left.tolist(), self._threads)

    def _advance(
        self, staging: Staging, blocks: Numbers, source: Weights, starts: Hashes, steps: list[Step]
    ) -> None:
        staging.advance(Work(blocks, source, starts, steps, self._threads, self.check_running))

    def _chain(self, base: BlockTable, versions: Sequence[Version]) -> Chain:
        chain = Chain(base)
        for version in versions:
            try:
                chain.extend(self.content.patch(version), self._threads)
            except CodecError as error:
                raise self.content.blame(version, error, bool(self.part)) from None
        return chain

    def _table_after(self, snapshot: PartialSnapshot, chain: Sequence[Version]) -> BlockTable:
        """Each table is worked out once, from the latest before it that is at hand."""
        with snapshot.later_lock:
            known = max((n for n, v in enumerate(chain, 1) if v.id in snapshot.later), default=0)
            table = snapshot.later[chain[known - 1].id] if known else snapshot.table
            snapshot.later[chain[-1].id] = table = self._chain(table, chain[known:]).table
            return table

    def _stage_next(self, local: LocalVersion | None, listing: Listing) -> Staging:
        if self._next and not self._next.fits(listing):
            self._drop_next()
        self._next = self._next or self._room.stage(listing, local.weights if local else None)
        return self._next

    def _drop_next(self) -> None:
        if self._next:
            self._next.discard()
        self._next = None

    def check_running(self) -> None:
        if self.stopping.is_set():
            raise ClosedError


def _places(run: FrameRun) -> Numbers:
    """As `Patch.places` gives them."""
    places = np.empty((len(run.sizes), 3), np.int64)
    places[:, 0], places[:, 2] = np.arange(len(places)) + run.first_block, run.sizes
    places[:, 1] = places[:, 2].cumsum() - places[:, 2] + run.offset
    return places
