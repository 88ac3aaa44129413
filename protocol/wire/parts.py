"""A piece that is spread over all of a wide link's connections.

An idle TCP connection may send only ten packets in its first round trip, so a whole piece would
take four. Spread out, it takes two, and no piece is left crawling in on the slowest connection.
"""

from msgspec.structs import replace

from pulsecast.protocol.errors import PeerError
from pulsecast.protocol.wire.messages import PiecePart

# All but one carry bulk, and 16 such links fill 200 Mbit/s two round trips into slow start.
WIDE_CONNECTIONS = 7
LEAST_BYTES = 14_000  # about those ten packets
MAX_WAITING_BYTES = 32 << 20  # for their other parts; past this, the oldest piece is lost
UPKEEP_BYTES = 512  # counted for each part besides its own


def lanes(connections: int) -> int:
    """Those for bulk. A wide link keeps its first clear, since requests must not wait."""
    return connections - (connections == WIDE_CONNECTIONS)


def count(size_bytes: int, connections: int) -> int:
    return max(min(connections, size_bytes // LEAST_BYTES), 1)


def split(number: int, message: bytearray, connections: int) -> list[PiecePart]:
    """`number` tells this message from the others on its link."""
    size, parts, view = len(message), count(len(message), connections), memoryview(message)
    return [
        PiecePart(number, index, parts, view[size * index // parts : size * (index + 1) // parts])
        for index in range(parts)
    ]


class PieceJoiner:
    """Puts one link's parts back together, in whatever order they come."""

    def __init__(self) -> None:
        self._waiting: dict[int, dict[int, PiecePart]] = {}
        self._size_bytes = 0

    def add(self, part: PiecePart) -> bytes | None:
        """Returns the message that it completes."""
        found = self._waiting.setdefault(part.number, {})
        first = next(iter(found.values()), part)
        if part.index >= part.count or part.index in found or part.count != first.count:
            raise PeerError("sent parts that do not fit together")
        # A view would keep the whole of a message that may be far larger.
        found[part.index] = replace(part, data=memoryview(bytes(part.data)))
        self._size_bytes += UPKEEP_BYTES + len(part.data)
        if len(found) == part.count:
            self._forget(part.number)
            return b"".join(found[index].data for index in range(part.count))
        while self._size_bytes > MAX_WAITING_BYTES:
            self._forget(next(iter(self._waiting)))
        return None

    def _forget(self, number: int) -> None:
        self._size_bytes -= sum(
            UPKEEP_BYTES + len(p.data) for p in self._waiting.pop(number).values()
        )
