"""The patch container: frames and blobs, then an index of them, then a checksum.

The index comes last so that a patch can be written in one pass, however large it is.
"""

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Annotated, NamedTuple, TypeAlias

import msgspec
import numpy as np
from blake3 import blake3

from pulsecast.codec.errors import MALFORMED, CheckpointError, PatchError
from pulsecast.codec.files.listing import MAX_BLOB_BYTES, FileEntry, check_entries
from pulsecast.codec.model.layout import BLOCK_BYTES, Layout
from pulsecast.codec.model.table import HASH_BYTES, digest
from pulsecast.codec.patch import dense
from pulsecast.codec.patch.frames import HEADER_BYTES

MAGIC = b"PCPATCH"
FORMAT_VERSION = 1
MAX_INDEX_BYTES = 128 << 20
# Stored patches of release 0.2 may have a block that zstd has made a little larger.
MAX_FRAME_BYTES = HEADER_BYTES + BLOCK_BYTES + BLOCK_BYTES // 128
START_BYTES = len(MAGIC) + 1
_END_BYTES = 8 + HASH_BYTES

Hash: TypeAlias = Annotated[bytes, msgspec.Meta(min_length=HASH_BYTES, max_length=HASH_BYTES)]
ReadAt: TypeAlias = Callable[[int, int], bytes]  # (offset, size) -> bytes


class Span(NamedTuple):
    """A range of bytes in a patch."""

    offset: int
    size_bytes: int


class Index(msgspec.Struct, omit_defaults=True):
    """What a patch says of itself, at its end; docs/formats.md gives each field."""

    base: Hash
    result: Hash
    base_layout: Hash
    unread: Hash  # of the hashes of base blocks that are neither kept nor read by a frame
    model_bytes: int
    # One number per result block: 0 for no frame, n for the next n bytes, -k for block k-1's.
    frames: list[int]
    layout: bytes | None = None
    base_ties: dict[str, str] = {}
    ties: dict[str, str] = {}
    files: list[FileEntry] | None = None
    blobs: list[tuple[Hash, int]] = []  # after the frames, each with its compressed size


class PatchWriter:
    """Writes a patch in one pass. `on_frame` hears how many bytes each block has added."""

    def __init__(
        self, write: Callable[[bytes], object], on_frame: Callable[[int], None] | None = None
    ) -> None:
        self._write, self._on_frame = write, on_frame
        self._checksum = blake3()
        self._first_use: dict[bytes, int] = {}
        self.frames: list[int] = []
        self._put(MAGIC + bytes([FORMAT_VERSION]))

    def add_frame(self, frame: bytes | None) -> None:
        """Call for each result block. A frame that repeats, as for tied copies, is sent once."""
        count = len(self.frames)
        if frame is None:
            self.frames.append(0)
        elif (first := self._first_use.setdefault(digest(frame), count)) < count:
            self.frames.append(-1 - first)
        else:
            self.frames.append(len(frame))
            self._put(frame)
        if self._on_frame:
            self._on_frame(max(self.frames[-1], 0))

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

    def __init__(self, read_at: ReadAt, size_bytes: int) -> None:
        self._read_at = read_at
        self.size_bytes = size_bytes
        self._check_envelope()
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

    def frame(self, block_index: int) -> bytes | None:
        span = self.spans[block_index]
        return None if span is None else self._read_at(*span)

    def frame_header(self, block_index: int) -> bytes | None:
        span = self.spans[block_index]
        return None if span is None else self._read_at(span.offset, HEADER_BYTES)

    def blob(self, entry: FileEntry) -> bytes | None:
        if entry.blob not in self.blob_spans:
            return None
        packed = memoryview(self._read_at(*self.blob_spans[entry.blob]))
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
        if layout.size_bytes > len(self.spans) * BLOCK_BYTES or len(layout.blocks) != len(
            self.spans
        ):
            raise PatchError("the patch is malformed: it does not have one entry for each block")
        for ties, known in ((self.index.ties, layout), (self.index.base_ties, base)):
            if any(a in known.tensors or owner not in known.tensors for a, owner in ties.items()):
                raise PatchError("the patch is malformed: it ties tensors that it does not have")
        return layout

    def _check_envelope(self) -> None:
        start = self._read_at(0, START_BYTES)
        if not start or not MAGIC.startswith(start[: len(MAGIC)]):
            raise PatchError("this is not a pulsecast patch")
        if self.size_bytes < START_BYTES + _END_BYTES:
            raise PatchError("the patch is damaged: it is truncated")
        checksum, end = blake3(), self.size_bytes - HASH_BYTES
        for offset in range(0, end, BLOCK_BYTES):
            checksum.update(self._read_at(offset, min(BLOCK_BYTES, end - offset)))
        intact = checksum.digest() == self._read_at(end, HASH_BYTES)
        if start[-1] != FORMAT_VERSION:
            doubt = "" if intact else ", or else the patch is damaged"
            raise PatchError(f"the patch has format version {start[-1]}; upgrade pulsecast{doubt}")
        if not intact:
            raise PatchError("the patch is damaged or truncated: its checksum does not match")

    def _read_index(self) -> tuple[Index, int]:
        sizes = self._read_at(self.size_bytes - _END_BYTES, 8)
        packed, plain = (int.from_bytes(half, "little") for half in (sizes[:4], sizes[4:]))
        start = self.size_bytes - _END_BYTES - packed
        if start < START_BYTES or plain > min(MAX_INDEX_BYTES, (1 << 24) + 64 * packed):
            raise PatchError("the patch is malformed: its index has an impossible size")
        encoded = dense.decompress(memoryview(self._read_at(start, packed)), plain)
        try:
            index = msgspec.msgpack.decode(encoded.data, type=Index)
            check_entries(index.files or [])
        except (CheckpointError, *MALFORMED) as error:
            raise PatchError(f"the patch is malformed: {error}") from None
        return index, start

    def _locate(self, body_end: int) -> None:
        self.spans: list[Span | None] = []
        self.blob_spans: dict[bytes, Span] = {}
        offset = START_BYTES
        for number in self.index.frames:
            if number == 0:
                self.spans.append(None)
            elif -len(self.spans) <= number < 0:
                self.spans.append(self.spans[-1 - number])
            elif HEADER_BYTES <= number <= MAX_FRAME_BYTES:
                self.spans.append(Span(offset, number))
                offset += number
            else:
                raise PatchError("the patch is malformed: a frame has an impossible size")
        for name, size in self.index.blobs:
            if not 0 < size <= 2 * MAX_BLOB_BYTES:
                raise PatchError("the patch is malformed: a file has an impossible size")
            self.blob_spans[name] = Span(offset, size)
            offset += size
        if offset != body_end:
            raise PatchError("the patch is malformed: its index does not match its contents")
