"""Answering requests. They wait here, not in the driver, so that they can still be cancelled.

A piece that is sent at full speed is passed on soonest. So mates, who are near, are sent their
pieces one after another rather than side by side.
"""

from collections import deque
from dataclasses import dataclass, field

from pulsecast.protocol.actions import Action, ServeBlob, ServeBlock, ServePiece
from pulsecast.protocol.context import NEVER, Context, Neighbour
from pulsecast.protocol.errors import PeerError
from pulsecast.protocol.exchange.mate_order import MateOrder
from pulsecast.protocol.wire.messages import Cancel
from pulsecast.protocol.wire.parts import WIDE_CONNECTIONS

IN_FLIGHT = 2  # answers of a kind with the driver, so that one is ready when the last has left
ANNOUNCED_S = 0.5  # how long blocks make way for a patch that has been announced
PATCH_FIRST_S = 0.15  # blocks wait until no piece has been served for this long
MAX_BLOCK_WAIT_S = 2.0  # but a snapshot is never starved


@dataclass(slots=True)
class _Answers:
    """Those of one kind for one neighbour."""

    queued: deque[Action] = field(default_factory=deque)
    sending: int = 0  # handed to the driver


class Uploads:
    """The part of the core that queues neighbours' requests, with pieces ahead of blocks."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.deadline = NEVER
        self._pieces, self._blocks = context.table(_Answers), context.table(_Answers)
        self._patch_until = self._block_at = -NEVER
        self._mates: dict[Neighbour, None] = {}  # mates with pieces queued, in order
        self._turn: tuple[Neighbour, float] | None = None  # who is being sent one, and since when
        self._turn_s = 0.005  # how long that usually takes
        self._order = MateOrder()

    @property
    def busy(self) -> bool:
        return self.context.now < self._patch_until + 1.0

    def sending(self, neighbour: Neighbour) -> int:
        """The pieces for it that the driver has yet to send."""
        return self._pieces[neighbour].sending

    def queued(self, neighbour: Neighbour) -> int:
        return len(self._pieces[neighbour].queued)

    def add(self, neighbour: Neighbour, action: ServePiece | ServeBlob | ServeBlock) -> None:
        is_block = isinstance(action, ServeBlock)
        queue = self._answers(neighbour, is_block).queued
        if len(queue) >= self.context.settings.max_queued:
            raise PeerError("asked for more at once than any window allows")
        queue.append(action)
        self._serve(neighbour, is_block)

    def push(self, neighbour: Neighbour, action: ServePiece) -> None:
        """Send a piece unasked. Leave room in the queue for what the neighbour asks for."""
        self._pieces[neighbour].queued.append(action)
        self._serve(neighbour, False)

    def drained(self, neighbour: Neighbour, is_block: bool) -> None:
        answers = self._answers(neighbour, is_block)
        answers.sending = max(answers.sending - 1, 0)
        if not is_block and self._turn and self._turn[0] is neighbour:
            self._turn_s += (self.context.now - self._turn[1] - self._turn_s) / 8
            self._turn = None
        if answers.queued:
            self._serve(neighbour, is_block)
        elif self._mates:
            self._take_turns()

    def on_cancel(self, neighbour: Neighbour, message: Cancel) -> None:
        queue = self._answers(neighbour, message.block).queued
        for action in queue:
            if _subject(action) == (message.version, message.index):
                queue.remove(action)
                return

    def left(self, neighbour: Neighbour) -> None:
        self._mates.pop(neighbour, None)

    def expect_patch(self) -> None:
        """A version has just been announced: clear the uplink before its pieces arrive."""
        self._patch_until = max(self._patch_until, self.context.now + ANNOUNCED_S)

    def versions_queued(self) -> set[bytes]:
        queued = (action for answers in self._pieces.values() for action in answers.queued)
        return {action.version.id for action in queued if isinstance(action, ServePiece)}

    def tick(self) -> None:
        self.deadline = NEVER
        for neighbour, answers in self._blocks.items():
            if answers.queued:
                self._serve(neighbour, True)
        self._take_turns()

    def _answers(self, neighbour: Neighbour, is_block: bool) -> _Answers:
        return (self._blocks if is_block else self._pieces)[neighbour]

    def _take_turns(self) -> None:
        """A mate that takes twice the usual time loses the uplink, though not its piece."""
        now = self.context.now
        if self._turn and self._turn[1] + 2 * self._turn_s <= now:
            self._turn, self._turn_s = None, min(1.1 * self._turn_s, PATCH_FIRST_S)
        while self._mates and not self._turn:
            neighbour = min(self._mates, key=self._place)
            del self._mates[neighbour]
            answers = self._pieces[neighbour]
            if answers.queued and answers.sending < IN_FLIGHT:
                self._turn = neighbour, now
                if subject := _subject(answers.queued[0]):
                    self._order.taken(neighbour, *subject)
                self._hand_over(answers)
                if answers.queued:
                    self._mates[neighbour] = None
        if self._mates and self._turn:
            self.deadline = min(self.deadline, self._turn[1] + 2 * self._turn_s + 1e-4)

    def _place(self, mate: Neighbour) -> int:
        queue = self._pieces[mate].queued
        subject = _subject(queue[0]) if queue else None
        return self._order.place(mate, *subject) if subject else 0

    def _serve(self, neighbour: Neighbour, is_block: bool) -> None:
        if neighbour.is_mate and not is_block:
            self._mates[neighbour] = None
            self._take_turns()
            return
        answers = self._answers(neighbour, is_block)
        most = WIDE_CONNECTIONS if neighbour.is_wide and not is_block else IN_FLIGHT
        while answers.queued and answers.sending < most:
            if is_block and not self._may_send_block(answers):
                break
            self._hand_over(answers)

    def _may_send_block(self, answers: _Answers) -> bool:
        others = (other.sending for other in self._blocks.values() if other is not answers)
        if answers.sending and any(others):  # they keep the uplink busy enough
            return False
        clear_at = min(self._patch_until, self._block_at + MAX_BLOCK_WAIT_S)
        if clear_at > self.context.now:
            self.deadline = min(self.deadline, clear_at)
        return clear_at <= self.context.now

    def _hand_over(self, answers: _Answers) -> None:
        context, action = self.context, answers.queued.popleft()
        if isinstance(action, ServeBlock):
            self._block_at = context.now
        elif isinstance(action, ServePiece):
            self._patch_until = context.now + PATCH_FIRST_S
        answers.sending += 1
        context.actions.append(action)


def _subject(action: Action) -> tuple[bytes, int] | None:
    if isinstance(action, ServePiece):
        return action.version.id, action.index
    return (action.request.anchor, action.request.index) if isinstance(action, ServeBlock) else None
