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
from pulsecast.node.runtime.member import Member
from pulsecast.node.runtime.role import Role
from pulsecast.node.runtime.service import Service

Result = TypeVar("Result")

GOODBYE_S = 0.02  # for last messages to leave


class NodeThread:
    """The thread that runs a node's loop. Any other thread may hand it work, or stop it.

    One that is `within` another has no thread itself: it runs a further model on that one's loop.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        options: Options,
        make_role: Callable[[Service], Role],
        join_timeout_s: float | None = None,
        within: "NodeThread | None" = None,
    ) -> None:
        """`make_role` runs on the service's loop, before any peer is heard from."""
        self.endpoint, self._within = endpoint, within
        self.started: Future[None] = Future()
        self.stopped: Future[None] = Future()
        for future in (self.started, self.stopped):
            future.set_running_or_notify_cancel()
        self._stopping, self._process = False, os.getpid()
        self._loop: asyncio.AbstractEventLoop | None = None
        self.service: Service
        self._others: list[NodeThread] = []
        main = self._main(options, make_role, join_timeout_s)
        if within:
            within._others.append(self)
            within.call(lambda _: main).add_done_callback(self._ran)
        else:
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
        for other in self._others:
            other.stop()

        def leave(service: Service) -> None:
            service.say_goodbye()
            asyncio.get_running_loop().call_later(GOODBYE_S, service.end)

        self.soon(leave)
        return self.stopped

    def _run(self, main: Awaitable[None]) -> None:
        done: Future[None] = Future()
        try:
            done.set_result(asyncio.run(main))  # type: ignore[arg-type]
        except BaseException as error:
            done.set_exception(error)
        self._ran(done)

    def _ran(self, done: Future[None]) -> None:
        self.endpoint.close()
        if not self.started.done():
            self.started.set_exception(ClosedError() if done.cancelled() else done.exception())
        self.stopped.set_result(None)

    async def _main(
        self, options: Options, make_role: Callable[[Service], Role], join_timeout_s: float | None
    ) -> None:
        within = self._within
        member = within.service.member if within else Member(self.endpoint.root, options)
        self.service = service = Service(member, self.endpoint, options, join_timeout_s, make_role)
        self._loop = asyncio.get_running_loop()
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(service.stop)
            if within is None:
                stack.push_async_callback(member.stop)
                stack.push_async_callback(self._end_all)
                if options.http is not None:
                    from pulsecast.node.runtime.monitoring import serving

                    await stack.enter_async_context(serving(options.http, member))
            await service.start(None if within else member.start)
            self.started.set_result(None)
            if not self._stopping:
                await asyncio.wait([service.ended])
                if service.is_worker and service.ended.exception():  # so that its reason gets out
                    await asyncio.sleep(GOODBYE_S)

    async def _end_all(self) -> None:
        self.service.end()
        for tenant in [*self.service.member.tenants.values()]:
            tenant.end(self.service.ended.exception())
        for other in self._others:
            await asyncio.wrap_future(other.stopped)
