"""Several patches in a row, applied block by block so that the result is written once."""

from typing import NamedTuple

from pulsecast.codec.errors import PatchError
from pulsecast.codec.model.layout import Block
from pulsecast.codec.model.table import BlockTable
from pulsecast.codec.patch import frames
from pulsecast.codec.patch.container import Patch


class Link(NamedTuple):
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

    def __init__(self, base: BlockTable) -> None:
        self.tables = [base]
        self.links: dict[Block, list[Link]] = {block: [] for block in base.layout.blocks}

    @property
    def table(self) -> BlockTable:
        return self.tables[-1]

    def remaining(self, block: Block, held: bytes | None) -> list[Link] | None:
        """The frames to apply to a copy of `block` whose hash is `held`; None if none can help."""
        links = self.links[block]
        for position in reversed(range(len(links))):
            if links[position].result == held:
                return links[position + 1 :]
        if links and not links[0].needs_base:
            return links
        base = self.tables[0]
        index = base.layout.block_index.get(block)
        return links if index is not None and base.hashes[index] == held else None

    def extend(self, patch: Patch) -> None:
        base = self.table
        if patch.index.base != base.version:
            raise PatchError("the patch does not follow from the version before it")
        layout = patch.result_layout(base.layout)
        hashes, links = [], {}
        sources = layout.sources_in(base.layout)
        for index, (block, source) in enumerate(zip(layout.blocks, sources, strict=True)):
            header = patch.frame_header(index)
            whole = header is not None and not frames.method_of(header).needs_base
            if source is None and not whole:
                raise PatchError("the patch is malformed: it needs a block that its base lacks")
            links[block] = [] if whole else self.links[block]
            if header is not None:
                hashes.append(frames.result_hash(header))
                links[block].append(Link(patch, len(self.tables) - 1, index, hashes[-1], not whole))
            elif source is not None:
                hashes.append(base.hashes[source])
        table = BlockTable(layout, hashes)
        if table.version != patch.index.result:
            raise PatchError("the patch is malformed: it does not give the version that it names")
        self.tables.append(table)
        self.links = links
