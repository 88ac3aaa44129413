"""What one reader has taken, and so where `changes` and `verify` can start from."""

import threading
import weakref
from abc import ABC, abstractmethod

from pulsecast.codec.model.selection import Only
from pulsecast.codec.patch.change_log import Mark
from pulsecast.node.store.local import LocalVersion
from pulsecast.node.tensors.write.mappings import MappingPlacements
from pulsecast.node.tensors.write.placement import Expected
from pulsecast.protocol.events import NOTHING_SPENT, Spent


class ReaderState(ABC):
    """Only an update that was marked as served has reached the engine. Any thread may use this.

    One that was read, even to its end, may have been dropped or loaded in part.
    """

    def __init__(self, model: str, only: Only) -> None:
        self.model = model
        self.only = only  # the part of the model that it has said it wants
        self.marks = weakref.WeakValueDictionary[bytes, Mark]()  # by their versions' hashes
        self.verified = Expected()  # the checksums that `verify` last worked out
        self.mappings, self.checked = MappingPlacements(), MappingPlacements(writes=False)
        self.served: bytes | None = None  # the hash of what the node was last told
        self._whole: Mark | None = None  # None while another version is being read
        self._reading: weakref.ref[LocalVersion] | None = None
        self._before: Mark | None = None
        self._lock = threading.Lock()

    def begin(self, local: LocalVersion) -> Mark | None:
        """Returns what the engine held before this version, however often that is read."""
        with self._lock:
            if not (self._reading and self._reading() is local):
                self._reading, self._before, self._whole = weakref.ref(local), self._whole, None
            return self._before

    def loaded(self, local: LocalVersion) -> None:
        self.begin(local)
        self._whole = local.mark

    def serve(
        self, local: LocalVersion | None, is_verified: bool = False, spent: Spent = NOTHING_SPENT
    ) -> None:
        self.served = local.table.version if local else None
        self._whole = self._whole if local else None
        self._tell_node(local, is_verified, spent)

    @abstractmethod
    def write_folder(self, local: LocalVersion) -> LocalVersion | None:
        """That version as a folder has it, if its node can write one."""

    @abstractmethod
    def _tell_node(self, local: LocalVersion | None, is_verified: bool, spent: Spent) -> None: ...
