"""The one record of what has changed in a model, from which every reader takes what it needs.

A log keeps nothing for itself. Whoever wants to know of later changes holds a *mark*, which gathers
them for as long as it is kept. So a model that was last written at some version holds that
version's mark, and a version that nobody holds costs nothing.
"""

import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.model.layout import Layout, Numbers
from pulsecast.codec.model.table import Hashes

if TYPE_CHECKING:
    from pulsecast.codec.patch.changes import Changes

# A mark forgets its lists once they pass both of these. At 1.2% changed that is five versions.
GATHERED_SHARE, GATHERED_BYTES = 1 / 4, 16 << 20
ENTRY_BYTES = 1000  # what Python takes to hold one entry, however short


class LogEntry(NamedTuple):
    """Some blocks have changed."""

    serial: int
    blocks: Numbers
    earlier: Numbers  # the serial of each one's entry before this
    changes: "Changes | None"  # None if they are not known

    @property
    def size_bytes(self) -> int:
        return ENTRY_BYTES + self.earlier.nbytes + (self.changes.size_bytes if self.changes else 0)


class Delta(NamedTuple):
    """The way from one version to another."""

    whole: NDArray[np.bool_]  # for each block, whether it must be read again, whatever is listed
    steps: "list[Changes]"  # in order, since a later one may undo an earlier

    def counts(self) -> Numbers:
        """Of the changes that are listed for each block."""
        counts = np.zeros(len(self.whole), np.int64)
        for changes in self.steps:
            counts[changes.blocks] += changes.counts
        return counts


class _Locked:
    """Holds some blocks. A generator would cost several times as much."""

    __slots__ = ("_blocks", "_log")

    def __init__(self, log: "ChangeLog", blocks: Numbers | int) -> None:
        self._log, self._blocks = log, blocks

    def __enter__(self) -> None:
        log = self._log
        with log._freed:
            while log._is_locked[self._blocks].any():
                log._freed.wait()
            log._is_locked[self._blocks] = True

    def __exit__(self, *_: object) -> None:
        with self._log._freed:
            self._log._is_locked[self._blocks] = False
            self._log._freed.notify_all()


class ChangeLog:
    """Any thread may use it, but only one may change a given block."""

    def __init__(self, layout: Layout) -> None:
        self.layout, count = layout, len(layout.blocks)
        self.held_bytes = layout.size_bytes  # of weights; a part holds fewer
        self.hashes = Hashes.unknown(count)
        self.serial, self.latest = 0, np.zeros(count, np.int64)  # of all, and of each block
        self._freed, self._is_locked = threading.Condition(), np.zeros(count, bool)
        self._marks: tuple[weakref.ref[Mark], ...] = ()

    def lock(self, blocks: Numbers | int) -> _Locked:
        """What is held while those blocks change. Never take two at once."""
        return _Locked(self, blocks)

    def add(
        self, blocks: Numbers, changes: "Changes | None", besides: "Mark | None" = None
    ) -> None:
        """These blocks have changed: just so, or in a way that is not known."""
        with self._freed:
            self.serial += 1
            entry = LogEntry(self.serial, blocks, self.latest[blocks], changes)
            for mark in self.marks():
                if mark is not besides:
                    mark.note(entry)
            self.latest[blocks] = self.serial

    def settle(self, hashes: Hashes) -> None:
        """The blocks have these hashes now, whether or not the log has heard how."""
        if len(unheard := self.hashes.differ_from(hashes).nonzero()[0]):
            self.add(unheard, None)
            self.hashes.words[unheard] = hashes.words[unheard]

    def marks(self) -> "list[Mark]":
        return [mark for ref in self._marks if (mark := ref())]

    def follow(self, mark: "Mark") -> int:
        """Returns the serial that it starts from."""
        with self._freed:
            self._marks = (*(ref for ref in self._marks if ref()), weakref.ref(mark))
            return self.serial


class Mark:
    """One moment in a log. Make it while nothing changes; after that any thread may use it."""

    def __init__(
        self, log: ChangeLog, version: bytes = b"", is_wanted: Callable[[], bool] = lambda: True
    ) -> None:
        """`version` is the hash of that moment. Unless changes are wanted, it lists none."""
        self.log, self.version, self._is_wanted = log, version, is_wanted
        self.size_bytes = 0
        self._entries: dict[int, LogEntry] = {}  # by their serials
        self._has_forgotten = False
        self.serial = log.follow(self)

    def note(self, entry: LogEntry) -> None:
        self.size_bytes += entry.size_bytes
        most = max(GATHERED_SHARE * self.log.held_bytes, GATHERED_BYTES)
        if self._has_forgotten or self.size_bytes > most or not self._is_wanted():
            self._entries, self._has_forgotten, self.size_bytes = {}, True, 0
        else:
            self._entries[entry.serial] = entry

    def follows(self, earlier: "Mark | None") -> bool:
        return earlier is not None and earlier.log is self.log and earlier.serial <= self.serial

    def since(self, earlier: "Mark | None") -> Delta:
        """What leads from that mark to this one: every block, unless it is earlier in this log."""
        delta = Delta(np.zeros(len(self.log.latest), bool), [])
        if earlier and earlier.version == self.version:
            return delta
        if not (earlier and self.follows(earlier)):
            return Delta(~delta.whole, [])
        with self.log._freed:
            if earlier._has_forgotten:
                return Delta(self.log.latest > earlier.serial, [])
            entries = [entry for entry in earlier._entries.values() if entry.serial <= self.serial]
        for entry in entries:
            if entry.changes:
                delta.steps.append(entry.changes)
            else:
                delta.whole[entry.blocks] = True
        return delta
