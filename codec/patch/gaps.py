"""The fast sparse payload: a byte for each gap and a byte for each step, through zstd.

It needs only the changes, where `steps.py` has to scan the whole block for exponents.
"""

from pulsecast.codec.errors import PatchError, WrongBaseError
from pulsecast.codec.kernels import sparse
from pulsecast.codec.model.dtypes import DType
from pulsecast.codec.model.table import Bytes
from pulsecast.codec.patch import dense
from pulsecast.codec.patch.changes import Changes, lanes


def encode(changes: Changes, dtype: DType) -> bytes:
    """`changes` must be in ascending order."""
    gaps, steps = map(dense.compress_skewed, sparse.to_bytes(*changes, dtype.exponent_bits > 0))
    return b"".join([len(gaps).to_bytes(4, "little"), gaps, steps])


def decode(payload: memoryview, old: Bytes, dtype: DType) -> Changes:
    end, before = 4 + int.from_bytes(payload[:4], "little"), lanes(old, dtype)
    if end >= len(payload):
        raise PatchError("a sparse frame has an impossible length")
    gaps = dense.decompress_up_to(payload[4:end], len(before))
    steps = dense.decompress_up_to(payload[end:], len(before) + len(old))
    fits, *found = sparse.from_bytes(before, gaps, steps, dtype.exponent_bits > 0)
    if not fits:
        raise WrongBaseError("a sparse frame does not fit the block that it was applied to")
    return Changes(*found)
