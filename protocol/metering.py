"""Limits on messages that are cheap to send and dear to handle."""

from collections.abc import Callable
from typing import Any, TypeAlias

from pulsecast.protocol.context import Context, Neighbour
from pulsecast.protocol.errors import PeerError

Handler: TypeAlias = Callable[[Neighbour, Any], bool | None]

REQUESTS_PER_S = 200.0  # from one neighbour
REQUEST_BURST = 5000.0


class Meter:
    """A token bucket for each neighbour, which handlers are wrapped in."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def strict(self, handler: Handler, cost: int) -> Handler:
        """For what a neighbour sends of its own accord: too much of it is its fault."""

        def handle(neighbour: Neighbour, message: Any) -> bool | None:
            self.charge(neighbour, cost)
            return handler(neighbour, message)

        return handle

    def lenient(self, handler: Handler, cost: int) -> Handler:
        """For what it passes on for others: too much is ignored, and leaves its own share alone."""

        def handle(neighbour: Neighbour, message: Any) -> bool | None:
            self.charge(neighbour, 0)
            if neighbour.allowance < REQUEST_BURST / 2:
                return None
            self.charge(neighbour, cost)
            return handler(neighbour, message)

        return handle

    def charge(self, neighbour: Neighbour, cost: int) -> None:
        now = self._context.now
        earned = (now - neighbour.allowance_at) * REQUESTS_PER_S
        neighbour.allowance = min(neighbour.allowance + earned, REQUEST_BURST) - cost
        neighbour.allowance_at = now
        if neighbour.allowance < 0:
            raise PeerError("sent a flood of requests")
