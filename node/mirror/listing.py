"""What a mirror says that it has. Nothing of it is checked here; a fetch does that."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from pulsecast.node.errors import NodeError
from pulsecast.node.mirror.opening import AT_ONCE, open_place, read_grant, read_index
from pulsecast.node.mirror.places import MirrorError, Place
from pulsecast.node.options import PathLike, checked_model
from pulsecast.protocol.errors import MALFORMED, PeerError
from pulsecast.protocol.wire import catalogue
from pulsecast.protocol.wire.grants import DEFAULT, Grant, folder_of
from pulsecast.protocol.wire.records import unverified_manifest

HASHED = 256  # of the last versions, since each hash costs a request


class Mirrored(NamedTuple):
    step: int
    hash: str | None
    patch_bytes: int
    has_snapshot: bool


def versions_in(url: PathLike, model: str | None) -> list[Mirrored]:
    """Oldest first. It blocks, and raises `NodeError`."""
    model, place = checked_model(model or DEFAULT), open_place(url)
    try:
        if listing := read_grant(open_place(url, folder_of(model))):
            place = open_place(url, Grant.unverified(listing.grant).folder)
        elif model != DEFAULT:
            raise MirrorError(f"has no model {model!r}")
        if (data := place.read(catalogue.HEAD, catalogue.MAX_HEAD_BYTES)) is None:
            raise MirrorError("has no version: it is empty, or its address is wrong")
        if (index := read_index(place, catalogue.Pointer.decode(data))) is None:
            raise MirrorError("has a head whose index is missing or damaged")
    except (MirrorError, PeerError) as error:
        raise NodeError(f"the mirror {place.shown} {error}") from None
    with ThreadPoolExecutor(AT_ONCE) as pool:
        last = [*pool.map(partial(_hash_of, place), index.entries[-HASHED:])]
    pairs = zip(index.entries, [None] * (len(index.entries) - len(last)) + last, strict=True)
    return [Mirrored(each.step, name, each.patch_bytes, each.has_snapshot) for each, name in pairs]


def _hash_of(place: Place, entry: catalogue.Entry) -> str | None:
    with contextlib.suppress(MirrorError, *MALFORMED):
        data = place.read(f"{entry.folder}/manifest", catalogue.MAX_MANIFEST_BYTES)
        return unverified_manifest(data or b"").result.hex()
    return None
