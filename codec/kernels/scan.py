"""Kernels that turn two blocks into gaps and steps per exponent class, and back.

A gap counts the unchanged lanes *of the same class* since that class's last change. Finding it
lane by lane would be slow, so 64 lanes at a time become four bit planes of the class number; a
class's members are then one word, and a popcount skips them. The tests' `plain.py` defines
the same slowly.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.kernels.jit import (
    class_planes_64,
    common_bits_8,
    differing_64,
    inlined,
    kernel,
    popcount,
    prefetch,
    signed,
    trailing_zeros,
    unsigned,
)

Array: TypeAlias = NDArray[Any]

CLASSES = 16
TILE_WORDS = 512  # a tile's planes stay in the first-level cache for all 16 passes
AHEAD_BYTES = 4096  # measured: 1 to 16 KiB do about as well
_EACH_BYTE = 0x0101010101010101
_BITS = np.arange(256)[:, None] >> np.arange(8) & 1
_NTH_BIT = np.argsort(-_BITS, axis=1, kind="stable").astype(np.uint8).ravel()


@inlined
def rank_of(lane: int, sign: int) -> int:
    """Number floats in order of value. It is its own inverse; `sign` is 0 for integers."""
    return lane ^ max((lane & sign) - 1, 0)


@inlined
def code_of(old: int, new: int, sign: int, modulus: int) -> int:
    """A move by +1, -1, +2, -2 ... representable values is 0, 1, 2, 3 ..."""
    step = rank_of(signed(new), sign) - rank_of(signed(old), sign) & modulus - 1
    return min(2 * step - 2, 2 * (modulus - step) - 1)


@inlined
def moved(old: int, code: int, sign: int, modulus: int) -> int:
    step = ((code >> 1) + 1) * (1 - 2 * (code & 1))
    return rank_of(rank_of(signed(old), sign) + step & modulus - 1, sign)


@inlined
def _class_of(lane: int, shift: int, mask: int, low: int) -> int:
    return min(max((lane >> shift & mask) - low, 0), CLASSES - 1)


@kernel
def _fill_planes(lanes: Array, start: int, shift: int, mask: int, low: int, planes: Array) -> int:
    """Fill rows 0-3 for the tile at `start`, and return its words.

    Row k says which lanes have k as the low two bits of their class, row 4 + k as the high two.
    """
    count = min(len(lanes) - start, 64 * TILE_WORDS)
    words = (count + 63) // 64
    for word in range(words):
        at = start + 64 * word
        for line in range(lanes.itemsize):
            prefetch(lanes, at + (AHEAD_BYTES + 64 * line) // lanes.itemsize)
        if at + 64 <= len(lanes):
            a, b, c, d = class_planes_64(lanes, at, shift, mask, low)
            real = -1
        else:
            a = b = c = d = real = 0
            for bit in range(len(lanes) - at):
                number = _class_of(signed(lanes[at + bit]), shift, mask, low)
                a |= (number & 1) << bit
                b |= (number >> 1 & 1) << bit
                c |= (number >> 2 & 1) << bit
                d |= (number >> 3) << bit
                real |= 1 << bit
        planes[0, word] = ~a & ~b & real
        planes[1, word] = a & ~b
        planes[2, word] = ~a & b
        planes[3, word] = a & b
        planes[4, word] = ~c & ~d
        planes[5, word] = c & ~d
        planes[6, word] = ~c & d
        planes[7, word] = c & d
    return words


@inlined
def list_changes(old: Array, new: Array, start: int, words: int, changed: Array) -> int:
    """Put the places in the tile at which lanes differ into `changed`, and return how many."""
    count = 0
    for word in range(words):
        at, todo = start + 64 * word, 0
        for line in range(old.itemsize):  # spread among the work, these cost a third less
            ahead = at + (AHEAD_BYTES + 64 * line) // old.itemsize
            prefetch(old, ahead)
            prefetch(new, ahead)
        if at + 64 <= len(old):
            todo = differing_64(old, new, at)
        else:
            for bit in range(len(old) - at):
                todo |= signed(old[at + bit] != new[at + bit]) << bit
        cursor, count = count, count + popcount(todo)
        while True:  # three at a time, needed or not, since how many there are cannot be predicted
            for _ in range(3):
                changed[unsigned(cursor)] = 64 * word + trailing_zeros(todo)
                todo &= todo - 1
                cursor += 1
            if not todo:
                break
    return count


@kernel
def lowest_exponent(lanes: Array, shift: int, mask: int) -> int:
    """Place the 16 classes so that they end where all but the largest 1% of weights do."""
    counts, stride = np.zeros(256, np.int64), len(lanes) // 256 | 1
    for at in range(0, len(lanes), stride):
        counts[signed(lanes[at]) >> shift & mask] += 1
    exponent, below = 0, (len(lanes) + stride - 1) // stride * 99 // 100 - counts[0]
    while below >= 0:
        exponent += 1
        below -= counts[exponent]
    return max(exponent - (CLASSES - 1), 0)


@kernel
def find_steps(
    old: Array, positions: Array, values: Array, shift: int, mask: int, low: int
) -> tuple[Array, Array, Array]:
    """Changes per class, then every gap and every step code, class by class. Positions ascend."""
    modulus = 1 << 8 * old.itemsize
    sign = modulus >> 1 if mask else 0
    planes = np.empty((8, TILE_WORDS), np.int64)
    before = np.empty((CLASSES, TILE_WORDS // 8), np.int64)  # members before each run of 8 words
    found, classes = np.empty((len(positions), 2), np.uint32), np.empty(len(positions), np.uint8)
    counts = np.zeros(CLASSES, np.int64)
    seen = np.zeros(CLASSES, np.int64)
    total = 0
    for start in range(0, len(old), 64 * TILE_WORDS):
        words = _fill_planes(old, start, shift, mask, low, planes)
        planes[:, words:] = 0
        for number in range(CLASSES):
            lows, highs, passed = TILE_WORDS * (number & 3), TILE_WORDS * (4 + (number >> 2)), 0
            for run in range(TILE_WORDS // 8):
                before[number, run] = seen[number] + passed
                passed += common_bits_8(planes, lows + 8 * run, highs + 8 * run, 8)
            seen[number] += passed
        while total < len(positions) and positions[unsigned(total)] < start + 64 * TILE_WORDS:
            at = unsigned(positions[unsigned(total)])
            word, bit = signed(at) - start >> 6, signed(at) & 63
            number = _class_of(signed(old[at]), shift, mask, low)
            lows, highs = number & 3, 4 + (number >> 2)
            members = (
                planes[unsigned(lows), unsigned(word)] & planes[unsigned(highs), unsigned(word)]
            )
            place = before[unsigned(number), unsigned(word >> 3)] + popcount(
                members & (1 << bit) - 1
            )
            first = word & ~7
            place += common_bits_8(
                planes, TILE_WORDS * lows + first, TILE_WORDS * highs + first, word & 7
            )
            found[unsigned(total), 0], classes[unsigned(total)] = place, number
            found[unsigned(total), 1] = code_of(old[at], values[unsigned(total)], sign, modulus)
            counts[unsigned(number)] += 1
            total += 1

    gaps, codes = np.empty(total, np.uint32), np.empty(total, np.uint32)
    cursors, last = np.cumsum(counts) - counts, np.full(CLASSES, -1, np.int64)
    for index in range(total):
        number, place = classes[index], signed(found[index, 0])
        at = unsigned(cursors[number])
        gaps[at], codes[at] = place - last[number] - 1, found[index, 1]
        cursors[number], last[number] = cursors[number] + 1, place
    return counts, gaps, codes


@inlined
def _locate(places: Array, before: Array, lows: Array, highs: Array, found: Array) -> None:
    """Turn places among a class's members in one tile into positions in the tile.

    Both searches halve with no branch, and take all places a step at a time, so that the
    processor works on many at once.
    """
    found[: len(places)] = 0
    half = TILE_WORDS >> 1
    while half:
        for index in range(len(places)):
            probe = before[unsigned(found[index] + half)]
            found[index] += half & probe - signed(places[index]) - 1 >> 63
        half >>= 1
    for index in range(len(places)):
        word = unsigned(found[index])
        members, n = lows[word] & highs[word], signed(places[index]) - before[word]
        # Running counts of members, a byte at a time, show which byte holds the nth.
        counts = members - (members >> 1 & 0x5555555555555555)
        counts = (counts & 0x3333333333333333) + (counts >> 2 & 0x3333333333333333)
        counts = (counts + (counts >> 4) & 0x0F0F0F0F0F0F0F0F) * _EACH_BYTE
        skipped = 8 * popcount((n + 128) * _EACH_BYTE - counts >> 7 & _EACH_BYTE)
        n -= counts << 8 >> skipped & 127
        bit = skipped + signed(_NTH_BIT[unsigned((members >> skipped & 255) << 3 | n)])
        places[index] = 64 * found[index] + bit


@kernel
def follow_steps(
    old: Array, shift: int, mask: int, low: int, counts: Array, gaps: Array, codes: Array
) -> tuple[Array, Array]:
    """Ascending positions, and new values. Fewer come back if a gap runs off the block."""
    modulus = 1 << 8 * old.itemsize
    sign = modulus >> 1 if mask else 0
    planes = np.empty((8, TILE_WORDS), np.int64)
    before = np.empty(TILE_WORDS, np.int64)
    positions, values = np.empty(len(gaps), np.uint32), np.empty(len(gaps), old.dtype)
    most = min(len(gaps), 64 * TILE_WORDS)
    found, places, steps = (
        np.empty(most, np.int64),
        np.empty(most, np.uint32),
        np.empty(most, np.uint32),
    )
    ends = np.cumsum(counts)
    cursors = ends - counts
    wanted = np.zeros(CLASSES, np.int64)  # members to pass, from the tile's start, to the next
    for number in range(CLASSES):
        if counts[number]:
            wanted[number] = gaps[cursors[number]]
    total = 0
    for start in range(0, len(old), 64 * TILE_WORDS):
        words, count = _fill_planes(old, start, shift, mask, low, planes), 0
        for number in range(CLASSES):
            cursor, end, place = cursors[number], ends[number], wanted[number]
            if cursor == end:
                continue
            lows, highs = planes[number & 3], planes[4 + (number >> 2)]
            passed = 0
            for word in range(words):
                before[word] = passed
                passed += popcount(lows[word] & highs[word])
            before[words:] = passed
            begun = count
            while cursor < end and place < passed:
                places[unsigned(count)], steps[unsigned(count)] = place, codes[unsigned(cursor)]
                count += 1
                cursor += 1
                if cursor < end:
                    place += signed(gaps[unsigned(cursor)]) + 1
            _locate(places[begun:count], before, lows, highs, found)
            cursors[number], wanted[number] = cursor, place - passed
        changed, passed = planes[0], total  # a change's rank is the count of those before it
        changed[:] = 0
        for place in places[:count]:
            changed[place >> 6] |= 1 << (place & 63)
        for word in range(words):
            before[word] = passed
            passed += popcount(changed[word])
        for index in range(count):
            place = signed(places[index])
            word = unsigned(place >> 6)
            to = unsigned(before[word] + popcount(changed[word] & (1 << (place & 63)) - 1))
            positions[to] = start + place
            values[to] = moved(old[unsigned(start + place)], signed(steps[index]), sign, modulus)
        total += count
    return positions[:total], values[:total]
