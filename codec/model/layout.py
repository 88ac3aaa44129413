"""The layout of a model (names, dtypes, shapes) and its cut into blocks.

The cut defines the version hash, so the constants and rules in this file can never change.
"""

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from pulsecast.codec.caching import cached
from pulsecast.codec.errors import MALFORMED, CheckpointError
from pulsecast.codec.model.dtypes import DTYPES

BLOCK_BYTES = 4 << 20
SMALL_TENSOR_BYTES = 256 << 10
MEAN_GROUP_BYTES = 1 << 20
MAX_MODEL_BYTES = 8 << 40
MAX_TENSORS = 1 << 21
TENSOR_RECORD_BYTES = 400  # about what Python takes to describe one tensor, or one block
# One kernel call takes a run of blocks. The Python around a run of this size is under 2% of it.
RUN_BYTES = 64 << 20
COPIED_RUN_BYTES = 16 << 20  # of one from files, which malloc then reuses, and the cache can hold
LEAST_RUNS = 12  # so that the first pieces of a small model's patch can leave early too

Numbers: TypeAlias = NDArray[np.int64]


class TensorSpec(NamedTuple):
    """A tensor's name, dtype and shape."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].bits // 8


class Span(NamedTuple):
    """A byte range of one tensor."""

    name: str
    start: int
    size_bytes: int


class Block(NamedTuple):
    """Spans laid end to end. Equal blocks of two layouts hold the same weights' places."""

    dtype: str
    size_bytes: int
    spans: tuple[Span, ...]


