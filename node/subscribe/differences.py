"""The way between two versions, tensor by tensor, for engines that can set single weights."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.model import selection
from pulsecast.codec.model.arrays import to_numpy
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.selection import Only
from pulsecast.codec.patch.change_log import Delta
from pulsecast.node.store.local import LocalVersion


def listed_changes(
    local: LocalVersion, delta: Delta, only: Only
) -> Iterator[tuple[str, NDArray[np.int64], NDArray[Any]]]:
    """(name, flat indices, new values). It reads a block only if its changes are not at hand."""
    layout, chosen = local.layout, only and selection.rows_of(only, local.layout)
    wanted = selection.blocks_for(only, layout) if only else np.ones(len(layout.blocks), bool)
    if local.lacks(wanted):
        local.require(selection.needs_of(layout, chosen or dict.fromkeys(layout.tensors, ())))
    steps = defaultdict[int, list[tuple[NDArray[Any], NDArray[Any]]]](list)
    for changes in delta.steps:
        bounds = changes.bounds.tolist()
        for entry, index in enumerate(changes.blocks.tolist()):
            own = slice(bounds[entry], bounds[entry + 1])
            steps[index].append((changes.positions[own], changes.values[own]))
    for index in sorted({*steps, *delta.whole.nonzero()[0].tolist()}):
        if not wanted[index]:
            continue
        block, first = local.layout.blocks[index], 0
        width = max(DTYPES[block.dtype].bits // 8, 1)
        if delta.whole[index]:
            values = local.fetch(block).view(f"u{width}")
            positions = np.arange(len(values))
        else:
            positions, values = (
                np.concatenate(each[::-1]) for each in zip(*steps[index], strict=True)
            )
            positions = positions.astype(np.int64)
            if width > values.itemsize:  # only half of a weight may be listed
                positions = np.unique(positions // 2)
                values = local.fetch(block).view(f"u{width}")[positions]
            elif len(steps[index]) > 1:
                positions, latest = np.unique(positions, return_index=True)
                values = values[latest]
        for name, start, size in block.spans:
            for rows in (chosen[name] or [None] if name in chosen else ()) if chosen else [None]:
                span = selection.bytes_of(layout, name, rows)
                ends = max(span.start - start, 0), min(span.stop - start, size)
                own = slice(*positions.searchsorted([first + end // width for end in ends]))
                if own.stop > own.start:
                    spec = layout.tensors[name]._replace(shape=(-1,))
                    found = to_numpy(spec, values[own].view(np.uint8))
                    yield name, positions[own] + (start // width - first), found
            first += size // width
