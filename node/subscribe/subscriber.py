"""The worker's side: `Subscriber` for asyncio, and `BlockingSubscriber` for everything else."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Self, Unpack

from pulsecast.node.errors import ClosedError, NodeError
from pulsecast.node.mirror.opening import open_place
from pulsecast.node.options import Keywords, Options, PathLike, Strings
from pulsecast.node.runtime import floor
from pulsecast.node.runtime.endpoint import open_worker_endpoint
from pulsecast.node.runtime.handle import NodeHandle
from pulsecast.node.runtime.service import Service
from pulsecast.node.runtime.status import EngineStatus
from pulsecast.node.runtime.thread import NodeThread
from pulsecast.node.store.local import Difference, LocalVersion
from pulsecast.node.subscribe.inbox import Inbox
from pulsecast.node.subscribe.pinning import PinWatch
from pulsecast.node.subscribe.update import Update, send_ahead
from pulsecast.node.subscribe.wanted import Wanted
from pulsecast.protocol.events import NOTHING_SPENT, Spent
from pulsecast.protocol.history import NO_ORDER
from pulsecast.protocol.wire.records import Order, Version

MAX_TRAIL = 32  # versions whose changes are kept, for a model that skips some
TRAIL_SHARE = 1 / 8  # of the model; scattering more than that is little quicker than copying it
REMEMBERED_VERSIONS = 256  # so that a wait for one of them fails, and does not hang
MISSED_S = 10.0  # a run that has resumed may be about to publish the same weights again


def _get_ready(service: Service, local: LocalVersion) -> None:
    if local.folder is None:
        floor.write(service.endpoint.state, local.version)
    send_ahead(local)


def _cause(service: Service) -> str:
    """Of a wait that has come to nothing."""
    status = service.reporter.status()
    if status.last_error:
        return status.last_error
    cause = f"it has {status.peers} peers and step {status.step}"
    if status.abandoned:
        return f"{cause}, which the run has abandoned"
    return cause if service.is_informed else f"{cause}, and is still trying to reach the swarm"


class _SubscriberBase(NodeHandle, Inbox):
    """What both subscribers do. `_arrived` runs on the node's loop; any thread may wait."""

    _keeps_changes = _prepares_folders = True

    def __init__(
        self,
        invite: Strings = (),
        state_dir: PathLike | None = None,
        *,
        publisher: str | None = None,
        join_timeout: float | None = None,
        pin: int | None = None,
        every: int | None = None,
        **options: Unpack[Keywords],
    ) -> None:
        options.setdefault("store", "memory")
        self._options = Options(pin=pin, every=every, **options)
        if self._options.mirror is not None:
            open_place(self._options.mirror)  # so that a bad one is refused before anything is made
        if self._options.store == "disk" and state_dir is None:
            raise NodeError("store='disk' needs a state_dir")
        self._open_endpoint = partial(
            open_worker_endpoint, state_dir, self._options, invite, publisher
        )
        self._join_timeout_s = join_timeout
        Inbox.__init__(self)
        self._used_elsewhere: Callable[[], set[bytes]] = set
        self._on_withdrawn: Callable[[], None] = lambda: None
        self._trail: list[Difference] = []
        self._seen: deque[tuple[Order, str]] = deque(maxlen=REMEMBERED_VERSIONS)

    def poll(self) -> Update | None:
        """The newest version, if it has not been handed out yet. It never blocks."""
        self._running().check_running()
        news = self._news()
        return news and self._take(news)

    def _start(self) -> NodeThread:
        def prepare(service: Service) -> None:
            service.store.keep_differences = self._keeps_changes
            service.storage.before_announcing = partial(_get_ready, service)
            service.storage.prepares_folders = self._prepares_folders
            service.on_applied.append(self._arrived)
            service.on_damaged = self._withdraw
            self._pin_watch = PinWatch(service)
            service.background.append(self._pin_watch.run)

        self._latest = self._taken = None  # a node that is opened again starts from its store
        self._furthest = NO_ORDER
        return NodeThread(self._open_endpoint(), self._options, prepare, self._join_timeout_s)

    def _arrived(self, local: LocalVersion) -> None:
        """Differences are kept from the oldest version in use, for a model that skips some."""
        trail = [*self._trail, local.difference][-MAX_TRAIL:] if local.difference else []
        in_use = self._in_use() | self._used_elsewhere()
        room_bytes = TRAIL_SHARE * local.layout.size_bytes
        while len(trail) > 1 and (
            trail[0].base not in in_use or sum(each.size_bytes for each in trail) > room_bytes
        ):
            del trail[0]
        self._trail = trail
        local.on_damage.append(partial(self._damaged, local.version))
        self._latest = Update(local, trail, self, self._options.threads)
        self._seen.append((local.version.order, self._latest.hash))

    def _withdraw(self) -> None:
        """Nothing is handed out until the repaired copy is."""
        self._latest = self._taken = None
        self._on_withdrawn()

    def _damaged(self, version: Version) -> None:
        def repair(service: Service) -> None:
            if (local := service.store.applied) and local.version is version:
                service.storage.rotted(local)

        if thread := self._thread:
            thread.soon(repair)

    def _served(
        self, local: LocalVersion | None, is_verified: bool = False, spent: Spent = NOTHING_SPENT
    ) -> None:
        self._report(local.version if local else None, is_verified, (), spent)

    def _report(
        self,
        version: Version | None,
        is_verified: bool,
        engines: Sequence[EngineStatus],
        spent: Spent,
    ) -> None:
        self._served_hash = version.manifest.result if version else None
        if thread := self._thread:
            thread.soon(lambda service: service.serve(version, is_verified, engines, spent))

    def _keep_changes(self, used_elsewhere: Callable[[], set[bytes]]) -> None:
        """From now on, and also from the versions that other processes are using."""
        self._used_elsewhere = used_elsewhere
        self._running().service.store.keep_differences = True

    def _wait(self, wanted: Wanted, timeout_s: float | None) -> Future[Update]:
        def ready(service: Service) -> Update | None:
            latest = self._latest
            if wanted.is_any_news:
                return self._news()
            if (
                latest
                and service.core
                and (wanted.hash or service.is_informed)
                and wanted.accepts(latest._local.version, service.core.history)
            ):
                return latest
            return None

        def is_missed(service: Service) -> bool:
            return service.core is not None and wanted.is_missed(service.core.history, self._seen)

        async def wait(service: Service) -> Update:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    while not ready(service):
                        await service.until(lambda: ready(service) or is_missed(service))
                        if not await service.until(lambda: not is_missed(service), MISSED_S):
                            raise NodeError(
                                f"there is {wanted}, because a later one has replaced it; to take "
                                "later versions too, wait for a step"
                            )
            if (update := ready(service)) is None:
                raise TimeoutError(f"{wanted} within {timeout_s} s: {_cause(service)}")
            return update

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
            if update := self._take(found, not wanted.is_any_news):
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
            if update := self._take(self._wait(wanted, timeout).result(), not wanted.is_any_news):
                return update
