"""One copy of a model in host memory, changed in place, and views that stay as they were.

A *view* is a mark in the host copy's log that can undo what has changed since, so an old version
costs only its differences. A *draft* is a view with changes of its own, as a trainer hands over.
"""

import contextlib
import itertools
import mmap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.model.arrays import address_of, bytes_at
from pulsecast.codec.model.layout import BLOCK_BYTES, Block, Layout, Numbers
from pulsecast.codec.model.table import UNKNOWN, Bytes, Hashes, InRuns, Run, Weights
from pulsecast.codec.patch import frames
from pulsecast.codec.patch.change_log import ChangeLog, LogEntry, Mark
from pulsecast.codec.patch.coded import apply_checked

if TYPE_CHECKING:
    from pulsecast.codec.patch.changes import Changes

ALIGNMENT_BYTES = 64  # a cache line
CHUNK_BYTES = 64 << 20  # of address space at a time; pages cost nothing until they are written
LEAST_SHRUNK_BYTES = 1 << 20  # of changes, that a view of a small model may hold as they are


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
        self.addresses = np.array([*map(address_of, self.blocks)], np.int64)

    @classmethod
    def of_part(cls, layout: Layout, held: NDArray[np.bool_] | None) -> "HostCopy":
        """Only these blocks take memory. The others share some that nothing should touch."""
        if held is None:
            return cls(layout)
        arena, spare = Arena(), Arena().take(BLOCK_BYTES)
        pairs = zip(layout.block_sizes.tolist(), held.tolist(), strict=True)
        host = cls(
            layout, [arena.take(size) if is_held else spare[:size] for size, is_held in pairs]
        )
        host.held_bytes = int(layout.block_sizes[held].sum())
        return host

    def replace(
        self, index: int, data: Bytes, name: bytes = UNKNOWN, besides: "View | None" = None
    ) -> None:
        """Overwrite a block with `data`, whose hash is `name`. `besides` has it so already."""
        with self.lock(index):
            for view in self._views():
                if view is not besides:
                    view.keep_whole(index)
            self.add(blocks := np.array([index]), None, besides)
            self.blocks[index][:], self.hashes[index] = data, name
            if besides:
                besides.reset(blocks)

    def write(self, changes: "Changes", besides: "View | None" = None) -> None:
        """The blocks' hashes are then unknown."""
        with self.lock(blocks := changes.blocks):
            changes.write_at(self.addresses[blocks])
            self.add(blocks, changes, besides)
            self.hashes.words[blocks] = 0
            if besides:
                besides.reset(blocks)
        self._shrink_views()

    def apply_frames(self, data: bytes, places: Numbers, bases: Hashes) -> None:
        """As `apply_checked`, and the log hears of it."""
        given = self.addresses, self.layout.kinds, self.layout.widths, self.hashes, bases
        with self.lock(places[:, 0]):
            for changes in apply_checked(data, places, *given):
                self.add(changes.blocks, changes)
        self._shrink_views()

    def apply_frame(self, index: int, frame: bytes) -> "Changes | None":
        """Any kind, checked by its hash. If it raises, the block is as it was."""
        with self.lock(index):
            block = self.layout.blocks[index]
            data, changes = frames.decode(frame, block, self.blocks[index], in_place=True)
            if changes:
                self.add(blocks := np.array([index]), changes := changes._replace(blocks=blocks))
                self.hashes[index] = frames.result_hash(frame)
        if not changes:
            self.replace(index, data, frames.result_hash(frame))
        self._shrink_views()
        return changes

    def changes_to(self, blocks: Numbers, weights: Weights) -> "tuple[list[Changes], list[int]]":
        """What would make these blocks those of `weights`: lists, and the blocks that need more."""
        from pulsecast.codec.patch.changes import Changes, between, compare_all

        found: list[Changes] = []
        crowded: list[int] = []
        if view := self.own(weights):
            found, blocks = view.own_changes(blocks)
        elif isinstance(weights, InRuns):
            run = Run.read(weights, blocks)
            found, is_crowded = compare_all(
                blocks, self.addresses[blocks], run.addresses, run.kinds
            )
            return found, blocks[is_crowded].tolist()
        for index in blocks.tolist():
            data, width = weights.read(self.layout.blocks[index]), self.layout.kinds[index, 1]
            if (changes := between(self.blocks[index], data, int(width), index)) is None:
                crowded.append(index)
            elif len(changes.blocks):
                found.append(changes)
        groups = ([c for c in found if c.values.itemsize == w] for w in self.layout.widths)
        return [Changes.joined(group) for group in groups if group], crowded

    def move_to(self, blocks: Numbers, weights: Weights) -> None:
        """Make these blocks what they are in `weights`, which have this layout."""
        found, crowded = self.changes_to(blocks, weights)
        for changes in found:
            self.write(changes, self.own(weights))
        for index in crowded:
            self.replace(index, weights.read(self.layout.blocks[index]), besides=self.own(weights))

    def take(self, index: int, weights: Weights) -> None:
        """`move_to` for a block that may hold nothing yet."""
        if self.own(weights):
            self.move_to(np.array([index]), weights)
        else:
            self.replace(index, weights.read(self.layout.blocks[index]))

    def own(self, weights: Weights) -> "View | None":
        return weights if isinstance(weights, View) and weights.host is self else None

    def _views(self) -> "list[View]":
        return [mark for mark in self.marks() if isinstance(mark, View)]

    def _shrink_views(self) -> None:
        for view in self._views():
            if view.size_bytes > max(self.held_bytes // 2, LEAST_SHRUNK_BYTES):
                view.shrink()


class View(Mark):
    """Weights that stay the same while their host copy changes. Any thread may read them."""

    def __init__(self, host: HostCopy) -> None:
        self.host, self.layout = host, host.layout
        self._whole: dict[int, Bytes] = {}  # blocks that differ too much to be worked out
        # For each block, the serial after which changes are to be undone; -1 if it is kept whole.
        with host._freed:
            self._since = host.latest.copy()
            super().__init__(host)

    def read(self, block: Block) -> Bytes:
        """A copy of the block, which is the caller's to change."""
        index = self.layout.block_index[block]
        with self.host.lock(index):
            return self._rebuild(index)

    def read_run(self, blocks: Numbers) -> Bytes:
        with self.host.lock(blocks):
            read = self._rebuild if self.differs(blocks).any() else self.host.blocks.__getitem__
            return np.concatenate([*map(read, blocks.tolist())])

    @contextlib.contextmanager
    def borrow(self, block: Block) -> Iterator[Bytes]:
        """The block, if possible without a copy. Read no other block meanwhile."""
        index = self.layout.block_index[block]
        with self.host.lock(index):
            yield self._rebuild(index) if self.differs(index) else self.host.blocks[index]

    def differs(self, blocks: Numbers | int) -> Any:
        """Whether each of these blocks may differ from the host copy's."""
        return self.host.latest[blocks] != self._since[blocks]

    def own_changes(self, blocks: Numbers) -> "tuple[list[Changes], Numbers]":
        """What leads from the host copy to this, where that is at hand; and the other blocks."""
        return [], blocks[self.differs(blocks)]

    def reset(self, blocks: Numbers) -> None:
        """Make these blocks the same as the host copy's. Hold their lock."""
        for index in blocks[self._since[blocks] < 0].tolist() if self._whole else ():
            del self._whole[index]
        self._since[blocks] = self.host.latest[blocks]

    def note(self, entry: LogEntry) -> None:
        if entry.changes is None:  # which it has kept whole, unless it was made just now
            self._since[entry.blocks[self._since[entry.blocks] >= 0]] = entry.serial
        elif not self._whole or (self._since[entry.blocks] >= 0).any():
            self._entries[entry.serial] = entry
            self.size_bytes += entry.size_bytes

    def keep_whole(self, index: int, data: Bytes | None = None) -> None:
        """Hold the block's lock. Without `data`, the block stays what it is."""
        if data is not None or index not in self._whole:
            data = self._rebuild(index) if data is None else data
            self.reset(np.array([index]))
            self._whole[index], self._since[index] = data, -1

    def shrink(self) -> None:
        """Keep blocks in place of their changes, so that no view costs much over one model."""
        self.size_bytes = 0
        for entry in list(self._entries.values()):
            for index in entry.blocks[self._since[entry.blocks] >= 0].tolist():
                with self.host.lock(index):
                    if self.host.latest[index] != self._since[index]:
                        self.keep_whole(index)
            self._entries.pop(entry.serial, None)

    def _rebuild(self, index: int) -> Bytes:
        if index in self._whole:
            return self._whole[index].copy()
        data, serial = self.host.blocks[index].copy(), self.host.latest[index]
        while serial != self._since[index]:
            entry = self._entries[serial]
            assert entry.changes
            entry.changes.only(is_own := entry.blocks == index).reverse().write_to(data)
            serial = entry.earlier[is_own][0]
        return data


class Draft(View):
    """The next version, as it differs from the host copy."""

    def __init__(self, host: HostCopy) -> None:
        self._ahead: dict[int, Changes] = {}
        self._keys = itertools.count(1)
        self._ahead_of = np.zeros(len(host.latest), np.int64)  # each block's key in `_ahead`
        super().__init__(host)

    def set(self, index: int, data: Bytes) -> None:
        """Make a block equal to `data`, keeping only its differences."""
        assert len(data) == self.layout.block_sizes[index] and data.flags.c_contiguous
        self.set_at(np.array([index]), np.array([address_of(data)]))

    def set_at(self, blocks: Numbers, addresses: Numbers) -> None:
        """`set` for blocks whose bytes are at these addresses."""
        from pulsecast.codec.patch.changes import compare_all

        host, kinds = self.host, self.layout.kinds[blocks]
        with host.lock(blocks):
            self.reset(blocks)
            found, is_crowded = compare_all(blocks, host.addresses[blocks], addresses, kinds)
            for changes in found:
                self._put(changes)
            for at in is_crowded.nonzero()[0]:
                data = bytes_at(int(addresses[at]), int(self.layout.block_sizes[blocks[at]]))
                self.keep_whole(int(blocks[at]), data.copy())

    def change(self, changes: "Changes") -> None:
        """Give some lanes other values. It fills the old values in."""
        from pulsecast.codec.kernels import sparse

        with self.host.lock(blocks := changes.blocks):
            sparse.gather(self.host.addresses[blocks], *changes[1:3], changes.old_values)
            has_moved = self.differs(blocks)
            for index in blocks[has_moved].tolist():
                changes.only(blocks == index).write_to(data := self._rebuild(index))
                self.keep_whole(index, data)
            self._put(changes.only(~has_moved))

    def differs(self, blocks: Numbers | int) -> Any:
        return (self._ahead_of[blocks] > 0) | super().differs(blocks)

    def own_changes(self, blocks: Numbers) -> "tuple[list[Changes], Numbers]":
        with self.host.lock(blocks):
            has_moved = super().differs(blocks)
            wanted, found = blocks[~has_moved], []
            keys = self._ahead_of[wanted]
            for key in set(keys.tolist()) - {0}:
                changes, own = self._ahead[key], wanted[keys == key]
                is_all = len(own) == len(changes.blocks)
                found.append(changes if is_all else changes.only(np.isin(changes.blocks, own)))
        return found, blocks[has_moved]

    def reset(self, blocks: Numbers) -> None:
        super().reset(blocks)
        if keys := set(self._ahead_of[blocks].tolist()) - {0}:
            self._ahead_of[blocks] = 0
        for key in keys:
            if (found := self._ahead.get(key)) and not (self._ahead_of[found.blocks] == key).any():
                self._ahead.pop(key, None)

    def _put(self, changes: "Changes") -> None:
        if len(changes.blocks):
            self._ahead[key := next(self._keys)] = changes
            self._ahead_of[changes.blocks] = key

    def _rebuild(self, index: int) -> Bytes:
        data = super()._rebuild(index)
        if changes := self._ahead.get(self._ahead_of[index]):
            changes.only(changes.blocks == index).write_to(data)
        return data
