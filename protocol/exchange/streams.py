"""Following a patch that is still being encoded: its segments, and the frames that they locate.

Until its manifest comes, a stream stands in the rest of the core as a *provisional* version, whose
id is the stream's name and whose pieces grow. It is never in the history, so it cannot be applied.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate

import msgspec

from pulsecast.protocol import masks
from pulsecast.protocol.actions import DecodeAhead, Forget, FrameRun
from pulsecast.protocol.context import Context, Neighbour
from pulsecast.protocol.exchange.frame_map import FrameMap
from pulsecast.protocol.exchange.patches import Patches
from pulsecast.protocol.history import NO_ORDER, History
from pulsecast.protocol.wire.messages import NextSegment, Piece
from pulsecast.protocol.wire.records import PIECE_HASH_BYTES, Manifest, Version
from pulsecast.protocol.wire.segments import Segment, StreamHeader

EXPIRY_S = 120.0  # without a segment; the manifest, should it come after all, still finds peers
MAX_EARLY_PIECES = 64  # that overtook their segment or manifest, on another connection
REMEMBERED_NAMES = 8  # of finished streams, for messages that were on their way


@dataclass(eq=False)
class _Stream:
    """One stream, as far as its segments have come."""

    header: StreamHeader
    version: Version  # provisional, until the manifest has come
    heard_at: float = 0.0
    segments: int = 0
    sizes: list[int] = field(default_factory=list)  # of each block's frame
    bounds: list[int] = field(default_factory=list)  # where each begins, and the last ends
    pieces_seen: int = 0  # a mask

    @property
    def is_provisional(self) -> bool:
        return self.version.is_provisional

    def has_frame(self, block: int) -> bool:
        start, end = self.bounds[block : block + 2]
        first, last = start // self.header.piece_bytes, (end - 1) // self.header.piece_bytes
        is_near = last < self.pieces_seen.bit_length()
        return is_near and not ~self.pieces_seen >> first & (2 << max(last - first, 0)) - 1


class Streams:
    """The part of the core that knows the latest stream."""

    def __init__(self, context: Context, history: History, patches: Patches) -> None:
        self.context = context
        self.early: deque[tuple[Neighbour, Piece]] = deque(maxlen=MAX_EARLY_PIECES)
        self.real_names: dict[bytes, bytes] = {}  # of streams whose manifests have come
        self._history, self._patches = history, patches
        self._stream: _Stream | None = None
        self._rank = (0, 0, 0)

    @property
    def provisional(self) -> Version | None:
        return self._stream.version if self._stream and self._stream.is_provisional else None

    def add(self, signed: bytes, sender: Neighbour | None) -> Version | None:
        """Take a segment, and pass it on. If it was the next, returns the version as it now is."""
        context, head = self.context, self._history.head
        segment = Segment.verify(signed, context.publisher)
        header = segment.header
        is_news = header.rank > self._rank and header.rank[:2] > (head.order if head else NO_ORDER)
        if segment.number == 0 and is_news:
            self.drop()
            self._stream, self._rank = _Stream(header, _provisional(header)), header.rank
            self._patches.place_frames(self._stream.version, FrameMap(self._stream.bounds))
        stream = self._stream
        is_next = stream and stream.header == header and stream.segments == segment.number
        if not (stream and is_next and stream.is_provisional):
            return None
        stream.version = _extended(stream.version, segment.piece_hashes)
        stream.segments, stream.heard_at = stream.segments + 1, context.now
        stream.sizes += segment.frame_sizes
        stream.bounds[-1:] = accumulate(segment.frame_sizes, initial=segment.offset)
        self._patches.extend(stream.version.id, stream.version)
        for neighbour in context.neighbours.values():
            has_it = neighbour is sender or neighbour.is_origin
            has_it |= sender is not None and (neighbour.is_fed_at_home or neighbour.is_abroad)
            if not has_it:
                context.send(neighbour, NextSegment(signed))
        return stream.version

    def finish(self, version: Version) -> None:
        """A manifest has come. What is known under its stream's name goes on under its own."""
        name, stream = version.manifest.stream, self._stream
        if name:
            self.real_names[name] = version.id
            if len(self.real_names) > REMEMBERED_NAMES:
                del self.real_names[next(iter(self.real_names))]
            for neighbour in self.context.neighbours.values():
                if mask := neighbour.pieces.pop(name, 0):
                    neighbour.note_pieces(version.id, mask)
        if stream and name and stream.version.id == name:
            stream.version = version
            self._patches.extend(name, version)
        elif stream and stream.version.order <= version.order:
            self.drop()

    def drop(self) -> None:
        if version := self.provisional:
            self._patches.downloads.pop(version.id, None)
            if not self.context.is_publisher:  # whose encoder may still want the bytes
                self.context.actions.append(Forget([version.id], []))
        self._stream = None

    def expire(self) -> bool:
        """Returns whether a stream was dropped. Only the publisher knows that it gave one up."""
        context, stream = self.context, self._stream
        is_waiting = stream is not None and stream.is_provisional and not context.is_publisher
        if is_waiting and stream and context.now - stream.heard_at > EXPIRY_S:
            self.drop()
            return True
        return False

    def decode_ahead(self) -> None:
        """Have the store decode each frame that has become whole, if it has their base."""
        stream, applied = self._stream, self._history.applied
        if not (stream and applied and applied.id == stream.header.previous):
            return
        download = self._patches.downloads.get(stream.version.id)
        if download is None or not stream.sizes:
            return
        size, bounds, spans = stream.header.piece_bytes, stream.bounds, list[list[int]]()
        for piece in masks.members(download.have & ~stream.pieces_seen):
            stream.pieces_seen |= 1 << piece
            first = max(bisect_right(bounds, piece * size) - 1, 0)
            end = min(bisect_left(bounds, (piece + 1) * size), len(stream.sizes))
            # Only the frames at its two ends can need other pieces too.
            first += first < end and not stream.has_frame(first)
            end -= first < end and not stream.has_frame(end - 1)
            if first < end and spans and spans[-1][1] == first:
                spans[-1][1] = end
            elif first < end:
                spans.append([first, end])
        if runs := [
            FrameRun(first, bounds[first], stream.sizes[first:end]) for first, end in spans
        ]:
            self.context.actions.append(DecodeAhead(stream.version, runs))


def _provisional(header: StreamHeader) -> Version:
    manifest = Manifest(
        *(header.epoch, header.sequence, 0, bytes(32), 0, bytes(32), 0, 0, ()),
        previous=header.previous,
        piece_bytes=header.piece_bytes,
    )
    return Version(header.name, (header.epoch, header.sequence), manifest, b"", b"")


def _extended(version: Version, piece_hashes: bytes) -> Version:
    hashes = version.manifest.piece_hashes + piece_hashes
    size = len(hashes) // PIECE_HASH_BYTES * version.manifest.piece_bytes
    manifest = msgspec.structs.replace(version.manifest, piece_hashes=hashes, patch_bytes=size)
    return Version(version.id, version.order, manifest, b"", b"")
