"""A version that is being put together block by block, and is not exposed until its commit."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pulsecast.codec.errors import CheckpointError, CodecError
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


class Step(NamedTuple):
    """Some frames of one patch."""

    read_at: ReadAt
    places: Numbers  # as `Patch.places` gives them, in the order of their blocks
    bases: Hashes  # of all blocks, before that patch


class Work(NamedTuple):
    """Blocks to take through some patches."""

    blocks: Numbers
    source: Weights  # of those that the staging does not have yet
    starts: Hashes  # of the source's blocks
    steps: Sequence[Step]
    threads: int
    between_runs: Callable[[], None] = lambda: None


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

    @abstractmethod
    def advance(self, work: Work) -> None:
        """Do as much as can be done in runs, and leave the rest, and all faults, to `roll`."""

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

    def advance(self, work: Work) -> None:
        for step in work.steps:
            work.between_runs()
            self.take(step, work.threads)

    def take(self, step: Step, threads: int) -> None:
        def apply(run: Numbers) -> None:
            self.host.apply_frames(*read_run(step.read_at, run), step.bases)

        blocks = step.places[:, 0]
        places = step.places[~self.hashes.at(blocks).differ_from(step.bases.at(blocks))]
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
