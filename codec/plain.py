"""The sparse payload in plain numpy and Python integers: slow, and the format's definition.

Tests hold the kernels in `scan.py` and `entropy.py` to these twins, bit for bit.
"""

from collections.abc import Iterator

import numpy as np

from pulsecast.codec import entropy
from pulsecast.codec.entropy import CODES, COUNTS, GAPS, MEAN_BITS, MIN_RANGE, ONE, UNARY
from pulsecast.codec.scan import CLASSES, Array


def classes_of(lanes: Array, shift: int, mask: int, low: int) -> Array:
    return np.clip((lanes.astype(np.int64) >> shift & mask) - low, 0, CLASSES - 1)


def rank_of(lanes: Array, is_float: bool, width_bytes: int) -> Array:
    """Flip the magnitude of negative floats, so that neighbours differ by one, across zero too."""
    wide, sign = lanes.astype(np.int64), 1 << 8 * width_bytes - 1
    return np.where(wide & sign, wide ^ sign - 1, wide) if is_float else wide


def find_steps(
    old: Array, new: Array, shift: int, mask: int, low: int
) -> tuple[Array, Array, Array]:
    modulus, classes = 1 << 8 * old.itemsize, classes_of(old, shift, mask, low)
    up = (rank_of(new, mask > 0, old.itemsize) - rank_of(old, mask > 0, old.itemsize)) % modulus
    gaps, codes = [], []
    for number in range(CLASSES):
        members = up[classes == number]
        places = np.flatnonzero(members)
        gaps.append(np.diff(places, prepend=-1) - 1)
        # +1, -1, +2, -2 ... are 0, 1, 2, 3 ..., going the shorter way round.
        codes.append(np.minimum(2 * members[places] - 2, 2 * (modulus - members[places]) - 1))
    return np.array([len(series) for series in gaps]), np.concatenate(gaps), np.concatenate(codes)


def follow_steps(
    old: Array, shift: int, mask: int, low: int, counts: Array, gaps: Array, codes: Array
) -> Array:
    """The whole new block."""
    classes, ranks = classes_of(old, shift, mask, low), rank_of(old, mask > 0, old.itemsize)
    cuts = np.cumsum(counts)[:-1]
    series = zip(np.split(gaps, cuts), np.split(codes.astype(np.int64), cuts), strict=True)
    for number, (class_gaps, class_codes) in enumerate(series):
        places = np.cumsum(class_gaps.astype(np.int64) + 1) - 1
        steps = (class_codes // 2 + 1) * (1 - 2 * (class_codes & 1))
        ranks[np.flatnonzero(classes == number)[places]] += steps
    return rank_of(ranks % (1 << 8 * old.itemsize), mask > 0, old.itemsize).astype(old.dtype)


def encode_steps(counts: Array, gaps: Array, codes: Array) -> Array:
    """Narrow a range of unbounded precision, and name a point in it."""
    low, span, words = 0, 1 << 62, 1
    for width, value, chance in _decisions(counts, gaps, codes):
        if width:
            span >>= width
            low += value * span
        else:
            bound = (span >> 16) * chance
            low, span = (low, bound) if value else (low + bound, span - bound)
        if span < MIN_RANGE:
            low, span, words = low << 32, span << 32, words + 1
    point = -(-low // MIN_RANGE)
    return np.frombuffer(point.to_bytes(4 * words, "big"), ">u4").astype(np.uint32)


def _decisions(counts: Array, gaps: Array, codes: Array) -> Iterator[tuple[int, int, int]]:
    """(0, bit, chance of a 1) for each modelled bit, and (width, value, 0) for uncoded bits."""
    cuts = np.cumsum(counts)[:-1]
    every = {COUNTS: [counts], GAPS: np.split(gaps, cuts), CODES: np.split(codes, cuts)}
    for kind, series in every.items():
        contexts: dict[tuple[int, int], tuple[int, int]] = {}
        mean, sign_bits = entropy.FIRST_MEANS[kind], int(kind == CODES)
        for index, number in (pair for one in series for pair in enumerate(one.tolist())):
            length = (mean | 2).bit_length()
            row = 2 * length + (mean >> length - 2 & 1)
            uncoded = entropy.uncoded_bits(row) + sign_bits
            symbol = number >> uncoded
            if symbol >= UNARY:
                octave = symbol.bit_length() - 1
                symbol, uncoded = UNARY - 3 + octave, uncoded + octave
            for passed in range(symbol + 1):
                first = entropy.first_probability(row, passed), entropy.PRIOR_WEIGHT
                chance, weight = contexts.get((row, passed), first)
                yield 0, passed < symbol, chance
                target = ONE - 32 if passed < symbol else 32
                chance += (target - chance) * (ONE // weight) >> 16
                contexts[row, passed] = chance, min(weight + 1, entropy.MAX_WEIGHT)
            while uncoded:
                width = min(uncoded, 16)
                uncoded -= width
                yield width, number >> uncoded & (1 << width) - 1, 0
            capped = min(number >> sign_bits << MEAN_BITS, 8 * mean + (2 << MEAN_BITS))
            mean += capped - mean >> min((index + 2).bit_length(), entropy.MEAN_WINDOW_BITS[kind])
