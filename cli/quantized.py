"""What a step costs once its weights are quantised, beside the entropy of its changes."""

import math
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec import CheckpointError
from pulsecast.codec.model.dtypes import DTYPES, DType
from pulsecast.codec.model.table import UNKNOWN
from pulsecast.codec.patch import frames

if TYPE_CHECKING:
    from pulsecast.node.tensors.read.quantize.checkpoint import QuantizedCheckpoint

KINDS = ("codes", "scales", "unquantized")
NEAR = 8  # a step under this is a symbol of its own; a longer one is a length and uncoded bits


@dataclass
class QuantizedStep:
    """The sizes are by kind of tensor. A block of small tensors counts as the first kind in it."""

    changed: float = 0.0  # share of the codes
    patch_bytes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    entropy_bytes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    quantize_s: float = 0.0  # to read and quantise one checkpoint


def measure(*checkpoints: "QuantizedCheckpoint") -> list[QuantizedStep]:
    """Each step from one to the next, as nodes would send it on thin links.

    A block is followed through all of them, so it is quantised once for each, and two are held.
    """
    layout, recipes = checkpoints[0].layout, checkpoints[0].recipes.values()
    if any(each.layout.hash != layout.hash for each in checkpoints):
        raise CheckpointError("two of the checkpoints have different tensors; analyze each part")
    steps = [QuantizedStep() for _ in checkpoints[1:]]
    kinds = {o.spec.name: min(number, 1) for r in recipes for number, o in enumerate(r.outputs)}
    words = {recipe.outputs[0].spec.name: recipe.word for recipe in recipes}
    for block in layout.blocks:
        kind = KINDS[min(kinds.get(span.name, 2) for span in block.spans)]
        dtype, after = DTYPES[block.dtype], checkpoints[0].read(block)
        for step, new in zip(steps, checkpoints[1:], strict=True):
            started, before, after = time.perf_counter(), after, new.read(block)
            step.quantize_s += time.perf_counter() - started
            start, entropy_bits = 0, 0.0
            for name, _, size in block.spans:
                bits = dtype.bits // words[name] if name in words else 8 * dtype.lane_bytes
                was, now = (codes_of(data[start : start + size], bits) for data in (before, after))
                entropy_bits += bits_of(was, now, dtype, bits < 8)
                start += size
                if name in words:
                    step.changed += int(np.count_nonzero(was != now))
            step.entropy_bytes[kind] += round(entropy_bits / 8)
            if not np.array_equal(before, after):
                frame = frames.encode_for_nodes(block, before, after, UNKNOWN, is_fast=False)
                step.patch_bytes[kind] += len(frame)
    for step in steps:
        step.changed /= sum(math.prod(recipe.spec.shape) for recipe in recipes)
    return steps


def codes_of(lanes: NDArray[Any], bits: int) -> NDArray[Any]:
    """Each weight's own code, if several are packed in a lane."""
    if bits >= 8:
        return lanes.view(f"u{bits // 8}")
    pairs = lanes.view(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], axis=1).ravel()


def bits_of(old: NDArray[Any], new: NDArray[Any], dtype: DType, is_nibbles: bool) -> float:
    """The order-0 entropy of each step, none included, given the old exponent or 4-bit code."""
    (shift, mask), changed = (0, 15) if is_nibbles else dtype.exponent_field, old != new
    contexts = (old >> shift & mask).astype(np.uint8)
    sign = 1 << 8 * old.itemsize - 1 if dtype.exponent_bits else 0
    before, after = (
        np.where(each & sign, -(each & sign - 1) - 1, each)
        for each in (old[changed].astype(np.int64), new[changed].astype(np.int64))
    )
    size = np.maximum(np.abs(after - before), 1)
    uncoded = np.log2(size).astype(np.int64) * (size >= NEAR) * (not is_nibbles)
    symbols = 2 * np.where(uncoded, uncoded + 16, size) + (after < before)
    counts = np.bincount(256 * contexts[changed].astype(np.int64) + symbols, minlength=1 << 16)
    counts = counts.reshape(256, 256)
    counts[:, 0] = np.bincount(contexts, minlength=256) - counts.sum(axis=1)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    return float(uncoded.sum() - (counts[counts > 0] * np.log2(shares[counts > 0])).sum())
