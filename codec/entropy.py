"""Kernels that code gaps and step codes with an adaptive binary range coder.

Numbers come in series: the 16 counts, then each class's gaps, then each class's step codes. A
running mean of the series picks a row of probabilities and how many low bits go uncoded. That
follows both the class and the local density, so no tables are sent. All arithmetic is on integers,
and so the same on every machine. `plain.py` is the slow definition.
"""

import numpy as np

from pulsecast.codec.jit import bit_length, inlined, kernel, signed, unsigned
from pulsecast.codec.scan import CLASSES, Array

ONE = 1 << 16  # probabilities are fractions of this
MEAN_BITS = 10  # binary places of a running mean
ROWS = 96  # one for each half octave of the mean
UNARY = 8  # high parts below this have a symbol each; larger ones share one per octave
SYMBOLS = 40
COUNTS, GAPS, CODES = range(3)
FIRST_MEANS = (64 << MEAN_BITS, 4 << MEAN_BITS, 4 << MEAN_BITS)
MEAN_WINDOW_BITS = (1, 4, 5)
PRIOR_WEIGHT = 10
MAX_WEIGHT = 255
MIN_RANGE = 1 << 30


def uncoded_bits(row: int) -> int:
    return max((row - 1 >> 1) - MEAN_BITS - 1, 0)


def first_probability(row: int, symbol: int) -> int:
    """The chance that a number goes past `symbol`, were the series geometric."""
    mean = (5 + 2 * (row & 1)) << row // 2 >> 3
    chance = (mean << 48) // (mean + (1 << MEAN_BITS))
    for _ in range(uncoded_bits(row)):
        chance = chance * chance >> 48
    return ONE // 3 if symbol >= UNARY else min(max(chance >> 32, ONE // 64), ONE - ONE // 64)


