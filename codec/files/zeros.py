"""Telling a file that was given its size in zeros, and is not filled yet, from zero weights."""

import re
from collections.abc import Iterator
from itertools import filterfalse
from typing import NamedTuple

import numpy as np

from pulsecast.codec.caching import per_object
from pulsecast.codec.errors import DamagedBlockError
from pulsecast.codec.files import extents
from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.codec.files.listing import WeightFiles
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


class _Survey(NamedTuple):
    """Where to look in files that have certain headers."""

    files: dict[str, list[TensorSpec]]  # in the order in which they lie, and without adapters
    adapters: list[TensorSpec]
    specs: list[TensorSpec]  # all that are looked at, in that order
    ends: tuple[set[str], set[str]]  # the last of each file: without adapters, and with them
    starts: extents.Table  # for each of the `specs`, the first bytes of each of its windows


def find(checkpoint: Checkpoint, last: Weights | None) -> Zeros | None:
    """The surest sign of a part that is still to be written. `last` is the version before."""
    survey = _survey(checkpoint.listing.weight_files)
    for file, specs in survey.files.items():
        if len(specs) > 1 and _are_blank(checkpoint, specs):
            return Zeros(f"{file} has only zeros for weights", True)
    starts = checkpoint.read_rows(survey.starts.rows).reshape(-1, LEAST_BYTES)
    owners = survey.starts.bounds.searchsorted(np.flatnonzero(~starts.any(1)), "right") - 1
    specs = [survey.specs[owner] for owner in np.unique(owners)]
    try:
        return _suspect(checkpoint, survey, specs, last)
    except DamagedBlockError:  # the last version's, so it has nothing to say
        return _suspect(checkpoint, survey, specs, None)


def _suspect(
    checkpoint: Checkpoint, survey: _Survey, specs: list[TensorSpec], last: Weights | None
) -> Zeros | None:
    """`specs` are those in which some window begins with zeros."""
    found: Zeros | None = None
    is_trained = last is not None and not _are_blank(checkpoint, survey.adapters)  # or it is reset
    for spec in specs:
        windows = [*_windows(spec)] if is_trained or not _STARTS_AT_ZERO.search(spec.name) else []
        if not (empty := [window for window in windows if _is_zero(checkpoint, window)]):
            continue
        is_matrix = len(spec.shape) > 1
        is_end = spec.name in survey.ends[is_trained] and empty[-1] is windows[-1]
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


@per_object
def _survey(parsed: WeightFiles) -> _Survey:
    tensors, places = parsed.layout.tensors, parsed.places
    specs = [tensors[name] for name in sorted(places, key=places.__getitem__)]
    adapters = [spec for spec in specs if _STARTS_AT_ZERO.search(spec.name)]
    specs = [spec for spec in specs if spec.size_bytes >= LEAST_BYTES]
    files: dict[str, list[TensorSpec]] = {}
    for spec in filterfalse({*adapters}.__contains__, specs):
        files.setdefault(places[spec.name].file, []).append(spec)
    lasts = {places[spec.name].file: spec.name for spec in specs}
    ends = {own[-1].name for own in files.values()}, {*lasts.values()}
    starts = ((w.spans[0]._replace(size_bytes=LEAST_BYTES) for w in _windows(s)) for s in specs)
    return _Survey(files, adapters, specs, ends, extents.Table.of(parsed, starts))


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
