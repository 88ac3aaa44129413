"""How a new version enters a node: from its own encoder, or by segments, pieces and a manifest."""

from collections.abc import Callable
from typing import Any

import msgspec

from pulsecast.protocol import events
from pulsecast.protocol.context import ALL, Context, Neighbour
from pulsecast.protocol.exchange.blobs import Blobs
from pulsecast.protocol.exchange.patches import Patches
from pulsecast.protocol.exchange.seeding import Seeding
from pulsecast.protocol.exchange.streams import Streams
from pulsecast.protocol.exchange.uploads import Uploads
from pulsecast.protocol.fleet.reports import FleetReports
from pulsecast.protocol.history import History
from pulsecast.protocol.versions.follower import Follower
from pulsecast.protocol.wire import messages
from pulsecast.protocol.wire.records import Version

LARGE_PATCH_PIECES = 64  # with fewer, blocks need not make way for it
_NAMING_FIELDS: dict[type, str] = {
    **dict.fromkeys((messages.Have, messages.Want, messages.Piece, messages.Cancel), "version"),
    **dict.fromkeys((messages.Claim, messages.Coming, messages.PassOn), "version"),
    messages.Missing: "name",
}


class Arrivals:
    """The part of the core that tells the others of each new version, as its parts come.

    A method that returns True says that the follower's plan may have to change.
    """

    def __init__(
        self,
        context: Context,
        history: History,
        follower: Follower,
        patches: Patches,
        blobs: Blobs,
        streams: Streams,
        uploads: Uploads,
        seeding: Seeding,
        reports: FleetReports,
        redeliver: Callable[[events.Received], object],
    ) -> None:
        self.context, self._history, self._follower = context, history, follower
        self._patches, self._blobs, self._streams = patches, blobs, streams
        self._uploads, self._seeding, self._reports = uploads, seeding, reports
        self._redeliver = redeliver

    def renamed(self, message: Any) -> Any:
        """A neighbour that has not had the manifest yet still names a patch by its stream."""
        field = _NAMING_FIELDS.get(type(message))
        real = field and self._streams.real_names.get(getattr(message, field))
        return msgspec.structs.replace(message, **{field: real}) if field and real else message

    def encoded(self, event: events.Encoded) -> None:
        if version := self._streams.add(event.segment, None):
            self._seed(version)

    def abandoned(self) -> None:
        self._streams.drop()
        self._seeding.drop_stream()

    def signed(self, version: Version, located: events.Located | None) -> None:
        self._streams.finish(version)
        self._history.add_own(version)
        self._blobs.have.update(file.blob for file in version.manifest.files)
        if located:
            self._patches.located(located)
        if version.manifest.pieces:
            self._seed(version)

    def lost(self, event: events.Lost) -> bool:
        """What was stored is gone, and has to arrive again."""
        name, snapshot = event.name, self._follower.snapshot
        self._blobs.have.discard(name)
        if (coming := self._streams.provisional) and coming.id == name:
            self.abandoned()
        self._patches.downloads.pop(self._streams.real_names.get(name, name), None)
        if snapshot and name == snapshot.anchor.id:
            self._follower.lost_snapshot()
        self._follower.pause()
        return True

    def on_announce(self, neighbour: Neighbour, message: messages.Announce) -> bool:
        before, version = self._history.newest, self._history.on_announce(neighbour, message)
        if version is None:
            return False
        is_news = version is self._history.newest
        if is_news and not (before and before.manifest.step < version.manifest.step):
            self._reports.renew()  # the run may have gone back, and then its publisher waits
        if not self.context.is_publisher:
            self._streams.finish(version)
            self._take_early_pieces()
        if is_news and version.manifest.pieces > LARGE_PATCH_PIECES:
            self._uploads.expect_patch()
        return True

    def on_segment(self, neighbour: Neighbour, message: messages.NextSegment) -> bool:
        before = self._streams.provisional
        if self.context.is_publisher or not (
            version := self._streams.add(message.signed, neighbour)
        ):
            return False
        self._uploads.expect_patch()
        self._take_early_pieces()
        self._follower.decode_ahead()
        return not (before and before.id == version.id)

    def on_piece(self, neighbour: Neighbour, message: messages.Piece) -> bool:
        version = self._patches.version(message.version)
        if version is None or (version.is_provisional and message.index >= version.manifest.pieces):
            if neighbour.is_origin or neighbour.is_wide:  # nobody else sends what was not asked for
                self._streams.early.append((neighbour, message))
            return False
        is_whole = self._patches.on_piece(neighbour, message)
        self._follower.decode_ahead()
        return is_whole

    def _seed(self, version: Version) -> None:
        self._patches.hold(version, ALL)
        self._uploads.expect_patch()
        self._seeding.add(version)

    def _take_early_pieces(self) -> None:
        for _ in range(len(self._streams.early)):
            neighbour, piece = self._streams.early.popleft()
            self._redeliver(events.Received(neighbour.id, piece))
