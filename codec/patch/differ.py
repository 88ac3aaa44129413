"""Making a patch from two versions."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from pulsecast.codec.errors import DamagedBlockError
from pulsecast.codec.files.listing import Listing, describes_shards
from pulsecast.codec.model.arrays import with_aliases
from pulsecast.codec.model.layout import Block
from pulsecast.codec.model.table import BlockTable, Weights, digest
from pulsecast.codec.parallel import ordered_map
from pulsecast.codec.patch import frames
from pulsecast.codec.patch.container import Index, PatchWriter


class Side(NamedTuple):
    """One of the two versions, with whatever is known of it besides its weights."""

    weights: Weights
    table: BlockTable | None = None  # saves hashing the old version again
    ties: Mapping[str, str] = {}
    listing: Listing | None = None


def write_patch(
    old: Side, new: Side, write: Callable[[bytes], object], threads: int = 1
) -> BlockTable:
    """Write the patch through `write`, and return the new version's table."""
    base, layout = old.weights.layout, new.weights.layout
    readable = with_aliases(base, old.ties).block_index | base.block_index
    known = dict(zip(base.blocks, old.table.hashes, strict=True)) if old.table else {}

    def encode(block: Block) -> tuple[bytes, bytes | None]:
        after = new.weights.read(block)
        result = digest(after)
        if block not in readable:
            return result, frames.encode_whole(block, after, result)
        if known.get(block) == result:
            return result, None
        try:
            before = old.weights.read(block)
        except DamagedBlockError:  # a store that has rotted is healed by the next version
            return result, frames.encode_whole(block, after, result)
        if block not in known:
            known[block] = digest(before)
            if known[block] == result:
                return result, None
        return result, frames.encode_change(block, before, after, result)

    writer = PatchWriter(write)
    hashes, read = [], set()
    encoded = ordered_map(encode, layout.blocks, threads)
    for block, (result, frame) in zip(layout.blocks, encoded, strict=True):
        hashes.append(result)
        writer.add_frame(frame)
        if frame is None or frames.method_of(frame).needs_base:
            read.add(block)
    base_hashes = [known.get(block) or digest(old.weights.read(block)) for block in base.blocks]
    unread = [h for block, h in zip(base.blocks, base_hashes, strict=True) if block not in read]
    table = BlockTable(layout, hashes)
    index = Index(
        base=BlockTable(base, base_hashes).version,
        result=table.version,
        base_layout=base.hash,
        unread=digest(b"".join(unread)),
        model_bytes=layout.size_bytes,
        frames=writer.frames,
        layout=None if layout.hash == base.hash else layout.encoded,
        base_ties=dict(old.ties),
        ties=dict(new.ties),
        files=new.listing.entries if new.listing else None,
    )
    writer.finish(index, _blobs_to_send(old.listing, new.listing))
    return table


def _blobs_to_send(old: Listing | None, new: Listing | None) -> dict[bytes, bytes]:
    """Changed side files, and always the headers: the receiver's base may be sharded otherwise."""
    if new is None:
        return {}
    held = old.blobs if old else {}
    wanted = [e.blob for e in new.entries if e.blob not in held or describes_shards(e.name)]
    return {blob: new.blobs[blob] for blob in wanted}
