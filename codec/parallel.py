"""Work on blocks in threads. The kernels, BLAKE3 and zstd all release the GIL."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from itertools import islice
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

AHEAD = 6  # items for each thread, so that one slow block does not leave the others idle


def usable_cores() -> int:
    """Those that this process may run on, which in a container may be fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ordered_map(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int = AHEAD
) -> Iterator[Result]:
    """Like `map`. Unlike `Executor.map` it runs only `ahead` items a thread ahead of its reader.

    The caller is one of the threads, and the others take items as they come free, so that nobody
    is woken for each one. However it ends, no work is still running. `work` must not itself use
    more than one thread.
    """
    if threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    if threads == 1:
        yield from map(work, items)
        return
    source, tasks, unclaimed = (
        iter(items),
        deque[_Task[Item, Result]](),
        deque[_Task[Item, Result]](),
    )
    helpers: list[Future[None]] = []

    def run_one() -> bool:
        try:
            task = unclaimed.popleft()
        except IndexError:
            return False
        task.run(work)
        return True

    def help_out() -> None:
        while run_one():
            pass

    try:
        while True:
            if len(tasks) <= ahead * threads // 2:
                fresh: list[_Task[Item, Result]] = [
                    _Task(item) for item in islice(source, ahead * threads - len(tasks))
                ]
                tasks += fresh
                unclaimed += fresh
                helpers = [helper for helper in helpers if not helper.done()]
                for _ in range(min(threads, len(unclaimed)) - 1 - len(helpers)):
                    helpers.append(_pool(threads).submit(help_out))
            if not tasks:
                return
            while tasks[0].running.locked() and run_one():
                pass
            yield tasks.popleft().result()
    finally:
        unclaimed.clear()
        wait([helper for helper in helpers if not helper.cancel()])


def for_each(
    work: Callable[[Item], object], items: Iterable[Item], threads: int, ahead: int = 4 * AHEAD
) -> None:
    """`ordered_map` with no results to hold, so that it can run further ahead."""
    deque(ordered_map(work, items, threads, ahead), maxlen=0)


class _Task(Generic[Item, Result]):
    """One item and its outcome: a `Future` at a tenth of the cost."""

    __slots__ = ("_error", "_item", "_result", "running")

    def __init__(self, item: Item) -> None:
        self._item, self.running = item, threading.Lock()
        self._error: BaseException | None = None
        self.running.acquire()

    def run(self, work: Callable[[Item], Result]) -> None:
        try:
            self._result = work(self._item)
        except BaseException as error:
            self._error = error
            if not isinstance(error, Exception):  # such as Ctrl-C, which must not wait its turn
                raise
        finally:
            self.running.release()

    def result(self) -> Result:
        with self.running:
            if self._error:
                raise self._error
            return self._result


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    """Kept, since each thread has its own compressors and scratch. They start only as needed."""
    return ThreadPoolExecutor(threads, "pulsecast-codec")


os.register_at_fork(after_in_child=_pool.cache_clear)
