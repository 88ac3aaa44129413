"""When to call a member that cannot be dialled, through a neighbour that the two share.

A call is a circuit, on which both ends try to punch a hole. Where none opens, the circuit is worth
keeping only if the relay lacks the weights: it would carry the same bytes, and more slowly, than if
it served them itself. So only a node that is getting nothing keeps one, until the relay catches up.
"""

from collections.abc import Callable, Container

from pulsecast.protocol.actions import DialThrough
from pulsecast.protocol.address_book import AddressBook, KnownPeer
from pulsecast.protocol.context import Context, Neighbour
from pulsecast.protocol.history import History
from pulsecast.protocol.wire.identity import PeerId

MAX_CALLS = 4  # at once
# A node behind a NAT that defeats punching must not keep the relay busy for ever.
CALL_BURST = 16
CALL_EVERY_S = 30.0  # once that many have failed
FIRST_RETRY_S, LAST_RETRY_S = 10.0, 600.0  # for one peer
FIRST_SEARCH_S, LAST_SEARCH_S = 2.0, 60.0  # between the tries of a node that is starved


class Circuits:
    """The part of the core that decides whom to call through a neighbour, and when."""

    def __init__(
        self,
        context: Context,
        address_book: AddressBook,
        history: History,
        drop: Callable[[Neighbour, str], None],
    ) -> None:
        self.context = context
        self._address_book, self._history, self._drop = address_book, history, drop
        self._calling: set[PeerId] = set()
        self._owed_until = self._fed_at = self._search_at = context.now
        self._search_wait_s = FIRST_SEARCH_S

    def try_again(self, peer: PeerId) -> bool:
        """A dial or a call has failed. Returns whether the peer is now being called."""
        context, entry = self.context, self._address_book.entries.get(peer)
        if peer in self._calling:
            self._calling.remove(peer)
            return False
        if entry is None or not entry.is_vouched_for or entry.call_at > context.now:
            return False
        if entry.shared not in context.neighbours or self._address_book.is_banned(peer):
            return False
        owed_s = max(self._owed_until - context.now, 0.0) + CALL_EVERY_S
        if len(self._calling) >= MAX_CALLS or owed_s > CALL_BURST * CALL_EVERY_S:
            return False
        self._owed_until = context.now + owed_s
        entry.call_wait_s = min(max(2 * entry.call_wait_s, FIRST_RETRY_S), LAST_RETRY_S)
        entry.call_at, entry.is_vouched_for = context.now + entry.call_wait_s, False
        self.call(entry, may_relay=False)
        return True

    def joined(self, neighbour: Neighbour) -> bool:
        """Returns whether this node has reached it by way of a circuit."""
        if was_called := neighbour.id in self._calling:
            self._calling.remove(neighbour.id)
            self._owed_until -= 0.0 if neighbour.via else CALL_EVERY_S
        if not neighbour.via and (entry := self._address_book.entries.get(neighbour.id)):
            entry.call_wait_s = entry.call_at = 0.0
        return was_called and neighbour.dialled

    def tick(self, is_applying: bool, dialling: Container[PeerId]) -> KnownPeer | None:
        """Returns a member to try by any means, if the node is starved and it is time to."""
        context, history = self.context, self._history
        neighbours = context.neighbours.values()
        if is_applying or not history.is_behind:
            self._fed_at = context.now
        else:
            self._fed_at = max([self._fed_at, *(n.delivered_at for n in neighbours)])
        self._trim([n for n in neighbours if n.via and n.dialled])
        if context.now < self._fed_at + context.settings.starved_s:
            self._search_at, self._search_wait_s = context.now, FIRST_SEARCH_S
            return None
        if context.now < self._search_at or len(self._calling) >= MAX_CALLS:
            return None
        strangers = (e for e in self._address_book.strangers() if e.contact.peer not in dialling)
        if not (entries := [entry for entry in strangers if self._is_behind(entry.shared)]):
            return None
        self._search_at = context.now + self._search_wait_s
        self._search_wait_s = min(1.25 * self._search_wait_s, LAST_SEARCH_S)
        # It may be that only the publisher has what we lack.
        origin = [entry for entry in entries if entry.contact.peer == context.publisher]
        return context.rng.choice(context.rng.choice([origin, entries]) or entries)

    def call(self, entry: KnownPeer, may_relay: bool) -> None:
        self._calling.add(entry.contact.peer)
        self.context.actions.append(DialThrough(entry.contact.peer, entry.shared, may_relay))

    def _trim(self, relayed: list[Neighbour]) -> None:
        relayed.sort(key=lambda n: max(n.since, n.delivered_at), reverse=True)
        for place, neighbour in enumerate(relayed):
            if not self._is_behind(neighbour.via):
                self._drop(neighbour, "its relay has caught up")
            elif place >= self.context.settings.relayed_links:
                self._drop(neighbour, "other relayed links are of more use")

    def _is_behind(self, relay: PeerId | None) -> bool:
        neighbour, goal = self.context.neighbours.get(relay or ""), self._history.goal
        return bool(neighbour and goal and neighbour.applied != goal.id)
