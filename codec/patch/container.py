"""The patch container: frames and blobs, then an index of them, then a checksum.

The index comes last so that a patch can be written in one pass, however large it is.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Annotated, TypeAlias

import msgspec
import numpy as np
from blake3 import blake3

from pulsecast.codec.errors import MALFORMED, CheckpointError, PatchError
from pulsecast.codec.files.listing import MAX_BLOB_BYTES, FileEntry, check_entries
from pulsecast.codec.model.layout import BLOCK_BYTES, Layout, Numbers
from pulsecast.codec.model.table import HASH_BYTES, Bytes, digest
from pulsecast.codec.parallel import for_each
from pulsecast.codec.patch import dense
from pulsecast.codec.patch.coded import Coded, Frames, frozen
from pulsecast.codec.patch.frames import HEADER_BYTES, Method, method_of

MAGIC = b"PCPATCH"
FORMAT_VERSION = 1
MAX_INDEX_BYTES = 128 << 20
# Stored patches of release 0.2 may have a block that zstd has made a little larger.
MAX_FRAME_BYTES = HEADER_BYTES + BLOCK_BYTES + BLOCK_BYTES // 128
START_BYTES = len(MAGIC) + 1
_END_BYTES = 8 + HASH_BYTES

Hash: TypeAlias = Annotated[bytes, msgspec.Meta(min_length=HASH_BYTES, max_length=HASH_BYTES)]
ReadAt: TypeAlias = Callable[[int, int], bytes]  # (offset, size) -> bytes


class Index(msgspec.Struct, omit_defaults=True):
    """What a patch says of itself, at its end; docs/formats.md gives each field."""

    base: Hash
    result: Hash
    base_layout: Hash
    unread: Hash  # of the hashes of base blocks that are neither kept nor read by a frame
    model_bytes: int
    # One number per result block: 0 for no frame, n for the next n bytes, -k for block k-1's.
    frames: list[Annotated[int, msgspec.Meta(gt=-(1 << 31), lt=1 << 31)]]
    layout: bytes | None = None
    base_ties: dict[str, str] = {}
    ties: dict[str, str] = {}
    files: list[FileEntry] | None = None
    blobs: list[tuple[Hash, int]] = []  # after the frames, each with its compressed size


class PatchWriter:
    """Writes a patch of so many blocks in one pass. `on_frames` hears the bytes that each adds."""

    def __init__(
        self,
        write: Callable[[bytes], object],
        blocks: int,
        on_frames: Callable[[list[int]], None] | None = None,
    ) -> None:
        self._write, self._on_frames = write, on_frames
        self._checksum = blake3()
        self._first_uses = np.zeros(2 << blocks.bit_length(), np.int64)
        self._keys = np.empty((blocks, 5), np.int64)
        self.frames: list[int] = []
        self._put(MAGIC + bytes([FORMAT_VERSION]))

    def add(self, run: Coded) -> None:
        """Call for the result's blocks in order. A frame that repeats is sent once."""
        from pulsecast.codec.kernels import runs  # numba takes a while to import

        known, done = (self._first_uses, self._keys), len(self.frames)
        assert done + len(run.sizes) <= len(self._keys)
        numbers = runs.number_frames(*known, done, run.sizes, frozen(run.data))
        if (is_repeat := numbers < 0).any():
            every = Frames(np.arange(len(numbers)), run.sizes, run.data)
            run = Coded.merged(run.results, [every], ~is_repeat)
        self.frames += numbers.tolist()
        for start in range(0, len(run.data), BLOCK_BYTES):  # larger strings would need new pages
            self._put(run.data[start : start + BLOCK_BYTES].tobytes())
        if self._on_frames:
            self._on_frames(run.sizes.tolist())

    def finish(self, index: Index, blobs: Mapping[bytes, bytes]) -> None:
        for name, blob in blobs.items():
            packed = dense.compress(np.frombuffer(blob, np.uint8))
            index.blobs.append((name, len(packed)))
            self._put(packed)
        encoded = msgspec.msgpack.encode(index)
        packed = dense.compress(np.frombuffer(encoded, np.uint8))
        self._put(packed + len(packed).to_bytes(4, "little") + len(encoded).to_bytes(4, "little"))
        self._write(self._checksum.digest())

    def _put(self, data: bytes) -> None:
        self._checksum.update(data)
        self._write(data)


