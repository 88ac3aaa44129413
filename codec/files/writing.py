"""Telling, from outside, whether a checkpoint's files are being written or have been."""

import contextlib
import fcntl
import os
import re
import signal
import stat
from collections.abc import Callable, Sequence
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


def open_for_writing(paths: Sequence[Path]) -> Path | None:
    """One of these that some process has open for writing, as far as that can be seen.

    Linux refuses a read lease on such a file. But NFS refuses one on any file for which it holds
    no delegation, so there only the processes of this machine can be asked.
    """
    refused = [path for path in paths if _refuses_lease(path)]
    if not refused:
        return None
    if len(refused) < len(paths) and not _is_on_network(refused[0]):
        return refused[0]
    writers = _files_being_written()
    return next((path for path in refused if path.resolve() in writers), None)


def _is_on_network(path: Path) -> bool:
    device = path.stat().st_dev
    pattern = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (nfs|cifs|smb)"
    with contextlib.suppress(OSError):
        return bool(re.search(pattern.encode(), Path("/proc/self/mountinfo").read_bytes(), re.M))
    return False


def _files_being_written() -> set[Path]:
    """A descriptor's link has the owner's write permission if the file was opened so."""
    found = set()
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            for link in (folder / "fd").iterdir():
                with contextlib.suppress(OSError):
                    if link.lstat().st_mode & stat.S_IWUSR:
                        found.add(link.readlink())
    return found


def _refuses_lease(path: Path) -> bool:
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
