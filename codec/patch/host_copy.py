"""One copy of a model in host memory, changed in place, and views that stay as they were.

A *view* is the host copy as of some moment. Whenever a block changes, every view that is still
in use notes how to undo that, so an old version costs only its differences. What a trainer hands
over is a view too: it notes how the trainer's tensors differ from the host copy.
"""

import contextlib
import mmap
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Block, Layout
from pulsecast.codec.model.table import Bytes, Weights
from pulsecast.codec.patch import frames

if TYPE_CHECKING:
    from pulsecast.codec.patch.changes import Changes

ALIGNMENT_BYTES = 64  # a cache line
CHUNK_BYTES = 64 << 20  # of address space at a time; pages cost nothing until they are written
LOCKS = 1024  # blocks share them; with 200 threads at work, few would meet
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


class HostCopy:
    """A model's blocks in memory. Any thread may use it, but only one may change a given block."""

    def __init__(self, layout: Layout, blocks: Sequence[Bytes] | None = None) -> None:
        """It takes over `blocks`. Without them, each holds nothing until it is replaced."""
        arena = Arena()
        self.layout = layout
        self.blocks = blocks or [arena.take(block.size_bytes) for block in layout.blocks]
        self.hashes: list[bytes | None] = [None] * len(self.blocks)  # of each, where known
        self._locks = [threading.Lock() for _ in range(min(len(self.blocks), LOCKS))]
        self._views: tuple[weakref.ref[View], ...] = ()
        self._views_lock = threading.Lock()

    @cached_property
    def places(self) -> dict[str, tuple[int, int]]:
        """For each tensor that is not empty, the block that it starts in, and where in that."""
        places: dict[str, tuple[int, int]] = {}
        for index, block in enumerate(self.layout.blocks):
            offset = 0
            for segment in block.segments:
                places.setdefault(segment.name, (index, offset))
                offset += segment.size_bytes
        return places

    def lock(self, index: int) -> threading.Lock:
        """What is held while that block changes. Never take two at once."""
        return self._locks[index % LOCKS]

    def view(self) -> "View":
        """The weights as they are now, for as long as the result is kept."""
        view = View(self)
        with self._views_lock:
            self._views = (*(ref for ref in self._views if ref()), weakref.ref(view))
        return view

    def replace(self, index: int, data: Bytes, name: bytes | None) -> None:
        """Overwrite a block with `data`, whose hash is `name`."""
        with self.lock(index):
            self._replace(index, data, name)

    def apply_frame(self, index: int, frame: bytes) -> "Changes | None":
        """Returns the changes if the frame is sparse. If it raises, the block is as it was."""
        with self.lock(index):
            data, changes = frames.decode(
                frame, self.layout.blocks[index], self.blocks[index], True
            )
            if changes is None:
                self._replace(index, data, frames.result_hash(frame))
            else:
                self._changed(index, changes, frames.result_hash(frame))
            return changes

    def take(self, index: int, weights: Weights) -> None:
        """`move_to` for a block that may hold nothing yet."""
        if not (isinstance(weights, View) and weights.host is self):
            self.replace(index, weights.read(self.layout.blocks[index]), None)
        elif index in weights._undo:
            self.move_to(index, weights)

    def move_to(self, index: int, weights: Weights) -> "Changes | bool":
        """Make a block what it is in `weights`, which have this layout.

        Returns the changes, in ascending order; False if there were none, and True if too many.
        """
        from pulsecast.codec.patch import changes

        block, found, data = self.layout.blocks[index], None, None
        view = weights if isinstance(weights, View) and weights.host is self else None
        undo = view._undo.get(index) if view else None
        if view and undo is None:
            return False
        if isinstance(undo, _Steps) and undo.is_comparison:
            found = undo.changes[0].reverse()
        else:
            data = weights.read(block)
            found = changes.between(self.blocks[index], data, DTYPES[block.dtype])
        with self.lock(index):
            if found is None:
                assert data is not None
                self._replace(index, data, None, view)
            elif len(found.positions):
                found.write_to(self.blocks[index])
                self._changed(index, found, None, view)
            if view:
                del view._undo[index]
        return True if found is None else len(found.positions) > 0 and found

    def _changed(
        self, index: int, changes: "Changes", name: bytes | None, besides: "View | None" = None
    ) -> None:
        self.hashes[index] = name
        for view in self._live(besides):
            undo = view._undo.get(index)
            if undo is None:
                view._undo[index] = undo = _Steps([])
            if isinstance(undo, _Steps):
                undo.add(changes)
                if undo.size_bytes > len(self.blocks[index]):  # so no view costs over one model
                    view._undo[index] = view._rebuild(index)

    def _replace(
        self, index: int, data: Bytes, name: bytes | None, besides: "View | None" = None
    ) -> None:
        shared = None
        for view in self._live(besides):
            undo = view._undo.get(index)
            if undo is None:
                view._undo[index] = shared = view._rebuild(index) if shared is None else shared
            elif isinstance(undo, _Steps):
                view._undo[index] = view._rebuild(index)
        self.blocks[index][:], self.hashes[index] = data, name

    def _live(self, besides: "View | None") -> list["View"]:
        return [view for ref in self._views if (view := ref()) and view is not besides]


@dataclass(slots=True)
class _Steps:
    """The changes that lead from a view's block to the host copy's, in order."""

    changes: "list[Changes]"
    size_bytes: int = 0
    is_comparison: bool = False  # there is only the one, and its positions ascend

    def add(self, changes: "Changes") -> None:
        self.changes.append(changes)
        self.size_bytes += changes.size_bytes + RECORD_BYTES
        self.is_comparison = False


class View:
    """Weights that stay the same while their host copy changes. Any thread may read them."""

    def __init__(self, host: HostCopy) -> None:
        self.host, self.layout = host, host.layout
        self._undo: dict[int, _Steps | Bytes] = {}  # for blocks that differ; or the whole block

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
            yield self._rebuild(index) if index in self._undo else self.host.blocks[index]

    def set(self, index: int, data: Bytes) -> None:
        """Make a block of this view equal to `data`, keeping only its differences."""
        from pulsecast.codec.patch import changes

        dtype = DTYPES[self.layout.blocks[index].dtype]
        with self.host.lock(index):
            found = changes.between(data, self.host.blocks[index], dtype)
            if found is None:
                self._undo[index] = data.copy()
            elif len(found.positions):
                self._undo[index] = _Steps([found], found.size_bytes, is_comparison=True)
            else:
                self._undo.pop(index, None)

    def change(self, index: int, positions: NDArray[np.uint32], values: NDArray[Any]) -> None:
        """Give some lanes of a block of this view other values. Positions must ascend."""
        from pulsecast.codec.patch.changes import Changes

        with self.host.lock(index):
            if index in self._undo:
                self._undo[index] = data = self._rebuild(index)
                data.view(values.dtype)[positions] = values
            else:
                old_values = self.host.blocks[index].view(values.dtype).take(positions)
                found = Changes(positions, old_values, values)
                self._undo[index] = _Steps([found], found.size_bytes, is_comparison=True)

    def _rebuild(self, index: int) -> Bytes:
        undo = self._undo.get(index)
        if isinstance(undo, np.ndarray):
            return undo.copy()
        data = self.host.blocks[index].copy()
        for changes in reversed(undo.changes if undo else ()):
            changes.reverse().write_to(data)
        return data
