"""A service on a thread and loop of its own, so that a busy caller cannot stall the swarm."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

from pulsecast.node.errors import ClosedError, NodeError
from pulsecast.node.options import Options
from pulsecast.node.runtime.endpoint import Endpoint
from pulsecast.node.runtime.role import Role
from pulsecast.node.runtime.service import Service

Result = TypeVar("Result")

GOODBYE_S = 0.02  # for last messages to leave


class NodeThread:
    """The thread that runs a node's loop. Any other thread may hand it work, or stop it."""

    def __init__(
        self,
        endpoint: Endpoint,
        options: Options,
        make_role: Callable[[Service], Role],
        join_timeout_s: float | None = None,
    ) -> None:
        """`make_role` runs on the service's loop, before any peer is heard from."""
        self.endpoint = endpoint
        self.started: Future[None] = Future()
        self.stopped: Future[None] = Future()
        for future in (self.started, self.stopped):
            future.set_running_or_notify_cancel()
        self._stopping, self._process = False, os.getpid()
        self._loop: asyncio.AbstractEventLoop | None = None
        main = self._main(options, make_role, join_timeout_s)
        threading.Thread(target=self._run, args=[main], name="pulsecast", daemon=True).start()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, in which the node's threads do not run."""
        return os.getpid() != self._process

    def check_running(self) -> None:
        """Raises whatever has stopped the node, if anything has."""
        if self.is_inherited:
            raise NodeError("this node belongs to the parent process; open another in the child")
        if self._loop is None or self.service.ended.done():
            ended = self.service.ended.exception() if self._loop else None
            raise ended or ClosedError()

    def call(self, work: Callable[[Service], Awaitable[Result]]) -> Future[Result]:
        async def run() -> Result:
            return await work(self.service)

        self.check_running()
        assert self._loop
        return asyncio.run_coroutine_threadsafe(run(), self._loop)

    def soon(self, work: Callable[[Service], object]) -> None:
        """Without waiting for it, and not at all if the node has stopped."""
        with contextlib.suppress(RuntimeError):
            if self._loop and not (self.service.ended.done() or self.is_inherited):
                self._loop.call_soon_threadsafe(work, self.service)

    def stop(self) -> Future[None]:
        self._stopping = True

        def leave(service: Service) -> None:
            if service.reporter.serving:  # so that the publisher does not wait for it
                service.serve(None)
            asyncio.get_running_loop().call_later(GOODBYE_S, service.end)

        self.soon(leave)
        return self.stopped

    def _run(self, main: Awaitable[None]) -> None:
        try:
            asyncio.run(main)  # type: ignore[arg-type]
        except BaseException as error:
            self.endpoint.close()
            if not self.started.done():
                self.started.set_exception(error)
        self.stopped.set_result(None)

    async def _main(
        self, options: Options, make_role: Callable[[Service], Role], join_timeout_s: float | None
    ) -> None:
        self.service = service = Service(self.endpoint, options, join_timeout_s, make_role)
        self._loop = asyncio.get_running_loop()
        try:
            await service.start()
            self.started.set_result(None)
            if not self._stopping:
                await asyncio.wait([service.ended])
        finally:
            await service.stop()
