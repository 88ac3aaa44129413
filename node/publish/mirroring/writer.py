"""Bringing a mirror up to date, whatever it has missed. Nothing waits for this but `finish`.

The head is written last, and names only versions whose files are all there. Patches go on being
written while a snapshot is, since the store forgets them.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterator

import msgspec

from pulsecast.codec.errors import CodecError
from pulsecast.codec.model.table import digest
from pulsecast.node import journal
from pulsecast.node.errors import ClosedError, NodeError
from pulsecast.node.mirror.opening import (
    apart,
    open_writable,
    read_index,
    read_pointer,
    write_grant,
)
from pulsecast.node.mirror.places import MirrorError
from pulsecast.node.options import PathLike
from pulsecast.node.publish.mirroring import auditing
from pulsecast.node.publish.mirroring.keeping import Keeping, unlisted
from pulsecast.node.publish.mirroring.uploader import Uploader
from pulsecast.node.runtime.service import Service
from pulsecast.node.store.content import LostError
from pulsecast.node.store.local import LocalVersion
from pulsecast.protocol import events
from pulsecast.protocol.history import NO_ORDER, History
from pulsecast.protocol.wire import catalogue
from pulsecast.protocol.wire.catalogue import Entry, MirrorIndex, Pointer
from pulsecast.protocol.wire.grants import folder_of
from pulsecast.protocol.wire.records import Order, Version, verify_head

RETRY_S = (0.5, 15.0)
LOOK_S = 0.05

log = logging.getLogger("pulsecast")


class _StartedAgainError(Exception):
    """What was being written builds on files that are gone."""


class MirrorWriter:
    """Use it on the node's loop."""

    def __init__(self, service: Service, mirror: PathLike, keeping: Keeping) -> None:
        grant = service.member.book.of(service.model)
        place = open_writable(mirror, grant.folder if grant else "")
        self._above = open_writable(mirror, folder_of(service.model))  # where its grant goes
        self.shown = open_writable(mirror).shown
        self.error: str | None = None
        self._has_looked = False
        self.entries: list[Entry] = []  # that the mirror's head leads to
        self._service, self._place, self._keeping = service, place, keeping
        self._uploader = Uploader(service, place)
        self._whole: list[Entry] = []  # those, and any that could now be listed too
        self._pending: list[Entry] = []  # a snapshot that is being written, and what follows it
        self._signed: dict[bytes, bytes] = {}  # the head of the last of each of those
        self._blobs: dict[bytes, Order] = {}
        self._source: LocalVersion | None = None  # of the snapshot
        self._snapshot: asyncio.Task[None] | None = None
        self._sweeping: asyncio.Task[None] | None = None
        self._pointer: Pointer | None = None
        self._indexes: list[bytes] = []  # the last two, since a reader may be between the files
        self._has_pruned = self._is_untidy = False
        self._head_at = self._retry_at = self._check_at = 0.0
        self._failures = 0
        self._loop, self._tuning = asyncio.get_running_loop(), service.options.tuning

    @property
    def _history(self) -> History:
        assert self._service.core
        return self._service.core.history

    @property
    def _applied(self) -> LocalVersion | None:
        """Not one that a replaced key has signed."""
        local, epochs = self._service.store.applied, self._history.context.grant.epochs
        return local if local and local.version.order[0] in epochs else None

    def published(self) -> None:
        """Keep the first version at hand, in case the next comes before the mirror has answered."""
        if not (self._has_looked or self.error):
            self._source = self._source or self._applied

    async def run(self) -> None:
        log.info("mirroring to %s, whose own policy decides who can read the weights", self.shown)
        try:
            with contextlib.suppress(ClosedError):
                while True:
                    await self._try()
        finally:
            for task in filter(None, (self._snapshot, self._sweeping)):
                task.cancel()

    async def finish(self) -> None:
        """Stay until the mirror has the last version, for as long as it is getting it."""
        failures, self._retry_at = self._failures, 0.0
        written, moved_at, is_checked = -1, 0.0, False
        while self._failures == failures:
            if self._is_at_rest():
                if is_checked:
                    break
                is_checked, self._check_at = True, 0.0  # once more, since nobody will look again
                self._service.emit(events.Tick())
            if written != self._uploader.written_bytes:
                written, moved_at = self._uploader.written_bytes, self._loop.time()
            if self._loop.time() > moved_at + self._tuning.mirror_stall_s:
                break
            await self._service.until(lambda: False, LOOK_S)
        if not self._has_caught_up():
            cause = self.error or "does not answer"
            log.warning("the mirror %s %s; it catches up at the next start", self.shown, cause)

    def _has_caught_up(self) -> bool:
        goal = None if self._history.is_inherited else self._history.goal
        return goal is None or (bool(self.entries) and self.entries[-1].order >= goal.order)

    def _is_head_due(self) -> bool:
        return self._loop.time() > self._head_at + self._tuning.mirror_heartbeat_s

    def _is_at_rest(self) -> bool:
        is_tidy = not self._is_untidy and (self._sweeping is None or self._sweeping.done())
        is_checked = self._pointer is None or self._check_at > 0
        return self._has_caught_up() and self._source is None and is_tidy and is_checked

    async def _try(self) -> None:
        service = self._service
        try:
            if not self._has_looked:
                await self._look()
            seen = self._history.goal, service.store.applied
            with contextlib.suppress(_StartedAgainError):
                await self._advance()
        except (MirrorError, LostError, CodecError, NodeError, OSError) as error:
            if isinstance(error, ClosedError):
                raise
            self._failed(error)
            while self._loop.time() < self._retry_at:
                await service.until(lambda: False, LOOK_S)
            return
        if self._has_caught_up() and not self._source:
            self.error, self._failures = None, 0
        wait_s = LOOK_S if self._source or self._is_untidy else 1.0
        checked_at = self._check_at
        await service.until(
            lambda: (
                seen != (self._history.goal, service.store.applied) or checked_at != self._check_at
            ),
            wait_s,
        )

    def _failed(self, error: Exception) -> None:
        is_its_fault = isinstance(error, MirrorError)
        self.error = str(error) if is_its_fault else f"cannot be given a version: {error}"
        text = f"the mirror {self.shown} {self.error}; trying again"
        self._service.reporter.error(text, lambda: self.error is None)
        wait_s = min(RETRY_S[0] * 2 ** min(self._failures, 10), RETRY_S[1])
        self._failures, self._retry_at = self._failures + 1, self._loop.time() + wait_s
        source = self._source
        is_outdated = source is not None and source.version.id not in self._history.versions
        if not self._snapshot and (is_outdated or not is_its_fault):  # it is dear to keep
            self._source, self._pending = None, []

    async def _look(self) -> None:
        publisher = self._history.context.publisher
        await self._write_grant()
        if pointer := await apart(read_pointer, self._place, publisher):
            index = await apart(read_index, self._place, pointer)
            if (
                index
                and index.entries[-1].id == verify_head(pointer.signed_head, publisher).manifest
            ):
                self.entries, self._whole = index.entries, [*index.entries]
                self._blobs, self._indexes = dict(index.blobs), [pointer.index]
                self._pointer, self._signed = pointer, {index.entries[-1].id: pointer.signed_head}
            else:
                log.warning("the index of the mirror %s is damaged; starting another", self.shown)
        self._has_looked, self._source = True, None if self.entries else self._source

    async def _check(self) -> None:
        """Someone may have emptied the bucket, or it may expire old files."""
        pointer, lost = self._pointer, None
        is_due = pointer is not None and not self._snapshot and self._loop.time() > self._check_at
        is_behind = not self._has_caught_up() and not self._snapshot
        if (is_due or is_behind) and not await self._claim() and pointer:
            lost = catalogue.HEAD
        elif is_due and pointer:
            lost = await apart(auditing.lost_file, self._place, self.entries, pointer.index)
        if is_due:
            await self._write_grant()
            self._check_at = self._loop.time() + self._tuning.mirror_check_s
        if lost:
            self._start_again(lost)

    async def _write_grant(self) -> None:
        book, grant = self._service.member.book, self._history.context.grant
        if grant.serial:
            await apart(write_grant, self._above, book.listing(grant.model).grant, book.swarm)

    async def _claim(self) -> bool:
        return await apart(auditing.claim, self._place, self._history.context.publisher)

    def _start_again(self, lost: str) -> None:
        log.warning("the mirror %s has lost %s; writing another snapshot", self.shown, lost)
        if self._snapshot:
            self._snapshot.cancel()
        self.entries, self._whole, self._pending, self._blobs = [], [], [], {}
        self._pointer = self._snapshot = self._source = None

    async def _advance(self) -> None:
        await self._check()
        self._take_finished_snapshot()
        has_gap = not await self._write_patches()
        await self._write_head()
        if self._snapshot is None:
            self._source = self._source or self._next_snapshot(has_gap)
            if self._source:
                await self._begin_snapshot(self._source)
        if self._is_untidy and (self._sweeping is None or self._sweeping.done()):
            self._is_untidy, self._sweeping = False, asyncio.create_task(self._sweep())

    async def _write_patches(self) -> bool:
        """Returns whether patches lead on from what has been written to the newest version."""
        chain, version, path = self._pending or self._whole, self._history.goal, list[Version]()
        while chain and version and version.order > chain[-1].order:
            path.append(version)
            if version.manifest.previous == chain[-1].id:
                break
            version = self._history.versions.get(version.manifest.previous or b"")
        if not chain or (path and path[-1].manifest.previous != chain[-1].id):
            return False
        for version in reversed(path):
            try:
                await self._write_blobs(version, {})
                await self._uploader.patch(version)
            except LostError:
                return False
            chain.append(Entry.of(version, has_patch=True, has_snapshot=False))
            self._signed[version.id] = version.signed_head
            if self._is_head_due():  # on a slow link, show progress
                await self._write_head()
                chain = self._pending or self._whole
        return True

    def _next_snapshot(self, has_gap: bool) -> LocalVersion | None:
        if (local := self._applied) is None:
            return None
        version, whole = local.version, self._whole
        if version.order > (whole[-1].order if whole else NO_ORDER):
            return local if has_gap else None
        until = [entry for entry in whole if entry.order <= version.order]
        is_listed = bool(until) and until[-1].id == version.id
        is_due = is_listed and self._keeping.is_snapshot_due(until, version.manifest.model_bytes)
        return local if is_due else None

    async def _begin_snapshot(self, local: LocalVersion) -> None:
        version = local.version
        await self._write_blobs(version, local.blobs)
        if not self._pending and all(entry.id != version.id for entry in self._whole):
            self._pending = [Entry.of(version, has_patch=False, has_snapshot=True)]
            self._signed[version.id] = version.signed_head
        self._snapshot = asyncio.create_task(self._uploader.snapshot(local))

    def _take_finished_snapshot(self) -> None:
        if not (self._snapshot and self._snapshot.done() and self._source):
            return
        task, self._snapshot, name = self._snapshot, None, self._source.version.id
        task.result()
        self._whole = [
            msgspec.structs.replace(entry, has_snapshot=True) if entry.id == name else entry
            for entry in (*self._whole, *self._pending)
        ]
        self._source, self._pending, self._check_at = None, [], 0.0

    async def _write_blobs(self, version: Version, at_hand: dict[bytes, bytes]) -> None:
        """A snapshot's, which are `at_hand`, are written again, so that no loss is for good."""
        for name in {*at_hand, *(file.blob for file in version.manifest.files)}:
            if name in at_hand or name not in self._blobs:
                read = self._service.store.content.blob
                await self._uploader.blob(name, at_hand.get(name) or await apart(read, name))
            self._blobs[name] = max(version.order, self._blobs.get(name, NO_ORDER))

    async def _write_head(self) -> None:
        if not self._whole:
            return
        history, entries, last = self._history, self._keeping.kept(self._whole), self._pointer
        is_newest = history.newest is not None and history.newest.id == entries[-1].id
        signed = history.signed_head if is_newest else self._signed[entries[-1].id]
        if last and entries == self.entries:
            if signed != last.signed_head and self._is_head_due():
                await self._point_to(Pointer(signed, last.index))
            return
        blobs = {name: order for name, order in self._blobs.items() if order >= entries[0].order}
        index = msgspec.msgpack.encode(MirrorIndex(entries, [*blobs.items()]))
        name = digest(index)
        self._indexes = [last.index, name] if last else [name]
        await apart(self._place.write, catalogue.index_path(name), index)
        await self._point_to(Pointer(signed, name))
        if not self.entries or self.entries[-1].id != entries[-1].id:
            step = entries[-1].step
            journal.record(
                "mirrored", f"the mirror has step {step}", self._service.model, step=step
            )
        self._has_pruned |= len(entries) < len(self._whole)
        self.entries, self._whole, self._is_untidy = entries, [*entries], True
        tips = {chain[-1].id for chain in (entries, self._pending) if chain}
        self._signed = {name: head for name, head in self._signed.items() if name in tips}
        gone, self._blobs = {name.hex() for name in self._blobs.keys() - blobs.keys()}, blobs
        if gone:  # not in the background, where it could cross a version that needs one again
            with self._pruning():
                names = await apart(self._place.names, "blobs")
                doomed = [f"blobs/{name}" for name in names if name.partition(".")[0] in gone]
                await apart(self._place.delete, doomed)

    async def _point_to(self, pointer: Pointer) -> None:
        if not await self._claim() and self._pointer:  # a new head would hide the loss
            self._start_again(catalogue.HEAD)
            raise _StartedAgainError
        await apart(self._place.write, catalogue.HEAD, pointer.encode())
        self._pointer, self._head_at = pointer, self._loop.time()

    async def _sweep(self) -> None:
        place = self._place
        with self._pruning():
            names = await apart(place.names, "indexes")
            old = {name for name in names if len(name) == 64} - {n.hex() for n in self._indexes}
            await apart(place.delete, [f"indexes/{name}" for name in old])
            names = await apart(place.names, "versions")
            for folder in unlisted(names, self.entries, self._has_pruned):
                await apart(place.delete_folder, folder)

    @contextlib.contextmanager
    def _pruning(self) -> Iterator[None]:
        """A bucket that lets nothing be deleted is still a mirror."""
        try:
            yield
        except MirrorError as error:
            self._service.reporter.error(f"the mirror {self.shown} {error}")
