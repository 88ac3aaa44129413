"""Telling a file that was given its size in zeros, and is not filled yet, from zero weights."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Block, Segment, TensorSpec
from pulsecast.codec.model.table import Weights, parts_of

STRIDE_BYTES = 1 << 20  # writers that work in parallel take parts of at least this size
WINDOW_BYTES = 4096
LEAST_BYTES = 32  # a tensor smaller than this is a counter or a scale, and may well be zero
_STARTS_AT_ZERO = re.compile(r"lora_(B|embedding_A)")


class Zeros(NamedTuple):
    """A tensor that has zeros where weights are expected."""

    name: str
    is_sure: bool  # no model has these; or else only few do


def blank_file(checkpoint: Checkpoint) -> str | None:
    """A file of several tensors that has nothing but zeros in any."""
    for file, specs in _by_file(checkpoint).items():
        if len(specs) > 1 and all(_is_zero(checkpoint, w) for s in specs for w in _windows(s)):
            return file
    return None


def suspect(checkpoint: Checkpoint, last: Weights | None) -> Zeros | None:
    """The surest sign of a part that is still to be written. `last` is the version before."""
    found: Zeros | None = None
    for specs in _by_file(checkpoint).values():
        for spec in specs:
            windows = [*_windows(spec)]
            if not (empty := [window for window in windows if _is_zero(checkpoint, window)]):
                continue
            is_matrix, is_end = len(spec.shape) > 1, spec is specs[-1] and empty[-1] is windows[-1]
            before = last.layout.tensors.get(spec.name) if last else None
            if not (last and before and before.shape == spec.shape):
                if is_end or (is_matrix and (len(empty) > 2 or empty == windows)):
                    found = Zeros(spec.name, False)
            elif any(_had_weights(last, before, spec, window) for window in empty):
                if is_matrix or is_end:
                    return Zeros(spec.name, True)
                found = Zeros(spec.name, False)
    return found


def _by_file(checkpoint: Checkpoint) -> dict[str, list[TensorSpec]]:
    """In the order in which they lie."""
    files: dict[str, list[TensorSpec]] = {}
    for name, place in sorted(checkpoint.listing.places.items(), key=lambda pair: pair[1]):
        spec = checkpoint.layout.tensors[name]
        if spec.size_bytes >= LEAST_BYTES and not _STARTS_AT_ZERO.search(name):
            files.setdefault(place.file, []).append(spec)
    return files


def _windows(spec: TensorSpec) -> Iterator[Block]:
    size = min(WINDOW_BYTES, spec.size_bytes)
    last = spec.size_bytes - size
    for start in (*range(0, last, STRIDE_BYTES), last):
        yield Block(spec.dtype, size, (Segment(spec.name, start, size),))


def _is_zero(checkpoint: Checkpoint, window: Block) -> bool:
    return not checkpoint.read(window).any()


def _had_weights(last: Weights, before: TensorSpec, spec: TensorSpec, window: Block) -> bool:
    """The last version may have been cast, so places are scaled."""
    _, start, size = window.segments[0]
    first, end = (
        at * DTYPES[before.dtype].bits // DTYPES[spec.dtype].bits for at in (start, start + size)
    )
    return any(part.any() for part in parts_of(last, spec.name, first, end))
