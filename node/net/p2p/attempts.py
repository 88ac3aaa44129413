"""The recent attempts to punch a hole to each peer, which decide how the next one may go."""

import trio

from pulsecast.protocol.wire.identity import PeerId

TURN_S = 8.0  # longer than a punch, and shorter than the wait before a peer is called again
SPOILT_S = 150.0  # a Linux NAT keeps an unanswered SYN for 120 s from its last repeat


class Attempts:
    """Use it on the trio thread."""

    def __init__(self, me: PeerId) -> None:
        self._me = me
        self._last: dict[PeerId, tuple[bool, float]] = {}  # whether we called, and when

    def begin(self, peer: PeerId, is_caller: bool) -> None:
        """Raises ConnectionError if this call has crossed one that is ahead of it.

        A punch connects to whichever socket the far end has open, so with two calls both ends could
        take the same part in the handshake. One end alone can choose without a race: the lower id.
        """
        now = trio.current_time()
        self._last = {p: last for p, last in self._last.items() if now - last[1] < SPOILT_S}
        was_caller, at = self._last.get(peer, (is_caller, now))
        if self._me < peer and was_caller != is_caller and now - at < TURN_S:
            raise ConnectionError("a call the other way is ahead of this one")
        self._last[peer] = is_caller, now

    def is_retry(self, peer: PeerId) -> bool:
        """If so, a NAT may take a punch between the same ports for a fault in the last one."""
        return peer in self._last and trio.current_time() - self._last[peer][1] < SPOILT_S
