"""Kernels of a keyed checksum that is linear in the weights.

Signed lanes lie in rows. Each is multiplied by its column's key, and each row's sum by a
multiplier of that row's own. All of it wraps at 64 bits.
"""

from typing import Any

import numpy as np

from pulsecast.codec.kernels.jit import inlined, kernel, prefetch, signed, unsigned
from pulsecast.codec.kernels.scan import Array

SEED = 0x2545F4914F6CDD1D  # any will do
ROW_BITS = 12  # so that the keys stay in the nearest cache
ROW = 1 << ROW_BITS
RUN, AHEAD_BYTES = 256, 8192  # without prefetching, the sums and the memory wait for each other


def multiplier(row: Any) -> Any:
    """Odd, and well mixed. It takes a torch tensor of int64 too. The constants are SplitMix64's."""
    mixed = (row + SEED) * -0x61C8864680B583EB
    mixed = (mixed ^ (mixed >> 30)) * -0x40A7B892E31B1A47
    mixed = (mixed ^ (mixed >> 27)) * -0x6B2FB644ECCEEE15
    return (mixed ^ (mixed >> 31)) | 1


_multiplier = kernel(multiplier)  # LLVM inlines it; numba gets it wrong two levels down


@kernel
def of_lanes(lanes: Array, keys: Array) -> int:
    total = np.int64(0)
    for row in range((len(lanes) + ROW - 1) // ROW):
        found = 0
        for start in range(row * ROW, min((row + 1) * ROW, len(lanes)), RUN):
            for ahead in range(0, RUN * lanes.itemsize, 64):
                prefetch(lanes, start + (AHEAD_BYTES + ahead) // lanes.itemsize)
            part, some_keys = lanes[start : start + RUN], keys[start & ROW - 1 :]
            for at in range(len(part)):
                found += signed(part[unsigned(at)]) * signed(some_keys[unsigned(at)])
        total += found * _multiplier(row)
    return signed(total)


@inlined
def of_change(place: int, value: int, old: int, keys: Array) -> int:
    """What one change adds to the checksum."""
    step = (signed(value) - signed(old)) * signed(keys[unsigned(place & ROW - 1)])
    return step * _multiplier(place >> ROW_BITS)  # type: ignore[no-any-return]
