"""A version that is being put together in a folder. Every block is hashed as it is written."""

import functools
import shutil
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.files import extents
from pulsecast.codec.files.checkpoint import CheckpointWriter
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.arrays import address_of
from pulsecast.codec.model.layout import COPIED_RUN_BYTES, Block, Layout, Numbers
from pulsecast.codec.model.table import (
    UNKNOWN,
    BlockTable,
    Bytes,
    Hashes,
    InRuns,
    Weights,
    cut_run,
    digests,
)
from pulsecast.codec.parallel import for_each
from pulsecast.codec.patch import frames
from pulsecast.codec.patch.change_log import ChangeLog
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
            run = _Run(blocks, self.layout, source.read_run(blocks), starts.at(blocks))
        except (CheckpointError, OSError):
            return
        is_logged = ~self.log.hashes.at(blocks).differ_from(run.hashes)
        found = [changes for step in work.steps for changes in run.apply(step)]
        is_sound = run.check()
        if not len(sound := blocks[is_sound]):
            return
        data = run.data if is_sound.all() else np.concatenate([*compress(run.views, is_sound)])
        self.hashes.words[sound] = 0
        self.files.write_run(sound, data)
        self.hashes.words[sound] = run.hashes.words[is_sound]

        is_logged &= is_sound  # the commit settles the others
        for changes in found:
            if len((changes := changes.only(is_logged[changes.blocks])).blocks):
                self.log.add(own := blocks[changes.blocks], changes._replace(blocks=own))
        self.log.hashes.words[blocks[is_logged]] = run.hashes.words[is_logged]


class _Run:
    """Some blocks in memory, end to end. Its arrays, and its changes, go by their places in it."""

    def __init__(self, blocks: Numbers, layout: Layout, data: Bytes, hashes: Hashes) -> None:
        self.data, self.hashes = data, hashes  # which are yet to be checked
        self._blocks, self._kinds, self._widths = blocks, layout.kinds[blocks], layout.widths
        self.views, starts = cut_run(data, layout.block_sizes[blocks])
        self._addresses = address_of(data) + starts
        self._is_stuck = ~hashes.known

    def apply(self, step: Step) -> "Iterator[Changes]":
        from pulsecast.codec.kernels import runs
        from pulsecast.codec.patch.changes import LANES, Changes

        blocks, bases = self._blocks, step.bases.at(self._blocks)
        places = step.places[slice(*step.places[:, 0].searchsorted([blocks[0], blocks[-1] + 1]))]
        own = blocks.searchsorted(places[:, 0])
        is_due = (blocks[own] == places[:, 0]) & ~self.hashes.differ_from(bases)[own]
        places, own = places[is_due], own[is_due]
        places[:, 0] = own
        for stretch in in_runs(places, COPIED_RUN_BYTES):
            data, stretch = read_run(step.read_at, stretch)
            given = np.frombuffer(data, np.uint8), stretch, self._addresses, self._kinds
            for width in self._widths:
                yield Changes(*runs.apply(*given, self.hashes.words, bases.words, LANES[width]))
        self._is_stuck[own] |= ~self.hashes.differ_from(bases)[own]

    def check(self) -> NDArray[np.bool_]:
        """Which blocks took all their frames, and have the hashes that those name."""
        is_sound, expected = ~self._is_stuck, self.hashes.at((~self._is_stuck).nonzero()[0])
        is_sound[is_sound] = ~digests(compress(self.views, is_sound.tolist())).differ_from(expected)
        return is_sound
