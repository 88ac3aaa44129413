"""A link to one neighbour: messages in and out over one or more connections."""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, NamedTuple, Protocol, TypeAlias

from pulsecast.node.net.framing import (
    BULK_BYTES,
    HEADER_BYTES,
    Chunker,
    Data,
    Outbox,
    Reassembler,
    single_chunk,
)
from pulsecast.node.net.instances import Instance
from pulsecast.node.net.lane import Lane
from pulsecast.node.net.traffic import Meter, RateLimiter
from pulsecast.protocol import events
from pulsecast.protocol.errors import PeerError
from pulsecast.protocol.wire import messages, parts
from pulsecast.protocol.wire.handshake import MAX_HELLO_BYTES
from pulsecast.protocol.wire.identity import PeerId
from pulsecast.protocol.wire.messages import Announce, Message, Piece, PiecePart, Priority
from pulsecast.protocol.wire.parts import WIDE_CONNECTIONS

MAX_OUTBOX_BYTES = 64 << 20  # past this, the peer is not reading
MODELS_OUTBOX_BYTES = 16 << 20  # more, for each further model that both ends follow
PROGRESS_S = 0.25  # how often the core hears that a long message is still arriving
SMALL_WRITE_BYTES = 32 << 10
QUICK_WRITE_S = 0.008
IDLE_S = 0.2  # after which a connection may have gone back to slow start
MAX_READ_BYTES = 5 << 20  # by a thread in one turn
ANNOUNCE_LEAD_S = 0.5
COMPRESSION_RATE = 120e6  # bytes per second, on the wire, that one core can keep up


class ByteStream(Protocol):
    """A libp2p stream, or a connection of the bulk lane."""

    lane: str
    write_bytes: int

    async def read(self) -> bytes | memoryview: ...
    async def write(self, *runs: Data) -> None: ...
    def close(self) -> None: ...


class HandshakeChannel:
    """A carrier during the handshake, when messages are few and small and taken in turn."""

    def __init__(self, carrier: ByteStream) -> None:
        self.carrier = carrier
        self.reassembler = Reassembler(MAX_HELLO_BYTES)
        self.unread: deque[memoryview] = deque()

    async def send(self, message: Message) -> None:
        await self.carrier.write(single_chunk(messages.encode(message)))

    async def receive(self, is_last: bool = False) -> Message:
        """Whatever follows the last message belongs to the link, and may be of any size."""
        self.reassembler.limit = None if is_last else MAX_HELLO_BYTES
        while not self.unread:
            if not (data := await self.carrier.read()):
                raise ConnectionError("the peer closed the connection")
            self.unread.extend(self.reassembler.feed(data))
        return messages.decode(self.unread.popleft())


class Tagged(NamedTuple):
    """An event for the model whose grant has this tag."""

    tag: bytes
    event: events.Event


Emit: TypeAlias = Callable[[events.Event | Tagged], None]


class LinkContext(NamedTuple):
    """What all of a node's links share."""

    emit: Emit
    on_closed: Callable[["Link", str], None]
    upload: RateLimiter
    download: RateLimiter


