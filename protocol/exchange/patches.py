"""The patches that a node holds or is fetching, and telling neighbours about them."""

from collections.abc import Callable, Mapping

from pulsecast.protocol import masks
from pulsecast.protocol.actions import Locate, ServePiece, StorePiece
from pulsecast.protocol.context import ALL, NEVER, Context, Neighbour
from pulsecast.protocol.errors import PeerError
from pulsecast.protocol.events import Located
from pulsecast.protocol.exchange.carrying import Carrying
from pulsecast.protocol.exchange.download import Download, Inflow
from pulsecast.protocol.exchange.frame_map import FrameMap, ends_of
from pulsecast.protocol.exchange.scheduler import Scheduler
from pulsecast.protocol.exchange.uploads import Uploads
from pulsecast.protocol.history import History
from pulsecast.protocol.sites.links import SiteLinks
from pulsecast.protocol.sites.mates import stripes
from pulsecast.protocol.wire.messages import GATEWAYS, Coming, Have, Missing, PassOn, Piece, Want
from pulsecast.protocol.wire.records import MIN_PIECE_BYTES, Version

HAVES_ABROAD, ABROAD_S = 32, 0.15  # to a neighbour in another site: for each patch, or this often
LEISURE_PIECES, MAX_LEISURE_S = 12, 0.15  # well short of the silence that marks a gateway dead
MAX_MAPS = 10  # more than are fetched at once; a large model's takes megabytes
MAX_FORWARDS = 8  # sites, the farthest; that is half a copy from each gateway, and the rest pull


