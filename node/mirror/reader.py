"""Answering the core's requests from a mirror's files. The core checks every answer."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
from blake3 import blake3

from pulsecast.node.mirror.opening import AT_ONCE, apart, read_index, read_pointer
from pulsecast.node.mirror.places import MirrorError, Place
from pulsecast.protocol import events, masks
from pulsecast.protocol.context import MIRROR
from pulsecast.protocol.core import Core
from pulsecast.protocol.errors import MALFORMED
from pulsecast.protocol.history import MANIFESTS_PER_ANSWER
from pulsecast.protocol.wire import catalogue, messages
from pulsecast.protocol.wire.catalogue import Entry, Pointer
from pulsecast.protocol.wire.messages import (
    MAX_MESSAGE_BYTES,
    UNKNOWN_AGE_MS,
    Message,
    Missing,
    Priority,
)
from pulsecast.protocol.wire.records import Manifest

LOOK_S = 0.1
MAX_FILE_BYTES = MAX_MESSAGE_BYTES[Priority.BLOCK]


class MirrorReader:
    """Use it on the node's loop. `book` counts bytes, and returns how long to wait for more."""

    def __init__(
        self,
        core: Core,
        place: Place,
        emit: Callable[[events.Event], None],
        book: Callable[[int], float],
        has_room: asyncio.Event,
        on_error: Callable[[str, Callable[[], object]], None],
    ) -> None:
        self.shown = place.shown
        self.error: str | None = None
        self.entries: list[Entry] = []
        self.hashes: dict[bytes, str] = {}  # of the entries that were searched for a pinned hash
        self._core, self._place, self._emit, self._book = core, place, emit, book
        self._has_room, self._on_error = has_room, on_error
        self._jobs = asyncio.PriorityQueue[tuple[int, int, Callable[[], Awaitable[None]]]]()
        self._turns = itertools.count()
        self._wanted: set[tuple[bytes, int, bool]] = set()  # as `Cancel` names them
        self._listing: set[bytes] = set()  # manifests that are on their way
        self._differences = Counter[bytes]()  # how looking for them has gone, in each snapshot
        self._pointer: Pointer | None = None
        self._manifest = b""  # that the head names
        self._look_at = 0.0  # at the latest
        self._loop = asyncio.get_running_loop()

    async def run(self) -> None:
        """What is asked before this begins is queued."""
        await asyncio.gather(self._follow(), *(self._work() for _ in range(AT_ONCE)))

    def ask(self, message: Message) -> None:
        match message:
            case messages.Cancel():
                self._wanted.discard((message.version, message.index, message.block))
            case messages.Want():
                self._want_pieces(message)
            case messages.WantBlock():
                self._wanted.add((message.anchor, message.index, True))
                self._queue(Priority.BLOCK, partial(self._send_block, message))
            case messages.WantBlob():
                self._queue(Priority.CONTROL, partial(self._send_blob, message))
            case messages.WantManifests() if message.version not in self._listing:
                self._want_manifests(message)

    async def _follow(self) -> None:
        while True:
            looked_at, self._look_at = self._loop.time(), float("inf")
            try:
                await self._look()
            except MirrorError as error:
                self._failed(error)
            while self._loop.time() < min(looked_at + self._core.mirroring.poll_s, self._look_at):
                await asyncio.sleep(LOOK_S)

    async def _look(self) -> None:
        last, entries = self._pointer, self.entries
        pointer = await apart(read_pointer, self._place, self._core.context.publisher)
        if pointer is None:
            raise MirrorError(
                f"has no file `{catalogue.HEAD}`: it is empty, or its address is wrong"
            )
        if last is None or pointer.index != last.index:
            if (index := await apart(read_index, self._place, pointer)) is None:
                raise MirrorError("has a head whose index is missing or damaged")
            entries, self._manifest = index.entries, (await self._record_of(index.entries[-1]))[1]
        if pointer != last:
            with_hash = await self._with_hash(entries)
            self._pointer, self.entries, self.error = pointer, entries, None
            age_ms = 0 if last else UNKNOWN_AGE_MS  # only a change shows that the publisher lives
            announce = messages.Announce(pointer.signed_head, self._manifest, age_ms)
            self._emit(events.MirrorRead(announce, entries, with_hash))
        elif not self._core.mirroring.has_doubts:
            self.error = None

    async def _with_hash(self, entries: list[Entry]) -> Entry | None:
        """The index has no version hashes, so the manifests are read, the newest first."""
        wanted, newest_first = self._core.context.settings.pin_hash or "", entries[::-1]

        async def read(entry: Entry) -> None:
            if entry.id not in self.hashes:
                manifest = msgspec.msgpack.decode((await self._record_of(entry))[1], type=Manifest)
                self.hashes[entry.id] = manifest.result.hex()

        for start in range(0, len(entries) if wanted else 0, AT_ONCE):
            group = newest_first[start : start + AT_ONCE]
            with contextlib.suppress(*MALFORMED):
                await asyncio.gather(*map(read, group))
            if found := [e for e in group if self.hashes.get(e.id, "").startswith(wanted)]:
                return found[0]
        return None

    async def _work(self) -> None:
        while True:
            job = (await self._jobs.get())[2]
            await self._has_room.wait()
            await job()

    def _queue(self, priority: Priority, job: Callable[[], Awaitable[None]]) -> None:
        self._jobs.put_nowait((priority, next(self._turns), job))

    def _want_manifests(self, message: messages.WantManifests) -> None:
        if (last := self._core.mirroring.entries.get(message.version)) is None:
            return
        before = [e for e in self.entries if message.after < e.order < last.order]
        batch = [last, *before[:-MANIFESTS_PER_ANSWER:-1]]
        self._listing.update(entry.id for entry in batch)

        async def send() -> None:
            """Newest first, so that each is awaited by the time that it comes."""
            try:
                for start in range(0, len(batch), AT_ONCE):
                    group = batch[start : start + AT_ONCE]
                    for record in await asyncio.gather(*map(self._record_of, group)):
                        self._answer(messages.Announce(*record, UNKNOWN_AGE_MS))
            except MirrorError as error:
                self._failed(error)
            self._listing.difference_update(entry.id for entry in batch)

        self._queue(Priority.CONTROL, send)

    def _want_pieces(self, message: messages.Want) -> None:
        manifest = self._core.history.versions[message.version].manifest
        self._wanted.update((message.version, index, False) for index in message.indices)
        count = catalogue.pieces_per_part(manifest)
        for part in sorted({index // count for index in message.indices}):
            self._queue(Priority.PIECE, partial(self._send_part, message.version, manifest, part))

    async def _send_part(self, name: bytes, manifest: Manifest, part: int) -> None:
        """A node that holds only some of the model reads only its own runs of pieces."""
        count, size = catalogue.pieces_per_part(manifest), manifest.piece_bytes
        first = part * count
        wanted = [n for n in range(count) if (name, first + n, False) in self._wanted]
        is_choosy = self._core.context.settings.is_part and self._place.has_ranges
        runs = masks.runs(masks.of(wanted)) if is_choosy else [(0, count)] * bool(wanted)

        async def send(start: int, end: int) -> None:
            span = range(start * size, min(end * size, manifest.patch_bytes - first * size))
            data = await self._file_of(name, f"patch.{part}", span if is_choosy else None)
            for place, index in enumerate(range(first + start, first + end)):
                if self._is_still_wanted(name, index, False):
                    piece = data and data[place * size : (place + 1) * size]
                    self._answer(
                        messages.Piece(name, index, piece) if piece else Missing(name, index, False)
                    )

        for run in runs[1:]:
            self._queue(Priority.PIECE, partial(send, *run))
        if runs:
            await send(*runs[0])

    async def _send_block(self, request: messages.WantBlock) -> None:
        anchor, index = request.anchor, request.index
        if (anchor, index, True) not in self._wanted:
            return
        base = request.base if (frame := await self._difference(request)) else None
        if request.needs_base and not frame:
            answer: Message = messages.NoBase(anchor, index)
        elif frame := frame or await self._file_of(anchor, f"block.{index}"):
            answer = messages.BlockFrame(anchor, index, anchor, base, memoryview(frame))
        else:
            answer = Missing(anchor, index, True)
        if self._is_still_wanted(anchor, index, True):
            self._answer(answer)

    async def _difference(self, request: messages.WantBlock) -> bytes | None:
        """Its snapshots have these if the publisher has the same seed. A few looks show that."""
        entry, score = self._core.mirroring.entries.get(request.anchor), self._differences
        if not (entry and request.base) or request.base_of or score[entry.id] < -AT_ONCE:
            return None
        path, frame = (
            f"{entry.folder}/{catalogue.difference_name(request.index, request.base)}",
            None,
        )
        with contextlib.suppress(MirrorError):
            frame = await apart(self._place.read, path, MAX_FILE_BYTES, self._on_bytes)
        score[entry.id] += AT_ONCE if frame else -1
        return frame

    async def _send_blob(self, request: messages.WantBlob) -> None:
        try:
            data = await self._read(catalogue.blob_path(request.blob, request.part))
            self._answer(messages.BlobPart(request.blob, request.part, data))
        except MirrorError as error:
            self._failed(error)
            await asyncio.sleep(1.0)  # it would be asked again at once
            self._answer(Missing(request.blob, 0, False))

    def _is_still_wanted(self, name: bytes, index: int, is_block: bool) -> bool:
        was_wanted = (name, index, is_block) in self._wanted
        self._wanted.discard((name, index, is_block))
        return was_wanted

    async def _file_of(self, version: bytes, name: str, span: range | None = None) -> bytes | None:
        try:
            entry = self._core.mirroring.entries.get(version)
            return await self._read(f"{entry.folder}/{name}", span=span) if entry else None
        except MirrorError as error:
            self._failed(error)
            return None

    async def _record_of(self, entry: Entry) -> tuple[bytes, bytes]:
        data = await self._read(f"{entry.folder}/manifest", catalogue.MAX_MANIFEST_BYTES)
        try:
            record = msgspec.msgpack.decode(data, type=tuple[bytes, bytes])
        except MALFORMED:
            record = b"", b""
        if blake3(record[1]).digest() != entry.id:
            raise MirrorError(f"has a damaged manifest for step {entry.step}")
        return record

    def _on_bytes(self, size_bytes: int) -> None:
        with contextlib.suppress(RuntimeError):  # the node has stopped
            self._loop.call_soon_threadsafe(self._emit, events.Receiving(MIRROR))
        time.sleep(self._book(size_bytes))

    async def _read(
        self, path: str, most_bytes: int = MAX_FILE_BYTES, span: range | None = None
    ) -> bytes:
        if not (data := await apart(self._place.read, path, most_bytes, self._on_bytes, span)):
            self._look_at = min(self._look_at, self._loop.time() + 1)  # it may have been pruned
            raise MirrorError(f"lacks {path}")
        return data

    def _answer(self, message: Message) -> None:
        self._emit(events.Received(MIRROR, message))

    def _failed(self, error: MirrorError) -> None:
        if self.error is None or not str(error).startswith("lacks"):  # or each file would be named
            self.error = str(error)
        self._on_error(f"the mirror {self.shown} {self.error}", lambda: self.error is None)
