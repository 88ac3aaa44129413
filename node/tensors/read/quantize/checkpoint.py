"""A checkpoint as if it had been saved quantised, worked out block by block as it is read."""

import math
from collections.abc import Iterator

import numpy as np

from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.arrays import Tensor, to_torch
from pulsecast.codec.model.layout import BLOCK_BYTES, Block, Span
from pulsecast.codec.model.table import Bytes, Weights
from pulsecast.node.tensors.read.quantize.recipe import Patch, Recipe
from pulsecast.node.tensors.read.quantize.schemes import Recipes


class QuantizedCheckpoint:
    """Any thread may read it. Raises `CheckpointError` for a weight that cannot be quantised."""

    def __init__(self, source: Weights, listing: Listing, recipes: Recipes) -> None:
        """`source` must read any span of a tensor, as checkpoints do."""
        self._source, self.listing = source, recipes.listing(listing)
        self.layout, self._peaks = self.listing.layout, dict[tuple[str, ...], float]()
        found = filter(None, map(recipes.of, listing.main_tensors.values()))
        self.recipes = {recipe.spec.name: recipe for recipe in found}
        self._makers = {
            output.spec.name: (recipe, number)
            for recipe in self.recipes.values()
            for number, output in enumerate(recipe.outputs)
        }

    def read(self, block: Block) -> Bytes:
        parts = [self._read(block.dtype, span) for span in block.spans]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _read(self, dtype: str, span: Span) -> Bytes:
        if span.name not in self._makers:
            return self._source.read(Block(dtype, span.size_bytes, (span,)))
        recipe, number = self._makers[span.name]
        spec, (height, _) = recipe.outputs[number]
        first, last, row_bytes = 0, 1, spec.size_bytes
        if len(spec.shape) == 2:
            row_bytes //= spec.shape[0]
            first, last = span.start // row_bytes, math.ceil(sum(span[1:]) / row_bytes)
        else:  # it is the same whichever rows it is made from
            height = 1
        peak, skipped = self._peak(recipe), span.start - first * row_bytes
        top, parts = first * height - first * height % recipe.cell[0], []
        for band in self._bands(recipe, top, last * height):
            parts.append(
                Tensor("", recipe.quantize(band, peak, with_codes=not number)[number]).data
            )
        skipped += (first - top // height) * row_bytes
        return np.concatenate(parts)[skipped : skipped + span.size_bytes]

    def _bands(self, recipe: Recipe, top: int, bottom: int) -> Iterator[Patch]:
        """These rows, and the rest of the last one's cells."""
        (name, dtype, (rows, columns)), height = recipe.spec, recipe.cell[0]
        row_bytes, bottom = recipe.spec.size_bytes // rows, min(bottom + -bottom % height, rows)
        step = max(BLOCK_BYTES // row_bytes // height, 1) * height
        for start in range(top, bottom, step):
            count = min(step, bottom - start)
            span = Span(name, start * row_bytes, count * row_bytes)
            data = self._source.read(Block(dtype, span.size_bytes, (span,)))
            values = to_torch(recipe.spec._replace(shape=(count, columns)), data)
            yield Patch(recipe.box._replace(top=start, bottom=start + count), values)

    def _peak(self, recipe: Recipe) -> float:
        if recipe.family not in self._peaks:
            family = filter(None, map(self.recipes.get, recipe.family))
            peaks = (
                one.peak(band) for one in family for band in self._bands(one, 0, one.box.bottom)
            )
            self._peaks[recipe.family] = max(peaks, default=0.0)
        return self._peaks[recipe.family]
