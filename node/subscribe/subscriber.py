"""The worker's side: `Subscriber` for asyncio, and `BlockingSubscriber` for everything else."""

import asyncio
import contextlib
import copy
import dataclasses
import logging
import os
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, Literal, Self, Unpack, cast

from pulsecast.codec.errors import CheckpointError
from pulsecast.node.errors import ClosedError, NodeError
from pulsecast.node.mirror.opening import open_place
from pulsecast.node.options import Keywords, Options, PathLike, Strings, checked_model
from pulsecast.node.runtime.endpoint import open_worker_endpoint
from pulsecast.node.runtime.handle import NodeHandle
from pulsecast.node.runtime.role import Task
from pulsecast.node.runtime.service import Service
from pulsecast.node.runtime.sockets import Channel
from pulsecast.node.runtime.thread import NodeThread
from pulsecast.node.store.local import LocalVersion
from pulsecast.node.store.part import AUTO
from pulsecast.node.store.seeds import Seed
from pulsecast.node.subscribe.attaching.host import AttachServer
from pulsecast.node.subscribe.growing import Growth
from pulsecast.node.subscribe.inbox import Inbox
from pulsecast.node.subscribe.outlet import Outlet, ReaderReport
from pulsecast.node.subscribe.pinning import PinWatch
from pulsecast.node.subscribe.scrubbing import Scrubber
from pulsecast.node.subscribe.update import Update, send_ahead
from pulsecast.node.subscribe.wanted import Wanted
from pulsecast.protocol.events import BlocksFound, Spent
from pulsecast.protocol.wire.grants import DEFAULT
from pulsecast.protocol.wire.records import Order

Purpose = Literal["models", "host", "fetch"]

log = logging.getLogger("pulsecast")


class WorkerRole(Outlet):
    """An outlet with both ways to it: an inbox in this process, and the socket for others."""

    def __init__(self, service: Service, inbox: Inbox, purpose: Purpose) -> None:
        super().__init__(service, serves_folder=purpose == "host")
        self.wants_changes, self.prepares_folders = purpose == "models", purpose != "fetch"
        self.pin_watch = PinWatch(service)
        self._inbox, self._server = inbox, AttachServer(self)
        self._growth = Growth(service, lambda: self.latest)

    def tasks(self) -> list[Task]:
        return [self.pin_watch.run, Scrubber(self._service).run] if self._service.model else []

    def committed(self, local: LocalVersion) -> None:
        super().committed(local)
        send_ahead(local)

    def applied(self, local: LocalVersion) -> None:
        if self.turns and not self.turns.admits(local.version.manifest.step):
            return
        self._inbox.arrived(local, local.folder)
        self._server.arrived(local)
        super().applied(local)

    def damaged(self) -> None:
        self._inbox.withdraw()
        super().damaged()

    def grow(self, local: LocalVersion, name: str, blocks: Any) -> LocalVersion:
        return self._growth(local, name, blocks)

    def answer(self, channel: Channel) -> None:
        self._server.answer(channel)


class _SubscriberBase(NodeHandle):
    """A node with a reader in its own process. Any thread may wait."""

    _purpose: Purpose = "models"

    def __init__(
        self,
        invite: Strings = (),
        state_dir: PathLike | None = None,
        *,
        model: str = DEFAULT,
        publisher: str | None = None,
        join_timeout: float | None = None,
        only: Strings | None = None,
        pin: int | None = None,
        every: int | None = None,
        **options: Unpack[Keywords],
    ) -> None:
        options.setdefault("store", "memory")
        self.model, self._within = checked_model(model), cast(NodeThread | None, None)
        self._options = Options(only=only, pin=pin, every=every, **options)
        if self._options.mirror is not None:
            open_place(self._options.mirror)  # so that a bad one is refused before anything is made
        if self._options.store != "memory" and state_dir is None:
            raise NodeError(f"store={self._options.store!r} needs a state_dir")
        self._open_endpoint = partial(
            open_worker_endpoint, state_dir, bootstrap=invite, publisher=publisher
        )
        self._join_timeout_s = join_timeout
        self._inbox = self._new_inbox()

    @property
    def latest(self) -> Update | None:
        """The newest version that is here, whether or not it has been handed out."""
        return self._inbox.latest

    def poll(self) -> Update | None:
        """The newest version, if it has not been handed out yet. It never blocks."""
        self._running().check_running()
        return self._inbox.poll()

    def report_engine(
        self,
        name: str,
        state: Literal["starting", "loading", "serving", "asleep", "failed"],
        serving: Update | None = None,
        *,
        verified: bool = False,
        unverified: str | None = None,
        error: str | None = None,
        pause_s: float = 0.0,
    ) -> None:
        """Show one of several engines in `status`. The node serves what the slowest does."""
        order = serving.order if serving else None
        report = ReaderReport(name, order, verified, Spent(pause_s), state, error, unverified)
        self._tell(name, report)

    def offer_seed(self, path: PathLike) -> None:
        """Take this as `seed` if it has none yet. A path with no checkpoint is passed over."""

        async def offer(service: Service) -> None:
            store = service.store
            with contextlib.suppress(CheckpointError, OSError, ValueError):
                if store.seed is None:
                    store.seed = await asyncio.to_thread(Seed.at, path)
                    log.info("the seed is %r", os.fspath(path))
                    service.emit(BlocksFound())

        self._running().call(offer)

    def _start(self) -> NodeThread:
        def make_role(service: Service) -> WorkerRole:
            self._role = WorkerRole(service, self._inbox, self._purpose)
            return self._role

        self._inbox = self._new_inbox()  # it starts from its store
        within = self._within
        endpoint = within.endpoint if within else self._open_endpoint(self._options)
        with contextlib.ExitStack() as failure:
            if within is None:
                failure.callback(endpoint.close)
            if self.model != DEFAULT:
                endpoint = endpoint.for_model(self.model, self._options, within is None)
            failure.pop_all()
        return NodeThread(endpoint, self._options, make_role, self._join_timeout_s, within)

    def _new_inbox(self) -> Inbox:
        def export(local: LocalVersion) -> LocalVersion | None:
            return self._running().call(lambda _: self._role.export(local)).result()

        patterns = self._options.patterns
        only = None if AUTO in (patterns or ()) else patterns
        return Inbox(self.model, self._options.threads, only, self._served, export)

    def _served(self, serving: Order | None, is_verified: bool, spent: Spent) -> None:
        self._tell(None, ReaderReport(None, serving, is_verified, spent))

    def _tell(self, reader: object, report: ReaderReport) -> None:
        if thread := self._thread:
            thread.soon(lambda _: self._role.hear(reader, report))

    def _wait(self, wanted: Wanted, timeout_s: float | None) -> Future[Update]:
        async def wait(_: Service) -> Update:
            inbox = self._inbox
            local = await self._role.find(wanted, timeout_s, lambda: inbox.news)
            return inbox.latest or inbox.wrap(local, local.folder)

        return self._running().call(wait)


