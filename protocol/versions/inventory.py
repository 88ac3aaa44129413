"""What this node and its neighbours have: telling, hearing, and forgetting what is too old."""

from pulsecast.protocol import events
from pulsecast.protocol.actions import Warn
from pulsecast.protocol.context import ALL, Context, Neighbour
from pulsecast.protocol.exchange.blobs import Blobs
from pulsecast.protocol.exchange.mirroring import Mirroring
from pulsecast.protocol.exchange.patches import Patches
from pulsecast.protocol.exchange.scheduler import Scheduler
from pulsecast.protocol.exchange.seeding import Seeding
from pulsecast.protocol.history import History
from pulsecast.protocol.versions.follower import Follower
from pulsecast.protocol.wire.messages import (
    MAX_KEPT,
    MAX_LISTED_PATCHES,
    BlobPart,
    Have,
    Holdings,
    Message,
    Missing,
    Piece,
)
from pulsecast.protocol.wire.records import MAX_FINE_PIECES


class Inventory:
    """The part of the core that keeps each neighbour's holdings, and gives out this node's.

    A method that returns True says that the follower's plan may have to change.
    """

    def __init__(
        self,
        context: Context,
        history: History,
        follower: Follower,
        patches: Patches,
        blobs: Blobs,
        scheduler: Scheduler,
        seeding: Seeding,
        mirroring: Mirroring,
    ) -> None:
        self.context, self._history, self._follower = context, history, follower
        self._patches, self._blobs, self._scheduler = patches, blobs, scheduler
        self._seeding, self._mirroring = seeding, mirroring

    def greet(self, neighbour: Neighbour) -> None:
        unseeded = {version.id for version in self._seeding.waiting}
        whole = [version.id for version in self._patches.whole() if version.id not in unseeded]
        self.context.send(neighbour, self._holdings(whole[-MAX_LISTED_PATCHES:]))
        self._patches.greet(neighbour)
        if self._follower.snapshot:
            self._follower.snapshot.greet(neighbour)

    def offer(self, patch: bytes) -> None:
        self.context.broadcast(self._holdings([patch]))

    def kept(self, event: events.Kept) -> None:
        history = self._history
        known = {version.order: version.id for version in history.versions.values()}
        kept = tuple(known[o] for o in sorted(event.orders) if o in known)[-MAX_KEPT:]
        if (kept, event.has_seed) == (history.kept, history.has_seed):
            return
        history.kept, history.has_seed = kept, event.has_seed
        for neighbour in self.context.neighbours.values():
            if neighbour.is_selective:
                self.context.send(neighbour, self._holdings([]))

    def applied(self, event: events.Applied) -> None:
        version, follower = self._history.versions[event.version], self._follower
        if not self.context.settings.is_part:
            self._blobs.have.update(each.manifest.result for each in (*follower.working, version))
        follower.applied(version)
        self.context.broadcast(self._holdings([]))
        follower.plan()
        self.prune()

    def prune(self) -> None:
        in_use = self._follower.in_use() | self._patches.in_transfer() | set(self._history.kept)
        in_use.update(version.id for version in self._seeding.waiting)
        for name in self._history.prune(in_use, self._blobs.have, self._follower.start):
            self._patches.downloads.pop(name, None)

    def on_holdings(self, neighbour: Neighbour, message: Holdings) -> bool:
        if message.applied != neighbour.applied:
            neighbour.applied, neighbour.anchor, neighbour.blocks = message.applied, None, 0
        neighbour.kept, neighbour.is_selective = message.kept, message.is_selective
        neighbour.oldest, neighbour.has_seed = message.oldest, message.has_seed
        for name in message.patches:
            self._patches.offered(neighbour, name, ALL)
        self._seeding.confirmed(neighbour)
        return self._follower.has_work

    def on_have(self, neighbour: Neighbour, message: Have) -> None:
        version, mask = self._patches.version(message.version), message.mask
        # A mask for a version that is not known yet is kept only if it is of the usual size.
        if len(mask) <= (version.manifest.pieces // 8 + 1 if version else MAX_FINE_PIECES // 8):
            self._patches.offered(neighbour, message.version, int.from_bytes(mask, "little"))
        self._seeding.confirmed(neighbour)

    def on_missing(self, neighbour: Neighbour, message: Missing) -> bool:
        if neighbour.is_mirror and message.name in self._mirroring.entries:
            self._mirroring.doubt(message.name, message.index, message.block)
        if not message.block:
            neighbour.pieces.pop(message.name, None)
        for download in self._scheduler.downloads:
            if download.version.id == message.name and download.is_blocks == message.block:
                self._scheduler.refused(download, message.index, neighbour)
        return self._blobs.refused(neighbour, message.name)

    def distrust_mirror(self, mirror: Neighbour, reason: str, message: Message) -> None:
        """A mirror cannot be banned, so what it has sent wrongly counts as missing."""
        self.context.actions.append(Warn(f"the mirror {reason}"))
        if isinstance(message, Piece):
            self.on_missing(mirror, Missing(message.version, message.index, False))
        elif isinstance(message, BlobPart):
            self._blobs.refused(mirror, message.blob)

    def _holdings(self, patches: list[bytes]) -> Holdings:
        history, is_selective = self._history, self.context.settings.is_selective
        applied = history.applied.id if history.applied else None
        oldest = history.order_of(history.kept[0]) if history.kept else None
        return Holdings(applied, patches, history.kept, is_selective, oldest, history.has_seed)
