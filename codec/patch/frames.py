"""Frames: one block's change, or one whole block, with the hash of the result.

A frame is a method byte, the result's hash and a payload. It depends on no other frame.
"""

from collections.abc import Iterable
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pulsecast.codec.errors import PatchError, UnknownMethodError, WrongBaseError
from pulsecast.codec.model.arrays import address_of
from pulsecast.codec.model.dtypes import DTYPES, DType
from pulsecast.codec.model.layout import Block, Span, kind_of
from pulsecast.codec.model.table import HASH_BYTES, Bytes, Hashes, digest
from pulsecast.codec.patch import dense
from pulsecast.codec.patch.coded import Coded, Frames, apply_checked, checked_frames

if TYPE_CHECKING:
    from pulsecast.codec.patch.changes import Changes

HEADER_BYTES = 1 + HASH_BYTES
PROBE_WINDOWS = 4
PROBE_WINDOW_BYTES = 4096
SURELY_SPARSE = 2048  # a payload under 1/2048 of its block is not worth trying to beat
# Steps cost 40 ns a change to decode. Past this share of a block, that outweighs the bytes saved.
CROWDED = 0.3
SMALL_BLOCK_BYTES = 64 << 10
DENSE = 8  # one over 1/8 is tried against every other method


class Method(IntEnum):
    """How a frame's payload is coded; docs/formats.md defines each."""

    RAW = 0
    ZSTD = 1
    PLANES = 2
    XOR = 3
    XOR_PLANES = 4
    STEPS = 5
    GAPS = 6
    CHECKED_FAST = 7
    CHECKED_SMALL = 8
    CHECKED_NIBBLES = 9

    @property
    def needs_base(self) -> bool:
        return self >= Method.XOR


_METHODS = tuple(Method)


class Decoded(NamedTuple):
    """The block that a frame gave."""

    data: Bytes
    changes: "Changes | None"  # for a sparse frame, the same result as a list of changes


def method_of(frame: bytes | memoryview) -> Method:
    if len(frame) < HEADER_BYTES:
        raise PatchError("a frame is cut short")
    if frame[0] >= len(_METHODS):
        raise UnknownMethodError(f"a frame uses the unknown method {frame[0]}; upgrade pulsecast")
    return _METHODS[frame[0]]


def result_hash(frame: bytes | memoryview) -> bytes:
    return bytes(frame[1:HEADER_BYTES])


def encode_whole(block: Block, data: Bytes, result: bytes, compress: bool = True) -> bytes:
    method, payload = _smallest_whole(data, DTYPES[block.dtype]) if compress else _raw(data)
    return b"".join([bytes([method]), result, payload])


def encode_change(block: Block, old: Bytes, new: Bytes, result: bytes) -> bytes:
    """A frame for this change. Other methods are tried only where they may beat steps."""
    from pulsecast.codec.patch import steps  # numba takes a while to import, and hashing needs none

    dtype = DTYPES[block.dtype]
    sparse = None if _is_crowded(old, new, dtype) else steps.encode(old, new, dtype)
    options = [] if sparse is None else [(Method.STEPS, memoryview(sparse.data))]
    if sparse is None or sparse.mostly_leaps or len(sparse.data) * DENSE > len(new):
        flipped = old ^ new
        options += [_smallest_whole(new, dtype), (Method.XOR, memoryview(dense.compress(flipped)))]
        options.append((Method.XOR_PLANES, memoryview(dense.compress_planes(flipped, dtype))))
    elif _looks_repetitive(old, new, len(sparse.data)):
        options.append((Method.XOR, memoryview(dense.compress(old ^ new))))
    method, payload = min(options, key=lambda option: len(option[1]))
    return b"".join([bytes([method]), result, payload])


def encode_for_nodes(block: Block, old: Bytes, new: Bytes, result: bytes, is_fast: bool) -> bytes:
    """As `encode_change`, by a checked method wherever the changes are few enough to list."""
    from pulsecast.codec.patch import changes

    dtype = DTYPES[block.dtype]
    if (found := changes.between(old, new, dtype.lane_bytes)) and len(found.blocks):
        where, kinds = np.array([address_of(old)]), np.array([kind_of(block)])
        own = Frames(found.blocks, *checked_frames(found, where, kinds, is_fast))
        return Coded.merged(Hashes.of([result]), [own]).data.tobytes()
    if not is_fast:
        return encode_change(block, old, new, result)
    options = _raw(new), (Method.XOR_PLANES, memoryview(dense.compress_planes(old ^ new, dtype)))
    method, payload = min(options, key=lambda option: len(option[1]))
    return b"".join([bytes([method]), result, payload])


