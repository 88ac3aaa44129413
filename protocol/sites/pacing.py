"""The origin seeing each site to a copy of its own, through that site's gateways.

While its uplink suffices, the origin sends every piece itself, which takes one hop and no request.
Once it is late with every site, it has partner sites pass on what they hold, and itself sends only
what they cannot. It decides each piece's way, so none reaches a site twice.
"""

from collections.abc import Callable
from functools import reduce
from operator import or_

from pulsecast.protocol import masks
from pulsecast.protocol.context import ALL, NEVER, Context, Neighbour
from pulsecast.protocol.sites.mates import by_site
from pulsecast.protocol.sites.partners import PartnerLinks
from pulsecast.protocol.sites.uplink import FEW_SITES, UplinkEstimate
from pulsecast.protocol.sites.windows import LONG_QUEUE_S, Path, SiteWindow
from pulsecast.protocol.wire.messages import Coming, PassOn
from pulsecast.protocol.wire.records import Version

FIRST_PIECE_S = 10.0  # that a site may take over its first, since its link may be thin
SILENT_S = 0.25  # a live gateway tells of each piece that reaches its site, sooner than this
RACED_SHARE = 0.08  # of a patch, that may be sent to a site twice
COLD_TRIPS = 4.0  # that a piece may take on connections that have been idle
SLOWER = 2.0  # than the origin's own path, a detour may always be
RUNNING_DRY = 0.3  # of its window; a sparing origin leaves a busier site to its partners