class Layout:
    """A model's tensors in name order, and the blocks that they are cut into."""

    def __init__(self, tensors: Iterable[TensorSpec]) -> None:
        ordered = sorted(tensors)
        self.tensors = {tensor.name: tensor for tensor in ordered}
        if len(self.tensors) != len(ordered):
            raise CheckpointError("two tensors have the same name")
        self.sizes = {tensor.name: checked_size_bytes(tensor) for tensor in ordered}
        self.size_bytes = sum(self.sizes.values())
        if self.size_bytes > MAX_MODEL_BYTES or len(ordered) > MAX_TENSORS:
            raise CheckpointError(f"a model may have at most 8 TiB in {MAX_TENSORS:,} tensors")
        self.encoded = msgspec.msgpack.encode(ordered)
        self.hash = blake3(self.encoded).digest()

    @staticmethod
    @cached(lambda layout: layout.memory_bytes)
    def of(tensors: tuple[TensorSpec, ...]) -> "Layout":
        """A model's layout seldom changes between versions, so it is cut into blocks once."""
        return Layout(tensors)

    @staticmethod
    @cached(lambda layout: layout.memory_bytes)
    def decode(encoded: bytes) -> "Layout":
        try:
            layout = Layout(msgspec.msgpack.decode(encoded, type=list[TensorSpec]))
        except MALFORMED as error:
            raise CheckpointError(f"the layout is malformed: {error}") from None
        if layout.encoded != encoded:
            raise CheckpointError("the layout is not in canonical form")
        return layout

    @property
    def memory_bytes(self) -> int:
        """About how much memory this object takes, once it has been cut into blocks."""
        records = len(self.tensors) + self.size_bytes // BLOCK_BYTES
        return 3 * len(self.encoded) + TENSOR_RECORD_BYTES * records

    @cached_property
    def blocks(self) -> list[Block]:
        """Large tensors' blocks in name order, then the groups of small ones, dtype by dtype."""
        blocks = []
        small: dict[str, list[Span]] = {}
        for name, size in self.sizes.items():
            dtype = self.tensors[name].dtype
            if size >= SMALL_TENSOR_BYTES:
                for start in range(0, size, BLOCK_BYTES):
                    length = min(BLOCK_BYTES, size - start)
                    blocks.append(Block(dtype, length, (Span(name, start, length),)))
            elif size:
                small.setdefault(dtype, []).append(Span(name, 0, size))
        for dtype in sorted(small):
            blocks.extend(_group(dtype, small[dtype]))
        return blocks

    @cached_property
    def block_index(self) -> dict[Block, int]:
        return {block: index for index, block in enumerate(self.blocks)}

    @cached_property
    def dtypes(self) -> frozenset[str]:
        return frozenset(block.dtype for block in self.blocks)

    @cached_property
    def bytes_by_dtype(self) -> Counter[str]:
        sizes = Counter[str]()
        for name, size in self.sizes.items():
            sizes[self.tensors[name].dtype] += size
        return sizes

    @cached_property
    def kinds(self) -> Numbers:
        """A row for each block, as `kind_of` gives it."""
        return np.array([*map(kind_of, self.blocks)], np.int64).reshape(-1, 4)

    @cached_property
    def widths(self) -> list[int]:
        """Of its blocks' lanes."""
        return sorted({DTYPES[name].lane_bytes for name in self.dtypes})

    @cached_property
    def block_sizes(self) -> Numbers:
        return self.kinds[:, 0] * self.kinds[:, 1]

    def blocks_of(self, name: str) -> range:
        """The indices of those that a tensor lies in."""
        first = self.places.get(name, (0, 0))[0]
        return range(first, first - (-self.sizes[name] // BLOCK_BYTES))

    def runs(
        self,
        threads: int,
        blocks: Numbers | None = None,
        least: int = LEAST_RUNS,
        most_bytes: int = RUN_BYTES,
    ) -> list[Numbers]:
        """These blocks, or all, cut into runs that are each worth one job."""
        blocks = np.arange(len(self.blocks)) if blocks is None else blocks
        if not len(blocks):
            return []
        ends = np.cumsum(self.block_sizes[blocks])
        run_bytes = min(most_bytes, int(ends[-1]) // max(least, 2 * threads - 1) + 1)
        return np.split(blocks, np.flatnonzero(np.diff((ends - 1) // run_bytes)) + 1)

    @cached_property
    def places(self) -> dict[str, tuple[int, int]]:
        """For each tensor that is not empty, the block that it starts in, and at which byte."""
        places: dict[str, tuple[int, int]] = {}
        for index, block in enumerate(self.blocks):
            offset = 0
            for span in block.spans:
                places.setdefault(span.name, (index, offset))
                offset += span.size_bytes
        return places


def kind_of(block: Block) -> tuple[int, int, int, int]:
    """What kernels know of a block: its lanes, their width, and their exponents' shift and mask."""
    dtype = DTYPES[block.dtype]
    return block.size_bytes // dtype.lane_bytes, dtype.lane_bytes, *dtype.exponent_field


def checked_size_bytes(tensor: TensorSpec) -> int:
    name, dtype, shape = tensor
    if dtype not in DTYPES:
        raise CheckpointError(f"tensor {name!r} has the unknown dtype {dtype!r}")
    if len(shape) > 64 or (shape and not 0 <= min(shape) <= max(shape) < 1 << 62):
        raise CheckpointError(f"tensor {name!r} has an impossible shape")
    size, spare_bits = divmod(math.prod(shape) * DTYPES[dtype].bits, 8)
    if spare_bits:
        raise CheckpointError(f"tensor {name!r} does not fill a whole number of bytes")
    return size


def _group(dtype: str, spans: list[Span]) -> Iterator[Block]:
    """Pack small tensors into blocks.

    A group ends after a tensor picked by its own name and size, so that adding or removing a
    tensor moves no boundary outside its group.
    """
    group: list[Span] = []
    size = 0
    for span in spans:
        if size + span.size_bytes > BLOCK_BYTES:
            yield Block(dtype, size, tuple(group))
            group, size = [], 0
        group.append(span)
        size += span.size_bytes
        draw = zlib.crc32(span.name.encode()) * 0x9E3779B1 & 0xFFFFFFFF
        if draw * MEAN_GROUP_BYTES < span.size_bytes << 32:
            yield Block(dtype, size, tuple(group))
            group, size = [], 0
    if group:
        yield Block(dtype, size, tuple(group))
