"""From a trainer's hand-over to the origin: one version being encoded, and at most one waiting."""

import asyncio
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from pulsecast.codec.errors import CodecError
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.table import Bytes, Weights
from pulsecast.node.errors import ClosedError, NodeError
from pulsecast.node.publish.producer import Producer, PublishedVersion
from pulsecast.node.tensors.capture import HostCopy

FIRST_STEP_S = 5.0  # the time between versions, until it has been seen
STEP_RANGE_S = (0.2, 600.0)


class Publication:
    """Weights that were handed over, and are being encoded and sent in the background.

    If later weights arrive before these have been started on, only the later ones are published,
    and this stands for that version.
    """

    def __init__(self, step: int | None) -> None:
        self._step = step
        self._future: Future[PublishedVersion] = Future()
        self._future.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> PublishedVersion:
        """Block until the version is signed and announced."""
        return self._future.result(timeout)

    async def announced(self) -> PublishedVersion:
        """`result`, for asyncio."""
        return await asyncio.wrap_future(self._future)

    @property
    def step(self) -> int:
        return self.result().step if self._step is None else self._step

    @property
    def hash(self) -> str:
        """The version hash. Reading it blocks until the version is announced."""
        return self.result().hash


@dataclass
class Job:
    weights: Weights
    listing: Listing
    step: int | None
    is_intact: Callable[[], bool] = lambda: True
    in_full: bool = False  # whatever the budget
    publications: list[Publication] = field(default_factory=list)


class Pipeline:
    """The trainer's thread calls `make_way` and `submit`; `drain` runs on the node's loop."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: Job | None = None
        self._merged: list[Publication] = []
        self._spare: dict[str, Bytes] = {}
        self._failure: Exception | None = None
        self._turn = asyncio.Lock()
        self._submitted_at: float | None = None
        self._step_s = FIRST_STEP_S
        self._paying: asyncio.Task[None] | None = None

    def make_way(self) -> dict[str, Bytes]:
        """Give up the waiting version, which the next one replaces. Returns buffers to reuse."""
        with self._lock:
            if job := self._waiting:
                self._waiting, self._merged = None, self._merged + job.publications
                if isinstance(job.weights, HostCopy):
                    return job.weights.buffers
            spare, self._spare = self._spare, {}
            return spare

    def submit(self, job: Job) -> Publication:
        publication = Publication(job.step)
        with self._lock:
            overtaken = self._waiting.publications if self._waiting else []
            job.publications = [*self._merged, *overtaken, publication]
            self._waiting, self._merged = job, []
            now, before = time.monotonic(), self._submitted_at
            if before is not None:
                self._step_s = min(max(now - before, STEP_RANGE_S[0]), STEP_RANGE_S[1])
            self._submitted_at = now
        return publication

    def abandon(self, error: BaseException) -> None:
        """Nothing is going to replace the versions that made way."""
        with self._lock:
            merged, self._merged = self._merged, []
        for publication in merged:
            publication._future.set_exception(NodeError(f"it was never published: {error}"))

    def raise_failure(self) -> None:
        """An error in the background must not go unseen by a trainer that does not wait."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    async def finish(self, producer: Producer) -> None:
        """Publish what is waiting, and all that a budget still owes."""
        await self.drain(producer)
        while self._waiting:
            await producer.linger()
            await self.drain(producer)

    async def drain(self, producer: Producer, only: Job | None = None) -> None:
        async with self._turn:
            with self._lock:
                job = self._waiting
                if job is None or (only and job is not only):
                    return
                self._waiting = None
            version = await self._publish(producer, job)
            with self._lock:
                if version and version.owed_weights and self._waiting is None:
                    # If the trainer has stopped, go on paying at the pace that it kept.
                    wait_s = self._step_s * (2 if job.publications else 1)
                    self._waiting = Job(job.weights, job.listing, version.step, job.is_intact)
                    self._paying = asyncio.create_task(self._pay(producer, self._waiting, wait_s))
                elif isinstance(job.weights, HostCopy):
                    self._spare = job.weights.buffers

    async def _pay(self, producer: Producer, job: Job, wait_s: float) -> None:
        owing = weakref.ref(job)  # a newer version frees it
        del job
        await asyncio.sleep(wait_s)
        if still_owed := owing():
            await self.drain(producer, still_owed)

    async def _publish(self, producer: Producer, job: Job) -> PublishedVersion | None:
        try:
            version = await producer.publish(
                job.weights, job.listing, job.step, job.is_intact, job.in_full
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
        for publication in job.publications:
            publication._future.set_result(version)
        return version
