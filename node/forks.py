"""Keeping a node's lock and sockets from forked children, such as a DataLoader's workers.

A child that outlived the node would hold its state folder and its port, and keep its links open.
"""

import contextlib
import os

_inodes: dict[int, tuple[int, int]] = {}  # by descriptor, whose number may since have been reused


def withhold(descriptor: int) -> None:
    """Let no forked child have this descriptor, for as long as it stays open."""
    _inodes[descriptor] = _identity(descriptor)


def _identity(descriptor: int) -> tuple[int, int]:
    found = os.fstat(descriptor)
    return found.st_dev, found.st_ino


def _release_in_child() -> None:
    """Each is replaced, not closed, since its owner in the child may still close that number."""
    if not _inodes:
        return
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor, identity in _inodes.items():
        with contextlib.suppress(OSError):
            if _identity(descriptor) == identity:
                os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)
    _inodes.clear()


os.register_at_fork(after_in_child=_release_in_child)