class Patches:
    """The part of the core that checks and counts pieces."""

    def __init__(
        self,
        context: Context,
        history: History,
        scheduler: Scheduler,
        uploads: Uploads,
        links: SiteLinks,
        carrying: Carrying,
        have: Mapping[bytes, int],
        on_downloaded: Callable[[int, float], None],
    ) -> None:
        self.context = context
        self.downloads: dict[bytes, Download] = {}
        self.deadline = NEVER
        self._history, self._scheduler, self._uploads = history, scheduler, uploads
        self._links, self._on_downloaded = links, on_downloaded
        self._carrying = carrying
        self._maps: dict[bytes, FrameMap] = {}  # by the patch's name
        self._locating: set[bytes] = set()
        self._unannounced: dict[bytes, Download] = {}
        self._announced_at = -NEVER
        for name, mask in have.items():
            self.hold(history.versions[name], mask)

    def of(self, version: Version) -> Download:
        if version.id not in self.downloads:
            self.hold(version, 0)
        if (download := self.downloads[version.id]).aim != self._carrying.aim:
            self._aim(download)
        return download

    def place_frames(self, version: Version, frames: FrameMap) -> None:
        self._maps[version.patch_name] = frames
        if len(self._maps) > MAX_MAPS:
            del self._maps[next(iter(self._maps))]

    def located(self, event: Located) -> None:
        self._locating.discard(event.version)
        if version := self.version(event.version):
            self.place_frames(version, FrameMap(event.bounds, event.repeats, is_final=True))
            self._aim(download := self.of(version))
            if download.is_finished and not self.context.is_publisher:
                self._finished(download)

    def pieces_for(self, version: Version, neighbour: Neighbour) -> int:
        """Those that it would fetch, as far as that is known here."""
        layout = neighbour.layout if version.is_provisional else version.manifest.layout
        frames = self._maps.get(version.patch_name)
        return frames.pieces_for(version, neighbour.carries(layout)) if frames else ALL

    def _aim(self, download: Download) -> None:
        """Work out which pieces a part needs. Segments place most frames, and the index all."""
        version, download.aim = download.version, self._carrying.aim
        if download.aim[0] != ALL:
            frames = self._maps.get(version.patch_name) or FrameMap([])
            download.needed, download.wanted = (frames.pieces_for(version, b) for b in download.aim)
            download.is_located = frames.is_final
            self._locate(download)

    def _locate(self, download: Download) -> None:
        version = download.version
        if download.is_located or version.is_provisional or version.id in self._locating:
            return
        if not ends_of(version) & ~download.have:
            self._locating.add(version.id)
            self.context.actions.append(Locate(version))

    def _finished(self, download: Download) -> None:
        if not download.lacking:
            download.inflow = Inflow()
        self._on_downloaded(download.timed_bytes, download.active_at - download.known_at)

    def hold(self, version: Version, mask: int) -> None:
        count = version.manifest.pieces
        have = mask & (1 << count) - 1
        self.downloads[version.id] = Download(version, count, self.context.now, have)

    def extend(self, name: bytes, version: Version) -> None:
        """The patch that went by `name` is now that of `version`, and has its pieces."""
        download = self.downloads.pop(name, None) or self.of(version)
        self.downloads[version.id] = download
        download.extend(version)
        self._aim(download)
        if not version.is_provisional:
            download.known_at = self.context.now
            if self._unannounced.pop(name, None):
                self._unannounced[version.id] = download

    def version(self, name: bytes) -> Version | None:
        """The version of that name, even a provisional one."""
        download = self.downloads.get(name)
        return download.version if download else self._history.versions.get(name)

    def whole(self) -> list[Version]:
        complete = (d.version for d in self.downloads.values() if d.have and d.have == d.full)
        return [version for version in complete if not version.is_provisional]

    def greet(self, neighbour: Neighbour) -> None:
        for download in self.downloads.values():
            if download.have and download.have != download.full:
                self._tell(neighbour, download)

    def _tell(self, neighbour: Neighbour, download: Download) -> None:
        self.context.send(neighbour, Have(download.version.id, masks.to_bytes(download.have)))

    def offered(self, neighbour: Neighbour, name: bytes, mask: int) -> None:
        neighbour.note_pieces(name, mask)
        download = self.downloads.get(name)
        if download and download in self._scheduler.downloads:
            self._scheduler.offer(download, neighbour, neighbour.pieces[name])
            if mask & ~download.taken:
                self._scheduler.fill(neighbour)

    def on_want(self, neighbour: Neighbour, message: Want) -> None:
        download = self.downloads.get(message.version)
        for index in message.indices:
            if download and download.have >> index & 1:
                self._uploads.add(neighbour, ServePiece(neighbour.id, download.version, index))
            else:
                self.context.send(neighbour, Missing(message.version, index, False))
                return

    def on_coming(self, neighbour: Neighbour, message: Coming) -> None:
        download = self.downloads.get(message.version)
        is_its_job = neighbour.is_origin or self._links.is_upstream(neighbour)
        if is_its_job and download and download in self._scheduler.downloads:
            download.inflow.hear_of_feeding(message.is_fed if neighbour.is_origin else None)
            self._scheduler.expect(download, message.indices, neighbour)

    def on_pass_on(self, neighbour: Neighbour, message: PassOn) -> None:
        """What cannot be done is left undone, and the origin soon sends it another way."""
        download, to = self.downloads.get(message.version), self.context.neighbours.get(message.to)
        if neighbour.is_origin and download and to:
            room = self.context.settings.max_queued // 2  # the rest is for its own requests
            for index in message.indices:
                if download.have >> index & 1 and self._uploads.queued(to) < room:
                    self._uploads.push(to, ServePiece(to.id, download.version, index))

    def _forward(self, version: Version, index: int) -> None:
        """Send a piece on to the gateways that count on this one, which saves them a round trip."""
        context, links = self.context, self._links
        waiting = [n for n in context.neighbours.values() if n.is_wide and links.is_downstream(n)]
        for n in sorted(waiting, key=lambda n: -n.rtt_s)[:MAX_FORWARDS]:
            is_its_own = n.site and stripes(n.site.rank, n.site.gateways) >> index % GATEWAYS & 1
            lacking = self.pieces_for(version, n) & ~n.pieces.get(version.id, 0)
            is_of_use = n.applied and lacking >> index & 1
            if is_its_own and is_of_use and not self._uploads.queued(n):
                context.send(n, Coming(version.id, [index], False))
                self._uploads.push(n, ServePiece(n.id, version, index))

    def on_piece(self, neighbour: Neighbour, message: Piece) -> bool:
        """Returns whether that completed a patch."""
        context, index = self.context, message.index
        version = self.version(message.version)
        if version is None:
            return False
        if not version.manifest.has_piece(index, message.hash):
            raise PeerError("sent a piece that does not match its manifest")
        download = self.of(version)
        self._scheduler.arrived(download, index, neighbour)
        is_new, was_finished = not download.have >> index & 1, download.is_finished
        if is_new:
            download.have |= 1 << index
            download.unannounced |= 1 << index
            context.actions.append(StorePiece(version, index, message.data))
            self._locate(download)
            if self._links.forwards >> index % GATEWAYS & 1:
                self._forward(version, index)
            self._unannounced[version.id] = download
            leisure_s = self._leisure_s(download)
            self.deadline = self._announced_at + (leisure_s or context.settings.have_s)
            is_awaited = neighbour.is_origin or (download.inflow.is_fed and not neighbour.is_mate)
            is_urgent = _is_done(download) or (is_awaited and not leisure_s)
            if self.deadline <= context.now or is_urgent:
                self.tick()
            elif is_awaited and (origin := context.neighbours.get(context.publisher)):
                self._tell(origin, download)
            download.timed_bytes += version.manifest.piece_size(index) * (
                not version.is_provisional
            )
            if download.is_finished and not was_finished:
                self._finished(download)
        self._scheduler.fill(neighbour, may_steal=True)
        return download.is_finished and not was_finished

    def _leisure_s(self, download: Download) -> float:
        """How long haves may wait, if longer than usual.

        A message costs as much CPU as a small piece, and behind a thin link mates can catch up.
        """
        have, context = download.have.bit_count(), self.context
        is_small = download.version.manifest.piece_bytes <= 2 * MIN_PIECE_BYTES
        if not (is_small and download.inflow.inside and have > LEISURE_PIECES):
            return 0.0
        pace_s = (context.now - download.started_at) / have
        wait_s = min(
            LEISURE_PIECES * pace_s, MAX_LEISURE_S, download.lacking.bit_count() * pace_s / 4
        )
        return wait_s if wait_s > context.settings.have_s else 0.0

    def tick(self) -> None:
        """Send the haves that have collected, to those who can use them.

        Every member of a site has much the same to tell, so other sites are told less often.
        """
        context, waiting = self.context, {}
        for name, download in self._unannounced.items():
            news, is_finished = Have(name, masks.to_bytes(download.have)), _is_done(download)
            download.untold |= download.unannounced
            is_due = download.untold.bit_count() * HAVES_ABROAD >= download.count
            is_due |= context.now >= download.told_at + ABROAD_S
            is_due &= not download.inflow.is_fed or download.inflow.stalls > 0  # others are fed too
            for neighbour in context.neighbours.values():
                fresh = download.untold * is_due if neighbour.is_abroad else download.unannounced
                lacking = fresh & ~neighbour.pieces.get(name, 0) and not neighbour.is_fed_at_home
                if lacking or (fresh and neighbour.is_origin) or is_finished:
                    context.send(neighbour, news)
            download.unannounced = 0
            if is_due or is_finished:
                download.untold, download.told_at = 0, context.now
            elif any(neighbour.is_abroad for neighbour in context.neighbours.values()):
                waiting[name] = download
        self._unannounced = {n: d for n, d in waiting.items() if self.downloads.get(n) is d}
        self._announced_at = context.now
        self.deadline = context.now + ABROAD_S if self._unannounced else NEVER

    def in_transfer(self) -> set[bytes]:
        """Patches that a neighbour is part of the way through fetching."""
        partial = {
            name
            for neighbour in self.context.neighbours.values()
            for name, mask in neighbour.pieces.items()
            if mask not in (0, ALL)
            and name in self.downloads
            and self.downloads[name].full & ~mask
            and self.context.now - self.downloads[name].active_at < 600
            and self.downloads[name].version.order > self._history.order_of(neighbour.applied)
        }
        return partial | self._uploads.versions_queued()


def _is_done(download: Download) -> bool:
    return not (download.lacking or download.version.is_provisional)
