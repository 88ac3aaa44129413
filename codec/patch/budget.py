"""A budget for thin links: publish only the largest differences, and owe the rest.

What is owed needs no bookkeeping. Each version is compared with the last one that was published,
so a difference that was held back is still there next time, and error cannot accumulate.
"""

import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.errors import CodecError, DamagedBlockError
from pulsecast.codec.model.arrays import to_numpy
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Block, TensorSpec
from pulsecast.codec.model.table import Bytes, Weights
from pulsecast.codec.parallel import ordered_map

LEVELS = 1 << 15  # a difference's level is the top half of its float32, which sorts as it does
EXEMPT = LEVELS  # the level above all others


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits on each version. With both, the tighter holds."""

    share: float | None = None  # of the weights, from 0 to 1
    size_bytes: int | None = None  # of the patch
    exempt: Sequence[str] = ()  # patterns of tensor names that are always sent in full
    weights: Mapping[str, float] = field(default_factory=dict)  # pattern -> factor on differences

    def __post_init__(self) -> None:
        if self.share is None and self.size_bytes is None:
            raise CodecError("a budget needs a share of the weights or a size in bytes")
        if self.share is not None and not 0 < self.share <= 1:
            raise CodecError(f"a budget's share must be above 0 and at most 1, not {self.share}")
        if self.size_bytes is not None and not self.size_bytes >= 1000:
            raise CodecError(f"a budget must be at least 1,000 bytes, not {self.size_bytes}")
        if not all(0 < factor < np.inf for factor in self.weights.values()):
            raise CodecError("a budget's layer weights must be above 0")
        if isinstance(self.exempt, str):
            object.__setattr__(self, "exempt", [self.exempt])

    def factor(self, name: str) -> float | None:
        """None for an exempt tensor."""
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in self.exempt):
            return None
        matches = (f for pattern, f in self.weights.items() if fnmatch.fnmatchcase(name, pattern))
        return next(matches, 1.0)


class BudgetedWeights:
    """The old weights, with only as many of the new ones as `allow` has let through.

    Integer tensors, and blocks that the old version lacks, are never held back.
    """

    def __init__(self, old: Weights, new: Weights, budget: Budget, threads: int = 1) -> None:
        self.layout = new.layout
        self._old, self.new, self._budget = old, new, budget
        blocks = self.layout.blocks

        def census(block: Block) -> tuple[NDArray[Any], NDArray[Any]]:
            return np.unique(self._compare(block, new.read(block))[2], return_counts=True)

        self._censuses = dict(zip(blocks, ordered_map(census, blocks, threads), strict=True))
        totals = np.zeros(LEVELS + 1, np.int64)
        for levels, counts in self._censuses.values():
            totals[levels] += counts
        self.exempt_changes = int(totals[EXEMPT])
        self._from_top = np.cumsum(totals[:EXEMPT][::-1])
        self.changes = int(self._from_top[-1])  # that can be held back
        self.allow(self.changes)

    @property
    def most_by_share(self) -> int:
        weights = sum(block.size_bytes * 8 // DTYPES[block.dtype].bits for block in self._censuses)
        return max(int((self._budget.share or 1) * weights) - self.exempt_changes, 1)

    def allow(self, count: int) -> None:
        """Let exactly the `count` largest through. Equal ones are taken block by block."""
        count = min(count, self.changes)
        self.owed = self.changes - count
        above = int(np.searchsorted(self._from_top, count))
        self._threshold = LEVELS - 1 - above
        left = count - (int(self._from_top[above - 1]) if above else 0)
        self._quotas = {}
        for block, (levels, counts) in self._censuses.items():
            self._quotas[block] = min(left, int(counts[levels == self._threshold].sum()))
            left -= self._quotas[block]

    def read(self, block: Block) -> Bytes:
        new = self.new.read(block)
        if not self.owed:
            return new
        old, positions, levels = self._compare(block, new)
        held_back = levels < self._threshold
        held_back[np.flatnonzero(levels == self._threshold)[self._quotas[block] :]] = True
        result = new.copy()
        result.view(old.dtype)[positions[held_back]] = old[positions[held_back]]
        return result

    def _compare(self, block: Block, new: Bytes) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """The old lanes, where the new ones differ, and the level of each difference."""
        dtype, nothing = DTYPES[block.dtype], np.empty(0, np.int64)
        is_real_float = dtype.exponent_bits and dtype.bits == 8 * dtype.lane_bytes
        after = new.view(f"u{dtype.lane_bytes}")
        if not is_real_float or block not in self._old.layout.block_index:
            return after, nothing, nothing
        try:
            before = self._old.read(block).view(after.dtype)
        except DamagedBlockError:
            return after, nothing, nothing
        positions = np.flatnonzero(before != after)
        spec = TensorSpec("", block.dtype, (-1,))
        was, now = (to_numpy(spec, a[positions].view(np.uint8)) for a in (before, after))
        factors = np.array([self._budget.factor(s.name) or -1.0 for s in block.spans], "f4")
        ends = np.cumsum([span.size_bytes for span in block.spans]) // dtype.lane_bytes
        factors = factors[np.searchsorted(ends, positions, side="right")]
        with np.errstate(all="ignore"):
            sizes = np.abs((now.astype("f4") - was.astype("f4")) * factors)
        return before, positions, np.where(factors < 0, EXEMPT, sizes.view("u4") >> 16)
