"""One running node: the protocol core, wired to a real clock, transport and store."""

import asyncio
import contextlib
import dataclasses
import logging
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from pulsecast.node import tasks
from pulsecast.node.errors import ClosedError, NodeError
from pulsecast.node.mirror.opening import open_place
from pulsecast.node.mirror.reader import MirrorReader
from pulsecast.node.net.link import Link
from pulsecast.node.net.transport import Transport
from pulsecast.node.options import KEEP_PATCHES, Options
from pulsecast.node.runtime import floor, sockets
from pulsecast.node.runtime.endpoint import Endpoint
from pulsecast.node.runtime.joining import Joining
from pulsecast.node.runtime.reporter import StatusReporter
from pulsecast.node.runtime.role import Role, Task
from pulsecast.node.runtime.status import EngineStatus
from pulsecast.node.runtime.storage import LOOK_S, StorageDriver
from pulsecast.node.store.local import LocalVersion
from pulsecast.node.store.part import as_mask
from pulsecast.node.store.store import Store
from pulsecast.protocol import actions, events, masks
from pulsecast.protocol.context import MIRROR, NEVER
from pulsecast.protocol.core import Core, Saved
from pulsecast.protocol.events import NOTHING_SPENT, Spent
from pulsecast.protocol.settings import Settings
from pulsecast.protocol.wire import messages
from pulsecast.protocol.wire.identity import PeerId
from pulsecast.protocol.wire.records import Version

# These come by the hundred, and change nothing that anyone waits for.
_ROUTINE = (
    events.Drained,
    events.Receiving,
    messages.Have,
    messages.Want,
    messages.Piece,
    messages.Claim,
    messages.Coming,
)

PEERS_FIRST_S, MEETING_S = 2.0, 0.3  # for a peer to answer, and then to be timed
MEMORY_PATCH_SHARE = 0.06  # of a model: about ten patches, unless more are asked for

log = logging.getLogger("pulsecast")


