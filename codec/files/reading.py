"""Reading a whole file, within a stated limit."""

import errno
import os
from pathlib import Path

from pulsecast.codec.units import human_bytes


def read_whole(path: Path, max_bytes: int) -> bytes:
    """The file's bytes. Raises `OSError` if there are more than `max_bytes`, as from a device."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size  # 0 for a pipe or a device
        data = b"" if size > max_bytes else file.read(size or max_bytes + 1)
    if max(size, len(data)) > max_bytes:
        cause = f"it is over the {human_bytes(max_bytes)} allowed for such a file"
        raise OSError(errno.EFBIG, cause, str(path))
    return data
