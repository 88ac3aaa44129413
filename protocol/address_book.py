"""The members that a node knows of, and how dialling each has gone."""

from collections.abc import Iterable
from dataclasses import dataclass

from pulsecast.protocol.context import NEVER, Context
from pulsecast.protocol.wire.identity import PeerId
from pulsecast.protocol.wire.messages import MAX_ADDRESSES, Contact

NEARER_BY_S = 0.01


@dataclass(slots=True)
class KnownPeer:
    """One known member, and how dialling it has gone."""

    contact: Contact
    is_bootstrap: bool = False
    was_neighbour: bool = False
    rtt_s: float = NEVER  # measured, or else an upper bound by way of whoever named it
    at_least_s: float | None = None  # the round trip cannot be less, by the same triangles
    shared: PeerId = ""  # a neighbour that it was last known to have
    failures: int = 0
    retry_at: float = 0.0
    is_silent: bool = False  # the last dial failed
    was_left: bool = False  # the last link ended by our choice, and not by a fault
    site: str = ""  # the name that it gave, when it was a neighbour
    is_vouched_for: bool = False  # listed as someone's neighbour since we last called it
    call_wait_s: float = 0.0  # between calls through `shared`
    call_at: float = 0.0

    @property
    def guess_s(self) -> float:
        """One that is as far from a third member as we are may well be close to us."""
        if self.was_neighbour or self.at_least_s is None:
            return self.rtt_s
        return min(self.rtt_s, 4 * self.at_least_s + NEARER_BY_S)

    def may_be_within(self, rtt_s: float) -> bool:
        """Whether it has never been tried, and all that is known allows it to be so near."""
        is_untried = not (self.was_neighbour or self.failures)
        return is_untried and self.at_least_s is not None and self.at_least_s < rtt_s


class AddressBook:
    """The part of the core that knows members' addresses, and who is banned."""

    def __init__(
        self, context: Context, bootstrap: Iterable[Contact], remembered: Iterable[Contact]
    ) -> None:
        self.context = context
        self.entries = {c.peer: KnownPeer(c, was_neighbour=True) for c in remembered}
        for contact in bootstrap:
            known = self.entries.get(contact.peer, KnownPeer(contact)).contact.addresses
            addresses = tuple(dict.fromkeys(contact.addresses + known))[:MAX_ADDRESSES]
            self.entries[contact.peer] = KnownPeer(
                Contact(contact.peer, addresses), is_bootstrap=True
            )
        self.entries.pop(context.me, None)
        self._banned_until: dict[PeerId, float] = {}

    def remembered(self) -> list[Contact]:
        """Members worth dialling after a restart, the present neighbours first."""
        entries = [e for e in self.entries.values() if e.was_neighbour and e.contact.addresses]
        entries.sort(key=lambda entry: entry.contact.peer not in self.context.neighbours)
        return [entry.contact for entry in entries[:64]]

    def is_isolated(self) -> bool:
        """Whether the publisher is the only member that this node has been able to link to."""
        direct = [n for n in self.context.neighbours.values() if not n.via]
        if len(direct) != 1 or not direct[0].is_origin:
            return False
        return any(e.is_silent and not e.was_neighbour for e in self.entries.values())

    def is_banned(self, peer: PeerId) -> bool:
        return self._banned_until.get(peer, -NEVER) > self.context.now

    def ban(self, peer: PeerId) -> None:
        self._banned_until[peer] = self.context.now + self.context.settings.ban_s
        if len(self._banned_until) > 4096:
            del self._banned_until[next(iter(self._banned_until))]

    def strangers(self) -> list[KnownPeer]:
        """Those that could be dialled, and are not neighbours."""
        neighbours, banned = self.context.neighbours, self._banned_until
        return [
            entry
            for peer, entry in self.entries.items()
            if entry.contact.addresses
            and peer not in neighbours
            and not (peer in banned and self.is_banned(peer))
        ]

    def learn(self, contact: Contact) -> KnownPeer | None:
        context = self.context
        if contact.peer in self.entries or contact.peer == context.me or not contact.addresses:
            return self.entries.get(contact.peer)
        if len(self.entries) >= context.settings.max_contacts:
            spare = [
                peer
                for peer, entry in self.entries.items()
                if not entry.is_bootstrap and peer not in context.neighbours
            ]
            context.rng.shuffle(spare)
            spare.sort(key=lambda p: (not self.entries[p].failures, self.entries[p].was_neighbour))
            for peer in spare[: len(self.entries) // 4]:
                del self.entries[peer]
        self.entries[contact.peer] = KnownPeer(contact)
        return self.entries[contact.peer]
