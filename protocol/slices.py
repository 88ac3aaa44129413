"""Passing a block on while it is still arriving.

Whole blocks take seven turns to bring four of them to eight joiners, and slices little over four.
Nobody can check a slice, so a block that was passed on unchecked is never held against its sender.
"""

from dataclasses import dataclass, field
from operator import attrgetter

from blake3 import blake3
from msgspec.structs import replace

from pulsecast.protocol.actions import FinishBlock
from pulsecast.protocol.context import NEVER, Context, Neighbour
from pulsecast.protocol.errors import PeerError
from pulsecast.protocol.messages import SLICE_BYTES, Block, Busy, Getting, Slice, WantBlock
from pulsecast.protocol.snapshot import Snapshot

LOOK_S = 0.1
PATIENCE_S = 4.0  # for a block that is passed on, since anyone further up may be the slow one
_FRAME_OF = attrgetter("at", "tag", "count", "is_unchecked")


def split(block: Block, size_bytes: int) -> list[Slice]:
    """`size_bytes` is the frame's, except in a simulation."""
    frame, count = block.frame, max(-(-size_bytes // SLICE_BYTES), 1)
    subject = block.anchor, block.index, block.at, blake3(frame).digest(8)
    return [
        Slice(*subject, n, count, bytes(frame[n * SLICE_BYTES : (n + 1) * SLICE_BYTES]))
        for n in range(count)
    ]


@dataclass(slots=True, eq=False)
class _Arrival:
    """One block that is coming in slices, or has come and is being checked."""

    snapshot: Snapshot
    sender: Neighbour
    first: Slice
    impatient_at: float
    slices: dict[int, Slice] = field(default_factory=dict)
    takers: list[Neighbour] = field(default_factory=list)

    @property
    def is_whole(self) -> bool:
        return len(self.slices) == self.first.count

    @property
    def is_live(self) -> bool:
        snapshot, index = self.snapshot, self.first.index
        return snapshot.is_checking(index) if self.is_whole else snapshot.awaits(self.sender, index)

    def goes_on_with(self, part: Slice) -> bool:
        """Or else that is of a later answer. A liar further up may have used the same tag."""
        return not self.is_whole and _FRAME_OF(part) == _FRAME_OF(self.first)


class Slices:
    """The part of the core that puts blocks together, and meanwhile lends them to other joiners."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.deadline = NEVER
        self._arrivals: dict[tuple[Neighbour, int], _Arrival] = {}

    def on_slice(self, snapshot: Snapshot, sender: Neighbour, part: Slice) -> Block | None:
        """Returns the block that it completes."""
        if not snapshot.takes_slice(sender, part):
            return None
        if part.number >= part.count:
            raise PeerError("sent a slice past the end of its block")
        sender.delivered_at, key = self.context.now, (sender, part.index)
        arrival = self._arrivals.get(key)
        if not (arrival and arrival.snapshot is snapshot and arrival.goes_on_with(part)):
            self._end(key)
            impatient_at = self.context.now + PATIENCE_S if part.is_unchecked else NEVER
            arrival = self._arrivals[key] = _Arrival(snapshot, sender, part, impatient_at)
            self.deadline = min(self.deadline, self.context.now + LOOK_S)
            self._tell(snapshot)
        if part.number not in arrival.slices:
            arrival.slices[part.number] = part
            for taker in arrival.takers:
                self._pass_on(taker, part, is_last=arrival.is_whole)
        if not arrival.is_whole:
            return None
        arrival.takers.clear()
        if part.is_unchecked:
            snapshot.hearsay.add(key)
        frame = memoryview(b"".join(arrival.slices[number].data for number in range(part.count)))
        return Block(part.anchor, part.index, part.at, frame)

    def lend(self, asker: Neighbour, request: WantBlock) -> bool:
        """Returns whether it has begun an answer, which like any other ends in one `Drained`."""
        usable = [
            arrival
            for arrival in self._arrivals.values()
            if (arrival.first.anchor, arrival.first.index) == (request.anchor, request.index)
            and (arrival.first.at == request.anchor or not request.is_exact)
            and arrival.is_live
        ]
        if not (usable and request.in_slices):
            return False
        arrival = max(usable, key=lambda each: len(each.slices))
        for sent, part in enumerate(arrival.slices.values(), 1):
            self._pass_on(asker, part, is_last=sent == part.count)
        arrival.takers += [] if arrival.is_whole else [asker]
        return True

    def tick(self) -> None:
        now = self.context.now
        for key, arrival in list(self._arrivals.items()):
            if not arrival.is_live:
                self._end(key)
                self._tell(arrival.snapshot)
            elif arrival.impatient_at <= now and not arrival.is_whole:
                arrival.impatient_at = NEVER
                arrival.snapshot.ask_another(arrival.first.index)
        self.deadline = now + LOOK_S if self._arrivals else NEVER

    def _pass_on(self, taker: Neighbour, part: Slice, is_last: bool) -> None:
        part = replace(part, is_unchecked=True)
        if is_last:
            self._finish(taker, part)
        elif self.context.neighbours.get(taker.id) is taker:
            self.context.send(taker, part)

    def _finish(self, taker: Neighbour, message: Slice | Busy) -> None:
        if self.context.neighbours.get(taker.id) is taker:
            self.context.actions.append(FinishBlock(taker.id, message))

    def _end(self, key: tuple[Neighbour, int]) -> None:
        if arrival := self._arrivals.pop(key, None):
            for taker in arrival.takers:
                self._finish(taker, Busy(arrival.first.anchor, arrival.first.index))

    def _tell(self, snapshot: Snapshot) -> None:
        indices = {a.first.index for a in self._arrivals.values() if a.snapshot is snapshot}
        before, snapshot.arriving = snapshot.arriving, sum(1 << index for index in indices)
        for neighbour in self.context.neighbours.values() if snapshot.arriving != before else ():
            if neighbour.anchor == snapshot.anchor.id:
                self.context.send(neighbour, Getting(snapshot.anchor.id, snapshot.arriving))
