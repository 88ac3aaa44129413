"""From a trainer's hand-over to the producer: one version is encoded, and at most one waits."""

import asyncio
import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field

from pulsecast.codec.errors import CodecError
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.table import Weights
from pulsecast.node import tasks
from pulsecast.node.errors import ClosedError, NodeError
from pulsecast.node.publish import vetting
from pulsecast.node.publish.producer import Producer, PublishedVersion

FIRST_STEP_S = 5.0  # the time between versions, until it has been seen

log = logging.getLogger("pulsecast")


class Publication:
    """Weights that were handed over, and are being encoded and sent in the background.

    If later weights arrive before these have been started on, only the later ones are published,
    and this stands for that version: its `step` and its `hash` are both the later one's.
    Any thread may use it.
    """

    def __init__(self) -> None:
        self._step: Future[int | None] = Future()  # known once it can no longer be overtaken
        self._future: Future[PublishedVersion] = Future()
        self._future.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> PublishedVersion:
        """Block until the version is signed and announced. Raises whatever prevented that."""
        return self._future.result(timeout)

    async def announced(self) -> PublishedVersion:
        """`result`, for asyncio."""
        return await asyncio.wrap_future(self._future)

    def fail(self, error: BaseException) -> None:
        """For the publisher: these weights will not be published, unless they have been."""
        with contextlib.suppress(InvalidStateError):
            self._step.set_result(None)
        with contextlib.suppress(InvalidStateError):
            self._future.set_exception(error)

    def follow(self, other: "Publication") -> None:
        """For the publisher: from now on this stands for the same version as `other`."""

        def finish(done: Future[PublishedVersion]) -> None:
            self.fail(error) if (error := done.exception()) else self._future.set_result(
                done.result()
            )

        if not self._step.done():
            other._step.add_done_callback(lambda done: self._step.set_result(done.result()))
        other._future.add_done_callback(finish)

    @property
    def step(self) -> int:
        """The version's step. Reading it blocks while an earlier version is being encoded."""
        step = self._step.result()
        return self.result().step if step is None else step

    @property
    def hash(self) -> str:
        """The version hash. Reading it blocks until the version is announced."""
        return self.result().hash

    def __getstate__(self) -> PublishedVersion:
        """Pickling it blocks likewise, and raises whatever it has failed with."""
        return self.result()

    def __setstate__(self, version: PublishedVersion) -> None:
        self._step, self._future = Future(), Future()
        self._step.set_result(version.step)
        self._future.set_result(version)


@dataclass
class Job:
    """A version that has been handed over."""

    weights: Weights
    listing: Listing
    step: int | None
    is_intact: Callable[[], bool] = lambda: True
    in_full: bool = False  # whatever the budget
    new_layout: bool = False  # it may be less of a model than the last, or than its config says
    publications: list[Publication] = field(default_factory=list)
    began_at: float = field(default_factory=time.monotonic)  # its hand-over
    made_at: float = field(default_factory=time.monotonic)


