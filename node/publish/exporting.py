"""Writing folders on a publisher that has its version in memory, or on its trainer's ranks.

It keeps an earlier folder and the patches since, from which a restart or a rollback can go on. So
it need write a folder only before those patches would be forgotten, or when one is asked for.
"""

import asyncio
import contextlib

from pulsecast.codec.errors import CodecError, DamagedBlockError
from pulsecast.node.errors import NodeError
from pulsecast.node.publish.producer import PublishedVersion
from pulsecast.node.runtime.service import Service
from pulsecast.node.runtime.storage import LOOK_S
from pulsecast.node.store.content import BadVersionError, LostError
from pulsecast.node.store.folders import version_folders
from pulsecast.node.store.local import RemoteWeights
from pulsecast.protocol import events
from pulsecast.protocol.wire.records import Version

DUE_AT = 0.75  # of the patches that are kept, which leaves the rest as time to write a folder


class Exporter:
    """A step after each version is out, which a slow disk may skip. Use it on the node's loop."""

    def __init__(self, service: Service, writes_each: bool) -> None:
        self._service, self._store, self._writes_each = service, service.store, writes_each
        self._unsaved: list[int] = []  # the sizes of the patches since the last folder
        self._is_due, self._waker = False, asyncio.Event()

    def published(self, version: PublishedVersion) -> None:
        applied, self._unsaved = self._store.applied, [*self._unsaved, version.patch_bytes]
        count_share = len(self._unsaved) / self._service.options.keep_patches
        size_share = sum(self._unsaved) / max(version.model_bytes, 1)
        is_remote = applied is not None and isinstance(applied.weights, RemoteWeights)
        is_asked_for = self._writes_each and not is_remote  # gathering from ranks is too dear
        if is_asked_for or not version.patch_bytes or max(count_share, size_share) >= DUE_AT:
            self._unsaved, self._is_due = [], True
            self._waker.set()

    async def run(self) -> None:
        """It also writes the folder again if someone spoils it, or the last try has failed."""
        wait_s = LOOK_S
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._waker.wait(), wait_s)
            self._waker.clear()
            has_failed = not await self._export()
            wait_s = min(2 * wait_s, self._service.settings.last_retry_s) if has_failed else LOOK_S

    async def finish(self) -> None:
        """Before closing. Raises `NodeError` unless `current` is then the last version."""
        service, core = self._service, self._service.core
        if not (core and (own := core.history.own) and self._store.is_on_disk):
            return
        await service.until(lambda: not core.follower.working)
        service.emit(events.Retry())  # after a full disk, the next try could be far off
        await service.until(lambda: not core.follower.working)
        self._is_due = True
        await self._export()
        if not (last := self._store.in_folder) or last.version.order < own.order:
            raise NodeError(
                f"step {own.manifest.step} is published, but `current` is not that step yet "
                f"({service.reporter.last_error}); it will be after the next start"
            )

    async def write_folder(self, version: Version | None = None) -> None:
        """Of that version, if that can be done; by default, of the last."""
        service, store, path = self._service, self._store, self._service.endpoint.state.path
        if not (service.core and path and store.is_on_disk):
            return
        if version is None or (store.applied and version is store.applied.version):
            self._is_due = True
            await self._export()
            return
        folders = {f.order: f.path for f in await asyncio.to_thread(version_folders, path)}
        chain, known = [version], service.core.history.versions
        while chain[0].order not in folders:
            if (earlier := known.get(chain[0].manifest.previous or b"")) is None:
                return
            chain.insert(0, earlier)
        if chain[1:]:
            with contextlib.suppress(LostError, BadVersionError, DamagedBlockError):
                await service.storage.in_turn(
                    store.restore, chain[0], folders[chain[0].order], chain[1:]
                )

    async def _export(self) -> bool:
        service, last = self._service, self._store.in_folder
        is_due, self._is_due = self._is_due, False
        try:
            await service.storage.in_turn(self._store.export, is_due)
            if is_due:
                service.storage.tell_of_kept()
            return True
        except OSError as error:
            service.storage.cannot_write(error, lambda: self._store.in_folder is not last)
        except (CodecError, NodeError) as error:
            service.reporter.error(f"cannot write the last version's folder: {error}")
        self._is_due |= is_due
        return False
