"""Kernels that code gaps and step codes with adaptive rANS.

Numbers come in three series: the 16 counts, then a gap and a step code for each change, class by
class. A running mean of the series picks a row of probabilities and how many low bits go uncoded.
That follows both the class and the local density, so no tables are sent. What is left of a number
is one of 16 symbols, so a row is one vector, which is searched and updated without a branch. All
arithmetic is on integers, and so the same on every machine. `plain.py` is the slow definition.
"""

import numpy as np

from pulsecast.codec.kernels.jit import (
    bit_length,
    count_at_most_16,
    inlined,
    kernel,
    move_towards_16,
    signed,
    unsigned,
)
from pulsecast.codec.kernels.scan import CLASSES, Array

SCALE_BITS = 16  # a symbol's chance is its share of this many bits' slots
FINE_BITS = 14  # binary places that rows keep below a slot
MIN_STATE = 1 << 31
MEAN_BITS = 10  # binary places of a running mean
ROWS = 86  # one for each half octave of the mean
SYMBOLS = 16
ESCAPE = SYMBOLS - 1  # followed by the number's length, and then the number
LENGTH_BITS = 5
FIRST_HIGHS = (*range(13), 16, 32, 64)  # each symbol stands for high parts from this to the next
COUNTS, GAPS, CODES = range(3)
SIGN_BITS = (0, 0, 1)  # of a number, which go uncoded and do not count in the mean
FIRST_MEANS = (64 << MEAN_BITS, 4 << MEAN_BITS, 4 << MEAN_BITS)
MEAN_WINDOW_BITS = (1, 5, 4)
FIRST_WEIGHTS = (32, 256, 16)  # how many numbers a row's first guess counts for
MAX_WEIGHT = 511


def uncoded_bits(row: int) -> int:
    return max((row - 1 >> 1) - MEAN_BITS - 1, 0)


def first_starts(row: int) -> list[int]:
    """Where each symbol's slots start, and the last one's end, were the series geometric."""
    mean = (5 + 2 * (row & 1)) << row // 2 >> 3
    further = (mean << 48) // (mean + (1 << MEAN_BITS))
    for _ in range(uncoded_bits(row)):
        further = further * further >> 48
    floor = 32  # slots for each symbol, since real series have longer tails
    spare = (1 << SCALE_BITS) - floor * SYMBOLS
    starts = [spare - (spare * further**high >> 48 * high) for high in FIRST_HIGHS] + [spare]
    return [start + floor * symbol << FINE_BITS for symbol, start in enumerate(starts)]


def certain_starts(symbol: int) -> list[int]:
    """What a row moves towards on seeing `symbol`. Every other symbol keeps one slot."""
    spare = (1 << SCALE_BITS) - SYMBOLS
    return [other + spare * (other > symbol) << FINE_BITS for other in range(SYMBOLS)]


_WEIGHT, _STRIDE = SYMBOLS + 1, 24  # a row is its starts, its end, its weight and padding
_FIRST_ROWS = np.array(
    [
        [*first_starts(row), weight, *[0] * (_STRIDE - _WEIGHT - 1)]
        for weight in FIRST_WEIGHTS
        for row in range(ROWS)
    ],
    np.int32,
).ravel()
_CERTAIN = np.array([certain_starts(symbol) for symbol in range(SYMBOLS)], np.int32).ravel()
_FIRST_HIGHS = np.array(FIRST_HIGHS)
_SPAN_BITS = np.append(np.log2(np.diff(_FIRST_HIGHS)).astype(np.int64), 0)
_SYMBOL_OF = np.searchsorted(_FIRST_HIGHS, np.arange(FIRST_HIGHS[-1] + 1), "right") - 1
_uncoded_bits = inlined(uncoded_bits)


@inlined
def _row(mean: int) -> int:
    length = bit_length(mean | 2)
    return 2 * length + (mean >> length - 2 & 1)


@inlined
def _next_mean(mean: int, number: int, index: int, kind: int) -> int:
    """The first numbers of a class count for more, and one outlier moves the mean only so far."""
    capped = min(number >> SIGN_BITS[kind] << MEAN_BITS, 8 * mean + (2 << MEAN_BITS))
    return mean + (capped - mean >> min(bit_length(index + 2), MEAN_WINDOW_BITS[kind]))


@inlined
def _take_slots(rows: Array, at: int, symbol: int) -> tuple[int, int]:
    """The symbol's first slot and how many it has. The row then learns from it."""
    start = signed(rows[unsigned(at + symbol)]) >> FINE_BITS
    end = signed(rows[unsigned(at + symbol + 1)]) >> FINE_BITS
    weight = signed(rows[unsigned(at + _WEIGHT)])
    move_towards_16(rows, at, _CERTAIN, SYMBOLS * symbol, bit_length(weight))
    rows[unsigned(at + _WEIGHT)] = min(weight + 1, MAX_WEIGHT)
    return start, end - start


@inlined
def _plan(rows: Array, kind: int, mean: int, number: int) -> int:
    """How a number is sent, in one word: its slots, its uncoded bits, and whether it escapes."""
    row = _row(mean)
    plain = _uncoded_bits(row) + SIGN_BITS[kind]
    symbol = _SYMBOL_OF[unsigned(min(number >> plain, len(_SYMBOL_OF) - 1))]
    start, slots = _take_slots(rows, (kind * ROWS + row) * _STRIDE, symbol)
    if symbol == ESCAPE:
        return start | slots << 16 | bit_length(number) - 1 << 32 | 1 << 40
    return start | slots << 16 | plain + signed(_SPAN_BITS[unsigned(symbol)]) << 32


