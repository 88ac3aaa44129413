"""Carrying out the core's storage actions, the slow ones in threads, and reporting back."""

import asyncio
import errno
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
from cachetools import TTLCache

from pulsecast.codec.collector import return_freed_memory
from pulsecast.codec.errors import DamagedBlockError, UnknownMethodError
from pulsecast.codec.model.layout import BLOCK_BYTES
from pulsecast.codec.patch import frames
from pulsecast.node import tasks
from pulsecast.node.errors import ClosedError
from pulsecast.node.net.framing import BULK_BYTES
from pulsecast.node.net.link import Link
from pulsecast.node.runtime.disk import DiskQueue
from pulsecast.node.runtime.role import Role
from pulsecast.node.store.content import BadVersionError, LostError
from pulsecast.node.store.local import LocalVersion
from pulsecast.node.store.store import Store
from pulsecast.protocol import actions, events
from pulsecast.protocol.core import Saved
from pulsecast.protocol.events import Fault
from pulsecast.protocol.exchange import blobs
from pulsecast.protocol.wire.grants import Grant
from pulsecast.protocol.wire.messages import Message, Missing, Piece, Priority
from pulsecast.protocol.wire.records import Version

Result = TypeVar("Result")


LOOK_S = 2.0  # a few `stat` calls each time, which an idle node does not feel
RIDERS_LOOK_S = 20.0  # for each further model, of which there may be hundreds
REST_S = 0.2  # after a version, in which the cores and the memory bus are left to the engine
RECENT_PIECE_S = 3.0  # a piece is mostly asked for within moments of its arrival
RECENT_PIECE_BYTES = 32 << 20


