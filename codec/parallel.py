"""Work on blocks in threads. The kernels, BLAKE3 and zstd all release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

AHEAD = 4  # items for each thread, so that one slow block does not leave the others idle


def usable_cores() -> int:
    """Those that this process may run on, which in a container may be fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ordered_map(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """Like `map`. Unlike `Executor.map` it runs only a little ahead, which bounds memory.

    However it ends, no work is still running. `work` must not itself use more than one thread.
    """
    if threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    if threads == 1:
        yield from map(work, items)
        return
    pool, pending = _pool(threads), deque[Future[Result]]()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) >= AHEAD * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])


def for_each(work: Callable[[Item], object], items: Iterable[Item], threads: int) -> None:
    deque(ordered_map(work, items, threads), maxlen=0)


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    """Kept, since each thread has its own compressors and scratch. They start only as needed."""
    return ThreadPoolExecutor(threads, "pulsecast-codec")


os.register_at_fork(after_in_child=_pool.cache_clear)
