"""One snapshot being fetched.

It starts from an *anchor* version and never restarts because the head has moved: a source sends
each block at whatever version it has by then, the patches from the anchor on are collected
meanwhile, and every block is rolled forward at the end.

A node that has a seed asks for differences from it. While any source may have the same seed, those
that have said that they do not are left alone.
"""

from pulsecast.protocol import masks
from pulsecast.protocol.actions import StoreBlock
from pulsecast.protocol.context import ALL, NEVER, Context, Neighbour
from pulsecast.protocol.events import SnapshotOpened
from pulsecast.protocol.exchange.download import Download
from pulsecast.protocol.exchange.scheduler import Scheduler
from pulsecast.protocol.wire.messages import BlockFrame, HaveBlocks, NoBase
from pulsecast.protocol.wire.records import Order, Version

MAX_UNCHECKED = 16  # blocks in memory; past this, asking pauses
# How long to look for a source with the same seed: no longer than whole blocks could take.
SEARCH_S, SEARCH_BYTES_S = 3.0, 250e6
# A source of differences is waited for so long, and earns so much more time with each block.
PATIENCE_S, EARNED_S = 10.0, 2.0


class Snapshot:
    """Which blocks of an anchor are here, on their way or being checked."""

    def __init__(self, context: Context, scheduler: Scheduler, anchor: Version) -> None:
        self.context = context
        self.anchor = anchor
        self.download: Download | None = None  # once the store has opened it
        self.latest = anchor.order  # the latest version that a block is of
        self.senders: dict[int, Neighbour] = {}  # of blocks that are not checked yet
        self._scheduler = scheduler
        self._early: list[BlockFrame] = []  # these came before the patches that can check them
        self._path: dict[bytes, Version] = {anchor.id: anchor}
        self._stored: tuple[Version, ...] = ()
        self._seen: dict[Neighbour, tuple[int, bytes | None, int]] = {}
        self._based = 0  # the blocks that the seed has something in the place of
        self._unseeded: set[Neighbour] = set()
        self._patient_until = NEVER

    @property
    def paused(self) -> bool:
        return len(self.senders) >= MAX_UNCHECKED

    @property
    def is_searching(self) -> bool:
        """For a source with the same seed."""
        search_s = min(SEARCH_S, self.anchor.manifest.model_bytes / SEARCH_BYTES_S)
        opened_at = self.download.known_at if self.download and self._based else -NEVER
        return self.context.now < opened_at + search_s

    @property
    def needs_planning(self) -> bool:
        return self.download is not None and (self.download.complete or self.download.on_hold)

    def opened(self, event: SnapshotOpened, latest: Version) -> None:
        count = len(event.hashes)
        self.download = Download(self.anchor, count, self.context.now, event.have, event.hashes)
        self.download.bases, self._based = event.bases, masks.of(event.bases)
        self._patient_until = self.context.now + PATIENCE_S
        self.latest = latest.order
        self.context.broadcast(HaveBlocks(self.anchor.id, masks.to_bytes(event.have)))

    def greet(self, neighbour: Neighbour) -> None:
        have = self.download.have if self.download else 0
        self.context.send(neighbour, HaveBlocks(self.anchor.id, masks.to_bytes(have)))

    def follow(self, path: list[Version], stored: tuple[Version, ...], wanted: Order) -> None:
        """Take note of the versions after the anchor, and of those whose patches are whole."""
        if self.context.settings.skips_steps and self.anchor.order <= wanted:
            path = [version for version in path if version.order <= wanted]
        self._path = {version.id: version for version in (self.anchor, *path)}
        self._stored = stored
        if self.download and self._based:
            self.download.needs_bases = self._expects_differences(self.download)
        early, self._early = self._early, []
        for block in early:
            self._check(block)

    def update_offer(self, neighbour: Neighbour, afresh: bool = False) -> None:
        download = self.download
        if download is None:
            return
        is_spared = download.needs_bases and neighbour in self._unseeded
        offer = self._held_by(neighbour) & ~(self._based if is_spared else 0)
        seen = offer, neighbour.applied, neighbour.blocks
        # Unless something has changed, leave out the blocks that it has said it lacks.
        if afresh or neighbour not in download.offers or self._seen.get(neighbour) != seen:
            self._seen[neighbour] = seen
            self._scheduler.offer(download, neighbour, offer)

    def left(self, neighbour: Neighbour) -> None:
        self._seen.pop(neighbour, None)
        self._unseeded.discard(neighbour)

    def ask_more_of(self, neighbour: Neighbour) -> None:
        """Its offer has changed."""
        if self.download in self._scheduler.downloads:
            self.update_offer(neighbour)
            self._scheduler.fill(neighbour)

    def on_block(self, neighbour: Neighbour, message: BlockFrame) -> None:
        download, index = self.download, message.index
        if download is None or message.anchor != self.anchor.id or index >= download.count:
            return
        if download.have >> index & 1 or index in self.senders:
            return
        if self.paused and neighbour not in download.requests.get(index, ()):
            return
        if message.base not in (None, download.bases.get(index)):  # its seed has changed since
            self._scheduler.declined(download, index, neighbour)
            return
        if not self._is_usable(message.at):
            self._scheduler.refused(download, index, neighbour)
            return
        self._scheduler.arrived(download, index, neighbour)
        if (now := self.context.now) < self._patient_until:
            self._patient_until = min(self._patient_until + EARNED_S, now + PATIENCE_S)
        self.senders[index] = neighbour
        download.timed_bytes += len(message.frame)
        download.on_hold = self.paused
        self._check(message)

    def on_no_base(self, neighbour: Neighbour, message: NoBase) -> bool:
        """Returns whether others may have to be asked."""
        download = self.download
        if download is None or message.anchor != self.anchor.id:
            return False
        if is_asked := neighbour in download.requests.get(message.index, ()):
            self._unseeded.add(neighbour)
            self.update_offer(neighbour)
            self._scheduler.declined(download, message.index, neighbour)
        return is_asked

    def checked(self, index: int, sound: bool) -> Neighbour | None:
        """Returns who vouched for the block."""
        if self.download is None or index not in self.senders:
            return None
        if sound:
            self.download.have |= 1 << index
            news = HaveBlocks(self.anchor.id, masks.to_bytes(1 << index))
            for neighbour in self.context.neighbours.values():
                if neighbour.anchor and not neighbour.blocks >> index & 1:
                    self.context.send(neighbour, news)
            if (
                self.download.complete and self.context.settings.is_selective
            ):  # it may not commit soon
                self.context.broadcast(
                    HaveBlocks(self.anchor.id, masks.to_bytes(self.download.have))
                )
        else:
            self.download.taken &= ~(1 << index)
        return self.senders.pop(index)

    def _held_by(self, neighbour: Neighbour) -> int:
        is_kept = self.context.settings.skips_steps and self.anchor.id in neighbour.kept
        if is_kept or self._is_usable(neighbour.applied):
            return ALL
        return neighbour.blocks if self._is_usable(neighbour.anchor) else 0

    def _expects_differences(self, download: Download) -> bool:
        context, lacking = self.context, self._based & ~download.have
        hopes = (self._held_by(n) for n in context.neighbours.values() if n not in self._unseeded)
        is_hopeful = context.now < self._patient_until and any(held & lacking for held in hopes)
        return is_hopeful or self.is_searching

    def _is_usable(self, name: bytes | None) -> bool:
        version = self._path.get(name or b"")
        return version is not None and version.manifest.layout == self.anchor.manifest.layout

    def _check(self, block: BlockFrame) -> None:
        version = self._path.get(block.at)
        if version is None:  # the publisher has left that branch
            self.checked(block.index, False)
        elif version.id == self.anchor.id or version in self._stored:
            chain = tuple(v for v in self._stored if v.order <= version.order)
            self.latest = max(self.latest, version.order)
            self.context.actions.append(StoreBlock(self.anchor, chain, block.index, block.frame))
        else:
            self._early.append(block)
