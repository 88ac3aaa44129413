"""From what each rank says that it holds: the layout, each block's owner, and who sends what."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import BLOCK_BYTES, Layout
from pulsecast.node.tensors.distributed.chunks import Chunk, tile
from pulsecast.node.tensors.distributed.ranks import Ranks
from pulsecast.node.tensors.distributed.shards import Holding
from pulsecast.node.tensors.read.casting import Cast
from pulsecast.node.tensors.regions import Region

NEARLY_MOST = 0.5  # of the most that any rank holds of a block; among those, the least busy owns it


class Overlap(NamedTuple):
    """The range of one region that lies in one block. All is counted in lanes."""

    block: int
    region: Region
    start: int  # in the region
    length: int
    shift: int  # from a place in the tensor to the same in the block


class _Part(NamedTuple):
    """A chunk of a tensor, and the ranks that each have all of it."""

    given: Chunk
    region: Region
    holders: list[int]
    bounds: list[int]  # the range of the chunk in each of the tensor's blocks


class Plan:
    """How one set of shards becomes blocks. Every rank makes the same, or raises the same error."""

    def __init__(self, ranks: Ranks, holdings: Sequence[Sequence[Holding]]) -> None:
        self._ranks = ranks
        by_name: dict[str, dict[int, Holding]] = defaultdict(dict)
        for rank, held in enumerate(holdings):
            for holding in held:
                by_name[holding.spec.name][rank] = holding
        for name, held_by in by_name.items():
            self._check(name, held_by)
        by_name = {name: held_by for name, held_by in by_name.items() if not _is_alias(held_by)}
        firsts = [next(iter(held_by.values())) for held_by in by_name.values()]
        is_quantised = Cast.has_quantised(holding.spec for holding in firsts)
        self.layout = Layout(h.spec._replace(dtype=h.dtypes[is_quantised]) for h in firsts)
        self.owners = np.zeros(len(self.layout.blocks), np.int64)
        # The pieces of each chunk that this rank reads, and the chunks that several ranks hold.
        self.pieces = defaultdict[tuple[str, Chunk], list[Overlap]](list)
        self.copies = defaultdict[tuple[int, ...], list[tuple[str, Chunk]]](list)
        self._cut({n: self._parts(n, held_by) for n, held_by in by_name.items()})

    @cached_property
    def owned(self) -> list[NDArray[np.int64]]:
        """Each rank's blocks."""
        return [np.flatnonzero(self.owners == rank) for rank in range(self._ranks.count)]

    def _check(self, name: str, held_by: dict[int, Holding]) -> None:
        ranks = self._ranks
        kinds = {rank: f"{h.spec.dtype} {h.spec.shape}" for rank, h in held_by.items()}
        require_agreement(ranks, f"tensor {name!r}", kinds)
        require_agreement(ranks, f"the cast of {name!r}", {r: h.dtypes for r, h in held_by.items()})
        first = next(iter(held_by.values()))
        wanted = ranks.members if first.is_gathered else first.peers
        if lacking := [r for r, m in enumerate(ranks.members) if m in wanted and r not in held_by]:
            raise CheckpointError(
                f"tensor {name!r} was given by {ranks.name([*held_by])}, but not by "
                f"{ranks.name(lacking)}; every rank of its mesh must give it"
            )

    def _parts(self, name: str, held_by: dict[int, Holding]) -> list[_Part]:
        size, dtype = self.layout.sizes[name], DTYPES[self.layout.tensors[name].dtype]
        holders: dict[Chunk, list[int]] = defaultdict(list)
        for rank, holding in held_by.items():
            for chunk in holding.chunks:
                holders[chunk] += [] if rank in holders[chunk][-1:] else [rank]
        for chunk, those in holders.items():
            if len(those) > 1 and size:
                self.copies[tuple(those)].append((name, chunk))
        if size and not (holders and tile([*holders])):
            raise CheckpointError(
                f"the parts of tensor {name!r} on {self._ranks.name([*held_by])} overlap, or leave "
                "some of it out; check their offsets, and that the group has every rank"
            )
        edges = np.array([*range(0, size, BLOCK_BYTES), size], np.int64) // dtype.lane_bytes
        chunks = {
            chunk: chunk.region(max(dtype.bits // 8 // dtype.lane_bytes, 1)) for chunk in holders
        }
        return [
            _Part(chunk, lanes, holders[chunk], lanes.count_below(edges).tolist())
            for chunk, lanes in chunks.items()
            if size
        ]

    def _cut(self, parts: dict[str, list[_Part]]) -> None:
        loads: NDArray[np.int64] = np.zeros(self._ranks.count, np.int64)
        for index, block in enumerate(self.layout.blocks):
            width, offset, found = DTYPES[block.dtype].lane_bytes, 0, []
            held = np.zeros_like(loads)
            for name, start, size in block.spans:
                for part in parts[name]:
                    first, last = part.bounds[start // BLOCK_BYTES : start // BLOCK_BYTES + 2]
                    if last > first:
                        held[part.holders] += last - first
                        found.append((name, part, first, last - first, (offset - start) // width))
                offset += size
            owner = int(np.argmin(np.where(held >= NEARLY_MOST * held.max(), loads, 1 << 62)))
            loads[owner] += block.size_bytes
            self.owners[index] = owner
            for name, part, *where in found:
                holders = part.holders
                if self._ranks.rank == (
                    owner if owner in holders else holders[index % len(holders)]
                ):
                    self.pieces[name, part.given].append(Overlap(index, part.region, *where))


def require_agreement(
    ranks: Ranks,
    what: str,
    values: Mapping[int, Hashable],
    advice: str = "",
) -> None:
    """Raises `CheckpointError`, saying which ranks have which value, unless all have the same."""
    having: dict[Hashable, list[int]] = defaultdict(list)
    for rank, value in values.items():
        having[value].append(rank)
    if len(having) > 1:
        sides = (f"{value} on {ranks.name(those)}" for value, those in having.items())
        raise CheckpointError(f"the ranks disagree on {what}: {'; '.join([*sides][:4])}{advice}")


def _is_alias(held_by: dict[int, Holding]) -> bool:
    """A rank with no part of a tensor cannot tell, and a tie that only some ranks have is none."""
    names = {holding.same_as for holding in held_by.values() if holding.chunks}
    return len(names) == 1 and None not in names
