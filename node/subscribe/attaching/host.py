"""The node's side of attaching."""

import contextlib
import logging
import mmap
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, wait
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import msgspec
from cachetools import LRUCache

from pulsecast.codec.errors import CodecError
from pulsecast.codec.model.layout import BLOCK_BYTES
from pulsecast.codec.model.table import digest
from pulsecast.node.errors import ClosedError, NodeError
from pulsecast.node.store.local import Difference
from pulsecast.node.subscribe.attaching import differences, wire
from pulsecast.node.subscribe.subscriber import BlockingSubscriber
from pulsecast.node.subscribe.update import Update
from pulsecast.node.subscribe.wanted import Wanted
from pulsecast.protocol.wire.records import Order, Version

LOOK_S = 0.5  # how soon a reader that dies while it waits is let go
KNOWN_VERSIONS = 256  # that a reader may say it serves

log = logging.getLogger("pulsecast")


class Reader(NamedTuple):
    """An attached process, as it last reported."""

    state: wire.State
    serving: Version | None
    since: float  # when it began or ceased to serve, in seconds of Unix time


class Host:
    """Serves a subscriber's versions to attached processes. Any thread may use it.

    Each connection has a thread, which holds no lock while it waits for its reader.
    """

    def __init__(
        self, subscriber: BlockingSubscriber, state_dir: Path, on_change: Callable[[], None]
    ) -> None:
        self._subscriber, self._state_dir, self._on_change = subscriber, state_dir, on_change
        self._changed = threading.Condition()
        self._readers: dict[wire.Channel, Reader] = {}
        self._latest: Update | None = None
        self._serial = 0
        self._held = weakref.WeakValueDictionary[str, Update]()  # by anything, such as an engine
        self._versions = LRUCache[Order, Version](KNOWN_VERSIONS)
        self._sharing = threading.Lock()
        self._shared: dict[int, tuple[Difference, BinaryIO]] = {}
        self._listener: socket.socket | None = None

    def __enter__(self) -> Self:
        """A node that cannot have the socket runs without one."""
        try:
            address = wire.address_of(self._state_dir.expanduser())
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(address)
        except (OSError, NodeError) as error:
            log.warning("no process can attach to this node: %s", error)
            return self
        listener.listen(socket.SOMAXCONN)
        self._listener = listener
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        listener, self._listener = self._listener, None
        if listener:
            with listener, contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)

    @property
    def readers(self) -> list[Reader]:
        with self._changed:
            return list(self._readers.values())

    def arrived(self, update: Update) -> None:
        with self._changed:
            self._latest = self._held[update.hash] = update
            self._serial += 1
            self._versions[update._local.version.order] = update._local.version
            self._changed.notify_all()
        with self._sharing:
            self._shared = {k: v for k, v in self._shared.items() if k in map(id, update._trail)}

    def _accept(self, listener: socket.socket) -> None:
        while self._listener:
            try:
                channel = wire.Channel(listener.accept()[0])
            except OSError:  # it has been closed, or there are no descriptors just now
                time.sleep(LOOK_S)
                continue
            threading.Thread(target=self._serve, args=[channel], daemon=True).start()
            del channel

    def _serve(self, channel: wire.Channel) -> None:
        with contextlib.suppress(OSError, msgspec.DecodeError, ClosedError, CancelledError):
            if channel.peer_user in (os.geteuid(), 0):
                self._answer_all(channel)
        channel.hang_up()
        with self._changed:
            was_reader = self._readers.pop(channel, None)
        if was_reader:
            self._on_change()

    def _answer_all(self, channel: wire.Channel) -> None:
        update: Update | None = None
        buffer: mmap.mmap | None = None
        while True:
            request, _ = channel.receive(wire.Request, wire.MAX_REQUEST_BYTES)
            try:
                if isinstance(request, wire.State):
                    self._heard(channel, request)
                elif isinstance(request, wire.Wait):
                    update, serial = self._find(channel, request)
                    channel.send(wire.Found(update._local.version.order, serial))
                elif isinstance(request, wire.Open) and update:
                    buffer = self._offer(channel, update, request)
                elif isinstance(request, wire.Read) and update and buffer:
                    with update._local.borrow(update._local.layout.blocks[request.index]) as data:
                        buffer[: len(data)] = data.data
                    channel.send(wire.Done())
                else:
                    return
            except (ClosedError, ConnectionError):
                raise
            except (NodeError, CodecError, OSError, IndexError) as error:
                channel.send(wire.Failed(str(error), type(error).__name__))

    def _heard(self, channel: wire.Channel, state: wire.State) -> None:
        with self._changed:
            last = self._readers.get(channel)
            serving = self._versions.get(state.serving) if state.serving else None
            is_same = last is not None and (last.serving is None) == (serving is None)
            since = last.since if last and is_same else time.time()
            self._readers[channel] = Reader(state, serving, since)
        if last is None:
            self._subscriber._keep_changes(lambda: {h for r in self.readers for h in r.state.using})
        self._on_change()
        if last is None:
            channel.send(wire.Done())

    def _find(self, channel: wire.Channel, request: wire.Wait) -> tuple[Update, int]:
        if (after := request.after) is not None:
            while not channel.is_readable():
                with self._changed:
                    # The subscriber has no latest while its stored copy is damaged.
                    if self._changed.wait_for(
                        lambda: self._serial > after and self._subscriber.latest, LOOK_S
                    ):
                        assert self._latest
                        return self._latest, self._serial
            raise ConnectionResetError
        wanted = Wanted(request.step, request.max_lag, request.hash)
        is_exact = wanted.step is None and wanted.max_lag is None
        if is_exact and (held := self._held.get(wanted.hash or "")):
            return held, 0
        future = self._subscriber._wait(wanted, request.timeout_s)
        while not wait([future], LOOK_S).done:
            if channel.is_readable():
                future.cancel()
                raise ConnectionResetError
        return future.result(), 0

    def _offer(self, channel: wire.Channel, update: Update, request: wire.Open) -> mmap.mmap:
        local, trail = update._local, list(update._trail)
        while len(trail) > 1 and trail[0].base not in request.using:
            del trail[0]
        with self._sharing:
            for difference in trail:
                if id(difference) not in self._shared:
                    file = differences.share(difference, local.layout)
                    self._shared[id(difference)] = difference, file
            files = [self._shared[id(difference)][1] for difference in trail]
        with self._changed:
            self._versions[local.version.order] = local.version
        listing = digest(msgspec.msgpack.encode(local.listing.entries))
        offer = wire.Offer(
            local.version.encoded,
            local.version.signed_head,
            local.table.encoded,
            listing,
            None if listing == request.listing else local.listing.contents,
            str(Path(*local.folder.parts[-2:])) if local.folder else None,
            [difference.base for difference in trail],
        )
        with os.fdopen(os.memfd_create("pulsecast-block"), "wb") as room:
            room.truncate(BLOCK_BYTES)
            buffer = mmap.mmap(room.fileno(), 0)
            channel.send(offer, [file.fileno() for file in (room, *files)])
        return buffer
