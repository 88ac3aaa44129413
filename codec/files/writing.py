"""Telling, from outside, whether a checkpoint's files are being written or have been."""

import contextlib
import fcntl
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeAlias

from pulsecast.codec.files.discover import candidate_files
from pulsecast.codec.files.listing import WEIGHTS_SUFFIX


class FileStamp(NamedTuple):
    """What changes when a file is written."""

    name: str
    size_bytes: int
    written_at_ns: int
    inode: int


Stamps: TypeAlias = tuple[FileStamp, ...]


def stamps_of(path: Path) -> Stamps:
    """Of a lone file, or of all in a folder that may be the model's."""
    stamps = []
    for name in candidate_files(path) if path.is_dir() else [""]:
        with contextlib.suppress(OSError):
            found = (path / name).stat()
            stamps.append(FileStamp(name, found.st_size, found.st_mtime_ns, found.st_ino))
    return tuple(stamps)


def weights_among(stamps: Stamps) -> Stamps:
    return tuple(stamp for stamp in stamps if stamp.name.endswith(WEIGHTS_SUFFIX))


def written_at_ns(stamps: Stamps) -> int:
    return max((stamp.written_at_ns for stamp in weights_among(stamps)), default=0)


def guard(path: Path, before: Stamps | None = None) -> Callable[[], bool]:
    """Says whether nothing has been written to a checkpoint. Deletion does not spoil a read."""
    then = stamps_of(path) if before is None else before

    def is_intact() -> bool:
        now = {(stamp.name, stamp.inode): stamp for stamp in stamps_of(path)}
        return all(now.get((stamp.name, stamp.inode), stamp) == stamp for stamp in then)

    return is_intact


def is_open_for_writing(path: Path) -> bool:
    """Linux refuses a read lease on such a file. Where leases are not to be had, this says no."""
    if not hasattr(fcntl, "F_SETLEASE"):
        return False
    try:
        with path.open("rb") as file:
            # A writer that comes during the lease raises a signal, by default a fatal one.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def has_holes(path: Path) -> bool:
    """Whether parts of a file were never written, as when it is given its size beforehand."""
    try:
        with path.open("rb") as file:
            return os.lseek(file.fileno(), 0, os.SEEK_HOLE) < os.fstat(file.fileno()).st_size
    except OSError:
        return False
