"""Where blocks lie in a checkpoint's files."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pulsecast.codec.caching import per_object
from pulsecast.codec.files.listing import WeightFiles
from pulsecast.codec.model.layout import Block, Numbers


class Extent(NamedTuple):
    """A stretch of one file, and which part it is of a block, or of some blocks end to end."""

    file: str
    offset: int
    part: slice


def of_block(parsed: WeightFiles, block: Block) -> Iterator[Extent]:
    """Spans that are neighbours on disk are joined. The block may be of another layout."""
    file, offset, start, end = "", 0, 0, 0
    for name, at, size in block.spans:
        place = parsed.places[name]
        if place.file != file or place.offset + at != offset + end - start:
            if file:
                yield Extent(file, offset, slice(start, end))
            file, offset, start = place.file, place.offset + at, end
        end += size
    yield Extent(file, offset, slice(start, end))


def of_run(parsed: WeightFiles, blocks: Numbers) -> Iterator[Extent]:
    """Blocks that are neighbours on disk are joined too, so a run usually has only a few."""
    files, offsets, sizes = _rows(parsed, blocks).T
    is_first = np.append(True, (np.diff(files) != 0) | (np.diff(offsets) != sizes[:-1]))
    starts = (sizes.cumsum() - sizes)[is_first].tolist()
    parts = map(slice, starts, [*starts[1:], int(sizes.sum())])
    names = map(_table(parsed).names.__getitem__, files[is_first].tolist())
    return map(Extent, names, offsets[is_first].tolist(), parts)


def files_of(parsed: WeightFiles, blocks: Numbers) -> set[str]:
    return {*map(_table(parsed).names.__getitem__, np.unique(_rows(parsed, blocks)[:, 0]))}


class _Table(NamedTuple):
    names: list[str]
    rows: Numbers  # each extent's file, offset and size
    bounds: Numbers  # of each block's rows


@per_object
def _table(parsed: WeightFiles) -> _Table:
    numbers = {name: number for number, name in enumerate(parsed.headers)}
    rows, bounds = list[tuple[int, int, int]](), [0]
    for block in parsed.layout.blocks:
        for file, offset, part in of_block(parsed, block):
            rows.append((numbers[file], offset, part.stop - part.start))
        bounds.append(len(rows))
    return _Table([*numbers], np.array(rows, np.int64).reshape(-1, 3), np.array(bounds))


def _rows(parsed: WeightFiles, blocks: Numbers) -> Numbers:
    _, rows, bounds = _table(parsed)
    counts = bounds[blocks + 1] - bounds[blocks]
    firsts = np.repeat(bounds[blocks] - (counts.cumsum() - counts), counts)
    indices: Numbers = firsts + np.arange(len(firsts))
    return rows[indices]
