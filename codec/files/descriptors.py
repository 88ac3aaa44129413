"""Keeping a checkpoint's files at hand without using up the process's file descriptors."""

import contextlib
import fcntl
import os
import resource
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path

from pulsecast.codec.errors import IncompleteCheckpointError

# A node has about five checkpoints open at worst, and needs the rest of its limit for sockets.
SHARE_OF_LIMIT = 1 / 16


class OpenFiles:
    """Some files of one folder, which stay the same files even if the folder is renamed.

    A few are held open, and so outlive their deletion. Many are opened for each use instead,
    and the folder is then under a shared `flock`, which keeps a node from pruning it.
    Any thread may use it.
    """

    def __init__(self, folder: Path, paths: Mapping[str, str], flags: int = os.O_RDONLY) -> None:
        """`paths` gives, for the name that a file is to go by, its path from `folder`."""
        self._folder, self._paths, self._flags = folder, paths, flags & ~os.O_CREAT
        self._descriptors: dict[str, int] = {}
        self._inodes: dict[str, int] = {}
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        are_few = len(paths) <= limit * SHARE_OF_LIMIT or limit == resource.RLIM_INFINITY
        with contextlib.ExitStack() as opened:
            if not are_few:
                self._directory = os.open(folder, os.O_RDONLY)
                opened.callback(os.close, self._directory)
                with contextlib.suppress(OSError):  # a trainer's file system may have no locks
                    fcntl.flock(self._directory, fcntl.LOCK_SH | fcntl.LOCK_NB)
            for name, path in paths.items():
                descriptor = os.open(folder / path, flags, 0o666)
                if are_few:
                    opened.callback(os.close, descriptor)
                    self._descriptors[name] = descriptor
                else:
                    self._inodes[name] = os.fstat(descriptor).st_ino
                    os.close(descriptor)
            # Stores share these between threads, and let the last user's leaving close them.
            self.close = weakref.finalize(self, opened.pop_all().close)

    @contextlib.contextmanager
    def use(self, name: str) -> Iterator[int]:
        """The file's descriptor. Raises `IncompleteCheckpointError` if the file has gone."""
        if name in self._descriptors:
            yield self._descriptors[name]
            return
        path = self._folder / self._paths[name]
        try:
            descriptor = os.open(self._paths[name], self._flags, dir_fd=self._directory)
        except FileNotFoundError:
            raise IncompleteCheckpointError(f"{path} was deleted while it was in use") from None
        try:
            if os.fstat(descriptor).st_ino != self._inodes[name]:
                raise IncompleteCheckpointError(f"{path} was replaced while it was in use")
            yield descriptor
        finally:
            os.close(descriptor)