_uncoded_bits = inlined(uncoded_bits)
_RATES = np.array([ONE // max(weight, 1) for weight in range(MAX_WEIGHT + 1)], np.int64)
# A context is one integer: probability << 8 | weight of the evidence for it.
_FIRST_CONTEXTS = np.array(
    [first_probability(r, s) << 8 | PRIOR_WEIGHT for r in range(ROWS) for s in range(SYMBOLS)],
    np.int32,
)


@inlined
def _row(mean: int) -> int:
    length = bit_length(mean | 2)
    return 2 * length + (mean >> length - 2 & 1)


@inlined
def _learn(context: int, target: int) -> int:
    chance, weight = context >> 8, context & 255
    chance += (target - chance) * signed(_RATES[unsigned(weight)]) >> 16
    return chance << 8 | min(weight + 1, MAX_WEIGHT)


@inlined
def _next_mean(mean: int, number: int, index: int, window_bits: int) -> int:
    """The first numbers of a series count for more, and one outlier moves the mean only so far."""
    capped = min(number << MEAN_BITS, 8 * mean + (2 << MEAN_BITS))
    return mean + (capped - mean >> min(bit_length(index + 2), window_bits))


@kernel
def encode_steps(counts: Array, gaps: Array, codes: Array) -> Array:
    """The coded words. There are none if they would outgrow the plain numbers."""
    words = np.empty(2 * len(gaps) + 64, np.int64)
    used, low, span = 0, 0, 1 << 62
    for kind in range(3):
        numbers = counts.astype(np.uint32) if kind == COUNTS else gaps if kind == GAPS else codes
        contexts = _FIRST_CONTEXTS.copy()
        mean, window_bits, sign_bits = FIRST_MEANS[kind], MEAN_WINDOW_BITS[kind], kind // CODES
        at = 0
        for series in range(1 if kind == COUNTS else CLASSES):
            for index in range(CLASSES if kind == COUNTS else counts[series]):
                if used + SYMBOLS > len(words):
                    return np.empty(0, np.uint32)
                number = signed(numbers[unsigned(at)])
                at += 1
                row = _row(mean)
                plain = _uncoded_bits(row) + sign_bits
                symbol = number >> plain
                if symbol >= UNARY:
                    octave = bit_length(symbol) - 1
                    symbol, plain = UNARY - 3 + octave, plain + octave
                slot = unsigned(row * SYMBOLS)
                while symbol >= 0:
                    context = signed(contexts[slot])
                    bound = (span >> 16) * (context >> 8)
                    if symbol:
                        span = bound
                        contexts[slot] = _learn(context, ONE - 32)
                    else:
                        low, span = low + bound, span - bound
                        contexts[slot] = _learn(context, 32)
                    if span < MIN_RANGE:
                        words[used], low, span = low >> 30, (low & MIN_RANGE - 1) << 32, span << 32
                        used += 1
                    symbol -= 1
                    slot += unsigned(1)
                while plain:
                    width = min(plain, 16)
                    plain -= width
                    span >>= width
                    low += (number >> plain & (1 << width) - 1) * span
                    if span < MIN_RANGE:
                        words[used], low, span = low >> 30, (low & MIN_RANGE - 1) << 32, span << 32
                        used += 1
                mean = _next_mean(mean, number >> sign_bits, index, window_bits)
    words[used] = low + MIN_RANGE - 1 >> 30
    for index in range(used, 0, -1):
        words[index - 1] += words[index] >> 32
    return words[: used + 1].astype(np.uint32)


@inlined
def _word(words: Array, index: int) -> int:
    return signed(words[index]) if index < len(words) else 0


@kernel
def decode_steps(words: Array, max_changes: int) -> tuple[bool, Array, Array, Array]:
    """Whether the words made sense, and if so the counts, gaps and codes."""
    counts = np.zeros(CLASSES, np.int64)
    gaps = codes = np.empty(0, np.uint32)
    # `offset` is how far the coded value lies above the range's start; `spare` holds the two
    # bits of the last word read that the 62-bit window has no room for yet.
    spare, used, span = _word(words, 1), 2, 1 << 62
    offset = _word(words, 0) << 30 | spare >> 2
    for kind in range(3):
        numbers = np.empty(CLASSES if kind == COUNTS else counts.sum(), np.uint32)
        contexts = _FIRST_CONTEXTS.copy()
        mean, window_bits, sign_bits = FIRST_MEANS[kind], MEAN_WINDOW_BITS[kind], kind // CODES
        at = 0
        for series in range(1 if kind == COUNTS else CLASSES):
            for index in range(CLASSES if kind == COUNTS else counts[series]):
                row = _row(mean)
                symbol = 0
                while True:
                    slot = unsigned(row * SYMBOLS + symbol)
                    context = signed(contexts[slot])
                    bound = (span >> 16) * (context >> 8)
                    further = offset < bound
                    if further:
                        span = bound
                        contexts[slot] = _learn(context, ONE - 32)
                    else:
                        offset, span = offset - bound, span - bound
                        contexts[slot] = _learn(context, 32)
                    if span < MIN_RANGE:
                        offset, spare = offset << 32 | (spare & 3) << 30, _word(words, used)
                        offset, span, used = offset | spare >> 2, span << 32, used + 1
                    if not further:
                        break
                    symbol += 1
                    if symbol == SYMBOLS:
                        return False, counts, gaps, codes
                plain = _uncoded_bits(row) + sign_bits
                number = symbol
                if symbol >= UNARY:
                    number, plain = 1, plain + symbol - (UNARY - 3)
                if plain > 32:
                    return False, counts, gaps, codes
                while plain:
                    width = min(plain, 16)
                    plain -= width
                    span >>= width
                    if width == 1:  # most often a sign, and division is slow
                        part = signed(offset >= span)
                    else:
                        part = signed(unsigned(offset) // unsigned(span))
                    offset -= part * span
                    number = number << width | part
                    if span < MIN_RANGE:
                        offset, spare = offset << 32 | (spare & 3) << 30, _word(words, used)
                        offset, span, used = offset | spare >> 2, span << 32, used + 1
                if number >> 32:
                    return False, counts, gaps, codes
                numbers[unsigned(at)] = number
                at += 1
                mean = _next_mean(mean, number >> sign_bits, index, window_bits)
        if kind == COUNTS:
            counts = numbers.astype(np.int64)
            if counts.sum() > max_changes:
                return False, counts, gaps, codes
        elif kind == GAPS:
            gaps = numbers
        else:
            codes = numbers
    return used == len(words) + 1, counts, gaps, codes
