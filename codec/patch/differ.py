"""Making a patch from two versions."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from pulsecast.codec.errors import DamagedBlockError
from pulsecast.codec.files.listing import Listing, describes_shards
from pulsecast.codec.model.arrays import with_aliases
from pulsecast.codec.model.layout import Block
from pulsecast.codec.model.table import BlockTable, Weights, digest
from pulsecast.codec.parallel import ordered_map
from pulsecast.codec.patch import frames
from pulsecast.codec.patch.container import Index, PatchWriter
from pulsecast.codec.patch.host_copy import View


class Side(NamedTuple):
    """One of the two versions, with whatever is known of it besides its weights."""

    weights: Weights
    table: BlockTable | None = None  # saves hashing the old version again
    ties: Mapping[str, str] = {}
    listing: Listing | None = None


class Coded(NamedTuple):
    """One block of the new version."""

    result: bytes  # its hash
    frame: bytes | None  # None if it is as it was
    base: bytes | None = None  # the old block's hash, if that had to be worked out


def write_patch(
    old: Side, new: Side, write: Callable[[bytes], object], threads: int = 1
) -> BlockTable:
    """Write the smallest patch through `write`, and return the new version's table."""
    return assemble(old, new, encode_blocks(old, new.weights, threads), PatchWriter(write))


def encode_blocks(old: Side, new: Weights, threads: int, fast: bool = False) -> Iterator[Coded]:
    """Each block of `new`, in order. Neither version is changed."""
    base = old.weights.layout
    readable = with_aliases(base, old.ties).block_index | base.block_index
    known = dict(zip(base.blocks, old.table.hashes, strict=True)) if old.table else {}
    encode_change = frames.encode_fast if fast else frames.encode_change

    def encode(block: Block) -> Coded:
        after = new.read(block)
        result = digest(after)
        if block not in readable:
            return Coded(result, frames.encode_whole(block, after, result))
        if known.get(block) == result:
            return Coded(result, None)
        try:
            before = old.weights.read(block)
        except DamagedBlockError:  # a store that has rotted is healed by the next version
            return Coded(result, frames.encode_whole(block, after, result))
        name = known.get(block) or digest(before)
        frame = None if name == result else encode_change(block, before, after, result)
        return Coded(result, frame, name)

    return ordered_map(encode, new.layout.blocks, threads)


def encode_in_place(old: View, old_hash: bytes, new: Weights, index: int, fast: bool) -> Coded:
    """One block of `new`, which `old`'s host copy then holds."""
    host, block = old.host, old.layout.blocks[index]
    host.move_to(index, old)  # which it is already, unless an earlier try came to nothing
    changes, after = host.move_to(index, new), host.blocks[index]
    host.hashes[index] = result = digest(after) if changes else old_hash
    if result == old_hash:
        return Coded(result, None)
    if fast and not isinstance(changes, bool):
        return Coded(result, frames.encode_listed(block, changes, result))
    encode_change = frames.encode_fast if fast else frames.encode_change
    return Coded(result, encode_change(block, old.read(block), after, result))


def assemble(old: Side, new: Side, coded: Iterable[Coded], writer: PatchWriter) -> BlockTable:
    """Make a patch of blocks that were coded anywhere, and return the new version's table."""
    base, layout = old.weights.layout, new.weights.layout
    known = dict(zip(base.blocks, old.table.hashes, strict=True)) if old.table else {}
    hashes, read = [], set()
    for block, (result, frame, base_hash) in zip(layout.blocks, coded, strict=True):
        hashes.append(result)
        writer.add_frame(frame)
        if base_hash:
            known[block] = base_hash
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
