"""Whether a mirror is still this publisher's, and still has what was written to it.

All of this blocks.
"""

import functools

from pulsecast.codec.errors import MALFORMED
from pulsecast.node.mirror.opening import read_pointer
from pulsecast.node.mirror.places import MirrorError, WritablePlace
from pulsecast.node.publish.mirroring.keeping import MAX_SNAPSHOT_EVERY
from pulsecast.protocol.wire import catalogue
from pulsecast.protocol.wire.catalogue import Entry
from pulsecast.protocol.wire.identity import PeerId
from pulsecast.protocol.wire.records import unverified_manifest


def claim(place: WritablePlace, publisher: PeerId) -> bool:
    """Returns whether the mirror has a head. Raises `MirrorError` if it is another's.

    Two publishers may both have found it empty, so the first to write says so in a file that only
    one can make.
    """
    if read_pointer(place, publisher):
        return True
    place.create(catalogue.OWNER, publisher.encode())
    if place.read(catalogue.OWNER, catalogue.MAX_HEAD_BYTES) != publisher.encode():
        raise MirrorError(f"is another publisher's, as its file `{catalogue.OWNER}` says")
    return False


def lost_file(place: WritablePlace, entries: list[Entry], index: bytes) -> str | None:
    """One that a new reader needs to get from the last snapshot to the last of these."""
    start = max(number for number, entry in enumerate(entries) if entry.has_snapshot)
    wanted: dict[str, set[str]] = {"indexes": {index.hex()}, "blobs": set()}
    for entry in entries[start:]:
        try:
            blobs, table, blocks, parts = _contents(place, entry)
        except MALFORMED:
            return f"{entry.folder}/manifest"
        is_first = entry is entries[start]
        kind, count = ("block", blocks) if is_first else ("patch", parts)
        wanted["blobs"] |= {f"{blob.hex()}.0" for blob in (*blobs, *[table] * is_first)}
        wanted[entry.folder] = {"manifest", *(f"{kind}.{number}" for number in range(count))}
    for folder, names in wanted.items():
        if lost := names.difference(place.names(folder)):
            return f"{folder}/{min(lost)}"
    return None


@functools.lru_cache(MAX_SNAPSHOT_EVERY)
def _contents(place: WritablePlace, entry: Entry) -> tuple[list[bytes], bytes, int, int]:
    """A version's blobs, its table's, and its counts of blocks and of parts of its patch."""
    data = place.read(f"{entry.folder}/manifest", catalogue.MAX_MANIFEST_BYTES) or b""
    manifest = unverified_manifest(data)
    parts = manifest.pieces and -(-manifest.pieces // catalogue.pieces_per_part(manifest))
    return [file.blob for file in manifest.files], manifest.result, manifest.blocks, parts
