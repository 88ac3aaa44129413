"""One copy of a model in host memory, changed in place, and views that stay as they were.

A *view* is a mark in the host copy's log that can undo what has changed since, so an old version
costs only its differences. A *draft* is a view with changes of its own, as a trainer hands over.
"""

import contextlib
import mmap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Block, Layout
from pulsecast.codec.model.table import Bytes, Weights
from pulsecast.codec.patch import frames
from pulsecast.codec.patch.change_log import ChangeLog, Mark, Record

if TYPE_CHECKING:
    from pulsecast.codec.patch.changes import Changes

ALIGNMENT_BYTES = 64  # a cache line
CHUNK_BYTES = 64 << 20  # of address space at a time; pages cost nothing until they are written
RECORD_BYTES = 500  # what Python takes to hold one list of changes, however short


class Arena:
    """Memory for weights, in huge pages, which goes back to the system when nothing uses it."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def take(self, size_bytes: int) -> Bytes:
        if size_bytes > len(self._free):
            pages = mmap.mmap(-1, max(size_bytes, CHUNK_BYTES), mmap.MAP_PRIVATE)
            self._free = np.frombuffer(pages, np.uint8)
            with contextlib.suppress(AttributeError, OSError):  # only Linux has them
                pages.madvise(mmap.MADV_HUGEPAGE)
        taken = self._free[:size_bytes]
        self._free = self._free[size_bytes + -size_bytes % ALIGNMENT_BYTES :]
        return taken


class HostCopy(ChangeLog):
    """A model's blocks in memory. Any thread may use it, but only one may change a given block."""

    def __init__(self, layout: Layout, blocks: Sequence[Bytes] | None = None) -> None:
        """It takes over `blocks`. Without them, each holds nothing until it is replaced."""
        super().__init__(layout)
        arena = Arena()
        self.blocks = blocks or [arena.take(block.size_bytes) for block in layout.blocks]

    def replace(self, index: int, data: Bytes, name: bytes | None) -> None:
        """Overwrite a block with `data`, whose hash is `name`."""
        with self.lock(index):
            self._note(index, None)
            self.blocks[index][:], self.hashes[index] = data, name

    def apply_frame(self, index: int, frame: bytes) -> "Changes | None":
        """Returns the changes if the frame is sparse. If it raises, the block is as it was."""
        with self.lock(index):
            data, changes = frames.decode(
                frame, self.layout.blocks[index], self.blocks[index], True
            )
            self._note(index, changes)
            if changes is None:
                self.blocks[index][:] = data
            self.hashes[index] = frames.result_hash(frame)
            return changes

    def take(self, index: int, weights: Weights) -> None:
        """`move_to` for a block that may hold nothing yet."""
        if isinstance(weights, View) and weights.host is self:
            self.move_to(index, weights)
        else:
            self.replace(index, weights.read(self.layout.blocks[index]), None)

    def move_to(self, index: int, weights: Weights) -> "Changes | bool":
        """Make a block what it is in `weights`, which have this layout.

        Returns the changes, in ascending order; False if there were none, and True if too many.
        """
        from pulsecast.codec.patch import changes

        view = weights if isinstance(weights, View) and weights.host is self else None
        if view and not view.differs(index):
            return False
        block, data = self.layout.blocks[index], None
        if (found := view.own_changes(index) if view else None) is None:
            data = weights.read(block)
            found = changes.between(self.blocks[index], data, DTYPES[block.dtype])
        with self.lock(index):
            if found is None:
                assert data is not None
                self._note(index, None, view)
                self.blocks[index][:], self.hashes[index] = data, None
            elif len(found.positions):
                found.write_to(self.blocks[index])
                self._note(index, found, view)
                self.hashes[index] = None
            if view:
                view.reset(index)
        return True if found is None else len(found.positions) > 0 and found


class View(Mark):
    """Weights that stay the same while their host copy changes. Any thread may read them."""

    def __init__(self, host: HostCopy) -> None:
        self.host, self.layout = host, host.layout
        self._whole: dict[int, Bytes] = {}  # blocks that differ too much to be worked out
        super().__init__(host)

    def read(self, block: Block) -> Bytes:
        """A copy of the block, which is the caller's to change."""
        index = self.layout.block_index[block]
        with self.host.lock(index):
            return self._rebuild(index)

    @contextlib.contextmanager
    def borrow(self, block: Block) -> Iterator[Bytes]:
        """The block, if possible without a copy. Read no other block meanwhile."""
        index = self.layout.block_index[block]
        with self.host.lock(index):
            yield self._rebuild(index) if self.differs(index) else self.host.blocks[index]

    def differs(self, index: int) -> bool:
        """Whether this block may differ from the host copy's."""
        return index in self._records or index in self._whole

    def own_changes(self, index: int) -> "Changes | None":
        """What leads from the host copy's block to this one, if that is at hand."""
        return None

    def reset(self, index: int) -> None:
        """Make a block the same as the host copy's. Hold its lock."""
        self._records.pop(index, None)
        self._whole.pop(index, None)

    def note(self, index: int, changes: "Changes | None") -> None:
        """Listed changes have been written by now. Any other is about to be."""
        if index in self._whole:
            return
        record = self._records.setdefault(index, Record())
        if changes:
            record.steps.append(changes)
            record.size_bytes += changes.size_bytes + RECORD_BYTES
        if not changes or record.size_bytes > len(self.host.blocks[index]):
            data = self._rebuild(index)  # so that no view costs over one model
            self.reset(index)
            self._whole[index] = data

    def _rebuild(self, index: int) -> Bytes:
        data = self._whole.get(index, self.host.blocks[index]).copy()
        for changes in reversed(self._records[index].steps) if index in self._records else ():
            changes.reverse().write_to(data)
        return data


class Draft(View):
    """The next version, as it differs from the host copy."""

    def __init__(self, host: HostCopy) -> None:
        self._ahead: dict[int, Changes] = {}
        super().__init__(host)

    def set(self, index: int, data: Bytes) -> None:
        """Make a block equal to `data`, keeping only its differences."""
        from pulsecast.codec.patch import changes

        dtype = DTYPES[self.layout.blocks[index].dtype]
        with self.host.lock(index):
            self.reset(index)
            if (found := changes.between(self.host.blocks[index], data, dtype)) is None:
                self._whole[index] = data.copy()
            elif len(found.positions):
                self._ahead[index] = found

    def change(self, index: int, positions: NDArray[np.uint32], values: NDArray[Any]) -> None:
        """Give some lanes of a block other values. Positions must ascend."""
        from pulsecast.codec.patch.changes import Changes

        with self.host.lock(index):
            if self.differs(index):
                data = self._rebuild(index)
                data.view(values.dtype)[positions] = values
                self.reset(index)
                self._whole[index] = data
            else:
                old_values = self.host.blocks[index].view(values.dtype).take(positions)
                self._ahead[index] = Changes(positions, values, old_values)

    def differs(self, index: int) -> bool:
        return index in self._ahead or super().differs(index)

    def own_changes(self, index: int) -> "Changes | None":
        with self.host.lock(index):
            return None if super().differs(index) else self._ahead.get(index)

    def reset(self, index: int) -> None:
        super().reset(index)
        self._ahead.pop(index, None)

    def _rebuild(self, index: int) -> Bytes:
        data = super()._rebuild(index)
        if changes := self._ahead.get(index):
            changes.write_to(data)
        return data
