"""The trainer's side: `Publisher` for asyncio, and `BlockingPublisher` for everything else."""

import asyncio
import contextlib
import logging
import os
import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

from pulsecast.codec.errors import CodecError
from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.codec.model.table import BlockTable
from pulsecast.codec.patch.budget import Budget
from pulsecast.node.errors import ClosedError, NodeError
from pulsecast.node.options import Keywords, Options, PathLike, Strings
from pulsecast.node.publish import fleet, requests, watcher
from pulsecast.node.publish.pipeline import Job, Pipeline, Publication
from pulsecast.node.publish.producer import Producer, PublishedVersion
from pulsecast.node.publish.sources import SourceReader, Transform
from pulsecast.node.runtime.endpoint import open_publisher_endpoint
from pulsecast.node.runtime.handle import NodeHandle
from pulsecast.node.runtime.service import Service
from pulsecast.node.runtime.thread import NodeThread

log = logging.getLogger("pulsecast")


class _PublisherBase(NodeHandle):
    def __init__(
        self,
        state_dir: PathLike,
        *,
        public: bool | None = None,
        bootstrap: Strings = (),
        key_file: PathLike | None = None,
        dtype: object = None,
        keep_fp32: Sequence[str] = (),
        transform: Transform | None = None,
        merge_adapter: bool = False,
        tokenizer: Any = None,
        files: Mapping[str, bytes] | None = None,
        budget: Budget | None = None,
        **options: Unpack[Keywords],
    ) -> None:
        self._options, self._budget = Options(**options), budget
        self._open_endpoint = partial(
            open_publisher_endpoint, state_dir, self._options, public, bootstrap, key_file
        )
        self._sources = SourceReader(
            dtype, keep_fp32, transform, merge_adapter, tokenizer, files or {}
        )
        self._pipeline = Pipeline()
        self._handing_over = threading.Lock()
        self._producer: Producer | None = None
        self._watched = ""  # the mark of the last checkpoint that `watch` found

    def _start(self) -> NodeThread:
        def prepare(service: Service) -> None:
            if folder := service.endpoint.state.path:
                service.chores.append(
                    partial(requests.serve, folder, partial(self._carry_out, service))
                )

        self._pipeline = Pipeline()  # one that has been used belongs to another loop
        return NodeThread(self._open_endpoint(), self._options, prepare)

    def _producer_of(self, service: Service) -> Producer:
        self._producer = self._producer or Producer(service, self._budget)
        return self._producer

    def _hand_over(self, source: Any, step: int | None) -> Publication:
        if step is not None:
            if isinstance(step, bool) or not hasattr(step, "__index__") or abs(step) >= 1 << 63:
                raise NodeError(f"step must be an integer, not {step!r}")
            step = int(step)
        thread = self._running()
        self._pipeline.raise_failure()
        with self._handing_over:
            try:
                if isinstance(source, str | os.PathLike):
                    is_intact = watcher.guard(Path(source))
                    job = Job(*self._sources.of_checkpoint(Checkpoint(source)), step, is_intact)
                else:
                    job = Job(*self._sources.of_tensors(source, self._pipeline.make_way), step)
            except BaseException as error:
                self._pipeline.abandon(error)
                raise
            publication = self._pipeline.submit(job)
        thread.call(lambda service: self._pipeline.drain(self._producer_of(service)))
        return publication

    async def _publish_folder(self, service: Service, job: Job) -> PublishedVersion:
        publication = self._pipeline.submit(job)
        # Stopping half way would leave a version stored that the core has not heard of.
        await asyncio.shield(self._pipeline.drain(self._producer_of(service)))
        self._pipeline.raise_failure()
        return await publication.announced()

    async def _carry_out(self, service: Service, request: requests.Request) -> str:
        if request.kind == "rotate":
            service.endpoint.rotate()
            service.transport.hang_up()
            log.info("the secret was rotated; workers need the new invite")
            return service.endpoint.invite
        is_intact, checkpoint = watcher.guard(Path(request.path)), Checkpoint(request.path)
        if request.hash:
            table = await asyncio.to_thread(BlockTable.of, checkpoint)
            if not table.version.hex().startswith(request.hash):
                raise NodeError(f"{request.path} is damaged; roll back to the trainer's checkpoint")
        job = Job(*self._sources.of_checkpoint(checkpoint), request.step, is_intact, in_full=True)
        log.info("rolling back to %s", request.path)
        state = service.endpoint.state
        state.facts.withdrawn = self._watched or state.facts.withdrawn
        state.save_facts()
        version = await self._publish_folder(service, job)
        return f"published step {version.step}: {version.hash}"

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
        folder = watcher.Watcher(Path(run_dir))

        async def watch(service: Service) -> None:
            while not await service.until(lambda: False, watcher.POLL_S):
                if found := await asyncio.to_thread(folder.poll):
                    try:
                        await self._publish_found(service, found)
                    except ClosedError:
                        raise
                    except (CodecError, NodeError) as error:
                        service.reporter.error(f"{found.checkpoint.path.name}: {error}")
                        folder.retry(found)

        return self._running().call(watch)

    async def _publish_found(self, service: Service, found: watcher.Found) -> None:
        self._watched, path = found.mark, found.checkpoint.path
        if found.mark == service.endpoint.state.facts.withdrawn:
            log.info("%s was rolled back, so it is not published again", path.name)
            return
        is_intact = watcher.guard(path, found.signature)
        job = Job(*self._sources.of_checkpoint(found.checkpoint), found.step, is_intact)
        await self._publish_folder(service, job)

    def _finish(self, linger: bool) -> None:
        """Publish what is waiting, and see it to the neighbours, unless leaving in a hurry."""

        async def finish(service: Service) -> None:
            await self._pipeline.finish(self._producer_of(service))
            await self._producer_of(service).linger()

        try:
            if linger and self._thread:
                with contextlib.suppress(NodeError):
                    self._thread.call(finish).result()
                self._pipeline.raise_failure()
        finally:
            self._stop()
            self._producer = None
            self._pipeline.make_way()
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
        path of a checkpoint. Files are not copied: if they are rewritten before they have been
        encoded, the publication fails. `step` is a label, by default one more than the last.
        """
        return self._hand_over(weights, step)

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

    def publish(self, weights: Any, step: int | None = None) -> Publication:
        return self._hand_over(weights, step)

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
