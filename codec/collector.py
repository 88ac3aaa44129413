"""Keeping Python's collector from holding up a version, and malloc from keeping freed memory."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def collector_paused() -> Iterator[None]:
    """A few objects for each tensor or simulated message would set off full collections."""
    if was_enabled := gc.isenabled():  # or another thread's pause could end in between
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


def return_freed_memory() -> None:
    """After work that will not come again soon. glibc keeps what each thread has freed."""
    with suppress(AttributeError):  # other C libraries lack it
        ctypes.CDLL(None).malloc_trim(0)
