"""One running node: the protocol core, wired to a real clock, transport and store."""

import asyncio
import logging
import random
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from pulsecast.node.enrolment import Enrolment
from pulsecast.node.errors import ClosedError
from pulsecast.node.joining import Joining
from pulsecast.node.net.link import Link
from pulsecast.node.net.transport import Transport
from pulsecast.node.options import Options
from pulsecast.node.reporter import Reporter
from pulsecast.node.store.held import Held
from pulsecast.node.store.store import Store
from pulsecast.node.store.worker import StoreWorker
from pulsecast.protocol import actions, events, messages
from pulsecast.protocol.core import Core
from pulsecast.protocol.identity import PeerId
from pulsecast.protocol.records import Version
from pulsecast.protocol.settings import Settings

# These come by the hundred, and change nothing that anyone waits for.
_ROUTINE = (events.Drained, events.Receiving, messages.Have, messages.Want, messages.Piece)

log = logging.getLogger("pulsecast")


class Service:
    """Make it, and use it, on the loop that it is to run on."""

    def __init__(
        self, enrolment: Enrolment, options: Options, join_timeout_s: float | None
    ) -> None:
        self.enrolment, self.options = enrolment, options
        self.settings = Settings(keep_patches=options.keep_patches)
        self.core: Core | None = None  # once the publisher is known
        self.on_applied: list[Callable[[Held], None]] = []
        self.on_outranked: Callable[[], None] = lambda: None
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self.store = Store(enrolment.state.path if options.store == "disk" else None, options)
        self.reporter = Reporter(self)
        self.joining = Joining(self, join_timeout_s)
        self.worker = StoreWorker(
            self.store, options.threads, self.emit, self._applied, self.reporter.error
        )
        self.transport = Transport(
            enrolment.state.key,
            enrolment.credentials,
            enrolment.listeners,
            enrolment.addresses,
            options,
            self.emit,
            self.joining.failed,
        )
        self._events: deque[events.Event] = deque()
        self._busy = False
        self._timer: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()
        self.chores: list[Callable[[], Coroutine[Any, Any, None]]] = [
            self.reporter.run,
            self.joining.run,
        ]
        self._tasks: list[asyncio.Task[None]] = []
        self.serving: Version | None = None
        self._perform: dict[type, Callable[[Any], None]] = {
            actions.Dial: lambda action: self.transport.dial(action.contact),
            actions.DialThrough: self.transport.dial_through,
            actions.Drop: self._drop,
            actions.Send: self._on_link(lambda action, link: link.send(action.message)),
            actions.ServePiece: self._on_link(self.worker.serve_piece),
            actions.ServeBlock: self._on_link(self.worker.serve_block),
            actions.ServeBlob: self._on_link(self.worker.serve_blob),
            actions.StoreVersion: self.worker.store_version,
            actions.StorePiece: self.worker.store_piece,
            actions.StoreBlob: self.worker.store_blob,
            actions.OpenSnapshot: self.worker.open_snapshot,
            actions.StoreBlock: self.worker.store_block,
            actions.Apply: self.worker.apply,
            actions.Forget: self.worker.forget,
            actions.Alarm: lambda action: self.reporter.alarm(action.text),
            actions.Outranked: lambda _: self.on_outranked(),
        }

    async def start(self) -> None:
        self._loop.set_exception_handler(self._crashed)
        await self.transport.start()
        if publisher := self.enrolment.credentials.publisher:  # before any peer can be heard
            self._make_core(publisher)
        self._tasks = [asyncio.create_task(chore()) for chore in self.chores]
        for task in self._tasks:
            task.add_done_callback(lambda done: done.cancelled() or done.result())  # see _crashed
        self.emit(events.Tick())

    async def stop(self) -> None:
        self.end()
        for task in self._tasks:
            task.cancel()
        self.reporter.save()
        await self.transport.stop()
        await self.worker.stop()
        self.reporter.save(with_peers=False)
        self.enrolment.close()

    def end(self, error: BaseException | None = None) -> None:
        """Stop deciding. Whoever awaits `ended` then calls `stop`."""
        if not self.ended.done():
            if error:
                self.reporter.last_error = str(error)
                self.ended.set_exception(error)
                self.ended.exception()
            else:
                self.ended.set_result(None)
        self._changed.set()

    def serve(self, held: Held | None) -> None:
        self.serving = held.version if held else None
        self.emit(events.Serving(self.options.name, self.serving))
        self.reporter.save(with_peers=False)

    async def until(self, condition: Callable[[], object], timeout_s: float | None = None) -> bool:
        """Wait for a condition on the node's state. Returns False if time runs out first."""
        try:
            async with asyncio.timeout(timeout_s):
                while not condition():
                    if self.ended.done():
                        raise self.ended.exception() or ClosedError()
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            return False
        return True

    def emit(self, event: events.Event) -> None:
        """Events that actions give rise to wait until all of those actions are done."""
        if self.core is None and isinstance(event, events.Connected):
            self._pin_publisher()
        core = self.core
        if core is None or self.ended.done():
            return
        self._events.append(event)
        if self._busy:
            return
        self._busy = True
        try:
            while self._events:
                for action in core.handle(self._events.popleft(), self._loop.time()):
                    self._perform[type(action)](action)
        except Exception as error:
            log.exception("internal error")
            self.end(error)
        finally:
            self._busy = False
        if not isinstance(getattr(event, "message", event), _ROUTINE):
            self._changed.set()
        if self._timer is None or core.deadline < self._timer.when():
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(core.deadline, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self.emit(events.Tick())

    def _make_core(self, publisher: PeerId) -> None:
        state = self.enrolment.state
        saved = self.store.load(publisher)
        saved.contacts = state.contacts()
        me, bootstrap = state.key.peer_id, self.enrolment.bootstrap
        now = self._loop.time()
        self.core = Core(me, publisher, bootstrap, self.settings, random.Random(), now, saved)
        if me == publisher:
            self.core.sign_with(state.key, time.time())
        else:
            self._events.append(events.Serving(self.options.name, None))
        if saved.applied and self.store.held is None:
            self.reporter.error("the stored version is damaged; repairing it")
            self._events.append(events.Damaged())
        self.worker.verify(self._announce)

    def _pin_publisher(self) -> None:
        publisher = self.enrolment.credentials.publisher
        assert publisher
        log.info("following publisher %s, as the bootstrap peer says; it is now pinned", publisher)
        self.enrolment.save()
        self._make_core(publisher)

    def _applied(self, held: Held, action: actions.Apply) -> None:
        self.reporter.applied(held, action)
        self._announce(held)

    def _announce(self, held: Held) -> None:
        self.worker.warm_up(block.dtype for block in held.layout.blocks)
        for listener in self.on_applied:
            listener(held)
        self._changed.set()

    def _drop(self, action: actions.Drop) -> None:
        link = self.transport.links.get(action.peer)
        name = link.name if link else action.peer
        if action.blamed:
            self.reporter.error(f"dropped {name}, which {action.reason}")
        else:
            log.debug("dropped %s: %s", name, action.reason)
        self.transport.drop(action.peer)

    def _on_link(self, perform: Callable[[Any, Link], None]) -> Callable[[Any], None]:
        def on_link(action: Any) -> None:
            if link := self.transport.links.get(action.peer):
                perform(action, link)

        return on_link

    def _crashed(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """A fault of our own. Stopping loudly is better than limping on half dead."""
        error = context.get("exception")
        if error and not isinstance(error, OSError) and not self.ended.done():
            log.error("internal error", exc_info=error)
            self.end(error)
