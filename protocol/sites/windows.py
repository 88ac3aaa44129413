"""One site as the origin sees it during one patch: what it has, what is on its way, and by where.

Many connections that overflow one queue end with very unequal windows, and the last pieces crawl
in on the slowest. So the site as a whole has a window, which follows the delay in its queue.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from pulsecast.protocol.context import ALL, NEVER, Neighbour
from pulsecast.protocol.wire import parts
from pulsecast.protocol.wire.parts import WIDE_CONNECTIONS

FIRST_RATE = 25e6  # bytes a second that a site's link is taken to carry, until it shows otherwise
FIRST_QUEUE_S, FIRST_PIECES = 0.05, 56  # its first window is that long a queue, and no more pieces
FIRST_SMALL_PIECES = 32  # which slow start does not hold back
LEAST_BYTES = 256 << 10  # of a window; delay on a busy host can pass for a queue
SHORT_QUEUE_S, LONG_QUEUE_S = 0.02, 0.06  # routers commonly buffer 0.1
GROWTH, SHRINKAGE = 0.3, 0.2  # of a window, in pieces, for each that is confirmed
DELAYS_KEPT = 8  # a busy host or a lost packet delays some pieces, and only a queue delays all
STALE_S = 0.5  # after this, an idle path's last timing says nothing of it
PROMPT_S = 0.04  # a window grows only if all of it was lately delivered within a trip and this
AMPLE = 2.5  # times that; a shallow queue drops what a larger window adds, and shows no delay
LOST_S = 1.0  # a piece that is so late has been lost, or the window is far too large
JUDGING_TRIPS = 8.0  # before which a rate says more of slow start than of the links
SLOWED = 0.5  # of a site's rate with the last patch
EARNED = 3  # pieces on detours, for each that it has
RESTART = 1.3  # times its last size, since cold connections hold each piece for longer
FIRST_DIRECT = 4  # pieces, however few of the last patch came from the origin itself


@dataclass(slots=True, eq=False)
class Flight:
    """One piece on its way to a gateway."""

    path: "Path"
    gateway: Neighbour
    index: int
    sent_at: float
    drained_at: float = NEVER


@dataclass(slots=True, eq=False)
class Path:
    """A way into a site: from the origin itself, or from one gateway of a partner to one of its."""

    trip_s: float  # from the origin's word until it hears that the piece is there, with no queue
    cold_s: float = 0.0  # more, on connections that have been idle
    source: "SiteWindow | None" = None
    ends: tuple[Neighbour, Neighbour] | None = None
    weight: float = 1.0  # of a flight in the site's window, since a longer path needs more of them
    window: int = 2  # at first
    flights: list[Flight] = field(default_factory=list)
    latency_s: float = 0.0
    timed_at: float = -NEVER
    delivered: int = 0

    @property
    def has_room(self) -> bool:
        """It is trusted with one more for each that it delivers."""
        return len(self.flights) < self.window + self.delivered


@dataclass(eq=False)
class SiteWindow:
    """Its window is in pieces."""

    gateways: list[Neighbour]
    piece_bytes: int
    began_at: float
    sending: Callable[[Neighbour], int]  # the pieces for a gateway that have yet to leave
    wanted: int = ALL  # by its members, which is less if they are parts
    covered: int = 0  # what it has, or is being sent
    have: int = 0
    raced: int = 0
    last_rate: float = 0.0  # with the patch before
    is_slowed: bool = False
    longest_lull_s: float = 0.0
    latest_sent_at: float = 0.0  # of any piece that has arrived
    news_at: dict[Neighbour, float] = field(default_factory=dict)  # the first since each last spoke
    flights: list[Flight] = field(default_factory=list)
    detours: list[Path] = field(default_factory=list)
    flying: float = 0.0  # the weight of its flights
    giving: float = 0.0  # and of those that it is the source of
    is_due: bool = True  # something has changed that may let a partner send it more
    arrivals: deque[float] = field(default_factory=deque)  # within the last trip or so
    delays_s: deque[float] = field(default_factory=lambda: deque(maxlen=DELAYS_KEPT))

    def __post_init__(self) -> None:
        self.is_home = any(gateway.is_mate for gateway in self.gateways)
        self.rtt_s = min(0.5, *(gateway.rtt_s for gateway in self.gateways))
        self.direct = Path(self.rtt_s, self._cold_trips(True) * self.rtt_s)
        self.moved_at = self.began_at  # when it last confirmed a piece
        first = FIRST_RATE * (self.rtt_s + FIRST_QUEUE_S) / self.piece_bytes
        is_small = parts.count(self.piece_bytes, WIDE_CONNECTIONS) == 1
        self.window = min(first, FIRST_SMALL_PIECES if is_small else FIRST_PIECES)
        self.direct.window = FIRST_PIECES

    def follow(self, last: "SiteWindow") -> None:
        """Start as the last patch ended. A thin origin would be late with all of a large burst."""
        window = last.window * last.piece_bytes / self.piece_bytes
        self.window = max(window, min(RESTART * window, self.window))
        self.last_rate = last.rate
        share = last.direct.delivered / max(last.have.bit_count(), 1)
        self.direct.window = max(math.ceil(share * self.window), FIRST_DIRECT)

    @property
    def takes_direct(self) -> bool:
        return self.direct.has_room or not self.detours

    @property
    def load(self) -> float:
        """The share of its window in use."""
        return self.flying / max(self.window, 2)

    @property
    def takes_detour(self) -> bool:
        """Its link may be far thinner than its first window assumes, so it has to earn them."""
        detoured = len(self.flights) - len(self.direct.flights)
        return self.load < 1 and detoured < EARNED * self.have.bit_count()

    def has_slow_connections(self, now: float) -> bool:
        """Whether the origin's connections to it are all busy, yet bring far less than it can take.

        A distant site with one gateway has few connections, and after a loss each recovers slowly.
        """
        trips = JUDGING_TRIPS if len(self.gateways) > 1 else JUDGING_TRIPS / 2
        is_judged = now - self.began_at > trips * self.rtt_s
        is_busy = not any(map(self.is_free, self.gateways))
        lately = len(self.arrivals) * self.piece_bytes / (self.rtt_s + PROMPT_S)
        self.is_slowed |= is_judged and is_busy and lately < SLOWED * self.last_rate
        return self.is_slowed

    @property
    def rate(self) -> float:
        """In bytes a second, from the start."""
        return self.have.bit_count() * self.piece_bytes / max(self.moved_at - self.began_at, 0.01)

    @property
    def nearby(self) -> int:
        """What its partners have, or are being sent."""
        found = 0
        for path in self.detours:
            found |= path.source.covered if path.source else 0
        return found

    def is_free(self, gateway: Neighbour) -> bool:
        """Whether one of the origin's connections to it is idle."""
        lanes = parts.lanes(WIDE_CONNECTIONS) if gateway.is_wide else 1
        return self.sending(gateway) * parts.count(self.piece_bytes, lanes) < lanes

    def add_detour(
        self, source: "SiteWindow", ends: tuple[Neighbour, Neighbour], rtt_s: float, is_wide: bool
    ) -> None:
        trip_s = (source.rtt_s + rtt_s + self.rtt_s) / 2
        weight = min((self.rtt_s + FIRST_QUEUE_S) / (trip_s + FIRST_QUEUE_S), 1.0)
        self.detours.append(Path(trip_s, self._cold_trips(is_wide) * rtt_s, source, ends, weight))

    def expected_s(self, path: Path, now: float) -> float:
        """How long a piece would take that way."""
        if path.flights:
            waited_s = now - path.flights[len(path.flights) // 3].sent_at
            return max(path.latency_s or path.trip_s + path.cold_s, waited_s)
        if now - path.timed_at < STALE_S:
            return path.latency_s
        return path.trip_s + path.cold_s + max(min(self.delays_s, default=0.0), 0.0)

    def is_lost(self, path: Path, now: float) -> bool:
        """Whether far later pieces have overtaken its oldest, or else nothing comes any more."""
        wait_s = LOST_S + 2 * max(self.longest_lull_s, path.trip_s + path.cold_s)
        sent_at = path.flights[0].sent_at
        return max(self.latest_sent_at - sent_at, now - max(self.moved_at, sent_at)) > wait_s

    def depart(self, path: Path, gateway: Neighbour, index: int, now: float) -> None:
        flight = Flight(path, gateway, index, now, now if path.source else NEVER)
        self.covered |= 1 << index
        self.flights.append(flight)
        path.flights.append(flight)
        self._count(path, 1)

    def confirm(self, have: int, now: float) -> None:
        self.longest_lull_s = max(self.longest_lull_s, now - self.moved_at)
        self.have, self.covered, self.moved_at = self.have | have, self.covered | have, now
        self.is_due = True
        for gateway in self.gateways:
            if self.news_at.get(gateway, -NEVER) <= gateway.heard_at:
                self.news_at[gateway] = now
        for flight in [flight for flight in self.flights if have >> flight.index & 1]:
            if not self.raced >> flight.index & 1:  # or else it is not known which way it came
                self._learn(flight, now)
            self.end(flight)

    def end(self, flight: Flight) -> None:
        """It has arrived, or is given up."""
        self.flights.remove(flight)
        flight.path.flights.remove(flight)
        self._count(flight.path, -1)
        self.covered &= ~(1 << flight.index) | self.have

    def _cold_trips(self, is_wide: bool) -> int:
        """That slow start adds to a piece, as a window doubles from ten packets."""
        share = self.piece_bytes / parts.count(
            self.piece_bytes, parts.lanes(WIDE_CONNECTIONS) if is_wide else 1
        )
        return int(math.log2(share / parts.LEAST_BYTES + 1))

    def _count(self, path: Path, flights: int) -> None:
        self.flying += flights * path.weight
        if source := path.source:
            source.giving += (
                flights * (source.rtt_s + FIRST_QUEUE_S) / (path.trip_s + FIRST_QUEUE_S)
            )

    def _learn(self, flight: Flight, now: float) -> None:
        path, latency_s = flight.path, now - flight.sent_at
        is_quicker = not 0 < path.latency_s < latency_s
        path.latency_s += (latency_s - path.latency_s) / (1 if is_quicker else 4)
        path.timed_at, path.delivered = now, path.delivered + 1
        self.latest_sent_at = max(self.latest_sent_at, flight.sent_at)
        self.arrivals.append(now)
        while self.arrivals[0] < now - self.rtt_s - PROMPT_S:
            self.arrivals.popleft()
        if flight.drained_at < NEVER:
            self.delays_s.append(now - flight.drained_at - path.trip_s)
            self._resize(path, latency_s)

    def _resize(self, path: Path, latency_s: float) -> None:
        delay_s, lately = min(self.delays_s), len(self.arrivals)
        least = min(LEAST_BYTES / self.piece_bytes, FIRST_PIECES, self.window)
        is_ample = len(self.direct.flights) > AMPLE * lately
        if not path.source and latency_s > path.trip_s + path.cold_s + LOST_S:
            self.window = max(self.window / 2, least)
        elif is_ample and self.have.bit_count() > self.window:
            self.window = max(self.window - 3 * SHRINKAGE, least)
        elif delay_s > LONG_QUEUE_S:
            self.window = max(self.window - SHRINKAGE, least)
        elif delay_s < SHORT_QUEUE_S and self.load > 0.8 and (path.source or lately > self.window):
            self.window += GROWTH
