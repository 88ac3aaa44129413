"""Every method, on any pair of blocks, gives a frame that its reader accepts."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import BLOCK_BYTES, Block, Span
from pulsecast.codec.model.table import digest
from pulsecast.codec.patch import dense, frames
from pulsecast.codec.patch.coded import Coded
from pulsecast.codec.patch.container import Index, Patch, PatchWriter
from pulsecast.protocol.wire.messages import MAX_MESSAGE_BYTES, Priority
from tests.fleet import sent, with_options

METHODS = {
    "for files": frames.encode_change,
    "small": partial(frames.encode_for_nodes, is_fast=False),
    "fast": partial(frames.encode_for_nodes, is_fast=True),
    "whole": lambda block, _, new, result: frames.encode_whole(block, new, result),
    "raw": lambda block, _, new, result: frames.encode_whole(block, new, result, compress=False),
}
CONTENTS = {
    "noise": lambda rng, size: rng.integers(0, 256, size, np.uint8),
    "zeros": lambda _, size: np.zeros(size, np.uint8),
    "ones": lambda _, size: np.full(size, 255, np.uint8),
    "a pattern": lambda _, size: np.arange(size).astype(np.uint8),
}


def through_a_patch(frame):
    written, nothing = [], bytes(32)
    writer = PatchWriter(written.append, 1)
    writer.add(Coded.one(frames.result_hash(frame), frame))
    writer.finish(Index(nothing, nothing, nothing, nothing, 0, writer.frames), {})
    return Patch.from_bytes(b"".join(written)).frame(0)


@settings(max_examples=150)
@given(
    st.sampled_from(["BF16", "F32", "U8", "F8_E4M3", "I32", "I64", "F4"]),
    st.sampled_from([8, 64, 4096, 8 * 4099, 1 << 17, BLOCK_BYTES]),
    st.lists(st.sampled_from([*CONTENTS]), min_size=2, max_size=2),
    st.sampled_from([0, 1e-5, 0.01, 0.12, 0.16, 0.3, 0.9, 1]),
    st.integers(0, 1 << 32),
)
def test_any_pair_of_blocks(dtype, size, kinds, share, seed):
    rng, width = np.random.default_rng(seed), DTYPES[dtype].lane_bytes
    old, other = (CONTENTS[kind](rng, size) for kind in kinds)
    new = np.where(np.repeat(rng.random(size // width, np.float32) < share, width), other, old)
    block = Block(dtype, size, (Span("w", 0, size),))
    for name, encode in METHODS.items():
        frame = encode(block, old, new, digest(new))
        assert len(frame) <= frames.HEADER_BYTES + BLOCK_BYTES < MAX_MESSAGE_BYTES[Priority.BLOCK]
        assert np.array_equal(frames.decode(through_a_patch(frame), block, old).data, new), name


@pytest.mark.parametrize("dtype", ["U8", "F32"])
def test_a_stored_frame_that_compression_made_larger_than_its_block_opens(dtype):
    old, new = np.random.default_rng(0).integers(0, 256, (2, BLOCK_BYTES), np.uint8)
    frame = bytes([frames.Method.XOR_PLANES]) + digest(new)
    frame += dense.compress_planes(old ^ new, DTYPES[dtype])
    assert len(frame) > frames.HEADER_BYTES + BLOCK_BYTES
    block = Block(dtype, BLOCK_BYTES, (Span("w", 0, BLOCK_BYTES),))
    assert np.array_equal(frames.decode(through_a_patch(frame), block, old).data, new)


@with_options(({"codec": "fast"}, {}))
def test_blocks_that_do_not_compress_arrive_by_the_fast_method(pair):
    rng = np.random.default_rng(0)
    for _ in range(3):
        codes = rng.integers(0, 256, 2 * BLOCK_BYTES, np.uint8)
        assert np.array_equal(sent(pair, {"codes": codes}).weights()["codes"], codes)
    assert pair[1].status().snapshots_applied == 1