class Service:
    """One node: it feeds events to the core, and carries out its actions.

    Make it, and use it, on the loop that it is to run on.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        options: Options,
        join_timeout_s: float | None,
        make_role: Callable[["Service"], Role],
    ) -> None:
        self.endpoint, self.options = endpoint, options
        self.settings = _settings(options, is_worker := endpoint.state.facts.role == "worker")
        self.core: Core | None = None  # once the publisher is known
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self.store = Store(
            None if options.store == "memory" else endpoint.state.path,
            options,
            self._met_damage,
            lambda: self.role.wants_changes,
            lambda *given: self.role.grow(*given),
            applies_in_memory=is_worker and options.store == "on-demand",
        )
        self.transport = Transport(
            endpoint.state.key,
            endpoint.credentials,
            endpoint.listeners,
            endpoint.addresses,
            options,
            self.emit,
            lambda peer, error: self.joining.failed(peer, error),
            lambda text: self.reporter.error(text),
            lambda text: self.reporter.alarm(text),
        )
        self.mirror: MirrorReader | None = None  # made with the core, which may ask it at once
        parts = (
            self.store,
            self.transport,
            lambda: self.core,
            lambda: self.mirror or self.role.mirror,
        )
        self.reporter = StatusReporter(options.name, endpoint, *parts)
        self.joining = Joining(endpoint, self.transport, self.reporter, join_timeout_s)
        self.storage = StorageDriver(
            self.store,
            options.threads,
            self.emit,
            lambda: self.role,
            self._applied,
            self._damaged,
            self.reporter.error,
            self.transport.download.is_open,
        )
        self._events: deque[events.Event] = deque()
        self._busy = self._is_informed = False
        self._timer: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._perform: dict[type, Callable[[Any], None]] = {
            actions.Dial: lambda action: self.transport.dial(action.contact),
            actions.DialThrough: self.transport.dial_through,
            actions.Drop: self._drop,
            actions.Widen: self._on_link(lambda _, link: link.widen()),
            actions.Send: self._send,
            actions.ServePiece: self._on_link(self.storage.serve_piece),
            actions.ServeBlock: self._on_link(self.storage.serve_block),
            actions.ServeBlob: self._on_link(self.storage.serve_blob),
            actions.StoreVersion: self.storage.store_version,
            actions.StorePiece: self.storage.store_piece,
            actions.StoreBlob: self.storage.store_blob,
            actions.OpenSnapshot: self.storage.open_snapshot,
            actions.Locate: self.storage.locate,
            actions.StoreBlock: self.storage.store_block,
            actions.DecodeAhead: self.storage.decode_ahead,
            actions.Upgrade: lambda action: self.reporter.error(
                f"upgrade pulsecast: {action.cause}", lambda: False
            ),
            actions.Warn: lambda action: self.reporter.error(action.text),
            actions.Apply: self.storage.apply,
            actions.Forget: self.storage.forget,
            actions.Alarm: lambda action: self.reporter.alarm(action.text),
            actions.Outranked: lambda _: self.role.outranked(),
        }
        self._listener: sockets.Listener | None = None
        self.role: Role = make_role(self)

    async def start(self) -> None:
        self._loop.set_exception_handler(self._crashed)
        self.storage.warm_up(["BF16"])  # by far the likeliest, so have it ready while joining
        publisher = self.endpoint.credentials.publisher
        saved = await asyncio.to_thread(self._load, publisher) if publisher else None
        await self.transport.start()
        if publisher and saved:  # before any peer can be heard
            self._make_core(publisher, saved)
        work: list[Task] = [self.reporter.run, self.joining.run, self.storage.look_after]
        work += [self._read_mirror] if self.settings.has_mirror else []
        if path := self.endpoint.state.path:
            self._listener = sockets.Listener(path, self.role.answer)
            work.append(self._guard_state)
        self._tasks += [tasks.spawn(each()) for each in (*work, *self.role.tasks())]
        self.emit(events.Tick())

    async def stop(self) -> None:
        self.end()
        for task in self._tasks:
            task.cancel()
        if self._listener:
            self._listener.close()
        self.reporter.save()
        await self.transport.stop()
        await self.storage.stop()
        await self.reporter.stop()
        self.endpoint.close()

    def end(self, error: BaseException | None = None) -> None:
        """Stop deciding. Whoever awaits `ended` then calls `stop`."""
        if not self.ended.done():
            self.reporter.is_running = False
            if error:
                self.reporter.note(str(error), lambda: False)
                self.ended.set_exception(error)
                self.ended.exception()
            else:
                self.ended.set_result(None)
        self._changed.set()

    def serve(
        self,
        version: Version | None,
        is_verified: bool = False,
        engines: Sequence[EngineStatus] = (),
        spent: Spent = NOTHING_SPENT,
    ) -> None:
        self.reporter.engines = list(engines)
        self.reporter.serving, self.reporter.is_verified = version, is_verified
        self.emit(events.Serving(self.options.name, version, is_verified, spent))
        self.reporter.save(with_peers=False)

    @property
    def is_informed(self) -> bool:
        """Whether it has heard what its peers know, or has tried them all.

        Until then its newest version may be only the newest that a folder or a mirror has.
        """
        if self.core and not self._is_informed:
            now, history = self._loop.time(), self.core.history
            is_live = now - history.signed_at < self.settings.heartbeat_s
            timed = {peer for peer, n in self.core.context.neighbours.items() if n.rtt_s < NEVER}
            self._is_informed = is_live or self.joining.has_tried_all(timed)
        return self._is_informed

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
        core = self.core
        if core is None and (self._events or isinstance(event, events.Connected)):
            if not self._events:  # the first peer has named the publisher
                self.transport.download.is_open.clear()
                self._tasks.append(tasks.spawn(self._pin_publisher()))
            self._events.append(event)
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
            self.reporter.look_at_history()
        if self._timer is None or core.deadline < self._timer.when():
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(core.deadline, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self.emit(events.Tick())

    async def _guard_state(self) -> None:
        while True:
            await asyncio.sleep(LOOK_S)
            await asyncio.to_thread(self.endpoint.state.check)

    async def _read_mirror(self) -> None:
        """Peers get a moment first, since they may have the weights or be reading them."""
        with contextlib.suppress(ClosedError):
            await self.until(lambda: self.core)
            await self.until(lambda: self.joining.has_tried, PEERS_FIRST_S)
            await asyncio.sleep(MEETING_S if self.transport.links else 0)
            assert self.mirror
            await self.mirror.run()

    def _load(self, publisher: PeerId) -> Saved:
        try:
            saved = self.store.load(publisher)
        except OSError as error:
            raise NodeError(f"cannot read {error.filename}: {error.strerror}") from None
        saved.contacts, pin = self.endpoint.state.contacts(), self.options.pin
        step = next((v.manifest.step for v in saved.versions if v.id == saved.applied), None)
        if furthest := floor.read(self.endpoint.state, publisher):
            saved.floor, step = furthest
        if pin is not None and step is not None and step > pin:
            raise NodeError(
                f"{self.endpoint.state.path} has step {step}, and a worker never goes back; "
                f"pin step {pin} in a new folder"
            )
        return saved

    def _make_core(self, publisher: PeerId, saved: Saved) -> None:
        state = self.endpoint.state
        me, bootstrap = state.key.peer_id, self.endpoint.bootstrap
        signing = (state.key, time.time()) if me == publisher else None
        known = me, publisher, bootstrap, self.settings
        self.core = Core(*known, random.Random(), self._loop.time(), saved, signing)
        if self.settings.has_mirror and self.options.mirror is not None:
            place, download = open_place(self.options.mirror), self.transport.download
            self.mirror = MirrorReader(
                self.core, place, self.emit, download.book, download.is_open, self.reporter.error
            )
        if signing is None:
            self._events.append(events.Serving(self.options.name, None))
        if saved.applied and self.store.applied is None:
            self.reporter.error("the stored version is damaged; repairing it")
            self._events.append(events.Damaged())
        self.storage.verify(self._announce)

    async def _pin_publisher(self) -> None:
        publisher = self.endpoint.credentials.publisher
        assert publisher
        log.info("following publisher %s, as the bootstrap peer says; it is now pinned", publisher)
        await asyncio.to_thread(self.endpoint.save)
        self._make_core(publisher, await asyncio.to_thread(self._load, publisher))
        self.transport.download.is_open.set()
        self.emit(events.Tick())

    def _applied(self, local: LocalVersion, action: actions.Apply) -> None:
        if self.core and (held := local.table.held) is not None and action.anchor:
            size_bytes = int(local.layout.block_sizes[held].sum())
            self.core.reports.part = size_bytes, len(masks.runs(as_mask(held)))
        self.reporter.applied(local, action)
        self._announce(local)

    def _met_damage(self, version: Version) -> None:
        """On any thread."""

        def repair() -> None:
            if (local := self.store.applied) and local.version is version and not self.ended.done():
                self.storage.rotted(local)

        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(repair)

    def _damaged(self) -> None:
        if self.core and self.core.follower.damaged:
            self.role.damaged()
            self.reporter.save(with_peers=False)

    def _announce(self, local: LocalVersion) -> None:
        self.storage.warm_up(local.layout.dtypes)
        is_step_back = self.core and local.version.order < self.core.history.floor
        if not is_step_back:
            self.role.applied(local)
        self._changed.set()

    def _drop(self, action: actions.Drop) -> None:
        link = self.transport.links.get(action.peer)
        name = link.name if link else action.peer
        if action.blamed:
            self.reporter.error(f"dropped {name}, which {action.reason}")
        else:
            log.debug("dropped %s: %s", name, action.reason)
        self.transport.drop(action.peer)

    def _send(self, action: actions.Send) -> None:
        if link := self.transport.links.get(action.peer):
            link.send(action.message)
        elif self.mirror and action.peer == MIRROR:
            self.mirror.ask(action.message)

    def _on_link(self, perform: Callable[[Any, Link], None]) -> Callable[[Any], None]:
        def on_link(action: Any) -> None:
            if link := self.transport.links.get(action.peer):
                perform(action, link)

        return on_link

    def _crashed(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """A fault of our own. Stopping loudly is better than limping on half dead."""
        error = context.get("exception")
        if isinstance(error, OSError) and not context.get(tasks.FATAL):
            log.debug("%s: %r", context["message"], error)  # one connection's, which has ended
        elif error and not self.ended.done():
            # Python takes the thread pools away from a node that is still open as it exits.
            if not isinstance(error, NodeError) and threading.main_thread().is_alive():
                log.error("internal error", exc_info=error)
            self.end(error)


def _settings(options: Options, is_worker: bool) -> Settings:
    is_spare = options.store == "memory" and options.keep_patches == KEEP_PATCHES
    share = MEMORY_PATCH_SHARE if is_spare else 1.0
    return dataclasses.replace(
        options.tuning.protocol,
        keep_patches=options.keep_patches,
        patch_share=share,
        cores=options.threads,
        site=options.site_name,
        is_part=options.only is not None,
        has_mirror=is_worker and options.mirror is not None,
        pin=options.pin,
        pin_hash=options.pin_hash,
        every=options.every,
    )
