"""Publishing checkpoint folders: those that a trainer writes, and those to roll back to."""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec

from pulsecast.codec.errors import CheckpointError, CodecError
from pulsecast.codec.files import trainers, writing
from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.codec.files.listing import Listing, describes_shards
from pulsecast.codec.model.table import BlockTable, Weights
from pulsecast.node import tasks
from pulsecast.node.errors import ClosedError, NodeError
from pulsecast.node.publish import commands, watcher
from pulsecast.node.publish.exporting import Exporter
from pulsecast.node.publish.pipeline import Job, Pipeline
from pulsecast.node.publish.producer import PublishedVersion
from pulsecast.node.publish.sources import SourceReader
from pulsecast.node.runtime.service import Service
from pulsecast.node.store.folders import version_folders
from pulsecast.protocol.wire.records import Manifest

log = logging.getLogger("pulsecast")


def job_for(path: Path, step: int | None, sources: SourceReader, last: Weights | None) -> Job:
    """Open the checkpoint at `path` for publishing, as the one after `last`. It blocks."""
    is_intact, checkpoint = writing.guard(path), trainers.open_model(path)
    if not watcher.is_marked_finished(writing.stamps_of(path if path.is_dir() else path.parent)):
        watcher.check_filled(checkpoint, last)
    return Job(*sources.of_checkpoint(checkpoint), step, is_intact)


def _with_side_files(listing: Listing, served: Listing) -> Listing:
    """A bare file of weights would take the config and tokenizer away from every engine."""
    if listing.layout.hash != served.layout.hash:
        return listing
    side = {n: data for n, data in served.contents.items() if n not in served.headers}
    return Listing({n: d for n, d in side.items() if not describes_shards(n)} | listing.contents)


