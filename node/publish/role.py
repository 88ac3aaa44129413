"""What makes a node a publisher: its parts, and the commands that it takes while it runs."""

import asyncio
import contextlib
from collections.abc import Callable

from pulsecast.codec.errors import CodecError
from pulsecast.codec.patch.budget import Budget
from pulsecast.node.errors import ClosedError, NodeError
from pulsecast.node.publish import commands, granting
from pulsecast.node.publish.choice import Codec
from pulsecast.node.publish.exporting import Exporter
from pulsecast.node.publish.folders import FolderPublisher
from pulsecast.node.publish.mirroring.writer import MirrorWriter
from pulsecast.node.publish.pipeline import Job, Pipeline
from pulsecast.node.publish.producer import Producer, PublishedVersion
from pulsecast.node.publish.sources import SourceReader
from pulsecast.node.publish.timeline.recorder import TimelineRecorder
from pulsecast.node.runtime.role import Role, Task
from pulsecast.node.runtime.service import Service
from pulsecast.node.runtime.sockets import Channel


class PublisherRole(Role):
    """Make it on the node's loop."""

    def __init__(
        self,
        service: Service,
        sources: SourceReader,
        budget: Budget | None,
        codec: Codec,
        new_layout: bool,
        writes_each: bool,
        make_mirror: Callable[[Service], MirrorWriter | None],
    ) -> None:
        self._service, self._loop = service, asyncio.get_running_loop()
        self.producer = Producer(service, budget, codec)
        self.pipeline = Pipeline(
            self.producer, self._published, service.options.tuning.step_range_s
        )
        self._exporter = Exporter(service, writes_each)
        self.folders = FolderPublisher(service, self.pipeline, sources, new_layout, self._exporter)
        self.mirror: MirrorWriter | None = make_mirror(service)
        self._timeline = TimelineRecorder(service, service.endpoint.state.path)
        service.ended.add_done_callback(lambda _: self.pipeline.close())

    def tasks(self) -> list[Task]:
        parts = self._timeline, self._exporter, self.mirror
        return [self._show_where, *(part.run for part in parts if part)]

    async def _show_where(self) -> None:
        """Once there is a reason for workers to come: a version, or theirs to go on from."""
        service, core = self._service, self._service.core
        if core and (grant := core.context.grant).serial:
            with contextlib.suppress(ClosedError):
                await service.until(lambda: grant.former or core.history.head)
                service.member.locate_trainer(grant)

    def outranked(self) -> None:
        self.producer.outranked()

    def answer(self, channel: Channel) -> None:
        command, _ = channel.receive(commands.Command, commands.MAX_BYTES)
        try:
            text = asyncio.run_coroutine_threadsafe(self._carry_out(command), self._loop).result()
            channel.send(commands.Outcome(True, text))
        except (NodeError, CodecError, OSError) as error:
            channel.send(commands.Outcome(False, str(error)))

    async def finish(self) -> NodeError | None:
        """See the last version to the neighbours, its folder and the mirror."""
        await self.pipeline.finish()
        failure = None
        try:
            await self._exporter.finish()
        except NodeError as error:
            failure = error
        await self._timeline.finish()
        if self.mirror:
            await self.mirror.finish()
        return failure

    def _published(self, version: PublishedVersion, job: Job, started_at: float) -> None:
        self._timeline.published(version, job.began_at, job.made_at, started_at)
        self._exporter.published(version)
        if self.mirror:
            self.mirror.published()

    async def _carry_out(self, command: commands.Command) -> str:
        service = self._service
        if command.kind in ("grant", "rotate"):
            return await granting.carry_out(service.member, command)
        if command.kind == "export":
            known = service.core.history.versions.values() if service.core else ()
            wanted = [version for version in known if version.manifest.step == command.step]
            if wanted or command.step is None:
                await self._exporter.write_folder(max(wanted, key=lambda v: v.order, default=None))
            return ""
        if command.kind == "release":
            await self.folders.release()
            return "released; any version that the trainer has made since the rollback goes out"
        version = await self.folders.roll_back(command)
        lines = [f"published step {version.step}: {version.hash}"]
        lines += ["it is held until `pulsecast rollback --release`"] * self.pipeline.is_held
        fleet = service.reporter.status().fleet
        if later := [w.name for w in fleet if w.held and (w.step or 0) > version.step]:
            names = ", ".join(later[:20])
            lines.append(f"with --pin or --every, these may stay on later steps: {names}")
        return "\n".join(lines)