class StorageDriver:
    """Carries out the core's storage actions. Use it on the node's loop, which it never blocks.

    Pieces and blobs go through one queue, in order. Versions are applied on a second thread, and
    blocks checked and served by a pool; both first wait for what the queue then holds. Differences
    from the seed have a smaller pool, so that they leave cores and threads to a new version.
    """

    def __init__(
        self,
        store: Store,
        threads: int,
        emit: Callable[[events.Event], None],
        role: Callable[[], Role],
        on_applied: Callable[[LocalVersion, actions.Apply], None],
        on_damaged: Callable[[], None],
        on_error: Callable[..., None],
        has_room: asyncio.Event,
    ) -> None:
        self.store = store
        self._role, self._on_damaged = role, on_damaged
        self._emit, self._on_applied, self._on_error = emit, on_applied, on_error
        self._content = DiskQueue("pulsecast-content", store.is_on_disk, has_room)
        self._recent = TTLCache[tuple[bytes, int], bytes](
            RECENT_PIECE_BYTES, RECENT_PIECE_S, getsizeof=len
        )
        self._serial = ThreadPoolExecutor(1, "pulsecast-apply")
        self._encoding = ThreadPoolExecutor(1, "pulsecast-encode")
        self._ahead: deque[tuple[actions.DecodeAhead, Callable[[], object]]] = deque()
        self._pool = ThreadPoolExecutor(max(threads, 2), "pulsecast-blocks")
        self._differing = ThreadPoolExecutor(max(threads // 2, 1), "pulsecast-differences")
        self._loop = asyncio.get_running_loop()
        self._warm: set[str] = set()
        self._reign = 0  # counts cores, since none must hear of the last one's jobs
        self._tidy_timer: asyncio.TimerHandle | None = None
        # glibc gives freed blocks back to the kernel, and pays for new pages each time, until it
        # has seen a larger allocation freed.
        np.empty(2 * BLOCK_BYTES, np.uint8)

    async def in_turn(self, job: Callable[..., Result], *args: Any) -> Result:
        """Run a job when no version is being applied."""
        return await self._run(self._serial, job, *args)

    async def apart(self, job: Callable[..., Result], *args: Any) -> Result:
        """Run a job that touches no version folder, whatever else is going on."""
        return await self._loop.run_in_executor(self._encoding, job, *args)

    async def stop(self) -> None:
        self.store.stopping.set()
        for pool in (self._encoding, self._serial, self._pool, self._differing):
            await asyncio.to_thread(pool.shutdown, cancel_futures=True)
        await self._content.stop()
        await asyncio.to_thread(self.store.close)

    async def look_after(self, look_s: float) -> None:
        """Repair the applied version if someone deletes or edits it, and tell of those kept."""

        def find_spoilt() -> LocalVersion | None:
            local = self.store.applied
            return local if local and not self.store.is_sound(local) else None

        while True:
            self.tell_of_kept()
            await asyncio.sleep(look_s)
            if seed := self.store.seed:
                await self._run(self._differing, seed.rest)
            if (local := await self.in_turn(find_spoilt)) and local is self.store.applied:
                self.rotted(local)

    def tell_of_kept(self) -> None:
        """Call it when folders have come or gone. Only the core knows whether that is news."""

        def job() -> None:
            kept = events.Kept(self.store.kept.orders(), bool(self.store.seed))
            self._loop.call_soon_threadsafe(self._emit, kept)

        if not self.store.stopping.is_set():
            tasks.supervise(self._run(self._serial, job))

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

    async def inherit(self, grant: Grant) -> tuple[Saved, bool]:
        """For a new core, once the last one's jobs are over; and whether the weights are sound.

        A replaced key may have signed patches that do not give what it signed for.
        """

        def job() -> tuple[Saved, bool]:
            saved, local = self.store.inherit(grant), self.store.applied
            try:
                if local:
                    local.check_blocks(self.store.check_running)
            except (DamagedBlockError, OSError):
                return saved, False
            return saved, True

        self._ahead.clear()
        self._reign += 1
        return await self.in_turn(job)

    def store_version(self, action: actions.StoreVersion) -> None:
        """A failure can pass, since it is written again, and checked, before a commit."""
        self._write(partial(self.store.content.put_version, action.version), None)

    def store_piece(self, action: actions.StorePiece) -> None:
        version, index, data = action.version, action.index, action.data
        self.remember(version.patch_name, {index: data})
        self._write(
            partial(self.store.content.put_piece, version, index, data), version.id, len(data)
        )

    def remember(self, patch_name: bytes, pieces: Mapping[int, bytes]) -> None:
        """Keep pieces at hand that are about to be asked for."""
        for index, data in pieces.items() if self.store.is_on_disk else ():
            self._recent[patch_name, index] = data

    def store_blob(self, action: actions.StoreBlob) -> None:
        put = partial(self.store.content.put_blob, action.name, action.data)
        self._write(put, action.name, len(action.data))

    def forget(self, action: actions.Forget) -> None:
        self._write(partial(self.store.content.forget, action.versions, action.blobs), None)

    def open_snapshot(self, action: actions.OpenSnapshot) -> None:
        given = action.anchor, action.chain, action.is_from_applied
        self._submit(self._serial, action.anchor, self.store.open_snapshot, *given)

    def locate(self, action: actions.Locate) -> None:
        self._submit(self._pool, action.version, self.store.content.locate, action.version)

    def store_block(self, action: actions.StoreBlock) -> None:
        def job() -> events.Event:
            anchor = action.anchor
            try:
                sound = self.store.store_block(anchor, action.chain, action.index, action.frame)
            except UnknownMethodError:
                return events.BlockChecked(anchor.id, action.index, False, is_too_new=True)
            return events.BlockChecked(anchor.id, action.index, sound)

        self._submit(self._pool, action.anchor, job)

    def decode_ahead(self, action: actions.DecodeAhead) -> None:
        """A job takes all the frames that have gathered, so that it can use every core."""

        def job() -> None:
            batch = [self._ahead.popleft() for _ in range(len(self._ahead))]
            for _, group in groupby(batch, lambda entry: entry[0].version.patch_name):
                entries = list(group)
                entries[-1][1]()
                places = [place for entry, _ in entries for place in entry.frames]
                self.store.decode_ahead(entries[-1][0].version, places)

        self._tidy(is_idle=False)
        self._ahead.append((action, self._content.barrier()))
        self._submit(self._serial, action.version, job)

    def apply(self, action: actions.Apply) -> None:
        def finish(local: LocalVersion) -> None:
            """In one turn of the loop, or `Applied` could cancel a reader's report of damage."""
            self._tidy_timer = self._loop.call_later(REST_S, self._tidy, True)
            self._on_applied(local, action)
            self._emit(events.Applied(local.version.id))

        def job() -> None:
            local = self.store.apply(action.anchor, action.chain)
            self._role().committed(local)
            self._loop.call_soon_threadsafe(finish, local)
            if action.anchor:  # patches need none of the buffers that its blocks came through
                return_freed_memory()

        target = action.chain[-1] if action.chain else action.anchor
        assert target
        self._tidy(is_idle=False)
        self._submit(self._serial, target, job)

    def _tidy(self, is_idle: bool) -> None:
        """Delete old folders, if that is due: after a rest, or else before the next version."""
        if self._tidy_timer and not self.store.stopping.is_set():
            self._tidy_timer.cancel()
            self._tidy_timer = None
            tasks.supervise(self._run(self._serial, self.store.tidy))
            if self.store.is_on_disk:
                self.tell_of_kept()
            if is_idle and self._role().prepares_folders:
                tasks.supervise(self._run(self._serial, self.store.prepare_next))

    def serve_piece(self, action: actions.ServePiece, link: Link) -> None:
        name, index = action.version.id, action.index
        read = partial(self.store.content.piece, action.version, index)

        def send(done: Future[bytes] | asyncio.Future[bytes]) -> None:
            if done.cancelled():
                return
            try:
                link.send(Piece(name, index, done.result()), Priority.PIECE)
            except (LostError, OSError):
                link.send(Missing(name, index, False), Priority.PIECE)
                self._emit(events.Lost(name))

        if data := self._recent.get((action.version.patch_name, index)):
            link.send(Piece(name, index, data), Priority.PIECE)
        elif self.store.is_on_disk or action.version.manifest.piece_bytes < BULK_BYTES:
            self._content.submit(read, send)
        else:
            self._loop.run_in_executor(self._pool, read).add_done_callback(send)

    def serve_blob(self, action: actions.ServeBlob, link: Link) -> None:
        request = action.request

        def job() -> Message:
            return blobs.answer_with(self.store.content.blob_part(request), request)

        self._serve(self._pool, job, link, Missing(request.blob, 0, False), Priority.PIECE)

    def serve_block(self, action: actions.ServeBlock, link: Link) -> None:
        request, compress = action.request, not link.outruns_compression
        job = partial(self.store.serve_block, request, compress, action.exactly, action.to_base)
        pool = (
            self._differing if request.base and (self.store.seed or action.to_base) else self._pool
        )
        self._serve(pool, job, link, Missing(request.anchor, request.index, True), Priority.BLOCK)

    def _serve(
        self,
        pool: ThreadPoolExecutor,
        job: Callable[[], Message | None],
        link: Link,
        missing: Missing,
        priority: Priority,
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

        self._run(pool, job).add_done_callback(done)

    def rotted(self, local: LocalVersion) -> None:
        self._on_error(
            f"the stored copy of step {local.version.manifest.step} is damaged; repairing it"
        )
        self._emit(events.Damaged())
        self._on_damaged()

    def _submit(
        self,
        pool: ThreadPoolExecutor,
        version: Version,
        job: Callable[..., events.Event | None],
        *args: Any,
    ) -> None:
        reign = self._reign

        def done(future: asyncio.Future[events.Event | None]) -> None:
            if future.cancelled() or isinstance(error := future.exception(), ClosedError):
                return
            if reign != self._reign:
                return
            if error is None:
                if event := future.result():
                    self._emit(event)
            elif pool is self._serial:
                self._emit(self._failure(error, version))
            else:
                self._failure(error, version)
                self._emit(events.Lost(version.id))

        self._run(pool, job, *args).add_done_callback(done)

    def _run(
        self, pool: ThreadPoolExecutor, job: Callable[..., Result], *args: Any
    ) -> asyncio.Future[Result]:
        wait_for_writes = self._content.barrier()

        def run() -> Result:
            wait_for_writes()
            return job(*args)

        return self._loop.run_in_executor(pool, run)

    def _write(self, job: Callable[[], None], name: bytes | None, size_bytes: int = 0) -> None:
        """If the job fails, the core is told that the thing with this `name` is lost."""

        def then(done: Future[None]) -> None:
            try:
                done.result()
            except OSError as error:
                if name:
                    self.cannot_write(error)
                    self._emit(events.Lost(name))

        self._content.submit(job, then, size_bytes)

    def _failure(self, error: BaseException, version: Version) -> events.Failed:
        if isinstance(error, BadVersionError):
            self._on_error(str(error))
            return events.Failed(error.version.id, Fault.PATCH)
        if isinstance(error, DamagedBlockError):
            self._on_error(f"{error}; repairing it")
            self._loop.call_soon(self._on_damaged)  # once the core has said which version it is
            return events.Failed(version.id, Fault.DAMAGE)
        if isinstance(error, LostError):
            self._emit(events.Lost(error.name))
        elif isinstance(error, OSError):
            self.cannot_write(error)
        else:
            raise error
        return events.Failed(version.id, Fault.STORE)

    def cannot_write(self, error: OSError, is_over: Callable[[], object] | None = None) -> None:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            self._on_error(
                "the disk is full; keeping the current version, and trying again", is_over
            )
            if not self.store.stopping.is_set():
                tasks.supervise(self._run(self._serial, self.store.make_room))
        else:
            self._on_error(f"cannot write to the store: {error}; trying again", is_over)
