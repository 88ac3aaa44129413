"""The worker's side: `Subscriber` for asyncio, and `BlockingSubscriber` for everything else."""

import asyncio
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Self, Unpack

from pulsecast.node.enrolment import enrol_worker
from pulsecast.node.errors import ClosedError, NodeError
from pulsecast.node.handle import Handle
from pulsecast.node.options import Keywords, Options, PathLike, Strings
from pulsecast.node.runner import Runner
from pulsecast.node.service import Service
from pulsecast.node.store.held import Held
from pulsecast.node.update import Update


class _SubscriberBase(Handle):
    def __init__(
        self,
        invite: Strings = (),
        state_dir: PathLike | None = None,
        *,
        publisher: str | None = None,
        join_timeout: float | None = None,
        **options: Unpack[Keywords],
    ) -> None:
        options.setdefault("store", "memory")
        self._options = Options(**options)
        if self._options.store == "disk" and state_dir is None:
            raise NodeError("store='disk' needs a state_dir")
        self._enrol = partial(enrol_worker, state_dir, self._options, invite, publisher)
        self._join_timeout_s = join_timeout
        self._latest: Update | None = None
        self._taken: tuple[int, int] | None = None

    @property
    def latest(self) -> Update | None:
        """The newest version that is here, whether or not it has been handed out."""
        return self._latest

    def poll(self) -> Update | None:
        """The newest version, if it has not been handed out yet. It never blocks."""
        ended = self._running().service.ended
        if ended.done() and (error := ended.exception()):
            raise error
        return self._take() if self._has_news() else None

    def _start(self) -> Runner:
        def prepare(service: Service) -> None:
            service.on_applied.append(self._arrived)

        return Runner(self._enrol(), self._options, prepare, self._join_timeout_s)

    def _arrived(self, held: Held) -> None:
        self._latest = Update(held)

    def _has_news(self) -> bool:
        latest = self._latest
        return latest is not None and latest._held.version.order != self._taken

    def _take(self) -> Update:
        update = self._latest
        assert update
        self._taken = update._held.version.order
        return update

    def _wait(self, step: int | None, timeout_s: float | None) -> Future[None]:
        def ready() -> bool:
            if step is None:
                return self._has_news()
            return self._latest is not None and self._latest.step >= step

        async def wait(service: Service) -> None:
            if not await service.until(ready, timeout_s):
                status = service.reporter.status()
                wanted = "no new version" if step is None else f"no step {step}"
                cause = status.last_error or f"it has {status.peers} peers and step {status.step}"
                raise TimeoutError(f"{wanted} within {timeout_s} s: {cause}")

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

    async def wait(self, step: int | None = None, timeout: float | None = None) -> Update:
        """The next new version, or with `step` the newest once it is at least that step."""
        await asyncio.wrap_future(self._wait(step, timeout))
        return self._take()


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

    def wait(self, step: int | None = None, timeout: float | None = None) -> Update:
        self._wait(step, timeout).result()
        return self._take()
