"""Byte strings by hash, in a folder or in memory. Nothing read from one is trusted unchecked."""

import bisect
import os
import re
from pathlib import Path
from typing import Protocol

from pulsecast.codec.files import durable
from pulsecast.codec.files.listing import MAX_BLOB_BYTES

MAX_READ_BYTES = MAX_BLOB_BYTES  # no manifest or blob is larger, so a larger file is damaged
_NAME = re.compile("[0-9a-f]{64}")


class ByteStore(Protocol):
    """Byte strings that can be written and read in parts."""

    def names(self) -> list[bytes]: ...
    def write(self, name: bytes, offset: int, data: bytes) -> None: ...
    def read(self, name: bytes, offset: int = 0, size: int = MAX_READ_BYTES) -> bytes:
        """As much of that as there is, which may be nothing."""

    def sync(self, name: bytes) -> None: ...
    def rename(self, name: bytes, to: bytes) -> None: ...
    def delete(self, name: bytes) -> None: ...


class DiskByteStore:
    """A file for each. Threads may work on different parts at once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unsynced: set[bytes] = set()
        folder.mkdir(exist_ok=True)
        self._unsynced.update(self.names())

    def names(self) -> list[bytes]:
        return [bytes.fromhex(p.name) for p in self._folder.iterdir() if _NAME.fullmatch(p.name)]

    def write(self, name: bytes, offset: int, data: bytes) -> None:
        self._unsynced.add(name)
        path, flags = f"{self._folder}/{name.hex()}", os.O_WRONLY | os.O_CREAT
        try:
            descriptor = os.open(path, flags, 0o666)
        except FileNotFoundError:  # someone has deleted the folder, perhaps to make room
            self._folder.mkdir(exist_ok=True)
            descriptor = os.open(path, flags, 0o666)
        try:
            durable.write_at(descriptor, data, offset)
        finally:
            os.close(descriptor)

    def read(self, name: bytes, offset: int = 0, size: int = MAX_READ_BYTES) -> bytes:
        try:
            descriptor = os.open(f"{self._folder}/{name.hex()}", os.O_RDONLY)
        except FileNotFoundError:
            return b""
        try:
            size = min(size, max(os.fstat(descriptor).st_size - offset, 0))
            return os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)

    def sync(self, name: bytes) -> None:
        if name in self._unsynced:
            with (self._folder / name.hex()).open("rb") as file:
                durable.sync_file(file.fileno())
            durable.sync_folder(self._folder)
            self._unsynced.discard(name)

    def rename(self, name: bytes, to: bytes) -> None:
        (self._folder / name.hex()).replace(self._folder / to.hex())
        self._unsynced.discard(name)
        self._unsynced.add(to)

    def delete(self, name: bytes) -> None:
        self._unsynced.discard(name)
        (self._folder / name.hex()).unlink(missing_ok=True)


class MemoryByteStore:
    """It keeps the very parts that it is given, so that no large patch is copied under the GIL.

    A part may replace one that began at the same place, but must not overlap another.
    """

    def __init__(self) -> None:
        self._items: dict[bytes, tuple[list[int], dict[int, bytes]]] = {}  # starts, and parts

    def names(self) -> list[bytes]:
        return list(self._items)

    def write(self, name: bytes, offset: int, data: bytes) -> None:
        starts, parts = self._items.setdefault(name, ([], {}))
        is_new, parts[offset] = offset not in parts, data
        if is_new:
            bisect.insort(starts, offset)

    def read(self, name: bytes, offset: int = 0, size: int = MAX_READ_BYTES) -> bytes:
        (starts, parts), found, end = self._items.get(name, ([], {})), [], offset + size
        while offset < end and (after := bisect.bisect_right(starts, offset)):
            start = starts[after - 1]  # or, if a part has just come in, the one before that
            if part := parts[start][offset - start : end - start]:
                found.append(part)
                offset += len(part)
            elif bisect.bisect_right(starts, offset) == after:
                break
        return b"".join(found)

    def sync(self, name: bytes) -> None:
        """Memory has nothing to sync."""

    def rename(self, name: bytes, to: bytes) -> None:
        self._items[to] = self._items.pop(name)

    def delete(self, name: bytes) -> None:
        self._items.pop(name, None)
