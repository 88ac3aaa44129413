"""Keeping Python's garbage collector from holding up a version."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """A few objects for each tensor or simulated message would set off full collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def spare_what_is_loaded() -> None:
    """For a command that owns its process, once it has started.

    A full collection walks every object of libp2p and numba, and stops all threads for 0.15 s.
    """
    gc.freeze()
