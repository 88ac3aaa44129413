"""The protocol core: an event and the time go in, and actions come out.

It owns no socket, clock, thread, disk or global RNG, so a real node and the simulator run the very
same decisions. This file only routes; each part keeps its own state and its own next deadline.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random
from typing import Any

from pulsecast.protocol import events
from pulsecast.protocol.actions import Action, Drop, ServeBlob, Upgrade
from pulsecast.protocol.address_book import AddressBook
from pulsecast.protocol.context import ALL, MIRROR, Context, Neighbour
from pulsecast.protocol.errors import PeerError, TooNewError
from pulsecast.protocol.exchange.blobs import Blobs
from pulsecast.protocol.exchange.carrying import Carrying
from pulsecast.protocol.exchange.mirroring import Mirroring
from pulsecast.protocol.exchange.patches import Patches
from pulsecast.protocol.exchange.scheduler import Scheduler
from pulsecast.protocol.exchange.seeding import Seeding
from pulsecast.protocol.exchange.sources import Sources
from pulsecast.protocol.exchange.streams import Streams
from pulsecast.protocol.exchange.uploads import Uploads
from pulsecast.protocol.fleet.reports import FleetReports
from pulsecast.protocol.history import NO_ORDER, History
from pulsecast.protocol.overlay.membership import Membership
from pulsecast.protocol.overlay.metering import Handler, RequestLimiter
from pulsecast.protocol.settings import Settings
from pulsecast.protocol.sites.links import SiteLinks
from pulsecast.protocol.sites.mates import Sites
from pulsecast.protocol.versions.arrivals import Arrivals
from pulsecast.protocol.versions.blocks import Blocks
from pulsecast.protocol.versions.follower import Follower
from pulsecast.protocol.versions.inventory import Inventory
from pulsecast.protocol.versions.signer import Signer
from pulsecast.protocol.wire import messages
from pulsecast.protocol.wire.grants import Grant
from pulsecast.protocol.wire.identity import Key, PeerId
from pulsecast.protocol.wire.messages import (
    Contact,
    Priority,
)
from pulsecast.protocol.wire.records import Order, Version

UPKEEP_S = 1.0  # between checks of whatever has no deadline of its own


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
    part: int = ALL  # the blocks that it has of `applied`


class Core:
    """One node's decisions. It is not thread-safe: its driver calls `handle` from one thread."""

    def __init__(
        self,
        me: PeerId,
        publisher: PeerId | Grant,
        bootstrap: Sequence[Contact],
        settings: Settings,
        rng: Random,
        now: float,
        saved: Saved | None = None,
        signing: tuple[Key, float] | None = None,
    ) -> None:
        """A publisher gives `signing`: its key, and the time by the wall clock."""
        saved = saved or Saved()
        self.context = context = Context(me, publisher, settings, rng, now)
        self.history = history = History(context, saved.versions, saved.applied, saved.floor)
        self.signer = Signer(context, history, *signing) if signing else None
        self.address_book = book = AddressBook(context, bootstrap, saved.contacts)
        self.sites = sites = Sites(context, book)
        self.links = links = SiteLinks(context, book, sites)
        self.membership = Membership(context, book, history, sites, links, self._drop)
        self.reports = reports = FleetReports(context, history, sites, book)
        self.mirroring = mirroring = Mirroring(context, history, sites)
        self.scheduler = scheduler = Scheduler(context, Sources(context, sites, mirroring))
        self.uploads = uploads = Uploads(context)
        self.carrying = carrying = Carrying(context, history, sites, saved.part)
        trading = scheduler, uploads, links, carrying
        patches = Patches(context, history, *trading, saved.pieces, reports.downloaded)
        self.seeding = seeding = Seeding(
            context, uploads, links, patches.pieces_for, lambda name: self.inventory.offer(name)
        )
        self.patches, self.blobs = patches, (blobs := Blobs(context, saved.blobs))
        self.streams = streams = Streams(context, history, patches)
        fetching = patches, blobs, scheduler, streams, mirroring, carrying, reports.stopwatch
        self.follower = follower = Follower(context, history, *fetching, saved.anchor)
        known, ban = (context, history, follower), partial(self._drop, blamed=True)
        self.blocks = Blocks(*known, scheduler, uploads, mirroring, reports, ban)
        self.inventory: Inventory = Inventory(*known, patches, blobs, scheduler, seeding, mirroring)
        self.arrivals = Arrivals(
            *known, patches, blobs, streams, uploads, seeding, reports, self._received
        )
        self.deadline = self._upkeep_at = now
        self._limiter, self._replan = RequestLimiter(context), False
        self._timed: list[Any] = [patches, scheduler, uploads, seeding, reports]
        self._timed += [self.signer] if self.signer else []
        self._on_event, self._on_message = self._event_routes(), self._message_routes()

    def handle(self, event: events.Event, now: float) -> list[Action]:
        """Send a `Tick` when `deadline` comes. Any event may move it."""
        context = self.context
        context.now = now
        if self._on_event[type(event)](event) or self._replan:
            self._replan = False
            self.follower.plan()
            self._upkeep_at = min(self._upkeep_at, now + UPKEEP_S)
        deadline = min(self._upkeep_at, self.follower.deadline)
        for part in self._timed:
            if part.deadline < deadline:
                deadline = part.deadline
        self.deadline = deadline
        actions, context.actions = context.actions, []
        return actions

    def _event_routes(self) -> dict[type, Callable[[Any], bool | None]]:
        """A handler returns True if the follower's plan may have to change."""
        follower, then_plan = self.follower, _always_true

        return {
            events.Tick: self._tick,
            events.Connected: self._connected,
            events.Disconnected: self._disconnected,
            events.Received: self._received,
            events.Misbehaved: self._misbehaved,
            events.Receiving: self._receiving,
            events.Drained: self._drained,
            events.Encoded: self.arrivals.encoded,
            events.Abandoned: lambda _: self.arrivals.abandoned(),
            events.Published: then_plan(self._published),
            events.Lost: self.arrivals.lost,
            events.Applied: self.inventory.applied,
            events.Kept: self.inventory.kept,
            events.BlockChecked: self.blocks.checked,
            events.Serving: self.reports.serving,
            events.SnapshotOpened: then_plan(follower.opened),
            events.Failed: then_plan(follower.failed),
            events.Damaged: then_plan(lambda _: follower.found_damage()),
            events.BlocksFound: then_plan(lambda _: follower.found_blocks()),
            events.PartGrew: then_plan(lambda _: follower.grow()),
            events.Located: then_plan(self.patches.located),
            events.Introduced: self.membership.introduced,
            events.Pinned: then_plan(self._pinned),
            events.Retry: then_plan(lambda _: follower.hurry()),
            events.MirrorRead: then_plan(self._mirror_read),
        }

    def _message_routes(self) -> dict[type, Handler]:
        strict, lenient, partners = self._limiter.strict, self._limiter.lenient, self.links.partners
        return {
            messages.Ping: strict(self.membership.on_ping, 1),
            messages.Pong: self.membership.on_pong,
            messages.WantPeers: strict(self.membership.on_want_peers, 100),
            messages.Peers: strict(self.membership.on_peers, 100),
            messages.Site: strict(self.sites.on_site, 10),
            messages.Partners: partners.on_partners,
            messages.Reach: strict(partners.on_reach, 10),
            messages.Announce: strict(self.arrivals.on_announce, 1),
            messages.NextSegment: lenient(self.arrivals.on_segment, 1),
            messages.Piece: self.arrivals.on_piece,
            messages.WantManifests: self._on_want_manifests,
            messages.Holdings: strict(self.inventory.on_holdings, 1),
            messages.Part: strict(self._on_part, 10),
            messages.Lean: strict(self.carrying.on_lean, 10),
            messages.Have: self.inventory.on_have,
            messages.Missing: self.inventory.on_missing,
            messages.Want: self.patches.on_want,
            messages.Coming: self.patches.on_coming,
            messages.PassOn: self.patches.on_pass_on,
            messages.Claim: self.scheduler.on_claim,
            messages.Cancel: self.uploads.on_cancel,
            messages.HaveBlocks: self.blocks.on_have,
            messages.WantBlock: self.blocks.on_want,
            messages.NoBase: self.blocks.on_no_base,
            messages.BlockFrame: self.blocks.on_block,
            messages.WantBlob: lambda n, m: self.uploads.add(n, ServeBlob(n.id, m)),
            messages.BlobPart: self.blobs.on_part,
            messages.Reports: lenient(self.reports.on_reports, 1),
        }

    def _tick(self, _: events.Tick) -> bool:
        context, history = self.context, self.history
        for part in self._timed:
            if part.deadline <= context.now:
                part.tick()
        is_due = self.follower.deadline <= context.now
        if context.now < self._upkeep_at:
            return is_due
        if context.settings.is_riding and self._is_at_rest():
            self._upkeep_at = context.next_turn(context.settings.report_s)
        else:
            self._upkeep_at = context.now + UPKEEP_S * (0.5 + context.rng.random() / 2)
        fetching = any(not download.is_blocks for download in self.scheduler.downloads)
        busy = fetching or bool(self.seeding.waiting) or self.uploads.busy
        if self.signer and not busy:
            self.links.weigh_routes(self.reports.live(context.now))
        self.links.tick()
        follower, is_among_parts = self.follower, self.carrying.is_among_parts
        vital = follower.sole_sources() if is_among_parts else set()
        self.membership.tick(history.is_stale, busy, bool(follower.working), vital)
        if is_among_parts and follower.is_stuck:
            self.membership.seek_sources()
        start = follower.snapshot.anchor if follower.snapshot else history.applied or history.newest
        self.carrying.tick(self.scheduler.downloads, start.order if start else NO_ORDER)
        self.mirroring.tick()
        self.scheduler.tick()
        has_expired = self.streams.expire()
        if len(history.versions) > context.settings.keep_patches:
            self.inventory.prune()
        return is_due or has_expired or self.follower.has_work

    def _is_at_rest(self) -> bool:
        is_settled = self.context.neighbours and self.history.head and not self.sites.has_changed
        return bool(is_settled) and not (self.follower.has_work or self.uploads.busy)

    def _pinned(self, event: events.Pinned) -> None:
        context = self.context
        context.settings = replace(context.settings, pin=event.step, every=None)
        if entries := [*self.mirroring.entries.values()]:
            self.mirroring.listed(entries, None)

    def _connected(self, event: events.Connected) -> None:
        context, peer, now = self.context, event.peer, self.context.now
        if peer in context.neighbours:
            self._forget(context.neighbours[peer])
        if self.membership.admits(peer):
            facts = event.addresses, event.dialled, peer == context.publisher, now, event.via
            context.neighbours[peer] = neighbour = Neighbour(peer, *facts, heard_at=now)
            self.membership.joined(neighbour)
            for part in (self.links, self.history, self.carrying, self.inventory):
                part.greet(neighbour)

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
        for part in (self.sites, self.scheduler, self.seeding, self.uploads, self.follower):
            part.left(neighbour)
        self.carrying.left(neighbour)
        self.context.clear_tables()
        self._replan = True

    def _received(self, event: events.Received) -> None:
        neighbour, message = self.context.source(event.peer), event.message
        if not (neighbour and (handler := self._on_message.get(type(message)))):
            return
        neighbour.heard_at = self.context.now
        try:
            if handler(neighbour, self.arrivals.renamed(message)):
                self._replan = True
        except TooNewError as error:
            self.context.actions.append(Upgrade(str(error)))
        except PeerError as error:
            if neighbour.is_mirror:
                self.inventory.distrust_mirror(neighbour, str(error), message)
            else:
                self._drop(neighbour, str(error), blamed=True)

    def _misbehaved(self, event: events.Misbehaved) -> None:
        if neighbour := self.context.neighbours.get(event.peer):
            self._drop(neighbour, event.reason, blamed=True)

    def _receiving(self, event: events.Receiving) -> None:
        if neighbour := self.context.source(event.peer):
            self.membership.receiving(neighbour)

    def _drained(self, event: events.Drained) -> None:
        if neighbour := self.context.neighbours.get(event.peer):
            self.uploads.drained(neighbour, event.priority is Priority.BLOCK)
            if event.priority is not Priority.BLOCK:
                self.seeding.drained(neighbour)

    def _published(self, event: events.Published) -> None:
        self.arrivals.signed(event.version, event.located)
        if self.signer:
            self.signer.published()
        if event.applied:
            self.inventory.applied(events.Applied(event.version.id))

    def _mirror_read(self, event: events.MirrorRead) -> None:
        self.mirroring.listed(event.entries, event.with_hash)
        self._received(events.Received(MIRROR, event.announce))

    def _on_part(self, neighbour: Neighbour, message: messages.Part) -> bool:
        self.carrying.on_part(neighbour, message)
        self.seeding.share_out()
        return True

    def _on_want_manifests(self, neighbour: Neighbour, message: messages.WantManifests) -> None:
        self._limiter.charge(neighbour, 1 + 2 * self.history.on_want_manifests(neighbour, message))


def _always_true(handler: Callable[[Any], None]) -> Callable[[Any], bool]:
    def handle(event: Any) -> bool:
        handler(event)
        return True

    return handle