class Patch:
    """A patch whose checksum and index have been checked. Frames are read when asked for."""

    def __init__(self, read_at: ReadAt, size_bytes: int, is_checked: bool = False) -> None:
        """One that `is_checked` has come in signed pieces, so its checksum is not read again."""
        self.read_at, self.size_bytes = read_at, size_bytes
        self._check_envelope(is_checked)
        self.index, body_end = self._read_index()
        self._locate(body_end)

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> "Patch":
        if not isinstance(data, bytes | bytearray | memoryview):
            raise PatchError(f"a patch is bytes, not a {type(data).__name__}")
        view = memoryview(data).cast("B")
        return cls(lambda offset, size: bytes(view[offset : offset + size]), len(view))

    @classmethod
    def from_descriptor(cls, descriptor: int) -> "Patch":
        size_bytes = os.fstat(descriptor).st_size
        return cls(lambda offset, size: os.pread(descriptor, size, offset), size_bytes)

    def frame(self, block_index: int) -> bytes:
        return self.read_at(int(self.offsets[block_index]), int(self.sizes[block_index]))

    def places(self, blocks: Numbers) -> Numbers:
        """A row for each of these blocks: itself, and its frame's offset and size."""
        return np.stack([blocks, self.offsets[blocks], self.sizes[blocks]], axis=1)

    def bounds(self) -> tuple[list[int], list[tuple[int, int]]]:
        """Where each block's own frame begins and the last ends; and which blocks share frames."""
        numbers = np.array(self.index.frames, np.int64)
        bounds = np.append(0, np.maximum(numbers, 0)).cumsum() + START_BYTES
        repeats = (numbers < 0).nonzero()[0]
        return bounds.tolist(), [
            *zip(repeats.tolist(), (-1 - numbers[repeats]).tolist(), strict=True)
        ]

    def headers(self, threads: int = 1, wanted: np.ndarray | bool = True) -> Bytes:
        """A row for each block: its frame's method and hash, or zeros if it has none."""
        found = np.zeros((len(self.sizes), HEADER_BYTES), np.uint8)

        def read(places: Numbers) -> None:
            places[:, 2] = HEADER_BYTES
            data, places = read_run(self.read_at, places)
            if len(data) < places[-1, 1] + HEADER_BYTES:
                raise PatchError("the patch is damaged: it is truncated")
            shape = len(data) - HEADER_BYTES + 1, HEADER_BYTES
            windows = np.ndarray(shape, np.uint8, data, strides=(1, 1))
            found[places[:, 0]] = windows[places[:, 1]]

        blocks = (self.sizes * wanted).nonzero()[0]
        for_each(read, in_runs(self.places(blocks), BLOCK_BYTES), threads)
        if (newest := found[:, 0].max(initial=0)) >= len(Method):
            method_of(bytes([newest]) * HEADER_BYTES)  # which raises
        return found

    def blob(self, entry: FileEntry) -> bytes | None:
        if entry.blob not in self.blob_spans:
            return None
        packed = memoryview(self.read_at(*self.blob_spans[entry.blob]))
        blob = dense.decompress(packed, entry.blob_bytes).tobytes()
        if digest(blob) != entry.blob:
            raise PatchError(f"the patch's copy of {entry.name} does not match its hash")
        return blob

    @cached_property
    def new_layout(self) -> Layout | None:
        try:
            return None if self.index.layout is None else Layout.decode(self.index.layout)
        except CheckpointError as error:
            raise PatchError(f"the patch is malformed: {error}") from None

    def result_layout(self, base: Layout) -> Layout:
        layout = self.new_layout or base
        # Sizes first: cutting a layout into blocks takes memory in proportion to its size.
        count = len(self.sizes)
        if layout.size_bytes > count * BLOCK_BYTES or len(layout.blocks) != count:
            raise PatchError("the patch is malformed: it does not have one entry for each block")
        for ties, known in ((self.index.ties, layout), (self.index.base_ties, base)):
            if any(a in known.tensors or owner not in known.tensors for a, owner in ties.items()):
                raise PatchError("the patch is malformed: it ties tensors that it does not have")
        return layout

    def _check_envelope(self, is_checked: bool) -> None:
        start = self.read_at(0, START_BYTES)
        if not start or not MAGIC.startswith(start[: len(MAGIC)]):
            raise PatchError("this is not a pulsecast patch")
        if self.size_bytes < START_BYTES + _END_BYTES:
            raise PatchError("the patch is damaged: it is truncated")
        if is_checked and start[-1] == FORMAT_VERSION:
            return
        checksum, end = blake3(), self.size_bytes - HASH_BYTES
        for offset in range(0, end, BLOCK_BYTES):
            checksum.update(self.read_at(offset, min(BLOCK_BYTES, end - offset)))
        intact = checksum.digest() == self.read_at(end, HASH_BYTES)
        if start[-1] != FORMAT_VERSION:
            doubt = "" if intact else ", or else the patch is damaged"
            raise PatchError(f"the patch has format version {start[-1]}; upgrade pulsecast{doubt}")
        if not intact:
            raise PatchError("the patch is damaged or truncated: its checksum does not match")

    def _read_index(self) -> tuple[Index, int]:
        sizes = self.read_at(self.size_bytes - _END_BYTES, 8)
        packed, plain = (int.from_bytes(half, "little") for half in (sizes[:4], sizes[4:]))
        start = self.size_bytes - _END_BYTES - packed
        if start < START_BYTES or plain > min(MAX_INDEX_BYTES, (1 << 24) + 64 * packed):
            raise PatchError("the patch is malformed: its index has an impossible size")
        encoded = dense.decompress(memoryview(self.read_at(start, packed)), plain)
        try:
            index = msgspec.msgpack.decode(encoded.data, type=Index)
            check_entries(index.files or [])
        except (CheckpointError, *MALFORMED) as error:
            raise PatchError(f"the patch is malformed: {error}") from None
        return index, start

    def _locate(self, body_end: int) -> None:
        numbers = np.array(self.index.frames, np.int64)
        sizes, repeats = np.maximum(numbers, 0), (numbers < 0).nonzero()[0]
        offsets, firsts = START_BYTES + sizes.cumsum() - sizes, -1 - numbers[repeats]
        is_odd = (sizes > MAX_FRAME_BYTES) | ((sizes > 0) & (sizes < HEADER_BYTES))
        if is_odd.any() or (firsts >= repeats).any() or not sizes[firsts].all():
            raise PatchError("the patch is malformed: a frame has an impossible size")
        offset = START_BYTES + int(sizes.sum())
        offsets[repeats], sizes[repeats] = offsets[firsts], sizes[firsts]
        self.offsets, self.sizes = offsets, sizes  # of each block's frame
        self.blob_spans: dict[bytes, tuple[int, int]] = {}
        for name, size in self.index.blobs:
            if not 0 < size <= 2 * MAX_BLOB_BYTES:
                raise PatchError("the patch is malformed: a file has an impossible size")
            self.blob_spans[name] = offset, size
            offset += size
        if offset != body_end:
            raise PatchError("the patch is malformed: its index does not match its contents")


def in_runs(places: Numbers, run_bytes: int) -> Iterator[Numbers]:
    """Rows as `Patch.places` gives them, in groups that each lie end to end in the patch."""
    if len(places):
        places = places[places[:, 1].argsort(kind="stable")]
        stretches = (places[:, 1] - places[0, 1]) // run_bytes
        is_apart = places[1:, 1] > places[:-1, 1] + places[:-1, 2]  # what is between may be absent
        ends = (((stretches[1:] != stretches[:-1]) | is_apart).nonzero()[0] + 1).tolist()
        yield from map(places.__getitem__, map(slice, [0, *ends], [*ends, None]))


def read_run(read_at: ReadAt, places: Numbers) -> tuple[bytes, Numbers]:
    """One such stretch, and the rows with their offsets in it."""
    start = int(places[0, 1])
    return read_at(start, int(places[-1, 1:].sum()) - start), places - np.array([0, start, 0])
