"""The sparse payload: which weights of a block moved, and by how many representable steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.errors import PatchError, WrongBaseError
from pulsecast.codec.kernels import entropy, scan
from pulsecast.codec.model.dtypes import DType
from pulsecast.codec.model.layout import Block
from pulsecast.codec.model.table import Bytes


class Changes(NamedTuple):
    """Places in a block, in no particular order, with the lane values to put there and the old."""

    positions: NDArray[np.uint32]
    values: NDArray[Any]
    old_values: NDArray[Any]

    def write_to(self, block: Bytes) -> bool:
        """Returns whether the block had the old values."""
        return scan.scatter(block.view(self.values.dtype), *self)

    def write_among(self, block: Block, addresses: Sequence[int]) -> bool:
        """The same where the segments are at these addresses, which the caller keeps alive."""
        sizes = np.array([segment.size_bytes for segment in block.segments], np.int64)
        return scan.scatter_among(np.array(addresses, np.int64), sizes, *self)


class Payload(NamedTuple):
    data: bytes
    mostly_leaps: bool  # most changes go further than a training step takes a weight


def encode(old: Bytes, new: Bytes, dtype: DType) -> Payload:
    before, after = _lanes(old, dtype), _lanes(new, dtype)
    shift, mask = dtype.exponent_shift, (1 << dtype.exponent_bits) - 1
    low = _lowest_exponent(before, shift, mask)
    counts, gaps, codes = scan.find_steps(before, after, shift, mask, low)
    words = entropy.encode_steps(counts, gaps, codes)
    leaps = int(np.count_nonzero(codes > 64))
    return Payload(bytes([low]) + words.tobytes(), 2 * leaps > len(codes))


def decode(payload: memoryview, old: Bytes, dtype: DType) -> Changes:
    lanes = _lanes(old, dtype)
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


def _lanes(block: Bytes, dtype: DType) -> NDArray[Any]:
    """Read-only and aligned whatever came in, so that each kernel is compiled once per width."""
    lanes = block.view(f"u{dtype.lane_bytes}")
    if not lanes.flags.aligned:
        lanes = lanes.copy()
    lanes.flags.writeable = False
    return lanes


def _lowest_exponent(lanes: NDArray[Any], shift: int, mask: int) -> int:
    """Place the 16 classes so that they end where all but the largest 1% of weights do."""
    sample = lanes[:: len(lanes) // 256 | 1] >> shift & mask
    sample.sort()
    return max(int(sample[len(sample) * 99 // 100]) - (scan.CLASSES - 1), 0)
