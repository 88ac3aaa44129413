"""The weights of one block that differ between two versions.

Importing this imports numba, which takes a while, so others do it only once they need it.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.kernels import sparse
from pulsecast.codec.model.dtypes import DType
from pulsecast.codec.model.layout import BLOCK_BYTES, Block
from pulsecast.codec.model.table import Bytes

ALWAYS_LISTED = 4096  # changes; a block with no more than this is never called crowded

_per_thread = threading.local()


class Changes(NamedTuple):
    """Places in a block, with the lane values to put there and the old. They are never altered."""

    positions: NDArray[np.uint32]
    values: NDArray[Any]
    old_values: NDArray[Any]

    @property
    def size_bytes(self) -> int:
        return self.positions.nbytes + 2 * self.values.nbytes

    def reverse(self) -> "Changes":
        return Changes(self.positions, self.old_values, self.values)

    def write_to(self, block: Bytes) -> bool:
        """Returns whether the block had the old values."""
        return sparse.scatter(block.view(self.values.dtype), *self)

    def write_among(self, block: Block, addresses: Sequence[int]) -> bool:
        """The same where the spans are at these addresses, which the caller keeps alive."""
        sizes = np.array([span.size_bytes for span in block.spans], np.int64)
        return sparse.scatter_among(np.array(addresses, np.int64), sizes, *self)


def between(old: Bytes, new: Bytes, dtype: DType) -> Changes | None:
    """The changes in ascending order, or None if listing them would take more than the block."""
    if not hasattr(_per_thread, "room"):  # mostly untouched, so it costs little real memory
        _per_thread.room = np.empty(3 * (BLOCK_BYTES // 6), np.uint32)
    most = max(len(old) // (4 + 2 * dtype.lane_bytes), ALWAYS_LISTED)
    fits, *found = sparse.compare(
        lanes(old, dtype), lanes(new, dtype), _per_thread.room[: 3 * most]
    )
    return Changes(*found) if fits else None


def lanes(block: Bytes, dtype: DType) -> NDArray[Any]:
    """Read-only and aligned whatever came in, so that each kernel is compiled once per width."""
    found = block.view(f"u{dtype.lane_bytes}")
    if not found.flags.aligned:
        found = found.copy()
    found.flags.writeable = False
    return found
