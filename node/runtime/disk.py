"""Small writes and reads, done in order on a thread of their own so that the loop never waits."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from pulsecast.node import tasks

Result = TypeVar("Result")

MAX_UNWRITTEN_BYTES = 64 << 20  # past this, downloads wait for the disk


class DiskQueue:
    """A queue of jobs on files. Use it on the node's loop; only `barrier`'s result is for others.

    With no disk behind it, each job is simply run at once.
    """

    def __init__(self, name: str, has_disk: bool, has_room: asyncio.Event | None = None) -> None:
        self._thread = ThreadPoolExecutor(1, name) if has_disk else None
        self._has_room = has_room or asyncio.Event()
        self._last: list[Future[Any]] = []
        self._unwritten_bytes = 0

    def submit(
        self,
        job: Callable[[], Result],
        then: Callable[[Future[Result]], None] = Future.result,  # type: ignore[assignment]
        size_bytes: int = 0,
    ) -> None:
        """Run `job` in its turn, and `then` on the loop. If that raises, the node stops."""
        if self._thread is None:
            done: Future[Result] = Future()
            try:
                done.set_result(job())
            except Exception as error:
                done.set_exception(error)
            then(done)
            return
        self._last = [future := self._thread.submit(job)]
        self._unwritten_bytes += size_bytes
        if size_bytes and self._unwritten_bytes > MAX_UNWRITTEN_BYTES:
            self._has_room.clear()

        def finish() -> None:
            self._unwritten_bytes -= size_bytes
            if size_bytes and self._unwritten_bytes <= MAX_UNWRITTEN_BYTES / 2:
                self._has_room.set()
            tasks.call(then, future)

        loop = asyncio.get_running_loop()
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(finish))

    def barrier(self) -> Callable[[], object]:
        """What another thread calls to wait for all that has been submitted so far."""
        last = self._last
        return lambda: wait(last)

    async def stop(self) -> None:
        """Finish what is queued. Later jobs are run at once."""
        thread, self._thread = self._thread, None
        if thread:
            await asyncio.to_thread(thread.shutdown)
