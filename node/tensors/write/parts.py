"""The parts of a live model, as the flat tables that kernels read."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.model.arrays import Tensor, bytes_at
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import BLOCK_BYTES, Layout
from pulsecast.node.tensors.regions import Region
from pulsecast.node.tensors.write import scattering


class Part(NamedTuple):
    """A region of one of a version's tensors, and the live memory that must hold the same."""

    name: str
    source: Region  # in the tensor
    blocks: range
    region: Region  # in those blocks, end to end
    width: int
    address: int  # if it is plain memory on the host, which the part does not keep alive; or 0
    target: Tensor | None  # if it is not

    @classmethod
    def of(cls, layout: Layout, name: str, source: Region, target: Tensor, skip: int = 0) -> "Part":
        """It begins so many bytes into the `target`."""
        width, (first, offset) = DTYPES[layout.tensors[name].dtype].lane_bytes, layout.places[name]
        skipped, start = divmod(offset + source.offset * width, BLOCK_BYTES)
        blocks = range(
            first + skipped, first + (offset + source.end * width - 1) // BLOCK_BYTES + 1
        )
        where = (target.address + skip, None) if target.is_direct else (0, target)
        return cls(name, source, blocks, source._replace(offset=start // width), width, *where)

    def fill(self, lanes: NDArray[Any]) -> None:
        if self.target:
            scattering.fill(self.target, lanes)
        else:
            bytes_at(self.address, self.source.volume * self.width)[:] = lanes.view(np.uint8)


def whole_parts(layout: Layout, tensors: Mapping[str, Tensor]) -> Iterator[Part]:
    """Plain memory is cut where the blocks are, so that each part fits the processor's cache."""
    for name, tensor in tensors.items():
        width, size = DTYPES[tensor.spec.dtype].lane_bytes, layout.sizes[name]
        step = BLOCK_BYTES if tensor.is_direct else max(size, 1)
        for start in range(0, size, step):
            source = Region.run(start // width, min(step, size - start) // width)
            yield Part.of(layout, name, source, tensor, start)


class Parts:
    """Parts in the order of their blocks. `kernels/placing.py` says what the tables hold."""

    def __init__(self, layout: Layout, parts: Iterable[Part]) -> None:
        self.all = sorted(parts, key=lambda part: (part.blocks.start, part.region.offset))
        self.keys = [(part.name, part.source) for part in self.all]
        rows, dimensions = [], list[tuple[int, int]]()
        for _, _, blocks, region, width, address, _ in self.all:
            lanes = (
                blocks.start * (BLOCK_BYTES // width) + region.offset,
                region.end - region.offset,
            )
            rows.append((address, region.volume, width, *lanes, len(dimensions), len(region.sizes)))
            dimensions += zip(region.sizes, region.strides, strict=True)
        table = np.array(rows, np.int64).reshape(-1, 7)
        pairs = sorted((block, n) for n, part in enumerate(self.all) for block in part.blocks)
        self._blocks, self._members = np.array(pairs, np.int64).reshape(-1, 2).T.copy()
        starts = self._blocks.searchsorted(np.arange(len(layout.blocks) + 1))
        self.tables = table, np.array(dimensions, np.int64).reshape(-1, 2), starts, self._members
        self.is_on_host, self._ends = table[:, 0] != 0, np.cumsum(table[:, 1] * table[:, 2])
        self.block_ranges = np.array([(p.blocks.start, p.blocks.stop) for p in self.all], np.int64)
        # A device is written an element at a time, and these have two lanes in each.
        self.is_wide = ~self.is_on_host & np.array(
            [DTYPES[layout.tensors[part.name].dtype].bits > 8 * part.width for part in self.all],
            bool,
        )

    def __len__(self) -> int:
        return len(self.all)

    def within(self, blocks: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Which parts have some of these blocks."""
        found = np.zeros(len(self), bool)
        found[self._members[blocks[self._blocks]]] = True
        return found

    def shares(self, count: int) -> list[tuple[int, int]]:
        """Up to so many ranges of parts, of about equal size."""
        cuts = self._ends.searchsorted(self._ends[-1:].sum() * np.arange(1, count) // count)
        return [*itertools.pairwise(sorted({0, *cuts.tolist(), len(self)}))]
