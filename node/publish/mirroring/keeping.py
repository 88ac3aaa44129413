"""What a mirror keeps: when it gets another snapshot, and which versions it lets go."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pulsecast.node.errors import NodeError
from pulsecast.protocol.wire.catalogue import MAX_ENTRIES, Entry

KEEP = SNAPSHOT_EVERY = 64
MAX_SNAPSHOT_EVERY = 1024
PATCH_SHARE = 0.5  # of the model; a snapshot takes about two thirds
_FOLDER = re.compile(r"(\d+)\.(\d+)-[0-9a-f]{16}")


@dataclass(frozen=True)
class Keeping:
    """The user's choice. Making one raises `NodeError` for a value out of range."""

    keep: int  # versions, at least; 0 is all that an index can list
    snapshot_every: int

    def __post_init__(self) -> None:
        if self.keep < 0:
            raise NodeError(f"mirror_keep must be 0, for all, or more; not {self.keep}")
        if not 0 < self.snapshot_every <= MAX_SNAPSHOT_EVERY:
            raise NodeError(f"mirror_snapshot_every must be from 1 to {MAX_SNAPSHOT_EVERY:,}")

    def is_snapshot_due(self, entries: Sequence[Entry], model_bytes: int) -> bool:
        """For the last of these."""
        size_bytes = 0
        for count, entry in enumerate(reversed(entries)):
            if entry.has_snapshot:
                return count >= self.snapshot_every or size_bytes > PATCH_SHARE * model_bytes
            size_bytes += entry.patch_bytes
        return True

    def kept(self, entries: list[Entry]) -> list[Entry]:
        """From the last snapshot on that the versions to keep can all be reached from."""
        most = MAX_ENTRIES // 2
        first = len(entries) - min(self.keep or most, most)
        starts = [n for n, entry in enumerate(entries[: max(first + 1, 0)]) if entry.has_snapshot]
        return entries[max(starts, default=0) :]


def unlisted(names: Sequence[str], entries: Sequence[Entry], has_pruned: bool) -> list[str]:
    """The version folders to delete.

    Older ones that this publisher has not just let go may be history whose head someone deleted.
    """
    listed, found = {entry.folder for entry in entries}, []
    for name in names:
        if (match := _FOLDER.fullmatch(name)) and f"versions/{name}" not in listed:
            order = int(match[1]), int(match[2])
            if order < entries[-1].order and (has_pruned or order > entries[0].order):
                found.append(f"versions/{name}")
    return found
