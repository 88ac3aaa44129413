"""The sparse payload that release 0.2 made on fast links. Stored patches and mirrors have it."""

import numpy as np

from pulsecast.codec.errors import PatchError, WrongBaseError
from pulsecast.codec.model.dtypes import DType
from pulsecast.codec.model.table import Bytes
from pulsecast.codec.patch import changes, dense

ESCAPE = 255  # as a gap: go on by that many; as a step: the new value is given in full


def decode(payload: memoryview, old: Bytes, dtype: DType) -> changes.Changes:
    end, lanes = 4 + int.from_bytes(payload[:4], "little"), old.view(f"u{dtype.lane_bytes}")
    if end >= len(payload):
        raise PatchError("a sparse frame has an impossible length")
    gaps = dense.decompress_up_to(payload[4:end], len(lanes)).astype(np.int64)
    steps = dense.decompress_up_to(payload[end:], len(lanes) + len(old))
    positions = np.cumsum(gaps + (gaps != ESCAPE))[gaps != ESCAPE] - 1
    codes, given = steps[: len(positions)].astype(np.int64), steps[len(positions) :]
    is_whole = (
        len(codes) == len(positions) and len(given) == lanes.itemsize * (codes == ESCAPE).sum()
    )
    if not is_whole or positions.max(initial=0) >= len(lanes):
        raise WrongBaseError("a sparse frame does not fit the block that it was applied to")
    sign = 1 << 8 * lanes.itemsize - 1 if dtype.exponent_bits else 0

    def rank(lane: np.ndarray) -> np.ndarray:
        return lane ^ np.maximum((lane & sign) - 1, 0)  # type: ignore[no-any-return]

    moves = (codes // 2 + 1) * (1 - 2 * (codes & 1))
    values = rank(rank(lanes[positions].astype(np.int64)) + moves).astype(lanes.dtype)
    values[codes == ESCAPE] = given.view(lanes.dtype)
    return changes.of_one(positions.astype(np.uint32), values, old)
