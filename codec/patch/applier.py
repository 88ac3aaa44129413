"""Decoding a patch against a base, block by block, without changing the base.

Only results are hashed: if every frame gives the block it names and the table of all results
gives the version that the patch names, the base was right. That saves a pass over the model.
"""

from collections.abc import Iterator

from pulsecast.codec.errors import CodecError, PatchError, WrongBaseError
from pulsecast.codec.model.arrays import with_aliases
from pulsecast.codec.model.layout import Block, Layout
from pulsecast.codec.model.table import BlockTable, Weights, digest
from pulsecast.codec.parallel import ordered_map
from pulsecast.codec.patch import frames
from pulsecast.codec.patch.container import Patch


def layout_after(base: Weights, patch: Patch) -> Layout:
    if base.layout.hash != patch.index.base_layout:
        raise _blame(base, patch)
    return patch.result_layout(base.layout)


def decode_blocks(
    base: Weights, patch: Patch, threads: int = 1
) -> Iterator[tuple[Block, frames.Decoded, bool]]:
    """Each block of the result, and whether the patch changed it.

    Nothing that was yielded may be trusted until the iterator has ended without an error.
    """
    layout = layout_after(base, patch)
    readable = with_aliases(base.layout, patch.index.base_ties).block_index
    readable = readable | base.layout.block_index

    def decode(index: int) -> tuple[frames.Decoded, bytes, bool]:
        block, frame = layout.blocks[index], patch.frame(index)
        needs_base = frame is None or frames.method_of(frame).needs_base
        old = base.read(block) if needs_base and block in readable else None
        if frame is not None:
            return frames.decode(frame, block, old), frames.result_hash(frame), needs_base
        if old is None:
            raise PatchError("the patch is malformed: it keeps a block that its base lacks")
        return frames.Decoded(old, None), digest(old), True

    hashes, read = [], set()
    try:
        results = ordered_map(decode, range(len(layout.blocks)), threads)
        for index, (decoded, result, used_base) in enumerate(results):
            hashes.append(result)
            if used_base:
                read.add(layout.blocks[index])
            yield layout.blocks[index], decoded, patch.spans[index] is not None
    except WrongBaseError:
        raise _blame(base, patch) from None
    unread = [digest(base.read(block)) for block in base.layout.blocks if block not in read]
    if (
        BlockTable(layout, hashes).version != patch.index.result
        or digest(b"".join(unread)) != patch.index.unread
    ):
        raise _blame(base, patch)


def _blame(base: Weights, patch: Patch) -> CodecError:
    version = BlockTable.of(base).version
    if version == patch.index.base:
        return PatchError("the patch is malformed: it does not give the version that it names")
    if version == patch.index.result:
        return WrongBaseError("wrong base: the patch has already been applied to these weights")
    other = "" if base.layout.hash == patch.index.base_layout else ", with other tensors"
    return WrongBaseError(
        f"wrong base: the patch is for version {patch.index.base.hex()[:12]}, "
        f"but these weights are {version.hex()[:12]}{other}"
    )
