"""A mirror as a source: what it offers, when to look at it, and whose job it is to read it.

It is asked only for what no neighbour has, and by one member of a site. Its answers are checked as
a neighbour's are. It cannot be banned, so what it fails to deliver is doubted for a while instead.
"""

from pulsecast.protocol.context import ALL, MIRROR, NEVER, Context
from pulsecast.protocol.exchange.download import Download
from pulsecast.protocol.history import History
from pulsecast.protocol.sites.mates import Sites, rank_of
from pulsecast.protocol.wire.catalogue import Entry
from pulsecast.protocol.wire.records import Version

# Between looks at its head: while it is the only source, while that stands still, and otherwise.
LEADING_S, STILL_S, SPARE_S = 0.5, 2.0, 10.0
PATIENCE_S = (3.0, 15.0)  # with no piece or block from any neighbour, before their turn is over
WINDOWS = (2048, 8)  # pieces, which come many to a file, and blocks
SNAPSHOTS_TRIED = 2


class Mirroring:
    """The part of the core that knows the mirror's index."""

    def __init__(self, context: Context, history: History, sites: Sites) -> None:
        self.context, self._history, self._sites = context, history, sites
        self.entries: dict[bytes, Entry] = {}
        self.target: Entry | None = None  # the latest that this node wants
        self._doubts: dict[tuple[bytes, bool], tuple[int, float]] = {}  # a mask, and until when

    @property
    def is_reader(self) -> bool:
        """Whether no mate that would read it for the site outranks this node."""
        first = next((n for n in self._sites.mates if n.site and n.site.reads_mirror), None)
        is_own_reader = first is None or not self.context.settings.reads_mirror_for_site
        return is_own_reader or (first is not None and rank_of(self.context.me) < rank_of(first.id))

    @property
    def has_doubts(self) -> bool:
        return bool(self._doubts)

    @property
    def poll_s(self) -> float:
        history, settings = self._history, self.context.settings
        quiet_s = self.context.now - history.signed_at
        is_served = history.upstream not in ("", MIRROR) and quiet_s < 2 * settings.heartbeat_s
        if not self.is_reader or (is_served and not history.is_behind):
            return SPARE_S
        return STILL_S if settings.stale_s < quiet_s < 1e8 else LEADING_S

    def listed(self, entries: list[Entry], with_hash: Entry | None) -> None:
        mirror, settings = self.context.mirror, self.context.settings
        assert mirror
        self.entries = {entry.id: entry for entry in entries}
        wanted = (entry for entry in reversed(entries) if settings.wants_step(entry.step))
        self.target = with_hash if settings.pin_hash else next(wanted, None)
        last = self.target or entries[-1]
        snapshots = [e.id for e in entries if e.has_snapshot and e.order <= last.order]
        mirror.kept = tuple(snapshots[-SNAPSHOTS_TRIED:])
        mirror.pieces = {
            e.id: ALL for e in entries if e.patch_bytes and (e.id, False) not in self._doubts
        }

    def shows_abandoned(self, version: Version) -> bool:
        """Whether it lists a later version of an earlier step."""
        step = version.manifest.step
        return any(e.order > version.order and e.step < step for e in self.entries.values())

    def doubt(self, name: bytes, index: int, is_block: bool) -> None:
        assert self.context.mirror
        mask = self._doubted_blocks(name) | 1 << index if is_block else ALL
        self._doubts[name, is_block] = mask, self.context.now + self.context.settings.doubt_s
        if not is_block:
            self.context.mirror.pieces.pop(name, None)

    def blocks_of(self, anchor: bytes) -> int:
        """Those of that version which it can be asked for."""
        entry = self.entries.get(anchor)
        return ~self._doubted_blocks(anchor) if entry and entry.has_snapshot else 0

    def _doubted_blocks(self, anchor: bytes) -> int:
        return self._doubts.get((anchor, True), (0, NEVER))[0]

    def tick(self) -> None:
        for (name, is_block), (_, until) in list(self._doubts.items()):
            if until <= self.context.now:
                del self._doubts[name, is_block]
                entry = self.entries.get(name)
                if self.context.mirror and entry and entry.patch_bytes and not is_block:
                    self.context.mirror.pieces[name] = ALL

    def worth_asking(self, download: Download, wanted: int) -> int:
        context = self.context
        moved_at = max([download.active_at, *(n.delivered_at for n in context.neighbours.values())])
        download.needs_mirror |= context.now - moved_at > PATIENCE_S[download.is_blocks]
        if download.needs_mirror:
            return wanted
        for neighbour, offer in download.offers.items():
            wanted &= ALL if neighbour.is_mirror else ~offer
        return wanted if self.is_reader else 0
