"""safetensors headers: read, checked and written.

The safetensors library gives neither a header's raw bytes nor its offsets, and both are needed
to rebuild a file byte for byte.
"""

import json
from pathlib import Path
from typing import NamedTuple

import msgspec

from pulsecast.codec.caching import cached
from pulsecast.codec.errors import MALFORMED, CheckpointError, IncompleteCheckpointError
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import TENSOR_RECORD_BYTES, Layout, TensorSpec, checked_size_bytes

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
_METADATA = "__metadata__"
PICKLE_ADVICE = (
    "pulsecast reads only safetensors and never unpickles. Load it in a process you trust and "
    "save it with save_pretrained() or safetensors.torch.save_file()"
)


class Header(NamedTuple):
    """What the header of a safetensors file says."""

    tensors: tuple[tuple[TensorSpec, int], ...]  # each with its offset in the file
    file_bytes: int
    size_bytes: int  # of the header itself
    metadata: dict[str, str]


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


_decode_entry = msgspec.json.Decoder(_HeaderEntry).decode


def size_of(path: Path, start: bytes, file_bytes: int) -> int:
    """How long the header of a file that begins with `start` is, length prefix included."""
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not weights; run `git lfs pull`")
    if start[8:9] not in (b"{", b"") and start.startswith(
        (b"PK\3\4", b"\x80\2", b"\x80\4", b"\x80\5")
    ):
        raise CheckpointError(f"{path} is a pickle checkpoint. {PICKLE_ADVICE}")
    size = 8 + int.from_bytes(start[:8], "little")
    if not any(start):
        raise IncompleteCheckpointError(f"{path} is truncated: it has no header")
    if size > MAX_HEADER_BYTES or start[8:9] not in (b"{", b""):
        raise CheckpointError(f"{path} is not a safetensors file")
    if size > file_bytes:
        raise IncompleteCheckpointError(f"{path} is truncated inside its header")
    return size


@cached(lambda found: 2 * found.size_bytes + TENSOR_RECORD_BYTES * len(found.tensors))
def parse(raw: bytes) -> Header:
    """Check that the tensors fill the file exactly, so that header and tensors are all of it."""
    if int.from_bytes(raw[:8], "little") != len(raw) - 8:
        raise CheckpointError("its header has the wrong length")
    try:
        entries = msgspec.json.decode(raw[8:], type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(entries.pop(_METADATA, b"null"), type=dict[str, str] | None)
        found = [(name, _decode_entry(entry)) for name, entry in entries.items()]
    except MALFORMED as error:
        raise CheckpointError(f"its header is malformed: {error}") from None
    tensors, end = [], 0
    for name, entry in sorted(found, key=lambda item: item[1].data_offsets):
        spec = TensorSpec(name, entry.dtype, entry.shape)
        if entry.data_offsets != (end, end + checked_size_bytes(spec)):
            raise CheckpointError(f"its header gives tensor {name!r} the wrong offsets")
        tensors.append((spec, len(raw) + end))
        end = entry.data_offsets[1]
    return Header(tuple(tensors), len(raw) + end, len(raw), metadata or {})


@cached(lambda built: 6 * len(built))  # most of that is the layout
def build(layout: Layout) -> bytes:
    """A header for all of `layout` in one file, widest dtypes first so that each is aligned."""
    if _METADATA in layout.tensors:
        raise CheckpointError(
            f"safetensors keeps the name {_METADATA} for itself; rename that tensor"
        )
    entries: dict[str, object] = {_METADATA: {"format": "pt"}}
    end = 0
    for name, dtype, shape in sorted(layout.tensors.values(), key=lambda t: -DTYPES[t.dtype].bits):
        start, end = end, end + layout.sizes[name]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
