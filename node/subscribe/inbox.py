"""Handing out the newest version, each one once, and never an older one after it."""

import threading

from pulsecast.node.subscribe.cursor import Cursor
from pulsecast.node.subscribe.update import Update, versions_in_models
from pulsecast.node.tensors.write.verifying import Verifier
from pulsecast.protocol.history import NO_ORDER
from pulsecast.protocol.wire.records import Order


class Inbox:
    """What a subscriber and an attached process have in common. Any thread may use it."""

    def __init__(self) -> None:
        self._latest: Update | None = None
        self._taken: Order | None = None
        self._taken_hash: bytes | None = None
        self._served_hash: bytes | None = None
        self._furthest = NO_ORDER
        self._taking = threading.Lock()
        self._verifier, self._cursor = Verifier(), Cursor()

    @property
    def latest(self) -> Update | None:
        """The newest version that is here, whether or not it has been handed out."""
        return self._latest

    def _in_use(self) -> set[bytes]:
        """The hashes of versions from which something may yet want to go on by changes."""
        own = self._taken_hash, self._served_hash, self._verifier.version, self._cursor.whole
        return set(filter(None, (*own, *versions_in_models())))

    def _news(self) -> Update | None:
        latest = self._latest
        return latest if latest and latest._local.version.order != self._taken else None

    def _take(self, found: Update, is_exact: bool = False) -> Update | None:
        """Hand out `found`, or unless it `is_exact` a newer one. None rather than go backwards."""
        with self._taking:
            update = found if is_exact else self._latest or found
            order = update._local.version.order
            if order < self._furthest:
                return None
            self._taken = self._furthest = order
            self._taken_hash = update._local.table.version
            return update
