"""Kernels that take changes to the slots of a live model, and keep each slot's checksum.

A slot is a stretch of live memory, and a part is a region of one tensor that lies in a slot. Each
has a row in a table. A part's changes are those of its blocks that fall in its region. `starts`
and `members` list the parts that each block has.
"""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from pulsecast.codec.kernels import sums
from pulsecast.codec.kernels.jit import inlined, kernel, lanes_at, prefetch, signed, unsigned
from pulsecast.codec.kernels.scan import Array

ADDRESS, VOLUME, WIDTH = range(3)  # the columns of slots
# The columns of parts. Lanes are counted as if the model's blocks were all full. `dimensions` has a
# size and a stride for each axis of a region, and a size and a start in `offsets` for each digit of
# an order. A part moves in units: whole lanes, or so many nibbles for each.
SLOT, FIRST_LANE, EXTENT, LANES, FIRST_AXIS, AXES, DIGITS, OFFSET, UNITS = range(9)
UNCHECKED, SOUND, STRAYED, LEFT_OUT = range(4)  # a slot's state
AHEAD = 16  # changes; the slot is in the last level of the cache by then
MOST_FLIPS = 8  # that one change can take

Tables: TypeAlias = tuple[Array, Array, Array, Array, Array, Array]
Columns: TypeAlias = tuple[Array, Array, Array, Array, Array]