@inlined
def _first_means(usual_gap: int) -> tuple[int, int, int]:
    return (FIRST_MEANS[COUNTS], usual_gap << MEAN_BITS, 0) if usual_gap else FIRST_MEANS


@kernel
def encode_steps(counts: Array, gaps: Array, codes: Array, usual_gap: int) -> Array:
    """The coded words. rANS gives back last what it took first, so numbers go in backwards.

    With a `usual_gap` there is only one class, whose steps are expected to be short.
    """
    rows, total = _FIRST_ROWS.copy(), len(counts) + 2 * len(gaps)
    plans, numbers = np.empty(total, np.int64), np.empty(total, np.uint32)
    mean, gap_mean, code_mean = _first_means(usual_gap)
    for index in range(len(counts)):
        numbers[index], plans[index] = counts[index], _plan(rows, COUNTS, mean, counts[index])
        mean = _next_mean(mean, counts[index], index, COUNTS)
    change = 0
    for count in counts:
        for index in range(count):
            gap, code = signed(gaps[unsigned(change)]), signed(codes[unsigned(change)])
            at = len(counts) + 2 * change
            numbers[unsigned(at)], numbers[unsigned(at + 1)] = gap, code
            plans[unsigned(at)] = _plan(rows, GAPS, gap_mean, gap)
            plans[unsigned(at + 1)] = _plan(rows, CODES, code_mean, code)
            gap_mean = _next_mean(gap_mean, gap, index, GAPS)
            code_mean = _next_mean(code_mean, code, index, CODES)
            change += 1

    words = np.empty(2 * total + 2, np.uint32)
    state, free = 0, len(words)
    for at in range(total - 1, -1, -1):
        plan = plans[unsigned(at)]
        start, slots, plain = plan & 0xFFFF, plan >> 16 & 0xFFFF, plan >> 32 & 31
        if state >> 63 - plain:
            words[unsigned(free - 1)], state, free = state, state >> 32, free - 1
        state = state << plain | signed(numbers[unsigned(at)]) & (1 << plain) - 1
        if plan >> 40:
            if state >> 63 - LENGTH_BITS:
                words[unsigned(free - 1)], state, free = state, state >> 32, free - 1
            state = state << LENGTH_BITS | plain
        if state >> 63 - SCALE_BITS >= slots:
            words[unsigned(free - 1)], state, free = state, state >> 32, free - 1
        state += start + signed(unsigned(state) // unsigned(slots)) * ((1 << SCALE_BITS) - slots)
    while state:
        words[free - 1], state, free = state, state >> 32, free - 1
    return words[free:]


@inlined
def _refill(state: int, words: Array, used: int) -> tuple[int, int]:
    if state < MIN_STATE and used < len(words):
        return state << 32 | signed(words[unsigned(used)]), used + 1
    return state, used


@inlined
def _read(
    rows: Array, kind: int, mean: int, state: int, words: Array, used: int
) -> tuple[int, int, int]:
    row, slot = _row(mean), state & (1 << SCALE_BITS) - 1
    at = (kind * ROWS + row) * _STRIDE
    symbol = count_at_most_16(rows, at, (slot + 1 << FINE_BITS) - 1) - 1
    start, slots = _take_slots(rows, at, symbol)
    state, used = _refill(slots * (state >> SCALE_BITS) + slot - start, words, used)
    plain = _uncoded_bits(row) + SIGN_BITS[kind]
    number = _FIRST_HIGHS[unsigned(symbol)] << plain
    plain += _SPAN_BITS[unsigned(symbol)]
    if symbol == ESCAPE:
        plain = state & (1 << LENGTH_BITS) - 1
        number = 1 << plain
        state, used = _refill(state >> LENGTH_BITS, words, used)
    number |= state & (1 << plain) - 1
    state, used = _refill(state >> plain, words, used)
    return number & 0xFFFFFFFF, state, used


@kernel
def decode_steps(
    words: Array, max_changes: int, usual_gap: int
) -> tuple[bool, Array, Array, Array]:
    """Whether the words made sense, and if so the counts, gaps and codes."""
    rows, counts = _FIRST_ROWS.copy(), np.empty(1 if usual_gap else CLASSES, np.int64)
    mean, gap_mean, code_mean = _first_means(usual_gap)
    state, used = _refill(0, words, 0)
    state, used = _refill(state, words, used)
    for index in range(len(counts)):
        counts[index], state, used = _read(rows, COUNTS, mean, state, words, used)
        mean = _next_mean(mean, counts[index], index, COUNTS)
    fits = counts.sum() <= max_changes
    gaps, codes = np.empty((2, counts.sum() * fits), np.uint32)
    change = 0
    for count in counts * fits:
        for index in range(count):
            gap, state, used = _read(rows, GAPS, gap_mean, state, words, used)
            code, state, used = _read(rows, CODES, code_mean, state, words, used)
            gaps[unsigned(change)], codes[unsigned(change)] = gap, code
            gap_mean = _next_mean(gap_mean, gap, index, GAPS)
            code_mean = _next_mean(code_mean, code, index, CODES)
            change += 1
    return fits and state == 0 and used == len(words), counts, gaps, codes
