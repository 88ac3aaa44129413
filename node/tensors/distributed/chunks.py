"""A rank's part of a tensor, as trainers describe it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pulsecast.node.tensors.regions import Region, simplest


class Slice(NamedTuple):
    """A plain tensor that is part of a larger one of `shape`, in which it starts at `offsets`."""

    tensor: Any
    offsets: Sequence[int]
    shape: Sequence[int]


class Chunk(NamedTuple):
    """A part of a tensor: for each dimension, the whole length, an offset and a size."""

    whole: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole_of(cls, shape: Sequence[int]) -> "Chunk":
        return cls(tuple(shape), (0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        return math.prod(self.sizes)

    def region(self, lanes: int) -> Region:
        """Where it lies in the whole, with `lanes` places for each element."""
        strides = [lanes * math.prod(self.whole[axis + 1 :]) for axis in range(len(self.whole))]
        offset = sum(at * stride for at, stride in zip(self.offsets, strides, strict=True))
        found = Region(offset, (*self.sizes, lanes), (*strides, 1))
        return simplest(found, found)[0]


def tile(chunks: Sequence[Chunk]) -> bool:
    """Whether these chunks of one tensor cover it exactly once."""
    if sum(chunk.volume for chunk in chunks) != math.prod(chunks[0].whole):
        return False
    starts = np.array([chunk.offsets for chunk in chunks], np.int64)
    ends = starts + np.array([chunk.sizes for chunk in chunks], np.int64)
    overlaps = ((starts[:, None] < ends) & (starts < ends[:, None])).all(axis=2)
    return int(overlaps.sum()) == len(chunks)
