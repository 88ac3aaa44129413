"""The trainer's side: `Publisher` for asyncio, and `BlockingPublisher` for everything else."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack, get_args

from pulsecast.codec.errors import CodecError
from pulsecast.codec.patch.budget import Budget
from pulsecast.node import tasks
from pulsecast.node.errors import NodeError
from pulsecast.node.mirror.opening import open_writable
from pulsecast.node.options import Keywords, Options, PathLike, Strings
from pulsecast.node.publish import fleet
from pulsecast.node.publish.background import BackgroundReader
from pulsecast.node.publish.choice import Codec
from pulsecast.node.publish.folders import job_for
from pulsecast.node.publish.handover import Handover, off_the_loop
from pulsecast.node.publish.mirroring.keeping import KEEP, SNAPSHOT_EVERY, Keeping
from pulsecast.node.publish.mirroring.writer import MirrorWriter
from pulsecast.node.publish.pipeline import Job, Publication
from pulsecast.node.publish.producer import PublishedVersion
from pulsecast.node.publish.role import PublisherRole
from pulsecast.node.publish.sources import SourceReader, TensorSource, Transform
from pulsecast.node.publish.watcher import Watcher
from pulsecast.node.runtime.endpoint import open_publisher_endpoint
from pulsecast.node.runtime.handle import NodeHandle
from pulsecast.node.runtime.service import Service
from pulsecast.node.runtime.thread import NodeThread


class _PublisherBase(NodeHandle):
    """What both publishers do. The caller's thread only reads tensors; the rest is the node's."""

    def __init__(
        self,
        state_dir: PathLike,
        *,
        public: bool | None = None,
        bootstrap: Strings = (),
        key_file: PathLike | None = None,
        dtype: object = None,
        keep_fp32: Sequence[str] = (),
        quantize: PathLike | Mapping[str, Any] | None = None,
        keep_unquantized: Sequence[str] = (),
        optimizer: Any = None,
        transform: Transform | None = None,
        merge_adapter: bool = False,
        tokenizer: Any = None,
        files: Mapping[str, bytes] | None = None,
        budget: Budget | None = None,
        codec: Codec = "auto",
        new_layout: bool = False,
        mirror_keep: int = KEEP,
        mirror_snapshot_every: int = SNAPSHOT_EVERY,
        **options: Unpack[Keywords],
    ) -> None:
        if codec not in get_args(Codec):
            raise NodeError(f"codec must be 'auto', 'small' or 'fast', not {codec!r}")
        if quantize is not None and budget is not None:
            raise NodeError(
                "a budget would send scales without their codes; leave it or quantize out"
            )
        self._background = BackgroundReader(optimizer)
        options.setdefault("store", "on-demand")
        self._options, self._budget, self._codec = Options(**options), budget, codec
        if self._options.pin is not None or self._options.every is not None:
            raise NodeError("pin and every are for workers")
        self._new_layout, self._writes_each = new_layout, options.get("store") == "disk"
        self._keeping = Keeping(mirror_keep, mirror_snapshot_every)
        if self._options.mirror is not None:
            open_writable(self._options.mirror)  # so that a bad one is refused at once
        self._open_endpoint = partial(
            open_publisher_endpoint, state_dir, self._options, public, bootstrap, key_file
        )
        self._sources = SourceReader(
            dtype,
            keep_fp32,
            transform,
            merge_adapter,
            tokenizer,
            files or {},
            quantize,
            keep_unquantized,
        )

    def begin(self, step: int | None = None, *, new_layout: bool = False) -> Handover:
        """Start a version that is handed over in several calls, such as one for each bucket.

        Use the result in a `with` block, and call its `add`. The rest is as for `publish`.
        """
        step, began_at = checked_step(step), time.monotonic()

        def start() -> TensorSource:
            self._get_ready(step)
            return self._new_source()

        return Handover(start, partial(self._accept_source, step, began_at, new_layout))

    def wait_until_read(self) -> None:
        """With an `optimizer`: block until the weights may be changed or offloaded.

        Raises whatever the reading failed with, which the next `publish` would raise otherwise.
        """
        self._background.settle()

    def _get_ready(self, step: int | None) -> bool:
        """Raises what the last version failed with. Returns whether this one may be read later."""
        self._running()
        self._background.settle()
        self._role.pipeline.raise_failure()
        return self._background.may_read(step)

    def _new_source(self) -> TensorSource:
        return TensorSource(self._sources, self._role.producer.host_copy, self._options.threads)

    def _accept_source(
        self, step: int | None, began_at: float, new_layout: bool, source: TensorSource
    ) -> Publication:
        return self._accept(Job(*source.finish(), step, began_at=began_at), new_layout)

    def _start(self) -> NodeThread:
        def make_mirror(service: Service) -> MirrorWriter | None:
            mirror = self._options.mirror
            return None if mirror is None else MirrorWriter(service, mirror, self._keeping)

        def make_role(service: Service) -> PublisherRole:
            how = self._sources, self._budget, self._codec, self._new_layout, self._writes_each
            self._role = PublisherRole(service, *how, make_mirror)
            return self._role

        return NodeThread(self._open_endpoint(), self._options, make_role)

    def _hand_over(self, source: Any, step: int | None, new_layout: bool) -> Publication:
        step, began_at = checked_step(step), time.monotonic()
        may_wait = self._get_ready(step)
        if isinstance(source, str | os.PathLike):
            last = None if new_layout or self._new_layout else self._role.producer.last_stored
            return self._accept(job_for(Path(source), step, self._sources, last), new_layout)
        tensors = self._new_source()
        accept = partial(self._accept_source, step, began_at, new_layout, tensors)
        if not may_wait:
            tensors.add(source)
        elif later := tensors.add_later(source):
            return self._background.start(later[0], partial(_in_turn, later[1], accept))
        return accept()

    def _accept(self, job: Job, new_layout: bool) -> Publication:
        goes_back = self._vet(job, new_layout)
        publication = self._submit(job)
        if goes_back:
            self._tell_workers(publication)
        return publication

    def _vet(self, job: Job, new_layout: bool) -> bool:
        """Raises if it is no whole model. Returns whether it takes the run back."""
        job.new_layout, pipeline = new_layout or self._new_layout, self._role.pipeline
        pipeline.vet(job)
        if job.step is None or pipeline.is_held:
            return False
        is_behind_last = pipeline.last_step is not None and job.step <= pipeline.last_step
        return is_behind_last or self._role.producer.may_go_back_to(job.step)

    def _tell_workers(self, publication: Publication) -> None:
        """Or a worker that now waits for this step would take the version that it replaces."""
        with contextlib.suppress(NodeError, CodecError):  # the publication has that to tell
            version = publication.result()
            self._running().call(lambda _: self._role.producer.tell_workers(version)).result()

    def _submit(self, job: Job) -> Publication:
        thread = self._running()
        thread.check_running()
        publication = self._role.pipeline.submit(job)
        thread.soon(lambda _: tasks.spawn(self._role.pipeline.drain()))
        return publication

    def _wait_for(
        self,
        version: Publication | PublishedVersion,
        workers: int | Collection[str] | None,
        share: float | None,
        timeout_s: float | None,
    ) -> Future[list[str]]:
        async def wait(service: Service) -> list[str]:
            known = await version.announced() if isinstance(version, Publication) else version
            return await fleet.wait_for(service, known, workers, share, timeout_s)

        return self._running().call(wait)

    def _watch(self, run_dir: PathLike) -> Future[None]:
        folder = Watcher(Path(run_dir), self._options.tuning)
        return self._running().call(lambda _: self._role.folders.watch(folder))

    def _finish(self, linger: bool) -> None:
        """Publish what is waiting, and see it to the neighbours, unless leaving in a hurry."""
        try:
            if linger and self._thread and not self._thread.is_inherited:
                failure = None
                self._background.wait()
                with contextlib.suppress(NodeError):
                    failure = self._thread.call(lambda _: self._role.finish()).result()
                self._background.settle()
                self._role.pipeline.raise_failure()
                if failure:
                    raise failure
        finally:
            self._background.close()
            self._stop()


def _in_turn(read: Callable[[], None], accept: Callable[[], Publication]) -> Publication:
    read()
    return accept()


def checked_step(step: Any) -> int | None:
    if step is None:
        return None
    if isinstance(step, bool) or not hasattr(step, "__index__") or abs(step) >= 1 << 63:
        raise NodeError(f"step must be an integer, not {step!r}")
    return int(step)


class Publisher(_PublisherBase):
    """Signs versions of a model and sends them to a swarm. Use it with `async with`."""

    async def __aenter__(self) -> Self:
        self._turn = asyncio.Lock()  # so that versions keep the order of their calls
        await self._open_async()
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        await asyncio.to_thread(self._finish, kind is None)

    async def publish(
        self, weights: Any, step: int | None = None, *, new_layout: bool = False
    ) -> Publication:
        """Read `weights` and return; encoding and sending go on in the background.

        `weights` is a torch module, a mapping of name to tensor, (name, tensor) pairs, or the
        path of a checkpoint. Files are not copied: if they are rewritten before they have been
        encoded, the publication fails. `step` is a label, by default one more than the last.
        If it is no later than the last, this returns only once the workers have heard of it.
        With an `optimizer` it returns before it has read them, and the optimizer's next step waits.

        Raises `CheckpointError` for weights that are not whole, and whatever an earlier version
        failed with in the background. `new_layout` allows a model that has less than the last
        version had, or than its config says.
        """
        self._running()
        async with self._turn:
            return await off_the_loop(partial(self._hand_over, weights, step, new_layout))

    async def wait_for(
        self,
        version: Publication | PublishedVersion,
        workers: int | Collection[str] | None = None,
        share: float | None = None,
        timeout: float | None = None,
    ) -> list[str]:
        """Wait until workers serve `version` or a later one, and return their names.

        `workers` is a count or a list of names, and `share` a part of those that are live and
        serving; by default, all of them. Raises `StragglersError`, a TimeoutError.
        """
        return await asyncio.wrap_future(self._wait_for(version, workers, share, timeout))

    async def watch(self, run_dir: PathLike) -> None:
        """Publish each checkpoint folder that is completed in `run_dir`, until cancelled."""
        await asyncio.wrap_future(self._watch(run_dir))


class BlockingPublisher(_PublisherBase):
    """`Publisher` without asyncio. Use it with `with`, or call `open` and `close`."""

    def open(self) -> Self:
        self._open()
        return self

    def close(self) -> None:
        self._finish(linger=True)

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, kind: object, *_: object) -> None:
        self._finish(linger=kind is None)

    def publish(
        self, weights: Any, step: int | None = None, *, new_layout: bool = False
    ) -> Publication:
        return self._hand_over(weights, step, new_layout)

    def wait_for(
        self,
        version: Publication | PublishedVersion,
        workers: int | Collection[str] | None = None,
        share: float | None = None,
        timeout: float | None = None,
    ) -> list[str]:
        return self._wait_for(version, workers, share, timeout).result()

    def watch(self, run_dir: PathLike) -> None:
        self._watch(run_dir).result()
