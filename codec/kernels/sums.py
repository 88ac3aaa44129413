"""Kernels of a keyed checksum that is linear in the weights.

Signed lanes lie in rows. Each is multiplied by its column's key, and each row's sum by a
multiplier of that row's own. All of it wraps at 64 bits.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from pulsecast.codec.kernels.jit import inlined, kernel, prefetch, signed, unsigned
from pulsecast.codec.kernels.scan import Array

ROW_BITS = 12  # so that the keys stay in the nearest cache
ROW = 1 << ROW_BITS
RUN, AHEAD_BYTES = 256, 8192  # without prefetching, the sums and the memory wait for each other


def multiplier(row: Any, seed: int) -> Any:
    """Odd, and well mixed. It takes a torch tensor of int64 too. The constants are SplitMix64's."""
    mixed = (row + seed) * -0x61C8864680B583EB
    mixed = (mixed ^ (mixed >> 30)) * -0x40A7B892E31B1A47
    mixed = (mixed ^ (mixed >> 27)) * -0x6B2FB644ECCEEE15
    return (mixed ^ (mixed >> 31)) | 1


_multiplier = inlined(multiplier)


@kernel
def of_lanes(lanes: Array, keys: Array, seed: int) -> int:
    total = np.int64(0)
    for row in range((len(lanes) + ROW - 1) // ROW):
        found = 0
        for start in range(row * ROW, min((row + 1) * ROW, len(lanes)), RUN):
            for ahead in range(0, RUN * lanes.itemsize, 64):
                prefetch(lanes, start + (AHEAD_BYTES + ahead) // lanes.itemsize)
            part, some_keys = lanes[start : start + RUN], keys[start & ROW - 1 :]
            for at in range(len(part)):
                found += signed(part[unsigned(at)]) * signed(some_keys[unsigned(at)])
        total += found * _multiplier(row, seed)
    return signed(total)


@kernel
def of_changes(places: Array, values: Array, olds: Array, keys: Array, seed: int) -> int:
    """What these changes add to the checksum."""
    total = 0
    for index in range(len(places)):
        place = signed(places[index])
        step = (signed(values[index]) - signed(olds[index])) * signed(keys[place & ROW - 1])
        total += step * _multiplier(place >> ROW_BITS, seed)
    return total


def warm_up(widths: Iterable[int]) -> None:
    """Load or compile the kernels for lanes of these many bytes."""
    for width in widths:
        lanes, keys = np.zeros(1, f"i{width}"), np.ones(ROW, np.int32)
        for places in (np.int64, np.uint32):
            of_changes(np.zeros(1, places), lanes, lanes, keys, 0)
        lanes.flags.writeable = False
        of_lanes(lanes, keys, 0)
