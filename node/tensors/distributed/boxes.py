"""Where a rank's part of a tensor lies in the whole, as flat places in row-major order.

A box's own order is that of the whole, so any range of the whole holds one range of the box.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray


class Box(NamedTuple):
    """A part of a tensor: for each dimension, the whole length, an offset and a size."""

    whole: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def volume(self) -> int:
        return math.prod(self.sizes)

    def in_lanes(self, lanes: int) -> "Box":
        """The same with `lanes` places for each element, and as few dimensions as will do."""
        merged = [(lanes, 0, lanes)]
        for whole, offset, size in reversed([*zip(*self, strict=True)]):
            inner, inner_offset, inner_size = merged[-1]
            if inner_size == inner or size == 1:
                merged[-1] = whole * inner, offset * inner + inner_offset, size * inner_size
            else:
                merged.append((whole, offset, size))
        return Box(*zip(*reversed(merged), strict=True))

    def count_below(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each place in the whole, how many of this box's come before it."""
        count, is_inside = np.zeros_like(places), np.ones(len(places), bool)
        for axis, (offset, size) in enumerate(zip(self.offsets, self.sizes, strict=True)):
            index, places = np.divmod(places, math.prod(self.whole[axis + 1 :]))
            count += (
                is_inside * np.clip(index - offset, 0, size) * math.prod(self.sizes[axis + 1 :])
            )
            is_inside &= (offset <= index) & (index < offset + size)
        return count

    def places_of(self, own: NDArray[np.int64]) -> NDArray[np.int64]:
        """The place in the whole of each of these places in the box."""
        places, stride = own + self.offsets[-1], 1
        for axis in range(len(self.sizes) - 1, 0, -1):
            own = own // self.sizes[axis]
            skipped, stride = (
                stride * (self.whole[axis] - self.sizes[axis]),
                stride * self.whole[axis],
            )
            places += own * skipped + self.offsets[axis - 1] * stride
        return places

    def put(self, target: NDArray[Any], shift: int, start: int, values: NDArray[Any]) -> None:
        """Write the box's `values` from `start` on, each at its place in the whole plus `shift`."""
        run = self.sizes[-1]
        head = min(-start % run, len(values))
        body = head + (len(values) - head) // run * run
        for first, last, length in ((0, head, head), (head, body, run), (body, len(values), 0)):
            if last > first:
                length = length or last - first
                starts = self.places_of(np.arange(start + first, start + last, length)) + shift
                runs = sliding_window_view(target, length, writeable=True)
                runs[starts] = values[first:last].reshape(-1, length)


def tile(boxes: Sequence[Box]) -> bool:
    """Whether these boxes of one tensor cover it exactly once."""
    if sum(box.volume for box in boxes) != math.prod(boxes[0].whole):
        return False
    starts = np.array([box.offsets for box in boxes], np.int64)
    ends = starts + np.array([box.sizes for box in boxes], np.int64)
    overlaps = ((starts[:, None] < ends) & (starts < ends[:, None])).all(axis=2)
    return int(overlaps.sum()) == len(boxes)
