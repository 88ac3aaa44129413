"""Answering requests. They wait here, not in the driver, so that they can still be cancelled.

A unit that is sent at full speed is passed on soonest. So where it helps, units go out one after
another rather than side by side: pieces to mates, and the blocks of a model that has few.
"""

from pulsecast.protocol.actions import Action, ServeBlob, ServeBlock, ServePiece
from pulsecast.protocol.context import NEVER, WIDE_CONNECTIONS, Context, Neighbour
from pulsecast.protocol.errors import PeerError
from pulsecast.protocol.features import SITES
from pulsecast.protocol.messages import FEW_BLOCKS, Busy, Cancel
from pulsecast.protocol.slices import Slices
from pulsecast.protocol.turns import Turns

IN_FLIGHT = 2  # answers of a kind with the driver, so that one is ready when the last has left
ANNOUNCED_S = 0.5  # how long blocks make way for a patch that has been announced
PATCH_FIRST_S = 0.15  # blocks wait until no piece has been served for this long
MAX_BLOCK_WAIT_S = 2.0  # but a snapshot is never starved
TURN_WAIT_S = 0.05  # for one of few blocks; then the asker is told to try elsewhere
BLOCK_TURN_S = 4.0  # after this long the receiver may be the slow one, so another is served too


class Uploads:
    """The part of the core that queues neighbours' requests, with pieces ahead of blocks."""

    def __init__(self, context: Context, slices: Slices) -> None:
        self.context, self._slices = context, slices
        self.deadline = NEVER
        self._patch_until = self._block_at = -NEVER
        self._mates: dict[Neighbour, None] = {}  # mates with pieces queued, in order
        self._turn: tuple[Neighbour, float] | None = None  # who is being sent one, and since when
        self._turn_s = 0.005  # how long that usually takes
        self._turns = Turns()
        self._scarce: dict[Neighbour, float] = {}  # who waits for one of few blocks, since when

    @property
    def busy(self) -> bool:
        return self.context.now < self._patch_until + 1.0

    def add(self, neighbour: Neighbour, action: ServePiece | ServeBlob | ServeBlock) -> None:
        kind = isinstance(action, ServeBlock)
        if len(neighbour.queued[kind]) >= self.context.settings.max_queued:
            raise PeerError("asked for more at once than any window allows")
        neighbour.queued[kind].append(action)
        self._serve(neighbour, kind)

    def push(self, neighbour: Neighbour, action: ServePiece) -> None:
        """Send a piece unasked. Leave room in the queue for what the neighbour asks for."""
        neighbour.queued[False].append(action)
        self._serve(neighbour, False)

    def add_block(self, neighbour: Neighbour, action: ServeBlock, blocks: int | None) -> None:
        """`blocks` is how many the model has, if that is known."""
        if blocks is not None and blocks <= FEW_BLOCKS and SITES in neighbour.features:
            self._scarce.setdefault(neighbour, self.context.now)
        self.add(neighbour, action)

    def drained(self, neighbour: Neighbour, is_block: bool) -> None:
        neighbour.sending[is_block] = max(neighbour.sending[is_block] - 1, 0)
        if not is_block and self._turn and self._turn[0] is neighbour:
            self._turn_s += (self.context.now - self._turn[1] - self._turn_s) / 8
            self._turn = None
        for waiting in list(self._scarce) if is_block else ():
            self._serve(waiting, True)
        if neighbour.queued[is_block]:
            self._serve(neighbour, is_block)
        elif self._mates:
            self._take_turns()

    def on_cancel(self, neighbour: Neighbour, message: Cancel) -> None:
        queue = neighbour.queued[message.block]
        for action in queue:
            if _subject(action) == (message.version, message.index):
                queue.remove(action)
                return

    def left(self, neighbour: Neighbour) -> None:
        self._scarce.pop(neighbour, None)
        self._mates.pop(neighbour, None)

    def expect_patch(self) -> None:
        """A version has just been announced: clear the uplink before its pieces arrive."""
        self._patch_until = max(self._patch_until, self.context.now + ANNOUNCED_S)

    def versions_queued(self) -> set[bytes]:
        neighbours = self.context.neighbours.values()
        return {a.version.id for n in neighbours for a in n.queued[0] if isinstance(a, ServePiece)}

    def tick(self) -> None:
        self.deadline = NEVER
        for neighbour in self.context.neighbours.values():
            if neighbour.queued[True]:
                self._serve(neighbour, True)
        self._take_turns()

    def _take_turns(self) -> None:
        """A mate that takes twice the usual time loses the uplink, though not its piece."""
        now = self.context.now
        if self._turn and self._turn[1] + 2 * self._turn_s <= now:
            self._turn, self._turn_s = None, min(1.1 * self._turn_s, PATCH_FIRST_S)
        while self._mates and not self._turn:
            neighbour = min(self._mates, key=self._place)
            del self._mates[neighbour]
            queue = neighbour.queued[False]
            if queue and neighbour.sending[False] < IN_FLIGHT:
                self._turn = neighbour, now
                if subject := _subject(queue[0]):
                    self._turns.taken(neighbour, *subject)
                self._hand_over(neighbour, False)
                if queue:
                    self._mates[neighbour] = None
        if self._mates and self._turn:
            self.deadline = min(self.deadline, self._turn[1] + 2 * self._turn_s + 1e-4)

    def _place(self, mate: Neighbour) -> int:
        subject = _subject(mate.queued[False][0]) if mate.queued[False] else None
        return self._turns.place(mate, *subject) if subject else 0

    def _serve(self, neighbour: Neighbour, is_block: bool) -> None:
        queue = neighbour.queued[is_block]
        if neighbour.is_mate and not is_block:
            self._mates[neighbour] = None
            self._take_turns()
            return
        most = WIDE_CONNECTIONS if neighbour.is_wide and not is_block else IN_FLIGHT
        while queue and neighbour.sending[is_block] < most:
            if is_block and not self._may_send_block(neighbour):
                break
            self._hand_over(neighbour, is_block)
        if is_block and not queue:
            self._scarce.pop(neighbour, None)

    def _may_send_block(self, neighbour: Neighbour) -> bool:
        context = self.context
        others = any(n.sending[1] for n in context.neighbours.values() if n is not neighbour)
        is_taken = others and context.now < self._block_at + BLOCK_TURN_S
        if neighbour in self._scarce and is_taken:
            self._turn_away(neighbour)
            return False
        if neighbour.sending[1] and others:  # they keep the uplink busy enough
            return False
        clear_at = min(self._patch_until, self._block_at + MAX_BLOCK_WAIT_S)
        if clear_at > context.now:
            self.deadline = min(self.deadline, clear_at)
        return clear_at <= context.now

    def _turn_away(self, neighbour: Neighbour) -> None:
        due_at = self._scarce[neighbour] + TURN_WAIT_S
        if due_at > self.context.now:
            self.deadline = min(self.deadline, due_at)
            return
        while neighbour.queued[True]:
            if subject := _subject(neighbour.queued[True].popleft()):
                self.context.send(neighbour, Busy(*subject))

    def _hand_over(self, neighbour: Neighbour, is_block: bool) -> None:
        context, action = self.context, neighbour.queued[is_block].popleft()
        if is_block:
            self._block_at = context.now
        elif isinstance(action, ServePiece):
            self._patch_until = context.now + PATCH_FIRST_S
        neighbour.sending[is_block] += 1
        if not (isinstance(action, ServeBlock) and self._slices.lend(neighbour, action.request)):
            context.actions.append(action)


def _subject(action: Action) -> tuple[bytes, int] | None:
    if isinstance(action, ServePiece):
        return action.version.id, action.index
    return (action.request.anchor, action.request.index) if isinstance(action, ServeBlock) else None
