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

from pulsecast.codec.budget import Budget
from pulsecast.codec.checkpoint import Checkpoint
from pulsecast.codec.errors import CodecError
from pulsecast.codec.table import BlockTable
from pulsecast.node import fleet, requests, watcher
from pulsecast.node.enrolment import enrol_publisher
from pulsecast.node.errors import ClosedError, NodeError
from pulsecast.node.handle import Handle
from pulsecast.node.intake import Intake, Transform
from pulsecast.node.options import Keywords, Options, PathLike, Strings
from pulsecast.node.origin import Origin, PublishedVersion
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
        transform: Transform | None = None,
        merge_adapter: bool = False,
        tokenizer: Any = None,
        files: Mapping[str, bytes] | None = None,
        budget: Budget | None = None,
        **options: Unpack[Keywords],
    ) -> None:
        self._options, self._budget = Options(**options), budget
        self._enrol = partial(
            enrol_publisher, state_dir, self._options, public, bootstrap, key_file
        )
        self._intake = Intake(dtype, keep_fp32, transform, merge_adapter, tokenizer, files or {})
        self._pipeline = Pipeline()
        self._handing_over = threading.Lock()
        self._origin: Origin | None = None
        self._watched = ""  # the mark of the last checkpoint that `watch` found

    def _start(self) -> Runner:
        def prepare(service: Service) -> None:
            if folder := service.enrolment.state.path:
                service.chores.append(
                    partial(requests.serve, folder, partial(self._carry_out, service))
                )

        self._pipeline = Pipeline()  # one that has been used belongs to another loop
        return Runner(self._enrol(), self._options, prepare)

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
            try:
                if isinstance(source, str | os.PathLike):
                    is_intact = watcher.guard(Path(source))
                    job = Job(*self._intake.of_checkpoint(Checkpoint(source)), step, is_intact)
                else:
                    job = Job(*self._intake.of_tensors(source, self._pipeline.make_way), step)
            except BaseException as error:
                self._pipeline.abandon(error)
                raise
            publication = self._pipeline.submit(job)
        runner.call(lambda service: self._pipeline.drain(self._origin_of(service)))
        return publication

    async def _publish_folder(self, service: Service, job: Job) -> PublishedVersion:
        publication = self._pipeline.submit(job)
        # Stopping half way would leave a version stored that the core has not heard of.
        await asyncio.shield(self._pipeline.drain(self._origin_of(service)))
        self._pipeline.raise_failure()
        return await publication.announced()

    async def _carry_out(self, service: Service, request: requests.Request) -> str:
        if request.kind == "rotate":
            service.enrolment.rotate()
            service.transport.hang_up()
            log.info("the secret was rotated; workers need the new invite")
            return service.enrolment.invite
        is_intact, checkpoint = watcher.guard(Path(request.path)), Checkpoint(request.path)
        if request.hash:
            table = await asyncio.to_thread(BlockTable.of, checkpoint)
            if not table.version.hex().startswith(request.hash):
                raise NodeError(f"{request.path} is damaged; roll back to the trainer's checkpoint")
        job = Job(*self._intake.of_checkpoint(checkpoint), request.step, is_intact, in_full=True)
        log.info("rolling back to %s", request.path)
        state = service.enrolment.state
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
        if found.mark == service.enrolment.state.facts.withdrawn:
            log.info("%s was rolled back, so it is not published again", path.name)
            return
        is_intact = watcher.guard(path, found.signature)
        job = Job(*self._intake.of_checkpoint(found.checkpoint), found.step, is_intact)
        await self._publish_folder(service, job)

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
