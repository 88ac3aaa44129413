"""The origin seeing each site to a copy of its own, through that site's gateways.

While its uplink suffices, the origin sends every piece itself, which takes one hop and no request.
Once it is late with every site, it has partner sites pass on what they hold, and itself sends only
what they cannot. It decides each piece's way, so none reaches a site twice.
"""

from collections.abc import Callable
from functools import reduce
from operator import or_

from pulsecast.protocol import masks
from pulsecast.protocol.context import NEVER, Context, Neighbour
from pulsecast.protocol.fed_site import LONG_QUEUE_S, FedSite, Path
from pulsecast.protocol.messages import Coming, PassOn
from pulsecast.protocol.records import Version
from pulsecast.protocol.sharing import FIRST_PATIENCE_S
from pulsecast.protocol.sites import by_site
from pulsecast.protocol.sufficiency import FEW_SITES, Sufficiency

SILENT_S = 0.25  # a live gateway tells of each piece that reaches its site, sooner than this
RACED_SHARE = 0.08  # of a patch, that may be sent to a site twice
COLD_TRIPS = 4.0  # that a piece may take on connections that have been idle
SLOWER = 2.0  # than the origin's own path, a detour may always be
RUNNING_DRY = 0.3  # of its window; a sparing origin leaves a busier site to its partners
BUSY, BACKLOG = 0.7, 2  # the share of its window that a burdened site gives, and pieces left over


