"""Several patches in a row, applied block by block so that the result is written once."""

from collections.abc import Sequence
from typing import NamedTuple

from pulsecast.codec import frames
from pulsecast.codec.errors import PatchError
from pulsecast.codec.layout import Block
from pulsecast.codec.patch import Patch
from pulsecast.codec.table import BlockTable, Bytes


class Link(NamedTuple):
    """One frame on a block's way from the base to the result."""

    patch: Patch
    block_index: int
    result: bytes


class Chain:
    """Every version's table and every block's frames, worked out from frame headers alone."""

    def __init__(self, base: BlockTable, patches: Sequence[Patch]) -> None:
        self.tables = [base]
        self.links: dict[Block, list[Link]] = {block: [] for block in base.layout.blocks}
        for patch in patches:
            self._extend(patch)

    @property
    def table(self) -> BlockTable:
        return self.tables[-1]

    def remaining(self, block: Block, held: bytes | None) -> list[Link] | None:
        """The frames to apply to a copy of `block` whose hash is `held`; None if none can help."""
        links = self.links[block]
        for position in reversed(range(len(links))):
            if links[position].result == held:
                return links[position + 1 :]
        if links and not frames.method_of(_header(links[0])).needs_base:
            return links
        base = self.tables[0]
        index = base.layout.block_index.get(block)
        return links if index is not None and base.hashes[index] == held else None

    def _extend(self, patch: Patch) -> None:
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
                links[block].append(Link(patch, index, hashes[-1]))
            elif source is not None:
                hashes.append(base.hashes[source])
        table = BlockTable(layout, hashes)
        if table.version != patch.index.result:
            raise PatchError("the patch is malformed: it does not give the version that it names")
        self.tables.append(table)
        self.links = links


def needs_base(links: Sequence[Link]) -> bool:
    return not links or frames.method_of(_header(links[0])).needs_base


def roll_forward(block: Block, data: Bytes | None, links: Sequence[Link]) -> frames.Decoded:
    """Apply `links`, of which there is at least one, checking the result of each."""
    for link in links:
        decoded = frames.decode(link.patch.frame(link.block_index) or b"", block, data)
        data = decoded.data
    return decoded if len(links) == 1 else decoded._replace(changes=None)


def _header(link: Link) -> bytes:
    return link.patch.frame_header(link.block_index) or b""
