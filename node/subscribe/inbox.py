"""A reader of a node: it hands out the newest version, each one once, and never an older one."""

import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

from pulsecast.codec.model.selection import Only
from pulsecast.codec.patch.change_log import Mark
from pulsecast.node.store.local import LocalVersion
from pulsecast.node.subscribe.reading import ReaderState
from pulsecast.node.subscribe.update import Update
from pulsecast.protocol.events import Spent
from pulsecast.protocol.history import NO_ORDER
from pulsecast.protocol.wire.records import Order

RECENT = 4  # versions that a reader which is behind can still take by their changes


class Inbox(ReaderState):
    """What a subscriber and an attached process both read through. Any thread may use it."""

    def __init__(
        self,
        model: str,
        threads: int,
        only: Only,
        tell_node: Callable[[Order | None, bool, Spent], None],
        export: Callable[[LocalVersion], LocalVersion | None] = lambda _: None,
    ) -> None:
        super().__init__(model, only)
        self._export = export
        self.latest: Update | None = None
        self.taken: Order | None = None
        self.furthest = NO_ORDER
        self._threads, self._tell, self._taking = threads, tell_node, threading.Lock()
        self._recent = deque[tuple[Order, Mark]](maxlen=RECENT)

    @property
    def news(self) -> Update | None:
        latest = self.latest
        return latest if latest and latest.order != self.taken else None

    def wrap(self, local: LocalVersion, folder: Path | None) -> Update:
        return Update(local, folder, self, self._threads)

    def arrived(self, local: LocalVersion, folder: Path | None) -> None:
        with self._taking:
            self.marks[local.table.version] = local.mark
            self._recent.append((local.version.order, local.mark))
            if local.version.order >= self.furthest:
                self.latest = self.wrap(local, folder)

    def withdraw(self) -> None:
        """Nothing is handed out until a version arrives again, though it be the same."""
        self.latest = self.taken = None

    def poll(self) -> Update | None:
        news = self.news
        return news and self.take(news)

    def take(self, found: Update, is_exact: bool = False) -> Update | None:
        """Hand out `found`, or unless it `is_exact` a newer one. None rather than go backwards."""
        with self._taking:
            update = found if is_exact else self.latest or found
            if update.order < self.furthest:
                return None
            while self._recent and self._recent[0][0] < self.furthest:
                self._recent.popleft()
            self.taken = self.furthest = update.order
            return update

    def write_folder(self, local: LocalVersion) -> LocalVersion | None:
        return self._export(local)

    def _tell_node(self, local: LocalVersion | None, is_verified: bool, spent: Spent) -> None:
        self._tell(local.version.order if local else None, is_verified, spent)
