"""Whether the origin feeds each site a copy of its own, or sends one copy for sites to trade.

From the origin, a full uplink of its own looks just like full links at every site. So it times
trading, and feeds for as long as that promises to be quicker.
"""

from collections import deque

from pulsecast.protocol.context import Context, Neighbour
from pulsecast.protocol.records import Version

RATE_TRIPS = 2.0  # over which a rate is taken, from the first piece that is confirmed
JUDGING_TRIPS = 6.0  # by which slow start has let some through, unless the uplink is thin
# Until trading has been timed: its round trips on cold connections, and its bytes a second.
TRADING_TRIPS, TRADING_RATE = 14.0, 25e6
HOPE = 4  # a try that missed by no more than this factor is worth making again soon
RETRY_EVERY = 16  # patches; a try that fails costs those first round trips


class FeedingChoice:
    """The part of a publisher's core that learns, from patch to patch, which way is quicker."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._traded: tuple[float, int] | None = None  # how long that last took, and for what size
        self._skips: int | None = None  # patches until feeding is next tried
        self._is_trading = False
        self._sites: dict[Neighbour, str] = {}  # by gateway
        self._finished_s: dict[str, float | None] = {}  # by site
        self._began_at = self._trip_s = self._rate = 0.0
        self._counts: deque[tuple[float, int]] = deque()  # when, and the pieces confirmed by then
        self._patch_bytes = 0
        self._version: Version | None = None

    def begin(
        self, version: Version, sites: dict[Neighbour, str], trip_s: float, has_mates: bool
    ) -> bool:
        """`trip_s` is the longest. Mates could send for the origin, so with any it trades first."""
        if self._skips is None and sites:
            self._skips = int(has_mates)
        self._is_trading = bool(self._skips) or not sites
        self._skips = self._skips and self._skips - 1
        self._sites, self._finished_s = sites, dict.fromkeys(sites.values())
        self._began_at, self._rate, self._counts = self.context.now, 0.0, deque([(0.0, 0)])
        self._trip_s = trip_s
        self.note(version)
        return not self._is_trading

    def note(self, version: Version) -> None:
        """A stream's size is not known until it ends, so until then it is taken as the last's."""
        self._version = version
        self._patch_bytes = max(
            version.manifest.patch_bytes, self._patch_bytes * version.is_provisional
        )

    def goes_on(self, confirmed: int, owed: int) -> bool:
        """`confirmed` and `owed` count pieces, over all sites."""
        spent_s, counts = self.context.now - self._began_at, self._counts
        counts.append((spent_s, confirmed))
        while len(counts) > 1 and counts[1][0] <= spent_s - RATE_TRIPS * self._trip_s:
            counts.popleft()
        is_measured = counts[0][1] > 0 or spent_s > JUDGING_TRIPS * self._trip_s
        if len(self._finished_s) < 2 or not is_measured:
            return True
        lately = (confirmed - counts[0][1]) / max(spent_s - counts[0][0], 0.01)
        self._rate = max(self._rate, lately)  # the best, since slow sites end alone
        trading_s = TRADING_TRIPS * self._trip_s + self._patch_bytes / TRADING_RATE
        if self._traded:
            trading_s = self._traded[0] * (1 + self._patch_bytes / self._traded[1]) / 2
        if owed <= self._rate * trading_s or (self._traded and spent_s < trading_s / 4):
            return True
        has_hope = owed <= HOPE * self._rate * trading_s
        if self._traded:
            self._skips = RETRY_EVERY * (1 if has_hope else 4)
        else:  # trading is about to be timed, and may prove slower than was assumed
            self._skips = 0 if len(self._finished_s) <= HOPE or has_hope else RETRY_EVERY
        self._is_trading = True
        return False

    def heard(self, gateway: Neighbour) -> None:
        """It has told of more pieces. Time the middle site, so that a slow one does not decide."""
        version, site, times = self._version, self._sites.get(gateway), self._finished_s
        if not (version and site and self._is_trading) or times[site] is not None:
            return
        lacking = (1 << version.manifest.pieces) - 1 & ~gateway.pieces.get(version.id, 0)
        if not lacking and not version.is_provisional:
            times[site] = self.context.now - self._began_at
            done = [seconds for seconds in times.values() if seconds is not None]
            if 2 * len(done) > len(times):
                self._traded, self._is_trading = (max(done), self._patch_bytes), False
