"""Kernels that read where a loader has put nibbles, from loads whose values spell numbers.

`digits` has a row of bytes for each such load, with the lowest digit first. `blank` is what a load
of zeros has left, which is not zero where the loader puts a constant of its own.
"""

from pulsecast.codec.kernels.jit import inlined, kernel, signed
from pulsecast.codec.kernels.scan import Array

LOW, HIGH, COUNT = range(3)


@inlined
def _spelled(digits: Array, at: int) -> int:
    number = 0
    for digit in range(len(digits)):
        number |= (signed(digits[digit, at >> 1]) >> 4 * (at & 1) & 15) << 4 * digit
    return number


@inlined
def _is_free(byte: int, at: int) -> bool:
    return not signed(byte) >> 4 * (at & 1) & 15


@kernel
def find_extents(blank: Array, digits: Array, extents: Array) -> bool:
    """Fill in the nibbles that spell each number from 1 on. False if one spells too large a one."""
    for at in range(2 * len(blank)):
        owner = _spelled(digits, at)
        if owner and _is_free(blank[at >> 1], at):
            if owner >= len(extents):
                return False
            if not extents[owner, COUNT]:
                extents[owner, LOW] = at
            extents[owner, HIGH] = at + 1
            extents[owner, COUNT] += 1
    return True


@kernel
def find_box(blank: Array, owners: Array, owner: int, digits: Array, row: int) -> tuple[int, ...]:
    """The first and last row and column of the indices that are spelled in an owner's nibbles."""
    top, bottom, left, right = 1 << 62, 0, row, 0
    for at in range(2 * len(blank)):
        if _spelled(owners, at) == owner and _is_free(blank[at >> 1], at):
            line, column = divmod(_spelled(digits, at), row)
            top, bottom = min(top, line), max(bottom, line)
            left, right = min(left, column), max(right, column)
    return top, bottom, left, right


@kernel
def find_places(
    blank: Array, owners: Array, owner: int, digits: Array, row: int, corner: int, places: Array
) -> bool:
    """Fill in where each nibble of that box lies. False if one lies in two places."""
    for at in range(2 * len(blank)):
        if _spelled(owners, at) == owner and _is_free(blank[at >> 1], at):
            line, column = divmod(_spelled(digits, at) - corner, row)
            if places[line, column] >= 0:
                return False
            places[line, column] = at
    return True


@kernel
def are_alike(rows: Array, first: int) -> bool:
    """Whether each row of places is all negative, or else the row that has `first`, shifted."""
    model, column = rows[first // rows.shape[1]], first % rows.shape[1]
    for row in rows:
        is_there, shift = row[column] >= 0, signed(row[column]) - signed(model[column])
        for index in range(len(row)):
            if is_there and model[index] >= 0:
                if row[index] < 0 or row[index] != model[index] + shift:
                    return False
            elif row[index] >= 0:
                return False
    return True
