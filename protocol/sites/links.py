"""The links that a site needs, and telling neighbours of this node's place in it.

Gateways link to each other, each other member to one gateway, and each gateway *upstream*. That is
the origin, unless the origin's own uplink is what limits it and it has mates enough to help. Then
it is the gateway of the origin's site that has the same stripe.
"""

from collections.abc import Iterable
from statistics import median

import msgspec

from pulsecast.protocol.actions import Widen
from pulsecast.protocol.address_book import AddressBook
from pulsecast.protocol.context import NEVER, Context, Neighbour
from pulsecast.protocol.sites.mates import Sites, rank_of, stripes
from pulsecast.protocol.sites.partners import PartnerLinks
from pulsecast.protocol.wire.identity import PeerId
from pulsecast.protocol.wire.messages import GATEWAYS, Contact, Report, Site

ORIGIN_GATEWAY_LINKS = 72  # for all sites together; wide, they take half the usual limit on files
FEW_SITES = 20  # with more, lone workers are left to the mesh, which suits a crowd of them
ENOUGH_MATES = 8  # with fewer, each would send more than a copy to seven other sites
# If the origin's mates download this many times as fast as others, its site's link is the limit.
SHARED_LINK_FACTOR = 4.0


class SiteLinks:
    """The part of the core that knows which links to make and keep for the sake of sites."""

    def __init__(self, context: Context, address_book: AddressBook, sites: Sites) -> None:
        self.context = context
        self.needed: dict[PeerId, Contact] = {}
        self._upstreams: set[PeerId] = set()
        self.told = Site(context.settings.site, [], context.me, 0, 1)
        self._address_book, self._sites = address_book, sites
        self.partners = PartnerLinks(context, sites)
        self._surplus: list[Neighbour] = []
        self._shares_a_link = False

    @property
    def forwards(self) -> int:
        """The stripes that this node sends on to other sites unasked."""
        return self._sites.own() if self.told.has_origin and not self.told.welcome else 0

    def greet(self, neighbour: Neighbour) -> None:
        self.context.send(neighbour, self.told)

    def is_upstream(self, neighbour: Neighbour) -> bool:
        """Whether this gateway counts on that one, in the origin's site."""
        return neighbour.id in self._upstreams and not (neighbour.is_mate or neighbour.is_origin)

    def is_downstream(self, neighbour: Neighbour) -> bool:
        """Whether that gateway counts on this one, in the origin's site."""
        site = neighbour.site
        if site is None or neighbour.is_mate or site.gateways < 2:
            return False
        return bool(stripes(site.rank, site.gateways) & self.forwards)

    def is_welcome(self, neighbour: Neighbour) -> bool:
        """On the publisher: whether this is a gateway that it sends to itself."""
        site = neighbour.site
        if site is None or site.rank is None:
            return False
        if site.gateways < 2:
            return self.told.welcomes_loners and not neighbour.is_mate
        return neighbour.is_mate or site.rank < self.told.welcome

    def fed(self, among: Iterable[Neighbour]) -> list[Neighbour]:
        """On the publisher: the gateways that it feeds. Its own site is one only beside others."""
        welcome = [n for n in among if self.is_welcome(n)]
        abroad = [n for n in welcome if not n.is_mate]
        return welcome if abroad and not self.told.is_spared else abroad

    def is_surplus(self, neighbour: Neighbour) -> bool:
        """On the publisher: whether this is a member of another site that it has no use for."""
        site = neighbour.site
        is_sited = site is not None and site.gateways > 1 and not neighbour.is_mate
        return is_sited and not self.is_welcome(neighbour)

    def take_surplus(self) -> list[Neighbour]:
        """Those that have become so since the last call."""
        before = self._surplus
        self._surplus = [n for n in self.context.neighbours.values() if self.is_surplus(n)]
        return [neighbour for neighbour in self._surplus if neighbour not in before]

    def serves(self, neighbour: Neighbour) -> bool:
        """Whether either end needs the link."""
        context = self.context
        if context.is_publisher:
            return self.is_welcome(neighbour)
        is_ours = neighbour.is_mate and self._sites.gateway_of(neighbour.id).peer == context.me
        return is_ours or neighbour.id in self.needed or self.is_downstream(neighbour)

    def weigh_routes(self, reports: list[Report]) -> None:
        """On the publisher: see from workers' speeds whether its mates' uplinks would add any."""
        rates: tuple[list[int], list[int]] = [], []
        for report in reports:
            if report.link_rate and report.site:
                rates[report.site != self._sites.name].append(report.link_rate)
        if all(rates) and not self._shares_a_link:
            self._shares_a_link = median(rates[0]) > SHARED_LINK_FACTOR * median(rates[1])
            self._sites.has_changed |= self._shares_a_link
        elif all(rates) and median(rates[0]) < median(rates[1]) * SHARED_LINK_FACTOR**0.5:
            self._shares_a_link, self._sites.has_changed = False, True

    def tick(self) -> None:
        context, sites = self.context, self._sites
        if context.is_publisher:
            self.partners.pair(self.fed(context.neighbours.values()))
        if not sites.has_changed:
            return
        sites.has_changed = False
        sites.rank_members()
        if (site := self._describe()) != self.told:
            self.told = site
            for neighbour in context.neighbours.values():
                self.greet(neighbour)
        if not context.is_publisher:
            self.needed = {c.peer: c for c in self._wanted() if c.peer != context.me}
            self._upstreams = set(self.needed)
            if sites.rank is not None and context.publisher in context.neighbours:
                self.needed |= {c.peer: c for c in self.partners.wanted if c.peer != context.me}
                self.partners.report()
        for neighbour in context.neighbours.values():
            is_long = context.settings.long_link_s < neighbour.rtt_s < NEVER
            if is_long and not neighbour.is_wide and self._deserves_width(neighbour):
                neighbour.is_wide = True
                context.actions.append(Widen(neighbour.id))

    def _deserves_width(self, neighbour: Neighbour) -> bool:
        """Only a worker's first model does, or each adapter's trainer would cost many sockets."""
        site = neighbour.site if self.context.is_publisher else self.told
        return bool(site and not (site.is_riding or neighbour.is_mate) and self.serves(neighbour))

    def _describe(self) -> Site:
        context, sites = self.context, self._sites
        mates = [Contact(n.id, n.addresses) for n in sites.mates if not n.is_origin][:GATEWAYS]
        first = sites.gateways[0].peer
        site = Site(context.settings.site, mates, first, sites.rank, len(sites.gateways))
        if context.is_publisher:
            return self._with_welcome(site)
        settings = context.settings
        site = msgspec.structs.replace(
            site, reads_mirror=settings.reads_mirror_for_site, is_riding=settings.is_riding
        )
        # What the origin says is passed on once by its neighbours, and once more by other members.
        source = context.neighbours.get(context.publisher)
        if source is None and sites.rank is None:
            source = context.neighbours.get(sites.gateway_of(context.me).peer)
        if source is None or (heard := source.site) is None:
            return site
        has_origin = source.is_mate and heard.has_origin
        return msgspec.structs.replace(
            site,
            has_origin=has_origin,
            is_spared=has_origin and heard.is_spared,
            welcome=heard.welcome * (sites.rank is not None or has_origin),
            welcomes_loners=heard.welcomes_loners and source.is_origin,
        )

    def _with_welcome(self, site: Site) -> Site:
        site = msgspec.structs.replace(site, has_origin=True)
        if len(site.mates) >= ENOUGH_MATES and not self._shares_a_link:
            return site
        told = [n.site for n in self.context.neighbours.values() if n.site and not n.is_mate]
        has_room = len({other.first for other in told}) <= FEW_SITES
        sites = {other.first for other in told if other.gateways > 1 or has_room}
        return msgspec.structs.replace(
            site,
            is_spared=self._shares_a_link and bool(site.mates),
            welcome=min(max(ORIGIN_GATEWAY_LINKS // max(len(sites), 1), 1), GATEWAYS),
            welcomes_loners=has_room,
        )

    def _wanted(self) -> list[Contact]:
        context, sites = self.context, self._sites
        is_candidate = any(contact.peer == context.me for contact in sites.candidates)
        heard_of = sites.candidates if is_candidate else [sites.gateway_of(context.me)]
        if sites.rank is None:
            return heard_of
        origin = context.neighbours.get(context.publisher)
        if len(sites.gateways) > 1 or sites.mates:
            return heard_of + sites.gateways + self._upstream(sites.rank, origin)
        # It may have been sent away while members that had yet to meet looked like many sites.
        heard_from = [origin] if origin else context.neighbours.values()
        is_welcome = any(n.site and n.site.welcomes_loners for n in heard_from)
        entry = self._address_book.entries.get(context.publisher)
        return [entry.contact] if entry and is_welcome else []

    def _upstream(self, rank: int, origin: Neighbour | None) -> list[Contact]:
        context, sites = self.context, self._sites
        entry = self._address_book.entries.get(context.publisher)
        to_origin = [entry.contact] if entry else []
        if any(n.site and n.site.has_origin for n in sites.mates):
            return to_origin
        helpers: dict[PeerId, Contact] = {}
        for n in context.neighbours.values():
            if n.site and n.site.has_origin and not n.site.welcome:
                helpers |= {contact.peer: contact for contact in n.site.mates}
                helpers |= {} if n.is_origin else {n.id: Contact(n.id, n.addresses)}
        ranked = sorted(helpers, key=rank_of)[:GATEWAYS]
        if len(ranked) >= ENOUGH_MATES:
            own = range(rank, GATEWAYS, len(sites.gateways))
            return [helpers[ranked[stripe % len(ranked)]] for stripe in own]
        told = (n.site for n in ([origin] if origin else sites.mates) if n.site)
        welcome = max((site.welcome for site in told), default=0)
        return to_origin if rank < welcome or not welcome else []  # if only to hear of its mates
