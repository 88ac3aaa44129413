"""Kernels on runs of frames, so that no Python runs for each block.

A *checked* frame has a count of its changes, and a check of their positions and new values, after
the usual header. So it can be applied with no pass over the block.
"""

import numpy as np

from pulsecast.codec.kernels import entropy, golomb, nibbles, scan
from pulsecast.codec.kernels.jit import (
    copy_bytes,
    inlined,
    kernel,
    lanes_at,
    load_word,
    signed,
    store_word,
    unsigned,
)
from pulsecast.codec.kernels.scan import Array
from pulsecast.codec.kernels.sparse import write_lanes

FAST, SMALL, NIBBLES = 7, 8, 9  # the checked methods
CHECK_AT, COUNT_AT, PAYLOAD_AT = 33, 41, 45
FEW = 48  # changes, under which the small method is no smaller, and would scan a block for them


@inlined
def _mixed(word: int) -> int:
    """SplitMix64's finaliser. A linear sum of steps would be nearly the same on a wrong base."""
    word = (word ^ word >> 30 & (1 << 34) - 1) * -0x40A7B892E31B1A47
    word = (word ^ word >> 27 & (1 << 37) - 1) * -0x6B2FB644ECCEEE15
    return word ^ word >> 31 & (1 << 33) - 1


@kernel
def check_of(positions: Array, values: Array) -> int:
    total = 0
    for index in range(len(positions)):
        total += _mixed(signed(positions[index]) + 1 << 32 | signed(values[index]))
    return total


@kernel
def encode_small(
    old: Array, positions: Array, values: Array, shift: int, mask: int
) -> tuple[int, Array]:
    """The lowest exponent, and the coded words."""
    low = scan.lowest_exponent(old, shift, mask)
    counts, gaps, codes = scan.find_steps(old, positions, values, shift, mask, low)
    return low, entropy.encode_steps(counts, gaps, codes, 0)


