"""Counting bytes, and holding them to a rate."""

import asyncio
import math
import threading
import time

RATE_WINDOW_S = 2.0


class Meter:
    """A count of bytes, and their recent rate."""

    def __init__(self) -> None:
        self.total = 0
        self._recent, self._at = 0.0, time.monotonic()

    def add(self, size: int) -> None:
        now = time.monotonic()
        self.total += size
        self._recent = self._recent * math.exp((self._at - now) / RATE_WINDOW_S) + size
        self._at = now

    @property
    def rate(self) -> float:
        """Bytes per second, over the last few seconds."""
        return (
            self._recent * math.exp((self._at - time.monotonic()) / RATE_WINDOW_S) / RATE_WINDOW_S
        )


class RateLimiter(Meter):
    """All of a node's traffic in one direction, with an optional limit in bytes per second."""

    def __init__(self, limit: float | None) -> None:
        super().__init__()
        self.limit = limit
        self.is_open = asyncio.Event()  # cleared to hold all traffic, as while the disk is behind
        self.is_open.set()
        self._free_at = 0.0
        self._booking = threading.Lock()  # what is relayed is booked from libp2p's thread

    def portion(self, most: int) -> int:
        """How much to move at once: under a limit, little enough that links take short turns."""
        return most if self.limit is None else max(min(most, int(self.limit / 50)), 1024)

    def book(self, size: int) -> float:
        """Count bytes that have moved. Returns how many seconds to wait before moving more."""
        with self._booking:
            self.add(size)
            if self.limit is None:
                return 0.0
            now = time.monotonic()
            self._free_at = max(self._free_at, now - 0.05) + size / self.limit
            return max(self._free_at - now, 0.0)

    async def spend(self, size: int) -> None:
        if wait_s := self.book(size):
            await asyncio.sleep(wait_s)
        await self.is_open.wait()
