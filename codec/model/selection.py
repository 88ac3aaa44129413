"""Patterns that choose some of a model's tensors, or some rows of them.

A pattern is a shell pattern on a tensor's whole name. If it ends as `[16:32]`, it takes only
those rows of the first axis, which in a stack of experts are those experts.
"""

import fnmatch
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import cachetools
import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.layout import BLOCK_BYTES, Layout

Only: TypeAlias = tuple[str, ...] | None  # None for the whole model
Rows: TypeAlias = Mapping[str, tuple[range, ...]]  # by tensor, in order; with none, all of it
Needs: TypeAlias = Iterable[tuple[str, range]]  # tensors, each with some blocks that it lies in

_WITH_ROWS = re.compile(r"(.+)\[ *(\d{0,18}) *: *(\d{0,18}) *\]")


def as_patterns(only: str | Iterable[str] | None) -> Only:
    if only is None:
        return None
    patterns = (only,) if isinstance(only, str) else tuple(only)
    if not patterns:
        raise CheckpointError("`only` is empty; leave it out to take every tensor")
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise CheckpointError(f"{pattern!r} matches no tensor, since it is not a string")
    return tuple(map(str.strip, patterns))


def checked_patterns(only: str | Iterable[str] | None, layout: Layout) -> Only:
    """Raises `CheckpointError` unless each matches some tensor."""
    if patterns := as_patterns(only):
        rows_of(patterns, layout)
    return patterns


def is_wanted(name: str, only: Only) -> bool:
    """Whether any of a tensor of that name would be."""
    globs = (_split(pattern)[0] for pattern in only or ())
    return only is None or any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in globs)


@cachetools.cached(
    cachetools.LRUCache(32), lambda patterns, layout: (patterns, layout.hash), threading.Lock()
)
def rows_of(patterns: tuple[str, ...], layout: Layout) -> Rows:
    """In the order of names. Raises `CheckpointError` for a pattern that does not fit."""
    found: dict[str, list[range | None]] = {}
    for pattern in patterns:
        glob, rows = (pattern, None) if pattern in layout.tensors else _split(pattern)
        names = [glob] if glob in layout.tensors else fnmatch.filter(layout.tensors, glob)
        if not names:
            raise CheckpointError(
                f"{pattern!r} matches no tensor of this version. Patterns take * and ?, and must "
                f"match whole names, such as {next(iter(layout.tensors))!r}"
            )
        for name in names:
            found.setdefault(name, []).append(rows and _checked(rows, name, layout, pattern))
    return {name: _joined(found[name], name, layout) for name in sorted(found)}


def bytes_of(layout: Layout, name: str, rows: range | None) -> range:
    size = layout.sizes[name]
    each = size // layout.tensors[name].shape[0] if rows else 0
    return range(rows.start * each, rows.stop * each) if rows else range(size)


def needs_of(layout: Layout, chosen: Rows) -> Iterator[tuple[str, range]]:
    for name, own in chosen.items():
        for rows in own or [None]:
            span = bytes_of(layout, name, rows)
            yield (
                name,
                layout.blocks_of(name)[span.start // BLOCK_BYTES : -(-span.stop // BLOCK_BYTES)],
            )


def mask_of(layout: Layout, needs: Needs) -> NDArray[np.bool_]:
    found = np.zeros(len(layout.blocks), bool)
    for _, blocks in needs:
        found[blocks.start : blocks.stop] = True
    return found


@cachetools.cached(
    cachetools.LRUCache(32), lambda patterns, layout: (patterns, layout.hash), threading.Lock()
)
def blocks_for(patterns: tuple[str, ...], layout: Layout) -> NDArray[np.bool_]:
    """For each block, whether these patterns take any of it. Do not change the result."""
    return mask_of(layout, needs_of(layout, rows_of(patterns, layout)))


def _split(pattern: str) -> tuple[str, slice | None]:
    if match := _WITH_ROWS.fullmatch(pattern):
        return match[1], slice(int(match[2] or 0), int(match[3]) if match[3] else None)
    return pattern, None


def _checked(rows: slice, name: str, layout: Layout, pattern: str) -> range:
    shape = layout.tensors[name].shape
    count = shape[0] if shape else 0
    wanted = range(rows.start, count if rows.stop is None else rows.stop)
    if not wanted or wanted.stop > count or layout.sizes[name] % count:
        raise CheckpointError(f"{pattern!r} takes rows that {name!r}, of shape {[*shape]}, lacks")
    return wanted


def _joined(given: list[range | None], name: str, layout: Layout) -> tuple[range, ...]:
    joined: list[range] = []
    for rows in sorted(filter(None, given), key=lambda rows: rows.start):
        if joined and rows.start <= joined[-1].stop:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, rows.stop))
        else:
            joined.append(rows)
    is_whole = None in given or len(joined[0]) == layout.tensors[name].shape[0]
    return () if is_whole else tuple(joined)
