"""One running node: the protocol core, wired to a real clock, transport and store."""

import asyncio
import contextlib
import dataclasses
import logging
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from pulsecast.node import tasks
from pulsecast.node.errors import ClosedError, NodeError
from pulsecast.node.mirror.opening import apart, open_place, read_grant
from pulsecast.node.mirror.reader import MirrorReader
from pulsecast.node.net.link import Link
from pulsecast.node.net.switchboard import Port
from pulsecast.node.options import KEEP_PATCHES, Options
from pulsecast.node.runtime import floor, sockets
from pulsecast.node.runtime.endpoint import Endpoint
from pulsecast.node.runtime.grant_book import require_granted
from pulsecast.node.runtime.joining import Joining
from pulsecast.node.runtime.member import Member
from pulsecast.node.runtime.reporter import StatusReporter
from pulsecast.node.runtime.role import Role, Task
from pulsecast.node.runtime.status import EngineStatus
from pulsecast.node.runtime.storage import LOOK_S, RIDERS_LOOK_S, StorageDriver
from pulsecast.node.store.local import LocalVersion
from pulsecast.node.store.part import as_mask
from pulsecast.node.store.store import Store
from pulsecast.protocol import actions, events, masks
from pulsecast.protocol.context import MIRROR, NEVER
from pulsecast.protocol.core import Core, Saved
from pulsecast.protocol.errors import PeerError
from pulsecast.protocol.settings import Settings
from pulsecast.protocol.wire import messages
from pulsecast.protocol.wire.grants import DEFAULT, Grant, folder_of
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
GRANT_S, RETRY_S = 10.0, 1.0  # between looks for a mirror's grant; and while there is none
HANDING_ON_S = 0.5  # that a trainer whose key is replaced stays, to pass the news on
MEMORY_PATCH_SHARE = 0.06  # of a model: about ten patches, unless more are asked for

log = logging.getLogger("pulsecast")


