"""The block table: a layout and the hash of each block. Its own hash names the version."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Protocol, TypeAlias

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.layout import Block, Layout
from pulsecast.codec.parallel import ordered_map

Bytes: TypeAlias = NDArray[np.uint8]

HASH_BYTES = 32
_MAGIC = b"PCTABLE1"


def digest(data: bytes | memoryview | Bytes) -> bytes:
    return blake3(data.data if isinstance(data, np.ndarray) else data).digest()


class Weights(Protocol):
    """Anything that blocks can be read from: arrays, checkpoint files, a store."""

    @property
    def layout(self) -> Layout: ...

    def read(self, block: Block) -> Bytes:
        """The block's bytes, which the caller must not change."""


class BlockTable:
    """A layout and the hash of each of its blocks. Its own hash is the version hash."""

    def __init__(self, layout: Layout, hashes: Sequence[bytes]) -> None:
        self.layout = layout
        self.hashes = list(hashes)

    @classmethod
    def of(cls, weights: Weights, threads: int = 1) -> "BlockTable":
        blocks = weights.layout.blocks
        hashes = ordered_map(lambda block: digest(weights.read(block)), blocks, threads)
        return cls(weights.layout, list(hashes))

    @cached_property
    def encoded(self) -> bytes:
        layout = self.layout.encoded
        return b"".join([_MAGIC, len(layout).to_bytes(8, "little"), layout, *self.hashes])

    @classmethod
    def decode(cls, encoded: bytes) -> "BlockTable":
        if not encoded.startswith(_MAGIC):
            raise CheckpointError("this is not a block table")
        end = 16 + int.from_bytes(encoded[8:16], "little")
        layout = Layout.decode(encoded[16:end])
        if len(encoded) != end + HASH_BYTES * len(layout.blocks):
            raise CheckpointError("the block table does not have one hash for each block")
        starts = range(end, len(encoded), HASH_BYTES)
        return cls(layout, [encoded[start : start + HASH_BYTES] for start in starts])

    @cached_property
    def version(self) -> bytes:
        return digest(self.encoded)


def parts_of(weights: Weights, name: str, first: int, end: int) -> Iterator[Bytes]:
    """A range of one tensor's bytes, a block at a time."""
    for block in weights.layout.blocks:
        offset = 0
        for other, start, size in block.spans:
            if other == name and start < end and first < start + size:
                data = weights.read(block)[offset : offset + size]
                yield data[max(first - start, 0) : end - start]
            offset += size
