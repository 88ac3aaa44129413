"""Where a strided view lies in flat memory, counted in lanes."""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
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

    @property
    def end(self) -> int:
        pairs = zip(self.sizes, self.strides, strict=True)
        return self.offset + 1 + sum((size - 1) * stride for size, stride in pairs)

    @property
    def is_nested(self) -> bool:
        """Whether its places ascend, which `locate` needs."""
        inner = (Region(0, self.sizes[n:], self.strides[n:]) for n in range(1, len(self.sizes) + 1))
        return all(stride >= rest.end for stride, rest in zip(self.strides, inner, strict=True))

    def read(self, lanes: NDArray[Any]) -> NDArray[Any]:
        if self.end > len(lanes):
            raise IndexError("the region is not inside the tensor")
        strides = [stride * lanes.itemsize for stride in self.strides]
        return as_strided(lanes[self.offset :], self.sizes, strides)

    def locate(self, places: NDArray[np.int64]) -> tuple[Any, NDArray[np.int64]]:
        """Which of these places are inside, and the flat index in the region of each that is."""
        rest = places - self.offset
        own, is_inside = np.zeros_like(rest), rest >= 0
        for size, stride in zip(self.sizes, self.strides, strict=True):
            index = rest if stride == 1 else rest // stride
            rest, own = rest - index * stride, own * size + index
            is_inside &= index < size
        is_inside &= rest == 0
        chosen = slice(None) if is_inside.all() else np.flatnonzero(is_inside)
        return chosen, own[chosen]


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
