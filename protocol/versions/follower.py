"""Getting to the newest version: by the chain of patches if it exists, and by a snapshot if not.

`plan` looks at the whole situation and starts whatever is missing. It runs after anything that
could change the answer, and each second, so no step depends on having seen some earlier event.

A *selective* node fetches like any other, but commits only the steps that it wants.
"""

from functools import partial
from itertools import takewhile

from pulsecast.protocol.actions import Apply, OpenSnapshot
from pulsecast.protocol.context import NEVER, Context, Neighbour
from pulsecast.protocol.events import Failed, Fault, SnapshotOpened
from pulsecast.protocol.exchange.blobs import Blobs
from pulsecast.protocol.exchange.carrying import Carrying
from pulsecast.protocol.exchange.download import Download
from pulsecast.protocol.exchange.mirroring import Mirroring
from pulsecast.protocol.exchange.patches import Patches
from pulsecast.protocol.exchange.scheduler import Scheduler
from pulsecast.protocol.exchange.snapshot import PLAIN, Snapshot, Way
from pulsecast.protocol.exchange.streams import Streams
from pulsecast.protocol.fleet.stopwatch import Stopwatch
from pulsecast.protocol.history import NO_ORDER, History
from pulsecast.protocol.versions.anchors import Anchors
from pulsecast.protocol.wire.records import Order, Version

MAX_ACTIVE_PATCHES = 8  # at once, so that the earliest of a long chain is whole soon
GATHER_S = 0.3  # how long a whole patch waits for later ones, so that the model is written once


