"""The protocol core: an event and the time go in, and actions come out.

It owns no socket, clock, thread, disk or global RNG, so a real node and the simulator run the very
same decisions. This file only routes; each part keeps its own state and its own next deadline.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any

import msgspec

from pulsecast.protocol import events, messages
from pulsecast.protocol.actions import Action, Drop, ServeBlob, Upgrade, Warn
from pulsecast.protocol.address_book import AddressBook
from pulsecast.protocol.blobs import Blobs
from pulsecast.protocol.blocks import Blocks
from pulsecast.protocol.context import ALL, MIRROR, Context, Neighbour
from pulsecast.protocol.errors import PeerError, TooNewError
from pulsecast.protocol.follower import Follower
from pulsecast.protocol.history import NO_ORDER, History
from pulsecast.protocol.identity import Key, PeerId
from pulsecast.protocol.membership import Membership
from pulsecast.protocol.messages import MAX_KEPT, MAX_LISTED_PATCHES, Contact, Holdings, Priority
from pulsecast.protocol.metering import Handler, Meter
from pulsecast.protocol.mirroring import Mirroring
from pulsecast.protocol.patches import Patches
from pulsecast.protocol.records import Order, Version
from pulsecast.protocol.reports import FleetReports
from pulsecast.protocol.scheduler import Scheduler
from pulsecast.protocol.seeding import Seeding
from pulsecast.protocol.settings import Settings
from pulsecast.protocol.signer import Signer
from pulsecast.protocol.site_links import SiteLinks
from pulsecast.protocol.sites import Sites
from pulsecast.protocol.slices import Slices
from pulsecast.protocol.sources import Sources
from pulsecast.protocol.streams import Streams
from pulsecast.protocol.uploads import Uploads

UPKEEP_S = 1.0  # between checks of whatever has no deadline of its own
_NAMING_FIELDS: dict[type, str] = {
    **dict.fromkeys((messages.Have, messages.Want, messages.Piece, messages.Cancel), "version"),
    **dict.fromkeys((messages.Claim, messages.Coming, messages.PassOn), "version"),
    messages.Missing: "name",
}


@dataclass
class Saved:
    """What a store held when the node started."""

    versions: list[Version] = field(default_factory=list)
    applied: bytes | None = None
    pieces: dict[bytes, int] = field(default_factory=dict)
    blobs: set[bytes] = field(default_factory=set)
    anchor: bytes | None = None  # of an unfinished snapshot
    contacts: list[Contact] = field(default_factory=list)
    floor: Order = NO_ORDER  # the furthest that an earlier run got, even if it stored no weights


class Core:
    """One node's decisions. It is not thread-safe: its driver calls `handle` from one thread."""

    def __init__(
        self,
        me: PeerId,
        publisher: PeerId,
        bootstrap: Sequence[Contact],
        settings: Settings,
        rng: Random,
        now: float,
        saved: Saved | None = None,
    ) -> None:
        saved = saved or Saved()
        self.context = context = Context(me, publisher, settings, rng, now)
        self.history = history = History(context, saved.versions, saved.applied, saved.floor)
        self.address_book = AddressBook(context, bootstrap, saved.contacts)
        self.sites = sites = Sites(context, self.address_book)
        self.links = links = SiteLinks(context, self.address_book, sites)
        self.membership = Membership(context, self.address_book, history, sites, links, self._drop)
        self.mirroring = mirroring = Mirroring(context, history, sites)
        self.scheduler = scheduler = Scheduler(context, Sources(context, sites, links, mirroring))
        self.slices = Slices(context)
        self.uploads = Uploads(context, self.slices)
        self.reports = FleetReports(context, history, sites, self.address_book)
        self.patches = patches = Patches(
            context, history, scheduler, self.uploads, links, saved.pieces, self.reports.downloaded
        )
        self.streams = Streams(context, history, patches)
        self.blobs = Blobs(context, saved.blobs)
        resume = history.versions.get(saved.anchor or b"")
        resume = resume if resume and resume.order >= history.applied_order else None
        fetching = patches, self.blobs, scheduler, self.streams, mirroring
        self.follower = Follower(context, history, *fetching, self.reports.stopwatch, resume)
        trading = self.follower, scheduler, self.uploads, self.slices, mirroring
        ban = partial(self._drop, blamed=True)
        self.blocks = blocks = Blocks(context, history, *trading, self.reports, ban)
        self._kept: tuple[bytes, ...] = ()
        self.seeding = Seeding(context, self.uploads, links, self._offer)
        self._meter = meter = Meter(context)
        self.signer: Signer | None = None
        self.deadline = self._upkeep_at = self._started_at = now
        self._parts: list[Any] = [
            self.patches,
            self.scheduler,
            self.uploads,
            self.slices,
            self.seeding,
            self.reports,
        ]
        self._replan = False
        self._on_event: dict[type, Callable[[Any], None]] = {
            events.Tick: self._tick,
            events.Connected: self._connected,
            events.Disconnected: self._disconnected,
            events.Received: self._received,
            events.Misbehaved: self._misbehaved,
            events.Receiving: self._receiving,
            events.Drained: self._drained,
            events.Encoded: self._encoded,
            events.Abandoned: self._abandoned,
            events.Published: self._published,
            events.SnapshotOpened: self._snapshot_opened,
            events.BlockChecked: self._block_checked,
            events.Applied: self._applied,
            events.Serving: lambda event: self.reports.serving(event),
            events.Failed: self._failed,
            events.Retry: self._retry,
            events.Damaged: self._damaged,
            events.BlocksFound: self._blocks_found,
            events.Lost: self._lost,
            events.Kept: self._keeps,
            events.MirrorRead: self._mirror_read,
        }
        # A handler returns True if the plan may have to change.
        self._on_message: dict[type, Handler] = {
            messages.Ping: meter.strict(self.membership.on_ping, 1),
            messages.Pong: self.membership.on_pong,
            messages.WantPeers: meter.strict(self.membership.on_want_peers, 100),
            messages.Peers: meter.strict(self.membership.on_peers, 100),
            messages.Site: meter.strict(sites.on_site, 10),
            messages.Claim: self._on_claim,
            messages.Coming: patches.on_coming,
            messages.PassOn: patches.on_pass_on,
            messages.Partners: links.partners.on_partners,
            messages.Reach: meter.strict(links.partners.on_reach, 10),
            messages.Announce: meter.strict(self._on_announce, 1),
            messages.WantManifests: self._on_want_manifests,
            messages.Holdings: meter.strict(self._on_holdings, 1),
            messages.Have: self._on_have,
            messages.HaveBlocks: blocks.on_have,
            messages.Want: self.patches.on_want,
            messages.Piece: self._on_piece,
            messages.NextSegment: meter.lenient(self._on_segment, 1),
            messages.WantBlock: blocks.on_want,
            messages.Busy: scheduler.on_busy,
            messages.Block: blocks.on_block,
            messages.Slice: blocks.on_slice,
            messages.Getting: blocks.on_getting,
            messages.Reports: meter.lenient(self.reports.on_reports, 1),
            messages.Cancel: self.uploads.on_cancel,
            messages.Missing: self._on_missing,
            messages.WantBlob: lambda n, m: self.uploads.add(n, ServeBlob(n.id, m)),
            messages.BlobPart: self.blobs.on_part,
        }

    def sign_with(self, key: Key, wall_clock_s: float) -> Signer:
        """Make this node the publisher."""
        self.signer = Signer(self.context, self.history, key, wall_clock_s)
        self._parts.append(self.signer)
        return self.signer

    def handle(self, event: events.Event, now: float) -> list[Action]:
        """Send a `Tick` when `deadline` comes. Any event may move it."""
        context = self.context
        context.now = now
        self._on_event[type(event)](event)
        if self._replan:
            self._replan = False
            self.follower.plan()
        deadline = min(self._upkeep_at, self.follower.deadline)
        for part in self._parts:
            if part.deadline < deadline:
                deadline = part.deadline
        self.deadline = deadline
        actions, context.actions = context.actions, []
        return actions

    @property
    def stale(self) -> bool:
        """Whether the publisher's heartbeat has stopped reaching this node."""
        heard_at = max(self.history.signed_at, self._started_at)
        return self.context.now - heard_at > self.context.settings.stale_s

    def _tick(self, _: events.Tick) -> None:
        context = self.context
        for part in self._parts:
            if part.deadline <= context.now:
                part.tick()
        self._replan = self.follower.deadline <= context.now
        if self._upkeep_at <= context.now:
            self._upkeep_at = context.now + UPKEEP_S * (0.5 + context.rng.random() / 2)
            fetching = any(not download.is_blocks for download in self.scheduler.downloads)
            busy = fetching or bool(self.seeding.waiting) or self.uploads.busy
            if self.signer and not busy:
                self.links.weigh_routes(self.reports.live(context.now))
            self.links.tick()
            self.membership.tick(self.stale, busy, bool(self.follower.working))
            self.mirroring.tick()
            self.scheduler.tick()
            history = self.history
            self._replan |= history.applied is not history.newest or self.follower.damaged
            self._replan |= self.streams.expire()
            if len(history.versions) > context.settings.keep_patches:
                self._prune()

    def _connected(self, event: events.Connected) -> None:
        context, peer = self.context, event.peer
        if peer in context.neighbours:
            self._forget(context.neighbours[peer])
        full = len(context.neighbours) >= context.settings.max_links and peer != context.publisher
        is_banned = self.address_book.is_banned(peer)
        if is_banned or (full and not self.membership.make_room()):
            context.actions.append(Drop(peer, "banned" if is_banned else "no room", False))
            self.membership.left(peer, None)
            return
        is_origin = peer == context.publisher
        neighbour = Neighbour(
            peer, event.addresses, event.dialled, is_origin, context.now, context.now
        )
        neighbour.via, neighbour.features = event.via, event.features
        context.neighbours[peer] = neighbour
        self.membership.joined(neighbour)
        self.links.greet(neighbour)
        self.history.greet(neighbour)
        unseeded = {version.id for version in self.seeding.waiting}
        whole = [
            v.id for v in self.patches.whole() if v.id not in unseeded and neighbour.can_read(v)
        ]
        context.send(neighbour, self._holdings(whole[-MAX_LISTED_PATCHES:]))
        self.patches.greet(neighbour)
        if self.follower.snapshot:
            self.follower.snapshot.greet(neighbour)

    def _disconnected(self, event: events.Disconnected) -> None:
        if neighbour := self.context.neighbours.get(event.peer):
            self._forget(neighbour)
        else:
            self.membership.left(event.peer, None)
            self.sites.left(None)
        self.membership.fill()

    def _drop(self, neighbour: Neighbour, reason: str, blamed: bool = False) -> None:
        if blamed:
            self.address_book.ban(neighbour.id)
        if current := self.context.neighbours.get(neighbour.id):
            self.context.actions.append(Drop(neighbour.id, reason, blamed))
            self._forget(current)

    def _forget(self, neighbour: Neighbour) -> None:
        del self.context.neighbours[neighbour.id]
        self.membership.left(neighbour.id, neighbour)
        self.sites.left(neighbour)
        self.scheduler.left(neighbour)
        self.seeding.left(neighbour)
        self.uploads.left(neighbour)
        if self.follower.snapshot:
            self.follower.snapshot.left(neighbour)
        self._replan = True

    def _received(self, event: events.Received) -> None:
        neighbour = self.context.source(event.peer)
        handler = self._on_message.get(type(event.message))
        if neighbour and handler:
            neighbour.heard_at = self.context.now
            try:
                if handler(neighbour, self._renamed(event.message)):
                    self._replan = True
            except TooNewError as error:
                self.context.actions.append(Upgrade(str(error)))
            except PeerError as error:
                if neighbour.is_mirror:
                    self._distrust(neighbour, str(error), event.message)
                else:
                    self._drop(neighbour, str(error), blamed=True)

    def _distrust(self, mirror: Neighbour, reason: str, message: messages.Message) -> None:
        self.context.actions.append(Warn(f"the mirror {reason}"))
        if isinstance(message, messages.Piece):
            self._on_missing(mirror, messages.Missing(message.version, message.index, False))
        elif isinstance(message, messages.BlobPart):
            self.blobs.refused(mirror, message.blob)

    def _mirror_read(self, event: events.MirrorRead) -> None:
        self.mirroring.listed(event.entries, event.with_hash)
        self._received(events.Received(MIRROR, event.announce))
        self._replan = True

    def _keeps(self, event: events.Kept) -> None:
        known = {version.order: version.id for version in self.history.versions.values()}
        self._kept = tuple(known[o] for o in sorted(event.orders) if o in known)[-MAX_KEPT:]
        for neighbour in self.context.neighbours.values():
            if neighbour.is_held:
                self.context.send(neighbour, self._holdings([]))

    def _renamed(self, message: Any) -> Any:
        """A neighbour that has not had the manifest yet still names a patch by its stream."""
        field = _NAMING_FIELDS.get(type(message))
        real = field and self.streams.real_names.get(getattr(message, field))
        return msgspec.structs.replace(message, **{field: real}) if field and real else message

    def _misbehaved(self, event: events.Misbehaved) -> None:
        if neighbour := self.context.neighbours.get(event.peer):
            self._drop(neighbour, event.reason, blamed=True)

    def _receiving(self, event: events.Receiving) -> None:
        if neighbour := self.context.source(event.peer):
            neighbour.heard_at = neighbour.delivered_at = self.context.now
            if not neighbour.is_mirror:
                self.membership.reassure(neighbour)

    def _drained(self, event: events.Drained) -> None:
        if neighbour := self.context.neighbours.get(event.peer):
            self.uploads.drained(neighbour, event.priority is Priority.BLOCK)
            if event.priority is not Priority.BLOCK:
                self.seeding.drained(neighbour)

    def _encoded(self, event: events.Encoded) -> None:
        if version := self.streams.add(event.segment, None):
            self.patches.hold(version, ALL)
            self.uploads.expect_patch()
            self.seeding.add(version)

    def _abandoned(self, _: events.Abandoned) -> None:
        self.streams.drop()
        self.seeding.drop_stream()

    def _published(self, event: events.Published) -> None:
        version = event.version
        self.streams.finish(version)
        self.history.add(version)
        self.history.own = version
        self.blobs.held.update(file.blob for file in version.manifest.files)
        self.history.advance(version.signed_head, 0.0)
        if self.signer:
            self.signer.published()
        if version.manifest.pieces:
            self.patches.hold(version, ALL)
            self.uploads.expect_patch()
            self.seeding.add(version)
        if event.applied:
            self._applied(events.Applied(version.id))
        self._replan = True

    def _snapshot_opened(self, event: events.SnapshotOpened) -> None:
        self.follower.opened(event)
        self._replan = True

    def _block_checked(self, event: events.BlockChecked) -> None:
        self._replan = self.blocks.checked(event)

    def _applied(self, event: events.Applied) -> None:
        version = self.history.versions[event.version]
        self.blobs.held.update(v.manifest.result for v in (*self.follower.working, version))
        self.follower.applied(version)
        self.context.broadcast(self._holdings([]))
        self.follower.plan()
        self._prune()

    def _failed(self, event: events.Failed) -> None:
        self.follower.failed(event)
        self._replan = True

    def _retry(self, _: events.Retry) -> None:
        self.follower.hurry()
        self._replan = True

    def _damaged(self, _: events.Damaged) -> None:
        self.follower.damaged = self._replan = True

    def _blocks_found(self, _: events.BlocksFound) -> None:
        self.follower.may_find_blocks = self._replan = self.follower.snapshot is not None

    def _lost(self, event: events.Lost) -> None:
        self.blobs.held.discard(event.name)
        if (coming := self.streams.provisional) and coming.id == event.name:
            self._abandoned(events.Abandoned())
        self.patches.downloads.pop(self.streams.real_names.get(event.name, event.name), None)
        snapshot = self.follower.snapshot
        if snapshot and event.name == snapshot.anchor.id:
            self.follower.lost_snapshot()
        self.follower.pause()
        self._replan = True

    def _prune(self) -> None:
        in_use = self.follower.in_use() | self.patches.in_transfer() | set(self._kept)
        in_use.update(version.id for version in self.seeding.waiting)
        for name in self.history.prune(in_use, self.blobs.held, self.follower.start):
            self.patches.downloads.pop(name, None)

    def _holdings(self, patches: list[bytes]) -> Holdings:
        applied = self.history.applied.id if self.history.applied else None
        return Holdings(applied, patches, self._kept, self.context.settings.is_held)

    def _on_announce(self, neighbour: Neighbour, message: messages.Announce) -> bool:
        before, version = self.history.newest, self.history.on_announce(neighbour, message)
        if version is None:
            return False
        is_news = version is self.history.newest
        if is_news and not (before and before.manifest.step < version.manifest.step):
            self.reports.renew()  # the run may have gone back, and then its publisher waits
        if self.signer is None:
            self.streams.finish(version)
            self._take_early_pieces()
        if lacking := set(version.manifest.needs) - self.context.settings.features:
            cause = f"patches need {', '.join(sorted(lacking))}, so whole blocks are fetched"
            self.context.actions.append(Upgrade(cause))
        if version is self.history.newest and version.manifest.pieces > 64:
            self.uploads.expect_patch()
        return True

    def _on_segment(self, neighbour: Neighbour, message: messages.NextSegment) -> bool:
        before = self.streams.provisional
        version = None if self.signer else self.streams.add(message.signed, neighbour)
        if version:
            self.uploads.expect_patch()
            self._take_early_pieces()
            self.follower.decode_ahead()
        return version is not None and not (before and before.id == version.id)

    def _on_piece(self, neighbour: Neighbour, message: messages.Piece) -> bool:
        version = self.patches.version(message.version)
        if version is None or (version.is_provisional and message.index >= version.manifest.pieces):
            if neighbour.is_origin or neighbour.is_wide:  # nobody else sends what was not asked for
                self.streams.early.append((neighbour, message))
            return False
        is_whole = self.patches.on_piece(neighbour, message)
        self.follower.decode_ahead()
        return is_whole

    def _take_early_pieces(self) -> None:
        for _ in range(len(self.streams.early)):
            neighbour, piece = self.streams.early.popleft()
            self._received(events.Received(neighbour.id, piece))

    def _offer(self, version: Version) -> None:
        for neighbour in self.context.neighbours.values():
            self.context.send(neighbour, self._holdings([version.id] * neighbour.can_read(version)))

    def _on_holdings(self, neighbour: Neighbour, message: Holdings) -> bool:
        if message.applied != neighbour.applied:
            neighbour.applied, neighbour.anchor, neighbour.blocks = message.applied, None, 0
        neighbour.kept, neighbour.is_held = message.kept, message.is_held
        for name in message.patches:
            self.patches.offered(neighbour, name, ALL)
        self.seeding.confirmed(neighbour)
        return self.history.applied is not self.history.newest or self.follower.damaged

    def _on_have(self, neighbour: Neighbour, message: messages.Have) -> None:
        version = self.patches.version(message.version)
        # A mask for a version that is not known yet is kept only if it is of the usual size.
        if len(message.mask) <= (version.manifest.pieces // 8 + 1 if version else 64):
            self.patches.offered(neighbour, message.version, int.from_bytes(message.mask, "little"))
        if self.signer:
            self.seeding.confirmed(neighbour)

    def _on_claim(self, neighbour: Neighbour, message: messages.Claim) -> None:
        for download in self.scheduler.downloads:
            # Mates at different anchors still trade blocks, which keep their places.
            is_it = message.block or download.version.id == message.version
            if is_it and download.is_blocks == message.block:
                self.scheduler.sharing.on_claim(download, neighbour, message)

    def _on_missing(self, neighbour: Neighbour, message: messages.Missing) -> bool:
        if neighbour.is_mirror and message.name in self.mirroring.entries:
            self.mirroring.doubt(message.name, message.index, message.block)
        if not message.block:
            neighbour.pieces.pop(message.name, None)
        for download in self.scheduler.downloads:
            if download.version.id == message.name and download.is_blocks == message.block:
                self.scheduler.refused(download, message.index, neighbour)
        return self.blobs.refused(neighbour, message.name)

    def _on_want_manifests(self, neighbour: Neighbour, message: messages.WantManifests) -> None:
        self._meter.charge(neighbour, 1 + 2 * self.history.on_want_manifests(neighbour, message))
