"""The slots of a live model and the parts in them, as the flat tables that kernels read."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.model.arrays import Tensor, alias_of, bytes_at
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import BLOCK_BYTES, Layout, Numbers
from pulsecast.codec.model.table import Bytes
from pulsecast.node.tensors.regions import Region
from pulsecast.node.tensors.write import scattering
from pulsecast.node.tensors.write.orders import Order


class Part(NamedTuple):
    """A region of one of a version's tensors, and where it lies in some memory."""

    name: str
    source: Region
    width: int  # of the tensor's lanes
    order: Order | None = None  # None if they lie end to end
    offset: int = 0  # in the order's units

    @property
    def unit_bits(self) -> int:
        return 8 * self.width // (self.order.units if self.order else 1)

    @property
    def span(self) -> range:
        """The bytes that it lies among."""
        end = self.offset + (self.order.extent if self.order else self.source.volume)
        return range(self.offset * self.unit_bits // 8, -(-end * self.unit_bits // 8))

    @property
    def size_bits(self) -> int:
        return (self.order.count if self.order else self.source.volume) * self.unit_bits

    def lanes_in(self, data: Bytes, shift: int = 0) -> NDArray[Any]:
        """Its own, from bytes in which its tensor begins so many lanes in."""
        region = self.source._replace(offset=self.source.offset + shift)
        return np.ascontiguousarray(region.read(alias_of(data).view(f"i{self.width}"))).ravel()

    def put(self, lanes: NDArray[Any], memory: Bytes) -> None:
        """Into memory that is zero there."""
        from pulsecast.codec.kernels import placing

        if self.span.stop > len(memory):
            raise IndexError("the part is not inside its memory")
        if self.order is None:
            memory[self.span.start : self.span.stop] = lanes.view(np.uint8)
        else:
            dimensions, offsets = _digit_tables([self.order])
            row = 0, 0, 0, 0, 0, 0, len(dimensions[self.order]), self.offset, self.order.units
            placing.spread(np.array(row), np.array(dimensions[self.order]), offsets, lanes, memory)


class Slot(NamedTuple):
    """Live memory that must hold some parts, and zeros between them. It has one checksum."""

    parts: tuple[Part, ...]
    volume: int
    width: int  # of the lanes that it is summed in
    address: int  # if it is plain memory on the host, which the slot does not keep alive; or 0
    target: Tensor | None  # if it is not

    @classmethod
    def of(
        cls, parts: tuple[Part, ...], volume: int, width: int, target: Tensor, skip: int = 0
    ) -> "Slot":
        """It begins so many bytes into the `target`."""
        where = (target.address + skip, None) if target.is_direct else (0, target)
        return cls(parts, volume, width, *where)

    def made_of(self, found: Iterable[tuple[Part, NDArray[Any]]]) -> NDArray[Any]:
        """Its lanes, with only these of its parts."""
        memory = np.zeros(self.volume * self.width, np.uint8)
        for part, lanes in found:
            if part.order is None and len(self.parts) == 1:
                return lanes
            part.put(lanes, memory)
        return memory.view(f"i{self.width}")

    def fill(self, lanes: NDArray[Any]) -> None:
        if self.target:
            scattering.fill(self.target, lanes)
        else:
            bytes_at(self.address, self.volume * self.width)[:] = lanes.view(np.uint8)


def whole_slots(
    layout: Layout, tensors: Mapping[str, Tensor], starts: Mapping[str, int]
) -> Iterator[Slot]:
    """Plain memory is cut where the blocks are, so that each slot fits the processor's cache.

    Those that have `starts` hold only some rows, from that byte of the version's tensor on.
    """
    for name, tensor in tensors.items():
        width, first = DTYPES[tensor.spec.dtype].lane_bytes, starts.get(name, 0)
        end = first + tensor.spec.size_bytes
        cuts = range(first - first % BLOCK_BYTES + BLOCK_BYTES, end * tensor.is_direct, BLOCK_BYTES)
        for start, stop in itertools.pairwise((first, *cuts, end)) if end > first else ():
            source = Region.run(start // width, volume := (stop - start) // width)
            yield Slot.of((Part(name, source, width),), volume, width, tensor, start - first)


def blocks_of(layout: Layout, part: Part) -> tuple[range, int]:
    """The blocks that it lies in, and the lane of those at which its tensor begins."""
    (first, offset), lanes = layout.places[part.name], BLOCK_BYTES // part.width
    begin = offset // part.width
    skipped, last = (begin + part.source.offset) // lanes, (begin + part.source.end - 1) // lanes
    return range(first + skipped, first + last + 1), begin - skipped * lanes


class Slots:
    """Slots in the order of their blocks. `kernels/placing.py` says what the tables hold."""

    def __init__(self, layout: Layout, slots: Iterable[Slot]) -> None:
        placed = [([blocks_of(layout, part) for part in slot.parts], slot) for slot in slots]
        placed.sort(key=lambda pair: (pair[0][0][0].start, pair[0][0][1]))
        self.all = [slot for _, slot in placed]
        self.keys = [slot.parts for slot in self.all]
        digits, offsets = _digit_tables(p.order for key in self.keys for p in key if p.order)
        rows, ranges, dimensions = [], [], list[tuple[int, int]]()
        for number, (places, slot) in enumerate(placed):
            for (blocks, shift), (_, source, width, order, at) in zip(
                places, slot.parts, strict=True
            ):
                first = blocks.start * (BLOCK_BYTES // width) + shift + source.offset
                lanes = first, source.end - source.offset, source.volume
                own, units = (digits[order], order.units) if order else ([], 1)
                axes = len(dimensions), len(source.sizes), len(own)
                rows.append((number, *lanes, *axes, at, units))
                dimensions += [*zip(source.sizes, source.strides, strict=True), *own]
                ranges.append(blocks)
        parts = np.array(rows, np.int64).reshape(-1, 9)
        pairs = sorted((block, n) for n, blocks in enumerate(ranges) for block in blocks)
        self.blocks, members = np.array(pairs, np.int64).reshape(-1, 2).T.copy()
        self._holders = parts[members, 0]
        starts = self.blocks.searchsorted(np.arange(len(layout.blocks) + 1))
        self.rows = np.array([(s.address, s.volume, s.width) for s in self.all], np.int64)
        self.rows = self.rows.reshape(-1, 3)
        self.is_on_host, self._ends = self.rows[:, 0] != 0, self.rows[:, 1:].prod(1).cumsum()
        far = {n: slot.target for n, slot in enumerate(self.all) if slot.target}
        self.reaches = scattering.reaches_of(far, self.rows)
        axes_table = np.array(dimensions, np.int64).reshape(-1, 2)
        self.tables = self.rows, parts, axes_table, offsets, starts, members

    def __len__(self) -> int:
        return len(self.all)

    def within(self, blocks: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Which slots have some of these blocks."""
        found = np.zeros(len(self), bool)
        found[self._holders[blocks[self.blocks]]] = True
        return found

    def shares(self, count: int) -> list[tuple[int, int]]:
        """Up to so many ranges of slots, of about equal size."""
        cuts = self._ends.searchsorted(self._ends[-1:].sum() * np.arange(1, count) // count)
        return [*itertools.pairwise(sorted({0, *cuts.tolist(), len(self)}))]

    def blocks_in(self, share: tuple[int, int]) -> Numbers:
        """In order."""
        return np.extract((share[0] <= self._holders) & (self._holders < share[1]), self.blocks)


def _digit_tables(orders: Iterable[Order]) -> tuple[dict[Order, list[tuple[int, int]]], Numbers]:
    """Each order's rows of `dimensions`, and `offsets`."""
    rows, pool, start = dict[Order, list[tuple[int, int]]](), [np.empty(0, np.int64)], 0
    for order in dict.fromkeys(orders):
        for offsets in order.digits:
            rows.setdefault(order, []).append((len(offsets), start))
            pool.append(offsets)
            start += len(offsets)
    return rows, np.concatenate(pool)
