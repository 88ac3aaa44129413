"""The origin sending each site a copy of its own, through that site's gateways.

That takes one hop and no request, so it is the quickest way while the origin's uplink has room for
it. If that proves not to be so, the origin says so, and sites trade what it has sent once.

Many connections that overflow one queue end with very unequal windows, and the last pieces crawl
in on the slowest. So each site as a whole has a window, which follows the delay in its queue.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from pulsecast.protocol import masks, parts
from pulsecast.protocol.context import NEVER, WIDE_CONNECTIONS, Context, Neighbour
from pulsecast.protocol.features import PARTS
from pulsecast.protocol.feeding_choice import FeedingChoice
from pulsecast.protocol.messages import Coming
from pulsecast.protocol.records import Version
from pulsecast.protocol.sharing import FIRST_PATIENCE_S

FIRST_RATE = 25e6  # bytes a second that a site's link is taken to carry, until it shows otherwise
FIRST_QUEUE_S, FIRST_PIECES = 0.05, 56  # its first window is that long a queue, and no more pieces
LEAST_BYTES = 256 << 10  # of a window; delay on a busy host can pass for a queue
AMPLE = 2.5  # times what the last patch needed, which is the most that a window starts at
SHORT_QUEUE_S, LONG_QUEUE_S = 0.02, 0.06  # routers commonly buffer 0.1
GROWTH, SHRINKAGE = 0.3, 0.4  # of a window, in pieces, for each that is confirmed
TRIPS_KEPT = 8  # a busy host or a lost packet delays some pieces, and only a queue delays all
SILENT_S = 0.25  # a live gateway tells of each piece that reaches its site, sooner than this
RACED_SHARE = 0.08  # of a patch, that may be sent to a site twice
COLD_TRIPS = 4.0  # that a piece takes on a connection that has been idle


@dataclass(slots=True, eq=False)
class _Flight:
    """One piece on its way to a gateway."""

    gateway: Neighbour
    index: int
    sent_at: float
    drained_at: float = NEVER


@dataclass(eq=False)
class _Site:
    """One site, as the origin sees it during one patch."""

    name: str
    gateways: list[Neighbour] = field(default_factory=list)
    rtt_s: float = 0.5
    covered: int = 0  # what it has, or is being sent
    held: int = 0
    raced: int = 0
    moved_at: float = 0.0  # when it last confirmed a piece
    longest_lull_s: float = 0.0
    news_at: dict[Neighbour, float] = field(default_factory=dict)  # the first since each last spoke
    flights: list[_Flight] = field(default_factory=list)
    trips_s: deque[float] = field(default_factory=lambda: deque(maxlen=TRIPS_KEPT))


class Feeding:
    """The part of a publisher's core that paces pieces to other sites' gateways."""

    def __init__(self, context: Context, send: Callable[[Neighbour, int], None]) -> None:
        self.context = context
        self.is_on = False
        self.choice = FeedingChoice(context)
        self._send = send
        self._sites: dict[Neighbour, _Site] = {}
        self._window_bytes: dict[str, float] = {}  # these outlast a patch
        self._began_at, self._piece_bytes = 0.0, 1

    def begin(self, gateways: list[Neighbour], version: Version, has_mates: bool) -> None:
        for site in self._distinct():
            self._narrow(site)
        named: dict[str, _Site] = {}
        self._sites, self._piece_bytes = {}, version.manifest.piece_bytes
        names = _site_names(gateways)
        for gateway, name in names.items():
            site = named.setdefault(name, _Site(name))
            site.gateways.append(gateway)
            site.rtt_s = min(site.rtt_s, gateway.rtt_s)
            self._sites[gateway] = site
        known, most = self._window_bytes, FIRST_PIECES * self._piece_bytes
        self._window_bytes = {
            name: known.get(name, min(FIRST_RATE * (site.rtt_s + FIRST_QUEUE_S), most))
            for name, site in named.items()
        }
        self._began_at = self.context.now
        trip_s = max((site.rtt_s for site in named.values()), default=0.0)
        self.is_on = self.choice.begin(version, names, trip_s, has_mates)

    def stop(self, version: Version) -> None:
        for gateway in self._sites if self.is_on else ():
            self.context.send(gateway, Coming(version.id, [], False))
        self.is_on = False

    def paces(self, neighbour: Neighbour) -> bool:
        return self.is_on and neighbour in self._sites

    def covered(self, neighbour: Neighbour) -> int:
        return self._sites[neighbour].covered if neighbour in self._sites else 0

    def has_room(self, gateway: Neighbour) -> bool:
        site = self._sites[gateway]
        return self._is_free(gateway) and self._load(site) < 1

    def sent(self, gateway: Neighbour, index: int) -> None:
        if site := self._sites.get(gateway):
            site.covered |= 1 << index
            site.flights.append(_Flight(gateway, index, self.context.now))

    def drained(self, gateway: Neighbour) -> None:
        """Which piece has left is not known, so it is taken to be the oldest."""
        site = self._sites.get(gateway)
        for flight in site.flights if site else ():
            if flight.gateway is gateway and flight.drained_at == NEVER:
                flight.drained_at = self.context.now
                return

    def confirmed(self, gateway: Neighbour, held: int) -> None:
        if (site := self._sites.get(gateway)) is None or not held & ~site.held:
            return
        now = self.context.now
        site.longest_lull_s = max(site.longest_lull_s, now - max(site.moved_at, self._began_at))
        site.held, site.moved_at = site.held | held, now
        for each in site.gateways:
            if site.news_at.get(each, -NEVER) <= each.heard_at:
                site.news_at[each] = now
        site.covered |= held
        for flight in [flight for flight in site.flights if held >> flight.index & 1]:
            if self.is_on:  # or else trading fills the queue
                self._learn(site, flight)
            site.flights.remove(flight)
            self.choice.delivered(self._piece_bytes)

    def is_moving(self, gateway: Neighbour, patience_s: float) -> bool:
        """Whether its site is taking pieces. A thin link makes every one of them late."""
        site = self._sites.get(gateway)
        if site is None or not self.is_on:
            return False
        patience_s += max(5 * site.rtt_s, 2 * site.longest_lull_s)
        patience_s = patience_s if site.held else FIRST_PATIENCE_S[False]
        return self.context.now - max(site.moved_at, self._began_at) < patience_s

    def is_dead(self, gateway: Neighbour) -> bool:
        site = self._sites.get(gateway)
        if site is None or not self.is_on:
            return False
        news_at = site.news_at.get(gateway, NEVER)
        is_silent = gateway.heard_at < news_at < site.moved_at - SILENT_S
        return is_silent and len(site.gateways) > 1

    def give_up(self, gateway: Neighbour, version: Version) -> None:
        if site := self._sites.pop(gateway, None):
            site.gateways.remove(gateway)
            if self.is_on and not site.gateways:
                self.context.send(gateway, Coming(version.id, [], False))
            for flight in [flight for flight in site.flights if flight.gateway is gateway]:
                site.flights.remove(flight)
                site.covered &= ~(1 << flight.index) | site.held

    def feed(self, version: Version) -> None:
        """Call it once every piece has been sent somewhere."""
        full = (1 << version.manifest.pieces) - 1
        for site in self._distinct() if self.is_on else ():
            while self._load(site) < 1 and (free := list(filter(self._is_free, site.gateways))):
                lacking = full & ~site.covered or self._stragglers(site, version)
                if not lacking:
                    break
                index = next(masks.members(lacking))
                site.raced |= site.covered & 1 << index
                self._send(min(free, key=lambda n: n.sending[0]), index)

    def review(self, version: Version) -> None:
        """Once a site has it all, the rate says only how slow the others' links are."""
        owed = [version.manifest.pieces - site.held.bit_count() for site in self._distinct()]
        if self.is_on and all(owed) and not self.choice.goes_on(sum(owed)):
            self.stop(version)

    def _distinct(self) -> list[_Site]:
        return list(dict.fromkeys(self._sites.values()))

    def _is_free(self, gateway: Neighbour) -> bool:
        """Whether one of its connections is idle, or soon will be."""
        connections = WIDE_CONNECTIONS if gateway.is_wide else 1
        each = parts.count(self._piece_bytes, connections) if PARTS in gateway.features else 1
        return gateway.sending[0] * each < connections

    def _load(self, site: _Site) -> float:
        """The share of its window in use."""
        return len(site.flights) / max(self._window_bytes[site.name] / self._piece_bytes, 2)

    def _learn(self, site: _Site, flight: _Flight) -> None:
        if flight.drained_at == NEVER:
            return
        site.trips_s.append(self.context.now - flight.drained_at)
        trip_s, window = min(site.trips_s), self._window_bytes[site.name]
        if trip_s < site.rtt_s + SHORT_QUEUE_S and self._load(site) > 0.8:
            window += GROWTH * self._piece_bytes
        elif trip_s > site.rtt_s + LONG_QUEUE_S:
            window -= SHRINKAGE * self._piece_bytes
        self._window_bytes[site.name] = max(
            window, min(LEAST_BYTES, FIRST_PIECES * self._piece_bytes)
        )

    def _narrow(self, site: _Site) -> None:
        """Trading teaches no window, but it shows how fast the site took the last patch."""
        if site.held and (spent_s := site.moved_at - self._began_at - site.rtt_s) > 0:
            rate = site.held.bit_count() * self._piece_bytes / spent_s
            ample = max(AMPLE * rate * (site.rtt_s + FIRST_QUEUE_S), LEAST_BYTES)
            self._window_bytes[site.name] = min(self._window_bytes[site.name], ample)

    def _stragglers(self, site: _Site, version: Version) -> int:
        """Pieces that are worth sending again, now that the site's link is falling idle."""
        if (
            self._load(site) > 0.5
            or site.raced.bit_count() >= RACED_SHARE * version.manifest.pieces
        ):
            return 0
        due_at = self.context.now - COLD_TRIPS * site.rtt_s - LONG_QUEUE_S
        return sum({1 << f.index for f in site.flights if f.sent_at < due_at}) & ~site.raced


def _site_names(gateways: list[Neighbour]) -> dict[Neighbour, str]:
    """Two that list each other share a site, even while they differ on who is first in it."""
    told = {n.id: n.site for n in gateways if n.site}
    lists = {peer: {contact.peer for contact in site.mates} for peer, site in told.items()}
    names = {peer: site.first for peer, site in told.items()}
    for peer, listed in lists.items():
        for mate in sorted(listed & lists.keys()):
            if peer in lists[mate] and (gone := names[mate]) != (kept := names[peer]):
                names = {p: kept if name == gone else name for p, name in names.items()}
    return {gateway: names[gateway.id] for gateway in gateways}
