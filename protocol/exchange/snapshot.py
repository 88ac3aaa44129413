"""One snapshot being fetched.

It starts from an *anchor* version and never restarts because the head has moved: a source sends
each block at whatever version it has by then, the patches from the anchor on are collected
meanwhile, and every block is rolled forward at the end.
"""

from typing import NamedTuple

from pulsecast.protocol import masks
from pulsecast.protocol.actions import StoreBlock
from pulsecast.protocol.context import NEVER, Context, Neighbour
from pulsecast.protocol.events import SnapshotOpened
from pulsecast.protocol.exchange.differences import SAMPLE, Differences
from pulsecast.protocol.exchange.download import Download
from pulsecast.protocol.exchange.mirroring import Mirroring
from pulsecast.protocol.exchange.scheduler import Scheduler
from pulsecast.protocol.wire.messages import BlockFrame, HaveBlocks, NoBase
from pulsecast.protocol.wire.records import Order, Version

MAX_UNCHECKED = 16  # blocks in memory; past this, asking pauses


class Way(NamedTuple):
    """What a snapshot is for, if it is not simply the only way on."""

    is_growth: bool = False  # a part wants more of the version that it has
    base: Version | None = None  # the node's own, which differences are from in place of the seed
    chain_bytes: float = NEVER  # of patches that would do as well; it is given up if they are less


PLAIN = Way()


class Snapshot:
    """Which blocks of an anchor are here, on their way or being checked."""

    def __init__(
        self, context: Context, scheduler: Scheduler, anchor: Version, way: Way = PLAIN
    ) -> None:
        self.context, self.anchor, self.way = context, anchor, way
        self.download: Download | None = None  # once the store has opened it
        self.latest = anchor.order  # the latest version that a block is of
        self.senders: dict[int, Neighbour] = {}  # of blocks that are not checked yet
        self.differences = Differences(context, (), 0)
        self._scheduler = scheduler
        self._early: list[BlockFrame] = []  # these came before the patches that can check them
        self._path: dict[bytes, Version] = {anchor.id: anchor}
        self._stored: tuple[Version, ...] = ()
        self._in_mirror = 0
        self._seen: dict[Neighbour, tuple[int, bytes | None, int]] = {}

    @property
    def paused(self) -> bool:
        return len(self.senders) >= MAX_UNCHECKED or self._awaits_sample or self.is_beaten

    @property
    def _awaits_sample(self) -> bool:
        """Whether it has asked for enough to judge by. More would be wasted if the chain won."""
        if self.download is None or self.way.chain_bytes == NEVER:
            return False
        return 0 < SAMPLE - self.differences.count <= len(self.download.requests)

    @property
    def needs_planning(self) -> bool:
        return self.download is not None and (self.download.complete or self.download.on_hold)

    @property
    def is_beaten(self) -> bool:
        """Whether the chain of patches has turned out to be the smaller."""
        download, differences = self.download, self.differences
        if download is None or download.complete or self.way.chain_bytes == NEVER:
            return False
        share = (download.full & download.wanted).bit_count() / download.count
        left_bytes = differences.mean_bytes * download.lacking.bit_count()
        return not differences.are_expected or left_bytes > share * self.way.chain_bytes

    def again(self) -> "Snapshot":
        """To be opened afresh, which finds the blocks that are still sound."""
        return Snapshot(self.context, self._scheduler, self.anchor, self.way)

    def opened(self, event: SnapshotOpened, latest: Version) -> None:
        count = len(event.hashes)
        self.download = Download(self.anchor, count, self.context.now, event.have, event.hashes)
        self.differences = Differences(self.context, event.bases, self.anchor.manifest.model_bytes)
        self.download.bases, self.download.needs_base = event.bases, self.differences.only_from
        self.download.needed = self.download.wanted = event.part
        self.download.is_exact = self.context.settings.skips_steps or self.way.is_growth
        self.download.base_of = self.way.base.id if self.way.base else None
        self.latest = latest.order
        self.context.broadcast(HaveBlocks(self.anchor.id, masks.to_bytes(event.have)))

    def greet(self, neighbour: Neighbour) -> None:
        have = self.download.have if self.download else 0
        self.context.send(neighbour, HaveBlocks(self.anchor.id, masks.to_bytes(have)))

    def follow(
        self, path: list[Version], stored: tuple[Version, ...], wanted: Order, mirroring: Mirroring
    ) -> None:
        """Take note of the versions after the anchor, and of those whose patches are whole."""
        self._in_mirror = mirroring.blocks_of(self.anchor.id)
        if self.context.settings.skips_steps and self.anchor.order <= wanted:
            path = [version for version in path if version.order <= wanted]
        self._path = {version.id: version for version in (self.anchor, *path)}
        self._stored = stored
        if self.download:
            asked = [n for n in self.context.sources if mirroring.is_reader or not n.is_mirror]
            self.differences.review(self.download.lacking, {n: self._held_by(n) for n in asked})
        early, self._early = self._early, []
        for block in early:
            self._check(block)

    def update_offer(self, neighbour: Neighbour, afresh: bool = False) -> None:
        download = self.download
        if download is None:
            return
        offer = self._held_by(neighbour) & ~self.differences.spared(neighbour)
        seen = offer, neighbour.applied, neighbour.blocks
        # Unless something has changed, leave out the blocks that it has said it lacks.
        if afresh or neighbour not in download.offers or self._seen.get(neighbour) != seen:
            self._seen[neighbour] = seen
            self._scheduler.offer(download, neighbour, offer)

    def left(self, neighbour: Neighbour) -> None:
        self._seen.pop(neighbour, None)
        self.differences.left(neighbour)

    def ask_more_of(self, neighbour: Neighbour) -> None:
        """Its offer has changed."""
        if self.download in self._scheduler.downloads:
            self.update_offer(neighbour)
            self._scheduler.fill(neighbour)

    def on_block(self, neighbour: Neighbour, message: BlockFrame) -> None:
        download, index = self.download, message.index
        if download is None or message.anchor != self.anchor.id or index >= download.count:
            return
        if not download.lacking >> index & 1 or index in self.senders:
            return
        if self.paused and neighbour not in download.requests.get(index, ()):
            return
        if message.base not in (None, download.bases.get(index)):  # its seed has changed since
            self._scheduler.declined(download, index, neighbour)
            return
        if not self._is_usable(message.at):
            self._scheduler.refused(download, index, neighbour)
            return
        asked_at = download.requests.get(index, {}).get(neighbour, -NEVER)
        size_bytes = None if message.base is None else len(message.frame)
        self.differences.arrived(neighbour, size_bytes, self.context.now - asked_at)
        if download.bases:
            self.update_offer(neighbour)  # which may have been on trial
        self._scheduler.arrived(download, index, neighbour)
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
            self.differences.refused(neighbour)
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
        if neighbour.is_mirror:
            return self._in_mirror
        is_kept = self.context.settings.skips_steps and self.anchor.id in neighbour.kept
        if is_kept or self._is_usable(neighbour.applied):
            return neighbour.holds(self.anchor.manifest.layout)
        return neighbour.blocks if self._is_usable(neighbour.anchor) else 0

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
