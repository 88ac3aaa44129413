"""Blocks read from, and written to, safetensors files.

Files are read with `pread`, not mapped: a file that is truncated under a mapping kills the process.
"""

import contextlib
import os
from collections.abc import Iterable, Mapping
from itertools import repeat
from pathlib import Path
from typing import Self

import numpy as np

from pulsecast.codec.errors import CheckpointError, IncompleteCheckpointError
from pulsecast.codec.files import durable, extents, header
from pulsecast.codec.files.descriptors import OpenFiles
from pulsecast.codec.files.discover import model_files
from pulsecast.codec.files.extents import Extents
from pulsecast.codec.files.listing import (
    MAX_BLOB_BYTES,
    MAX_LISTING_BYTES,
    SINGLE_FILE,
    WEIGHTS_SUFFIX,
    Listing,
)
from pulsecast.codec.files.reading import read_whole
from pulsecast.codec.model.layout import Block, Numbers
from pulsecast.codec.model.table import Bytes


class _Shards:
    """Open safetensors files, and where each block lies in them."""

    def __init__(self, listing: Listing, files: OpenFiles) -> None:
        self.listing = listing
        self.layout = listing.layout
        self._files, self.close = files, files.close

    def read(self, block: Block) -> Bytes:
        return self._read(extents.of_block(self.listing.weight_files, block), block.size_bytes)

    def read_run(self, blocks: Numbers) -> Bytes:
        return self.read_rows(extents.rows_of(self.listing.weight_files, blocks))

    def read_rows(self, rows: Numbers) -> Bytes:
        """Some rows of an `extents.Table`, end to end."""
        return self._read(extents.of_rows(self.listing.weight_files, rows), int(rows[:, 2].sum()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, found: Iterable[Extents], size_bytes: int) -> Bytes:
        data = np.empty(size_bytes, np.uint8)
        for own in found:
            with self._files.use(own.file) as descriptor:
                sizes = map(os.preadv, repeat(descriptor), zip(own.views(data.data)), own.offsets)
                if sum(sizes) != sum(own.ends) - sum(own.starts):
                    cause = "was truncated while it was being read"
                    raise IncompleteCheckpointError(f"{own.file} {cause}")
        return data


class Checkpoint(_Shards):
    """A .safetensors file or a folder of them, open for reading from any thread."""

    def __init__(self, path: str | os.PathLike[str], listing: Listing | None = None) -> None:
        """Pass `listing` to open a folder whose files are known, without judging its contents."""
        self.path = Path(path)
        if not self.path.exists():
            raise CheckpointError(f"{self.path} does not exist")
        self.is_folder = self.path.is_dir()
        if listing:
            super().__init__(listing, OpenFiles(self.path, {n: n for n in listing.headers}))
            return
        folder, paths = self.path.parent, {SINGLE_FILE: self.path.name}
        if self.is_folder:
            folder, paths = self.path, {name: name for name in model_files(self.path)}
        for relative in paths.values():
            if not (folder / relative).is_file():
                cause = "is a broken link, or not a regular file"
                raise IncompleteCheckpointError(f"{folder / relative} {cause}")
        shards = {name: at for name, at in paths.items() if name.endswith(WEIGHTS_SUFFIX)}
        side_files = {name: folder / at for name, at in paths.items() if name not in shards}
        room = MAX_LISTING_BYTES - _checked_size(side_files)
        files, contents = OpenFiles(folder, shards), {}
        for name, relative in shards.items():
            with files.use(name) as descriptor:
                contents[name] = _checked_header(folder / relative, descriptor)
            if (room := room - len(contents[name])) < 0:
                raise CheckpointError(f"{folder} has over 1 GiB of headers and side files")
        contents |= {name: read_whole(at, MAX_BLOB_BYTES) for name, at in side_files.items()}
        super().__init__(Listing(contents), files)


class CheckpointWriter(_Shards):
    """Fills a folder, block by block in any order. It is whole once `sync` has returned.

    Blocks that an earlier writer left in the folder stay, so an interrupted one can go on.
    """

    def __init__(self, folder: Path, listing: Listing) -> None:
        self.folder = folder
        self.shared: dict[str, Path] = {}  # files that are not written, and a link to each
        for name, contents in listing.contents.items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if name not in listing.headers:
                path.unlink(missing_ok=True)
                durable.write_new(path, contents)
        files = OpenFiles(folder, {n: n for n in listing.headers}, os.O_RDWR | os.O_CREAT)
        for name, found in listing.headers.items():
            with files.use(name) as descriptor:
                os.ftruncate(descriptor, found.file_bytes)
                durable.write_at(descriptor, listing.contents[name], 0)
        super().__init__(listing, files)

    def write(self, block: Block, data: Bytes) -> None:
        self._write(extents.of_block(self.listing.weight_files, block), data)

    def write_run(self, blocks: Numbers, data: Bytes) -> None:
        parsed = self.listing.weight_files
        self._write(extents.of_rows(parsed, extents.rows_of(parsed, blocks)), data)

    def _write(self, found: Iterable[Extents], data: Bytes) -> None:
        for own in found:
            if own.file not in self.shared:
                with self._files.use(own.file) as descriptor:
                    durable.write_parts(descriptor, [*own.views(data.data)], own.offsets)

    def share(self, file: str, origin: Path) -> None:
        """Let a file be a hard link to its equal in `origin`, if the file system has those.

        Its blocks can then be read only by opening the folder again, after `sync`.
        """
        link, head = durable.scratch_beside(self.folder / file), self.listing.contents[file]
        with contextlib.suppress(OSError), (origin / file).open("rb") as other:
            size = self.listing.headers[file].file_bytes
            if other.read(len(head)) == head and other.seek(0, os.SEEK_END) == size:
                link.hardlink_to(origin / file)
                self.shared[file] = link

    def reserve(self) -> None:
        """Take the files' room now. On tmpfs, getting pages is most of what writing costs."""
        for file, found in self.listing.headers.items() if hasattr(os, "posix_fallocate") else ():
            with self._files.use(file) as descriptor:
                os.posix_fallocate(descriptor, 0, found.file_bytes)

    def sync(self) -> None:
        for file in self.listing.headers:
            if link := self.shared.get(file):
                link.replace(self.folder / file)
                continue
            with self._files.use(file) as descriptor:
                durable.sync_file(descriptor)
        folders = {parent for name in self.listing.contents for parent in Path(name).parents}
        for folder in folders:
            durable.sync_folder(self.folder / folder)


def _checked_size(side_files: Mapping[str, Path]) -> int:
    """Their size in all, refused before any is read if it is past a limit."""
    sizes = {path: path.stat().st_size for path in side_files.values()}
    largest, total = max(sizes, key=sizes.__getitem__, default=None), sum(sizes.values())
    if largest and (sizes[largest] > MAX_BLOB_BYTES or total > MAX_LISTING_BYTES):
        raise CheckpointError(
            f"{largest} is over the {MAX_BLOB_BYTES >> 20} MiB allowed for a file that is not "
            "safetensors, or the 1 GiB for all of them; move it out of the checkpoint"
        )
    return total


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
