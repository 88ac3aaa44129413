"""Earlier versions that a node can still serve whole, for those who want no later one."""

import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from cachetools import TTLCache

from pulsecast.codec.errors import CheckpointError, CodecError, PatchError
from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.codec.model.layout import Block
from pulsecast.codec.model.table import Bytes
from pulsecast.codec.patch.chain import BadFrameError, Chain, roll
from pulsecast.codec.patch.change_log import ChangeLog, Mark
from pulsecast.node.store.content import BadVersionError, ContentStore, LostError
from pulsecast.node.store.folders import version_folders
from pulsecast.node.store.local import LocalVersion
from pulsecast.node.store.seeds import Seed
from pulsecast.protocol.wire.records import Order, Version

LENT = 2  # versions at once; each can cost a model's worth of memory or disk


class KeptVersions:
    """The version folders, and any version that is being read. Any thread may use it."""

    def __init__(self, folder: Path | None, content: ContentStore, lent_s: float) -> None:
        self._folder, self._content = folder, content
        self._lent, self._lock = TTLCache[Order, LocalVersion](LENT, lent_s), threading.Lock()
        self._seeds = TTLCache[bytes, Seed](LENT, lent_s)

    def orders(self) -> list[Order]:
        folders = version_folders(self._folder) if self._folder else []
        with self._lock:
            self._lent.expire()
            self._seeds.expire()
            return sorted({*self._lent, *(folder.order for folder in folders)})

    def borrow(self, version: Version, applied: LocalVersion | None) -> LocalVersion | None:
        """That version, which then outlasts later ones for as long as it is asked for."""
        with self._lock:
            is_applied = applied is not None and applied.version.id == version.id
            local = applied if is_applied else self._lent.get(version.order) or self._open(version)
            if local:
                self._lent[version.order] = local
            return local

    def as_seed(self, way: Sequence[Version], applied: LocalVersion | None) -> Seed | None:
        """The last of these, to code differences from. The first is kept, and patches lead on."""
        if (local := self.borrow(way[0], applied)) is None:
            return None
        with self._lock:
            opener = partial(_Rolled, self._content, local, way[1:])
            self._seeds[way[-1].id] = seed = self._seeds.get(way[-1].id) or Seed(opener)
            return seed

    def _open(self, version: Version) -> LocalVersion | None:
        for folder in version_folders(self._folder) if self._folder else ():
            if folder.order == version.order:
                return reopened(self._content, version, folder.path)
        return None


class _Rolled:
    """A version whose blocks are worked out as they are read, from an earlier one's."""

    def __init__(self, content: ContentStore, start: LocalVersion, way: Sequence[Version]) -> None:
        self._start, self._chain = start, Chain(start.table)
        try:
            for version in way:
                self._chain.extend(content.patch(version))
        except PatchError as error:
            raise CheckpointError(str(error)) from None
        self.layout = self._chain.table.layout
        if self.layout.hash != start.layout.hash:
            raise CheckpointError("its layout has changed on the way")

    def read(self, block: Block) -> Bytes:
        start = self._start
        if (index := self.layout.block_index.get(block)) is None or start.lacks(index):
            raise CheckpointError("it has no such block")
        path, data = self._chain.remaining(block, start.table.hashes[index]), start.read(block)
        try:
            return roll(block, data, [each.frame() for each in path], True)[0] if path else data
        except BadFrameError as error:
            raise CheckpointError(str(error)) from None


def reopened(content: ContentStore, version: Version, folder: Path) -> LocalVersion | None:
    """None if what describes it is lost."""
    try:
        table = content.table(version)
        listing = content.listing(version, table)
        mark = Mark(ChangeLog(table.layout), table.version)
        return LocalVersion(version, table, listing, Checkpoint(folder, listing), folder, mark)
    except (LostError, BadVersionError, CodecError, OSError):
        return None