class SitePacer:
    """The part of a publisher's core that paces pieces to sites' gateways."""

    def __init__(
        self,
        context: Context,
        partners: PartnerLinks,
        send: Callable[[Neighbour, int], None],
        sending: Callable[[Neighbour], int],
    ) -> None:
        self.context, self._partners = context, partners
        self._send, self._sending = send, sending
        self._sites: dict[str, SiteWindow] = {}  # they outlast a patch, for their windows
        self._site_of: dict[Neighbour, SiteWindow] = {}
        self._takes: dict[Neighbour, int] = {}  # the pieces that each gateway has a use for
        self._tally = masks.Tally()  # of the sites that each piece has been sent to
        self._uplink, self._has_mates = UplinkEstimate(), False

    @property
    def is_on(self) -> bool:
        return bool(self._site_of)

    def begin(self, gateways: list[Neighbour], version: Version) -> None:
        size, now, before = version.manifest.piece_bytes, self.context.now, self._sites
        groups, self._has_mates = by_site(gateways), any(n.is_mate for n in gateways)
        self._sites, self._tally = {}, masks.Tally()
        for name, group in groups.items():
            self._sites[name] = SiteWindow(group, size, now, self._sending)
            if name in before:
                self._sites[name].follow(before[name])
        self._uplink.begin(list(before.values()), list(self._sites.values()))
        self._site_of = {n: site for site in self._sites.values() for n in site.gateways}
        for gateway, source in self._site_of.items():
            for peer, rtt_ms in self._partners.reach[gateway].items():
                to = self.context.neighbours.get(peer)
                if to and (site := self._site_of.get(to)) and site is not source:
                    is_wide = any(each.peer == peer for each in self._partners.given[gateway])
                    site.add_detour(source, (gateway, to), rtt_ms / 1000, is_wide)

    def share_out(self, takes: dict[Neighbour, int]) -> dict[Neighbour, int]:
        """Gateways also take what none of them wants, if others of their site may want it."""
        self._takes = takes
        for site in self._live():
            site.wanted = reduce(or_, (takes.get(gateway, 0) for gateway in site.gateways))
            if any(n.site and n.site.gateways > len(site.gateways) for n in site.gateways):
                takes |= {n: takes.get(n, 0) | ~site.wanted for n in site.gateways}
                site.wanted = ALL
        return takes

    def stop(self, version: Version) -> None:
        for gateway in self._site_of:
            self.context.send(gateway, Coming(version.id, [], False))
        self._site_of = {}

    @property
    def have(self) -> int:
        """By any site, whichever of its gateways said so."""
        return reduce(or_, (site.have for site in self._live()), 0)

    def paces(self, neighbour: Neighbour) -> bool:
        return neighbour in self._site_of

    def covered(self, neighbour: Neighbour) -> int:
        return self._site_of[neighbour].covered if neighbour in self._site_of else 0

    def has_room(self, gateway: Neighbour) -> bool:
        """For a piece that no site has yet."""
        site = self._site_of[gateway]
        has_share = len(site.direct.flights) + 1 <= max(site.window / len(self._sites), 1)
        return (site.load < 1 or has_share) and site.takes_direct and site.is_free(gateway)

    def unfinished(self, version: Version) -> list[bool]:
        """For each site that is still being fed, whether it lacks any piece."""
        full = (1 << version.manifest.pieces) - 1
        return [bool(full & site.wanted & ~site.have) for site in self._live()]

    def sent(self, gateway: Neighbour, index: int) -> None:
        site = self._site_of.get(gateway)
        if site and not site.have >> index & 1:  # or else no news would ever end its flight
            self._depart(site, site.direct, gateway, index)

    def drained(self, gateway: Neighbour) -> None:
        """Which piece has left is not known, so it is taken to be the oldest."""
        site = self._site_of.get(gateway)
        for flight in site.direct.flights if site else ():
            if flight.gateway is gateway and flight.drained_at == NEVER:
                flight.drained_at = self.context.now
                return

    def confirmed(self, gateway: Neighbour, have: int) -> None:
        if (site := self._site_of.get(gateway)) and have & ~site.have:
            site.confirm(have, self.context.now)

    def is_moving(self, gateway: Neighbour, patience_s: float) -> bool:
        """Whether its site is taking pieces. A thin link makes every one of them late."""
        site = self._site_of.get(gateway)
        if site is None:
            return False
        patience_s += max(5 * site.rtt_s, 2 * site.longest_lull_s)
        patience_s = patience_s if site.have else FIRST_PIECE_S
        return self.context.now - site.moved_at < patience_s

    def is_dead(self, gateway: Neighbour) -> bool:
        site = self._site_of.get(gateway)
        if site is None or len(site.gateways) < 2 or gateway.carried != ALL:  # a part may be quiet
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
            self._uplink.review(sites, now)

    def pass_on(self, version: Version) -> None:
        """Fill each site's window from its partners, by the quickest detours first."""
        now = self.context.now
        for site in self._live():
            if not (site.is_due and site.takes_detour):
                continue
            if self._uplink.holds and not site.has_slow_connections(now):
                continue
            site.is_due = False
            limit_s = self._worth_waiting_s(site, version)
            timed = [(site.expected_s(path, now), path) for path in site.detours]
            for expected_s, path in sorted(timed, key=lambda pair: pair[0]):
                if expected_s > limit_s or not site.takes_detour:
                    break
                self._use(site, path, version)

    def feed(self, version: Version, unsent: int = 0) -> None:
        """Send sites the pieces that have been sent somewhere already."""
        full = (1 << version.manifest.pieces) - 1 & ~unsent
        for site in self._live():
            while (site.load < 1 or not site.direct.flights) and (
                lacking := self._to_send(site, full & site.wanted) or self._late(site, version)
            ):
                free = [gateway for gateway in site.gateways if site.is_free(gateway)]
                lacking &= reduce(or_, map(self._takes.__getitem__, free), 0)
                if not lacking:
                    break
                useful = lacking & ~site.nearby or lacking  # it could then bring them to partners
                index = next(masks.members(self._tally.rarest(useful)))
                site.raced |= site.covered & 1 << index
                takers = (gateway for gateway in free if self._takes[gateway] >> index & 1)
                self._send(min(takers, key=self._sending), index)

    def _live(self) -> list[SiteWindow]:
        return [site for site in self._sites.values() if site.gateways and self.is_on]

    def _worth_waiting_s(self, site: SiteWindow, version: Version) -> float:
        """The longest that a detour may take: well within the time that the site still needs."""
        full = (1 << version.manifest.pieces) - 1
        now, left = self.context.now, (full & site.wanted & ~site.covered).bit_count()
        rest_s = left * (now - site.began_at) / site.have.bit_count()
        return max(SLOWER * site.expected_s(site.direct, now), rest_s / 2)

    def _depart(self, site: SiteWindow, path: Path, gateway: Neighbour, index: int) -> None:
        self._tally.add(1 << index & ~site.covered)
        site.depart(path, gateway, index, self.context.now)

    def _use(self, site: SiteWindow, path: Path, version: Version) -> None:
        assert path.source and path.ends
        (giver, taker), source, indices = path.ends, path.source, list[int]()
        offered = giver.pieces.get(version.id, 0) & source.have & self._takes[taker]
        ways = max(len(site.gateways), len(site.detours))  # one loss then holds up few pieces
        most = max(2, 2 * site.window / path.weight / ways)
        while offered & ~site.covered and path.has_room and len(path.flights) < most:
            if not site.takes_detour or source.giving >= source.window:
                break
            indices.append(next(masks.members(self._tally.rarest(offered & ~site.covered))))
            self._depart(site, path, taker, indices[-1])
        if indices:
            self.context.send(giver, PassOn(version.id, indices, taker.id))

    def _to_send(self, site: SiteWindow, full: int) -> int:
        """The origin spares an uplink that would add little to its mates', or to many sites'."""
        lacking = full & ~site.covered
        is_sparing = self._uplink.is_thin and (self._has_mates or len(self._sites) > FEW_SITES)
        if not (is_sparing and site.flights):
            return lacking
        return lacking & ~site.nearby if site.load < RUNNING_DRY else 0

    def _late(self, site: SiteWindow, version: Version) -> int:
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


def _close(site: SiteWindow, path: Path) -> None:
    site.detours.remove(path)
    for flight in list(path.flights):
        site.end(flight)
