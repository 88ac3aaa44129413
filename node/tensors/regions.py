"""Where a part of a tensor lies in flat memory, counted in lanes.

It serves both ends: a trainer's rank holds a region of each tensor, and so does an engine's.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from numpy.typing import NDArray


class Region(NamedTuple):
    """An offset, and a size and stride for each dimension."""

    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, view: Any, lane_bytes: int) -> "Region":
        """A torch tensor in its storage. Its elements are a whole number of lanes."""
        lanes = view.element_size() // lane_bytes
        strides = (*(stride * lanes for stride in view.stride()), 1)
        return cls(view.storage_offset() * lanes, (*view.shape, lanes), strides)

    @classmethod
    def run(cls, offset: int, length: int) -> "Region":
        return cls(offset, (length,), (1,))

    @property
    def volume(self) -> int:
        return math.prod(self.sizes)

    @property
    def end(self) -> int:
        pairs = zip(self.sizes, self.strides, strict=True)
        return self.offset + 1 + sum((size - 1) * stride for size, stride in pairs)

    @property
    def is_nested(self) -> bool:
        """Whether its places ascend, which all the methods on places need."""
        inner = (Region(0, self.sizes[n:], self.strides[n:]) for n in range(1, len(self.sizes) + 1))
        return all(stride >= rest.end for stride, rest in zip(self.strides, inner, strict=True))

    def read(self, lanes: NDArray[Any]) -> NDArray[Any]:
        if self.end > len(lanes):
            raise IndexError("the region is not inside the tensor")
        strides = [stride * lanes.itemsize for stride in self.strides]
        return as_strided(lanes[self.offset :], self.sizes, strides)

    def count_below(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each place, how many of the region's come before it."""
        rest = np.maximum(places - self.offset, 0)
        count, is_inside = np.zeros_like(rest), np.ones(len(rest), bool)
        for axis, (size, stride) in enumerate(zip(self.sizes, self.strides, strict=True)):
            index, rest = np.divmod(rest, stride)
            count += is_inside * np.minimum(index, size) * math.prod(self.sizes[axis + 1 :])
            is_inside &= index < size
        return count + (is_inside & (rest > 0))

    def places_of(self, own: NDArray[np.int64]) -> NDArray[np.int64]:
        """The place of each of these flat indices in the region."""
        places = np.full_like(own, self.offset)
        for size, stride in zip(self.sizes[:0:-1], self.strides[:0:-1], strict=True):
            outer = own // size
            places += (own - outer * size) * stride
            own = outer
        return places + own * self.strides[0]

    def put(self, target: NDArray[Any], shift: int, start: int, values: NDArray[Any]) -> None:
        """Write the region's `values` from `start` on, each at its place plus `shift`."""
        run = self.sizes[-1] if self.strides[-1] == 1 else 1
        head = min(-start % run, len(values))
        body = head + (len(values) - head) // run * run
        for first, last, length in ((0, head, head), (head, body, run), (body, len(values), 0)):
            if last > first:
                length = length or last - first
                starts = self.places_of(np.arange(start + first, start + last, length)) + shift
                runs = sliding_window_view(target, length, writeable=True)
                runs[starts] = values[first:last].reshape(-1, length)


def simplest(source: Region, target: Region) -> tuple[Region, Region]:
    """The same copy, with the source's strides descending, and as few dimensions as will do."""
    merged = [(1, 1, 1)]
    for stride, size, other in sorted(
        zip(source.strides, source.sizes, target.strides, strict=True)
    ):
        inner_size, inner, inner_other = merged[-1]
        if inner_size == 1 and size > 1:
            merged[-1] = size, stride, other
        elif (stride, other) == (inner_size * inner, inner_size * inner_other):
            merged[-1] = size * inner_size, inner, inner_other
        elif size > 1:
            merged.append((size, stride, other))
    sizes, strides, others = zip(*reversed(merged), strict=True)
    return Region(source.offset, sizes, strides), Region(target.offset, sizes, others)
