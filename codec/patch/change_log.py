"""The one record of what has changed in a model, from which every reader takes what it needs.

A log keeps nothing for itself. Whoever wants to know of later changes holds a *mark*, which gathers
them for as long as it is kept. So a model that was last written at some version holds that
version's mark, and a version that nobody holds costs nothing.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from pulsecast.codec.model.layout import Layout

if TYPE_CHECKING:
    from pulsecast.codec.patch.changes import Changes

# For each block that differs, by its index: the changes in order, or None for the whole block.
Delta: TypeAlias = "dict[int, list[Changes] | None]"

LOCKS = 1024  # blocks share them; with 200 threads at work, few would meet
GATHERED_SHARE = 1 / 6  # of a block; scattering more than that is little quicker than copying it
MAX_GATHERED = 32  # lists of changes for one block

_serials = itertools.count()


class ChangeLog:
    """Any thread may use it, but only one may change a given block."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.hashes: list[bytes | None] = [None] * len(layout.blocks)  # of each, where known
        self._locks = [threading.Lock() for _ in range(min(len(layout.blocks), LOCKS))]
        self._marks: tuple[weakref.ref[Mark], ...] = ()
        self._marks_lock = threading.Lock()

    def lock(self, index: int) -> threading.Lock:
        """What is held while that block changes. Never take two at once."""
        return self._locks[index % LOCKS]

    def add(self, index: int, steps: "Sequence[Changes | None] | None", name: bytes) -> None:
        """A block has come to have the hash `name` by these steps. None is an unknown change."""
        with self.lock(index):
            for changes in [None] if steps is None else steps:
                self._note(index, changes)
            self.hashes[index] = name

    def settle(self, hashes: Sequence[bytes]) -> None:
        """The blocks have these hashes now, whether or not the log has heard how."""
        for index, name in enumerate(hashes):
            if self.hashes[index] != name:
                self.add(index, None, name)

    def follow(self, mark: "Mark") -> None:
        with self._marks_lock:
            self._marks = (*(ref for ref in self._marks if ref()), weakref.ref(mark))

    def _note(self, index: int, changes: "Changes | None", besides: "Mark | None" = None) -> None:
        for ref in self._marks:
            if (mark := ref()) and mark is not besides:
                mark.note(index, changes)


@dataclass(slots=True)
class Record:
    """How one block has changed since a mark."""

    steps: "list[Changes]" = field(default_factory=list)  # the first of them, as far as they fit
    count: int = 0
    size_bytes: int = 0


class Mark:
    """One moment in a log. Make it while nothing changes; after that any thread may use it."""

    def __init__(
        self, log: ChangeLog, version: bytes = b"", is_wanted: Callable[[], bool] = lambda: True
    ) -> None:
        """`version` is the hash of that moment. While changes are not wanted, it only counts."""
        self.log, self.version, self._is_wanted = log, version, is_wanted
        self._records: dict[int, Record] = {}
        self._serial = next(_serials)
        log.follow(self)

    def note(self, index: int, changes: "Changes | None") -> None:
        """The log calls this with the block's lock held."""
        record = self._records.get(index) or self._records.setdefault(index, Record())
        if changes and len(record.steps) == record.count < MAX_GATHERED and self._is_wanted():
            record.size_bytes += changes.size_bytes
            if record.size_bytes < GATHERED_SHARE * self.log.layout.blocks[index].size_bytes:
                record.steps.append(changes)
        record.count += 1

    def follows(self, earlier: "Mark | None") -> bool:
        return earlier is not None and earlier.log is self.log and earlier._serial <= self._serial

    def since(self, earlier: "Mark | None") -> Delta:
        """What leads from that mark to this one: every block, unless it is earlier in this log."""
        if earlier and earlier.version == self.version:
            return {}
        if not (earlier and self.follows(earlier)):
            return dict.fromkeys(range(len(self.log.hashes)))
        delta: Delta = {}
        for index, record in earlier._records.copy().items():
            with self.log.lock(index):
                later = self._records.get(index)
                if count := record.count - (later.count if later else 0):
                    delta[index] = record.steps[:count] if count <= len(record.steps) else None
        return delta
