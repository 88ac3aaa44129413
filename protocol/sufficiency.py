"""Whether the origin's uplink suffices to send every site its copy.

From the origin, a full uplink of its own looks just like full links at every site: all pieces are
late. So it then has partners help, and sees afterwards whether that brought the sites any more.
"""

from statistics import median_low

from pulsecast.protocol.fed_site import FedSite

FEW_SITES = 4  # that it is taken to suffice for, until a patch has shown otherwise
MOST = 0.7  # of the rate at which sites took the last patch
LATE_S = 0.08  # beyond a trip, which is more than the queue that a window aims for
THIN = 3.0  # times the rate of the middle site
JUDGING_TRIPS = 8.0  # before which a rate says more of slow start than of the uplink


class Sufficiency:
    """What a publisher has learnt of that. Rates are in bytes a second, for all sites together."""

    def __init__(self) -> None:
        self.holds = True
        self.is_thin = False  # it does not hold, and the origin is hardly faster than one site
        self._best_rate = self._needed_rate = 0.0

    def begin(self, last: list[FedSite], sites: int) -> None:
        """`last` are the sites as the last patch left them."""
        rates = [site.rate for site in last if site.held]
        self._needed_rate = MOST * sites * median_low(rates) if rates else 0.0
        self.holds = self._best_rate >= self._needed_rate if rates else sites <= FEW_SITES
        self._best_rate = 0.0

    def review(self, sites: list[FedSite], now: float) -> None:
        spent_s, trip_s = now - sites[0].began_at, max(site.rtt_s for site in sites)
        sent = sum(site.direct.delivered * site.piece_bytes for site in sites)
        self._best_rate = max(self._best_rate, sent / max(spent_s - trip_s, 2 * trip_s, 0.01))
        is_short = spent_s > JUDGING_TRIPS * trip_s and self._best_rate < self._needed_rate
        if self.holds and (is_short or not self._needed_rate):
            self.holds = not all(_is_starved(site, now) for site in sites)
        self.is_thin = not self.holds and self._best_rate < THIN * median_low(s.rate for s in sites)


def _is_starved(site: FedSite, now: float) -> bool:
    direct = site.direct
    is_warm = direct.delivered > len(site.gateways)
    if is_warm and not any(map(site.is_free, site.gateways)):
        return True
    due_s = direct.trip_s + LATE_S + (0 if is_warm else direct.cold_s)
    return bool(direct.flights) and site.expected_s(direct, now) > due_s
