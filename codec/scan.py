"""Kernels that turn two blocks into gaps and steps per exponent class, and back.

A gap counts the unchanged lanes *of the same class* since that class's last change. Finding it
lane by lane would be slow, so 64 lanes at a time become four bit planes of the class number; a
class's members are then one word, and a popcount skips them. `plain.py` is the slow definition.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.jit import (
    class_planes_64,
    differing_64,
    inlined,
    kernel,
    popcount,
    signed,
    trailing_zeros,
    unsigned,
)

Array: TypeAlias = NDArray[Any]

CLASSES = 16
TILE_WORDS = 512  # a tile's planes stay in the first-level cache for all 16 passes


@inlined
def _rank(lane: int, sign: int) -> int:
    """Number floats in order of value. It is its own inverse; `sign` is 0 for integers."""
    return lane ^ (sign - 1) if lane & sign else lane


@kernel
def _fill_planes(lanes: Array, start: int, shift: int, mask: int, low: int, planes: Array) -> int:
    """Fill rows 0-3 for the tile at `start`, and return its words.

    Row k says which lanes have k as the low two bits of their class, row 4 + k as the high two.
    """
    count = min(len(lanes) - start, 64 * TILE_WORDS)
    words = (count + 63) // 64
    for word in range(words):
        at = start + 64 * word
        if at + 64 <= len(lanes):
            a, b, c, d = class_planes_64(lanes, at, shift, mask, low)
            real = -1
        else:
            a = b = c = d = real = 0
            for bit in range(len(lanes) - at):
                number = min(max((signed(lanes[at + bit]) >> shift & mask) - low, 0), CLASSES - 1)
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


@kernel
def find_steps(
    old: Array, new: Array, shift: int, mask: int, low: int
) -> tuple[Array, Array, Array]:
    """Changes per class, then every gap and every step code, class by class."""
    modulus = 1 << 8 * old.itemsize
    sign = modulus >> 1 if mask else 0
    planes = np.empty((8, TILE_WORDS), np.int64)
    changed = np.empty(TILE_WORDS, np.int64)
    before = np.empty(TILE_WORDS, np.int64)
    busy = np.empty(TILE_WORDS + 1, np.int64)
    found = np.empty((len(old), 2), np.uint32)  # mostly untouched, so it costs no real memory
    ends = np.zeros((len(old) // (64 * TILE_WORDS) + 1, CLASSES), np.int64)
    counts = np.zeros(CLASSES, np.int64)
    seen = np.zeros(CLASSES, np.int64)
    last = np.full(CLASSES, -1, np.int64)
    total = tiles = 0
    for start in range(0, len(old), 64 * TILE_WORDS):
        words = _fill_planes(old, start, shift, mask, low, planes)
        for word in range(words):
            at = start + 64 * word
            if at + 64 <= len(old):
                changed[word] = differing_64(old, new, at)
            else:
                changed[word] = 0
                for bit in range(len(old) - at):
                    changed[word] |= signed(old[at + bit] != new[at + bit]) << bit
        for number in range(CLASSES):
            row, column = number & 3, 4 + (number >> 2)
            passed, previous, first, hits = seen[number], last[number], total, 0
            for word in range(words):  # free of branches, which would be mispredicted
                members = planes[row, word] & planes[column, word]
                before[word] = passed
                passed += popcount(members)
                busy[unsigned(hits)] = word
                hits += members & changed[word] != 0
            for hit in range(hits):
                word = busy[hit]
                members = planes[row, word] & planes[column, word]
                todo = members & changed[word]
                while todo:
                    at = start + 64 * word + trailing_zeros(todo)
                    place = before[word] + popcount(members & ~todo & (todo - 1))
                    step = _rank(signed(new[at]), sign) - _rank(signed(old[at]), sign)
                    step &= modulus - 1
                    found[total, 0] = place - previous - 1
                    found[total, 1] = min(2 * step - 2, 2 * (modulus - step) - 1)
                    previous = place
                    total += 1
                    todo &= todo - 1
            seen[number], last[number] = passed, previous
            counts[number] += total - first
            ends[tiles, number] = total
        tiles += 1

    gaps, codes = np.empty(total, np.uint32), np.empty(total, np.uint32)
    cursors = np.cumsum(counts) - counts
    source = 0
    for tile in range(tiles):
        for number in range(CLASSES):
            target = cursors[number]
            while source < ends[tile, number]:
                gaps[target], codes[target] = found[source, 0], found[source, 1]
                source += 1
                target += 1
            cursors[number] = target
    return counts, gaps, codes


@inlined
def _nth_bit(word: int, n: int) -> int:
    """The place of the set bit that has `n` set bits below it, found by halving."""
    place = 0
    for width in (32, 16, 8, 4, 2, 1):
        below = popcount(word >> place & (1 << width) - 1)
        beyond = -signed(n >= below)
        place += width & beyond
        n -= below & beyond
    return place


@kernel
def follow_steps(
    old: Array, shift: int, mask: int, low: int, counts: Array, gaps: Array, codes: Array
) -> tuple[Array, Array]:
    """Positions and new values. Fewer than `len(gaps)` come back if a gap runs off the block."""
    modulus = 1 << 8 * old.itemsize
    sign = modulus >> 1 if mask else 0
    planes = np.empty((8, TILE_WORDS), np.int64)
    before = np.empty(TILE_WORDS + 1, np.int64)
    positions, values = np.empty(len(gaps), np.uint32), np.empty(len(gaps), old.dtype)
    ends = np.cumsum(counts)
    cursors = ends - counts
    wanted = np.zeros(CLASSES, np.int64)  # members to pass, from the tile's start, to the next
    for number in range(CLASSES):
        if counts[number]:
            wanted[number] = gaps[cursors[number]]
    total = 0
    for start in range(0, len(old), 64 * TILE_WORDS):
        words = _fill_planes(old, start, shift, mask, low, planes)
        for number in range(CLASSES):
            cursor, end, place = cursors[number], ends[number], wanted[number]
            if cursor == end:
                continue
            row, column = number & 3, 4 + (number >> 2)
            passed = 0
            for word in range(words):
                before[word] = passed
                passed += popcount(planes[row, word] & planes[column, word])
            before[words] = passed
            word = 0
            while cursor < end and place < passed:
                while before[word + 1] <= place:
                    word += 1
                members = planes[row, word] & planes[column, word]
                at = start + 64 * word + _nth_bit(members, place - before[word])
                code = signed(codes[cursor])
                step = (code >> 1) + 1
                rank = _rank(signed(old[at]), sign) + (-step if code & 1 else step)
                positions[total], values[total] = at, _rank(rank & modulus - 1, sign)
                total += 1
                cursor += 1
                if cursor < end:
                    place += signed(gaps[cursor]) + 1
            cursors[number], wanted[number] = cursor, place - passed
    return positions[:total], values[:total]


@kernel
def scatter(lanes: Array, positions: Array, values: Array) -> None:
    """`lanes[positions] = values`, without the GIL. Positions must be in range."""
    for index in range(len(positions)):
        lanes[positions[index]] = values[index]
