"""A version that is being put together block by block, and is not exposed until its commit."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import compress
from operator import ne
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pulsecast.codec.errors import CheckpointError, CodecError, PortableError
from pulsecast.codec.files.checkpoint import CheckpointWriter
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.layout import Block, Layout
from pulsecast.codec.model.table import BlockTable, Bytes, Weights
from pulsecast.codec.patch import frames
from pulsecast.codec.patch.host_copy import HostCopy
from pulsecast.node.store.local import LocalVersion, read_checked, read_or_none

if TYPE_CHECKING:
    from pulsecast.codec.patch.changes import Changes


class BadFrameError(PortableError):
    """The frame at this position in a list does not work, though the block before it is sound."""

    def __init__(self, position: int, cause: CodecError) -> None:
        super().__init__(str(cause))
        self.position = position


class Route(NamedTuple):
    """How a block came to hold what it does."""

    since: bytes | None  # the hash that it started from
    changes: "list[Changes]"


class Staging(ABC):
    """Blocks, each with the hash that it was last checked against.

    Threads may work on different blocks at once. `read` may be called at any time, but then gives
    bytes that must be checked.
    """

    def __init__(self, layout: Layout, hashes: list[bytes | None]) -> None:
        self.layout, self.hashes = layout, hashes
        self.keeps_routes = False
        self._routes: dict[int, Route] = {}  # of blocks that only sparse frames have changed

    @abstractmethod
    def read(self, block: Block) -> Bytes: ...

    @abstractmethod
    def fits(self, listing: Listing) -> bool:
        """Whether it can be committed as a version with these files."""

    @abstractmethod
    def _write(self, index: int, data: Bytes, name: bytes) -> None: ...

    def write(self, index: int, data: Bytes, name: bytes) -> None:
        """Put in a whole block, which has been checked against the hash `name`."""
        self._routes.pop(index, None)
        self._write(index, data, name)

    def roll(self, index: int, source: Weights, start: bytes | None, path: Sequence[bytes]) -> None:
        """Take the block with hash `start` from `source`, which may be this, through some frames.

        Raises `DamagedBlockError` if the source is at fault, and `BadFrameError` if a frame is.
        """
        block, found = self.layout.blocks[index], []
        if not path:
            assert start
            self.write(index, read_checked(source, block, start), start)
            return
        needs_base = start is not None and frames.method_of(path[0]).needs_base
        data = read_or_none(source, block) if needs_base else None
        for position, frame in enumerate(path):
            try:
                data, changes = frames.decode(frame, block, data, in_place=True)
            except CodecError as error:
                if needs_base and start:
                    read_checked(source, block, start)
                raise BadFrameError(position, error) from None
            found.append(changes)
        assert data is not None
        earlier = self._routes.get(index) if source is self else None
        self.write(index, data, frames.result_hash(path[-1]))
        self._note(index, earlier or Route(start, []), found)

    def changes_since(self, index: int, name: bytes) -> "list[Changes] | None":
        """The changes that lead from the block with that hash to this one, if they are known."""
        route = self._routes.get(index)
        return route.changes if route and route.since == name else None

    def _note(self, index: int, earlier: Route, found: "Sequence[Changes | None]") -> None:
        route = Route(earlier.since, [*earlier.changes, *filter(None, found)])
        is_light = (
            sum(c.size_bytes for c in route.changes) < self.layout.blocks[index].size_bytes / 6
        )
        self._routes.pop(index, None)
        if self.keeps_routes and is_light and all(found):
            self._routes[index] = route


class MemoryStaging(Staging):
    """A host copy. If it is that of the applied version, that version lives on as a view of it."""

    def __init__(self, host: HostCopy) -> None:
        super().__init__(host.layout, host.hashes)
        self.host = host

    def read(self, block: Block) -> Bytes:
        index = self.layout.block_index[block]
        with self.host.lock(index):
            if self.hashes[index] is None:
                raise CheckpointError("the block has not been written")
            return self.host.blocks[index].copy()

    def fits(self, listing: Listing) -> bool:
        return listing.layout.hash == self.layout.hash

    def roll(self, index: int, source: Weights, start: bytes | None, path: Sequence[bytes]) -> None:
        if source is not self or start is None:
            super().roll(index, source, start, path)
            return
        for position, frame in enumerate(path):
            before = self.hashes[index] or start
            try:
                changes = self.host.apply_frame(index, frame)
            except CodecError as error:
                read_checked(self, self.layout.blocks[index], before)
                raise BadFrameError(position, error) from None
            self._note(index, self._routes.get(index) or Route(before, []), [changes])

    def _write(self, index: int, data: Bytes, name: bytes) -> None:
        self.host.replace(index, data, name)


class DiskStaging(Staging):
    """A folder under `drafts/`."""

    def __init__(self, folder: Path, listing: Listing) -> None:
        super().__init__(listing.layout, [None] * len(listing.layout.blocks))
        self.folder, self.listing = folder, listing
        self.files = CheckpointWriter(folder, listing)

    def read(self, block: Block) -> Bytes:
        return self.files.read(block)

    def fits(self, listing: Listing) -> bool:
        is_there = all((self.folder / name).exists() for name in listing.contents)
        return is_there and listing.entries == self.listing.entries

    def share_with(self, base: LocalVersion, table: BlockTable) -> None:
        """Write no file again in which `table`, the version to come, has changed nothing."""
        if base.folder is None or base.layout.hash != table.layout.hash:
            return
        places, blocks = self.listing.places, table.layout.blocks
        changed = compress(blocks, map(ne, base.table.hashes, table.hashes))
        touched = {places[segment.name].file for block in changed for segment in block.segments}
        for file in self.listing.headers.keys() - touched:
            self.files.share(file, base.folder)

    def _write(self, index: int, data: Bytes, name: bytes) -> None:
        self.hashes[index] = None
        self.files.write(self.layout.blocks[index], data)
        self.hashes[index] = name
