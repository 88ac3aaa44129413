"""Telling the publisher which version each worker is serving.

Reports retrace the last heartbeat's path, and are merged into one message at each hop. So a node
sends to one neighbour however large the swarm is, and no route has to be set up or repaired: a
report that is lost is made again, and a worker that does not renew its own is *lost*. Each hop adds
to a report's age, which places its timings on the publisher's clock without comparing any two.
"""

from collections import deque
from collections.abc import Callable

import msgspec

from pulsecast.protocol.address_book import AddressBook
from pulsecast.protocol.context import NEVER, Context, Neighbour
from pulsecast.protocol.events import Serving
from pulsecast.protocol.fleet.stopwatch import Stopwatch, microseconds
from pulsecast.protocol.history import NO_ORDER, History
from pulsecast.protocol.sites.mates import Sites
from pulsecast.protocol.wire.messages import MAX_REPORTS, Report, Reports
from pulsecast.protocol.wire.records import Order

MIN_TIMED_BYTES = 512 << 10  # less could fit in a shaper's burst, or a socket's buffer
EXPIRY_S = 15.0  # three renewals, as for heartbeats
GATHER_S = 0.02  # at each hop, for others to arrive and share the message
MAX_GATHERED = 2 * MAX_REPORTS  # so a relay stays within what its next hop allows
MAX_WORKERS = 100_000
MAX_TEXT = 300
GOODBYE_S = 0.1  # after which a worker's report is of its next run


