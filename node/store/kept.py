"""Earlier versions that a node can still serve whole, for those who want no later one."""

import threading
from pathlib import Path

from cachetools import TTLCache

from pulsecast.codec.errors import CodecError
from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.codec.patch.change_log import ChangeLog, Mark
from pulsecast.node.store.content import BadVersionError, ContentStore, LostError
from pulsecast.node.store.folders import version_folders
from pulsecast.node.store.local import LocalVersion
from pulsecast.protocol.wire.records import Order, Version

LENT = 2  # versions at once; each can cost a model's worth of memory or disk


class KeptVersions:
    """The version folders, and any version that is being read. Any thread may use it."""

    def __init__(self, folder: Path | None, content: ContentStore, lent_s: float) -> None:
        self._folder, self._content = folder, content
        self._lent, self._lock = TTLCache[Order, LocalVersion](LENT, lent_s), threading.Lock()

    def orders(self) -> list[Order]:
        folders = version_folders(self._folder) if self._folder else []
        with self._lock:
            self._lent.expire()
            return sorted({*self._lent, *(folder.order for folder in folders)})

    def borrow(self, version: Version, applied: LocalVersion | None) -> LocalVersion | None:
        """That version, which then outlasts later ones for as long as it is asked for."""
        with self._lock:
            is_applied = applied is not None and applied.version.id == version.id
            local = applied if is_applied else self._lent.get(version.order) or self._open(version)
            if local:
                self._lent[version.order] = local
            return local

    def _open(self, version: Version) -> LocalVersion | None:
        for folder in version_folders(self._folder) if self._folder else ():
            if folder.order == version.order:
                return reopened(self._content, version, folder.path)
        return None


def reopened(content: ContentStore, version: Version, folder: Path) -> LocalVersion | None:
    """None if what describes it is lost."""
    try:
        table = content.table(version)
        listing = content.listing(version, table)
        mark = Mark(ChangeLog(table.layout), table.version)
        return LocalVersion(version, table, listing, Checkpoint(folder, listing), folder, mark)
    except (LostError, BadVersionError, CodecError, OSError):
        return None
