"""Messages as chunks on a byte stream, so that an urgent one can overtake a long one.

A chunk is a little-endian u32, `length << 3 | is_last << 2 | priority`, and then that many bytes.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from pulsecast.protocol.errors import PeerError
from pulsecast.protocol.wire.messages import MAX_MESSAGE_BYTES, Priority

HEADER_BYTES = 4
COPIED_BYTES = 64 << 10  # shorter runs are joined, so that they leave in one TLS record
BULK_BYTES = 256 << 10  # from which a thread saves the loop far more than it costs to wake
UPKEEP_BYTES = 512  # the Python objects around a waiting message, which dwarf a small one
_PRIORITIES = tuple(Priority)
_NOTHING = memoryview(b"")

Data: TypeAlias = bytes | bytearray | memoryview


class Queued(NamedTuple):
    parts: tuple[memoryview, ...]
    answers: bytes | None  # the tag of a model whose core wants to know when it has left
    ends_turn: bool  # what follows it is for the link's other connections


class Batch(NamedTuple):
    """Chunks to write, and the answers that they finish."""

    runs: list[Data]
    size_bytes: int
    finished: list[tuple[bytes, Priority]]


class Outbox:
    """Whole messages waiting for one of a link's connections."""

    def __init__(self) -> None:
        self.queues: list[deque[Queued]] = [deque() for _ in Priority]
        self.size_bytes = 0

    @property
    def memory_bytes(self) -> int:
        return self.size_bytes + UPKEEP_BYTES * sum(map(len, self.queues))

    def put(
        self,
        priority: Priority,
        parts: tuple[memoryview, ...],
        answers: bytes | None,
        ends_turn: bool = False,
    ) -> None:
        self.queues[priority].append(Queued(parts, answers, ends_turn))
        self.size_bytes += sum(map(len, parts))


class Chunker:
    """One connection's view of an outbox. A message that it has begun is its own to finish."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._begun: list[Queued | None] = [None for _ in Priority]

    def take(self, limit: int, first: Priority, last: Priority = Priority.BLOCK) -> Batch:
        """About `limit` bytes. Only messages with priorities from `first` to `last` are begun."""
        runs: list[Data] = []
        joined, size, finished = bytearray(), 0, []
        for priority, queue in zip(_PRIORITIES, self._outbox.queues, strict=True):
            while size < limit and (self._begun[priority] or (queue and first <= priority <= last)):
                (part, *later), answers, ends_turn = self._begun[priority] or queue.popleft()
                part, rest = part[: limit - size], part[limit - size :]
                left = (rest, *later) if len(rest) else tuple(later)
                self._begun[priority] = Queued(left, answers, ends_turn) if left else None
                joined += (len(part) << 3 | (not left) << 2 | priority).to_bytes(4, "little")
                if len(part) < COPIED_BYTES:
                    joined += part
                else:
                    runs, joined = [*runs, joined, part], bytearray()
                size += HEADER_BYTES + len(part)
                self._outbox.size_bytes -= len(part)
                if answers is not None and not left:
                    finished.append((answers, priority))
                if ends_turn and not left:
                    limit = size
        return Batch([*runs, joined], size, finished)


class Reassembler:
    """Puts chunks back together. No message may pass its limit, so memory is bounded."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit  # stricter than the usual ones, until the peer has proved itself
        self._header = bytearray()
        self._left = self._tag = 0
        self._buffers = [_NOTHING for _ in Priority]
        self._filled = [0 for _ in Priority]

    @property
    def in_bulk(self) -> bool:
        return bool(self._filled[Priority.PIECE] or self._filled[Priority.BLOCK])

    def feed(self, data: Data) -> Iterator[memoryview]:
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
            self.room[: len(part)] = part
            if message := self.took(len(part)):
                yield message

    @property
    def room(self) -> memoryview:
        """Where the rest of the chunk that has begun belongs. Call `took` after writing there."""
        start = self._filled[self._tag & 3]
        return self._buffers[self._tag & 3][start : start + self._left]

    def took(self, size: int) -> memoryview | None:
        """The message, if that has ended one."""
        priority = self._tag & 3
        self._filled[priority] += size
        self._left -= size
        if self._left or not self._tag & 4:
            return None
        message = self._buffers[priority][: self._filled[priority]]
        self._buffers[priority], self._filled[priority] = _NOTHING, 0
        return message

    def _begin(self, header: int) -> None:
        self._header.clear()
        self._left, self._tag, priority = header >> 3, header & 7, header & 3
        if priority >= len(Priority) or not self._left:
            raise PeerError("sent a malformed chunk")
        limit = self.limit or MAX_MESSAGE_BYTES[_PRIORITIES[priority]]
        filled = self._filled[priority]
        if (needed := filled + self._left) > limit:
            raise PeerError(f"sent a message over the limit of {limit:,} bytes")
        if needed > len(self._buffers[priority]):
            # Blocks are nearly all of the largest size, and growing to it would copy them again.
            ample = limit if priority == Priority.BLOCK else min(4 * needed, limit)
            size = needed if self._tag & 4 else ample
            buffer = (
                memoryview(bytearray(size))
                if size < COPIED_BYTES
                else np.empty(size, np.uint8).data
            )
            buffer[:filled] = self._buffers[priority][:filled]
            self._buffers[priority] = buffer


def single_chunk(data: bytearray) -> bytes:
    return (len(data) << 3 | 4).to_bytes(4, "little") + data