class Feeding:
    """The part of a publisher's core that paces pieces to sites' gateways."""

    def __init__(self, context: Context, send: Callable[[Neighbour, int], None]) -> None:
        self.context = context
        self._send = send
        self._sites: dict[str, FedSite] = {}  # they outlast a patch, for their windows
        self._site_of: dict[Neighbour, FedSite] = {}
        self._tally = masks.Tally()  # of the sites that each piece has been sent to
        self._sufficiency = Sufficiency()
        self._has_mates = False

    @property
    def is_on(self) -> bool:
        return bool(self._site_of)

    def begin(self, gateways: list[Neighbour], version: Version) -> None:
        size, now, before = version.manifest.piece_bytes, self.context.now, self._sites
        groups, self._has_mates = by_site(gateways), any(n.is_mate for n in gateways)
        self._sites, self._tally = {}, masks.Tally()
        for name, group in groups.items():
            self._sites[name] = FedSite(group, size, now)
            if name in before:
                self._sites[name].follow(before[name])
        self._sufficiency.begin(list(before.values()), list(self._sites.values()))
        self._site_of = {n: site for site in self._sites.values() for n in site.gateways}
        for gateway, source in self._site_of.items():
            for peer, rtt_ms in gateway.reach.items():
                to = self.context.neighbours.get(peer)
                if to and (site := self._site_of.get(to)) and site is not source:
                    site.add_detour(source, (gateway, to), rtt_ms / 1000)

    def stop(self, version: Version) -> None:
        for gateway in self._site_of:
            self.context.send(gateway, Coming(version.id, [], False))
        self._site_of = {}

    @property
    def held(self) -> int:
        """By any site, whichever of its gateways said so."""
        return reduce(or_, (site.held for site in self._live()), 0)

    def paces(self, neighbour: Neighbour) -> bool:
        return neighbour in self._site_of

    def covered(self, neighbour: Neighbour) -> int:
        return self._site_of[neighbour].covered if neighbour in self._site_of else 0

    def has_room(self, gateway: Neighbour) -> bool:
        """For a piece that no site has yet."""
        site = self._site_of[gateway]
        has_share = len(site.direct.flights) + 1 <= max(site.window / len(self._sites), 1)
        if not ((site.load < 1 or has_share) and site.takes_direct and site.is_free(gateway)):
            return False
        return not self._is_burdened(site) or all(map(self._is_burdened, self._live()))

    def unfinished(self, version: Version) -> list[bool]:
        """For each site that is still being fed, whether it lacks any piece."""
        return [site.held.bit_count() < version.manifest.pieces for site in self._live()]

    def sent(self, gateway: Neighbour, index: int) -> None:
        site = self._site_of.get(gateway)
        if site and not site.held >> index & 1:  # or else no news would ever end its flight
            self._depart(site, site.direct, gateway, index)

    def drained(self, gateway: Neighbour) -> None:
        """Which piece has left is not known, so it is taken to be the oldest."""
        site = self._site_of.get(gateway)
        for flight in site.direct.flights if site else ():
            if flight.gateway is gateway and flight.drained_at == NEVER:
                flight.drained_at = self.context.now
                return

    def confirmed(self, gateway: Neighbour, held: int) -> None:
        if (site := self._site_of.get(gateway)) and held & ~site.held:
            site.confirm(held, self.context.now)

    def is_moving(self, gateway: Neighbour, patience_s: float) -> bool:
        """Whether its site is taking pieces. A thin link makes every one of them late."""
        site = self._site_of.get(gateway)
        if site is None:
            return False
        patience_s += max(5 * site.rtt_s, 2 * site.longest_lull_s)
        patience_s = patience_s if site.held else FIRST_PATIENCE_S[False]
        return self.context.now - site.moved_at < patience_s

    def is_dead(self, gateway: Neighbour) -> bool:
        site = self._site_of.get(gateway)
        if site is None or len(site.gateways) < 2:
            return False
        return gateway.heard_at < site.news_at.get(gateway, NEVER) < site.moved_at - SILENT_S

    def give_up(self, gateway: Neighbour, version: Version) -> None:
        if (site := self._site_of.pop(gateway, None)) is None:
            return
        site.gateways.remove(gateway)
        if not site.gateways:
            self.context.send(gateway, Coming(version.id, [], False))
        for flight in [flight for flight in site.direct.flights if flight.gateway is gateway]:
            site.end(flight)
        for other in self._sites.values():
            for path in [path for path in other.detours if path.ends and gateway in path.ends]:
                _close(other, path)

    def tick(self) -> None:
        now, sites = self.context.now, self._live()
        for site in sites:
            site.is_due = True
            for path in [path for path in site.detours if path.flights and site.is_lost(path, now)]:
                _close(site, path)
        if sites:
            self._sufficiency.review(sites, now)

    def pass_on(self, version: Version) -> None:
        """Fill each site's window from its partners, by the quickest detours first."""
        now = self.context.now
        for site in () if self._sufficiency.holds else self._live():
            if not (site.is_due and site.takes_detour):
                continue
            site.is_due = False
            limit_s = self._worth_waiting_s(site, version)
            timed = [(site.expected_s(path, now), path) for path in site.detours]
            for expected_s, path in sorted(timed, key=lambda pair: pair[0]):
                if expected_s > limit_s or not site.takes_detour:
                    break
                self._use(site, path, version)

    def feed(self, version: Version) -> None:
        """Call it once every piece has been sent somewhere."""
        full = (1 << version.manifest.pieces) - 1
        for site in self._live():
            while (site.load < 1 or not site.direct.flights) and (
                lacking := self._to_send(site, full) or self._late(site, version)
            ):
                free = [gateway for gateway in site.gateways if site.is_free(gateway)]
                if not free:
                    break
                useful = lacking & ~site.nearby or lacking  # it could then bring them to partners
                index = next(masks.members(self._tally.rarest(useful)))
                site.raced |= site.covered & 1 << index
                self._send(min(free, key=lambda n: n.sending[0]), index)

    def _live(self) -> list[FedSite]:
        return [site for site in self._sites.values() if site.gateways and self.is_on]

    def _worth_waiting_s(self, site: FedSite, version: Version) -> float:
        """The longest that a detour may take: well within the time that the site still needs."""
        now, left = self.context.now, version.manifest.pieces - site.covered.bit_count()
        rest_s = left * (now - site.began_at) / site.held.bit_count()
        return max(SLOWER * site.expected_s(site.direct, now), rest_s / 2)

    def _is_burdened(self, site: FedSite) -> bool:
        """Whether it gets new pieces faster than it can pass them on.

        It would get ever more of them, since its partners have less and less to fill its window.
        """
        if site.giving < BUSY * site.window:
            return False
        return (site.held & ~self._tally.more_than_once()).bit_count() > BACKLOG

    def _depart(self, site: FedSite, path: Path, gateway: Neighbour, index: int) -> None:
        self._tally.add(1 << index & ~site.covered)
        site.depart(path, gateway, index, self.context.now)

    def _use(self, site: FedSite, path: Path, version: Version) -> None:
        assert path.source and path.ends
        (giver, taker), source, indices = path.ends, path.source, list[int]()
        offered = giver.pieces.get(version.id, 0) & source.held
        most = max(2, 2 * site.window / path.weight / len(site.gateways))
        while offered & ~site.covered and path.has_room and len(path.flights) < most:
            if not site.takes_detour or source.giving >= source.window:
                break
            indices.append(next(masks.members(self._tally.rarest(offered & ~site.covered))))
            self._depart(site, path, taker, indices[-1])
        if indices:
            self.context.send(giver, PassOn(version.id, indices, taker.id))

    @property
    def _is_sparing(self) -> bool:
        """Whether its uplink would add little to those of its mates, or of many sites."""
        return self._sufficiency.is_thin and (self._has_mates or len(self._sites) > FEW_SITES)

    def _to_send(self, site: FedSite, full: int) -> int:
        lacking = full & ~site.covered
        if not (self._is_sparing and site.flights):
            return lacking
        return lacking & ~site.nearby if site.load < RUNNING_DRY else 0

    def _late(self, site: FedSite, version: Version) -> int:
        """Pieces that are worth sending again, now that the site's link is falling idle."""
        if site.load > 0.5 or site.raced.bit_count() >= RACED_SHARE * version.manifest.pieces:
            return 0
        now, late = self.context.now, 0
        direct_s = COLD_TRIPS * site.rtt_s + LONG_QUEUE_S
        detour_s = min(SLOWER * site.expected_s(site.direct, now), direct_s)
        for flight in site.flights:
            is_late = now - flight.sent_at > (detour_s if flight.path.source else direct_s)
            late |= is_late << flight.index
        return late & ~site.raced


def _close(site: FedSite, path: Path) -> None:
    site.detours.remove(path)
    for flight in list(path.flights):
        site.end(flight)
