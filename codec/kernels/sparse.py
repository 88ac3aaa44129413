"""Kernels on the changes of a run of blocks: finding them, and writing them.

Blocks are given by their addresses, so that one call takes any number. These kernels wait on
memory, not on arithmetic, so each asks for what it will need well ahead.
"""

import numpy as np

from pulsecast.codec.kernels.jit import (
    exchange,
    inlined,
    kernel,
    lanes_at,
    prefetch,
    signed,
    unsigned,
)
from pulsecast.codec.kernels.scan import Array, list_changes

AHEAD = 48  # changes; about as many reads as a core can have on their way
RUN_WORDS = 4  # of 64 lanes each; with more, memory idles while their changes are listed
_GUIDE_BYTES = 512  # of a block, for each entry of a table of where its spans begin
_ANY_LENGTH = 1 << 32


@kernel
def compare(
    olds: Array, news: Array, lengths: Array, limits: Array, room: Array, like: Array
) -> tuple[Array, Array, Array, Array]:
    """Each block's count of changes, or -1 if that is over its limit; then the positions, the new
    values and the old. `room` is scratch, for three times the sum of the limits."""
    most = len(room) // 3
    positions, values, before = room[:most], room[most : 2 * most], room[2 * most :]
    changed, counts, total = (
        np.empty(64 * RUN_WORDS + 3, np.uint16),
        np.empty(len(olds), np.int64),
        0,
    )
    for entry in range(len(olds)):
        old = lanes_at(olds[entry], lengths[entry], like)
        new, first = lanes_at(news[entry], lengths[entry], like), total
        for start in range(0, len(old), 64 * RUN_WORDS):
            words = min((len(old) - start + 63) // 64, RUN_WORDS)
            count = list_changes(old, new, start, words, changed)
            if total - first + count > limits[entry]:
                total = first - 1
                break
            for index in range(count):
                at, to = unsigned(start + signed(changed[unsigned(index)])), unsigned(total + index)
                positions[to], values[to], before[to] = at, new[at], old[at]
            total += count
        counts[entry], total = total - first, max(total, first)
    found = positions[:total].copy()
    return counts, found, values[:total].astype(like.dtype), before[:total].astype(like.dtype)


@inlined
def write_lanes(lanes: Array, positions: Array, values: Array) -> None:
    for index in range(len(positions)):
        prefetch(lanes, signed(positions[unsigned(min(index + AHEAD, len(positions) - 1))]))
        lanes[positions[index]] = values[index]


@kernel
def scatter(addresses: Array, bounds: Array, positions: Array, values: Array) -> None:
    """Write each block's values. Positions must be in range."""
    for entry in range(len(addresses)):
        own = slice(bounds[entry], bounds[entry + 1])
        write_lanes(lanes_at(addresses[entry], _ANY_LENGTH, values), positions[own], values[own])


@kernel
def gather(addresses: Array, bounds: Array, positions: Array, values: Array) -> None:
    """The other way: fill `values` with what each block holds there."""
    for entry in range(len(addresses)):
        lanes, end = lanes_at(addresses[entry], _ANY_LENGTH, values), bounds[entry + 1]
        for index in range(bounds[entry], end):
            prefetch(lanes, signed(positions[unsigned(min(index + AHEAD, end - 1))]))
            values[unsigned(index)] = lanes[positions[unsigned(index)]]


@kernel
def ranges(starts: Array, counts: Array) -> Array:
    """All the indices of these ranges, one after another."""
    found, total = np.empty(counts.sum(), np.int64), 0
    for entry in range(len(starts)):
        for index in range(counts[entry]):
            found[unsigned(total + index)] = starts[entry] + index
        total += counts[entry]
    return found


@kernel
def to_places(bounds: Array, positions: Array, rows: Array, dimensions: Array) -> Array:
    """Turn indices in strided regions into places. An entry's row has what to add to an index
    before and to a place after, and the range of its sizes and strides in `dimensions`."""
    found = np.empty(len(positions), np.uint32)
    for entry in range(len(rows)):
        start, shift, first, end = rows[entry]
        for index in range(bounds[entry], bounds[entry + 1]):
            own, place = signed(positions[unsigned(index)]) + start, shift
            for axis in range(end - 1, first, -1):
                outer = signed(unsigned(own) // unsigned(dimensions[axis, 0]))
                own, place = (
                    outer,
                    place + (own - outer * dimensions[axis, 0]) * dimensions[axis, 1],
                )
            found[unsigned(index)] = place + own * dimensions[first, 1]
    return found


@inlined
def _merge_pairs(keys: Array, ends: Array, merged: Array) -> None:
    for pair in range(0, len(ends) - 1, 2):
        left, middle, end = ends[pair], ends[pair + 1], ends[min(pair + 2, len(ends) - 1)]
        right = middle
        for to in range(left, end):
            one = keys[unsigned(left)] if left < middle else 1 << 62
            other = keys[unsigned(right)] if right < end else 1 << 62
            merged[unsigned(to)] = min(one, other)
            left, right = left + signed(one <= other), right + signed(one > other)


@kernel
def merge(
    groups: Array, starts: Array, counts: Array, positions: Array, values: Array
) -> tuple[Array, Array]:
    """Merge ascending lists of changes. `groups` has the bounds of those that go together."""
    places, news, total = np.empty_like(positions), np.empty_like(values), 0
    for group in range(len(groups) - 1):
        own = slice(groups[group], groups[group + 1])
        keys, ends, used = np.empty(counts[own].sum(), np.int64), [0], 0
        for entry in range(own.start, own.stop):
            if used and keys[used - 1] >> 32 > positions[starts[entry]]:
                ends.append(used)
            for index in range(starts[entry], starts[entry] + counts[entry]):
                keys[unsigned(used)] = signed(positions[index]) << 32 | signed(values[index])
                used += 1
        ends.append(used)
        cuts, spare = np.array(ends), np.empty_like(keys)
        while len(cuts) > 2:
            _merge_pairs(keys, cuts, spare)
            keys, spare, cuts = spare, keys, np.append(cuts[:-1:2], used)
        for index in range(used):
            places[unsigned(total + index)] = keys[index] >> 32
            news[unsigned(total + index)] = keys[index]
        total += used
    return places, news


@kernel
def scatter_among(addresses: Array, sizes: Array, positions: Array, values: Array) -> None:
    """`scatter` into one block whose spans lie apart, each with an address and a size."""
    ends = np.cumsum(sizes)
    origins = addresses - (ends - sizes)
    firsts = np.empty(ends[-1] // _GUIDE_BYTES + 1, np.int64)
    for span in range(len(sizes) - 1, -1, -1):
        start = ends[span] - sizes[span]
        firsts[start // _GUIDE_BYTES : ends[span] // _GUIDE_BYTES + 1] = span
    for index in range(len(positions)):
        offset = signed(positions[index]) * values.itemsize
        span = firsts[unsigned(offset) // unsigned(_GUIDE_BYTES)]
        while ends[unsigned(span)] <= offset:
            span += 1
        exchange(origins[unsigned(span)] + offset, values[index])
