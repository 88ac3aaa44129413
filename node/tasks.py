"""Background work whose failure cannot pass unseen."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

FATAL = "pulsecast_fatal"  # the key that marks a failure, for the loop's exception handler

_running: set[asyncio.Future[Any]] = set()  # a loop holds its tasks only weakly


def spawn(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Run `work` on this loop. If it raises, the node stops and says why."""
    task = asyncio.create_task(work)
    supervise(task)
    return task


def supervise(future: asyncio.Future[Any]) -> None:
    """The same for work that has been started already."""
    _running.add(future)
    future.add_done_callback(_ended)


def call(work: Callable[..., None], *arguments: Any) -> None:
    """The same for a callback."""
    try:
        work(*arguments)
    except Exception as error:
        _fail(asyncio.get_running_loop(), error)


def _ended(future: asyncio.Future[Any]) -> None:
    _running.discard(future)
    if not future.cancelled() and (error := future.exception()):
        _fail(future.get_loop(), error)


def _fail(loop: asyncio.AbstractEventLoop, error: BaseException) -> None:
    loop.call_exception_handler(
        {"message": "a background task failed", "exception": error, FATAL: True}
    )
