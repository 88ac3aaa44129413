"""The weights of some blocks that differ between two versions, in flat arrays.

Importing this imports numba, which takes a while, so others do it only once they need it.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.kernels import sparse
from pulsecast.codec.model.arrays import address_of
from pulsecast.codec.model.layout import Block, Numbers
from pulsecast.codec.model.table import Bytes

ALWAYS_LISTED = 4096  # changes; a block with no more than this is never called crowded
LANES = {width: np.empty(0, f"u{width}") for width in (1, 2, 4)}  # which tell kernels the type

_per_thread = threading.local()


class Changes(NamedTuple):
    """Places in blocks whose lanes have one width, with their new values and their old.

    No block comes twice, and each one's positions ascend. They are never altered.
    """

    blocks: Numbers
    bounds: Numbers  # of each block's changes in the arrays below
    positions: NDArray[np.uint32]
    values: NDArray[Any]
    old_values: NDArray[Any]

    @classmethod
    def counted(cls, blocks: Numbers, counts: Numbers, *columns: NDArray[Any]) -> "Changes":
        bounds = np.zeros(len(counts) + 1, np.int64)
        np.add.accumulate(counts, out=bounds[1:])
        return cls(blocks, bounds, *columns)

    @classmethod
    def joined(cls, parts: Sequence["Changes"]) -> "Changes":
        if len(parts) == 1:
            return parts[0]
        columns = zip(*((part.blocks, part.counts, *part[2:]) for part in parts), strict=True)
        return cls.counted(*map(np.concatenate, columns))

    @property
    def counts(self) -> Numbers:
        return self.bounds[1:] - self.bounds[:-1]

    @property
    def size_bytes(self) -> int:
        return 16 * len(self.blocks) + self.positions.nbytes + 2 * self.values.nbytes

    def reverse(self) -> "Changes":
        return Changes(self.blocks, self.bounds, self.positions, self.old_values, self.values)

    def only(self, wanted: NDArray[np.bool_]) -> "Changes":
        """Those of some of its blocks."""
        entries = wanted.nonzero()[0]
        if len(entries) == len(self.blocks):
            return self
        starts, counts = self.bounds[entries], self.counts[entries]
        if len(entries) and entries[-1] - entries[0] < len(entries):  # one stretch, so no copy
            chosen: Any = slice(starts[0], starts[-1] + counts[-1])
        else:
            chosen = sparse.ranges(starts, counts)
        return Changes.counted(self.blocks[entries], counts, *(each[chosen] for each in self[2:]))

    def write_at(self, addresses: Numbers) -> None:
        """Its blocks are at these addresses, in its own order. The caller keeps them alive."""
        sparse.scatter(addresses, self.bounds, self.positions, self.values)

    def write_to(self, block: Bytes) -> None:
        """For the changes of one block."""
        self.write_at(np.array([address_of(block)] * len(self.blocks), np.int64))

    def write_among(self, block: Block, addresses: Sequence[int]) -> None:
        """The same where the block's spans are at these addresses."""
        sizes = np.array([span.size_bytes for span in block.spans], np.int64)
        sparse.scatter_among(np.array(addresses, np.int64), sizes, self.positions, self.values)


def compare(
    blocks: Numbers, olds: Numbers, news: Numbers, lengths: Numbers, width: int, spare: int = 0
) -> tuple[Changes, NDArray[np.bool_]]:
    """The changes between blocks at these addresses, which have so many lanes of that width.

    Also says which blocks are *crowded*, and so left out: listing their changes would take more
    than the block, and they have more than `spare`.
    """
    limits = np.maximum(lengths * width // (4 + 2 * width), max(ALWAYS_LISTED, spare))
    needed = 3 * int(np.minimum(limits, lengths).sum())
    if len(getattr(_per_thread, "room", ())) < needed:  # mostly untouched, so it costs little
        _per_thread.room = np.empty(needed, np.uint32)
    room = _per_thread.room[:needed]
    counts, *columns = sparse.compare(olds, news, lengths, limits, room, LANES[width])
    has_some = counts > 0
    return Changes.counted(blocks[has_some], counts[has_some], *columns), counts < 0


def compare_all(
    blocks: Numbers, olds: Numbers, news: Numbers, kinds: Numbers
) -> tuple[list[Changes], NDArray[np.bool_]]:
    """`compare` for blocks of any widths, with these rows of `Layout.kinds`."""
    found, is_crowded = [], np.zeros(len(blocks), bool)
    for width in set(kinds[:, 1].tolist()):
        own = kinds[:, 1] == width
        changes, is_crowded[own] = compare(blocks[own], olds[own], news[own], kinds[own, 0], width)
        found += [changes] * bool(len(changes.blocks))
    return found, is_crowded


def between(old: Bytes, new: Bytes, width: int, index: int = 0, spare: int = 0) -> Changes | None:
    """`compare` for the one block with that index. None if it is crowded."""
    given = np.array([[index], [address_of(old)], [address_of(new)], [len(old) // width]])
    assert len(old) == len(new) and old.flags.c_contiguous and new.flags.c_contiguous
    found, is_crowded = compare(given[0], given[1], given[2], given[3], width, spare)
    return None if is_crowded[0] else found


def of_one(positions: NDArray[np.uint32], values: NDArray[Any], old: Bytes) -> Changes:
    """The changes that put these values into one block."""
    columns = positions, values, old.view(values.dtype).take(positions)
    return Changes(np.zeros(1, np.int64), np.array([0, len(positions)]), *columns)
