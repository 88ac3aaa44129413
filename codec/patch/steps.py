"""The small sparse payload: which weights of a block moved, and by how many representable steps."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.errors import PatchError, WrongBaseError
from pulsecast.codec.kernels import entropy, scan
from pulsecast.codec.model.dtypes import DType
from pulsecast.codec.model.table import Bytes
from pulsecast.codec.patch import changes
from pulsecast.codec.patch.changes import Changes


class Payload(NamedTuple):
    data: bytes
    mostly_leaps: bool  # most changes go further than a training step takes a weight


def encode(old: Bytes, new: Bytes, dtype: DType) -> Payload:
    before, after = changes.lanes(old, dtype), changes.lanes(new, dtype)
    shift, mask = dtype.exponent_shift, (1 << dtype.exponent_bits) - 1
    low = _lowest_exponent(before, shift, mask)
    counts, gaps, codes = scan.find_steps(before, after, shift, mask, low)
    words = entropy.encode_steps(counts, gaps, codes)
    leaps = int(np.count_nonzero(codes > 64))
    return Payload(bytes([low]) + words.tobytes(), 2 * leaps > len(codes))


def decode(payload: memoryview, old: Bytes, dtype: DType) -> Changes:
    lanes = changes.lanes(old, dtype)
    if len(payload) % 4 != 1:
        raise PatchError("a sparse frame has an impossible length")
    words = np.frombuffer(payload, np.uint32, offset=1).copy()
    sound, counts, gaps, codes = entropy.decode_steps(words, len(lanes))
    if not sound:
        raise PatchError("a sparse frame cannot be decoded")
    shift, mask = dtype.exponent_shift, (1 << dtype.exponent_bits) - 1
    positions, values = scan.follow_steps(lanes, shift, mask, payload[0], counts, gaps, codes)
    if len(positions) != len(gaps):
        raise WrongBaseError("a sparse frame does not fit the block that it was applied to")
    return Changes(positions, values, lanes.take(positions))


def _lowest_exponent(lanes: NDArray[Any], shift: int, mask: int) -> int:
    """Place the 16 classes so that they end where all but the largest 1% of weights do."""
    sample = lanes[:: len(lanes) // 256 | 1] >> shift & mask
    sample.sort()
    return max(int(sample[len(sample) * 99 // 100]) - (scan.CLASSES - 1), 0)