@inlined
def _own(row: Array, dimensions: Array, place: int) -> int:
    """The flat index in a region of a place within its extent, or -1 if that is not in it."""
    own, is_inside = 0, True
    for axis in range(row[FIRST_AXIS], row[FIRST_AXIS] + row[AXES]):
        size, stride = dimensions[unsigned(axis), 0], dimensions[unsigned(axis), 1]
        index = place if stride == 1 else signed(unsigned(place) // unsigned(stride))
        place, own, is_inside = (
            place - index * stride,
            own * size + index,
            is_inside & (index < size),
        )
    return own if is_inside and place == 0 else -1


@kernel
def _inside(
    row: Array, dimensions: Array, places: Array, index: int, high: int, shift: int
) -> tuple[int, int]:
    """The next range of changes that lies in one index of a region's first axis, as in one row."""
    size, stride = dimensions[row[FIRST_AXIS], 0], dimensions[row[FIRST_AXIS], 1]
    while index < high:
        start = (signed(places[index]) + shift) // stride * stride - shift
        end, reach = index, start + row[EXTENT] - (size - 1) * stride
        while end < high and places[unsigned(end)] < reach:
            end += 1
        if end > index:
            return index, end
        while index < high and places[unsigned(index)] < start + stride:
            index += 1
    return high, high


@inlined
def _landing(row: Array, dimensions: Array, offsets: Array, unit: int, skipped: int) -> int:
    """Where in its slot a unit of a region lies, leaving out some digits. Negative if nowhere."""
    at, first, left = signed(row[OFFSET]), row[FIRST_AXIS] + row[AXES], signed(unit)
    for digit in range(first + skipped, first + row[DIGITS]):
        size, start = dimensions[unsigned(digit), 0], dimensions[unsigned(digit), 1]
        rest = 0
        if left >= size:
            rest = signed(unsigned(left) // unsigned(size))
        at += offsets[unsigned(start + left - rest * size)]
        left = rest
    return at + left


@inlined
def _window(row: Array, first_lane: int, positions: Array) -> tuple[int, int, int]:
    """The range of a block's changes that is within a part's extent, and the shift to places."""
    shift = first_lane - row[FIRST_LANE]
    return (
        np.searchsorted(positions, -shift),
        np.searchsorted(positions, row[EXTENT] - shift),
        shift,
    )


@kernel
def _in_byte(lane: int, nibble: int, at: int) -> int:
    """A lane's nibble, as the signed byte that has only it, in the half where it lands."""
    return signed(np.int8((signed(lane) >> 4 * nibble & 15) << 4 * (at & 1)))


@kernel
def sum_slots(table: Array, slots: Array, keys: Array, like: Array, found: Array) -> None:
    """Put the checksum of each of these slots into `found`, if its lanes are as `like`'s."""
    for slot in slots:
        if table[slot, WIDTH] == like.itemsize:
            lanes = lanes_at(table[slot, ADDRESS], table[slot, VOLUME], like)
            found[slot] = sums.of_lanes(lanes, keys)


@kernel
def spread(row: Array, dimensions: Array, offsets: Array, lanes: Array, slot: Array) -> None:
    """Put all lanes of a part that has an order into a slot's bytes, which are zero there."""
    size, start = dimensions[row[FIRST_AXIS] + row[AXES]]
    inner, whole = offsets[start : start + size], slot.view(np.int8)
    wide = slot[: len(slot) // lanes.itemsize * lanes.itemsize].view(lanes.dtype)
    pairs = lanes.view(np.uint8)
    for outer in range(len(lanes) * row[UNITS] // size):
        base = _landing(row, dimensions, offsets, outer, 1)
        for index in range(size if base >= 0 else 0):
            at, unit = base + inner[index], outer * size + index
            if at >= 0 and row[UNITS] == 1:
                wide[unsigned(at)] = lanes[unsigned(unit)]
            elif at >= 0:
                whole[unsigned(at >> 1)] |= _in_byte(pairs[unsigned(unit >> 1)], unit & 1, at)


@kernel
def sweep(
    where: Tables,
    changes: Columns,
    block_lanes: int,
    chosen: tuple[int, int],
    states: Array,
    expected: Array,
    keys: Array,
) -> None:
    """Write changes into a range of slots on the host, each of which is checked first.

    The check pulls the slot into the cache, where the changes then find it.
    """
    slots, parts, dimensions, offsets, starts, members = where
    blocks, bounds, positions, values, olds = changes
    byte = np.empty(0, np.int8)
    for entry in range(len(blocks)):
        block, own = blocks[entry], slice(bounds[entry], bounds[entry + 1])
        places, news, before = positions[own], values[own], olds[own]
        for part in members[starts[block] : starts[block + 1]]:
            row, slot, added, strayed = parts[part], parts[part, SLOT], 0, 0
            if not chosen[0] <= slot < chosen[1] or states[slot] > SOUND:
                continue
            low, high, shift = _window(row, block * block_lanes, places)
            lanes = lanes_at(slots[slot, ADDRESS], slots[slot, VOLUME], values)
            pairs = lanes_at(slots[slot, ADDRESS], slots[slot, VOLUME], byte)
            is_run, units = row[EXTENT] == row[LANES], row[UNITS]
            is_plain = row[DIGITS] == 0 and row[OFFSET] == 0
            if high > low and states[slot] == UNCHECKED:
                found = sums.of_lanes(lanes, keys) if units == 1 else sums.of_lanes(pairs, keys)
                states[slot] = SOUND if found == expected[slot] else STRAYED
            high = high if states[slot] == SOUND else low
            index, end = low - 1, high if is_run else low
            while True:
                index += 1
                if index >= end:
                    index, end = _inside(row, dimensions, places, index, high, shift)
                    if index >= high:
                        break
                at = signed(places[unsigned(index)]) + shift
                if not is_run:
                    at = _own(row, dimensions, at)
                elif is_plain:
                    prefetch(lanes, signed(places[unsigned(min(index + AHEAD, high - 1))]) + shift)
                new, old = news[unsigned(index)], before[unsigned(index)]
                if at >= 0 and units == 1:
                    to = at if is_plain else _landing(row, dimensions, offsets, at, 0)
                    if to >= 0:
                        strayed |= signed(lanes[unsigned(to)] ^ old)
                        lanes[unsigned(to)] = new
                        added += sums.of_change(to, new, old, keys)
                elif at >= 0:
                    for nibble in range(units):
                        if not signed(new ^ old) >> 4 * nibble & 15:
                            continue
                        to = _landing(row, dimensions, offsets, at * units + nibble, 0)
                        if to >= 0:
                            now, was = _in_byte(new, nibble, to), _in_byte(old, nibble, to)
                            strayed |= (signed(pairs[to >> 1]) ^ was) & 15 << 4 * (to & 1)
                            pairs[to >> 1] ^= now ^ was
                            added += sums.of_change(to >> 1, now, was, keys)
            expected[slot] += added
            states[slot] = STRAYED if strayed else states[slot]


@kernel
def _flip(address: int, bits: int) -> int:
    """Up to 16 bits that are to be flipped at an address, below the number of their two bytes."""
    return address >> 1 << 16 | bits << 8 * (address & 1)


@kernel
def route(
    where: Tables,
    changes: Columns,
    block_lanes: int,
    is_wanted: Array,
    expected: Array,
    keys: Array,
    flips: Array,
    cursor: Array,
) -> bool:
    """List the changes of the slots that are wanted as flips, which commute.

    It returns False once `flips` is full, to go on from `cursor`: the count of flips, and the
    entry, the member and the change that it has come to.
    """
    slots, parts, dimensions, offsets, starts, members = where
    blocks, bounds, positions, values, olds = changes
    count, first_entry, first_member, first_index = cursor[0], cursor[1], cursor[2], cursor[3]
    width, mask = values.itemsize, 0xFFFF if values.itemsize > 1 else 0xFF
    for entry in range(first_entry, len(blocks)):
        block, own = blocks[entry], slice(bounds[entry], bounds[entry + 1])
        places, news, before = positions[own], values[own], olds[own]
        begin = max(starts[block], first_member) if entry == first_entry else starts[block]
        for member in range(begin, starts[block + 1]):
            row, slot, added = parts[members[member]], parts[members[member], SLOT], 0
            if not is_wanted[slot]:
                continue
            low, high, shift = _window(row, block * block_lanes, places)
            address, is_run, units = slots[slot, ADDRESS], row[EXTENT] == row[LANES], row[UNITS]
            skipped = first_index if entry == first_entry and member == first_member else 0
            index, end = max(low, skipped) - 1, high if is_run else low
            while True:
                index += 1
                if index >= end:
                    index, end = _inside(row, dimensions, places, index, high, shift)
                    if index >= high:
                        break
                at = signed(places[unsigned(index)]) + shift
                if not is_run:
                    at = _own(row, dimensions, at)
                if at < 0:
                    continue
                if count + MOST_FLIPS > len(flips):
                    expected[slot] += added
                    cursor[0], cursor[1], cursor[2], cursor[3] = count, entry, member, index
                    return False
                new, old = signed(news[unsigned(index)]), signed(before[unsigned(index)])
                if units == 1:
                    to = _landing(row, dimensions, offsets, at, 0)
                    if to >= 0:
                        added += sums.of_change(to, new, old, keys)
                        flips[unsigned(count)] = _flip(address + to * width, (new ^ old) & mask)
                        count += 1
                        upper = (new ^ old) >> 16 & mask
                        if width == 4 and upper:
                            flips[unsigned(count)] = _flip(address + to * width + 2, upper)
                            count += 1
                    continue
                for nibble in range(units):
                    if not (new ^ old) >> 4 * nibble & 15:
                        continue
                    to = _landing(row, dimensions, offsets, at * units + nibble, 0)
                    if to >= 0:
                        now, was = _in_byte(new, nibble, to), _in_byte(old, nibble, to)
                        added += sums.of_change(to >> 1, now, was, keys)
                        flips[unsigned(count)] = _flip(address + (to >> 1), (now ^ was) & 0xFF)
                        count += 1
            expected[slot] += added
    cursor[0], cursor[1:] = count, 0
    return True


def warm_up(widths: Iterable[int]) -> None:
    """Load or compile them for lanes of these many bytes, before an engine is paused."""
    none, rows = np.empty(0, np.int64), np.empty((0, 9), np.int64)
    keys, where = np.ones(sums.ROW, np.int32), (rows, rows, rows, none, none, none)
    for width in widths:
        lanes = np.empty(0, f"i{width}")
        changes = none, none, np.empty(0, np.uint32), lanes, lanes
        sums.of_lanes(lanes, keys)
        sweep(where, changes, 1, (0, 0), none, none, keys)
        sum_slots(rows, none, keys, lanes, none)
        route(where, changes, 1, np.empty(0, bool), none, keys, none, np.zeros(4, np.int64))
