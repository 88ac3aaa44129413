"""A version's changes in shared memory: written once by the node, and mapped by every reader."""

import contextlib
import fcntl
import mmap
import os
from typing import BinaryIO

import msgspec
import numpy as np

from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Layout
from pulsecast.codec.patch.change_log import Delta

_ALIGNMENT_BYTES = 8
_POPULATE_READ = 22  # Linux's MADV_POPULATE_READ, which Python does not name

_Index = list[tuple[int, list[int] | None]]  # each block, and the count of changes in each step


def share(delta: Delta) -> BinaryIO:
    """A sealed file: an index after its length, and then each step's three arrays."""
    index: _Index = [
        (block, None if steps is None else [len(step.positions) for step in steps])
        for block, steps in delta.items()
    ]
    encoded = msgspec.msgpack.encode(index)
    arrays = (a for steps in delta.values() for step in steps or () for a in step)
    flags = os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC
    file = os.fdopen(os.memfd_create("pulsecast-changes", flags), "wb")
    for part in (len(encoded).to_bytes(8, "little"), encoded, *arrays):
        file.write(bytes(-file.write(memoryview(part)) % _ALIGNMENT_BYTES))  # type: ignore[arg-type]
    file.flush()
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK)
    return file


def mapped(descriptor: int, layout: Layout) -> Delta:
    from pulsecast.codec.patch.changes import Changes

    # Writable in name, since the kernels are compiled for such arrays. No page is ever copied.
    memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    with contextlib.suppress(OSError):  # so that faults do not lengthen the pause
        memory.madvise(_POPULATE_READ)
    data, at = np.frombuffer(memory, np.uint8), 0

    def take(size_bytes: int) -> np.ndarray:
        nonlocal at
        start, at = at, at + size_bytes + -size_bytes % _ALIGNMENT_BYTES
        return data[start : start + size_bytes]

    blocks: Delta = {}
    encoded = take(int.from_bytes(take(8).data, "little"))
    for index, counts in msgspec.msgpack.decode(encoded.data, type=_Index):
        block = layout.blocks[index]
        widths = 4, *[DTYPES[block.dtype].lane_bytes] * 2
        steps = [Changes(*(take(n * w).view(f"u{w}") for w in widths)) for n in counts or ()]
        blocks[index] = None if counts is None else steps
    return blocks
