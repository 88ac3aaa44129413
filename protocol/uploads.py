"""Answering requests. They wait here, not in the driver, so that they can still be cancelled."""

from pulsecast.protocol.actions import Action, ServeBlob, ServeBlock, ServePiece
from pulsecast.protocol.context import NEVER, Context, Neighbour
from pulsecast.protocol.errors import PeerError
from pulsecast.protocol.messages import Cancel

IN_FLIGHT = 2  # answers of a kind with the driver, so that one is ready when the last has left
ANNOUNCED_S = 0.5  # how long blocks make way for a patch that has been announced
PATCH_FIRST_S = 0.15  # blocks wait until no piece has been served for this long
MAX_BLOCK_WAIT_S = 2.0  # but a snapshot is never starved


class Uploads:
    """The part of the core that queues neighbours' requests, with pieces ahead of blocks."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.deadline = NEVER
        self._patch_until = self._block_at = -NEVER

    @property
    def busy(self) -> bool:
        return self.context.now < self._patch_until + 1.0

    def add(self, neighbour: Neighbour, action: ServePiece | ServeBlob | ServeBlock) -> None:
        kind = isinstance(action, ServeBlock)
        if len(neighbour.queued[kind]) >= self.context.settings.max_queued:
            raise PeerError("asked for more at once than any window allows")
        neighbour.queued[kind].append(action)
        self._serve(neighbour, kind)

    def drained(self, neighbour: Neighbour, is_block: bool) -> None:
        neighbour.sending[is_block] = max(neighbour.sending[is_block] - 1, 0)
        if neighbour.queued[is_block]:
            self._serve(neighbour, is_block)

    def on_cancel(self, neighbour: Neighbour, message: Cancel) -> None:
        queue = neighbour.queued[message.block]
        for action in queue:
            if _subject(action) == (message.version, message.index):
                queue.remove(action)
                return

    def expect_patch(self) -> None:
        """A version has just been announced: clear the uplink before its pieces arrive."""
        self._patch_until = max(self._patch_until, self.context.now + ANNOUNCED_S)

    def versions_queued(self) -> set[bytes]:
        neighbours = self.context.neighbours.values()
        return {a.version.id for n in neighbours for a in n.queued[0] if isinstance(a, ServePiece)}

    def tick(self) -> None:
        self.deadline = NEVER
        for neighbour in self.context.neighbours.values():
            self._serve(neighbour, True)

    def _serve(self, neighbour: Neighbour, is_block: bool) -> None:
        context, queue = self.context, neighbour.queued[is_block]
        while queue and neighbour.sending[is_block] < IN_FLIGHT:
            if is_block:
                others = (n.sending[1] for n in context.neighbours.values() if n is not neighbour)
                if neighbour.sending[1] and any(others):  # they keep the uplink busy enough
                    return
                clear_at = min(self._patch_until, self._block_at + MAX_BLOCK_WAIT_S)
                if clear_at > context.now:
                    self.deadline = min(self.deadline, clear_at)
                    return
                self._block_at = context.now
            elif isinstance(queue[0], ServePiece):
                self._patch_until = context.now + PATCH_FIRST_S
            neighbour.sending[is_block] += 1
            context.actions.append(queue.popleft())


def _subject(action: Action) -> tuple[bytes, int] | None:
    if isinstance(action, ServePiece):
        return action.version.id, action.index
    return (action.request.anchor, action.request.index) if isinstance(action, ServeBlock) else None
