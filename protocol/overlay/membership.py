"""Who a node's neighbours are: dialling, peer exchange and liveness.

A node keeps a few links to random members and a few to the nearest that it can find. Neighbours
list their own neighbours with round trips, so a near peer's near peers are tried first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from heapq import nsmallest

from pulsecast.protocol.actions import Dial, Drop
from pulsecast.protocol.address_book import NEARER_BY_S, AddressBook, KnownPeer
from pulsecast.protocol.context import NEVER, Context, Neighbour
from pulsecast.protocol.events import Introduced
from pulsecast.protocol.history import History
from pulsecast.protocol.overlay.circuits import Circuits
from pulsecast.protocol.sites.links import SiteLinks
from pulsecast.protocol.sites.mates import Sites
from pulsecast.protocol.wire.identity import PeerId
from pulsecast.protocol.wire.messages import (
    GATEWAYS,
    MAX_ADDRESSES,
    Contact,
    Peers,
    Ping,
    Pong,
    WantPeers,
)

LISTED_NEIGHBOURS = 16
LISTED_OTHERS = 8
LISTED_ALIKE = 4
MAX_BACKOFF_S = 30.0  # so that a member which is back is found within an RL step
BOOTSTRAP_BACKOFF_S = 3.0  # for peers without which the node may have no swarm
MAX_FAILURES = 12  # in a row, which takes minutes; then the member is forgotten
INFORMED_S = 0.1  # besides two round trips, by which a new neighbour has had a list of peers
SETTLE_S = 2.0  # a new link is left alone for this long
RIDE_S = 2.0  # for a further model's head to come over the links that there are; it then grows
RIDERS_LINKS = 2  # that such a model keeps for its own sake


@dataclass(slots=True)
class _LinkState:
    is_random: bool = False
    was_called: bool = False  # this node reached it by way of a circuit
    is_crowded: bool = False
    ping: tuple[int, float] | None = None  # its number, and when it was sent
    timings: int = 0
    reassured_at: float = 0.0


class Membership:
    """The part of the core that chooses neighbours, and notices when one has gone silent."""

    def __init__(
        self,
        context: Context,
        address_book: AddressBook,
        history: History,
        sites: Sites,
        links: SiteLinks,
        drop: Callable[[Neighbour, str], None],
    ) -> None:
        self.context = context
        self._address_book, self._history, self._drop = address_book, history, drop
        self._ride_s = RIDE_S
        self._sites, self._links = sites, links
        self._circuits = Circuits(context, address_book, history, drop)
        self._dialling: dict[PeerId, bool] = {}  # whether each is to be a random link
        self._states, self._pings = context.table(_LinkState), 0
        self._exchange_s = self._seek_s = 1.0
        self._seek_at = context.now + SETTLE_S
        self._exchange_at = context.now + self._exchange_s
        self._rescue_at = context.now + (RIDE_S if context.settings.is_riding else 1.0)
        self._rotate_at = context.now + context.settings.rotate_s * (0.5 + context.rng.random())

    def joined(self, neighbour: Neighbour) -> None:
        is_random = self._dialling.pop(neighbour.id, False) and neighbour.dialled
        self._states[neighbour] = _LinkState(is_random, self._circuits.joined(neighbour))
        entry = self._address_book.learn(Contact(neighbour.id, neighbour.addresses))
        if entry:
            kept = entry.contact.addresses if entry.is_bootstrap or neighbour.dialled else ()
            addresses = tuple(dict.fromkeys(neighbour.addresses + kept))[:MAX_ADDRESSES]
            entry.contact, entry.was_neighbour = Contact(neighbour.id, addresses), True
            entry.is_silent = False
        self._ping(neighbour)

    def left(self, peer: PeerId, neighbour: Neighbour | None) -> None:
        """A link has closed or a dial has failed. Either way, wait before the next try."""
        context, entry = self.context, self._address_book.entries.get(peer)
        is_random = self._dialling.pop(peer, None)
        if is_random is not None and self._circuits.try_again(peer):
            self._dialling[peer] = is_random
        if entry is None:
            return
        entry.is_silent = neighbour is None
        lasted = neighbour is not None and context.now - neighbour.since > 5 * SETTLE_S
        entry.failures = 0 if lasted else entry.failures + 1
        vital = entry.is_bootstrap or peer == context.publisher or not context.neighbours
        limit_s = BOOTSTRAP_BACKOFF_S if vital else MAX_BACKOFF_S
        wait_s = min(0.25 * 2 ** min(entry.failures, 10), limit_s)
        entry.retry_at = context.now + wait_s * (0.5 + context.rng.random())
        kept = entry.is_bootstrap or entry.was_neighbour or peer == context.publisher
        if entry.failures > MAX_FAILURES and not kept and entry.call_at <= context.now:
            del self._address_book.entries[peer]

    def admits(self, peer: PeerId) -> bool:
        """Whether it may become a neighbour. If not, its link is closed."""
        context, is_banned = self.context, self._address_book.is_banned(peer)
        is_full = (
            len(context.neighbours) >= context.settings.max_links and peer != context.publisher
        )
        if is_banned or (is_full and not self._make_room()):
            context.actions.append(Drop(peer, "banned" if is_banned else "no room", False))
            self.left(peer, None)
            return False
        return True

    def _make_room(self) -> bool:
        """A crowd that knows only this node could not join, so let go of one that knows others."""
        now = self.context.now
        for neighbour in reversed(self.context.neighbours.values()):  # the mesh keeps the oldest
            is_informed = now - neighbour.since > 2 * neighbour.rtt_s + INFORMED_S
            if is_informed and not (neighbour.dialled or self._links.serves(neighbour)):
                self._leave(neighbour, "to make room")
                return True
        return False

    def receiving(self, neighbour: Neighbour) -> None:
        """On a slow link its pings may be stuck behind bulk data, so answer them unasked."""
        now, state = self.context.now, self._states[neighbour]
        neighbour.heard_at = neighbour.delivered_at = now
        if now - state.reassured_at > self.context.settings.ping_s / 2 and not neighbour.is_mirror:
            state.reassured_at = now
            self.context.send(neighbour, Pong(0))

    def on_ping(self, neighbour: Neighbour, message: Ping) -> None:
        self.context.send(neighbour, Pong(message.number))

    def on_pong(self, neighbour: Neighbour, message: Pong) -> None:
        state = self._states[neighbour]
        if state.ping and state.ping[0] == message.number:
            is_first = neighbour.rtt_s == NEVER
            neighbour.rtt_s = min(neighbour.rtt_s, self.context.now - state.ping[1])
            state.ping, state.timings = None, state.timings + 1
            self._sites.judge(neighbour)
            self._sites.has_changed |= is_first
            if is_first:  # by now it has timed us too, and can use our timings
                self._send_peers(neighbour)
            if entry := self._address_book.entries.get(neighbour.id):
                entry.rtt_s = neighbour.rtt_s

    def on_want_peers(self, neighbour: Neighbour, _: WantPeers) -> None:
        self._send_peers(neighbour)

    def on_peers(self, neighbour: Neighbour, message: Peers) -> None:
        self._states[neighbour].is_crowded = message.crowded
        if not self.context.settings.explore:
            return
        for contact, rtt_ms in message.contacts:
            entry = self._address_book.learn(contact)
            if entry and rtt_ms is not None and not entry.was_neighbour:
                entry.rtt_s = min(entry.rtt_s, neighbour.rtt_s + rtt_ms / 1000)
                if neighbour.rtt_s < NEVER:
                    gap_s = abs(neighbour.rtt_s - rtt_ms / 1000)
                    entry.at_least_s = max(entry.at_least_s or 0.0, gap_s)
            if entry and rtt_ms is not None:
                entry.is_vouched_for = True
                if neighbour.dialled and not self._states[neighbour].was_called:
                    entry.shared = neighbour.id
            if entry and entry.failures and not entry.is_bootstrap and rtt_ms is not None:
                entry.contact = contact  # it is alive, and may have moved
        self.fill()

    def tick(self, stale: bool, busy: bool, is_applying: bool, vital: set[Neighbour]) -> None:
        """Links are given up only while no patch is under way, and `vital` ones never."""
        context, settings = self.context, self.context.settings
        if settings.is_riding:
            self._ride(stale, busy)
            return
        for neighbour in list(context.neighbours.values()):
            silent_s = context.now - neighbour.heard_at
            if silent_s > settings.silence_s:
                self._drop(neighbour, f"silent for {silent_s:.0f} s")
            elif self._states[neighbour].ping is None and (
                silent_s > settings.ping_s or self._may_be_nearer(neighbour)
            ):
                self._ping(neighbour)
        if settings.explore and not busy:
            self._trim(vital)
            self._improve()
            self._seek_mates()
        if stale and context.now >= self._rescue_at:
            self._rescue()
        if context.is_publisher:
            for neighbour in self._links.take_surplus():
                self._send_peers(neighbour)
        if entry := self._circuits.tick(is_applying, self._dialling):
            self._dial(entry, False, may_relay=bool(entry.failures))
        self.fill()
        if settings.explore and context.neighbours and context.now >= self._exchange_at:
            self._exchange_s = min(1.5 * self._exchange_s, 30.0)
            self._exchange_at = context.now + self._exchange_s
            near = sorted(context.neighbours.values(), key=lambda n: n.rtt_s)
            context.send(near[int(context.rng.random() ** 2 * len(near))], WantPeers())

    def fill(self) -> None:
        context, settings = self.context, self.context.settings
        if settings.is_riding:
            is_lonely = context.is_publisher and not (context.neighbours or self._dialling)
            for entry in self._candidates()[:1] if is_lonely else ():
                self._dial(entry, True)
            return
        if not settings.explore or not context.neighbours:
            for entry in self._candidates():
                if entry.is_bootstrap:
                    self._dial(entry, True)
        needed = self._links.needed
        if settings.explore:
            self._dial_needed()
        roles = [self._states[n].is_random for n in self._chosen()]
        roles += [is_random for peer, is_random in self._dialling.items() if peer not in needed]
        random_gap = settings.random_links - sum(roles)
        near_gap = self._near_wanted() - roles.count(False)
        if near_gap > 0 and self._rivals() > settings.crowded_links:  # or a crowd would never rest
            near_gap = 0
        if not settings.explore or max(random_gap, near_gap) <= 0:
            return
        candidates = self._candidates()
        context.rng.shuffle(candidates)
        candidates.sort(key=lambda entry: min(entry.failures, 2))
        for entry in candidates[: max(random_gap, 0)]:
            self._dial(entry, True)
        candidates = candidates[max(random_gap, 0) :]
        candidates.sort(key=lambda entry: (min(entry.failures, 2), entry.guess_s))
        for entry in candidates[: max(near_gap, 0)]:
            self._dial(entry, False)

    def introduced(self, event: Introduced) -> None:
        for contact in event.contacts:
            entry = self._address_book.learn(contact)
            if entry and contact.peer not in self.context.neighbours:
                addresses = (*contact.addresses, *entry.contact.addresses)
                known = Contact(contact.peer, tuple(dict.fromkeys(addresses))[:MAX_ADDRESSES])
                entry.contact, entry.retry_at, self._ride_s = known, 0.0, RIDE_S
                self._rescue_at = min(self._rescue_at, self.context.now + RIDE_S)
        self.fill()

    def _ride(self, stale: bool, busy: bool) -> None:
        """Whoever has made the links watches them. This adds one only if no head comes."""
        context, neighbours = self.context, self.context.neighbours
        for neighbour in neighbours.values():
            if self._states[neighbour].ping is None and self._may_be_nearer(neighbour):
                self._ping(neighbour)
        own = [n for n in neighbours.values() if n.dialled and not n.is_origin]
        if len(own) > RIDERS_LINKS and not busy:
            self._leave(own[0], "later links have replaced it")
        is_unheard = stale or self._history.head is None or self._history.is_inherited
        is_far = context.publisher in self._address_book.entries.keys() - neighbours.keys()
        if neighbours and not (is_unheard and is_far):
            self._rescue_at, self._ride_s = context.now + RIDE_S, RIDE_S
        elif context.now >= self._rescue_at:
            origin = [e for e in self._candidates() if e.contact.peer == context.publisher]
            self._dial(origin[0], True) if origin and not origin[0].failures else self._rescue()
            self._ride_s = min(1.5 * self._ride_s, context.settings.rotate_s)
            self._rescue_at = context.now + self._ride_s
        self.fill()

    def seek_sources(self) -> None:
        """The parts that it is linked to lack something. Try the publisher, and other members."""
        context = self.context
        if context.settings.explore and len(self._dialling) < 2 and (found := self._candidates()):
            found = [entry for entry in found if entry.contact.peer == context.publisher] or found
            self._dial(context.rng.choice(found), True)

    def _dial_needed(self) -> None:
        context, book = self.context, self._address_book
        for peer, contact in self._links.needed.items():
            if peer in context.neighbours or peer in self._dialling or book.is_banned(peer):
                continue
            entry = book.learn(contact)
            if entry and (entry.was_left or entry.retry_at <= context.now):
                self._dial(entry, False)

    def _may_be_nearer(self, neighbour: Neighbour) -> bool:
        """A node that is starting answers slowly, which can make a mate look far away."""
        is_far = neighbour.rtt_s >= self.context.settings.site_rtt_s
        return (
            is_far and self.context.now - neighbour.since > 2 ** self._states[neighbour].timings - 1
        )

    def _near_wanted(self) -> int:
        """Uploaders share their uplinks evenly, so a node that few have dialled would be slow."""
        settings, neighbours = self.context.settings, self.context.neighbours.values()
        is_member = self._sites.rank is None  # of a large site, where only mates are of use
        given = sum(
            n.id in self._links.needed or not (n.dialled or n.anchor or n.via)
            for n in neighbours
            if n.is_mate or not is_member
        )
        lacking = settings.least_links - given - (0 if is_member else settings.random_links)
        return max(settings.near_links, lacking)

    def _rivals(self, with_joiners: bool = False) -> int:
        """Neighbours that compete for this node's uplink, and could go elsewhere."""
        is_origin = self.context.is_publisher
        return sum(
            (with_joiners or n.applied is not None)
            and (is_origin or not n.is_fed_at_home)
            and not self._links.serves(n)
            for n in self.context.neighbours.values()
        )

    def _chosen(self) -> list[Neighbour]:
        neighbours, needed = self.context.neighbours.values(), self._links.needed
        return [
            n
            for n in neighbours
            if n.dialled and not (self._states[n].is_crowded or n.via or n.id in needed)
        ]

    def _trim(self, vital: set[Neighbour]) -> None:
        context, settings = self.context, self.context.settings
        direct = [n for n in context.neighbours.values() if not n.via]
        spare = [n for n in direct if n.id not in self._links.needed and n not in vital]
        settled = [n for n in spare if context.now - n.since > SETTLE_S]
        crowded = [n for n in settled if self._states[n].is_crowded and n.dialled]
        if crowded and len(direct) - len(crowded) >= settings.random_links:
            self._leave(crowded[0], "it is crowded")
        random = [
            n for n in settled if self._states[n].is_random and not self._states[n].is_crowded
        ]
        if len(random) > settings.random_links:
            self._leave(min(random, key=lambda n: n.since), "rotated out")
        timed = [n for n in self._chosen() if not self._states[n].is_random and n.rtt_s < NEVER]
        for neighbour in sorted(timed, key=lambda n: (not n.is_mate, n.rtt_s))[
            self._near_wanted() :
        ]:
            if neighbour not in vital:
                self._leave(neighbour, "a nearer peer was found")

    def _improve(self) -> None:
        context, settings = self.context, self.context.settings
        near = [n.rtt_s * (not n.is_mate) for n in self._chosen() if not self._states[n].is_random]
        if len(self._dialling) > 1 or len(near) != self._near_wanted():
            return
        if context.now >= self._rotate_at and (candidates := self._candidates()):
            self._rotate_at = context.now + settings.rotate_s
            self._dial(context.rng.choice(candidates), True)
        elif max(near, default=0) > NEARER_BY_S and (candidates := self._candidates()):
            best = min(candidates, key=lambda entry: (entry.failures > 0, entry.guess_s))
            if 1.5 * best.guess_s + NEARER_BY_S < max(near) and not best.failures:
                self._dial(best, False)

    def _seek_mates(self) -> None:
        """A small site could stay in parts, each content with its neighbours in other sites."""
        context, limit_s = self.context, self.context.settings.site_rtt_s
        is_small = len(self._sites.gateways) < GATEWAYS and not context.is_publisher
        if not is_small or context.now < self._seek_at or self._dialling:
            return
        self._seek_s = min(1.5 * self._seek_s, context.settings.rotate_s)
        self._seek_at = context.now + self._seek_s
        if possible := [entry for entry in self._candidates() if entry.may_be_within(limit_s)]:
            self._dial(min(possible, key=lambda entry: entry.rtt_s + entry.guess_s * 4), False)
        elif origin := context.neighbours.get(context.publisher):
            context.send(origin, WantPeers())

    def _rescue(self) -> None:
        """No heartbeat is arriving, so these neighbours may be cut off too: try someone else."""
        context = self.context
        self._rescue_at = context.now + BOOTSTRAP_BACKOFF_S
        if candidates := self._candidates():
            likely = [
                e for e in candidates if e.is_bootstrap or e.contact.peer == context.publisher
            ]
            lost = [e for e in candidates if e.was_neighbour]
            self._dial(context.rng.choice(context.rng.choice([likely, lost]) or candidates), True)

    def _leave(self, neighbour: Neighbour, reason: str) -> None:
        self._drop(neighbour, reason)
        if entry := self._address_book.entries.get(neighbour.id):
            entry.retry_at = self.context.now + MAX_BACKOFF_S
            entry.was_left = True

    def _candidates(self) -> list[KnownPeer]:
        now, dialling = self.context.now, self._dialling
        strangers = self._address_book.strangers()
        return [e for e in strangers if e.retry_at <= now and e.contact.peer not in dialling]

    def _dial(self, entry: KnownPeer, is_random: bool, may_relay: bool = False) -> None:
        self._dialling[entry.contact.peer], entry.was_left = is_random, False
        if may_relay:
            self._circuits.call(entry, may_relay)
        else:
            self.context.actions.append(Dial(entry.contact))

    def _ping(self, neighbour: Neighbour) -> None:
        self._pings += 1
        self._states[neighbour].ping = (self._pings, self.context.now)
        self.context.send(neighbour, Ping(self._pings))

    def _alike(self, to: Neighbour, entries: list[KnownPeer]) -> list[KnownPeer]:
        """Those that may share its site. Most members meet the publisher, so it introduces them."""
        name = to.site.name if to.site else ""
        met = [e for e in entries if e.was_neighbour and e.rtt_s < NEVER and e.site == name]
        met = [e for e in met if e.contact.peer != to.id and not e.is_silent]
        return nsmallest(LISTED_ALIKE, met, key=lambda entry: abs(entry.rtt_s - to.rtt_s))

    def _send_peers(self, to: Neighbour) -> None:
        context = self.context
        linked = [
            n for n in context.neighbours.values() if n is not to and n.addresses and not n.via
        ]
        listed: list[tuple[Contact, int | None]] = [
            (Contact(n.id, n.addresses), None if n.rtt_s == NEVER else round(n.rtt_s * 1000))
            for n in context.rng.sample(linked, min(len(linked), LISTED_NEIGHBOURS))
        ]
        entries = list(self._address_book.entries.values())
        if context.is_publisher:
            listed += [
                (e.contact, round(min(e.rtt_s, 60) * 1000)) for e in self._alike(to, entries)
            ]
        others = context.rng.sample(entries, min(len(entries), LISTED_OTHERS))
        listed += [
            (entry.contact, None)
            for entry in others
            if not entry.failures and entry.contact.peer not in context.neighbours
        ]
        # A crowd of joiners must not push out the neighbours that can pass a patch on at once.
        rivals = self._rivals(with_joiners=not to.applied)
        is_spare = context.is_publisher and self._links.is_surplus(to)
        context.send(to, Peers(listed, is_spare or rivals > context.settings.crowded_links))
