"""Random models, for benchmarks in which only the size matters."""

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np


def models(size_mb: int, step: float = 0.8e-4) -> Iterator[dict[str, Any]]:
    """By default, versions that differ densely enough for a patch to be a quarter of the model."""
    rng = np.random.default_rng(0)
    master = rng.standard_normal((size_mb // 4, 2000, 1000), np.float32) * np.float32(0.02)
    while True:
        yield {f"layers.{n}": w.astype(ml_dtypes.bfloat16) for n, w in enumerate(master)}
        master += rng.standard_normal(master.shape, np.float32) * np.float32(step)
