"""Fetching blobs (block tables, safetensors headers, side files) by hash, in compressed parts."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import zstandard
from blake3 import blake3

from pulsecast.protocol.actions import StoreBlob
from pulsecast.protocol.context import Context, Neighbour
from pulsecast.protocol.errors import PeerError
from pulsecast.protocol.wire.messages import BLOB_PART_BYTES, BlobPart, WantBlob

MAX_FETCHES = 16  # at once, since each is held in memory until it is whole
RETRY_S = 0.2


@dataclass(slots=True)
class _Fetch:
    """One blob that is on its way."""

    size_bytes: int
    source: Neighbour | None = None  # all parts come from one, so that it can be blamed
    asked_at: float = 0.0
    parts: list[bytes] = field(default_factory=list)
    tried: set[str] = field(default_factory=set)
    went_round: bool = False


def answer_with(part: bytes, request: WantBlob) -> BlobPart:
    return BlobPart(request.blob, request.part, zstandard.compress(part, 3))


class Blobs:
    """The part of the core that knows which blobs are here, and fetches the rest."""

    def __init__(self, context: Context, have: set[bytes]) -> None:
        self.context = context
        self.have = have
        self._fetches: dict[bytes, _Fetch] = {}

    def want(
        self,
        sizes: dict[bytes, int],
        likely: list[Neighbour],
        only_from: Mapping[bytes, list[Neighbour]],
    ) -> None:
        """Fetch those of `sizes` that are not held, and stop fetching any others."""
        context = self.context
        missing = [name for name in sizes if name not in self.have][:MAX_FETCHES]
        self._fetches = {name: self._fetches.get(name) or _Fetch(sizes[name]) for name in missing}
        for name, fetch in self._fetches.items():
            if source := fetch.source:
                quiet_s = context.now - max(fetch.asked_at, source.delivered_at)
                alive = context.source(source.id) is source
                if alive and quiet_s < context.settings.request_timeout_s / 2:
                    continue
            fresh = [n for n in only_from.get(name, context.sources) if n.id not in fetch.tried]
            fresh = [n for n in fresh if n in likely] or fresh
            if not fresh:
                fetch.source, fetch.went_round = None, bool(fetch.tried)
                if context.now - fetch.asked_at > RETRY_S:
                    fetch.tried.clear()
                continue
            fetch.source, fetch.parts = context.rng.choice(fresh), []
            fetch.tried.add(fetch.source.id)
            fetch.asked_at = context.now
            context.send(fetch.source, WantBlob(name, 0))

    def is_moving(self) -> bool:
        """Whether an answer is awaited from someone who has not been passed over before."""
        return any(fetch.source and not fetch.went_round for fetch in self._fetches.values())

    def refused(self, neighbour: Neighbour, name: bytes) -> bool:
        fetch = self._fetches.get(name)
        if fetch and fetch.source is neighbour:
            fetch.source = None
        return fetch is not None

    def on_part(self, neighbour: Neighbour, message: BlobPart) -> bool:
        """Returns whether that completed a blob."""
        fetch = self._fetches.get(message.blob)
        if not fetch or fetch.source is not neighbour or message.part != len(fetch.parts):
            return False
        left = fetch.size_bytes - message.part * BLOB_PART_BYTES
        try:
            if zstandard.frame_content_size(message.compressed) != min(left, BLOB_PART_BYTES):
                raise PeerError("sent part of a blob with the wrong size")
            fetch.parts.append(zstandard.decompress(message.compressed))
        except zstandard.ZstdError:
            raise PeerError("sent part of a blob that cannot be decompressed") from None
        fetch.asked_at = neighbour.delivered_at = self.context.now
        if left > BLOB_PART_BYTES:
            self.context.send(neighbour, WantBlob(message.blob, message.part + 1))
            return False
        blob = b"".join(fetch.parts)
        if blake3(blob).digest() != message.blob:
            raise PeerError("sent a blob that does not match its hash")
        del self._fetches[message.blob]
        self.have.add(message.blob)
        self.context.actions.append(StoreBlob(message.blob, blob))
        return True
