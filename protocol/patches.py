"""The patches that a node holds or is fetching, and telling neighbours about them."""

from collections.abc import Mapping

from pulsecast.protocol import masks
from pulsecast.protocol.actions import ServePiece, StorePiece
from pulsecast.protocol.context import ALL, NEVER, Context, Neighbour
from pulsecast.protocol.errors import PeerError
from pulsecast.protocol.history import History
from pulsecast.protocol.messages import Have, Missing, Piece, Want
from pulsecast.protocol.records import Version
from pulsecast.protocol.scheduler import Download, Scheduler
from pulsecast.protocol.uploads import Uploads


class Patches:
    def __init__(
        self,
        context: Context,
        history: History,
        scheduler: Scheduler,
        uploads: Uploads,
        held: Mapping[bytes, int],
    ) -> None:
        self.context = context
        self.downloads: dict[bytes, Download] = {}
        self.deadline = NEVER
        self._history, self._scheduler, self._uploads = history, scheduler, uploads
        self._unannounced: dict[bytes, Download] = {}
        self._announced_at = -NEVER
        for name, mask in held.items():
            self.hold(history.versions[name], mask)

    def of(self, version: Version) -> Download:
        if version.id not in self.downloads:
            self.hold(version, 0)
        return self.downloads[version.id]

    def hold(self, version: Version, mask: int) -> None:
        count = version.manifest.pieces
        held = mask & (1 << count) - 1
        self.downloads[version.id] = Download(version, count, self.context.now, held)

    def whole(self) -> list[bytes]:
        return [name for name, patch in self.downloads.items() if patch.held and patch.complete]

    def greet(self, neighbour: Neighbour) -> None:
        for name, download in self.downloads.items():
            if download.held and not download.complete:
                self.context.send(neighbour, Have(name, masks.to_bytes(download.held)))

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
            if download and download.held >> index & 1:
                self._uploads.add(neighbour, ServePiece(neighbour.id, download.version, index))
            else:
                self.context.send(neighbour, Missing(message.version, index, False))
                return

    def on_piece(self, neighbour: Neighbour, message: Piece) -> bool:
        """Returns whether that completed a patch."""
        context, index = self.context, message.index
        version = self._history.versions.get(message.version)
        if version is None:
            return False
        if not version.manifest.has_piece(index, message.data):
            raise PeerError("sent a piece that does not match its manifest")
        download = self.of(version)
        self._scheduler.arrived(download, index, neighbour)
        is_new = not download.held >> index & 1
        if is_new:
            download.held |= 1 << index
            download.unannounced |= 1 << index
            context.actions.append(StorePiece(version, index, message.data))
            self._unannounced[version.id] = download
            self.deadline = self._announced_at + context.settings.have_s
            if self.deadline <= context.now or download.complete or neighbour.is_origin:
                self.tick()
        self._scheduler.fill(neighbour)
        return is_new and download.complete

    def tick(self) -> None:
        """Send the haves that have collected, to those who can use them."""
        context = self.context
        for name, download in self._unannounced.items():
            news = Have(name, masks.to_bytes(download.held))
            for neighbour in context.neighbours.values():
                lacking = download.unannounced & ~neighbour.pieces.get(name, 0)
                if lacking or download.complete or neighbour.is_origin:
                    context.send(neighbour, news)
            download.unannounced = 0
        self._unannounced = {}
        self._announced_at, self.deadline = context.now, NEVER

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
        }
        return partial | self._uploads.versions_queued()
