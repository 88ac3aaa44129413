"""The compiled kernels agree with their plain twins, and survive any input."""

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from pulsecast.codec import CodecError
from pulsecast.codec.kernels import entropy, scan, sparse
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Block, Span
from pulsecast.codec.model.table import digest
from pulsecast.codec.patch import frames, gaps, steps
from tests.codec.kernels import plain

KINDS = ["BF16", "F16", "F32", "F8_E4M3", "F8_E5M2", "U8", "I16", "I32"]
SIZES = st.one_of(st.integers(1, 200), st.sampled_from([32767, 32768, 32769, 70_001]))


def lanes_pair(dtype, size, density, reach, seed):
    rng = np.random.default_rng(seed)
    old = rng.integers(0, 256, size * dtype.lane_bytes, np.uint8).view(f"u{dtype.lane_bytes}")
    moves = rng.integers(-reach, reach + 1, size) * (rng.random(size) < density)
    new = (old + moves).astype(old.dtype)
    return old, new


@given(
    st.sampled_from(KINDS),
    SIZES,
    st.sampled_from([0, 0.002, 0.05, 1]),
    st.sampled_from([1, 20, 2**31]),
    st.integers(0, 255),
    st.integers(0, 99),
)
def test_scans_match_their_twins(kind, size, density, reach, low, seed):
    dtype = DTYPES[kind]
    old, new = lanes_pair(dtype, size, density, reach, seed)
    mask = (1 << dtype.exponent_bits) - 1
    model = *dtype.exponent_field, low & mask

    changed = np.flatnonzero(old != new).astype(np.uint32)
    found = scan.find_steps(old, changed, new[changed], *model)
    for fast, slow in zip(found, plain.find_steps(old, new, *model), strict=True):
        np.testing.assert_array_equal(fast, slow)

    positions, values = scan.follow_steps(old, *model, *found)
    np.testing.assert_array_equal(positions, changed)
    rebuilt = old.copy()
    rebuilt[positions] = values
    np.testing.assert_array_equal(rebuilt, new)
    np.testing.assert_array_equal(plain.follow_steps(old, *model, *found), new)


@given(st.integers(0, 400), st.integers(0, 32), st.integers(0, 32), st.integers(0, 99))
def test_the_entropy_coder_matches_its_twin_and_round_trips(count, gap_bits, code_bits, seed):
    rng = np.random.default_rng(seed)
    counts = rng.multinomial(count, rng.dirichlet(np.ones(16) / 2))
    gaps = rng.integers(0, 1 << rng.integers(0, gap_bits + 1, count)).astype(np.uint32)
    codes = rng.integers(0, 1 << code_bits, count).astype(np.uint32)

    words = entropy.encode_steps(counts, gaps, codes, 0)
    np.testing.assert_array_equal(words, plain.encode_steps(counts, gaps, codes))
    sound, *decoded = entropy.decode_steps(words, count, 0)
    assert sound
    for got, sent in zip(decoded, (counts, gaps, codes), strict=True):
        np.testing.assert_array_equal(got, sent)


@settings(max_examples=400)
@given(st.sampled_from(KINDS), st.integers(0, 10**6), st.integers(1, 255), st.booleans())
def test_a_corrupt_payload_is_refused_or_stays_inside_the_block(kind, where, flip, cut):
    dtype = DTYPES[kind]
    old, new = (lanes.view(np.uint8) for lanes in lanes_pair(dtype, 1000, 0.05, 3, 0))
    payload = bytearray(steps.encode(old, new, dtype).data)
    payload[where % len(payload)] ^= flip
    try:
        found = steps.decode(memoryview(payload)[: where % 97 if cut else None], old, dtype)
    except CodecError:
        return
    assert found.positions.max(initial=0) < 1000


def test_more_changes_than_lanes_are_refused_before_allocation():
    counts = np.full(16, 10, np.int64)
    words = entropy.encode_steps(counts, np.zeros(160, np.uint32), np.zeros(160, np.uint32), 0)
    with pytest.raises(CodecError):
        steps.decode(memoryview(b"\0" + words.tobytes()), np.zeros(100, np.uint8), DTYPES["U8"])


@given(
    st.sampled_from(KINDS),
    SIZES,
    st.sampled_from([0.0002, 0.002, 0.05]),
    st.sampled_from([1, 200, 2**31]),
    st.integers(0, 99),
)
def test_checked_frames_match_their_twins_and_round_trip(kind, size, density, reach, seed):
    dtype = DTYPES[kind]
    old, new = lanes_pair(dtype, size, density, reach, seed)
    new[-1] = ~old[-1]
    before, after, changed = old.view("u1"), new.view("u1"), np.flatnonzero(old != new)
    block, is_float = (
        Block(kind, len(before), (Span("w", 0, len(before)),)),
        dtype.exponent_bits > 0,
    )
    for is_fast in (False, True):
        frame = frames.encode_for_nodes(block, before, after, digest(after), is_fast)
        assert int.from_bytes(frame[33:41], "little") == plain.check_of(changed, new[changed])
        assert int.from_bytes(frame[41:45], "little") == len(changed)
        data, found = frames.decode(frame, block, before)
        assert data.tobytes() == new.tobytes()
        np.testing.assert_array_equal(found.positions, changed)
        np.testing.assert_array_equal(found.old_values, old[changed])
    if frame[0] == frames.Method.CHECKED_NIBBLES:
        assert frame[45:] == plain.nibbles_payload(old, new)
    else:
        assert frame[45:] == plain.fast_payload(old, new, is_float, frame[45], frame[46])

    first, second = map(zstandard.compress, plain.gaps_and_steps(old, new, is_float))
    stored = memoryview(len(first).to_bytes(4, "little") + first + second)  # as 0.2 made them
    gaps.decode(stored, before, dtype).write_to(before)
    assert old.tobytes() == new.tobytes()