class FolderPublisher:
    """The part of a publisher that takes its versions from disk. Use it on the node's loop."""

    def __init__(
        self,
        service: Service,
        pipeline: Pipeline,
        sources: SourceReader,
        new_layout: bool,
        exporter: Exporter,
    ) -> None:
        self._new_layout, self._exporter = new_layout, exporter
        self._service, self._pipeline, self._sources = service, pipeline, sources
        self._state = service.endpoint.state
        pipeline.is_held = self._state.facts.is_held
        if pipeline.is_held:
            log.warning("a rollback is being held; `pulsecast rollback --release` ends that")

    async def watch(self, folder: watcher.Watcher) -> None:
        """Publish what `folder` finds, until the node is closed."""
        service, facts = self._service, self._state.facts
        assert service.core
        while not await service.until(lambda: False, watcher.POLL_S):
            if self._pipeline.is_held:
                continue
            versions = sorted(service.core.history.versions.values(), key=lambda v: v.order)
            objection = partial(self._objection, [version.manifest for version in versions])
            found = await asyncio.to_thread(folder.poll, objection, service.store.applied)
            if found is None:
                continue
            facts.watched = found.mark  # which is stored with the version
            if found.mark == facts.withdrawn:
                log.info("%s was rolled back, so it is not published again", found.folder.name)
                continue
            try:
                await self._publish(await asyncio.to_thread(self._job_of, found))
            except ClosedError:
                raise
            except (CodecError, NodeError, OSError) as error:
                service.reporter.error(f"{found.folder.name}: {error}")
                if type(error) is not CheckpointError:  # or it is refused until it changes
                    folder.retry(found)

    async def roll_back(self, command: commands.Command) -> PublishedVersion:
        if not command.path:
            command = await self._step_before(command)
        job, facts = await asyncio.to_thread(self._job_to_roll_back, command), self._state.facts
        log.info("rolling back to %s", command.path)
        was_held, facts.withdrawn = facts.is_held, facts.watched or facts.withdrawn
        await self._hold(was_held or command.kind == "hold")
        job.in_full = True
        try:
            return await asyncio.shield(self._pipeline.interpose(job))
        except (NodeError, CodecError):
            await self._hold(was_held)
            raise

    async def release(self) -> None:
        if not self._pipeline.is_held:
            raise NodeError("no rollback is being held")
        await self._hold(False)
        log.info("the rollback is released")

    async def _hold(self, is_held: bool) -> None:
        if self._pipeline.is_held and not is_held:
            tasks.spawn(self._pipeline.drain())
        self._pipeline.is_held = self._state.facts.is_held = is_held
        await asyncio.to_thread(self._state.save_facts)
        self._service.reporter.save()

    def _job_to_roll_back(self, command: commands.Command) -> Job:
        path = Path(command.path)
        if command.hash and not BlockTable.of(Checkpoint(path)).version.hex().startswith(
            command.hash
        ):
            raise NodeError(f"{path} is damaged; roll back to the trainer's checkpoint")
        job = job_for(path, command.step, self._sources, None)  # an early one may well have zeros
        applied = self._service.store.applied
        if applied and not command.hash:
            job.listing = _with_side_files(job.listing, applied.listing)
        job.new_layout = self._new_layout or command.new_layout or bool(command.hash)
        self._pipeline.vet(job)
        return job

    async def _step_before(self, command: commands.Command) -> commands.Command:
        """Not simply the version before, which may be of this step, or what was just rolled back.

        Nor the folder before: not every version gets one.
        """
        assert self._service.core and self._state.path
        newest, known = self._service.core.history.newest, self._service.core.history.versions
        by_sequence = {v.order[1]: v for v in sorted(known.values(), key=lambda v: v.order)}
        version = newest
        while version and newest and version.manifest.step >= newest.manifest.step:
            version = by_sequence.get(version.order[1] - 1)
        if version:
            await self._exporter.write_folder(version)
        folders = await asyncio.to_thread(version_folders, self._state.path)
        for folder in folders:
            if version and folder.order == version.order:
                given = {"path": str(folder.path), "step": folder.step, "hash": folder.hash}
                return msgspec.structs.replace(command, **given)
        missing = (
            f"the step before, {version.manifest.step}, is not" if version else "no earlier step is"
        )
        raise NodeError(f"{missing} kept; give the checkpoint to go back to")

    def _job_of(self, found: watcher.Found) -> Job:
        is_intact = writing.guard(found.folder, found.stamps)
        job = Job(*self._sources.of_checkpoint(found.checkpoint), found.step, is_intact)
        job.began_at, job.new_layout = found.since, self._new_layout
        self._pipeline.vet(job)
        return job

    async def _publish(self, job: Job) -> PublishedVersion:
        publication = self._pipeline.submit(job)
        # Stopping half way would leave a version stored that the core has not heard of.
        await asyncio.shield(self._pipeline.drain())
        self._pipeline.raise_failure()
        return await publication.announced()

    def _objection(self, published: Sequence[Manifest], found: watcher.Found) -> str | None:
        """Why a checkpoint is an old one with a new time, if it is. This runs in a thread."""
        facts = self._state.facts
        if not published or found.mark in (facts.watched, facts.withdrawn):
            return None
        newest = published[-1]
        advice = f"the fleet stays at step {newest.step}. To go back, use `pulsecast rollback`"
        last = found.folder.with_name(facts.watched.rpartition(" ")[0] or found.folder.name)
        is_behind_last = found.step < newest.step and last != found.folder and last.exists()
        if is_behind_last and watcher.mark_of(last, writing.stamps_of(last)) != facts.watched:
            return f"{last.name} has a new time too, as in a restored folder, so {advice}"
        earlier = {m.result for m in published if m.step == found.step} - {newest.result}
        if earlier and self._hash_of(found) in earlier:
            return f"these weights were published before and then replaced, so {advice}"
        if found.step < newest.step:
            log.warning(
                "going back from step %d to step %d, since %s was written last",
                *(newest.step, found.step, found.folder.name),
            )
        return None

    def _hash_of(self, found: watcher.Found) -> bytes | None:
        try:
            weights = self._sources.of_checkpoint(found.checkpoint)[0]
            return BlockTable.of(weights, self._service.options.threads).version
        except (CodecError, NodeError, OSError):
            return None  # publishing it will say what is wrong
