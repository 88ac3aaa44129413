"""Which mate is sent a piece next.

A piece that has seldom been sent makes the most new sources. But a mate that has fallen behind asks
only for common ones, and a downlink no wider than the origin's uplink never makes up for a wait.
"""

from collections import Counter

from pulsecast.protocol.context import Neighbour
from pulsecast.protocol.wire.identity import PeerId

RARE_SENDS = 3  # after which a piece has sources enough; in simulation, 2 does nearly as well
GIVEN_WEIGHT = 3  # or a mate that hides what it holds could take the whole uplink
MAX_COUNTED = 4096  # pieces; several patches' worth


class MateOrder:
    """What this node has sent its mates."""

    def __init__(self) -> None:
        self._sent = Counter[tuple[bytes, int]]()
        self._given = Counter[tuple[bytes, PeerId]]()

    def place(self, mate: Neighbour, patch: bytes, index: int) -> int:
        """The least goes first: a rare piece, and then the mate that holds the fewest.

        That mate has no favour among rare pieces, since it may be as slow to pass them on.
        """
        if (sent := self._sent[patch, index]) < RARE_SENDS:
            return sent
        pieces = mate.pieces.get(patch, 0).bit_count()
        return RARE_SENDS + pieces + GIVEN_WEIGHT * self._given[patch, mate.id]

    def taken(self, mate: Neighbour, patch: bytes, index: int) -> None:
        if len(self._sent) + len(self._given) > MAX_COUNTED:
            self._sent.clear()
            self._given.clear()
        self._sent[patch, index] += 1
        self._given[patch, mate.id] += 1