@kernel
def decode_small(payload: Array, old: Array, shift: int, mask: int) -> tuple[int, Array, Array]:
    """1 if it fits, 0 if it does not and -1 if it makes no sense; the positions; the new values."""
    words = np.empty(max(len(payload) - 1, 0) // 4, np.uint32)
    copy_bytes(words, 0, payload, 1, 4 * len(words))
    is_sound, counts, gaps, codes = entropy.decode_steps(words, len(old), 0)
    if not is_sound or len(payload) % 4 != 1:
        return -1, np.empty(0, np.uint32), np.empty(0, old.dtype)
    positions, values = scan.follow_steps(old, shift, mask, signed(payload[0]), counts, gaps, codes)
    return signed(len(positions) == len(gaps)), positions, values


@kernel
def encode(
    addresses: Array,
    kinds: Array,
    bounds: Array,
    positions: Array,
    values: Array,
    olds: Array,
    is_fast: bool,
) -> tuple[Array, Array]:
    """Each block's frame's size, and the frames, whose hashes are still to be put in.

    `addresses` are the old blocks', and `kinds` their rows of `Layout.kinds`.
    """
    width, sizes, used = values.itemsize, np.empty(len(addresses), np.int64), 0
    out = np.empty(golomb.most_bytes(len(values), width) + (PAYLOAD_AT + 32) * len(sizes), np.uint8)
    for entry in range(len(sizes)):
        own, shift, mask = slice(bounds[entry], bounds[entry + 1]), kinds[entry, 2], kinds[entry, 3]
        count, payload, size = len(positions[own]), out[used + PAYLOAD_AT :], 0
        store_word(out, used + CHECK_AT, check_of(positions[own], values[own]))
        store_word(out, used + COUNT_AT, count)
        old = lanes_at(addresses[entry], kinds[entry, 0], values)
        if not mask and nibbles.are_packed(values[own], olds[own]):
            words = nibbles.encode(old, positions[own], values[own], olds[own])
            if 4 * len(words) < golomb.most_bytes(count, width):
                out[used], size = NIBBLES, copy_bytes(payload, 0, words, 0, 4 * len(words))
        if not size and not is_fast and count >= FEW:
            low, words = encode_small(old, positions[own], values[own], shift, mask)
            if 4 * len(words) < golomb.most_bytes(count, width):
                out[used], payload[0] = SMALL, low
                size = 1 + copy_bytes(payload, 1, words, 0, 4 * len(words))
        if not size:
            out[used] = FAST
            size = golomb.encode(positions[own], values[own], olds[own], mask > 0, payload)
        sizes[entry] = PAYLOAD_AT + size
        used += sizes[entry]
    return sizes, out[:used]


@inlined
def _count_in(frame: Array, lanes: int) -> int:
    """0 unless it is a checked frame that could be for a block of so many lanes."""
    count = 0
    if len(frame) > PAYLOAD_AT and FAST <= frame[0] <= NIBBLES:
        count = load_word(frame, COUNT_AT - 4) >> 32 & 0xFFFFFFFF
    return count if count <= lanes else 0


@kernel
def _read(
    frame: Array, lanes: Array, kind: Array, positions: Array, values: Array, olds: Array
) -> bool:
    payload = frame[PAYLOAD_AT:]
    if frame[0] == FAST:
        return golomb.decode(payload, lanes, kind[3] > 0, positions, values, olds)
    if frame[0] == NIBBLES:
        return nibbles.decode(payload, lanes, positions, values, olds)
    fits, places, news = decode_small(payload, lanes, kind[2], kind[3])
    if fits < 1 or len(places) != len(positions):
        return False
    for index in range(len(places)):
        positions[index], values[index] = places[index], news[index]
        olds[index] = lanes[places[index]]
    return True


@kernel
def apply(
    data: Array,
    places: Array,
    addresses: Array,
    kinds: Array,
    hashes: Array,
    bases: Array,
    like: Array,
) -> tuple[Array, Array, Array, Array, Array]:
    """Apply checked frames in place, and return the fields of their `Changes`.

    A row of `places` is a block, and its frame's offset and size in `data`. The other arrays go by
    block. It takes those whose lanes are as `like`'s, and whose hashes are their `bases`, and puts
    their new hashes in. A frame that fails in any way has written nothing, and is left out.
    """
    counts = np.zeros(len(places), np.int64)
    for entry in range(len(places)):
        block, start = places[entry, 0], places[entry, 1]
        differing = kinds[block, 1] ^ like.itemsize
        for word in range(4):
            differing |= hashes[block, word] ^ bases[block, word]
        if not differing:
            counts[entry] = _count_in(data[start : start + places[entry, 2]], kinds[block, 0])
    total, done = counts.sum(), 0
    blocks, bounds = np.empty(len(places), np.int64), np.zeros(len(places) + 1, np.int64)
    positions = np.empty(total, np.uint32)
    values, olds = np.empty(total, like.dtype), np.empty(total, like.dtype)
    for entry in range(len(places)):
        block, start = places[entry, 0], places[entry, 1]
        own = slice(bounds[done], bounds[done] + counts[entry])
        frame, at, news = data[start : start + places[entry, 2]], positions[own], values[own]
        lanes = lanes_at(addresses[block], kinds[block, 0], like)
        if not (counts[entry] and _read(frame, lanes, kinds[block], at, news, olds[own])):
            continue
        if check_of(at, news) == load_word(frame, CHECK_AT):
            write_lanes(lanes, at, news)
            for word in range(4):
                hashes[block, word] = load_word(frame, 1 + 8 * word)
            blocks[done], bounds[done + 1], done = block, bounds[done] + len(at), done + 1
    total = bounds[done]
    return blocks[:done], bounds[: done + 1], positions[:total], values[:total], olds[:total]


@kernel
def place(
    out: Array, bounds: Array, results: Array, slots: Array, sizes: Array, data: Array
) -> None:
    """Copy frames to those of their slots in `out` that have room, and put their hashes in."""
    start = 0
    for entry in range(len(slots)):
        slot = slots[entry]
        if bounds[slot + 1] > bounds[slot]:
            copy_bytes(out, bounds[slot], data, start, sizes[entry])
            copy_bytes(out, bounds[slot] + 1, results, 32 * slot, 32)
        start += sizes[entry]


@kernel
def number_frames(table: Array, keys: Array, first: int, sizes: Array, data: Array) -> Array:
    """As a patch's index has them: each frame's size, or -k if block k-1 has the same frame.

    `keys` gets each block's hash and a fingerprint of its frame, and `table` finds blocks by those.
    """
    numbers, start = sizes.copy(), 0
    for entry in range(len(sizes)):
        frame, key = data[start : start + sizes[entry]], keys[first + entry]
        start += len(frame)
        if not len(frame):
            continue
        fingerprint = len(frame)
        for at in range(0, len(frame), 8):
            word = load_word(frame, min(at, len(frame) - 8))
            fingerprint += _mixed(word + (at + 1) * -0x61C8864680B583EB)
        for word in range(4):
            key[word] = load_word(frame, 1 + 8 * word)
        key[4], slot = fingerprint, fingerprint & len(table) - 1
        while table[unsigned(slot)] and not np.array_equal(keys[table[slot] - 1], key):
            slot = slot + 1 & len(table) - 1
        if table[slot]:
            numbers[entry] = -table[slot]
        else:
            table[slot] = first + entry + 1
    return numbers
