"""The PULSE paper's encoding (arXiv 2602.03839), as a yardstick for analysis and benchmarks.

Each tensor is a matrix. Changes are row gaps and column gaps in the narrowest integers that hold
them, then the new values, all through zstd at level 1.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

ZSTD_LEVEL = 1


def columns_of(shape: tuple[int, ...]) -> int:
    return max(int(np.prod(shape[1:])), 1)


def coordinates(positions: NDArray[Any], columns: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Row gaps and column gaps. A column counts from the row's start when the row is new."""
    row, column = np.divmod(positions, columns)
    down = np.diff(row, prepend=0)
    across = column.copy()
    across[1:] -= column[:-1] * (down[1:] == 0)
    narrow = np.min_scalar_type
    return down.astype(narrow(down.max(initial=0))), across.astype(narrow(across.max(initial=256)))


def positions_of(down: NDArray[Any], across: NDArray[Any], columns: int) -> NDArray[Any]:
    running = np.cumsum(across, dtype=np.int64)
    restarts = np.maximum.accumulate(np.where(down > 0, running - across, 0))
    found: NDArray[Any] = np.cumsum(down, dtype=np.int64) * columns + running - restarts
    return found
