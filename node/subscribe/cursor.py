"""Which version a user's own engine holds, so that `changes` knows where to start."""

import threading
import weakref

from pulsecast.node.store.local import LocalVersion


class Cursor:
    """Only an update that was marked as served has reached the engine. Any thread may use this.

    One that was read, even to its end, may have been dropped or loaded in part.
    """

    def __init__(self) -> None:
        self.whole: bytes | None = None  # that version's hash; None while one is being taken
        self._taking: weakref.ref[LocalVersion] | None = None
        self._before: bytes | None = None
        self._lock = threading.Lock()

    def begin(self, local: LocalVersion) -> bytes | None:
        """Returns what the engine held before this version, however often that is read."""
        with self._lock:
            self._turn_to(local)
            return self._before

    def served(self, local: LocalVersion) -> None:
        with self._lock:
            self._turn_to(local)
            self.whole = local.table.version

    def _turn_to(self, local: LocalVersion) -> None:
        if not (self._taking and self._taking() is local):
            self._taking, self._before, self.whole = weakref.ref(local), self.whole, None
