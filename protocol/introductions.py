"""Hole punching: a neighbour that two unreachable nodes share tells each where it sees the other.

Both then dial at once, from the ports that they reach that neighbour by. Nothing is relayed if it
fails, since the neighbour is a member and passes pieces on anyway.
"""

from pulsecast.protocol.actions import Punch
from pulsecast.protocol.context import Context, Neighbour
from pulsecast.protocol.membership import Membership
from pulsecast.protocol.messages import Introduction, WantIntroduction


class Introductions:
    def __init__(self, context: Context, membership: Membership) -> None:
        self.context = context
        self._membership = membership

    def on_want(self, asker: Neighbour, message: WantIntroduction) -> None:
        other = self.context.neighbours.get(message.peer)
        if other and other is not asker and other.seen_at and asker.seen_at:
            self.context.send(other, Introduction(asker.id, asker.seen_at, False))
            self.context.send(asker, Introduction(other.id, other.seen_at, True))

    def on_introduction(self, via: Neighbour, message: Introduction) -> None:
        context, peer = self.context, message.peer
        if peer in context.neighbours or peer == context.me or self._membership.is_banned(peer):
            return
        if not message.dials or self._membership.begin_punching(peer):
            context.actions.append(Punch(peer, via.id, message.address, message.dials))