class FleetReports:
    """The part of the core that makes, relays and, on the publisher, keeps workers' reports."""

    def __init__(
        self, context: Context, history: History, sites: Sites, address_book: AddressBook
    ) -> None:
        self.context = context
        self.deadline = NEVER
        self.site_bytes = (0, 0)  # from other sites and to them, which the driver counts
        self.part: tuple[int, int] | None = None  # as a report has it, from the driver too
        self.trouble = ""  # of the node itself, likewise
        self.stopwatch = Stopwatch()
        self.on_timings: Callable[[Report, float], None] = lambda *_: None  # and when it was made
        self._history, self._sites, self._address_book = history, sites, address_book
        self._heard: dict[str, tuple[Report, float]] = {}  # on the publisher
        self._lost: dict[str, tuple[Report, float]] = {}
        self._outgoing: dict[str, tuple[Report, float]] = {}  # and when each was made
        self._newcomers: list[tuple[str, float]] = []  # their names, and when they came
        self._own: Report | None = None
        self._rates: deque[int] = deque(maxlen=3)  # a download is often slower than its link
        self._renew_at, self._renew_s = NEVER, context.settings.report_s

    def serving(self, event: Serving) -> None:
        version = event.version
        order, step = (version.order, version.manifest.step) if version else (None, None)
        count = self._own.number + 1 if self._own else 0
        said = self.context.me[-12:], count, event.name, order, step
        is_selective = self.context.settings.is_selective
        self._own = Report(
            *said,
            is_verified=event.is_verified,
            is_selective=is_selective,
            trouble=event.trouble,
            is_idle=event.is_idle,
            has_left=event.has_left,
            has_failed=event.has_failed,
        )
        self.stopwatch.served(event, self.context.now)
        self.renew()

    def renew(self) -> None:
        self._renew_at, self._renew_s = self.context.now if self._own else NEVER, 0.25
        self.tick()

    def all_know_of(self, order: Order) -> bool:
        """On the publisher: whether every neighbour and every live worker has said so."""
        reports = self.live(self.context.now)
        silent = {peer[-12:] for peer in self.context.neighbours} - self._heard.keys()
        return not silent and all(report.knows_of >= order for report in reports)

    def downloaded(self, size_bytes: int, seconds: float) -> None:
        """Note how fast something came, from the moment that all of it could be asked for."""
        if size_bytes >= MIN_TIMED_BYTES and seconds > 0:
            self._rates.append(round(size_bytes / seconds))

    def live(self, now: float) -> list[Report]:
        return [r for r, at in self._heard.values() if now - at < EXPIRY_S and not r.has_left]

    def lost(self, now: float) -> list[tuple[Report, float]]:
        """The last reports of those that went silent with no goodbye, and how long ago."""
        return [
            (report, now - heard_at)
            for report, heard_at in (self._lost | self._heard).values()
            if EXPIRY_S <= now - heard_at < self.context.settings.lost_s and not report.has_left
        ]

    def most_runs(self) -> int:
        """On the publisher: of blocks, in any worker's part."""
        return max((r.part[1] for r in self.live(self.context.now) if r.part), default=0)

    def on_reports(self, sender: Neighbour, message: Reports) -> None:
        context = self.context
        sent_at = context.now - (sender.rtt_s / 2 if sender.rtt_s < NEVER else 0.0)
        if not context.is_publisher:
            for report in message.reports:
                queued = self._outgoing.get(report.peer)
                is_news = queued is None or report.number >= queued[0].number
                if is_news and len(self._outgoing) < MAX_GATHERED:
                    self._outgoing[report.peer] = report, sent_at - report.age_us / 1e6
            self.deadline = min(self.deadline, context.now + GATHER_S)
            return
        for report in message.reports:
            worker = report.peer
            known, heard_at = self._heard.get(worker, (report, -NEVER))
            made_at = sent_at - report.age_us / 1e6
            # A lower number is an overtaken report, or after a while a worker that has restarted.
            overtaken_s = GOODBYE_S if known.has_left else context.settings.report_s
            is_news = report.number >= known.number or made_at - heard_at > overtaken_s
            if is_news and len(self._heard) < MAX_WORKERS:
                if worker not in self._heard and not self._lost.pop(worker, None):
                    self._newcomers.append((report.name, context.now))
                self._heard[worker] = report, context.now
                self.on_timings(report, made_at)
        self.deadline = min(self.deadline, context.now + EXPIRY_S)

    def tick(self) -> None:
        context = self.context
        self._expire()
        if self._own and self._renew_at <= context.now:
            rate = max(self._rates, default=0)
            own = msgspec.structs.replace(
                self._own,
                knows_of=self._history.head.order if self._history.head else NO_ORDER,
                link_rate=rate,
                cores=self.context.settings.cores,
                site=self._sites.name,
                site_bytes=self.site_bytes,
                part=self.part,
                trouble=(self._own.trouble or self.trouble)[:MAX_TEXT],
                is_idle=self._own.is_idle and not self.trouble,
                is_isolated=self._address_book.is_isolated(),
                timings=() if self._own.is_selective else self.stopwatch.timings(context.now),
            )
            self._outgoing[own.peer] = own, context.now
            self._renew_s = min(2 * self._renew_s, context.settings.report_s)
            self._renew_at = context.next_turn(self._renew_s)
        neighbours = context.neighbours
        reports = [
            msgspec.structs.replace(report, age_us=microseconds(context.now - made_at))
            for report, made_at in self._outgoing.values()
        ]
        upstream = neighbours.get(context.publisher) or neighbours.get(self._history.upstream)
        if upstream:
            for start in range(0, len(reports), MAX_REPORTS):
                context.send(upstream, Reports(reports[start : start + MAX_REPORTS]))
        self._outgoing = {}
        self.deadline = self._renew_at

    def _expire(self) -> None:
        """A worker with no state folder comes back under another id, and so is known by name."""
        now, lost, lost_s = self.context.now, self._lost, self.context.settings.lost_s
        for worker, (report, heard_at) in [*self._heard.items()]:
            if now - heard_at >= EXPIRY_S:
                del self._heard[worker]
                lost |= {} if report.has_left else {worker: (report, heard_at)}
        for worker, (report, heard_at) in [*lost.items()]:
            heirs = (pair for pair in self._newcomers if pair[0] == report.name)
            if heir := next((pair for pair in heirs if pair[1] > heard_at), None):
                self._newcomers.remove(heir)
            if heir or now - heard_at >= lost_s or len(lost) > MAX_WORKERS:
                del lost[worker]
        self._newcomers = [pair for pair in self._newcomers if now - pair[1] < EXPIRY_S]
