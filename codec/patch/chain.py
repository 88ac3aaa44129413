"""Applying patches: one or several in a row, block by block, so that the result is written once.

Only results are hashed. If every frame gives the block that it names, and the table of all blocks
gives the version that the patch names, then the base was right. That saves a pass over the model.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.errors import CodecError, PatchError, PortableError, WrongBaseError
from pulsecast.codec.model.arrays import with_aliases
from pulsecast.codec.model.layout import Block, Layout
from pulsecast.codec.model.table import UNKNOWN, BlockTable, Bytes, Hashes, Weights, digest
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
    needs_base: bool

    def frame(self) -> bytes:
        return self.patch.frame(self.block_index)


class Hop(NamedTuple):
    """One patch of a chain. Its arrays go by the blocks of its result."""

    patch: Patch
    before: Hashes  # unknown for a block that is new
    table: BlockTable
    needs_base: NDArray[np.bool_]


class Chain:
    """Every version's table and every block's frames, worked out from frame headers alone."""

    def __init__(
        self, base: BlockTable, version: bytes | None = None, aliases: Mapping[Block, bytes] = {}
    ) -> None:
        """Given the base's `version`, a block that the first patch changes needs no hash."""
        self.hops: list[Hop] = []
        self.table, self._base = base, base  # the last, and the first
        self._version, self._aliases = version or base.version, aliases

    def remaining(self, block: Block, start: bytes | None) -> list[FrameRef] | None:
        """The frames to apply to a copy of `block` whose hash is `start`; None if none can help."""
        path: list[FrameRef] = []
        for position, hop in reversed([*enumerate(self.hops)]):
            index = hop.table.layout.block_index[block]
            if hop.table.hashes[index] == start:
                return path
            if hop.patch.sizes[index]:
                path.insert(0, FrameRef(hop.patch, position, index, bool(hop.needs_base[index])))
                if not hop.needs_base[index]:
                    return path
        if self.hops:
            return path if self.hops[0].before[index] == start else None
        return path if self._base.hashes[self._base.layout.block_index[block]] == start else None

    def extend(self, patch: Patch, threads: int = 1) -> BlockTable:
        if patch.index.base != self._version:
            raise PatchError("the patch does not follow from the version before it")
        layout, before = patch.result_layout(self.table.layout), self.table.hashes
        if (held := self.table.held) is not None and layout.hash != self.table.layout.hash:
            raise PatchError("a part cannot follow a patch to another layout")
        has_frame = patch.sizes > 0 if held is None else (patch.sizes > 0) & held
        headers = patch.headers(threads, has_frame)
        needs_base = ~has_frame | (headers[:, 0] >= frames.Method.XOR)
        if layout.hash != self.table.layout.hash:
            known = {**self._aliases, **dict(zip(self.table.layout.blocks, before, strict=True))}
            if not all(block in known for block in itertools.compress(layout.blocks, needs_base)):
                raise PatchError("the patch is malformed: it needs a block that its base lacks")
            before = Hashes.of(known.get(block, UNKNOWN) for block in layout.blocks)
        table = BlockTable(layout, before.copy())
        table.hashes.words.view(np.uint8)[has_frame] = headers[has_frame, 1:]
        table = table.cut_to(held, patch.index.result)  # a part has only the signed frames to go by
        if table.version != patch.index.result:
            raise PatchError("the patch is malformed: it does not give the version that it names")
        self.hops.append(Hop(patch, before, table, needs_base))
        self.table, self._version, self._aliases = table, table.version, {}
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
    methods, has_frame = patch.headers(threads)[:, 0], patch.sizes > 0
    framed = dict(zip(layout.blocks, has_frame.tolist(), strict=True))
    changed = set(itertools.compress(layout.blocks, methods >= frames.Method.XOR))
    readable = {*with_aliases(base.layout, patch.index.base_ties).blocks, *base.layout.blocks}
    unread = [
        block for block in base.layout.blocks if block not in changed and framed.get(block, True)
    ]
    kept = [block for block, is_framed in framed.items() if not is_framed and block in readable]
    found = ordered_map(lambda block: digest(base.read(block)), unread + kept, threads)
    hashes = dict.fromkeys(readable, UNKNOWN) | dict(zip(unread + kept, found, strict=True))
    known = BlockTable(base.layout, Hashes.of(map(hashes.__getitem__, base.layout.blocks)))
    chain = Chain(known, patch.index.base, hashes)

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
        wanted = [block for block, is_framed in framed.items() if is_framed or with_unchanged]
        yield from ordered_map(decode, wanted, threads)
    except (BadFrameError, PatchError) as error:
        raise _blame(base, patch, getattr(error, "cause", error)) from None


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
