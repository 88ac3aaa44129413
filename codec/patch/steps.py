"""The small sparse payload: which weights of a block moved, and by how many representable steps."""

from typing import NamedTuple

import numpy as np

from pulsecast.codec.errors import PatchError, WrongBaseError
from pulsecast.codec.kernels import entropy, runs, scan
from pulsecast.codec.model.arrays import alias_of
from pulsecast.codec.model.dtypes import DType
from pulsecast.codec.model.table import Bytes
from pulsecast.codec.patch import changes


class Payload(NamedTuple):
    data: bytes
    mostly_leaps: bool  # most changes go further than a training step takes a weight


def encode(old: Bytes, new: Bytes, dtype: DType) -> Payload:
    found = changes.between(old, new, dtype.lane_bytes, spare=len(old))
    assert found
    lanes, field = alias_of(old).view(found.values.dtype), dtype.exponent_field
    low = scan.lowest_exponent(lanes, *field)
    counts, gaps, codes = scan.find_steps(lanes, found.positions, found.values, *field, low)
    words = entropy.encode_steps(counts, gaps, codes, 0)
    leaps = int(np.count_nonzero(codes > 64))
    return Payload(bytes([low]) + words.tobytes(), 2 * leaps > len(codes))


def decode(payload: memoryview, old: Bytes, dtype: DType) -> changes.Changes:
    data, lanes = np.frombuffer(payload, np.uint8), alias_of(old).view(f"u{dtype.lane_bytes}")
    fits, positions, values = runs.decode_small(data, lanes, *dtype.exponent_field)
    if fits < 0:
        raise PatchError("a sparse frame cannot be decoded")
    if not fits:
        raise WrongBaseError("a sparse frame does not fit the block that it was applied to")
    return changes.of_one(positions, values, old)
