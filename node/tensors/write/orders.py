"""How a loader rearranges a region of a tensor, in a few small tables."""

import dataclasses
import functools
import math

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.model.layout import Numbers

ABSENT = -1 << 56  # so that any sum with it is negative
DIGIT = 4096  # values at most, where there is a choice, so that a table stays in the nearest cache


@dataclasses.dataclass(frozen=True, eq=False)
class Order:
    """A unit's flat index is cut into digits, and it lands at the sum of an offset for each.

    That covers strides, tiles, swizzles and shuffled rows alike. An order with no pattern at all
    has one digit, and so an offset for every unit. Tensors of one shape share their order.
    """

    digits: tuple[Numbers, ...]  # the lowest first
    units: int = 1  # in a lane: itself, or its nibbles

    @functools.cached_property
    def extent(self) -> int:
        return 1 + sum(int(offsets.max()) for offsets in self.digits)

    @functools.cached_property
    def count(self) -> int:
        """Of the units that land at all."""
        return math.prod(int((offsets >= 0).sum()) for offsets in self.digits)

    @property
    def size_bytes(self) -> int:
        return sum(offsets.nbytes for offsets in self.digits)

    @staticmethod
    @functools.lru_cache(256)
    def of_strides(sizes: tuple[int, ...], strides: tuple[int, ...]) -> "Order | None":
        """None if the lanes stay as they are."""
        if all(stride == math.prod(sizes[axis + 1 :]) for axis, stride in enumerate(strides)):
            return None
        digits = []
        for size, stride in zip(sizes[::-1], strides[::-1], strict=True):
            while size > 1:
                inner = _ways_to_cut(size)[0]
                digits.append(np.arange(inner) * stride)
                size, stride = size // inner, stride * inner
        return Order(tuple(digits)) if digits else None

    @staticmethod
    def of_nibbles(places: NDArray[np.int32], lane: int) -> "Order | None":
        """From where each nibble lands, or -1, in lanes of so many. None if they stay so."""
        from pulsecast.codec.kernels import spelling

        def first() -> int:
            return int((places >= 0).argmax())

        head = places[first() // lane * lane :][:lane]
        if spelling.are_alike(places.reshape(-1, lane), first()):
            is_whole = head[0] >= 0 and (np.diff(head) == 1).all()
            if is_whole and not (np.maximum(places[::lane], 0) % lane).any():
                places, lane = places[::lane] // np.int32(lane), 1
        if lane == 1 and places[0] == 0 and (np.diff(places) == 1).all():
            return None
        digits = []
        while len(places) > DIGIT:
            at, cuts = first(), _ways_to_cut(len(places))
            rows = next(r for n in cuts if spelling.are_alike(r := places.reshape(-1, n), at))
            row = rows[at // rows.shape[1]].astype(np.int64)
            digits.append(np.where(row < 0, ABSENT, row - (low := row[row >= 0].min())))
            column = rows[:, at % rows.shape[1]]
            places = np.where(column < 0, -1, column - (places[at] - low)).astype(np.int32)
        return Order((*digits, np.where(places < 0, ABSENT, places.astype(np.int64))), lane)


def _ways_to_cut(size: int) -> list[int]:
    """Its divisors above 1, with the best sizes for a digit first."""
    small = [n for n in range(1, math.isqrt(size) + 1) if not size % n]
    divisors = {*small, *(size // n for n in small)} - {1}
    return sorted(divisors, key=lambda n: -n if n <= DIGIT else n)
