"""Which neighbours share this node's site, and which members of it are gateways.

A site's members are ranked by a hash of their ids, and the first few are its *gateways*. Nobody is
elected: each node ranks its own mates and those that they list, and gateways link to each other.
A list holds only live links, so a member that has gone drops out of every view with no timeout.
"""

from bisect import insort
from functools import lru_cache

from blake3 import blake3

from pulsecast.protocol.address_book import AddressBook
from pulsecast.protocol.context import NEVER, Context, Neighbour
from pulsecast.protocol.wire.identity import PeerId
from pulsecast.protocol.wire.messages import GATEWAYS, Contact, Site

RELIEF_S = 3.0  # that a member which has lost its gateway takes to link to the next


@lru_cache(maxsize=1 << 15)
def rank_of(peer: PeerId) -> bytes:
    return blake3(peer.encode()).digest(8)


@lru_cache(maxsize=1024)
def stripes(rank: int | None, gateways: int, count: int = GATEWAYS) -> int:
    """That gateway's own units. There are 16 stripes, and stripe s has every 16th unit from s."""
    own = () if rank is None else range(rank, GATEWAYS, max(gateways, 1))
    repeats = ((1 << (count // GATEWAYS + 1) * GATEWAYS) - 1) // ((1 << GATEWAYS) - 1)
    return sum(1 << stripe for stripe in own) * repeats & (1 << count) - 1


def by_site(gateways: list[Neighbour]) -> dict[str, list[Neighbour]]:
    """Two that list each other share a site, even while they differ on who is first in it."""
    told = {n.id: n.site for n in gateways if n.site}
    lists = {peer: {contact.peer for contact in site.mates} for peer, site in told.items()}
    names = {peer: site.first for peer, site in told.items()}
    for peer, listed in lists.items():
        for mate in sorted(listed & lists.keys()):
            if peer in lists[mate] and (gone := names[mate]) != (kept := names[peer]):
                names = {p: kept if name == gone else name for p, name in names.items()}
    groups: dict[str, list[Neighbour]] = {}
    for gateway in gateways:
        groups.setdefault(names[gateway.id], []).append(gateway)
    return groups


class Sites:
    """The part of the core that knows who is in its site."""

    def __init__(self, context: Context, address_book: AddressBook) -> None:
        self.context = context
        self.mates: list[Neighbour] = []  # by rank
        self.gateways = self.candidates = [Contact(context.me, ())]  # as taken, and as heard of
        self.rank: int | None = 0  # None if this node is no gateway
        self.has_changed = True  # or may have, since `SiteLinks` last looked
        self._address_book = address_book
        self._relieved_until = -NEVER
        # After it has listed a mate that nobody else knows, and that is not there.
        self._doubted_until = context.table(float)

    @property
    def name(self) -> str:
        return self.context.settings.site or self.gateways[0].peer[-12:]

    @property
    def is_gateway(self) -> bool:
        """Of a site that has other members."""
        return self.rank is not None and bool(self.mates)

    def own(self, count: int = GATEWAYS) -> int:
        return stripes(self.rank, len(self.gateways), count)

    def gateway_of(self, member: PeerId) -> Contact:
        return self.candidates[rank_of(member)[-1] % len(self.candidates)]

    def on_site(self, neighbour: Neighbour, message: Site) -> None:
        neighbour.site, self.has_changed = message, True
        if entry := self._address_book.entries.get(neighbour.id):
            entry.site = message.name
        self.judge(neighbour)

    def judge(self, neighbour: Neighbour) -> None:
        """Decide whether it is a mate. A name on either side overrides the round trip."""
        settings, site = self.context.settings, neighbour.site
        is_near = bool(settings.site) or neighbour.rtt_s < settings.site_rtt_s
        is_mate = site is not None and site.name == settings.site and is_near and not neighbour.via
        if is_mate != neighbour.is_mate:
            neighbour.is_mate, self.has_changed = is_mate, True
            if is_mate:
                insort(self.mates, neighbour, key=lambda mate: rank_of(mate.id))
            else:
                self.mates.remove(neighbour)

    def left(self, neighbour: Neighbour | None) -> None:
        """A link has closed, or a dial has failed."""
        self.has_changed = True
        if neighbour and neighbour.is_mate:
            self.mates.remove(neighbour)
            if any(contact.peer == neighbour.id for contact in (*self.gateways, *self.candidates)):
                self.rank_members()

    def rank_members(self) -> None:
        """Hearsay says whom to dial. Only a gateway that answers relieves this node of the job."""
        context = self.context
        linked = {n.id: Contact(n.id, n.addresses) for n in self.mates[: GATEWAYS + 1]}
        linked[context.me] = Contact(context.me, ())
        self.candidates = self._first_of(self._listed() | linked)
        is_outranked = all(contact.peer != context.me for contact in self.candidates)
        if is_outranked and self.gateway_of(context.me).peer in linked:
            self._relieved_until = NEVER
        else:
            self._relieved_until = min(self._relieved_until, context.now + RELIEF_S)
            self.has_changed |= is_outranked
        is_member = is_outranked and context.now < self._relieved_until
        self.gateways = self.candidates if is_member else self._first_of(linked)
        ranked = [contact.peer for contact in self.gateways]
        self.rank = ranked.index(context.me) if context.me in ranked else None

    def _first_of(self, members: dict[PeerId, Contact]) -> list[Contact]:
        context = self.context
        ranked = sorted(members.keys() - {context.publisher}, key=rank_of)[:GATEWAYS]
        return [members[peer] for peer in ranked or [context.me]]

    def _listed(self) -> dict[PeerId, Contact]:
        """Members that only mates have links to. One that does not answer is dead, or made up."""
        context, entries = self.context, self._address_book.entries
        listers: dict[PeerId, tuple[Contact, list[Neighbour]]] = {}
        neighbours = context.neighbours
        for mate in self.mates:
            if self._doubted_until[mate] > context.now:
                self.has_changed = True
            elif mate.site:
                for contact in mate.site.mates:
                    if contact.peer in listers:
                        listers[contact.peer][1].append(mate)
                    elif contact.peer not in neighbours:
                        listers[contact.peer] = contact, [mate]
        listed = {}
        for contact, mates in listers.values():
            entry = entries.get(contact.peer)
            if not (entry and entry.is_silent and entry.retry_at > context.now):
                listed[contact.peer] = contact
                continue
            self.has_changed = True
            if len(mates) == 1 and not entry.was_neighbour:
                self._doubted_until[mates[0]] = context.now + context.settings.ban_s
        return listed
