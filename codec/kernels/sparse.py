"""Kernels on lists of changes: finding them, writing them, and turning them into bytes.

These wait on memory, not on arithmetic, so each asks for what it will need well ahead.
`plain.py` is the slow definition.
"""

import numpy as np

from pulsecast.codec.kernels.jit import exchange, inlined, kernel, prefetch, signed, unsigned
from pulsecast.codec.kernels.scan import Array, list_changes, rank_of

ESCAPE = 255  # as a gap: go on by that many; as a step: the new value is given in full
AHEAD = 48  # changes; about as many reads as a core can have on their way
RUN_WORDS = 4  # of 64 lanes each; with more, memory idles while their changes are listed
_GUIDE_BYTES = 512  # of a block, for each entry of a table of where its spans begin


@kernel
def compare(old: Array, new: Array, room: Array) -> tuple[bool, Array, Array, Array]:
    """Whether the differences fitted in `room`, which is scratch, and then their positions, new
    values and old values."""
    most = len(room) // 3
    positions, values, olds = room[:most], room[most : 2 * most], room[2 * most :]
    changed, total = np.empty(64 * RUN_WORDS + 3, np.uint16), 0
    for start in range(0, len(old), 64 * RUN_WORDS):
        words = min((len(old) - start + 63) // 64, RUN_WORDS)
        count = list_changes(old, new, start, words, changed)
        if total + count > most:
            total = -1
            break
        for index in range(count):
            at, to = unsigned(start + signed(changed[unsigned(index)])), unsigned(total + index)
            positions[to], values[to], olds[to] = at, new[at], old[at]
        total += count
    count = max(total, 0)
    found = positions[:count].copy()
    return total >= 0, found, values[:count].astype(old.dtype), olds[:count].astype(old.dtype)


@kernel
def to_bytes(positions: Array, values: Array, olds: Array, is_float: bool) -> tuple[Array, Array]:
    """The gaps, and the steps followed by the values that escape. Positions must ascend."""
    count, width = len(positions), values.itemsize
    modulus = 1 << 8 * width
    sign = modulus >> 1 if is_float else 0
    gaps = np.empty(count + (signed(positions[-1]) // ESCAPE if count else 0), np.uint8)
    steps = np.empty(count * (1 + width), np.uint8)
    after, used, escaped = 0, 0, count
    for index in range(count):
        at = unsigned(index)
        gap, after = signed(positions[at]) - after, signed(positions[at]) + 1
        while gap >= ESCAPE:
            gaps[unsigned(used)], gap, used = ESCAPE, gap - ESCAPE, used + 1
        gaps[unsigned(used)], used = gap, used + 1
        step = rank_of(signed(values[at]), sign) - rank_of(signed(olds[at]), sign) & modulus - 1
        code = min(2 * step - 2, 2 * (modulus - step) - 1)
        steps[at] = min(code, ESCAPE)
        if code >= ESCAPE:
            for byte in range(width):
                steps[unsigned(escaped + byte)] = signed(values[at]) >> 8 * byte
            escaped += width
    return gaps[:used], steps[:escaped]


@inlined
def _positions(gaps: Array) -> tuple[Array, int]:
    """And one more than the last of them, which is not cut down to 32 bits."""
    positions, count, after = np.empty(len(gaps) + AHEAD, np.uint32), 0, 0
    for index in range(len(gaps)):
        gap = signed(gaps[unsigned(index)])
        positions[unsigned(count)] = after + gap
        after += gap + signed(gap != ESCAPE)
        count += signed(gap != ESCAPE)
    positions[count : count + AHEAD] = 0
    return positions[: count + AHEAD], after


@kernel
def from_bytes(
    old: Array, gaps: Array, steps: Array, is_float: bool
) -> tuple[bool, Array, Array, Array]:
    """Whether the bytes fit the block, and if so the positions, new values and old values."""
    width = old.itemsize
    modulus = 1 << 8 * width
    sign = modulus >> 1 if is_float else 0
    positions, after = _positions(gaps)
    count = escaped = len(positions) - AHEAD
    values, olds = np.empty(count, old.dtype), np.empty(count, old.dtype)
    if after > len(old) or count > len(steps):
        return False, positions[:count], values, olds
    for index in range(count):
        at = unsigned(index)
        prefetch(old, signed(positions[unsigned(index + AHEAD)]))
        olds[at], code = old[positions[at]], signed(steps[at])
        step = ((code >> 1) + 1) * (1 - 2 * (code & 1))
        value = rank_of(rank_of(signed(olds[at]), sign) + step & modulus - 1, sign)
        if code == ESCAPE:
            value = 0
            for byte in range(min(width, len(steps) - escaped)):
                value |= signed(steps[unsigned(escaped + byte)]) << 8 * byte
            escaped += width
        values[at] = value
    return escaped == len(steps), positions[:count], values, olds


@kernel
def scatter(lanes: Array, positions: Array, values: Array, expected: Array) -> bool:
    """`lanes[positions] = values`. Returns whether they held `expected`. They must be in range."""
    strayed = 0
    for index in range(len(positions)):
        prefetch(lanes, signed(positions[unsigned(min(index + AHEAD, len(positions) - 1))]))
        strayed |= signed(lanes[positions[index]] ^ expected[index])
        lanes[positions[index]] = values[index]
    return not strayed


@kernel
def scatter_among(
    addresses: Array, sizes: Array, positions: Array, values: Array, expected: Array
) -> bool:
    """`scatter` into a block whose spans lie apart, each with an address and a size."""
    ends = np.cumsum(sizes)
    origins = addresses - (ends - sizes)
    firsts = np.empty(ends[-1] // _GUIDE_BYTES + 1, np.int64)
    for span in range(len(sizes) - 1, -1, -1):
        start = ends[span] - sizes[span]
        firsts[start // _GUIDE_BYTES : ends[span] // _GUIDE_BYTES + 1] = span
    strayed = 0
    for index in range(len(positions)):
        offset = signed(positions[index]) * values.itemsize
        span = firsts[unsigned(offset) // unsigned(_GUIDE_BYTES)]
        while ends[unsigned(span)] <= offset:
            span += 1
        found = exchange(origins[unsigned(span)] + offset, values[index])
        strayed |= signed(found ^ expected[index])
    return not strayed