def decode(
    frame: bytes | memoryview, block: Block, old: Bytes | None = None, in_place: bool = False
) -> Decoded:
    """The block that a frame makes, checked against the frame's hash.

    With `in_place`, a sparse frame changes `old` itself, and puts it back if the check fails.
    """
    method, dtype = method_of(frame), DTYPES[block.dtype]
    payload = memoryview(frame)[HEADER_BYTES:]
    changes = None
    if method.needs_base and old is None:
        raise PatchError("a frame changes a block that the base does not have")
    if method >= Method.STEPS and old is not None:
        from pulsecast.codec.patch import gaps, steps

        # Copying comes first, because it pulls the block into the cache faster than a scan does.
        data = old if in_place and old.flags.writeable else old.copy()
        if method >= Method.CHECKED_FAST:
            changes = _apply_checked(frame, block, data)
        else:
            changes = (steps if method == Method.STEPS else gaps).decode(payload, data, dtype)
            changes.write_to(data)
    elif method in (Method.PLANES, Method.XOR_PLANES):
        data = dense.decompress_planes(payload, block.size_bytes, dtype)
    elif method in (Method.ZSTD, Method.XOR):
        data = dense.decompress(payload, block.size_bytes)
    else:
        data = np.frombuffer(payload, np.uint8)
    if method in (Method.XOR, Method.XOR_PLANES) and old is not None:
        data = data ^ old
    if len(data) != block.size_bytes or digest(data) != result_hash(frame):
        if changes:
            changes.reverse().write_to(data)
        blame = WrongBaseError if method.needs_base else PatchError
        raise blame(f"a frame for {block.spans[0].name!r} does not give the block it names")
    return Decoded(data, changes)


def warm_up(dtypes: Iterable[str], decodes: bool = True) -> None:
    """Load or compile the kernels for these dtypes now, so that the first patch does not wait."""
    from pulsecast.codec.kernels import placing, runs
    from pulsecast.codec.patch import changes, steps

    old, new, kinds = np.zeros(8, np.uint8), np.ones(8, np.uint8), [DTYPES[n] for n in dtypes]
    for dtype in kinds if decodes else ():
        found = changes.between(old, new, dtype.lane_bytes)
        assert found
        found.write_to(old.copy())
        block = Block(dtype.name, 8, (Span("", 0, 8),))
        frame = Frames.one(0, encode_for_nodes(block, old, new, digest(new), is_fast=True))
        decode(frame.data.data, block, old)
        runs.number_frames(np.zeros(2, np.int64), np.empty((1, 5), np.int64), 0, *frame[1:])
        steps.decode(memoryview(steps.encode(old, new, dtype).data), old, dtype)
    placing.warm_up({dtype.lane_bytes for dtype in kinds})


def _apply_checked(frame: bytes | memoryview, block: Block, data: Bytes) -> "Changes":
    places, where = np.array([[0, 0, len(frame)]]), np.array([address_of(data)])
    kinds, widths = np.array([kind_of(block)]), [DTYPES[block.dtype].lane_bytes]
    hashes = Hashes.unknown(1)
    if not (found := apply_checked(bytes(frame), places, where, kinds, widths, hashes, hashes)):
        raise WrongBaseError(f"a frame for {block.spans[0].name!r} does not fit its block")
    return found[0]


def _raw(data: Bytes) -> tuple[Method, memoryview]:
    return Method.RAW, data.data


def _smallest_whole(data: Bytes, dtype: DType) -> tuple[Method, memoryview]:
    options = [_raw(data), (Method.PLANES, memoryview(dense.compress_planes(data, dtype)))]
    sample = _probe(data)
    if len(dense.compress(sample)) * len(data) < 1.05 * len(options[1][1]) * len(sample):
        options.append((Method.ZSTD, memoryview(dense.compress(data))))
    return min(options, key=lambda option: len(option[1]))


def _is_crowded(old: Bytes, new: Bytes, dtype: DType) -> bool:
    """A probe says so first, and only then is the whole block compared."""
    if len(new) <= SMALL_BLOCK_BYTES:
        return False
    before, after = (_probe(data).view(f"u{dtype.lane_bytes}") for data in (old, new))
    seems_so = np.count_nonzero(before != after) > CROWDED * len(after)
    return bool(seems_so and np.count_nonzero(old != new) > len(new) / 8)


def _looks_repetitive(old: Bytes, new: Bytes, sparse_bytes: int) -> bool:
    """Changes in a regular pattern are cheaper to zstd than to a coder that models only chance."""
    if sparse_bytes * SURELY_SPARSE < len(new):
        return False
    flipped = _probe(old) ^ _probe(new)
    estimate = len(dense.compress(flipped)) * len(new) // len(flipped)
    return bool(flipped.any()) and estimate < 1.2 * sparse_bytes


def _probe(data: Bytes) -> Bytes:
    """A few evenly spaced windows of a block."""
    if len(data) <= 2 * PROBE_WINDOWS * PROBE_WINDOW_BYTES:
        return data
    stride = len(data) // PROBE_WINDOWS & ~7
    windows = data[: stride * PROBE_WINDOWS].reshape(PROBE_WINDOWS, stride)
    return windows[:, :PROBE_WINDOW_BYTES].ravel()
