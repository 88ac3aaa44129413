"""The frames of a run of blocks, in flat arrays, and making and applying the checked kinds."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pulsecast.codec.model.layout import Numbers
from pulsecast.codec.model.table import Bytes, Hashes

if TYPE_CHECKING:
    from pulsecast.codec.patch.changes import Changes


class Frames(NamedTuple):
    """Frames end to end, for some places in a run."""

    slots: Numbers
    sizes: Numbers
    data: Bytes

    @classmethod
    def one(cls, slot: int, frame: bytes) -> "Frames":
        return cls(np.array([slot]), np.array([len(frame)]), np.frombuffer(frame, np.uint8))


class Coded(NamedTuple):
    """Some blocks of a new version, in order."""

    results: Hashes
    sizes: Numbers  # of their frames; 0 for a block that is as it was
    data: Bytes
    base: bytes | None = None  # of a single block, its old hash if that had to be worked out

    @classmethod
    def one(cls, result: bytes, frame: bytes = b"", base: bytes | None = None) -> "Coded":
        return cls(Hashes.of([result]), *Frames.one(0, frame)[1:], base)

    @classmethod
    def merged(
        cls, results: Hashes, parts: Sequence[Frames], is_wanted: np.ndarray | bool = True
    ) -> "Coded":
        """It puts each frame's hash in."""
        from pulsecast.codec.kernels import runs  # numba takes a while to import

        sizes, bounds = np.zeros(len(results), np.int64), np.zeros(len(results) + 1, np.int64)
        for part in parts:
            sizes[part.slots] = part.sizes
        sizes *= is_wanted
        np.add.accumulate(sizes, out=bounds[1:])
        data, hashes = np.empty(bounds[-1], np.uint8), results.words.ravel().view(np.uint8)
        for part in parts:
            runs.place(data, bounds, hashes, part.slots, part.sizes, frozen(part.data))
        return cls(results, sizes, data)


def checked_frames(
    changes: "Changes", addresses: Numbers, kinds: Numbers, is_fast: bool
) -> tuple[Numbers, Bytes]:
    """Their sizes, and the frames without their hashes. The blocks must still be the old ones."""
    from pulsecast.codec.kernels import runs

    return runs.encode(addresses, kinds, *changes[1:], is_fast)


def apply_checked(
    data: bytes,
    places: Numbers,
    addresses: Numbers,
    kinds: Numbers,
    widths: Sequence[int],
    hashes: Hashes,
    bases: Hashes,
) -> "list[Changes]":
    """Apply checked frames to blocks whose `hashes` are their `bases`, and pass over the rest.

    A row of `places` is a block, and its frame's offset and size. One that fails does nothing.
    """
    from pulsecast.codec.kernels import runs
    from pulsecast.codec.patch.changes import LANES, Changes

    given = np.frombuffer(data, np.uint8), places, addresses, kinds, hashes.words, bases.words
    found = (Changes(*runs.apply(*given, LANES[width])) for width in widths)
    return [changes for changes in found if len(changes.blocks)]


def frozen(data: Bytes) -> Bytes:
    """Read-only, as bytes from elsewhere are, so that no kernel is compiled twice."""
    view = data.view()
    view.flags.writeable = False
    return view
