"""What `Publisher` and `Subscriber` have in common: a node that is opened, asked and closed."""

import asyncio

from pulsecast.node.errors import ClosedError, NodeError
from pulsecast.node.runner import Runner
from pulsecast.node.service import Service
from pulsecast.node.status import Status


class Handle:
    _runner: Runner | None = None
    _was_opened = False

    @property
    def invite(self) -> str:
        """An invite that leads through this node. In a private swarm it holds the secret."""
        enrolment = self._running().enrolment
        if enrolment.credentials.publisher is None:
            raise NodeError("there is no invite until this node has joined")
        return enrolment.invite

    @property
    def addresses(self) -> list[str]:
        """This node's multiaddrs, by which a public swarm can be joined."""
        enrolment = self._running().enrolment
        return [f"{address}/p2p/{enrolment.credentials.me}" for address in enrolment.addresses]

    def status(self) -> Status:
        async def ask(service: Service) -> Status:
            return service.reporter.status()

        return self._running().call(ask).result()

    def _report_error(self, text: str) -> None:
        if runner := self._runner:
            runner.soon(lambda service: service.reporter.error(text))

    def _start(self) -> Runner:
        raise NotImplementedError

    def _running(self) -> Runner:
        if runner := self._runner:
            return runner
        if self._was_opened:
            raise ClosedError
        raise NodeError(f"this {type(self).__name__} is not open; use it in a `with` block")

    def _begin(self) -> Runner:
        if self._runner:
            raise NodeError(f"this {type(self).__name__} is already open")
        self._runner, self._was_opened = self._start(), True
        return self._runner

    def _open(self) -> None:
        runner = self._begin()
        try:
            runner.started.result()
        except BaseException:
            self._stop()
            raise

    async def _open_async(self) -> None:
        runner = self._begin()
        try:
            await asyncio.wrap_future(runner.started)
        except BaseException:
            await asyncio.to_thread(self._stop)
            raise

    def _stop(self) -> None:
        runner, self._runner = self._runner, None
        if runner:
            runner.stop().result()
