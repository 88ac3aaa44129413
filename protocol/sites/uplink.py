"""Whether the origin's uplink suffices to send every site its copy.

From the origin, a full uplink of its own looks just like full links at every site: all pieces are
late. So it then has partners help, and keeps to whichever way brought the sites more.
"""

from dataclasses import dataclass, replace
from statistics import median_low

from pulsecast.protocol.sites.windows import JUDGING_TRIPS, SiteWindow

FEW_SITES = 4  # that it is taken to suffice for, until a patch has shown otherwise
# Shares of the rate that the sites get with partners.
PROMISING = 0.5  # if it sent that much meanwhile, it tries without them
MOST = 0.7  # with less, it gives that try up
NEARLY = 0.9  # with that for every site, it stays without them, since their traffic has a price
LATE_S = 0.08  # beyond a trip, which is more than the queue that a window aims for
THIN = 3.0  # times the rate of the middle site
KEPT_PATCHES = 32  # after which the other way may be tried again, since links change
ALIKE = 2.0  # patches whose sizes differ by more lose too unequal a share to slow start


@dataclass(frozen=True)
class _Trial:
    """How one patch went."""

    number: int
    size_bytes: int
    rates: list[float]  # each site's, in bytes a second, slowest first

    def bears_on(self, later: "_Trial") -> bool:
        is_alike = 1 / ALIKE < self.size_bytes / later.size_bytes < ALIKE
        is_recent = later.number - self.number < KEPT_PATCHES
        return is_alike and is_recent and len(self.rates) == len(later.rates)


class UplinkEstimate:
    """What a publisher has learnt of that. Its own site says nothing of the way to the others."""

    def __init__(self) -> None:
        self.holds = True
        self.is_thin = False  # it does not hold, and the origin is hardly faster than one site
        self._began_alone = True
        self._best_rate = self._needed_rate = 0.0  # in bytes a second, for all sites together
        self._patches = 0
        self._trials: dict[bool, _Trial] = {}  # the last of each way, by whether it was alone

    def begin(self, last: list[SiteWindow], sites: list[SiteWindow]) -> None:
        """`last` are the sites as the last patch left them."""
        count, was_cut_short = len(_abroad(sites)), self._began_alone and not self.holds
        self._note([site for site in _abroad(last) if site.have], was_cut_short)
        alone, helped = self._trials.get(True), self._trials.get(False)
        helped_rate = count * median_low(helped.rates) if helped else 0.0
        if alone and helped:
            pairs = zip(alone.rates, helped.rates, strict=True)
            self.holds = all(rate >= NEARLY * other for rate, other in pairs)
        elif helped:  # if partners came in late, they have yet to do their best
            self.holds = self._best_rate >= (NEARLY if was_cut_short else PROMISING) * helped_rate
        else:
            self.holds = alone is not None or count <= FEW_SITES
        self._began_alone, self._best_rate, self._needed_rate = self.holds, 0.0, MOST * helped_rate

    def review(self, sites: list[SiteWindow], now: float) -> None:
        if not (sites := _abroad(sites)):
            return
        spent_s, trip_s = now - sites[0].began_at, max(site.rtt_s for site in sites)
        sent = sum(site.direct.delivered * site.piece_bytes for site in sites)
        self._best_rate = max(self._best_rate, sent / max(spent_s - trip_s, 2 * trip_s, 0.01))
        is_short = spent_s > JUDGING_TRIPS * trip_s and self._best_rate < self._needed_rate
        if self.holds and (is_short or not self._needed_rate):
            self.holds = not all(_is_starved(site, now) for site in sites)
        self.is_thin = not self.holds and self._best_rate < THIN * median_low(s.rate for s in sites)

    def _note(self, last: list[SiteWindow], was_cut_short: bool) -> None:
        self._patches += 1
        if not last:
            return
        size_bytes = max(site.have.bit_count() * site.piece_bytes for site in last)
        trial = _Trial(self._patches, size_bytes, sorted(site.rate for site in last))
        self._trials = {way: old for way, old in self._trials.items() if old.bears_on(trial)}
        if not was_cut_short:
            self._trials[self.holds] = trial
        elif False in self._trials:
            self._trials[True] = replace(trial, rates=[self._best_rate / len(last)] * len(last))
        else:
            self._trials = {False: trial}


def _abroad(sites: list[SiteWindow]) -> list[SiteWindow]:
    return [site for site in sites if not site.is_home]


def _is_starved(site: SiteWindow, now: float) -> bool:
    direct = site.direct
    is_warm = direct.delivered > len(site.gateways)
    if is_warm and not any(map(site.is_free, site.gateways)):
        return True
    due_s = direct.trip_s + LATE_S + (0 if is_warm else direct.cold_s)
    return bool(direct.flights) and site.expected_s(direct, now) > due_s
