"""Kernels of the sparse payload for integers that hold 4-bit weights.

One step of a high nibble is a leap for its lane, and costs as many bits. So gaps and steps are
counted in nibbles here. There are no classes, so no block is scanned, and it suits any link.
"""

import numpy as np

from pulsecast.codec.kernels import entropy
from pulsecast.codec.kernels.jit import copy_bytes, inlined, kernel, signed, trailing_zeros
from pulsecast.codec.kernels.scan import Array, code_of, moved


@inlined
def _sign_of(lanes: Array) -> int:
    """Checkpoints pack 4-bit floats into bytes, and 4-bit integers into wider lanes."""
    return 8 if lanes.itemsize == 1 else 0


@inlined
def _usual_gap(lanes: Array, count: int) -> int:
    return 2 * lanes.itemsize * len(lanes) // count


@kernel
def are_packed(values: Array, olds: Array) -> bool:
    """A number that takes a step changes in its lowest nibble. Packed ones mostly do not."""
    others = 0
    for index in range(len(values)):
        others += (values[index] ^ olds[index]) & 15 == 0
    return 4 * others > len(values)


@kernel
def encode(lanes: Array, positions: Array, values: Array, olds: Array) -> Array:
    """The coded words, for one change or more."""
    each, count, after = 2 * lanes.itemsize, 0, 0
    gaps, codes = np.empty((2, each * len(positions)), np.uint32)
    for index in range(len(positions)):
        old, new = signed(olds[index]), signed(values[index])
        differing = old ^ new
        while differing:
            shift = trailing_zeros(differing) & ~3
            place = signed(positions[index]) * each + (shift >> 2)
            gaps[count] = place - after
            codes[count] = code_of(old >> shift & 15, new >> shift & 15, _sign_of(lanes), 16)
            count, after, differing = count + 1, place + 1, differing & ~(15 << shift)
    usual = _usual_gap(lanes, len(positions))
    return entropy.encode_steps(np.full(1, count), gaps[:count], codes[:count], usual)


@kernel
def decode(payload: Array, lanes: Array, positions: Array, values: Array, olds: Array) -> bool:
    """Fill the last three, which have a place for each lane. Returns whether it all fits."""
    words, each = np.empty(len(payload) // 4, np.uint32), 2 * lanes.itemsize
    copy_bytes(words, 0, payload, 0, 4 * len(words))
    usual = _usual_gap(lanes, len(positions))
    is_sound, _, gaps, codes = entropy.decode_steps(words, each * len(positions), usual)
    place, count = -1, 0
    for index in range(len(gaps)):
        place += signed(gaps[index]) + 1
        lane, shift = place // each, 4 * (place % each)
        if not count or lane != positions[count - 1]:
            if lane >= len(lanes) or count == len(positions):
                return False
            positions[count], values[count], olds[count] = lane, lanes[lane], lanes[lane]
            count += 1
        old = signed(lanes[lane]) >> shift & 15
        values[count - 1] ^= (old ^ moved(old, signed(codes[index]), _sign_of(lanes), 16)) << shift
    return is_sound and count == len(positions) and len(payload) % 4 == 0
