"""Where blocks lie in a checkpoint's files."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pulsecast.codec.caching import per_object
from pulsecast.codec.files.listing import WeightFiles
from pulsecast.codec.model.layout import Block, Numbers, Span


class Extents(NamedTuple):
    """Stretches of one file, and where each starts and ends in some bytes that are in memory."""

    file: str
    offsets: Sequence[int]
    starts: Sequence[int]
    ends: Sequence[int]

    def views(self, data: memoryview) -> Iterator[memoryview]:
        return map(data.__getitem__, map(slice, self.starts, self.ends))


class Table(NamedTuple):
    """Where the spans of some blocks lie."""

    rows: Numbers  # a span's file, by its place among the headers; its offset; and its size
    bounds: Numbers  # of each block's rows

    @classmethod
    def of(cls, parsed: WeightFiles, blocks: Iterable[Iterable[Span]]) -> "Table":
        numbers = {name: number for number, name in enumerate(parsed.headers)}
        rows, bounds = list[tuple[int, int, int]](), [0]
        for spans in blocks:
            for name, start, size in spans:
                file, offset = parsed.places[name]
                rows.append((numbers[file], offset + start, size))
            bounds.append(len(rows))
        return cls(np.array(rows, np.int64).reshape(-1, 3), np.array(bounds))

    def indices(self, blocks: Numbers) -> Numbers:
        """Of these blocks' rows."""
        counts = self.bounds[blocks + 1] - self.bounds[blocks]
        firsts = np.repeat(self.bounds[blocks] - (counts.cumsum() - counts), counts)
        return firsts + np.arange(len(firsts))  # type: ignore[no-any-return]


def of_block(parsed: WeightFiles, block: Block) -> Iterator[Extents]:
    """Spans that are neighbours on disk are joined. The block may be of another layout."""
    file, offset, start, end = "", 0, 0, 0
    for name, at, size in block.spans:
        place = parsed.places[name]
        if place.file != file or place.offset + at != offset + end - start:
            if file:
                yield Extents(file, [offset], [start], [end])
            file, offset, start = place.file, place.offset + at, end
        end += size
    yield Extents(file, [offset], [start], [end])


def of_rows(parsed: WeightFiles, rows: Numbers) -> Iterator[Extents]:
    """For a table's rows that are end to end in memory. Python runs once for each file."""
    files, offsets, sizes = rows.T
    is_first = np.ones(len(rows), bool)
    is_first[1:] = (files[1:] != files[:-1]) | (offsets[1:] != (offsets + sizes)[:-1])
    ends = sizes.cumsum()
    columns = np.array([offsets[is_first], (ends - sizes)[is_first], ends[np.roll(is_first, -1)]])
    files, names = files[is_first], [*parsed.headers]
    for file in set(files.tolist()):
        yield Extents(names[file], *columns[:, files == file].tolist())


def rows_of(parsed: WeightFiles, blocks: Numbers) -> Numbers:
    table = _table(parsed)
    return table.rows[table.indices(blocks)]


def files_of(parsed: WeightFiles, blocks: Numbers) -> set[str]:
    return {*map([*parsed.headers].__getitem__, np.unique(rows_of(parsed, blocks)[:, 0]))}


@per_object
def _table(parsed: WeightFiles) -> Table:
    return Table.of(parsed, (block.spans for block in parsed.layout.blocks))
