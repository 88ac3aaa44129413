"""Carrying out the core's storage actions, the slow ones in threads, and reporting back."""

import asyncio
import contextlib
import errno
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from pulsecast.codec.errors import DamagedBlockError
from pulsecast.codec.model.layout import BLOCK_BYTES
from pulsecast.codec.patch import frames
from pulsecast.node.errors import ClosedError
from pulsecast.node.net.link import Link
from pulsecast.node.store.content import BadVersionError, LostError
from pulsecast.node.store.local import LocalVersion
from pulsecast.node.store.store import Store
from pulsecast.protocol import actions, blobs, events
from pulsecast.protocol.events import Fault
from pulsecast.protocol.messages import Message, Missing, Piece, Priority
from pulsecast.protocol.records import Version

Result = TypeVar("Result")


class StorageDriver:
    def __init__(
        self,
        store: Store,
        threads: int,
        emit: Callable[[events.Event], None],
        on_applied: Callable[[LocalVersion, actions.Apply], None],
        on_error: Callable[[str], None],
    ) -> None:
        self.store = store
        self._emit, self._on_applied, self._on_error = emit, on_applied, on_error
        self._serial = ThreadPoolExecutor(1, "pulsecast-apply")
        self._pool = ThreadPoolExecutor(max(threads, 2), "pulsecast-blocks")
        self._loop = asyncio.get_running_loop()
        self._warm: set[str] = set()
        # glibc gives freed blocks back to the kernel, and pays for new pages each time, until it
        # has seen a larger allocation freed.
        np.empty(6 * BLOCK_BYTES, np.uint8)

    async def in_turn(self, job: Callable[..., Result], *args: Any) -> Result:
        """Run a job when no version is being applied."""
        return await self._loop.run_in_executor(self._serial, job, *args)

    async def stop(self) -> None:
        self.store.stopping.set()
        for pool in (self._serial, self._pool):
            await asyncio.to_thread(pool.shutdown, cancel_futures=True)

    def warm_up(self, dtypes: Iterable[str]) -> None:
        if cold := set(dtypes) - self._warm:
            self._warm |= cold
            threading.Thread(
                target=frames.warm_up, args=[cold], name="pulsecast-warm-up", daemon=False
            ).start()

    def verify(self, on_sound: Callable[[LocalVersion], None]) -> None:
        """Check the version that an earlier run left, before anything is built on it."""

        def job(local: LocalVersion) -> None:
            report = on_sound if self.store.is_sound(local) else self.rotted
            self._loop.call_soon_threadsafe(report, local)

        if local := self.store.applied:
            self._submit(self._serial, local.version, job, local)

    def store_version(self, action: actions.StoreVersion) -> None:
        with contextlib.suppress(OSError):  # it is written again, and checked, before a commit
            self.store.content.put_version(action.version)

    def store_piece(self, action: actions.StorePiece) -> None:
        try:
            self.store.content.put_piece(action.version, action.index, action.data)
        except OSError as error:
            self._cannot_write(error)
            self._emit(events.Lost(action.version.id))

    def store_blob(self, action: actions.StoreBlob) -> None:
        try:
            self.store.content.put_blob(action.name, action.data)
        except OSError as error:
            self._cannot_write(error)
            self._emit(events.Lost(action.name))

    def forget(self, action: actions.Forget) -> None:
        with contextlib.suppress(OSError):
            self.store.content.forget(action.versions, action.blobs)

    def open_snapshot(self, action: actions.OpenSnapshot) -> None:
        self._submit(
            self._serial, action.anchor, self.store.open_snapshot, action.anchor, action.chain
        )

    def store_block(self, action: actions.StoreBlock) -> None:
        def job() -> events.Event:
            anchor = action.anchor
            sound = self.store.store_block(anchor, action.chain, action.index, action.frame)
            return events.BlockChecked(anchor.id, action.index, sound)

        self._submit(self._pool, action.anchor, job)

    def apply(self, action: actions.Apply) -> None:
        def finish(local: LocalVersion) -> None:
            """In one turn of the loop, or `Applied` could cancel a reader's report of damage."""
            self._on_applied(local, action)
            self._emit(events.Applied(local.version.id))

        def job() -> None:
            self._loop.call_soon_threadsafe(finish, self.store.apply(action.anchor, action.chain))

        target = action.chain[-1] if action.chain else action.anchor
        assert target
        self._submit(self._serial, target, job)
        self._serial.submit(self.store.tidy)

    def serve_piece(self, action: actions.ServePiece, link: Link) -> None:
        name, index = action.version.id, action.index
        try:
            link.send(
                Piece(name, index, self.store.content.piece(action.version, index)), Priority.PIECE
            )
        except (LostError, OSError):
            link.send(Missing(name, index, False), Priority.PIECE)
            self._emit(events.Lost(name))

    def serve_blob(self, action: actions.ServeBlob, link: Link) -> None:
        request = action.request

        def job() -> Message:
            return blobs.answer_with(self.store.content.blob_part(request), request)

        self._serve(job, link, Missing(request.blob, 0, False), Priority.PIECE)

    def serve_block(self, action: actions.ServeBlock, link: Link) -> None:
        request, compress = action.request, not link.outruns_compression
        missing = Missing(request.anchor, request.index, True)
        self._serve(
            lambda: self.store.serve_block(request, compress), link, missing, Priority.BLOCK
        )

    def _serve(
        self, job: Callable[[], Message | None], link: Link, missing: Missing, priority: Priority
    ) -> None:
        local = self.store.applied

        def done(future: asyncio.Future[Message | None]) -> None:
            error = None if future.cancelled() else future.exception()
            answer = None if future.cancelled() or error else future.result()
            link.send(answer or missing, priority)
            if isinstance(error, DamagedBlockError) and local and local is self.store.applied:
                self.rotted(local)
            elif error and not isinstance(error, LostError | OSError | DamagedBlockError):
                raise error

        self._loop.run_in_executor(self._pool, job).add_done_callback(done)

    def rotted(self, local: LocalVersion) -> None:
        self._on_error(
            f"the stored copy of step {local.version.manifest.step} is damaged; repairing it"
        )
        self._emit(events.Damaged())

    def _submit(
        self,
        pool: ThreadPoolExecutor,
        version: Version,
        job: Callable[..., events.Event | None],
        *args: Any,
    ) -> None:
        def done(future: asyncio.Future[events.Event | None]) -> None:
            if future.cancelled() or isinstance(error := future.exception(), ClosedError):
                return
            if error is None:
                if event := future.result():
                    self._emit(event)
            elif pool is self._serial:
                self._emit(self._failure(error, version))
            else:
                self._failure(error, version)
                self._emit(events.Lost(version.id))

        self._loop.run_in_executor(pool, job, *args).add_done_callback(done)

    def _failure(self, error: BaseException, version: Version) -> events.Failed:
        if isinstance(error, BadVersionError):
            self._on_error(str(error))
            return events.Failed(error.version.id, Fault.PATCH)
        if isinstance(error, DamagedBlockError):
            self._on_error(f"{error}; repairing it")
            return events.Failed(version.id, Fault.DAMAGE)
        if isinstance(error, LostError):
            self._emit(events.Lost(error.name))
        elif isinstance(error, OSError):
            self._cannot_write(error)
        else:
            raise error
        return events.Failed(version.id, Fault.STORE)

    def _cannot_write(self, error: OSError) -> None:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            self._on_error("the disk is full; keeping the current version, and trying again")
            self._serial.submit(self.store.make_room)
        else:
            self._on_error(f"cannot write to the store: {error}; trying again")
