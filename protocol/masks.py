"""Sets of pieces or blocks, as the bits of an integer."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from random import Random


def to_bytes(mask: int) -> bytes:
    return mask.to_bytes((mask.bit_length() + 7) // 8, "little")


def members(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


def pick(mask: int, rng: Random) -> int:
    """The first member at or after a random place."""
    start = int(rng.random() * mask.bit_length())
    rest = mask >> start
    return start + (rest & -rest).bit_length() - 1


@lru_cache(maxsize=64)
def runs(mask: int) -> list[tuple[int, int]]:
    """Where each run of members begins, and where it ends."""
    return [match.span() for match in re.finditer("1+", bin(mask)[:1:-1])]


class Tally:
    """How many neighbours have each unit. Plane k holds bit k of every count."""

    def __init__(self) -> None:
        self.planes: list[int] = []

    def add(self, mask: int) -> None:
        planes = self.planes
        for level, plane in enumerate(planes):
            if not mask:
                return
            planes[level], mask = plane ^ mask, plane & mask
        if mask:
            planes.append(mask)

    def remove(self, mask: int) -> None:
        for level, plane in enumerate(self.planes):
            self.planes[level], mask = plane ^ mask, ~plane & mask

    def anywhere(self) -> int:
        found = 0
        for plane in self.planes:
            found |= plane
        return found

    def more_than_once(self) -> int:
        found = 0
        for plane in self.planes[1:]:
            found |= plane
        return found

    def rarest(self, mask: int) -> int:
        for plane in reversed(self.planes):
            mask = mask & ~plane or mask
        return mask


def of(indices: Collection[int]) -> int:
    """In time that follows their number, which a sum of shifts would not."""
    data = bytearray(max(indices, default=0) // 8 + 1)
    for index in indices:
        data[index // 8] |= 1 << index % 8
    return int.from_bytes(data, "little")
