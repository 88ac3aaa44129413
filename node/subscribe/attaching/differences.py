"""A version's changes in shared memory: written once by the node, and mapped by every reader."""

import contextlib
import fcntl
import mmap
import os
from typing import BinaryIO

import msgspec
import numpy as np

from pulsecast.codec.model.layout import Layout
from pulsecast.codec.patch.change_log import Delta

_ALIGNMENT_BYTES = 8
_POPULATE_READ = 22  # Linux's MADV_POPULATE_READ, which Python does not name

_Index = list[tuple[int, int, int]]  # for each step: its blocks, its changes, and their width


def share(delta: Delta) -> BinaryIO:
    """A sealed file: an index after its length, which blocks are whole, and each step."""
    index = [(len(step.blocks), len(step.values), step.values.itemsize) for step in delta.steps]
    encoded, arrays = msgspec.msgpack.encode(index), (a for step in delta.steps for a in step)
    flags = os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC
    file = os.fdopen(os.memfd_create("pulsecast-changes", flags), "wb")
    for part in (len(encoded).to_bytes(8, "little"), encoded, delta.whole, *arrays):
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

    encoded = take(int.from_bytes(take(8).data, "little"))
    delta = Delta(take(len(layout.blocks)).view(bool), [])
    for blocks, count, width in msgspec.msgpack.decode(encoded.data, type=_Index):
        shapes = [(blocks, "i8"), (blocks + 1, "i8"), (count, "u4"), *[(count, f"u{width}")] * 2]
        delta.steps.append(Changes(*(take(n * int(kind[1])).view(kind) for n, kind in shapes)))
    return delta
