"""Applying patches: one or several in a row, block by block, so that the result is written once.

Only results are hashed. If every frame gives the block that it names, and the table of all blocks
gives the version that the patch names, then the base was right. That saves a pass over the model.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pulsecast.codec.errors import CodecError, PatchError, PortableError, WrongBaseError
from pulsecast.codec.model.arrays import with_aliases
from pulsecast.codec.model.layout import Block, Layout
from pulsecast.codec.model.table import BlockTable, Bytes, Weights, digest
from pulsecast.codec.parallel import ordered_map
from pulsecast.codec.patch import frames
from pulsecast.codec.patch.container import Patch

if TYPE_CHECKING:
    from pulsecast.codec.patch.changes import Changes


class BadFrameError(PortableError):
    """The frame at this position in a list does not give the block that it names."""

    def __init__(self, position: int, cause: CodecError) -> None:
        super().__init__(str(cause))
        self.position, self.cause = position, cause


class FrameRef(NamedTuple):
    """One frame on a block's way from the base to the result."""

    patch: Patch
    position: int  # of the patch in the chain
    block_index: int
    result: bytes
    needs_base: bool

    def frame(self) -> bytes:
        return self.patch.frame(self.block_index) or b""


class Chain:
    """Every version's table and every block's frames, worked out from frame headers alone."""

    def __init__(self, layout: Layout, version: bytes, hashes: Mapping[Block, bytes]) -> None:
        """These describe the base. A block that the first patch changes needs no hash."""
        self.tables: list[BlockTable] = []  # one for each patch
        self._layout, self._version, self._hashes, self._base = layout, version, hashes, hashes
        self._frames: dict[Block, list[FrameRef]] = {block: [] for block in hashes}

    @classmethod
    def on(cls, base: BlockTable) -> "Chain":
        return cls(base.layout, base.version, _by_block(base))

    def remaining(self, block: Block, start: bytes | None) -> list[FrameRef] | None:
        """The frames to apply to a copy of `block` whose hash is `start`; None if none can help."""
        path = self._frames[block]
        for position in reversed(range(len(path))):
            if path[position].result == start:
                return path[position + 1 :]
        is_whole = bool(path) and not path[0].needs_base
        return path if is_whole or (start is not None and self._base.get(block) == start) else None

    def extend(self, patch: Patch) -> BlockTable:
        if patch.index.base != self._version:
            raise PatchError("the patch does not follow from the version before it")
        layout, hashes, paths = patch.result_layout(self._layout), [], {}
        for index, block in enumerate(layout.blocks):
            header = patch.frame_header(index)
            is_whole = header is not None and not frames.method_of(header).needs_base
            if not (is_whole or block in self._hashes):
                raise PatchError("the patch is malformed: it needs a block that its base lacks")
            paths[block] = path = [] if is_whole else self._frames[block]
            hashes.append(self._hashes[block] if header is None else frames.result_hash(header))
            if header is not None:
                path.append(FrameRef(patch, len(self.tables), index, hashes[-1], not is_whole))
        table = BlockTable(layout, hashes)
        if table.version != patch.index.result:
            raise PatchError("the patch is malformed: it does not give the version that it names")
        self.tables.append(table)
        self._layout, self._version, self._frames = layout, table.version, paths
        self._hashes = _by_block(table)
        return table


def roll(
    block: Block, data: Bytes | None, path: Sequence[bytes], in_place: bool
) -> "tuple[Bytes, list[Changes | None]]":
    """A block after one frame or more, and each frame's changes if it is sparse."""
    steps = []
    for position, frame in enumerate(path):
        try:
            data, changes = frames.decode(frame, block, data, in_place)
        except CodecError as error:
            raise BadFrameError(position, error) from None
        steps.append(changes)
    assert data is not None
    return data, steps


def layout_after(base: Weights, patch: Patch) -> Layout:
    if base.layout.hash != patch.index.base_layout:
        raise _blame(base, patch, None)
    return patch.result_layout(base.layout)


def patched_blocks(
    base: Weights, patch: Patch, threads: int, with_unchanged: bool
) -> Iterator[tuple[Block, frames.Decoded]]:
    """The blocks that a patch makes of weights whose hashes are not known. They stay as they are.

    Nothing that was yielded may be trusted until the iterator has ended without an error.
    """
    layout = layout_after(base, patch)
    headers = dict(
        zip(layout.blocks, map(patch.frame_header, range(len(layout.blocks))), strict=True)
    )
    changed = {block for block, h in headers.items() if h and frames.method_of(h).needs_base}
    readable = (
        with_aliases(base.layout, patch.index.base_ties).block_index | base.layout.block_index
    )
    unread = [b for b in base.layout.blocks if b not in changed and headers.get(b, b"") is not None]
    kept = [block for block, header in headers.items() if header is None and block in readable]
    found = ordered_map(lambda block: digest(base.read(block)), unread + kept, threads)
    hashes = dict.fromkeys(readable, b"") | dict(zip(unread + kept, found, strict=True))
    chain = Chain(base.layout, patch.index.base, hashes)

    def decode(block: Block) -> tuple[Block, frames.Decoded]:
        path = chain.remaining(block, hashes.get(block)) or []
        old = base.read(block) if not path or path[0].needs_base else None
        if old is not None and not path:
            if digest(old) != hashes[block]:
                raise WrongBaseError("wrong base: it has changed while it was being read")
            return block, frames.Decoded(old, None)
        data, (changes,) = roll(block, old, [each.frame() for each in path], in_place=False)
        return block, frames.Decoded(data, changes)

    try:
        chain.extend(patch)
        if digest(b"".join(hashes[block] for block in unread)) != patch.index.unread:
            raise PatchError("the patch is malformed: it does not fit the base that it names")
        wanted = [block for block, header in headers.items() if header or with_unchanged]
        yield from ordered_map(decode, wanted, threads)
    except (BadFrameError, PatchError) as error:
        raise _blame(base, patch, getattr(error, "cause", error)) from None


def _by_block(table: BlockTable) -> dict[Block, bytes]:
    return dict(zip(table.layout.blocks, table.hashes, strict=True))


def _blame(base: Weights, patch: Patch, error: Exception | None) -> CodecError:
    version = BlockTable.of(base).version
    if version == patch.index.base:
        text = "the patch is malformed: it does not give the version that it names"
        return error if isinstance(error, PatchError) else PatchError(text)
    if version == patch.index.result:
        return WrongBaseError("wrong base: the patch has already been applied to these weights")
    other = "" if base.layout.hash == patch.index.base_layout else ", with other tensors"
    return WrongBaseError(
        f"wrong base: the patch is for version {patch.index.base.hex()[:12]}, "
        f"but these weights are {version.hex()[:12]}{other}"
    )