class Service:
    """One node: it feeds events to the core, and carries out its actions.

    Make it, and use it, on the loop that it is to run on.
    """

    def __init__(
        self,
        member: Member,
        endpoint: Endpoint,
        options: Options,
        join_timeout_s: float | None,
        make_role: Callable[["Service"], Role],
    ) -> None:
        self.member, self.endpoint, self.options = member, endpoint, options
        self.model = endpoint.state.facts.model if options.has_model else ""
        self.is_worker = is_worker = endpoint.state.facts.role == "worker"
        self.settings = _settings(options, is_worker, self.model)
        self.look_s = RIDERS_LOOK_S if options.is_riding else LOOK_S  # between looks at its store
        self.core: Core | None = None  # once the model's grant is known; each grant gets a new one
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
        self.transport = Port(member.board, self.emit, self._needs, self.settings.is_riding)
        self.mirror: MirrorReader | None = None  # made with the core, which may ask it at once
        sources = lambda: self.core, lambda: self.mirror or self.role.mirror
        self.reporter = StatusReporter(options, endpoint, self.store, self.transport, *sources)
        known = endpoint.root, member.transport, self.reporter
        self.joining = Joining(*known, join_timeout_s, self.settings.has_mirror)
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
        self._reading: asyncio.Task[None] | None = None  # of the mirror
        self._changed, self._granted = asyncio.Event(), asyncio.Event()
        self._serving = events.Serving(options.name, None)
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
        member.tenants[self.model] = self

    async def start(self, start_network: Callable[[], Awaitable[None]] | None) -> None:
        self.storage.warm_up(["BF16"] if self.model else [])  # by far the likeliest dtype
        grant = self.member.book.of(self.model)
        if self.model and not self.is_worker:
            require_granted(grant, self.model, self.endpoint.credentials.me)
        saved = await asyncio.to_thread(self._load, grant) if grant else None
        if start_network:
            await start_network()
        if grant and saved:  # before any peer can be heard
            self._make_core(grant, saved)
            self.storage.verify(self._announce)
        work: list[Task] = [self.reporter.run, *[self.joining.run] * bool(start_network)]
        if self.model:
            work += [partial(self.storage.look_after, self.look_s), self._follow_grants]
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
        self._stop_listening()
        await self.storage.stop()
        await self.reporter.stop()
        if self.member.tenants.get(self.model) is self and len(self.member.tenants) > 1:
            del self.member.tenants[self.model]

    def end(self, error: BaseException | None = None) -> None:
        """Stop deciding. Whoever awaits `ended` then calls `stop`."""
        if self.is_worker and isinstance(error, NodeError) and not self._busy:  # its last words
            said = msgspec.structs.replace(self._serving, trouble=str(error), is_idle=False)
            self.emit(said)
        if not self.ended.done():
            self.reporter.is_running = False
            if error:
                self.reporter.note(str(error), lambda: False)
                self.ended.set_exception(error)
                self.ended.exception()
            else:
                self.ended.set_result(None)
        self._changed.set()

    def serve(self, serving: events.Serving, engines: Sequence[EngineStatus] = ()) -> None:
        if not self._serving.has_left:
            self._serving = serving
            self.reporter.served(serving, engines)
            self.emit(serving)

    def say_goodbye(self) -> None:
        """So that the publisher neither waits for this worker, nor counts it as lost."""
        if self.is_worker:
            self.serve(events.Serving(self.options.name, None, has_left=True))

    def pin(self, step: int) -> None:
        self.settings = dataclasses.replace(self.settings, pin=step, every=None)
        self.emit(events.Pinned(step))

    def heed_grants(self) -> None:
        """The member has learned something."""
        self._granted.set()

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
            await asyncio.sleep(self.look_s)
            await asyncio.to_thread(self.endpoint.state.check)

    async def _read_mirror(self) -> None:
        """Peers get a moment first, since they may have the weights or be reading them."""
        assert self.options.mirror is not None
        place, member = open_place(self.options.mirror, folder_of(self.model)), self.member
        with contextlib.suppress(ClosedError):
            await self.until(lambda: member.book.swarm)
            await self.until(lambda: self.joining.has_tried, PEERS_FIRST_S)
            await asyncio.sleep(MEETING_S if member.transport.links else 0)
            while True:
                if listing := await apart(read_grant, place):
                    with contextlib.suppress(PeerError):
                        member.learn(listing)
                if await self.until(lambda: self.mirror and not self._is_replaced, RETRY_S):
                    assert self.mirror
                    self._reading = self._reading or tasks.spawn(self.mirror.run())
                    await self.until(lambda: self._reading is None, GRANT_S)

    def _load(self, grant: Grant) -> Saved:
        try:
            saved = self.store.load(grant)
        except OSError as error:
            raise NodeError(f"cannot read {error.filename}: {error.strerror}") from None
        saved.contacts, pin = self.endpoint.state.contacts(), self.settings.pin
        step = next((v.manifest.step for v in saved.versions if v.id == saved.applied), None)
        if furthest := floor.read(self.endpoint.state, self.endpoint.state.facts.publisher):
            saved.floor, step = furthest
        if pin is not None and step is not None and step > pin:
            raise NodeError(
                f"{self.endpoint.state.path} has step {step}, and a worker never goes back; "
                f"pin step {pin} in a new folder"
            )
        return saved

    def _make_core(self, grant: Grant, saved: Saved) -> None:
        key, bootstrap = self.endpoint.state.key, self.endpoint.bootstrap
        signing = None if self.is_worker else (key, time.time())
        known = key.peer_id, grant, bootstrap * (self.model == DEFAULT), self.settings
        self.core = Core(*known, random.Random(), self._loop.time(), saved, signing)
        if self.settings.has_mirror and self.options.mirror is not None and grant.key:
            place, download = open_place(self.options.mirror, grant.folder), self.transport.download
            self.mirror = MirrorReader(
                self.core, place, self.emit, download.book, download.is_open, self.reporter.error
            )
        self._events.extend([self._serving] * self.is_worker)
        if saved.applied and self.store.applied is None:
            self.reporter.error("the stored version is damaged; repairing it")
            self._events.append(events.Damaged())
        self._note_part(self.store.applied)
        self.transport.open(grant.tag)

    @property
    def _latest_grant(self) -> Grant | None:
        return self.member.book.of(self.model)

    def _stop_listening(self) -> None:
        self.transport.close()
        if reading := self._reading:
            self._reading = None
            reading.cancel()

    def _needs(self, peer: PeerId) -> bool:
        core = self.core
        return core is not None and peer in (core.history.upstream, core.context.publisher)

    async def _follow_grants(self) -> None:
        member, trainer = self.member, None
        while True:
            self._granted.clear()
            if self.is_worker and (grant := self._latest_grant):
                if self.core is None or self.core.context.grant != grant:
                    await self._take_grant(grant)
                    continue
                if (found := member.book.trainer_of(self.model)) and (grant, found) != trainer:
                    trainer = grant, found
                    self.emit(events.Introduced([found]))
            elif not self.is_worker:
                await asyncio.sleep(HANDING_ON_S * self._is_replaced)
                require_granted(self._latest_grant, self.model, self.endpoint.credentials.me)
            await self._granted.wait()

    @property
    def _is_replaced(self) -> bool:
        return self.core is not None and self.core.context.grant != self._latest_grant

    async def _take_grant(self, grant: Grant) -> None:
        """From here on nothing is heard of the last key. Readers keep what they have."""
        last, self.core, self.mirror = self.core, None, None
        self._stop_listening()
        self._events.clear()
        self._changed.set()
        await self.member.save()
        if last is None:
            self.endpoint.state.facts.publisher = self.member.book.swarm
            self._make_core(grant, await asyncio.to_thread(self._load, grant))
            self.storage.verify(self._announce)
        else:
            text = "has a new key" if grant.key else "may no longer be published by any key"
            log.warning("the model %r %s", self.model, text)
            saved, is_sound = await self.storage.inherit(grant)
            saved.contacts, saved.floor = last.address_book.remembered(), last.history.floor
            self._make_core(grant, saved)
            if self.store.applied and not is_sound:
                self.storage.rotted(self.store.applied)
        self.emit(events.Tick())

    def _applied(self, local: LocalVersion, action: actions.Apply) -> None:
        self._note_part(local if action.anchor else None)
        self.reporter.applied(local, action)
        self._announce(local)

    def _note_part(self, local: LocalVersion | None) -> None:
        if self.core and local and (held := local.table.held) is not None:
            size_bytes = int(local.layout.block_sizes[held].sum())
            self.core.reports.part = size_bytes, len(masks.runs(as_mask(held)))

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
        self.transport.drop(action.peer, action.blamed)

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


def _settings(options: Options, is_worker: bool, model: str) -> Settings:
    is_spare = options.store == "memory" and options.keep_patches == KEEP_PATCHES
    share = MEMORY_PATCH_SHARE if is_spare else 1.0
    return dataclasses.replace(
        options.tuning.protocol,
        keep_patches=options.keep_patches,
        patch_share=share,
        cores=options.threads,
        site=options.site_name,
        is_part=options.only is not None,
        is_riding=options.is_riding if is_worker else model != DEFAULT,
        has_mirror=is_worker and options.mirror is not None and bool(model),
        pin=options.pin,
        pin_hash=options.pin_hash,
        every=options.every,
    )
