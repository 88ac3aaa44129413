"""Messages as chunks on a byte stream, so that an urgent one can overtake a long one.

A chunk is a little-endian u32, `length << 3 | is_last << 2 | priority`, and then that many bytes.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from pulsecast.protocol.errors import PeerError
from pulsecast.protocol.messages import MAX_MESSAGE_BYTES, Priority

HEADER_BYTES = 4


class Queued(NamedTuple):
    data: memoryview
    is_answer: bool  # to a `Serve` action, so the core wants to know when it has left


class Outbox:
    """Whole messages waiting for one of a link's connections."""

    def __init__(self) -> None:
        self.queues: list[deque[Queued]] = [deque() for _ in Priority]
        self.size_bytes = 0

    def put(self, priority: Priority, data: bytearray, is_answer: bool) -> None:
        self.queues[priority].append(Queued(memoryview(data), is_answer))
        self.size_bytes += len(data)


class Chunker:
    """One connection's view of an outbox. A message that it has begun is its own to finish."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._begun: list[Queued | None] = [None for _ in Priority]

    def take(self, limit: int, first: Priority) -> tuple[bytearray, list[Priority]]:
        """About `limit` bytes to write, and the answers that they finish."""
        chunks, finished = bytearray(), []
        for priority in Priority:
            queue = self._outbox.queues[priority] if priority >= first else None
            while len(chunks) < limit:
                message = self._begun[priority] or (queue.popleft() if queue else None)
                if message is None:
                    break
                part = message.data[: limit - len(chunks)]
                is_last = len(part) == len(message.data)
                chunks += (len(part) << 3 | is_last << 2 | priority).to_bytes(4, "little")
                chunks += part
                self._outbox.size_bytes -= len(part)
                rest = None if is_last else Queued(message.data[len(part) :], message.is_answer)
                self._begun[priority] = rest
                if is_last and message.is_answer:
                    finished.append(priority)
        return chunks, finished


class Joiner:
    """Puts chunks back together. No message may pass its limit, so memory is bounded."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit  # stricter than the usual ones, until the peer has proved itself
        self._header = bytearray()
        self._left = self._tag = 0
        self._partial = [bytearray() for _ in Priority]

    @property
    def in_bulk(self) -> bool:
        return bool(self._partial[Priority.PIECE] or self._partial[Priority.BLOCK])

    def feed(self, data: bytes | memoryview) -> Iterator[bytearray]:
        view = memoryview(data)
        while len(view):
            if not self._left:
                needed = HEADER_BYTES - len(self._header)
                self._header += view[:needed]
                view = view[needed:]
                if len(self._header) < HEADER_BYTES:
                    return
                self._begin(int.from_bytes(self._header, "little"))
            part, view = view[: self._left], view[self._left :]
            self._partial[self._tag & 3] += part
            self._left -= len(part)
            if not self._left and self._tag & 4:
                message, self._partial[self._tag & 3] = self._partial[self._tag & 3], bytearray()
                yield message

    def _begin(self, header: int) -> None:
        self._header.clear()
        self._left, self._tag = header >> 3, header & 7
        if self._tag & 3 >= len(Priority) or not self._left:
            raise PeerError("sent a malformed chunk")
        limit = self.limit or MAX_MESSAGE_BYTES[Priority(self._tag & 3)]
        if len(self._partial[self._tag & 3]) + self._left > limit:
            raise PeerError(f"sent a message over the limit of {limit:,} bytes")


def single_chunk(data: bytearray) -> bytes:
    return (len(data) << 3 | 4).to_bytes(4, "little") + data
