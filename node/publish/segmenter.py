"""Cutting a patch into pieces as it is written, and signing segments so that they can leave."""

from collections.abc import Callable
from typing import TypeAlias

from pulsecast.codec.patch.container import START_BYTES
from pulsecast.protocol.wire import records
from pulsecast.protocol.wire.identity import Key
from pulsecast.protocol.wire.segments import Segment, StreamHeader

# Each is a message on every link of the swarm, and what follows the last one is not overlapped.
SEGMENTS_PER_PATCH = 24
MAX_SEGMENT_ITEMS = 32_768  # pieces and frames, which keeps a segment within its size
OUTGROWN = 4  # times the pieces that a patch of its size should have

# Given a signed segment, the stream's name and its new pieces by index; or None, to abandon it.
Announce: TypeAlias = Callable[[tuple[bytes, bytes, dict[int, bytes]] | None], None]


class Segmenter:
    """One patch's stream. Use it on the thread that writes the patch."""

    def __init__(
        self, header: StreamHeader, expected_bytes: int, key: Key, announce: Announce
    ) -> None:
        self.header, self.is_abandoned = header, False
        self._key, self._announce, self._expected_bytes = key, announce, expected_bytes
        self._batch = max(expected_bytes // header.piece_bytes // SEGMENTS_PER_PATCH, 1)
        self._hashes: list[bytes] = []
        self._unsent: dict[int, bytes] = {}
        self._rest = bytearray()
        self._segments, self._offset = 0, START_BYTES
        self._frame_sizes: list[int] = []

    def wrote(self, data: bytes) -> None:
        """More of the patch has been stored."""
        size = self.header.piece_bytes
        view = memoryview(b"" if self.is_abandoned else data)
        while len(self._rest) + len(view) >= size:
            wanted = size - len(self._rest)
            self._unsent[len(self._hashes)] = piece = b"".join([self._rest, view[:wanted]])
            self._hashes.append(records.piece_hash(piece))
            self._rest, view = bytearray(), view[wanted:]
        self._rest += view

    def framed(self, sizes: list[int]) -> None:
        """The next blocks are done, each with a frame of this size or none of its own."""
        if self.is_abandoned:
            return
        self._frame_sizes += sizes
        count, size = len(self._hashes), self.header.piece_bytes
        if (
            count > records.PIECES_PER_PATCH[1]
            and count * size > OUTGROWN * self._expected_bytes
            and records.piece_bytes_for(count * size) > OUTGROWN * size
        ):
            self.abandon()
        elif len(self._unsent) >= self._batch or len(self._frame_sizes) >= MAX_SEGMENT_ITEMS:
            self._sign()

    def finish(self) -> bytes | None:
        """All piece hashes, or None if no stream has gone out that the manifest should name."""
        if self.is_abandoned or not self._segments:
            return None
        self._sign()
        last = records.piece_hash(bytes(self._rest)) if self._rest else b""
        return b"".join(self._hashes) + last

    def abandon(self) -> None:
        if self._segments and not self.is_abandoned:
            self._announce(None)
        self.is_abandoned = True

    def _sign(self) -> None:
        hashes = b"".join(self._hashes[index] for index in self._unsent)
        segment = Segment(self.header, self._segments, hashes, self._offset, self._frame_sizes)
        self._announce((segment.sign(self._key), self.header.name, self._unsent))
        self._segments, self._offset = self._segments + 1, self._offset + sum(self._frame_sizes)
        self._unsent, self._frame_sizes = {}, []
