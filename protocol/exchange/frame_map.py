"""Which pieces of a patch hold the frames of some blocks."""

from bisect import bisect_right
from collections.abc import Sequence

from pulsecast.protocol import masks
from pulsecast.protocol.context import ALL
from pulsecast.protocol.wire.records import MAX_UNITS, Version

# At most, in a patch's index: for each block's number, and for all the rest.
INDEX_BYTES_PER_BLOCK, INDEX_BYTES = 5, 1024


def ends_of(version: Version) -> int:
    """The pieces that say what a patch is, and where its frames lie. Every node needs them."""
    manifest = version.manifest
    if version.is_provisional:
        return 1
    start = manifest.patch_bytes - INDEX_BYTES - INDEX_BYTES_PER_BLOCK * manifest.blocks
    return 1 | (1 << manifest.pieces) - (1 << max(start, 0) // manifest.piece_bytes)


class FrameMap:
    """One patch's frames, as its segments have placed them so far, or as its index does."""

    def __init__(
        self, bounds: list[int], repeats: Sequence[tuple[int, int]] = (), is_final: bool = False
    ) -> None:
        """The arguments are as in `Located`. Until it `is_final`, `bounds` may grow."""
        self.is_final, self._bounds, self._repeats = is_final, bounds, repeats
        self._found: dict[int, tuple[int, int]] = {}  # by part: the blocks seen, and their pieces

    def pieces_for(self, version: Version, part: int) -> int:
        bounds, size = self._bounds, version.manifest.piece_bytes
        if part == ALL or (self.is_final and not bounds):
            return ALL
        runs, known = masks.runs(part), max(len(bounds) - 1, 0)
        seen, pieces = self._found.get(part, (0, 0))
        wanted = runs[max(bisect_right(runs, (seen, 0)) - 1, 0) : bisect_right(runs, (known, 0))]
        for block, first in () if seen else self._repeats:
            if (at := bisect_right(runs, (block + 1, 0))) and block < runs[at - 1][1]:
                wanted.append((first, first + 1))
        for first, end in wanted if seen < known else ():
            start, stop = bounds[first], min(bounds[min(end, known)], _most_bytes(version))
            if start < stop:
                pieces |= (1 << -(-stop // size)) - (1 << start // size)
        self._found[part] = known, pieces
        return pieces | ends_of(version)


def _most_bytes(version: Version) -> int:
    return MAX_UNITS * version.manifest.piece_bytes
