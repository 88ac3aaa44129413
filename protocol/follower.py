"""Getting to the newest version: by the chain of patches if it exists, and by a snapshot if not.

`plan` looks at the whole situation and starts whatever is missing. It runs after anything that
could change the answer, and each second, so no step depends on having seen some earlier event.
"""

from itertools import takewhile

from pulsecast.protocol.actions import Apply, OpenSnapshot
from pulsecast.protocol.blobs import Blobs
from pulsecast.protocol.context import NEVER, Context, Neighbour
from pulsecast.protocol.download import Download
from pulsecast.protocol.events import Failed, Fault, SnapshotOpened
from pulsecast.protocol.history import History
from pulsecast.protocol.patches import Patches
from pulsecast.protocol.records import Version
from pulsecast.protocol.scheduler import Scheduler
from pulsecast.protocol.snapshot import Snapshot
from pulsecast.protocol.streams import Streams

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
        resume: Version | None,
    ) -> None:
        self.context = context
        self.snapshot = Snapshot(context, scheduler, resume) if resume else None
        self.working: tuple[Version, ...] = ()  # what the store is applying or opening
        self.path: list[Version] = []
        self.damaged = False
        self.may_find_blocks = False  # by opening the snapshot again
        self.deadline = NEVER
        self._history, self._patches = history, patches
        self._blobs, self._scheduler, self._streams = blobs, scheduler, streams
        self.unusable: set[bytes] = set()
        self._paused_until, self._pause_s = -NEVER, 0.0
        self._stuck_since = self._ready_since = NEVER

    @property
    def has_no_path(self) -> bool:
        """Whether no patches that can be had lead from the applied version to the newest."""
        return self._stuck_since < NEVER and not (self.snapshot or self.working or self.damaged)

    def in_use(self) -> set[bytes]:
        anchor = [self.snapshot.anchor] if self.snapshot else []
        return {version.id for version in (*anchor, *self.path, *self.working)}

    def plan(self) -> None:
        context, history = self.context, self._history
        self.deadline = NEVER
        if self.may_find_blocks and not self.working:
            self.may_find_blocks = False
            self.lost_snapshot()
        self._learn_neighbours_versions()
        stuck = self._trace()
        self._stuck_since = min(self._stuck_since, context.now) if stuck else NEVER
        lost = self.snapshot is None and (history.applied is None or self.damaged)
        give_up_at = self._stuck_since + context.settings.chain_wait_s
        if (lost or give_up_at <= context.now) and not self.working:
            if self._choose_anchor():
                self._stuck_since = NEVER
                self._trace()
        elif give_up_at > context.now:
            self.deadline = give_up_at

        stored = tuple(takewhile(lambda version: self._patches.of(version).complete, self.path))
        if self.snapshot:
            self.snapshot.follow(self.path, stored)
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
        if is_idle and self._paused_until <= self.context.now and not self._history.own:
            self._streams.decode_ahead()

    def opened(self, event: SnapshotOpened) -> None:
        self.working = ()
        if self.snapshot and self.snapshot.anchor.id == event.anchor:
            self.snapshot.opened(event, self._history.versions[event.latest])

    def applied(self, version: Version) -> None:
        self._history.applied = version
        self.working, self.snapshot, self.damaged = (), None, False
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
            anchor = self.snapshot.anchor
            self.snapshot = None
            if anchor.id not in self.unusable:  # opening it again finds what is still sound
                self.snapshot = Snapshot(self.context, self._scheduler, anchor)

    def lost_snapshot(self) -> None:
        if self.snapshot and not self.working:
            self.snapshot = Snapshot(self.context, self._scheduler, self.snapshot.anchor)

    def pause(self) -> None:
        """Each try on a full disk costs the neighbours a window of blocks, so tries grow rarer."""
        now, settings = self.context.now, self.context.settings
        if now >= self._paused_until:  # or else this is more of the same failure
            self._pause_s = min(max(2 * self._pause_s, settings.retry_s), settings.last_retry_s)
            self._paused_until = now + self._pause_s

    def _learn_neighbours_versions(self) -> None:
        history = self._history
        for neighbour in self.context.neighbours.values():
            # A neighbour that is behind names a version that we have pruned, or never need.
            may_help = history.applied is None or self._stuck_since < NEVER
            if may_help and neighbour.applied and neighbour.applied not in history.versions:
                history.ask_for(neighbour.applied, (1 << 62, 0), [neighbour])

    def _trace(self) -> bool:
        """Find the path to the newest version. Returns whether the next step is out of reach."""
        history, snapshot = self._history, self.snapshot
        start = snapshot.anchor if snapshot else history.applied
        if start is None or history.goal is None:
            self.path = []
            return False
        path, unknown = history.path_from(start)
        if unknown:
            neighbours = list(self.context.neighbours.values())
            holders = [n for n in neighbours if n.pieces.get(unknown) or n.applied == unknown]
            history.ask_for(unknown, start.order, holders or neighbours)
            path = [version for version in self.path if version.order > start.order]
            path = path if path and path[0].manifest.previous == start.id else []
        self.path = list(takewhile(self._can_patch_to, path))

        neighbours = list(self.context.neighbours.values())
        for version in self.path:
            download = self._patches.of(version)
            if not download.complete:
                offered = any(
                    n.pieces.get(version.id, 0) & download.full & ~download.held for n in neighbours
                )
                idle_s = self.context.now - download.active_at
                return (not offered and idle_s > 0.5) or self._is_hopeless(download)
        if snapshot and snapshot.download and not snapshot.download.complete:
            return not snapshot.download.obtainable and not snapshot.paused
        if snapshot and snapshot.download is None:
            return not self.working and not self._blobs.is_moving()
        reached = self.path[-1] if self.path else start
        return reached.order < history.goal.order

    def _can_patch_to(self, version: Version) -> bool:
        is_readable = self.context.settings.features.issuperset(version.manifest.needs)
        return is_readable and version.id not in self.unusable

    def _is_hopeless(self, download: Download) -> bool:
        """Offers alone cannot hold a node back for ever, since they may be lies."""
        waited_s = self.context.now - download.active_at
        active = download in self._scheduler.downloads
        return active and waited_s > 6 * self.context.settings.request_timeout_s

    def _choose_anchor(self) -> bool:
        """The newest version that a neighbour has applied, if that gets us further."""
        history, neighbours = self._history, list(self.context.neighbours.values())
        names = [n.applied for n in neighbours] + [n.anchor for n in neighbours if n.blocks]
        known = [history.versions[n] for n in names if n and n in history.versions]
        reached = self.snapshot.anchor.order if self.snapshot else history.applied_order
        stored = takewhile(lambda version: self._patches.of(version).complete, self.path)
        if self.snapshot is None and not self.damaged:
            reached = max([reached, *(version.order for version in stored)])
        better = [v for v in known if v.order > reached and v.id not in self.unusable]
        if self.damaged and self.snapshot is None and history.applied:
            anchor = history.applied
        elif better:
            anchor = self._shared_anchor(max(better, key=lambda v: v.order), better, neighbours)
        else:
            return False
        self.snapshot = Snapshot(self.context, self._scheduler, anchor)
        return True

    def _shared_anchor(
        self, newest: Version, options: list[Version], neighbours: list[Neighbour]
    ) -> Version:
        """Joiners can trade blocks only from the later anchor on, so take an earlier joiner's."""
        anchors = {neighbour.anchor for neighbour in neighbours}
        for version in sorted(options, key=lambda v: v.order):
            if version.id in anchors and version.manifest.layout == newest.manifest.layout:
                path, _ = self._history.path_from(version)
                cost = sum(step.manifest.patch_bytes for step in path)
                if newest in path and cost < newest.manifest.model_bytes / 20 and not self.snapshot:
                    return version
        return newest

    def _fetch(self, stored: tuple[Version, ...]) -> None:
        snapshot, scheduler = self.snapshot, self._scheduler
        neighbours = list(self.context.neighbours.values())
        downloads = [self._patches.of(version) for version in self.path[len(stored) :]]
        downloads = [download for download in downloads if not download.complete]
        del downloads[MAX_ACTIVE_PATCHES:]
        coming, last = self._streams.provisional, [self._history.applied, *self.path][-1]
        if coming and last and coming.manifest.previous == last.id and not snapshot:
            downloads.append(self._patches.of(coming))
        for download in downloads:
            if download not in scheduler.downloads:
                download.active_at = self.context.now
            if download not in scheduler.downloads or download.version.manifest.stream:
                for neighbour in neighbours:
                    scheduler.offer(
                        download, neighbour, neighbour.pieces.get(download.version.id, 0)
                    )
        if snapshot and snapshot.download and not snapshot.download.complete:
            snapshot.download.on_hold = snapshot.paused
            downloads.append(snapshot.download)
            for neighbour in neighbours:
                snapshot.update_offer(neighbour, afresh=self._stuck_since + 1 < self.context.now)
        scheduler.set_downloads(downloads)
        scheduler.fill_all()

        sizes = {}
        if snapshot and snapshot.download is None:
            sizes = _blobs_of(snapshot.anchor, with_table=True)
        for version in (*stored[-1:], *self.path[len(stored) :][:1]):
            sizes |= _blobs_of(version)
        wanted = {v.id for v in self.path} | ({snapshot.anchor.id} if snapshot else set())
        self._blobs.want(
            sizes, [n for n in neighbours if n.applied in wanted or n.anchor in wanted]
        )

    def _start_work(self, stored: tuple[Version, ...]) -> None:
        context, snapshot, held = self.context, self.snapshot, self._blobs.held
        if snapshot and snapshot.download is None:
            if held.issuperset(_blobs_of(snapshot.anchor, with_table=True)):
                self.working = (snapshot.anchor, *stored)
                context.actions.append(OpenSnapshot(snapshot.anchor, stored))
            return
        chain = stored
        while chain and not held.issuperset(_blobs_of(chain[-1])):
            chain = chain[:-1]
        if snapshot and snapshot.download:
            last = chain[-1] if chain else snapshot.anchor
            if snapshot.download.complete and last.order >= snapshot.latest:
                self.working = (snapshot.anchor, *chain)
                context.actions.append(Apply(snapshot.anchor, chain))
            elif snapshot.download.complete and not any(
                v.order >= snapshot.latest for v in self.path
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
