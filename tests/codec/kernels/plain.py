"""The sparse payloads in plain numpy and Python integers: slow, and the format's definition.

Tests hold the compiled kernels to these twins, bit for bit.
"""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from pulsecast.codec.kernels import entropy
from pulsecast.codec.kernels.entropy import CODES, COUNTS, FIRST_HIGHS, GAPS, MEAN_BITS
from pulsecast.codec.kernels.scan import CLASSES, Array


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


def encode_steps(counts: Array, gaps: Array, codes: Array, usual_gap: int = 0) -> Array:
    """Push each choice onto one integer, last first, and set aside words as it outgrows 63 bits."""
    state, words = 0, []
    for start, slots, bits in reversed(list(_choices(counts, gaps, codes, usual_gap))):
        if state >= slots << 63 - bits:
            state, word = divmod(state, 1 << 32)
            words.append(word)
        state = (state // slots << bits) + start + state % slots
    while state:
        state, word = divmod(state, 1 << 32)
        words.append(word)
    return np.array(words[::-1], np.uint32)


def _choices(
    counts: Array, gaps: Array, codes: Array, usual_gap: int
) -> Iterator[tuple[int, int, int]]:
    """Each is (start, slots, bits): a run of slots, out of 2 ** bits."""
    means = list(entropy.FIRST_MEANS)
    if usual_gap:
        means[GAPS], means[CODES] = usual_gap << MEAN_BITS, 0
    rows: dict[tuple[int, int], tuple[list[int], int]] = {}
    for kind, index, number in _numbers(counts, gaps, codes):
        mean, sign_bits = means[kind], entropy.SIGN_BITS[kind]
        length = (mean | 2).bit_length()
        row = 2 * length + (mean >> length - 2 & 1)
        uncoded = entropy.uncoded_bits(row) + sign_bits
        symbol = bisect_right(FIRST_HIGHS, number >> uncoded) - 1
        first = entropy.first_starts(row), entropy.FIRST_WEIGHTS[kind]
        starts, weight = rows.get((kind, row), first)
        start, end = (fine >> entropy.FINE_BITS for fine in starts[symbol : symbol + 2])
        yield start, end - start, entropy.SCALE_BITS
        if symbol == entropy.ESCAPE:
            uncoded = number.bit_length() - 1
            yield uncoded, 1, entropy.LENGTH_BITS
        else:
            uncoded += (FIRST_HIGHS[symbol + 1] - FIRST_HIGHS[symbol]).bit_length() - 1
        yield number % (1 << uncoded), 1, uncoded

        pairs = zip(starts, [*entropy.certain_starts(symbol), starts[-1]], strict=True)
        moved = [fine + (goal - fine >> weight.bit_length()) for fine, goal in pairs]
        rows[kind, row] = moved, min(weight + 1, entropy.MAX_WEIGHT)
        capped = min(number >> sign_bits << MEAN_BITS, 8 * mean + (2 << MEAN_BITS))
        window_bits = min((index + 2).bit_length(), entropy.MEAN_WINDOW_BITS[kind])
        means[kind] += capped - mean >> window_bits


def _numbers(counts: Array, gaps: Array, codes: Array) -> Iterator[tuple[int, int, int]]:
    """In the order that they are sent, each after its series and its place in its class."""
    yield from ((COUNTS, index, count) for index, count in enumerate(counts.tolist()))
    places = (index for count in counts for index in range(count))
    for index, gap, code in zip(places, gaps.tolist(), codes.tolist(), strict=True):
        yield GAPS, index, gap
        yield CODES, index, code


def gaps_and_steps(old: Array, new: Array, is_float: bool) -> tuple[bytes, bytes]:
    """The two streams of a frame of gaps."""
    positions, width = np.flatnonzero(old != new), old.itemsize
    gaps = (np.diff(positions, prepend=-1) - 1).tolist()
    up = (rank_of(new, is_float, width) - rank_of(old, is_float, width))[positions] % (
        1 << 8 * width
    )
    codes = np.minimum(2 * up - 2, 2 * ((1 << 8 * width) - up) - 1)
    steps = (
        np.minimum(codes, 255).astype(np.uint8).tobytes() + new[positions[codes >= 255]].tobytes()
    )
    return b"".join(b"\xff" * (gap // 255) + bytes([gap % 255]) for gap in gaps), steps


def fast_payload(old: Array, new: Array, is_float: bool, low_bits: int, order: int) -> bytes:
    """Two bytes, then all the unary parts, then all the rest. Bits fill bytes from the lowest."""
    positions, width = np.flatnonzero(old != new), old.itemsize
    up = (rank_of(new, is_float, width) - rank_of(old, is_float, width))[positions] % (
        1 << 8 * width
    )
    codes = np.minimum(2 * up - 2, 2 * ((1 << 8 * width) - up) - 1).tolist()
    unary, rest = [], []
    for gap, code in zip((np.diff(positions, prepend=-1) - 1).tolist(), codes, strict=True):
        length = (number := code + (1 << order)).bit_length() - 1
        unary += [0] * (gap >> low_bits) + [1] + [0] * (length - order) + [1]
        rest += [gap >> n & 1 for n in range(low_bits)] + [number >> n & 1 for n in range(length)]
    streams = (np.packbits(np.array(bits, "u1"), bitorder="little") for bits in (unary, rest))
    return bytes([low_bits, order]) + b"".join(streams)


def nibbles_payload(old: Array, new: Array) -> bytes:
    """Steps with one class, over nibbles. In lanes of a byte, those have a sign and a magnitude."""
    pairs = (lanes.view(np.uint8).astype(np.int64) for lanes in (old, new))
    before, after = (np.stack([each & 15, each >> 4], axis=1).ravel() for each in pairs)
    if old.itemsize == 1:
        before, after = (np.where(each & 8, each ^ 7, each) for each in (before, after))
    places = np.flatnonzero(before != after)
    up = (after - before)[places] % 16
    gaps, codes = np.diff(places, prepend=-1) - 1, np.minimum(2 * up - 2, 2 * (16 - up) - 1)
    usual_gap = len(before) // int(np.count_nonzero(old != new))
    return encode_steps(np.array([len(places)]), gaps, codes, usual_gap).tobytes()


def check_of(positions: Array, values: Array) -> int:
    total = 0
    for position, value in zip(positions.tolist(), values.tolist(), strict=True):
        word = position + 1 << 32 | value
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % (1 << 64)
        word = (word ^ word >> 27) * 0x94D049BB133111EB % (1 << 64)
        total += word ^ word >> 31
    return total % (1 << 64)
