"""Copying one version's files from the store to a mirror."""

import asyncio
import time
from collections.abc import Callable, Iterable
from functools import partial

import msgspec

from pulsecast.codec.patch import frames
from pulsecast.node.mirror.opening import AT_ONCE, apart
from pulsecast.node.mirror.places import WritablePlace
from pulsecast.node.runtime.service import Service
from pulsecast.node.store.local import LocalVersion
from pulsecast.protocol.exchange import blobs
from pulsecast.protocol.wire import catalogue
from pulsecast.protocol.wire.catalogue import Entry
from pulsecast.protocol.wire.messages import BLOB_PART_BYTES, WantBlob
from pulsecast.protocol.wire.records import Version

SWARM_FIRST_S = 2.0  # the longest that a file waits for a patch to leave for the neighbours

_File = tuple[str, Callable[[], bytes]]


class Uploader:
    """Use it on the node's loop. Each coroutine returns once all its files are there."""

    def __init__(self, service: Service, place: WritablePlace) -> None:
        self.written_bytes = 0
        self._service, self._place, self._content = service, place, service.store.content

    async def patch(self, version: Version) -> None:
        manifest, folder = version.manifest, Entry.of(version, True, False).folder
        count = catalogue.pieces_per_part(manifest)

        def part(first: int) -> bytes:
            indices = range(first, min(first + count, manifest.pieces))
            return b"".join(self._content.piece(version, index) for index in indices)

        firsts = enumerate(range(0, manifest.pieces, count))
        parts = [(f"{folder}/patch.{number}", partial(part, first)) for number, first in firsts]
        await self._write([_record_of(version), *parts])

    async def snapshot(self, local: LocalVersion) -> None:
        """It goes on from whatever an earlier try has left."""
        folder = Entry.of(local.version, False, True).folder
        there = set(await apart(self._place.names, folder))

        def frame(index: int) -> bytes:
            block = local.layout.blocks[index]
            return frames.encode_whole(block, local.read(block), local.table.hashes[index])

        lacking = (n for n in range(len(local.table.hashes)) if f"block.{n}" not in there)
        blocks = [(f"{folder}/block.{index}", partial(frame, index)) for index in lacking]
        differences = await apart(self._differences, local, folder, there)
        await self._write([_record_of(local.version), *blocks, *differences])

    async def blob(self, name: bytes, data: bytes) -> None:
        def part(number: int) -> bytes:
            plain = data[number * BLOB_PART_BYTES : (number + 1) * BLOB_PART_BYTES]
            return blobs.answer_with(plain, WantBlob(name, number)).compressed

        numbers = range(-(-len(data) // BLOB_PART_BYTES) or 1)
        await self._write((catalogue.blob_path(name, n), partial(part, n)) for n in numbers)

    def _differences(self, local: LocalVersion, folder: str, there: set[str]) -> list[_File]:
        """Each block against the seed's, for joiners that have the same seed. It blocks."""
        seed, files = self._service.store.seed, list[_File]()

        def frame(index: int, base: bytes) -> bytes:
            block, result = local.layout.blocks[index], local.table.hashes[index]
            found = seed and seed.difference(block, base, result, partial(local.read, block), False)
            return found or b""  # if the seed has changed meanwhile; readers take that as none

        for index, block in enumerate(local.layout.blocks if seed else ()):
            base = seed.hash_of(block) if seed else None
            name = catalogue.difference_name(index, base or b"")
            if base and base != local.table.hashes[index] and name not in there:
                files.append((f"{folder}/{name}", partial(frame, index, base)))
        return files

    async def _write(self, files: Iterable[_File]) -> None:
        waiting, service = iter(files), self._service

        def is_uplink_free() -> bool:
            return not (service.core and service.core.seeding.waiting)

        async def work() -> None:
            for file in waiting:
                await service.until(is_uplink_free, SWARM_FIRST_S)
                size_bytes = await apart(self._put, *file)
                self.written_bytes += size_bytes

        workers = [asyncio.create_task(work()) for _ in range(AT_ONCE)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()

    def _put(self, path: str, make: Callable[[], bytes]) -> int:
        data, upload = make(), self._service.transport.upload
        portion = upload.portion(len(data)) or 1
        for start in range(0, len(data), portion):  # in short turns, as links take theirs
            time.sleep(upload.book(min(portion, len(data) - start)))
        self._place.write(path, data)
        return len(data)


def _record_of(version: Version) -> _File:
    record = partial(msgspec.msgpack.encode, (version.signed_head, version.encoded))
    return f"{Entry.of(version, False, False).folder}/manifest", record
