"""Limits on messages that are cheap to send and dear to handle."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from pulsecast.protocol.context import NEVER, Context, Neighbour
from pulsecast.protocol.errors import PeerError

Handler: TypeAlias = Callable[[Neighbour, Any], bool | None]

REQUESTS_PER_S = 200.0  # from one neighbour
REQUEST_BURST = 5000.0


@dataclass(slots=True)
class _Bucket:
    allowance: float = REQUEST_BURST
    filled_at: float = -NEVER


class RequestLimiter:
    """A token bucket for each neighbour, which handlers are wrapped in."""

    def __init__(self, context: Context) -> None:
        self._context, self._buckets = context, context.table(_Bucket)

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
            if self._buckets[neighbour].allowance < REQUEST_BURST / 2:
                return None
            self.charge(neighbour, cost)
            return handler(neighbour, message)

        return handle

    def charge(self, neighbour: Neighbour, cost: int) -> None:
        now, bucket = self._context.now, self._buckets[neighbour]
        earned = (now - bucket.filled_at) * REQUESTS_PER_S
        bucket.allowance = min(bucket.allowance + earned, REQUEST_BURST) - cost
        bucket.filled_at = now
        if bucket.allowance < 0:
            raise PeerError("sent a flood of requests")