@settings(max_examples=600)
@given(
    st.sampled_from(KINDS), st.booleans(), st.integers(0, 10**6), st.integers(1, 255), st.booleans()
)
def test_a_damaged_checked_frame_gives_the_right_block_or_writes_nothing(
    kind, is_fast, at, flip, cut
):
    old, new = (lanes.view("u1") for lanes in lanes_pair(DTYPES[kind], 3000, 0.05, 3, 0))
    block = Block(kind, len(old), (Span("w", 0, len(old)),))
    frame = bytearray(frames.encode_for_nodes(block, old, new, digest(new), is_fast))
    frame[33 + at % (len(frame) - 33)] ^= flip
    fenced = np.concatenate([old, np.zeros(64, "u1")])
    try:  # which does not look at the hash, as a worker's memory store does not
        frames._apply_checked(bytes(frame[: at % len(frame) if cut else None]), block, fenced[:-64])
    except CodecError:
        new = old
    assert fenced.tobytes() == new.tobytes() + bytes(64)


def packed_pair(kind, size, density, seed):
    """4-bit codes of which some take a step, or go anywhere."""
    rng = np.random.default_rng(seed)
    old = rng.integers(0, 16, 8 * size, np.uint8)
    moves = rng.choice([1, 15, 1, 15, 8, 3], len(old)) * (rng.random(len(old)) < density)
    moves[1::2][:8] = 1
    pairs = (codes.astype(np.uint8) & 15 for codes in (old, old + moves))
    before, after = (codes[::2] | codes[1::2] << 4 for codes in pairs)
    return Block(kind, len(before), (Span("w", 0, len(before)),)), before, after


@given(
    st.sampled_from(["U8", "I32", "F4"]),
    st.sampled_from([300, 70_001]),
    st.sampled_from([0, 0.0002, 0.005]),
    st.integers(0, 99),
)
def test_packed_codes_are_coded_by_nibbles_as_their_twin_does(kind, size, density, seed):
    block, old, new = packed_pair(kind, size, density, seed)
    lanes = (data.view(f"u{DTYPES[kind].lane_bytes}") for data in (old, new))
    made = [frames.encode_for_nodes(block, old, new, digest(new), fast) for fast in (False, True)]
    assert made[0] == made[1] and made[0][0] == frames.Method.CHECKED_NIBBLES
    assert made[0][45:] == plain.nibbles_payload(*lanes)
    assert frames.decode(made[0], block, old).data.tobytes() == new.tobytes()


@settings(max_examples=400)
@given(st.sampled_from(["U8", "I32"]), st.integers(0, 10**6), st.integers(1, 255), st.booleans())
def test_a_damaged_frame_of_nibbles_gives_the_right_block_or_writes_nothing(kind, at, flip, cut):
    block, old, new = packed_pair(kind, 500, 0.01, 0)
    frame = bytearray(frames.encode_for_nodes(block, old, new, digest(new), False))
    frame[33 + at % (len(frame) - 33)] ^= flip
    fenced = np.concatenate([old, np.zeros(64, "u1")])
    try:
        frames._apply_checked(bytes(frame[: at % len(frame) if cut else None]), block, fenced[:-64])
    except CodecError:
        new = old
    assert fenced.tobytes() == new.tobytes() + bytes(64)


@given(st.lists(st.lists(st.integers(0, 9), max_size=40), min_size=1, max_size=4))
def test_lists_of_changes_are_merged_in_order(groups):
    """Each number says which list of its group has that position."""
    lists = [[np.flatnonzero(np.array(g) == n) for n in sorted(set(g))] for g in groups]
    positions = np.concatenate([np.empty(0, int), *(a for g in lists for a in g)]).astype("u4")
    counts = np.array([len(a) for group in lists for a in group], np.int64)
    given = np.cumsum([0, *map(len, lists)]), counts.cumsum() - counts, counts
    places, values = sparse.merge(*given, positions, (positions * 3).astype("u2"))
    assert places.tolist() == [n for group in groups for n in range(len(group))]
    assert values.tolist() == (places * 3).tolist()


@settings(max_examples=400)
@given(st.sampled_from(KINDS), st.binary(max_size=12), st.binary(max_size=20))
def test_any_gaps_and_steps_are_refused_or_stay_inside_the_block(kind, gap_bytes, step_bytes):
    dtype = DTYPES[kind]
    first, second = (zstandard.compress(stream) for stream in (gap_bytes, step_bytes))
    payload = len(first).to_bytes(4, "little") + first + second
    try:
        found = gaps.decode(memoryview(payload), np.zeros(300 * dtype.lane_bytes, "u1"), dtype)
    except CodecError:
        return
    assert found.positions.max(initial=0) < 300
