"""Telling a file that was given its size in zeros, and is not filled yet, from zero weights."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from pulsecast.codec.errors import DamagedBlockError
from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Block, Span, TensorSpec
from pulsecast.codec.model.table import Weights, parts_of

STRIDE_BYTES = 1 << 20  # writers that work in parallel take parts of at least this size
WINDOW_BYTES = 4096
LEAST_BYTES = 32  # a tensor smaller than this is a counter or a scale, and may well be zero
_STARTS_AT_ZERO = re.compile(r"lora_(B|embedding_A)|(oft|miss|bone|hra|vera|c3a|road)_\w+(\.|$)")


class Zeros(NamedTuple):
    """A tensor or a file that has zeros where weights are expected."""

    cause: str
    is_sure: bool  # no model has these; or else only few do


def find(checkpoint: Checkpoint, last: Weights | None) -> Zeros | None:
    """The surest sign of a part that is still to be written. `last` is the version before."""
    for file, specs in _by_file(checkpoint, False).items():
        if len(specs) > 1 and _are_blank(checkpoint, specs):
            return Zeros(f"{file} has only zeros for weights", True)
    try:
        return _suspect(checkpoint, last)
    except DamagedBlockError:  # the last version's, so it has nothing to say
        return _suspect(checkpoint, None)


def _suspect(checkpoint: Checkpoint, last: Weights | None) -> Zeros | None:
    found: Zeros | None = None
    adapters = [s for name, s in checkpoint.layout.tensors.items() if _STARTS_AT_ZERO.search(name)]
    is_trained = last is not None and not _are_blank(checkpoint, adapters)  # or else it is reset
    for specs in _by_file(checkpoint, is_trained).values():
        for spec in specs:
            windows = [*_windows(spec)]
            if not (empty := [window for window in windows if _is_zero(checkpoint, window)]):
                continue
            is_matrix, is_end = len(spec.shape) > 1, spec is specs[-1] and empty[-1] is windows[-1]
            before = last.layout.tensors.get(spec.name) if last else None
            cause = f"{spec.name!r} has zeros in place of weights"
            if not (last and before and before.shape == spec.shape):
                if is_end or (is_matrix and (len(empty) > 2 or empty == windows)):
                    found = Zeros(cause, False)
            elif any(_had_weights(last, before, spec, window) for window in empty):
                if is_matrix or is_end:
                    return Zeros(cause, True)
                found = Zeros(cause, False)
    return found


def _by_file(checkpoint: Checkpoint, with_adapters: bool) -> dict[str, list[TensorSpec]]:
    """In the order in which they lie."""
    files: dict[str, list[TensorSpec]] = {}
    for name, place in sorted(checkpoint.listing.places.items(), key=lambda pair: pair[1]):
        spec = checkpoint.layout.tensors[name]
        if spec.size_bytes >= LEAST_BYTES and (with_adapters or not _STARTS_AT_ZERO.search(name)):
            files.setdefault(place.file, []).append(spec)
    return files


def _are_blank(checkpoint: Checkpoint, specs: list[TensorSpec]) -> bool:
    return all(_is_zero(checkpoint, w) for s in specs if s.size_bytes for w in _windows(s))


def _windows(spec: TensorSpec) -> Iterator[Block]:
    size = min(WINDOW_BYTES, spec.size_bytes)
    last = spec.size_bytes - size
    for start in (*range(0, last, STRIDE_BYTES), last):
        yield Block(spec.dtype, size, (Span(spec.name, start, size),))


def _is_zero(checkpoint: Checkpoint, window: Block) -> bool:
    return not checkpoint.read(window).any()


def _had_weights(last: Weights, before: TensorSpec, spec: TensorSpec, window: Block) -> bool:
    """The last version may have been cast, so places are scaled."""
    _, start, size = window.spans[0]
    first, end = (
        at * DTYPES[before.dtype].bits // DTYPES[spec.dtype].bits for at in (start, start + size)
    )
    return any(part.any() for part in parts_of(last, spec.name, first, end))