class Pipeline:
    """The queue between trainer and producer. Its coroutines run on the node's loop.

    Any thread may call the other methods.
    """

    def __init__(
        self,
        producer: Producer,
        on_published: Callable[[PublishedVersion, Job, float], None],
        step_range_s: tuple[float, float],
    ) -> None:
        """`on_published` is also told when the encoding began."""
        self.is_held = False  # what is handed over then waits
        self.last_step: int | None = None  # that was handed over
        self._producer, self._on_published = producer, on_published
        self._lock = threading.Lock()
        self._waiting: Job | None = None
        self._failure: Exception | None = None
        self._turn = asyncio.Lock()
        self._submitted_at: float | None = None
        self._step_s, self._step_range_s = FIRST_STEP_S, step_range_s
        self._is_closed = False

    def submit(self, job: Job) -> Publication:
        """Put `job` in the place of any that is waiting. Then have the loop run `drain`."""
        publication = Publication()
        with self._lock:
            if self._is_closed:
                raise ClosedError
            overtaken = self._waiting
            job.publications = [*(overtaken.publications if overtaken else ()), publication]
            job.new_layout |= bool(overtaken and overtaken.new_layout)  # it was vetted against that
            self._waiting, self.last_step = job, job.step
            now, before = time.monotonic(), self._submitted_at
            if before is not None:
                self._step_s = min(max(now - before, self._step_range_s[0]), self._step_range_s[1])
            self._submitted_at = now
        return publication

    def withdraw(self, job: Job) -> bool:
        """Take `job` back, if it is waiting for a rollback to be released."""
        with self._lock:
            is_waiting = self.is_held and self._waiting is job
            self._waiting = None if is_waiting else self._waiting
        return is_waiting

    def vet(self, job: Job) -> None:
        """Refuse at once what would be refused later, before it can replace one that waits."""
        if not job.new_layout:
            vetting.check_against_config(job.listing)
            waiting, last = self._waiting, self._producer.last_listing
            if before := waiting.listing if waiting else None if self._turn.locked() else last:
                vetting.check_against_last(before, job.listing)

    def close(self) -> None:
        """The node has stopped, so what is waiting will never be published."""
        with self._lock:
            job, self._waiting, self._is_closed = self._waiting, None, True
        for publication in job.publications if job else ():
            publication._step.set_result(job.step if job else None)
            publication._future.set_exception(
                NodeError("it was never published: the publisher was closed")
            )

    def raise_failure(self) -> None:
        """An error in the background must not go unseen by a trainer that does not wait."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    async def finish(self) -> None:
        """Publish what is waiting and all that a budget still owes, and see it delivered."""
        while True:
            await self.drain()
            await self._producer.linger()
            if self.is_held and self._waiting:
                log.warning("the trainer's last version is not published, since a rollback is held")
            if self.is_held or not self._waiting:
                return

    async def drain(self, only: Job | None = None) -> None:
        async with self._turn:
            with self._lock:
                job = self._waiting
                if job is None or self.is_held or (only and job is not only):
                    return
                self._waiting = None
            version = await self._publish(job)
            with self._lock:
                if version and version.owed_weights and self._waiting is None:
                    # If the trainer has stopped, go on paying at the pace that it kept.
                    wait_s = self._step_s * (2 if job.publications else 1)
                    self._waiting = Job(job.weights, job.listing, version.step, job.is_intact)
                    tasks.spawn(self._pay(self._waiting, wait_s))

    async def interpose(self, job: Job) -> PublishedVersion:
        """Publish `job` next, held or not. Nothing that is handed over meanwhile replaces it."""
        async with self._turn:
            with self._lock:
                job.publications = [publication := Publication()]
                if self._waiting and not (self.is_held and self._waiting.publications):
                    job.publications, self._waiting = (
                        [*self._waiting.publications, publication],
                        None,
                    )
            if not await self._publish(job):
                self._failure = None  # it is not the trainer's
            return publication.result()

    async def _pay(self, job: Job, wait_s: float) -> None:
        owing = weakref.ref(job)  # a newer version frees it
        del job
        await asyncio.sleep(wait_s)
        if still_owed := owing():
            await self.drain(still_owed)

    async def _publish(self, job: Job) -> PublishedVersion | None:
        for publication in job.publications:
            publication._step.set_result(job.step)
        started_at = time.monotonic()
        try:
            version = await self._producer.publish(
                job.weights, job.listing, job.step, job.is_intact, job.in_full, job.new_layout
            )
        except BaseException as error:
            is_cancelled = isinstance(error, asyncio.CancelledError)
            failure = ClosedError() if is_cancelled else NodeError(f"publishing failed: {error!r}")
            self._failure = error if isinstance(error, NodeError | CodecError) else failure
            for publication in job.publications:
                publication._future.set_exception(self._failure)
            if not isinstance(error, Exception):
                raise
            return None
        self._on_published(version, job, started_at)
        for publication in job.publications:
            publication._future.set_result(version)
        return version