class Link:
    """The connections to one neighbour, with its queue of messages. Use it on the node's loop."""

    def __init__(
        self,
        peer: PeerId,
        instance: Instance,
        dialled: bool,
        via: PeerId | None,
        context: LinkContext,
    ) -> None:
        self.peer, self.instance, self.name, self.dialled = peer, instance, instance.name, dialled
        self.via = via  # the neighbour that relays it
        self.tags: tuple[bytes, ...] = ()  # of the models that the peer wants on it,
        self.told_tags: tuple[bytes, ...] = ()  # and that this node has said it does
        self.secret: bytes | None = None  # that the peer has shown it knows
        self.since = time.monotonic()
        self.sent, self.received = Meter(), Meter()
        self.carriers: list[ByteStream] = []
        self.closed = False
        self.is_wide = False  # it should have every connection that it may, however idle
        self.on_close = contextlib.ExitStack()
        self._context = context
        self._outbox = Outbox()
        self._wakers: list[asyncio.Event] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._announced_at = 0.0
        self._numbers, self._joiner = itertools.count(), parts.PieceJoiner()
        self._bulk_bytes = self._bulk_s = 0.0  # recent full writes, and the time that they took

    @property
    def outruns_compression(self) -> bool:
        """Whether this link has lately moved bulk faster than blocks can be compressed."""
        fast = self._bulk_bytes > self._bulk_s * COMPRESSION_RATE and self._bulk_bytes > 5 << 20
        return fast and self.carriers[0].lane == "tls"

    def attach(self, channel: HandshakeChannel) -> None:
        """Use one more connection. Only the first carries control messages, to keep their order."""
        if self.closed:
            channel.carrier.close()
            return
        self.carriers.append(channel.carrier)
        self.on_close.callback(channel.carrier.close)
        self._wakers.append(asyncio.Event())
        self.spawn(self._read(channel))
        self.spawn(self._write(channel.carrier, self._wakers[-1], len(self.carriers) == 1))

    def send(self, message: Message, answering: Priority | None = None, tag: bytes = b"") -> None:
        """With `answering`, a `Drained` event follows once the message has left."""
        if self.closed:
            return
        if isinstance(message, Announce) and message.manifest:
            self._announced_at = time.monotonic()
        priority, answers = (message.priority, None) if answering is None else (answering, tag)
        prefix = (memoryview(messages.TAGGED + tag),) if tag else ()
        ways = parts.lanes(len(self.carriers)) if self.is_wide else 1
        if isinstance(message, Piece) and parts.count(len(message.data), ways) > 1:
            for part in parts.split(next(self._numbers), messages.encode(message), ways):
                runs, is_last = messages.encode_in_parts(part), part.index == part.count - 1
                self._outbox.put(priority, prefix + runs, answers if is_last else None, True)
        else:
            self._outbox.put(priority, prefix + messages.encode_in_parts(message), answers)
        if (excess := self._outbox.memory_bytes - MAX_OUTBOX_BYTES) > 0 and (
            excess > MODELS_OUTBOX_BYTES * (len({*self.tags} & {*self.told_tags}) - 1)
        ):
            asyncio.get_running_loop().call_soon(self.close, "it does not read what it asks for")
        for waker in self._wakers[: 1 if priority is Priority.CONTROL else None]:
            waker.set()

    def widen(self) -> None:
        self.is_wide = True

    def close(self, reason: str) -> None:
        if not self.closed:
            self.closed = True
            for task in self._tasks:
                task.cancel()
            self.on_close.close()
            self._context.on_closed(self, reason)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, PeerError) and not self.closed:
            self._context.emit(events.Misbehaved(self.peer, str(error)))
        if error:
            self.close("the connection closed")
            if not isinstance(error, PeerError | OSError):
                raise error

    async def _read(self, channel: HandshakeChannel) -> None:
        reassembler, download, reported_at = channel.reassembler, self._context.download, 0.0
        reassembler.limit, carrier = None, channel.carrier
        while channel.unread:
            self._deliver(*messages.untagged(channel.unread.popleft()))

        async def count(size: int) -> None:
            nonlocal reported_at
            self.received.add(size)
            await download.spend(size)
            if reassembler.in_bulk and time.monotonic() - reported_at > PROGRESS_S:
                reported_at = time.monotonic()
                self._context.emit(events.Receiving(self.peer))

        while data := await carrier.read():
            portion = download.portion(len(data))
            for start in range(0, len(data), portion):
                await count(len(part := data[start : start + portion]))
                self._deliver_all(map(messages.untagged, reassembler.feed(part)))
            # Only a fast link's chunks are so large. A thread takes over for as long as bulk comes.
            is_bulk = len(reassembler.room) >= BULK_BYTES and download.limit is None
            while is_bulk and isinstance(carrier, Lane):
                size, found = await asyncio.to_thread(_read_bulk, carrier, reassembler)
                await count(size)
                self._deliver_all(found)
                found.clear()
                is_bulk = size >= BULK_BYTES
        raise ConnectionError

    def _deliver_all(self, found: Iterable[tuple[bytes, Message]]) -> None:
        """Apart from `_read`, whose variables would keep a block for as long as a link is idle."""
        for tag, message in found:
            self._deliver(tag, message)

    def _deliver(self, tag: bytes, message: Message) -> None:
        if isinstance(message, PiecePart):
            if (whole := self._joiner.add(message)) is None:
                return
            if not isinstance(message := messages.decode(whole), Piece):
                raise PeerError("sent parts of something other than a piece")
        if not self.closed:
            self._context.emit(Tagged(tag, events.Received(self.peer, message)))

    async def _write(self, carrier: ByteStream, waker: asyncio.Event, is_first: bool) -> None:
        chunker, upload, size = Chunker(self._outbox), self._context.upload, SMALL_WRITE_BYTES
        while True:
            first = Priority.CONTROL
            if not is_first:  # only a wide link's peer keeps a piece that overtakes its manifest
                fresh = time.monotonic() - self._announced_at < ANNOUNCE_LEAD_S
                first = Priority.BLOCK if fresh and not self.is_wide else Priority.PIECE
            is_clear = is_first and self.is_wide and len(self.carriers) == WIDE_CONNECTIONS
            last = Priority.CONTROL if is_clear else Priority.BLOCK
            runs, taken, finished = chunker.take(upload.portion(size), first, last)
            if not taken:
                waker.clear()
                idle_at = time.monotonic()
                await waker.wait()
                size = SMALL_WRITE_BYTES if time.monotonic() - idle_at > IDLE_S else size
                continue
            started_at = time.monotonic()
            await carrier.write(*runs)
            # Large writes save CPU; but on a slow link, urgent messages would wait behind them.
            if time.monotonic() - started_at > QUICK_WRITE_S:
                size = max(size // 2, SMALL_WRITE_BYTES)
            elif taken >= size:
                size = min(2 * size, carrier.write_bytes)
            self.sent.add(taken)
            await upload.spend(taken)
            if taken >= upload.portion(SMALL_WRITE_BYTES):
                fading = 1 - taken / (64 << 20)
                self._bulk_bytes = self._bulk_bytes * fading + taken
                self._bulk_s = self._bulk_s * fading + time.monotonic() - started_at
            for tag, priority in finished:
                self._context.emit(Tagged(tag, events.Drained(self.peer, priority)))
            if self._outbox.size_bytes:  # a fast link never blocks, and must not hog the loop
                await asyncio.sleep(0)


def _read_bulk(lane: Lane, reassembler: Reassembler) -> tuple[int, list[tuple[bytes, Message]]]:
    """On a thread: read on until a long message is whole, or the sender pauses."""
    total, header, found = 0, memoryview(bytearray(HEADER_BYTES)), list[tuple[bytes, Message]]()
    while total < MAX_READ_BYTES:
        room = reassembler.room
        if not (size := lane.read_into(room or header, may_wait=not found)):
            break
        total += size
        whole = [reassembler.took(size)] if room else reassembler.feed(header[:size])
        for data in filter(None, whole):
            found.append(messages.untagged(data))
            if isinstance(message := found[-1][1], Piece):
                _ = message.hash  # which the core would otherwise work out on the loop
        if found and (total >= BULK_BYTES or len(found) > 32):
            break
    return total, found
