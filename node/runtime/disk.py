"""Small writes and reads, done in order on a thread of their own so that the loop never waits."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

from pulsecast.node import tasks

Result = TypeVar("Result")

MAX_UNWRITTEN_BYTES = 64 << 20  # past this, downloads wait for the disk
SMALL_BYTES, GATHER_S = 64 << 10, 0.1


class _Entry(NamedTuple):
    job: Callable[[], Any]
    then: Callable[[Future[Any]], None]
    done: Future[Any]
    size_bytes: int


class DiskQueue:
    """A queue of jobs on files. Use it on the node's loop; only `barrier`'s result is for others.

    With no disk behind it, each job is simply run at once.
    """

    def __init__(self, name: str, has_disk: bool, has_room: asyncio.Event | None = None) -> None:
        self._thread = ThreadPoolExecutor(1, name) if has_disk else None
        self._has_room = has_room or asyncio.Event()
        self._last: list[Future[Any]] = []
        self._unwritten_bytes = 0
        self._gathered: list[_Entry] = []
        self._timer: asyncio.TimerHandle | None = None

    def submit(
        self,
        job: Callable[[], Result],
        then: Callable[[Future[Result]], None] = Future.result,  # type: ignore[assignment]
        size_bytes: int = 0,
    ) -> None:
        """Run `job` in its turn, and `then` on the loop. If that raises, the node stops.

        Small writes, which are those with a size, gather for a moment to wake the thread once.
        """
        entry = _Entry(job, then, Future(), size_bytes)
        if self._thread is None:
            _run([entry])
            then(entry.done)
            return
        self._gathered.append(entry)
        self._unwritten_bytes += size_bytes
        if size_bytes and self._unwritten_bytes > MAX_UNWRITTEN_BYTES:
            self._has_room.clear()
        if not 0 < size_bytes <= SMALL_BYTES:
            self._hand_over()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(GATHER_S, self._hand_over)

    def barrier(self) -> Callable[[], object]:
        """What another thread calls to wait for all that has been submitted so far."""
        self._hand_over()
        last = self._last
        return lambda: wait(last)

    async def stop(self) -> None:
        """Finish what is queued. Later jobs are run at once."""
        self._hand_over()
        thread, self._thread = self._thread, None
        if thread:
            await asyncio.to_thread(thread.shutdown)

    def _hand_over(self) -> None:
        if self._timer:
            self._timer.cancel()
        entries, self._gathered, self._timer = self._gathered, [], None
        if entries and self._thread:
            loop = asyncio.get_running_loop()
            self._last = [future := self._thread.submit(_run, entries)]
            future.add_done_callback(lambda _: loop.call_soon_threadsafe(self._finish, entries))

    def _finish(self, entries: list[_Entry]) -> None:
        self._unwritten_bytes -= (size_bytes := sum(entry.size_bytes for entry in entries))
        if size_bytes and self._unwritten_bytes <= MAX_UNWRITTEN_BYTES / 2:
            self._has_room.set()
        for entry in entries:
            tasks.call(entry.then, entry.done)


def _run(entries: list[_Entry]) -> None:
    for entry in entries:
        try:
            entry.done.set_result(entry.job())
        except Exception as error:
            entry.done.set_exception(error)
