"""The node's side of attaching."""

import asyncio
import contextlib
import mmap
import os
import threading
import weakref
from concurrent.futures import wait
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from pulsecast.codec.errors import CodecError
from pulsecast.codec.model.layout import BLOCK_BYTES
from pulsecast.codec.model.table import digest
from pulsecast.node.errors import ClosedError, NodeError
from pulsecast.node.runtime.sockets import Channel
from pulsecast.node.store.local import LocalVersion
from pulsecast.node.subscribe.attaching import differences, wire
from pulsecast.node.subscribe.outlet import Outlet, ReaderReport
from pulsecast.node.subscribe.wanted import Wanted
from pulsecast.protocol.events import Spent

LOOK_S = 0.5  # how soon a reader that dies while it waits is let go


class AttachServer:
    """Gives an outlet's versions to other processes. Make it on the node's loop.

    Each connection has a thread, which holds no lock while it waits for its reader.
    """

    def __init__(self, outlet: Outlet) -> None:
        self._outlet, self._loop = outlet, asyncio.get_running_loop()
        self._in_use = weakref.WeakValueDictionary[str, LocalVersion]()  # by anything here
        self._sharing, self._shared = threading.Lock(), dict[tuple[bytes, bytes], BinaryIO]()

    def arrived(self, local: LocalVersion) -> None:
        self._in_use[local.table.version.hex()], self._shared = local, {}

    def answer(self, channel: Channel) -> None:
        try:
            self._answer_all(channel)
        finally:
            self._tell(channel, None)

    def _answer_all(self, channel: Channel) -> None:
        local: LocalVersion | None = None
        buffer: mmap.mmap | None = None
        is_known = False
        while True:
            request, _ = channel.receive(wire.Request, wire.MAX_REQUEST_BYTES)
            try:
                if isinstance(request, wire.State):
                    self._outlet.wants_changes = True
                    spent = Spent(request.pause_s, request.verification_s)
                    serving = request.serving, request.is_verified, spent
                    self._tell(channel, ReaderReport(request.name, *serving))
                    if not is_known:
                        channel.send(wire.Done())
                    is_known = True
                elif isinstance(request, wire.Wait):
                    local, serial = self._find(channel, request)
                    channel.send(wire.Chosen(local.version.order, serial))
                elif isinstance(request, wire.Open) and local:
                    buffer = self._offer(channel, local, request)
                elif isinstance(request, wire.ReadBlock) and local and buffer:
                    with local.borrow(local.layout.blocks[request.index]) as data:
                        buffer[: len(data)] = data.data
                    channel.send(wire.Done())
                elif isinstance(request, wire.Grow) and local:
                    count, bits = len(local.layout.blocks), np.frombuffer(request.blocks, np.uint8)
                    blocks = np.unpackbits(bits, count=count).nonzero()[0].tolist()
                    local.require((request.name, range(index, index + 1)) for index in blocks)
                    channel.send(wire.Grown(local.table.encoded))
                elif isinstance(request, wire.Export):
                    export = self._outlet.export(self._outlet.latest)
                    asyncio.run_coroutine_threadsafe(export, self._loop).result()
                    channel.send(wire.Done())
                else:
                    return
            except (ClosedError, ConnectionError):
                raise
            except (NodeError, CodecError, OSError, IndexError) as error:
                channel.send(wire.Failure(str(error), type(error).__name__))

    def _tell(self, channel: Channel, report: ReaderReport | None) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._outlet.hear, channel, report)

    def _find(self, channel: Channel, request: wire.Wait) -> tuple[LocalVersion, int]:
        wanted, outlet = Wanted(request.step, request.max_lag, request.hash), self._outlet
        is_exact = wanted.step is None and wanted.max_lag is None
        if is_exact and (kept := self._in_use.get(wanted.hash or "")):
            return kept, 0

        async def find() -> tuple[LocalVersion, int]:
            found = await outlet.find(
                wanted, request.timeout_s, lambda: outlet.serial > request.after
            )
            return found, outlet.serial

        if self._loop.is_closed():
            raise ClosedError
        future = asyncio.run_coroutine_threadsafe(find(), self._loop)
        while not wait([future], LOOK_S).done:
            if channel.is_readable():
                future.cancel()
                raise ConnectionResetError
        return future.result()

    def _offer(self, channel: Channel, local: LocalVersion, request: wire.Open) -> mmap.mmap:
        base, changes = self._in_use.get(request.base or ""), []
        if base and local.mark.follows(base.mark):
            with self._sharing:
                shared, key = self._shared, (base.table.version, local.table.version)
                if key not in shared:
                    shared[key] = differences.share(local.mark.since(base.mark))
                changes = [shared[key]]
        listing = digest(msgspec.msgpack.encode(local.listing.entries))
        offer = wire.Offer(
            local.version.encoded,
            local.version.signed_head,
            local.table.encoded,
            listing,
            None if listing == request.listing else local.listing.contents,
            str(Path(*local.folder.parts[-2:])) if local.folder else None,
            bool(changes),
            local.table.held is not None,
        )
        with os.fdopen(os.memfd_create("pulsecast-block"), "wb") as room:
            room.truncate(BLOCK_BYTES)
            buffer = mmap.mmap(room.fileno(), 0)
            channel.send(offer, [file.fileno() for file in (room, *changes)])
        return buffer
