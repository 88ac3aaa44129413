"""Making a patch from two versions."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from pulsecast.codec.errors import CheckpointError, DamagedBlockError
from pulsecast.codec.files.listing import Listing, describes_shards
from pulsecast.codec.model.arrays import with_aliases
from pulsecast.codec.model.layout import Block, Numbers
from pulsecast.codec.model.table import (
    BlockTable,
    Bytes,
    Hashes,
    InRuns,
    Run,
    Weights,
    digest,
    digests,
)
from pulsecast.codec.parallel import ordered_map
from pulsecast.codec.patch import frames
from pulsecast.codec.patch.coded import Coded, Frames, checked_frames
from pulsecast.codec.patch.container import Index, PatchWriter
from pulsecast.codec.patch.host_copy import View

Encode: TypeAlias = Callable[
    [Block, Bytes, Bytes, bytes], bytes
]  # old, new and its hash to a frame


class Side(NamedTuple):
    """One of the two versions, with whatever is known of it besides its weights."""

    weights: Weights
    table: BlockTable | None = None  # saves hashing the old version again
    ties: Mapping[str, str] = {}
    listing: Listing | None = None


def write_patch(
    old: Side, new: Side, write: Callable[[bytes], object], threads: int = 1
) -> BlockTable:
    """Write the smallest patch through `write`, and return the new version's table."""
    coded = encode_blocks(old, new.weights, threads, frames.encode_change)
    return assemble(old, new, coded, PatchWriter(write, len(new.weights.layout.blocks)))


def encode_blocks(old: Side, new: Weights, threads: int, encode_change: Encode) -> Iterator[Coded]:
    """Each block of `new`, in order. Neither version is changed."""
    base = old.weights.layout
    readable = with_aliases(base, old.ties).block_index | base.block_index
    known = dict(zip(base.blocks, old.table.hashes, strict=True)) if old.table else {}

    def encode(block: Block) -> Coded:
        after = new.read(block)
        result = digest(after)
        if block not in readable:
            return Coded.one(result, frames.encode_whole(block, after, result))
        if known.get(block) == result:
            return Coded.one(result)
        try:
            before = old.weights.read(block)
        except DamagedBlockError:  # a store that has rotted is healed by the next version
            return Coded.one(result, frames.encode_whole(block, after, result))
        name = known.get(block) or digest(before)
        frame = b"" if name == result else encode_change(block, before, after, result)
        return Coded.one(result, frame, name)

    return ordered_map(encode, new.layout.blocks, threads)


def encode_in_place(
    old: View, old_hashes: Hashes, new: Weights, blocks: Numbers, is_fast: bool
) -> Coded:
    """An ascending run of the blocks of `new`, which `old`'s host copy then holds.

    `old_hashes` are those of just these blocks.
    """
    host, layout, results, parts = old.host, old.layout, old_hashes.copy(), []
    host.move_to(blocks, old)  # which they are already, unless an earlier try came to nothing
    found, crowded = host.changes_to(blocks, new)
    for changes in found:
        own, slots = changes.blocks, blocks.searchsorted(changes.blocks)
        made = checked_frames(changes, host.addresses[own], layout.kinds[own], is_fast)
        parts.append(Frames(slots, *made))
        host.write(changes, host.own(new))
        hashes = digests(map(host.blocks.__getitem__, own.tolist()))
        results.words[slots] = hashes.words
    for index in crowded:
        block, slot = layout.blocks[index], int(blocks.searchsorted(index))
        results[slot] = digest(data := new.read(block))
        frame = frames.encode_for_nodes(block, host.blocks[index], data, results[slot], is_fast)
        parts.append(Frames.one(slot, frame))
        host.replace(index, data, besides=host.own(new))
    host.hashes.words[blocks] = results.words
    return Coded.merged(results, parts, results.differ_from(old_hashes))


def encode_files(
    old: InRuns, table: BlockTable, new: InRuns, blocks: Numbers, is_fast: bool
) -> Coded:
    """An ascending run of the blocks of `new`. `old` should have those of `table`, or some rot."""
    from pulsecast.codec.patch.changes import compare_all

    layout, old_hashes, parts = table.layout, table.hashes.at(blocks), []
    results = digests((after := Run.read(new, blocks)).views)
    slots = results.differ_from(old_hashes).nonzero()[0]
    if not len(slots):
        return Coded.merged(results, [])
    try:
        before = Run.read(old, changed := blocks[slots])
    except (CheckpointError, OSError):
        before = Run(layout, changed, np.zeros(layout.block_sizes[changed].sum(), np.uint8))
    is_sound, is_left = before.matches(old_hashes.at(slots)), np.ones(len(slots), bool)
    here, kinds, own = before.addresses, before.kinds, is_sound.nonzero()[0]
    for found in compare_all(own, here[own], after.addresses[slots[own]], kinds[own])[0]:
        own, is_left[found.blocks] = found.blocks, False
        parts.append(Frames(slots[own], *checked_frames(found, here[own], kinds[own], is_fast)))
    for at in is_left.nonzero()[0].tolist():  # which are crowded, or have rotted
        slot = int(slots[at])
        block, data, result = layout.blocks[blocks[slot]], after.views[slot], results[slot]
        if is_sound[at]:
            frame = frames.encode_for_nodes(block, before.views[at], data, result, is_fast)
        else:
            frame = frames.encode_whole(block, data, result)
        parts.append(Frames.one(slot, frame))
    return Coded.merged(results, parts)


def assemble(old: Side, new: Side, coded: Iterable[Coded], writer: PatchWriter) -> BlockTable:
    """Make a patch of blocks that were coded anywhere, and return the new version's table."""
    base, layout, done = old.weights.layout, new.weights.layout, 0
    hashes, is_read = Hashes.unknown(len(layout.blocks)), np.ones(len(layout.blocks), bool)
    known: dict[Block, bytes] = {}
    for run in coded:
        own, has_frame = slice(done, done + len(run.sizes)), run.sizes > 0
        hashes.words[own] = run.results.words
        methods = run.data[(run.sizes.cumsum() - run.sizes)[has_frame]]
        is_read[own][has_frame] = methods >= frames.Method.XOR
        writer.add(run)
        if run.base:
            known[layout.blocks[done]] = run.base
        done = own.stop
    assert done == len(hashes)
    before = old.table or BlockTable(
        base, Hashes.of(known.get(b) or digest(old.weights.read(b)) for b in base.blocks)
    )
    if layout.hash != base.hash:
        read = set(itertools.compress(layout.blocks, is_read))
        is_read = np.array([block in read for block in base.blocks], bool)
    table = BlockTable(layout, hashes)
    index = Index(
        base=before.version,
        result=table.version,
        base_layout=base.hash,
        unread=digest(before.hashes.words[~is_read].tobytes()),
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
