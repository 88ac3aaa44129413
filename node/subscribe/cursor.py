"""Which version a user's own engine holds, so that `changes` knows where to start."""

import threading
import weakref

from pulsecast.node.store.local import LocalVersion


class Cursor:
    """An update that was only handed out, or was read in part, has not reached the engine.

    One has if it was marked as served; or, for a user who marks none, read to its end. Any thread
    may use this.
    """

    def __init__(self) -> None:
        self.whole: bytes | None = None  # that version's hash; None while one is being taken
        self._taking: weakref.ref[LocalVersion] | None = None
        self._before: bytes | None = None
        self._is_marked, self._lock = False, threading.Lock()

    def begin(self, local: LocalVersion) -> bytes | None:
        """Returns what the engine held before this version, however often that is read."""
        with self._lock:
            self._turn_to(local)
            return self._before

    def read_out(self, local: LocalVersion) -> None:
        with self._lock:
            if self._taking and self._taking() is local and not self._is_marked:
                self.whole = local.table.version

    def served(self, local: LocalVersion) -> None:
        with self._lock:
            self._turn_to(local)
            self.whole, self._is_marked = local.table.version, True

    def _turn_to(self, local: LocalVersion) -> None:
        if not (self._taking and self._taking() is local):
            self._taking, self._before, self.whole = weakref.ref(local), self.whole, None
