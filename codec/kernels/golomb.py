"""Kernels of the fast sparse payload, which needs only the changes and never scans a block.

Each gap has a Rice code, and each step an exponential Golomb code. Their unary parts come first,
all together, so that a reader finds many in one word and no number waits for the one before it.
"""

import numpy as np

from pulsecast.codec.kernels.jit import (
    bit_length,
    copy_bytes,
    inlined,
    kernel,
    load_word,
    prefetch,
    signed,
    store_word,
    trailing_zeros,
    unsigned,
)
from pulsecast.codec.kernels.scan import Array, code_of, moved
from pulsecast.codec.kernels.sparse import AHEAD

MAX_GAP_BITS = 22  # a block has no more lanes than that
SAMPLES = 64  # steps, by which their code's order is chosen


@inlined
def most_bytes(count: int, width: int) -> int:
    """That the payload of so many changes can take, with room for a last store of a whole word."""
    return count * (5 + 2 * width) + 32


@inlined
def _best_order(values: Array, olds: Array, sign: int, modulus: int) -> int:
    best, least = 0, 1 << 30
    for order in range(8 * values.itemsize):
        bits = 0
        for at in range(0, len(values), len(values) // SAMPLES + 1):
            code = code_of(olds[at], values[at], sign, modulus)
            bits += 2 * bit_length(code + (1 << order)) - order
        if bits < least:
            best, least = order, bits
    return best


@kernel
def encode(positions: Array, values: Array, olds: Array, is_float: bool, out: Array) -> int:
    """Write the payload of one change or more into `out`, and return its size."""
    count, modulus = len(positions), 1 << 8 * values.itemsize
    sign = modulus >> 1 if is_float else 0
    mean = (signed(positions[-1]) + 1 - count) * 31 // (32 * count)
    low_bits, order = max(bit_length(mean) - 1, 0), _best_order(values, olds, sign, modulus)
    out[0], out[1] = low_bits, order
    rest = np.empty(7 * count + 16, np.uint8)
    after, used, held, word, rest_used, rest_held, rest_word = 0, 2, 0, 0, 0, 0, 0
    for index in range(count):
        gap, after = signed(positions[index]) - after, signed(positions[index]) + 1
        number = code_of(olds[index], values[index], sign, modulus) + (1 << order)
        length = bit_length(number) - 1
        held += gap >> low_bits
        while held > 20:
            out[unsigned(used)], used, held, word = word, used + 1, held - 8, 0
        word |= (1 | 2 << length - order) << held
        held += 2 + length - order
        store_word(out, used, word)
        used, word, held = used + (held >> 3), word >> (held & ~7), held & 7
        rest_word |= (gap & (1 << low_bits) - 1 | number - (1 << length) << low_bits) << rest_held
        rest_held += low_bits + length
        store_word(rest, rest_used, rest_word)
        rest_used, rest_word = rest_used + (rest_held >> 3), rest_word >> (rest_held & ~7)
        rest_held &= 7
    used, rest_used = used + (held > 0), rest_used + (rest_held > 0)
    copy_bytes(out, used, rest, 0, rest_used)
    return used + rest_used


@kernel
def decode(
    payload: Array, lanes: Array, is_float: bool, positions: Array, values: Array, olds: Array
) -> bool:
    """Fill the last three, which have the count as their length. Returns whether it all fits."""
    count, modulus = len(positions), 1 << 8 * lanes.itemsize
    if len(payload) < 3 or payload[0] > MAX_GAP_BITS or payload[1] >= 8 * lanes.itemsize:
        return False
    low_bits, order, sign = signed(payload[0]), signed(payload[1]), modulus >> 1 if is_float else 0
    padded = np.zeros(len(payload) + 8, np.uint8)  # so that a word can be read from any byte
    copy_bytes(padded, 0, payload, 0, len(payload))
    ones, found, at = np.empty(2 * count + 65, np.int32), 1, 2
    ones[0] = 15
    while found <= 2 * count and at < len(payload):
        word = load_word(padded, at)
        while word:
            ones[unsigned(found)], found = 8 * at + trailing_zeros(word), found + 1
            word &= word - 1
        at += 8
    if found <= 2 * count:
        return False
    bit, after, lengths = signed(ones[2 * count]) + 8 & ~7, 0, 0
    for index in range(count + AHEAD):  # the old values are on their way while later codes are read
        if index < count:
            middle = signed(ones[unsigned(2 * index + 1)])
            high = middle - signed(ones[unsigned(2 * index)]) - 1
            length = signed(ones[unsigned(2 * index + 2)]) - middle - 1 + order
            lengths, length = max(lengths, length), min(length, 32)
            word = load_word(padded, min(bit >> 3, len(payload))) >> (bit & 7)
            after += (high << low_bits | word & (1 << low_bits) - 1) + 1
            positions[unsigned(index)] = min(after, len(lanes)) - 1
            prefetch(lanes, after - 1)
            number = word >> low_bits & (1 << length) - 1 | 1 << length
            values[unsigned(index)], bit = number - (1 << order), bit + low_bits + length
        if index >= AHEAD:
            olds[unsigned(index - AHEAD)] = lanes[positions[unsigned(index - AHEAD)]]
    for index in range(count):
        values[index] = moved(olds[index], signed(values[index]), sign, modulus)
    return after <= len(lanes) and lengths <= 8 * lanes.itemsize and bit + 7 >> 3 == len(payload)
