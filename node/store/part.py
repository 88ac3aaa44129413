"""Which blocks a node holds, if it holds only a part of the model."""

import threading
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.model import selection
from pulsecast.codec.model.layout import Block, Layout

AUTO = "auto"  # in place of a pattern: whatever readers ask for


class ModelPart:
    """Any thread may use it."""

    def __init__(self, patterns: tuple[str, ...]) -> None:
        self.shown, self.grows = [*patterns], AUTO in patterns
        self.patterns = tuple(pattern for pattern in patterns if pattern != AUTO)
        self._asked_for, self._lock = set[Block](), threading.Lock()

    def blocks(self, layout: Layout) -> NDArray[np.bool_]:
        """Raises `CheckpointError` for a pattern that matches nothing."""
        held = selection.blocks_for(self.patterns, layout).copy()
        with self._lock:
            held[[*map(layout.block_index.__getitem__, self._asked_for & {*layout.blocks})]] = True
        return held

    def add(self, layout: Layout, blocks: NDArray[np.bool_]) -> bool:
        """Returns whether any of them is new. They stay in the part when the layout changes."""
        with self._lock:
            count = len(self._asked_for)
            self._asked_for.update(compress(layout.blocks, blocks))
            return len(self._asked_for) > count


def as_mask(held: NDArray[np.bool_] | None) -> int:
    """As the protocol has sets of blocks."""
    if held is None:
        return -1
    return int.from_bytes(np.packbits(held, bitorder="little").tobytes(), "little")
