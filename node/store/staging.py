"""A version that is being put together block by block, and is not exposed until its commit."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pulsecast.codec.errors import CheckpointError, CodecError
from pulsecast.codec.files.checkpoint import CheckpointWriter
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.layout import Block, Numbers
from pulsecast.codec.model.table import UNKNOWN, BlockTable, Bytes, Hashes, Weights
from pulsecast.codec.parallel import for_each
from pulsecast.codec.patch import chain, frames
from pulsecast.codec.patch.chain import BadFrameError
from pulsecast.codec.patch.change_log import ChangeLog
from pulsecast.codec.patch.container import ReadAt, in_runs, read_run
from pulsecast.codec.patch.host_copy import HostCopy
from pulsecast.node.store.local import LocalVersion, read_checked, read_or_none

if TYPE_CHECKING:
    from pulsecast.codec.patch.changes import Changes


RUN_BYTES = 32 << 10, 1 << 20  # of frames in one call; the most takes about 10 ms


class Staging(ABC):
    """Blocks, each with the hash that it was last checked against.

    Threads may work on different blocks at once. `read` may be called at any time, but then gives
    bytes that must be checked.
    """

    def __init__(self, log: ChangeLog, hashes: Hashes) -> None:
        self.log, self.layout, self.hashes = log, log.layout, hashes

    @abstractmethod
    def read(self, block: Block) -> Bytes: ...

    @abstractmethod
    def write(self, index: int, data: Bytes, name: bytes) -> None:
        """Put in a whole block, which has been checked against the hash `name`."""

    @abstractmethod
    def fits(self, listing: Listing) -> bool:
        """Whether it can be committed as a version with these files."""

    @abstractmethod
    def share_with(self, base: LocalVersion, table: BlockTable) -> None:
        """Write nothing again that `table`, the version to come, has left as it was in `base`."""

    @abstractmethod
    def discard(self) -> None: ...

    def advance(  # noqa: B027
        self, read_at: ReadAt, places: Numbers, bases: Hashes, threads: int
    ) -> None:
        """Apply as many of these frames as can be done in runs, and leave the others to `roll`."""

    def roll(
        self, index: int, source: Weights, start: bytes | None, path: Sequence[bytes]
    ) -> "list[Changes | None]":
        """Take the block with hash `start` from `source`, which may be this, through some frames.

        Returns each frame's changes. Raises `DamagedBlockError` if the source is at fault, and
        `BadFrameError` if a frame is.
        """
        block = self.layout.blocks[index]
        if not path:
            assert start
            self.write(index, read_checked(source, block, start), start)
            return []
        needs_base = start is not None and frames.method_of(path[0]).needs_base
        try:
            old = read_or_none(source, block) if needs_base else None
            data, steps = chain.roll(block, old, path, in_place=True)
        except BadFrameError:
            if needs_base and start:
                read_checked(source, block, start)
            raise
        self.write(index, data, frames.result_hash(path[-1]))
        return steps


class MemoryStaging(Staging):
    """A host copy. If it is that of the applied version, that version lives on as a view of it."""

    def __init__(self, host: HostCopy) -> None:
        super().__init__(host, host.hashes)
        self.host = host

    def read(self, block: Block) -> Bytes:
        index = self.layout.block_index[block]
        with self.host.lock(index):
            if self.hashes[index] == UNKNOWN:
                raise CheckpointError("the block has not been written")
            return self.host.blocks[index].copy()

    def write(self, index: int, data: Bytes, name: bytes) -> None:
        self.host.replace(index, data, name)

    def fits(self, listing: Listing) -> bool:
        return listing.layout.hash == self.layout.hash

    def share_with(self, base: LocalVersion, table: BlockTable) -> None:
        """It shares every block already."""

    def discard(self) -> None:
        """What it has changed stays in the host copy, under its hash, until a version differs."""

    def advance(self, read_at: ReadAt, places: Numbers, bases: Hashes, threads: int) -> None:
        def apply(run: Numbers) -> None:
            self.host.apply_frames(*read_run(read_at, run), bases)

        share_bytes = int(places[:, 2].sum()) // (2 * threads - 1)
        run_bytes = min(max(share_bytes, RUN_BYTES[0]), RUN_BYTES[1])
        for_each(apply, in_runs(places, run_bytes), threads)

    def roll(
        self, index: int, source: Weights, start: bytes | None, path: Sequence[bytes]
    ) -> "list[Changes | None]":
        if source is not self or start is None:
            return super().roll(index, source, start, path)
        steps = []
        for position, frame in enumerate(path):
            try:
                steps.append(self.host.apply_frame(index, frame))
            except CodecError as error:
                read_checked(self, self.layout.blocks[index], self.hashes[index])
                raise BadFrameError(position, error) from None
        return steps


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
        places, blocks = self.listing.places, table.layout.blocks
        changed = compress(blocks, base.table.hashes.differ_from(table.hashes))
        touched = {places[span.name].file for block in changed for span in block.spans}
        for file in self.listing.headers.keys() - touched:
            self.files.share(file, base.folder)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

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
