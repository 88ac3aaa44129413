"""The trainer's side: `Publisher` for asyncio, and `BlockingPublisher` for everything else."""

import asyncio
import contextlib
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

from pulsecast.codec.budget import Budget
from pulsecast.codec.checkpoint import Checkpoint
from pulsecast.codec.errors import CodecError
from pulsecast.codec.listing import Listing
from pulsecast.node import handover, modules, watcher
from pulsecast.node.casting import Cast, CastCheckpoint, bytes_in
from pulsecast.node.enrolment import enrol_publisher
from pulsecast.node.errors import NodeError
from pulsecast.node.handle import Handle
from pulsecast.node.options import Keywords, Options, PathLike, Strings
from pulsecast.node.origin import Origin
from pulsecast.node.pipeline import Job, Pipeline, Publication
from pulsecast.node.runner import Runner
from pulsecast.node.service import Service

log = logging.getLogger("pulsecast")


class _PublisherBase(Handle):
    def __init__(
        self,
        state_dir: PathLike,
        *,
        public: bool | None = None,
        bootstrap: Strings = (),
        key_file: PathLike | None = None,
        dtype: object = None,
        keep_fp32: Sequence[str] = (),
        files: Mapping[str, bytes] | None = None,
        budget: Budget | None = None,
        **options: Unpack[Keywords],
    ) -> None:
        self._budget = budget
        self._options = Options(**options)
        self._enrol = partial(
            enrol_publisher, state_dir, self._options, public, bootstrap, key_file
        )
        self._cast = None if dtype is None else Cast(dtype, keep_fp32)
        self._files = Listing(files or {}).contents
        self._pipeline = Pipeline()
        self._handing_over = threading.Lock()
        self._origin: Origin | None = None
        self._has_advised = False

    def _start(self) -> Runner:
        return Runner(self._enrol(), self._options, lambda _: None)

    def _origin_of(self, service: Service) -> Origin:
        self._origin = self._origin or Origin(service, self._budget)
        return self._origin

    def _hand_over(self, source: Any, step: int | None) -> Publication:
        if step is not None:
            if isinstance(step, bool) or not hasattr(step, "__index__") or abs(step) >= 1 << 63:
                raise NodeError(f"step must be an integer, not {step!r}")
            step = int(step)
        runner = self._running()
        self._pipeline.raise_failure()
        with self._handing_over:
            if isinstance(source, str | os.PathLike):
                job = self._job_for(Checkpoint(source), step)
            else:
                job = self._copy(source, step)
            publication = self._pipeline.submit(job)
        runner.call(lambda service: self._pipeline.drain(self._origin_of(service)))
        return publication

    def _copy(self, source: Any, step: int | None) -> Job:
        files, cast = self._files, self._cast
        if modules.is_module(source):
            files = modules.side_files(source) | files
            source = modules.checkpoint_tensors(source)
        pairs = handover.as_pairs(source)
        try:
            captured = handover.capture(pairs, cast, self._pipeline.make_way())
            if not captured.layout.tensors:
                raise NodeError("there are no tensors to publish")
        except BaseException as error:
            self._pipeline.abandon(error)
            raise
        if cast and "config.json" in files:
            files = files | {"config.json": cast.config(files["config.json"])}
        job = Job(captured, Listing.for_layout(captured.layout, files), step)
        self._advise(job)
        return job

    def _job_for(
        self, checkpoint: Checkpoint, step: int | None, is_intact: Callable[[], bool] = lambda: True
    ) -> Job:
        weights = CastCheckpoint(checkpoint, self._cast) if self._cast else checkpoint
        job = Job(weights, weights.listing, step, is_intact)
        self._advise(job)
        return job

    def _advise(self, job: Job) -> None:
        layout = job.weights.layout
        is_wide = 2 * bytes_in(layout, "F32") > layout.size_bytes > 1 << 20
        if is_wide and not self._cast and not self._has_advised:
            self._has_advised = True
            log.warning(
                "these weights are fp32, nearly all of which change at each step. If workers "
                "serve bf16, --dtype bfloat16 halves snapshots and makes patches about 100x smaller"
            )

    def _watch(self, run_dir: PathLike) -> Future[None]:
        folder = watcher.Watcher(Path(run_dir))

        async def watch(service: Service) -> None:
            origin = self._origin_of(service)
            while not await service.until(lambda: False, watcher.POLL_S):
                if found := await asyncio.to_thread(folder.poll):
                    await publish(service, origin, found)

        async def publish(service: Service, origin: Origin, found: watcher.Found) -> None:
            try:
                job = self._job_for(
                    found.checkpoint, found.step, lambda: folder.is_unchanged(found)
                )
                self._pipeline.submit(job)
                await self._pipeline.drain(origin)
                self._pipeline.raise_failure()
            except (CodecError, NodeError) as error:
                service.reporter.error(f"{found.checkpoint.path.name}: {error}")
                folder.retry(found)

        return self._running().call(watch)

    def _finish(self, linger: bool) -> None:
        """Publish what is waiting, and see it to the neighbours, unless leaving in a hurry."""

        async def finish(service: Service) -> None:
            await self._pipeline.finish(self._origin_of(service))
            await self._origin_of(service).linger()

        try:
            if linger and self._runner:
                with contextlib.suppress(NodeError):
                    self._runner.call(finish).result()
                self._pipeline.raise_failure()
        finally:
            self._stop()
            self._origin = None
            self._pipeline.abandon(NodeError("the publisher was closed"))


class Publisher(_PublisherBase):
    """Signs versions of a model and sends them to a swarm. Use it with `async with`."""

    async def __aenter__(self) -> Self:
        await self._open_async()
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        await asyncio.to_thread(self._finish, kind is None)

    async def publish(self, weights: Any, step: int | None = None) -> Publication:
        """Copy `weights` and return; encoding and sending go on in the background.

        `weights` is a torch module, a mapping of name to tensor, (name, tensor) pairs, or the
        path of a checkpoint. `step` is a label, by default one more than the last.
        """
        return self._hand_over(weights, step)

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

    def publish(self, weights: Any, step: int | None = None) -> Publication:
        return self._hand_over(weights, step)

    def watch(self, run_dir: PathLike) -> None:
        self._watch(run_dir).result()
