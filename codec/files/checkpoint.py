"""Blocks read from, and written to, safetensors files.

Files are read with `pread`, not mapped: a file that is truncated under a mapping kills the process.
"""

import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import numpy as np

from pulsecast.codec.errors import CheckpointError, IncompleteCheckpointError
from pulsecast.codec.files import durable, header
from pulsecast.codec.files.discover import model_files
from pulsecast.codec.files.listing import MAX_BLOB_BYTES, SINGLE_FILE, WEIGHTS_SUFFIX, Listing
from pulsecast.codec.model.layout import Block
from pulsecast.codec.model.table import Bytes


class _Shards:
    """Open safetensors files, and where each block lies in them."""

    def __init__(self, listing: Listing, descriptors: Mapping[str, int], files: ExitStack) -> None:
        self.listing = listing
        self.layout = listing.layout
        self._descriptors = descriptors
        # Stores share these between threads, and let the last user's leaving close them.
        self.close = weakref.finalize(self, files.pop_all().close)

    def read(self, block: Block) -> Bytes:
        data = np.empty(block.size_bytes, np.uint8)
        for file, offset, part in self._runs(block):
            if os.preadv(self._descriptors[file], [data[part].data], offset) != len(data[part]):
                raise IncompleteCheckpointError(f"{file} was truncated while it was being read")
        return data

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _runs(self, block: Block) -> Iterator[tuple[str, int, slice]]:
        """File, offset and part of the block, with segments that are neighbours on disk joined."""
        file, offset, start, end = "", 0, 0, 0
        for name, at, size in block.segments:
            place = self.listing.places[name]
            if place.file != file or place.offset + at != offset + end - start:
                if file:
                    yield file, offset, slice(start, end)
                file, offset, start = place.file, place.offset + at, end
            end += size
        yield file, offset, slice(start, end)


class Checkpoint(_Shards):
    """A .safetensors file or a folder of them, open for reading. It outlives their deletion."""

    def __init__(self, path: str | os.PathLike[str], listing: Listing | None = None) -> None:
        """Pass `listing` to open a folder whose files are known, without judging its contents."""
        self.path = Path(path)
        if not self.path.exists():
            raise CheckpointError(f"{self.path} does not exist")
        self.is_folder = self.path.is_dir()
        with ExitStack() as files:
            if listing is None:
                listing, descriptors = self._discover(files)
            else:
                descriptors = {n: _open(self.path / n, os.O_RDONLY, files) for n in listing.headers}
            super().__init__(listing, descriptors, files)

    def _discover(self, files: ExitStack) -> tuple[Listing, dict[str, int]]:
        paths = {SINGLE_FILE: self.path}
        if self.is_folder:
            paths = {name: self.path / name for name in model_files(self.path)}
        contents, descriptors = {}, {}
        for name, path in paths.items():
            if not path.is_file():
                raise IncompleteCheckpointError(f"{path} is a broken link, or not a regular file")
            if name.endswith(WEIGHTS_SUFFIX):
                descriptors[name] = _open(path, os.O_RDONLY, files)
                contents[name] = _checked_header(path, descriptors[name])
            elif path.stat().st_size > MAX_BLOB_BYTES:
                raise CheckpointError(
                    f"{path} is over the {MAX_BLOB_BYTES >> 20} MiB allowed for a file that is "
                    "not safetensors; move it out of the checkpoint"
                )
            else:
                contents[name] = path.read_bytes()
        return Listing(contents), descriptors


class CheckpointWriter(_Shards):
    """Fills a folder, block by block in any order. It is whole once `sync` has returned.

    Blocks that an earlier writer left in the folder stay, so an interrupted one can go on.
    """

    def __init__(self, folder: Path, listing: Listing) -> None:
        self.folder = folder
        descriptors = {}
        with ExitStack() as files:
            for name, contents in listing.contents.items():
                path = folder / name
                path.parent.mkdir(parents=True, exist_ok=True)
                if name in listing.headers:
                    descriptors[name] = _open(path, os.O_RDWR | os.O_CREAT, files)
                    os.ftruncate(descriptors[name], listing.headers[name].file_bytes)
                    durable.write_at(descriptors[name], contents, 0)
                else:
                    path.unlink(missing_ok=True)
                    durable.write_new(path, contents)
            super().__init__(listing, descriptors, files)

    def write(self, block: Block, data: Bytes) -> None:
        for file, offset, part in self._runs(block):
            durable.write_at(self._descriptors[file], data[part].data, offset)

    def sync(self) -> None:
        for descriptor in self._descriptors.values():
            durable.sync_file(descriptor)
        folders = {parent for name in self.listing.contents for parent in Path(name).parents}
        for folder in folders:
            durable.sync_folder(self.folder / folder)


def _open(path: Path, flags: int, files: ExitStack) -> int:
    descriptor = os.open(path, flags, 0o666)
    files.callback(os.close, descriptor)
    return descriptor


def _checked_header(path: Path, descriptor: int) -> bytes:
    size = os.fstat(descriptor).st_size
    raw = os.pread(descriptor, header.size_of(path, os.pread(descriptor, 64, 0), size), 0)
    try:
        expected = header.parse(raw).file_bytes
    except CheckpointError as error:
        raise CheckpointError(f"{path}: {error}") from None
    if size < expected:
        raise IncompleteCheckpointError(f"{path} is truncated: {size:,} of {expected:,} bytes")
    if size > expected:
        raise CheckpointError(f"{path} has {size - expected:,} bytes after its last tensor")
    return raw
