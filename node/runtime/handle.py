"""What `Publisher` and `Subscriber` have in common: a node that is opened, asked and closed."""

import asyncio

from pulsecast.node.errors import ClosedError, NodeError
from pulsecast.node.runtime.service import Service
from pulsecast.node.runtime.status import Status
from pulsecast.node.runtime.thread import NodeThread


class NodeHandle:
    """The user's end of a node that runs on its own thread. Any thread may use it."""

    _thread: NodeThread | None = None
    _was_opened = False

    @property
    def invite(self) -> str:
        """An invite that leads through this node. In a private swarm it holds the secret."""
        endpoint = self._running().endpoint
        if endpoint.credentials.publisher is None:
            raise NodeError("there is no invite until this node has joined")
        return endpoint.invite

    @property
    def addresses(self) -> list[str]:
        """This node's multiaddrs, by which a public swarm can be joined."""
        endpoint = self._running().endpoint
        return [f"{address}/p2p/{endpoint.credentials.me}" for address in endpoint.addresses]

    def status(self) -> Status:
        async def ask(service: Service) -> Status:
            return service.reporter.status()

        return self._running().call(ask).result()

    def _start(self) -> NodeThread:
        raise NotImplementedError

    def _running(self) -> NodeThread:
        if thread := self._thread:
            return thread
        if self._was_opened:
            raise ClosedError
        raise NodeError(f"this {type(self).__name__} is not open; use it in a `with` block")

    def _begin(self) -> NodeThread:
        if self._thread:
            raise NodeError(f"this {type(self).__name__} is already open")
        self._thread, self._was_opened = self._start(), True
        return self._thread

    def _open(self) -> None:
        thread = self._begin()
        try:
            thread.started.result()
        except BaseException:
            self._stop()
            raise

    async def _open_async(self) -> None:
        thread = self._begin()
        try:
            await asyncio.wrap_future(thread.started)
        except BaseException:
            await asyncio.to_thread(self._stop)
            raise

    def _stop(self) -> None:
        thread, self._thread = self._thread, None
        if thread and not thread.is_inherited:
            thread.stop().result()
