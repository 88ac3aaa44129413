"""Links between the gateways of different sites, over which the origin has pieces passed on.

The origin pairs sites that are about as far from it, since those are likely to be near each other.
Each gateway tells it in turn which other sites' gateways it reaches, and how quickly.
"""

from itertools import combinations

from pulsecast.protocol.context import NEVER, Context, Neighbour
from pulsecast.protocol.sites.mates import Sites, by_site, rank_of
from pulsecast.protocol.wire.identity import PeerId
from pulsecast.protocol.wire.messages import MAX_PARTNERS, Contact, Partners, Reach

EACH_WAY = 2  # partner sites that are nearer the origin, and as many that are farther
ALL_PAIRED = 5  # with no more sites than this, each is every other's partner
MAX_LINKS = 8  # of one gateway
STEADY_S = 1.5  # for which the sites must have stayed the same, while members are still meeting
PATIENCE_S = 10.0  # or else this long after the first change


class PartnerLinks:
    """The part of the core that pairs sites on the publisher, and heeds that on a gateway."""

    def __init__(self, context: Context, sites: Sites) -> None:
        self.context, self._sites = context, sites
        self.wanted: list[Contact] = []
        # On the publisher: whom it has told each gateway to link to, and whom that reaches.
        self.given, self.reach = context.table(list[Contact]), context.table(dict[PeerId, int])
        self._told: tuple[Neighbour | None, frozenset[tuple[PeerId, int]]] = None, frozenset()
        self._groups: list[list[Neighbour]] = []
        self._changed_at = self._due_at = NEVER

    def pair(self, gateways: list[Neighbour]) -> None:
        """On the publisher, about once a second."""
        now, sites = self.context.now, by_site(gateways).values()
        groups = [sorted(group, key=lambda n: rank_of(n.id)) for group in sites]
        groups.sort(key=lambda group: group[0].id)
        if groups != self._groups:
            self._groups, self._changed_at = groups, now
            self._due_at = min(self._due_at, now + PATIENCE_S)
        if now < min(self._due_at, self._changed_at + STEADY_S):
            return
        self._changed_at = self._due_at = NEVER
        for gateway, contacts in _paired(groups).items():
            if contacts != self.given[gateway]:
                self.given[gateway] = contacts
                self.context.send(gateway, Partners(contacts))

    def on_partners(self, neighbour: Neighbour, message: Partners) -> None:
        if neighbour.is_origin:
            self.wanted, self._sites.has_changed = message.contacts, True

    def on_reach(self, neighbour: Neighbour, message: Reach) -> None:
        if self.context.is_publisher:
            self.reach[neighbour] = message.round_trips_ms

    def report(self) -> None:
        """On a gateway. Any link will do, and a worker behind a NAT may have no partner's."""
        neighbours, wanted = self.context.neighbours, {contact.peer for contact in self.wanted}
        origin = neighbours.get(self.context.publisher)
        if origin is None:
            return
        others = [
            n
            for n in neighbours.values()
            if n.site and n.site.rank is not None and n.rtt_s < NEVER
            if not (n.is_mate or n.is_origin or n.via)
        ]
        others.sort(key=lambda n: (n.id not in wanted, n.rtt_s))
        reach = {n.id: round(n.rtt_s * 1000) for n in others[:MAX_PARTNERS]}
        if (told := (origin, frozenset(reach.items()))) != self._told:
            self._told = told
            self.context.send(origin, Reach(reach))


def _paired(groups: list[list[Neighbour]]) -> dict[Neighbour, list[Contact]]:
    found: dict[Neighbour, list[Contact]] = {n: [] for group in groups for n in group}
    ranked = sorted(groups, key=lambda group: min(n.rtt_s for n in group))
    for (low, one), (high, other) in combinations(enumerate(ranked), 2):
        if high - low > EACH_WAY and len(ranked) > ALL_PAIRED:
            continue
        fewer, more = sorted((len(one), len(other)))
        for number in range(low, low + min(more, 2 * fewer)):
            pair = one[number % len(one)], other[number % len(other)]
            if all(len(found[n]) < MAX_LINKS for n in pair):
                for n, partner in (pair, pair[::-1]):
                    found[n].append(Contact(partner.id, partner.addresses))
    return found
