"""A thread that runs trio, and calls into it from asyncio."""

import asyncio
import contextlib
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio

Result = TypeVar("Result")

log = logging.getLogger("pulsecast")


class Bridge(ABC):
    """A trio thread, and calls into it. Make it on the asyncio loop that is to use it."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run, name="pulsecast-libp2p", daemon=True)
        self._started: asyncio.Future[None] = self._loop.create_future()
        self.stopped: asyncio.Future[None] = self._loop.create_future()
        self._waiting: set[asyncio.Future[Any]] = set()

    async def start(self) -> None:
        self._thread.start()
        await asyncio.wait([self._started, self.stopped], return_when=asyncio.FIRST_COMPLETED)
        if self.stopped.done():
            raise ConnectionError("libp2p did not start")

    async def stop(self) -> None:
        if self._started.done():
            self.soon(self._stopping.set)
            await asyncio.wait([self.stopped], timeout=1.0)

    def soon(self, function: Callable[[], object]) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._guarded, function)

    async def call(self, function: Callable[..., Awaitable[Result]], *args: object) -> Result:
        """Run under trio. It is never cancelled there; a result that comes too late is closed."""
        future: asyncio.Future[Result] = self._loop.create_future()

        async def run() -> None:
            try:
                self._tell(_settle, future, await function(*args), None)
            except Exception as error:
                self._tell(_settle, future, None, ConnectionError(root_cause(error)))

        if self.stopped.done():
            raise ConnectionError("libp2p has stopped")
        self._waiting.add(future)
        self.soon(lambda: self._nursery.start_soon(run))
        try:
            return await future
        finally:
            self._waiting.discard(future)

    def _run(self) -> None:
        try:
            trio.run(self._main)
        except BaseException as error:
            log.debug("libp2p stopped", exc_info=error)
        self._tell(self._ended)

    def _ended(self) -> None:
        _settle(self.stopped, None, None)
        for future in self._waiting:
            _settle(future, None, ConnectionError("libp2p has stopped"))

    @abstractmethod
    async def _main(self) -> None:
        """Set up, and then await `_serve`."""

    async def _serve(self, before_cancelling: Callable[[], None]) -> None:
        self._token, self._stopping = trio.lowlevel.current_trio_token(), trio.Event()
        async with trio.open_nursery() as self._nursery:
            self._tell(_settle, self._started, None, None)
            try:
                await self._stopping.wait()
            finally:
                before_cancelling()
            self._nursery.cancel_scope.cancel()

    def _tell(self, function: Callable[..., object], *args: object) -> None:
        with contextlib.suppress(RuntimeError):  # the asyncio loop has closed
            self._loop.call_soon_threadsafe(function, *args)

    @staticmethod
    def _guarded(function: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # the nursery has closed
            function()


def _settle(future: asyncio.Future[Any], result: object, error: Exception | None) -> None:
    if future.done():
        if hasattr(result, "close"):
            result.close()
    elif error:
        future.set_exception(error)
    else:
        future.set_result(result)


def root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {error}"