class Follower:
    """The part of the core that decides what to fetch, and when the store applies it."""

    def __init__(
        self,
        context: Context,
        history: History,
        patches: Patches,
        blobs: Blobs,
        scheduler: Scheduler,
        streams: Streams,
        mirroring: Mirroring,
        carrying: Carrying,
        stopwatch: Stopwatch,
        unfinished_anchor: bytes | None,
    ) -> None:
        self.context = context
        self.snapshot: Snapshot | None = None
        anchor = history.versions.get(unfinished_anchor or b"")
        if anchor and anchor.order >= history.applied_order:
            self.snapshot = Snapshot(context, scheduler, anchor)
        self.working: tuple[Version, ...] = ()  # what the store is applying or opening
        self.path: list[Version] = []
        self.damaged = self._must_grow = False
        self._may_find_blocks = False  # by opening the snapshot again
        self.deadline = NEVER
        self._history, self._patches = history, patches
        self._blobs, self._scheduler, self._streams = blobs, scheduler, streams
        self._mirroring, self._stopwatch = mirroring, stopwatch
        self._carrying = carrying
        self.anchors = Anchors(context, history, patches, mirroring, carrying)
        self.unusable: set[bytes] = set()
        self._paused_until, self._pause_s = -NEVER, 0.0
        self._due = NO_ORDER  # the version that was wanted when the anchor was chosen
        self._stuck_since = self._ready_since = NEVER

    @property
    def has_work(self) -> bool:
        is_behind = self._history.applied is not self._history.newest
        return is_behind or self.damaged or self._must_grow or self._has_work_as_a_part()

    @property
    def is_stuck(self) -> bool:
        return self._stuck_since + self.context.settings.origin_wait_s < self.context.now

    def sole_sources(self) -> set[Neighbour]:
        """The neighbours that offer blocks of the snapshot which no other does."""
        if (download := self.snapshot.download if self.snapshot else None) is None:
            return set()
        tally = download.tally
        return {
            n
            for n, offer in download.offers.items()
            if offer
            & download.lacking
            & ~(tally.anywhere() if n.is_origin else tally.more_than_once())
        }

    @property
    def start(self) -> Order:
        """Where the way to the goal begins. Only a selective node never goes back from it."""
        applied = self._history.applied_order
        anchor = self.snapshot.anchor.order if self.snapshot else applied
        return anchor if self.context.settings.is_selective else min(anchor, applied)

    def in_use(self) -> set[bytes]:
        anchor = [self.snapshot.anchor] if self.snapshot else []
        names = {version.id for version in (*anchor, *self.path, *self.working)}
        return names | self.anchors.names() if self._is_searching() else names

    def steps(self) -> list[int]:
        """All that this node could get now."""
        download = self.snapshot.download if self.snapshot else None
        own = download.version if download and download.complete else None
        return self.anchors.steps(filter(None, (own, self._history.applied)))

    def plan(self) -> None:
        context, history = self.context, self._history
        self.deadline = NEVER
        if self._may_find_blocks and not self.working:
            self._may_find_blocks = False
            self.lost_snapshot()
        if self._is_searching():
            self.anchors.learn()
        if context.mirror and history.applied and not (self.snapshot or self.working):
            self._begin_snapshot(self.anchors.short_cut(history.applied))
        stuck = self._trace() or self._is_overfull()
        is_free = not (self.snapshot or self.working or self.damaged or context.is_publisher)
        if is_free and self._begin_snapshot(*self.anchors.by_difference(self.path) or [None]):
            stuck = self._trace()
        self._stuck_since = min(self._stuck_since, context.now) if stuck else NEVER
        lost = history.applied is None or self.damaged or self._must_grow
        lost = self.snapshot is None and (lost or (stuck and self._meets_another_layout()))
        give_up_at = self._stuck_since + context.settings.chain_wait_s
        if (lost or give_up_at <= context.now) and not self.working:
            if self._choose_anchor():
                self._stuck_since = NEVER
                self._trace()
        elif give_up_at > context.now:
            self.deadline = give_up_at

        stored = tuple(takewhile(lambda version: self._patches.of(version).complete, self.path))
        for version in () if self.snapshot else stored:
            self._stopwatch.downloaded(version.order, context.now)
        if self.snapshot:
            self.snapshot.follow(self.path, stored, self._due, self._mirroring)
            if self.snapshot.is_beaten and not self.working:
                self.snapshot = None
                self.plan()
                return
        if self._paused_until > context.now:
            self._scheduler.set_downloads([])
            self.deadline = min(self.deadline, self._paused_until)
            return
        self._fetch(stored)
        if not self.working:
            self._start_work(stored)
        self.decode_ahead()

    def decode_ahead(self) -> None:
        is_idle = not (self.working or self.snapshot or self.damaged)
        is_idle &= not self.context.settings.is_selective
        if is_idle and self._paused_until <= self.context.now and not self._history.own:
            self._streams.decode_ahead()

    def found_damage(self) -> None:
        self.damaged = True

    def found_blocks(self) -> None:
        self._may_find_blocks = self.snapshot is not None

    def grow(self) -> None:
        self._must_grow = True
        self.found_blocks()

    def left(self, neighbour: Neighbour) -> None:
        if self.snapshot:
            self.snapshot.left(neighbour)

    def opened(self, event: SnapshotOpened) -> None:
        self.working = ()
        if self.snapshot and self.snapshot.anchor.id == event.anchor:
            self._carrying.opened(self.snapshot.anchor.manifest.layout, event.part)
            self.snapshot.opened(event, self._history.versions[event.latest])

    def applied(self, version: Version) -> None:
        self._history.applied = version
        if not self._history.is_behind:
            self.anchors.caught_up()
        self._stopwatch.applied(version.order, self.context.now)
        if self.snapshot:
            self._carrying.applied()
        self.working, self.snapshot, self.damaged, self._must_grow = (), None, False, False
        self._stuck_since = self._ready_since = NEVER
        self._pause_s = 0.0
        self.unusable &= self._history.versions.keys()

    def failed(self, event: Failed) -> None:
        self.working = ()
        if event.fault is Fault.PATCH:
            self.unusable.add(event.version)
        if event.fault is Fault.DAMAGE and self.snapshot is None:
            self.damaged = True
        elif event.fault is not Fault.PATCH:
            self.pause()
        if self.snapshot:
            is_usable = self.snapshot.anchor.id not in self.unusable
            self.snapshot = self.snapshot.again() if is_usable else None

    def lost_snapshot(self) -> None:
        if self.snapshot and not self.working:
            self.snapshot = self.snapshot.again()

    def pause(self) -> None:
        """Each try on a full disk costs the neighbours a window of blocks, so tries grow rarer."""
        now, settings = self.context.now, self.context.settings
        if now >= self._paused_until:  # or else this is more of the same failure
            self._pause_s = min(max(2 * self._pause_s, settings.retry_s), settings.last_retry_s)
            self._paused_until = now + self._pause_s

    def hurry(self) -> None:
        self._paused_until = -NEVER

    def _is_searching(self) -> bool:
        """A run can make a step again, so a node that skips some never stops looking."""
        is_lost = self._history.applied is None or self._stuck_since < NEVER
        return is_lost or self.context.settings.skips_steps

    def _is_overfull(self) -> bool:
        """Whether a selective node has gathered more patches than a fresh snapshot would cost."""
        settings = self.context.settings
        if not settings.is_selective or any(settings.wants(v.manifest) for v in self.path):
            return False
        size_bytes = sum(version.manifest.patch_bytes for version in self.path)
        return bool(self.path) and size_bytes > self.path[-1].manifest.model_bytes

    def _trace(self) -> bool:
        """Find the path to the newest version. Returns whether the next step is out of reach."""
        history, snapshot = self._history, self.snapshot
        start, goal = snapshot.anchor if snapshot else history.applied, history.goal
        if start is None or goal is None:
            self.path = []
            return False
        (path, unknown), neighbours = history.path_from(start), self.context.sources
        if unknown:
            holders = [n for n in neighbours if n.pieces.get(unknown) or n.applied == unknown]
            history.ask_for(unknown, start.order, holders or neighbours)
            path = self._as_far_as_mirrored(start, goal) or self.path
            path = [version for version in path if version.order > start.order]
            path = path if path and path[0].manifest.previous == start.id else []
        self.path = list(takewhile(partial(self._can_follow, start), path))

        if snapshot and self._is_starved(snapshot):  # however many patches keep coming
            return True
        for version in self.path:
            download = self._patches.of(version)
            if not download.complete:
                lacking = download.lacking & download.needed
                offered = any(n.pieces.get(version.id, 0) & lacking for n in neighbours)
                idle_s = self.context.now - download.active_at
                return (not offered and idle_s > 0.5) or self._is_hopeless(download)
        if snapshot and not (snapshot.download and snapshot.download.complete):
            return False
        reached = self.path[-1] if self.path else start
        return reached.order < goal.order

    def _can_follow(self, start: Version, version: Version) -> bool:
        """A part's blocks are those of one layout, so it takes another by a snapshot."""
        is_alike = version.manifest.layout == start.manifest.layout
        return version.id not in self.unusable and (is_alike or not self.context.settings.is_part)

    def _meets_another_layout(self) -> bool:
        goal, is_part = self._history.goal, self.context.settings.is_part
        return is_part and goal is not None and goal.manifest.layout != self._carrying.layout

    def _has_work_as_a_part(self) -> bool:
        return self.context.settings.is_part and bool(self._table_to_fetch() or self._to_carry())

    def _table_to_fetch(self) -> dict[bytes, int]:
        """A part cannot work a version's table out, and has no use for it. But joiners do."""
        last = self.path[-1] if self.path else self._history.applied
        if last is None or self.snapshot or last.manifest.result in self._blobs.have:
            return {}
        return (
            {last.manifest.result: last.manifest.table_bytes}
            if self.context.settings.is_part
            else {}
        )

    def _to_carry(self) -> list[Version]:
        """The versions that this part has passed, and that some who lean on it have yet to."""
        history, leaners = self._history, self._carrying.leaners
        if not (leaners and self.context.settings.is_part):
            return []
        start = min(leaners.values())
        passed = [v for v in history.last_patches(history.applied)[::-1] if v.order > start]
        return [v for v in passed if v.manifest.pieces and _is_open(self._patches.of(v))]

    def _is_starved(self, snapshot: Snapshot) -> bool:
        if (download := snapshot.download) is None:
            return not self.working and not self._blobs.is_moving()
        is_waiting = snapshot.paused or snapshot.differences.is_searching
        return not (download.complete or download.obtainable or is_waiting)

    def _as_far_as_mirrored(self, start: Version, goal: Version) -> list[Version]:
        """The last versions may have gone with the publisher before the mirror had them."""
        history, mirror, listed = self._history, self.context.mirror, self._mirroring.target
        end = history.versions.get(listed.id) if listed and listed.order < goal.order else None
        path, unknown = history.path_from(start, end) if end else ([], None)
        if unknown and mirror:
            history.ask_for(unknown, start.order, [mirror])
        return path

    def _is_hopeless(self, download: Download) -> bool:
        """Offers alone cannot hold a node back for ever, since they may be lies."""
        waited_s = self.context.now - download.active_at
        active = download in self._scheduler.downloads
        return active and waited_s > 6 * self.context.settings.request_timeout_s

    def _choose_anchor(self) -> bool:
        """The newest version that a source has whole, if that gets us further."""
        history, snapshot = self._history, self.snapshot
        reached = snapshot.anchor.order if snapshot else history.applied_order
        stored = takewhile(lambda version: self._patches.of(version).complete, self.path)
        if snapshot is None and not (self.damaged or self._is_overfull()):
            reached = max([reached, *(version.order for version in stored)])
        if (self.damaged or self._must_grow) and snapshot is None and history.applied:
            return self._begin_snapshot(history.applied, Way(is_growth=self._must_grow))
        anchor = self.anchors.after(reached, self.unusable, is_first=not snapshot)
        if anchor is None and self._must_start_earlier():
            anchor = self.anchors.in_mirror(besides=snapshot.anchor if snapshot else None)
        return self._begin_snapshot(anchor, Way(base=anchor and self.anchors.base_for(anchor)))

    def _begin_snapshot(self, anchor: Version | None, way: Way = PLAIN) -> bool:
        if anchor is None or anchor.id in self.unusable:
            return False
        target, is_repair = self._history.target, anchor is self._history.applied
        self._due = target.order if target and not is_repair else NO_ORDER
        self.snapshot = Snapshot(self.context, self._scheduler, anchor, way)
        return True

    def _must_start_earlier(self) -> bool:
        """Whether the rest of a snapshot cannot be had, or the run has left this node's branch."""
        if snapshot := self.snapshot:
            download = snapshot.download
            return download is None or not (download.complete or download.obtainable)
        applied, last = self._history.applied, self._mirroring.target
        if applied is None or last is None or last.order <= applied.order:
            return False
        return self._history.path_from(applied) == ([], None)

    def _only_to_pass_on(self) -> list[Version]:
        """The versions after the one that this node is pinned to, which neighbours may want."""
        context, history, goal = self.context, self._history, self._history.goal
        if not context.settings.is_pinned or goal is history.newest or not context.neighbours:
            return []
        recent = history.last_patches(history.newest)
        recent = recent[: 1 if history.is_behind else None]  # its own step comes first
        return [
            version
            for version in reversed(recent)
            if version.order > (goal.order if goal else history.applied_order)
            and version.id not in self.unusable
            and (version is history.newest or self.anchors.has_patch(version))
        ]

    def _fetch(self, stored: tuple[Version, ...]) -> None:
        snapshot, scheduler = self.snapshot, self._scheduler
        neighbours, passed_on = self.context.sources, self._only_to_pass_on()
        versions = *self.path[len(stored) :], *passed_on, *self._to_carry(), *stored
        downloads = [*filter(_is_open, map(self._patches.of, versions))]
        del downloads[MAX_ACTIVE_PATCHES:]
        coming, last = self._streams.provisional, [self._history.applied, *self.path][-1]
        last = self._history.newest if self.context.settings.is_pinned else last
        if coming and last and coming.manifest.previous == last.id and not snapshot:
            downloads.append(self._patches.of(coming))
        for download in downloads:
            if download not in scheduler.downloads:
                download.active_at = self.context.now
            is_news = download not in scheduler.downloads or download.version.manifest.stream
            for neighbour in neighbours if is_news else filter(None, [self.context.mirror]):
                scheduler.offer(download, neighbour, neighbour.pieces.get(download.version.id, 0))
        if snapshot and snapshot.download and not snapshot.download.complete:
            snapshot.download.on_hold = snapshot.paused
            downloads.append(snapshot.download)
            for neighbour in neighbours:
                snapshot.update_offer(neighbour, afresh=self.is_stuck or neighbour.is_mirror)
        scheduler.set_downloads(downloads)
        scheduler.fill_all()

        sizes = {}
        if snapshot and snapshot.download is None:
            sizes = _blobs_of(snapshot.anchor, with_table=True)
        for version in (*self._wanted(stored)[-1:], *self.path[len(stored) :][:1], *passed_on[-1:]):
            sizes |= _blobs_of(version)
        wanted = {v.id for v in self.path} | ({snapshot.anchor.id} if snapshot else set())
        likely = [n for n in neighbours if n.applied in wanted or n.anchor in wanted]
        likely = likely or [n for n in neighbours if wanted.intersection(n.kept)]
        table = self._table_to_fetch()
        self._blobs.want(
            sizes | table, likely, {name: self._carrying.sources_of(name) for name in table}
        )

    def _wanted(self, chain: tuple[Version, ...]) -> tuple[Version, ...]:
        """As much of it as ends in a step that this node applies."""
        while chain and not self.context.settings.wants(chain[-1].manifest):
            chain = chain[:-1]
        return chain

    def _may_commit(self, version: Version, download: Download) -> bool:
        """A snapshot may be far older than what is due, and no engine should load it on the way."""
        history, settings = self._history, self.context.settings
        is_wanted = version is history.applied or settings.wants(version.manifest)
        downloads = (download, *map(self._patches.of, self.path))
        quiet_s = self.context.now - max(each.active_at for each in downloads)
        is_due = version.order >= self._due or quiet_s > settings.chain_wait_s
        return is_wanted and is_due and version.order >= max(history.applied_order, history.floor)

    def _start_work(self, stored: tuple[Version, ...]) -> None:
        context, snapshot, have = self.context, self.snapshot, self._blobs.have
        if snapshot and snapshot.download is None:
            if have.issuperset(_blobs_of(snapshot.anchor, with_table=True)):
                stored = () if context.settings.is_part else stored  # it may need more of them
                self.working = (snapshot.anchor, *stored)
                context.actions.append(
                    OpenSnapshot(snapshot.anchor, stored, bool(snapshot.way.base))
                )
            return
        chain = self._wanted(stored)
        while chain and not have.issuperset(_blobs_of(chain[-1])):
            chain = self._wanted(chain[:-1])
        if snapshot and snapshot.download:
            if snapshot.way.is_growth and snapshot.latest == snapshot.anchor.order:
                chain = ()  # a reader waits for more of this very version
            last = chain[-1] if chain else snapshot.anchor
            if snapshot.download.complete and last.order >= snapshot.latest:
                if self._may_commit(last, snapshot.download):
                    self.working = (snapshot.anchor, *chain)
                    self._stopwatch.downloaded(last.order, context.now)
                    context.actions.append(Apply(snapshot.anchor, chain))
            elif snapshot.download.complete and not any(
                v.order >= snapshot.latest for v in (snapshot.anchor, *self.path)
            ):
                self.lost_snapshot()  # some blocks are of a branch that was abandoned
        elif chain and not self.damaged:
            self._ready_since = min(self._ready_since, context.now)
            following = self.path[len(chain)].id if len(chain) < len(self.path) else None
            catching_up = any(
                n.applied == self.path[-1].id
                for n in context.neighbours.values()
                if not n.is_origin
            )
            if following and catching_up and context.now < self._ready_since + GATHER_S:
                self.deadline = min(self.deadline, self._ready_since + GATHER_S)
            else:
                self.working = chain
                context.actions.append(Apply(None, chain))


def _blobs_of(version: Version, with_table: bool = False) -> dict[bytes, int]:
    manifest = version.manifest
    table = {manifest.result: manifest.table_bytes} if with_table else {}
    return table | {file.blob: file.blob_bytes for file in manifest.files}


def _is_open(download: Download) -> bool:
    return bool(download.lacking) or not download.complete
