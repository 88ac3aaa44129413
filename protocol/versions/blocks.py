"""Blocks between neighbours: offers, requests, arrivals, and who is blamed for a bad one."""

from collections.abc import Callable

from pulsecast.protocol.actions import ServeBlock, Upgrade, Warn
from pulsecast.protocol.context import Context, Neighbour
from pulsecast.protocol.events import BlockChecked
from pulsecast.protocol.exchange.mirroring import Mirroring
from pulsecast.protocol.exchange.scheduler import Scheduler
from pulsecast.protocol.exchange.uploads import Uploads
from pulsecast.protocol.fleet.reports import FleetReports
from pulsecast.protocol.history import History
from pulsecast.protocol.versions.follower import Follower
from pulsecast.protocol.wire.messages import BlockFrame, HaveBlocks, NoBase, WantBlock


class Blocks:
    """The part of the core that hears of blocks, whether or not a snapshot is being fetched."""

    def __init__(
        self,
        context: Context,
        history: History,
        follower: Follower,
        scheduler: Scheduler,
        uploads: Uploads,
        mirroring: Mirroring,
        reports: FleetReports,
        ban: Callable[[Neighbour, str], None],
    ) -> None:
        self.context = context
        self._history, self._follower, self._scheduler = history, follower, scheduler
        self._uploads, self._mirroring = uploads, mirroring
        self._reports, self._ban = reports, ban

    def on_have(self, neighbour: Neighbour, message: HaveBlocks) -> bool:
        """Returns whether the plan may have to change."""
        is_new = message.anchor != neighbour.anchor
        snapshot = self._follower.snapshot
        if is_new:
            neighbour.anchor, neighbour.blocks = message.anchor, 0
        neighbour.blocks |= int.from_bytes(message.mask, "little")
        if snapshot is None:
            return self._history.applied is not self._history.newest
        if is_new:
            snapshot.greet(neighbour)  # it was told of no blocks while it was not a joiner
        else:
            snapshot.ask_more_of(neighbour)
        return is_new

    def on_want(self, neighbour: Neighbour, message: WantBlock) -> None:
        anchor = self._history.versions.get(message.anchor)
        exactly, to_base = (
            anchor if message.is_exact else None,
            self._history.from_kept(message.base_of),
        )
        action = ServeBlock(neighbour.id, message, exactly, to_base)
        self._uploads.add(neighbour, action)

    def on_block(self, neighbour: Neighbour, message: BlockFrame) -> None:
        if self._follower.snapshot:
            self._follower.snapshot.on_block(neighbour, message)
            self._scheduler.fill(neighbour, may_steal=True)

    def on_no_base(self, neighbour: Neighbour, message: NoBase) -> bool:
        snapshot = self._follower.snapshot
        return snapshot is not None and snapshot.on_no_base(neighbour, message)

    def checked(self, event: BlockChecked) -> bool:
        """Returns whether the plan may have to change."""
        snapshot = self._follower.snapshot
        if snapshot is None or snapshot.anchor.id != event.anchor:
            return False
        sender = snapshot.checked(event.index, event.sound)
        download = snapshot.download
        if download and download.complete:
            self._reports.downloaded(download.timed_bytes, download.active_at - download.known_at)
        if sender and sender.is_mirror and not event.sound:
            self._mirroring.doubt(event.anchor, event.index, True)
        if sender and event.is_too_new:
            self.context.actions.append(Upgrade("a block is coded by an unknown method"))
            self._scheduler.rest(sender)
        elif sender and sender.is_mirror and not event.sound:
            self.context.actions.append(Warn("the mirror sent a block that is damaged"))
        elif sender and not event.sound:
            self._ban(sender, "sent a block that is not the signed version's")
        return snapshot.needs_planning or snapshot.is_beaten or not event.sound
