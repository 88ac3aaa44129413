"""The block table: a layout and the hash of each block. Its own hash names the version."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Protocol, TypeAlias, runtime_checkable
from weakref import WeakKeyDictionary

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.layout import Block, Layout, Numbers
from pulsecast.codec.parallel import ordered_map

Bytes: TypeAlias = NDArray[np.uint8]

HASH_BYTES = 32
UNKNOWN = bytes(HASH_BYTES)
_MAGIC = b"PCTABLE1"
_hashed_starts = WeakKeyDictionary[Layout, blake3]()


def digest(data: bytes | memoryview | Bytes) -> bytes:
    return blake3(data.data if isinstance(data, np.ndarray) else data).digest()


class Weights(Protocol):
    """Anything that blocks can be read from: arrays, checkpoint files, a store."""

    @property
    def layout(self) -> Layout: ...

    def read(self, block: Block) -> Bytes:
        """The block's bytes, which the caller must not change."""


@runtime_checkable
class InRuns(Weights, Protocol):
    """Weights that can also be read with no Python for each block."""

    def read_run(self, blocks: Numbers) -> Bytes:
        """A copy of these blocks, end to end."""


class Hashes:
    """A hash for each block, in one array. One that is not known is `UNKNOWN`."""

    def __init__(self, words: Numbers) -> None:
        self.words = words  # four in each row

    @classmethod
    def unknown(cls, count: int) -> "Hashes":
        return cls(np.zeros((count, 4), np.int64))

    @classmethod
    def of(cls, hashes: Iterable[bytes | memoryview]) -> "Hashes":
        """Each item may be several hashes, end to end."""
        return cls(np.frombuffer(bytearray().join(hashes), np.int64).reshape(-1, 4))

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, index: int) -> bytes:
        return self.words[index].tobytes()  # type: ignore[no-any-return]

    def __setitem__(self, index: int, name: bytes) -> None:
        self.words[index] = np.frombuffer(name, np.int64)

    def __iter__(self) -> Iterator[bytes]:
        yield from self.words.view(f"V{HASH_BYTES}").ravel().tolist()

    @property
    def known(self) -> NDArray[np.bool_]:
        return (self.words != 0).view(np.uint32).ravel() != 0  # type: ignore[no-any-return]

    def at(self, blocks: Numbers) -> "Hashes":
        return Hashes(self.words[blocks])

    def copy(self) -> "Hashes":
        return Hashes(self.words.copy())

    def differ_from(self, other: "Hashes") -> NDArray[np.bool_]:
        return (self.words != other.words).view(np.uint32).ravel() != 0  # type: ignore[no-any-return]


def digests(blocks: Iterable[Bytes]) -> Hashes:
    """With no Python between one block and the next."""
    return Hashes.of(map(blake3.digest, map(blake3, blocks)))  # type: ignore[arg-type]


class Run:
    """A copy of some blocks, end to end. Its arrays go by their places in it."""

    def __init__(self, layout: Layout, blocks: Numbers, data: Bytes) -> None:
        self.blocks, self.data, self.kinds = blocks, data, layout.kinds[blocks]
        ends = (sizes := layout.block_sizes[blocks]).cumsum()
        self.views = [*map(data.__getitem__, map(slice, (ends - sizes).tolist(), ends.tolist()))]
        self.addresses: Numbers = data.ctypes.data + ends - sizes

    @classmethod
    def read(cls, source: InRuns, blocks: Numbers) -> "Run":
        return cls(source.layout, blocks, source.read_run(blocks))

    def matches(self, hashes: Hashes) -> NDArray[np.bool_]:
        """Which of its blocks have these hashes, one for each."""
        return ~digests(self.views).differ_from(hashes)


class BlockTable:
    """A layout and the hash of each of its blocks. Its own hash is the version hash."""

    def __init__(self, layout: Layout, hashes: Hashes) -> None:
        """It takes over `hashes`, which must not change."""
        self.layout, self.hashes = layout, hashes
        self.held: NDArray[np.bool_] | None = None  # which blocks, if it is of a part

    def cut_to(self, held: NDArray[np.bool_] | None, version: bytes | None = None) -> "BlockTable":
        """The table of a part, whose other hashes are unknown. It is still of the same version."""
        if held is None:
            return self
        table = BlockTable(self.layout, Hashes(self.hashes.words * held[:, None]))
        table.held, table.version = held, version or self.version
        return table

    @classmethod
    def of(cls, weights: Weights, threads: int = 1) -> "BlockTable":
        blocks = weights.layout.blocks
        hashes = ordered_map(lambda block: digest(weights.read(block)), blocks, threads)
        return cls(weights.layout, Hashes.of(hashes))

    @property
    def size_bytes(self) -> int:
        return len(_MAGIC) + 8 + len(self.layout.encoded) + self.hashes.words.nbytes

    @cached_property
    def encoded(self) -> bytes:
        return _start(self.layout) + self.hashes.words.tobytes()

    @classmethod
    def decode(cls, encoded: bytes, likely: Layout | None = None) -> "BlockTable":
        """It is quicker if its layout is the `likely` one."""
        if not encoded.startswith(_MAGIC):
            raise CheckpointError("this is not a block table")
        end = 16 + int.from_bytes(encoded[8:16], "little")
        given = encoded[16:end]
        layout = likely if likely and likely.encoded == given else Layout.decode(given)
        if len(encoded) != end + HASH_BYTES * len(layout.blocks):
            raise CheckpointError("the block table does not have one hash for each block")
        return cls(layout, Hashes.of([memoryview(encoded)[end:]]))

    @cached_property
    def version(self) -> bytes:
        hasher = _hashed_starts.get(self.layout) or blake3(_start(self.layout))
        _hashed_starts[self.layout] = hasher
        return hasher.copy().update(self.hashes.words.ravel().view(np.uint8).data).digest()


def _start(layout: Layout) -> bytes:
    return _MAGIC + len(layout.encoded).to_bytes(8, "little") + layout.encoded


def parts_of(weights: Weights, name: str, first: int, end: int) -> Iterator[Bytes]:
    """A range of one tensor's bytes, a block at a time."""
    for block in map(weights.layout.blocks.__getitem__, weights.layout.blocks_of(name)):
        offset = 0
        for other, start, size in block.spans:
            if other == name and start < end and first < start + size:
                data = weights.read(block)[offset : offset + size]
                yield data[max(first - start, 0) : end - start]
            offset += size
