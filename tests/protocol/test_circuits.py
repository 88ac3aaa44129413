"""When a core calls through a neighbour, and when it keeps a relayed link."""

from pulsecast.protocol import actions, events
from pulsecast.protocol.overlay import circuits
from pulsecast.protocol.wire.messages import Contact, Have, Holdings, Peers, Pong, WantPeers
from tests.protocol.test_core import KEY
from tests.protocol.test_promises import Node, chain


class Home(Node):
    """It has dialled "hub", whose other neighbours cannot be dialled. A call takes a second."""

    def __init__(self, applied, others, punchable=()):
        self.punchable, self.pending, self.calls, self.most_calls = punchable, [], [], 0
        super().__init__(applied)
        self.handle(events.Disconnected("peer"))
        self.handle(events.Connected("hub", ("hub",), True))
        self.listing = Peers([(Contact(peer, (peer,)), 20) for peer in others], False)
        self.hear(Holdings(applied.id, []), self.listing, peer="hub")

    def handle(self, event):
        seen = len(self.done)
        super().handle(event)
        for action in self.done[seen:]:
            if isinstance(action, actions.Dial | actions.DialThrough):
                self.pending.append(action)

    def live(self, seconds):
        for _ in range(seconds):
            self.now += 1
            due, self.pending = self.pending, []
            calls = [action for action in due if isinstance(action, actions.DialThrough)]
            self.calls += calls
            self.most_calls = max(self.most_calls, len(calls))
            for action in due:
                self.handle(self.outcome(action))
            for peer, neighbour in list(self.neighbours.items()):
                ping = self.core.membership._states[neighbour].ping
                self.hear(Pong(ping[0] if ping else 0), peer=peer)
            self.hear(self.listing, peer="hub")
            self.core.history.signed_at = self.now  # as heartbeats do
            self.handle(events.Tick())

    def outcome(self, action):
        if isinstance(action, actions.Dial):
            return events.Disconnected(action.contact.peer)
        if action.peer in self.punchable or action.may_relay:
            via = None if action.peer in self.punchable else action.via
            return events.Connected(action.peer, (action.peer,), True, via)
        return events.Disconnected(action.peer)

    @property
    def neighbours(self):
        return self.core.context.neighbours

    @property
    def relayed(self):
        return {peer for peer, neighbour in self.neighbours.items() if neighbour.via}


def crowd(count):
    return [f"home{number}" for number in range(count)]


def test_holes_are_punched_until_the_node_has_its_links_and_then_no_more():
    node = Home(*chain(1), crowd(60), punchable=crowd(60))
    node.live(20)
    assert len(node.neighbours) >= node.core.context.settings.least_links
    assert {call.via for call in node.calls} == {"hub"}
    assert node.most_calls == circuits.MAX_CALLS
    calls = len(node.calls)
    node.live(30)
    assert len(node.calls) == calls


def test_a_node_whose_punches_all_fail_soon_leaves_the_relay_in_peace():
    node = Home(*chain(1), crowd(60))
    node.live(600)
    assert 30 < len(node.calls) <= circuits.CALL_BURST + 600 / circuits.CALL_EVERY_S
    assert not node.relayed


def test_one_peer_that_defeats_punching_is_tried_ever_more_rarely():
    node = Home(*chain(1), crowd(1))
    node.live(3600)
    assert 8 <= len(node.calls) <= 12


def test_a_peer_that_nobody_lists_any_more_is_called_once_and_forgotten():
    node = Home(*chain(1), crowd(1))
    node.listing = Peers([], False)
    node.live(600)
    assert len(node.calls) == 1
    assert "home0" not in node.core.address_book.entries


def test_a_banned_peer_is_not_called():
    node = Home(*chain(1), crowd(1))
    node.core.address_book.ban("home0")
    node.live(5)
    assert not node.calls


def test_a_starved_node_with_all_its_links_still_reaches_the_publisher():
    first, second = chain(2)
    node = Home(first, [])
    for peer in crowd(14):
        node.handle(events.Connected(peer, (peer,), True))
        node.core.membership._states[node.neighbours[peer]].is_random = peer in crowd(3)
    node.listing = Peers([(Contact(KEY.peer_id, ("far",)), 500)], False)
    node.hear(second, Have(second.id, b"\1"), peer="hub")
    node.live(30)
    assert node.relayed == {KEY.peer_id}


def test_a_node_that_stays_starved_searches_ever_more_slowly():
    first, second = chain(2)
    node = Home(first, crowd(60))
    node.hear(second, peer="hub")
    node.live(900)
    assert 15 < sum(call.may_relay for call in node.calls) < 30


def test_only_a_starved_node_takes_relayed_links_and_only_while_the_relay_is_behind():
    first, second = chain(2)
    node = Home(first, [*crowd(9), KEY.peer_id])
    node.live(60)
    node.hear(second, peer="hub")
    node.live(9)
    assert not node.relayed
    node.live(60)
    assert len(node.relayed) in (3, 4)  # a new one, until the next tick
    assert any(call.may_relay and call.peer == KEY.peer_id for call in node.calls)

    node.hear(WantPeers(), peer="hub")
    listed = {contact.peer for contact, _ in node.sent(Peers)[-1].contacts}
    assert not listed & node.relayed  # as nobody could reach them through us

    node.hear(Holdings(second.id, []), peer="hub")
    node.live(3)
    assert not node.relayed
