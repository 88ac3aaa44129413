"""Whether the origin feeds each site a copy of its own, or sends one copy for sites to trade.

From the origin, a full uplink of its own looks just like full links at every site. So it times
trading, and feeds for as long as that promises to be quicker.
"""

from bisect import bisect_left

from pulsecast.protocol.context import Context, Neighbour
from pulsecast.protocol.records import Version

RATE_TRIPS = 2.0  # over which a rate is taken
SPEEDING_UP = 1.5  # from one such span to the next; in slow start it is about 4
# Until trading has been timed: its round trips on cold connections, and its bytes a second.
TRADING_TRIPS, TRADING_RATE = 14.0, 25e6
SLACK = 1.25  # a rate that was seen is the least that the uplink can do
RETRY_EVERY = 32  # patches; a try that fails costs those first round trips


class FeedingChoice:
    """The part of a publisher's core that learns, from patch to patch, which way is quicker."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._traded: tuple[float, int] | None = None  # how long that last took, and for what size
        self._skips: int | None = None  # patches until feeding is tried, whatever it promises
        self._is_trading = False
        self._sites: dict[Neighbour, str] = {}  # by gateway
        self._finished_s: dict[str, float | None] = {}  # by site
        self._began_at = self._trip_s = 0.0
        self._times_s: list[float] = []  # at which pieces were confirmed, by any site
        self._best_rate = 0.0  # bytes a second, from the start of the last patch
        self._patch_bytes = 0
        self._version: Version | None = None

    def begin(
        self, version: Version, sites: dict[Neighbour, str], trip_s: float, has_mates: bool
    ) -> bool:
        """`trip_s` is the longest. Mates could send for the origin, so with any it trades first."""
        if self._skips is None and sites:
            self._skips = int(has_mates)
        self._sites, self._finished_s = sites, dict.fromkeys(sites.values())
        self._began_at, self._trip_s = self.context.now, trip_s
        self.note(version)
        feeding_bytes = len(self._finished_s) * self._patch_bytes
        is_promising = feeding_bytes <= SLACK * self._best_rate * self._trading_s()
        self._is_trading = not sites or (bool(self._skips) and not is_promising)
        self._skips, self._times_s, self._best_rate = self._skips and self._skips - 1, [], 0.0
        return not self._is_trading

    def note(self, version: Version) -> None:
        """A stream's size is not known until it ends, so until then it is taken as the last's."""
        self._version = version
        self._patch_bytes = max(
            version.manifest.patch_bytes, self._patch_bytes * version.is_provisional
        )

    def delivered(self, piece_bytes: int) -> None:
        """A site has confirmed a piece that the origin sent it."""
        self._times_s.append(spent_s := self.context.now - self._began_at)
        sending_s = max(spent_s - self._trip_s, RATE_TRIPS * self._trip_s, 0.01)
        self._best_rate = max(self._best_rate, len(self._times_s) * piece_bytes / sending_s)

    def goes_on(self, owed: int) -> bool:
        """`owed` counts pieces, over all sites."""
        spent_s, span_s = self.context.now - self._began_at, RATE_TRIPS * self._trip_s
        is_early = spent_s <= max(2 * span_s, self._trading_s() / 4 if self._traded else 0)
        if len(self._finished_s) < 2 or is_early:
            return True
        first, second = (bisect_left(self._times_s, spent_s - n * span_s) for n in (2, 1))
        earlier, lately = second - first, len(self._times_s) - second
        rate = max(lately / max(span_s, 0.01), len(self._times_s) / (spent_s - self._trip_s))
        if lately > SPEEDING_UP * earlier or owed <= rate * self._trading_s():
            return True
        self._skips, self._is_trading = RETRY_EVERY, True
        return False

    def _trading_s(self) -> float:
        if self._traded:
            return self._traded[0] * (1 + self._patch_bytes / self._traded[1]) / 2
        return TRADING_TRIPS * self._trip_s + self._patch_bytes / TRADING_RATE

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
