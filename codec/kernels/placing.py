"""Kernels that take changes to the parts of a live model, and keep each part's checksum.

A part is a region of one tensor, with a row in a table. Its changes are those of its blocks that
fall in that region. `starts` and `members` list the parts that each block has.
"""

from collections.abc import Iterable

import numpy as np

from pulsecast.codec.kernels import sums
from pulsecast.codec.kernels.jit import inlined, kernel, lanes_at, prefetch, signed, unsigned
from pulsecast.codec.kernels.scan import Array

# The columns of the table. The address is 0 on a device. Lanes are counted as if the model's blocks
# were all full, and `dimensions` has a row for the size and stride of each of a region's axes.
ADDRESS, VOLUME, WIDTH, FIRST_LANE, EXTENT, FIRST_AXIS, AXES = range(7)
UNCHECKED, SOUND, STRAYED, LEFT_OUT = range(4)  # a part's state
AHEAD = 16  # changes; the part is in the last level of the cache by then


@inlined
def _own(row: Array, dimensions: Array, place: int) -> int:
    """The flat index in a region of a place within its extent, or -1 if that is not in it."""
    own, is_inside = 0, True
    for axis in range(row[FIRST_AXIS], row[FIRST_AXIS] + row[AXES]):
        size, stride = dimensions[unsigned(axis), 0], dimensions[unsigned(axis), 1]
        index = place if stride == 1 else signed(unsigned(place) // unsigned(stride))
        place, own, is_inside = (
            place - index * stride,
            own * size + index,
            is_inside & (index < size),
        )
    return own if is_inside and place == 0 else -1


@inlined
def _window(row: Array, first_lane: int, positions: Array) -> tuple[int, int, int]:
    """The range of a block's changes that is within a part's extent, and the shift to places."""
    shift = first_lane - row[FIRST_LANE]
    return (
        np.searchsorted(positions, -shift),
        np.searchsorted(positions, row[EXTENT] - shift),
        shift,
    )


@kernel
def sum_parts(table: Array, parts: Array, keys: Array, like: Array, found: Array) -> None:
    """Put the checksum of each of these parts into `found`, if its lanes are as `like`'s."""
    for part in parts:
        if table[part, WIDTH] == like.itemsize:
            lanes = lanes_at(table[part, ADDRESS], table[part, VOLUME], like)
            found[part] = sums.of_lanes(lanes, keys)


@kernel
def sweep(
    where: tuple[Array, Array, Array, Array],
    changes: tuple[Array, Array, Array, Array, Array],
    block_lanes: int,
    chosen: tuple[int, int],
    states: Array,
    expected: Array,
    keys: Array,
) -> None:
    """Write changes into a range of parts on the host, each of which is checked first.

    The check pulls the part into the cache, where the changes then find it.
    """
    table, dimensions, starts, members = where
    blocks, bounds, positions, values, olds = changes
    for entry in range(len(blocks)):
        block, own = blocks[entry], slice(bounds[entry], bounds[entry + 1])
        places, news, before = positions[own], values[own], olds[own]
        for part in members[starts[block] : starts[block + 1]]:
            if not chosen[0] <= part < chosen[1] or states[part] > SOUND:
                continue
            row, added, strayed = table[part], 0, 0
            low, high, shift = _window(row, block * block_lanes, places)
            lanes, is_run = lanes_at(row[ADDRESS], row[VOLUME], values), row[EXTENT] == row[VOLUME]
            if high > low and states[part] == UNCHECKED:
                states[part] = SOUND if sums.of_lanes(lanes, keys) == expected[part] else STRAYED
            for index in range(low, high if states[part] == SOUND else low):
                at = signed(places[unsigned(index)]) + shift
                if is_run:
                    prefetch(lanes, signed(places[unsigned(min(index + AHEAD, high - 1))]) + shift)
                else:
                    at = _own(row, dimensions, at)
                if at < 0:
                    continue
                strayed |= signed(lanes[unsigned(at)] ^ before[unsigned(index)])
                lanes[unsigned(at)] = news[unsigned(index)]
                added += sums.of_change(at, news[unsigned(index)], before[unsigned(index)], keys)
            expected[part] += added
            states[part] = STRAYED if strayed else states[part]


@kernel
def route(
    where: tuple[Array, Array, Array, Array],
    changes: tuple[Array, Array, Array, Array, Array],
    block_lanes: int,
    is_wanted: Array,
    expected: Array,
    keys: Array,
) -> list[tuple[int, Array, Array]]:
    """The changes of the parts that are wanted, each as a part, flat indices and new values."""
    table, dimensions, starts, members = where
    blocks, bounds, positions, values, olds = changes
    found = [(0, np.empty(0, np.int64), values[:0].copy()) for _ in range(0)]
    for entry in range(len(blocks)):
        block, own = blocks[entry], slice(bounds[entry], bounds[entry + 1])
        places, news, before = positions[own], values[own], olds[own]
        for part in members[starts[block] : starts[block + 1]]:
            if not is_wanted[part]:
                continue
            row, count = table[part], 0
            low, high, shift = _window(row, block * block_lanes, places)
            indices, taken = np.empty(high - low, np.int64), np.empty(high - low, values.dtype)
            for index in range(low, high):
                at = _own(row, dimensions, signed(places[index]) + shift)
                if at >= 0:
                    indices[count], taken[count], count = at, news[index], count + 1
                    expected[part] += sums.of_change(at, news[index], before[index], keys)
            if count:
                found.append((part, indices[:count].copy(), taken[:count].copy()))
    return found


def warm_up(widths: Iterable[int]) -> None:
    """Load or compile them for lanes of these many bytes, before an engine is paused."""
    none, rows, keys = (
        np.empty(0, np.int64),
        np.empty((0, 7), np.int64),
        np.ones(sums.ROW, np.int32),
    )
    for width in widths:
        lanes, where = np.empty(0, f"i{width}"), (rows, rows, none, none)
        changes = none, none, np.empty(0, np.uint32), lanes, lanes
        sums.of_lanes(lanes, keys)
        sweep(where, changes, 1, (0, 0), none, none, keys)
        sum_parts(rows, none, keys, lanes, none)
        route(where, changes, 1, np.empty(0, bool), none, keys)
