"""A version that is being put together in a folder. Every block is hashed as it is written."""

import functools
import shutil
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.files import extents
from pulsecast.codec.files.checkpoint import CheckpointWriter
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.layout import COPIED_RUN_BYTES, Block, Numbers
from pulsecast.codec.model.table import UNKNOWN, BlockTable, Bytes, Hashes, InRuns, Run, Weights
from pulsecast.codec.parallel import for_each
from pulsecast.codec.patch import frames
from pulsecast.codec.patch.change_log import ChangeLog
from pulsecast.codec.patch.coded import apply_checked
from pulsecast.codec.patch.container import in_runs, read_run
from pulsecast.node.store.local import LocalVersion
from pulsecast.node.store.staging import Staging, Step, Work

if TYPE_CHECKING:
    from pulsecast.codec.patch.changes import Changes


class DiskStaging(Staging):
    """A folder under `drafts/`."""

    def __init__(self, folder: Path, listing: Listing, log: ChangeLog) -> None:
        super().__init__(log, Hashes.unknown(len(listing.layout.blocks)))
        self.folder, self.listing = folder, listing
        self.files = CheckpointWriter(folder, listing)

    def read(self, block: Block) -> Bytes:
        return self.files.read(block)

    def write(self, index: int, data: Bytes, name: bytes) -> None:
        self.hashes[index] = UNKNOWN
        self.files.write(self.layout.blocks[index], data)
        self.hashes[index] = name

    def fits(self, listing: Listing) -> bool:
        is_there = all((self.folder / name).exists() for name in listing.contents)
        return is_there and listing.entries == self.listing.entries

    def share_with(self, base: LocalVersion, table: BlockTable) -> None:
        if base.folder is None or base.layout.hash != table.layout.hash:
            return
        changed = base.table.hashes.differ_from(table.hashes).nonzero()[0]
        touched = extents.files_of(self.listing.weight_files, changed)
        for file in self.listing.headers.keys() - touched:
            self.files.share(file, base.folder)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def advance(self, work: Work) -> None:
        is_here = self.hashes.at(work.blocks).known
        self._take(work.blocks[is_here], self.files, self.hashes, work)
        if isinstance(work.source, InRuns) and work.source.layout.hash == self.layout.hash:
            self._take(work.blocks[~is_here], work.source, work.starts, work)

    def roll(
        self, index: int, source: Weights, start: bytes | None, path: Sequence[bytes]
    ) -> "list[Changes | None]":
        steps = super().roll(index, source, start, path)
        if path and start and self.log.hashes[index] == start:  # or else the commit settles it
            blocks = np.array([index])
            for changes in steps:
                self.log.add(blocks, changes and changes._replace(blocks=blocks))
            self.log.hashes[index] = frames.result_hash(path[-1])
        return steps

    def _take(self, blocks: Numbers, source: InRuns, starts: Hashes, work: Work) -> None:
        take = functools.partial(self._take_run, source, starts, work)
        runs = self.layout.runs(work.threads, blocks, least=1, most_bytes=COPIED_RUN_BYTES)
        for_each(take, runs, work.threads)

    def _take_run(self, source: InRuns, starts: Hashes, work: Work, blocks: Numbers) -> None:
        work.between_runs()
        try:
            run, hashes = Run.read(source, blocks), starts.at(blocks)
        except (CheckpointError, OSError):
            return
        is_logged = ~self.log.hashes.at(blocks).differ_from(hashes)
        found, is_sound = list["Changes"](), hashes.known
        for step in work.steps:
            is_sound[self._apply(step, run, hashes, found)] = False
        is_sound &= run.matches(hashes)
        if not len(sound := blocks[is_sound]):
            return
        data = run.data if is_sound.all() else np.concatenate([*compress(run.views, is_sound)])
        self.hashes.words[sound] = 0
        self.files.write_run(sound, data)
        self.hashes.words[sound] = hashes.words[is_sound]

        is_logged &= is_sound  # the commit settles the others
        for changes in found:
            if len((changes := changes.only(is_logged[changes.blocks])).blocks):
                self.log.add(own := blocks[changes.blocks], changes._replace(blocks=own))
        self.log.hashes.words[blocks[is_logged]] = hashes.words[is_logged]

    def _apply(self, step: Step, run: Run, hashes: Hashes, found: "list[Changes]") -> Numbers:
        """Its `hashes` follow, and its changes are added. Returns where a frame was not taken."""
        blocks, bases = run.blocks, step.bases.at(run.blocks)
        places = step.places[slice(*step.places[:, 0].searchsorted([blocks[0], blocks[-1] + 1]))]
        own = blocks.searchsorted(places[:, 0])
        is_due = (blocks[own] == places[:, 0]) & ~hashes.differ_from(bases)[own]
        places, own = places[is_due], own[is_due]
        places[:, 0] = own
        given = run.addresses, run.kinds, self.layout.widths, hashes, bases
        for stretch in in_runs(places, COPIED_RUN_BYTES):
            data, stretch = read_run(step.read_at, stretch)
            found += apply_checked(data, stretch, *given)
        return own[~hashes.differ_from(bases)[own]]  # type: ignore[no-any-return]