class Subscriber(_SubscriberBase):
    """Follows a swarm, and passes its versions on. Use it with `async with`, then `async for`.

    A consumer that falls behind is given the newest version, and skips those in between.
    """

    async def __aenter__(self) -> Self:
        await self._open_async()
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self._stop)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Update:
        try:
            return await self.wait()
        except ClosedError:
            raise StopAsyncIteration from None

    async def wait(
        self,
        step: int | None = None,
        timeout: float | None = None,
        max_lag: int | None = None,
        *,
        hash: str | None = None,
    ) -> Update:
        """The next new version.

        With `step` or `max_lag`, instead the newest that is here, as soon as it is at least that
        step, and at most that many versions behind the newest that this node has heard of.
        A `step` is never met by a version that the run is known to have abandoned. With `hash`,
        exactly that version; `NodeError` if a later one has replaced it. Raises `TimeoutError`.
        """
        wanted = Wanted(step, max_lag, hash)
        while True:
            found = await asyncio.wrap_future(self._wait(wanted, timeout))
            if update := self._inbox.take(found, not wanted.is_any_news):
                return update


class BlockingSubscriber(_SubscriberBase):
    """`Subscriber` without asyncio. Use it with `with`, or call `open` and `close`."""

    def open(self) -> Self:
        self._open()
        return self

    def close(self) -> None:
        self._stop()

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Update:
        try:
            return self.wait()
        except (ClosedError, CancelledError):
            raise StopIteration from None

    def wait(
        self,
        step: int | None = None,
        timeout: float | None = None,
        max_lag: int | None = None,
        *,
        hash: str | None = None,
    ) -> Update:
        """As `Subscriber.wait`."""
        wanted = Wanted(step, max_lag, hash)
        while True:
            found = self._wait(wanted, timeout).result()
            if update := self._inbox.take(found, not wanted.is_any_news):
                return update


class HostNode(BlockingSubscriber):
    """What `pulsecast node` runs: a subscriber for engines, and for the processes that attach.

    While it has neither, it counts as serving its `current` folder.
    """

    _purpose: Purpose = "host"


class ModelNode(HostNode):
    """One of a node's models. That of the default model is the root, even if it follows none."""

    @property
    def options(self) -> Options:
        return self._options

    def take_place(self, given: Options, is_followed: bool, is_first: bool) -> None:
        """Before it is opened."""
        if not is_first:
            given = dataclasses.replace(given, only=None, seed=None, is_riding=True)
        if not is_followed:
            given = dataclasses.replace(given, store="memory", has_model=False, is_in_turn=False)
        self._options = given

    def further(self, model: str, given: Options, is_first: bool) -> "ModelNode":
        """Open another model on the root's links. It is closed with the root."""
        other = copy.copy(self)
        other.model, other._within, other._thread = model, self._running(), None
        other.take_place(given, True, is_first)
        return other.open()

    def granted(self, known: list[str]) -> list[str]:
        """Wait until the models that have a trainer are others than these."""

        async def wait(service: Service) -> list[str]:
            member = service.member
            while (names := [grant.model for grant in member.book.grants if grant.key]) == known:
                member.news.clear()
                await member.news.wait()
            return names

        return self._running().call(wait).result()

    def wait_until_ended(self) -> None:
        """Raises whatever has ended it."""
        self._running().call(lambda service: service.until(lambda: False)).result()

    def fail(self, error: NodeError) -> None:
        if thread := self._thread:
            thread.soon(lambda service: service.end(error))
