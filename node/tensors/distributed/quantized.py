"""Quantising a rank's shards where they lie.

Where a cell spans shards, the ranks that touch it tell each other their peaks in it. Where a packed
word does, its owner is sent the few columns that it lacks. No other weight leaves its rank.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
import torch

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.arrays import Tensor
from pulsecast.codec.model.layout import Layout
from pulsecast.node.tensors.distributed.chunks import Chunk, tile
from pulsecast.node.tensors.distributed.ranks import LostRankError, Ranks
from pulsecast.node.tensors.distributed.shards import Holding, Key, Part, Shards
from pulsecast.node.tensors.read.quantize.recipe import Box, Output, Patch, Recipe, values_of
from pulsecast.node.tensors.read.quantize.schemes import Recipes

_Holders: TypeAlias = tuple[tuple[Chunk, tuple[int, ...]], ...]  # each chunk, and who has it


class _Route(NamedTuple):
    """What one chunk needs of another: peaks in a box of cells, or else a box of weights."""

    rank: int  # at the other end
    own: Chunk
    box: Box
    is_tail: bool


def quantized_holdings(holdings: Iterable[Holding], recipes: Recipes) -> list[Holding]:
    """What a rank holds of the published tensors."""
    found = []
    for holding in holdings:
        dtype = holding.dtypes[0]
        if not (recipe := recipes.of(holding.spec._replace(dtype=dtype))):
            found.append(msgspec.structs.replace(holding, dtypes=(dtype, dtype)))
        for output in recipe.outputs if recipe else ():
            owned = (_owned(output, chunk) for chunk in holding.chunks)
            chunks, dtypes = tuple(c for c in owned if c.volume), (output.spec.dtype,) * 2
            found.append(
                msgspec.structs.replace(holding, spec=output.spec, dtypes=dtypes, chunks=chunks)
            )
    return found


class ShardQuantizer:
    """One rank's part in quantising, for as long as every rank holds the same shards."""

    def __init__(
        self, ranks: Ranks, holdings: Sequence[Sequence[Holding]], recipes: Recipes
    ) -> None:
        self._ranks, self._recipes = ranks, dict[str, Recipe]()
        holders = defaultdict[str, dict[Chunk, list[int]]](lambda: defaultdict(list))
        for rank, held in enumerate(holdings):
            for holding in held:
                if recipe := recipes.of(holding.spec._replace(dtype=holding.dtypes[0])):
                    self._recipes[recipe.spec.name] = recipe
                    for chunk in dict.fromkeys(holding.chunks):
                        holders[recipe.spec.name][chunk].append(rank)
        families = dict.fromkeys(r.family for r in self._recipes.values() if r.family)
        self._families = {family: number for number, family in enumerate(families)}
        self._sent, self._coming = dict[str, list[_Route]](), dict[str, list[_Route]]()
        routes = functools.cache(self._routes)  # a model has few kinds
        for name, chunks in holders.items():
            recipe, placed = self._recipes[name], tuple((c, (*r,)) for c, r in chunks.items())
            if (found := routes(placed, recipe.cell, recipe.word)) is None:
                raise CheckpointError(
                    f"the parts of tensor {name!r} overlap, or leave some of it out"
                )
            self._sent[name], self._coming[name] = found

    def begin(self, shards: Shards) -> None:
        """A collective, before each version's tensors are asked for."""
        self._others = defaultdict[tuple[Key, bool], list[Patch]](list)
        try:
            outgoing, peaks = self._measure(shards)
        except Exception as error:  # the others may be in a gather
            raise LostRankError(f"cannot find the scales: {error!r}") from error
        self._peaks = self._ranks.maximum(peaks) if len(peaks) else peaks
        came = [np.frombuffer(data, np.float32) for data in self._ranks.exchange(outgoing)]
        for name, routes in self._coming.items():
            for rank, chunk, box, is_tail in routes:
                values, came[rank] = np.split(came[rank], [box.sizes[0] * box.sizes[1]])
                patch = Patch(box, torch.tensor(values, device="cpu").view(box.sizes))
                self._others[(name, chunk), is_tail].append(patch)

    def unquantized(self, layout: Layout) -> Layout:
        """What this layout would have been."""
        recipes = [r for r in self._recipes.values() if r.outputs[0].spec.name in layout.tensors]
        made = {output.spec.name for recipe in recipes for output in recipe.outputs}
        others = (spec for name, spec in layout.tensors.items() if name not in made)
        return Layout([*others, *(recipe.spec for recipe in recipes)])

    def published(self, key: Key, tensor: Tensor) -> list[Part]:
        """What a part becomes."""
        if not (recipe := self._recipes.get(key[0])):
            return [(key, tensor)]
        peak = float(self._peaks[self._families[recipe.family]]) if recipe.family else 0.0
        others, tails = (self._others.pop((key, is_tail), ()) for is_tail in (False, True))
        found = recipe.quantize(_patch(key[1], tensor), peak, others, tails)
        return [(k, Tensor(k[0], v)) for k, v in zip(self.keys_of(key), found, strict=True)]

    def keys_of(self, key: Key) -> list[Key]:
        recipe = self._recipes.get(key[0])
        return [(o.spec.name, _owned(o, key[1])) for o in recipe.outputs] if recipe else [key]

    def _measure(self, shards: Shards) -> tuple[list[bytes], Any]:
        """What goes to each rank, and this rank's peak in each family."""
        outgoing: list[list[Any]] = [[] for _ in range(self._ranks.count)]
        peaks = np.zeros(len(self._families), np.float64)

        def note(recipe: Recipe | None, chunk: Chunk, tensor: Tensor) -> None:
            if recipe and recipe.family:
                with contextlib.suppress(CheckpointError):  # quantising it will say what is wrong
                    number = self._families[recipe.family]
                    peaks[number] = max(peaks[number], recipe.peak(_patch(chunk, tensor)))

        for name, array in shards.gathered() if self._families else ():
            note(self._recipes.get(name), Chunk.whole_of(array.shape), Tensor(name, array))
        for name, chunk in shards.parts:
            if (recipe := self._recipes.get(name)) and recipe.family:
                note(recipe, chunk, shards.read((name, chunk)))
        for name, routes in self._sent.items():
            recipe, parts, made = self._recipes[name], dict[Chunk, Patch](), dict[Any, Any]()
            for rank, chunk, box, is_tail in routes:
                part = parts[chunk] = parts.get(chunk) or _patch(chunk, shards.read((name, chunk)))
                if (key := (chunk, box, is_tail)) not in made:
                    own = box if is_tail else box.scaled(*recipe.cell) & part.box
                    values = part.values[own.within(part.box)]
                    values = values if is_tail else recipe.peaks(Patch(own, values))
                    made[key] = values.to(torch.float32, copy=True).flatten()
                outgoing[rank].append(made[key])
        return [_joined(values) for values in outgoing], peaks

    def _routes(
        self, placed: _Holders, cell: tuple[int, int], word: int
    ) -> tuple[list[_Route], list[_Route]] | None:
        """Those from this rank and those to it, in an order that both ends of each agree on."""
        if not tile([chunk for chunk, _ in placed]):
            return None
        me, boxes = self._ranks.rank, [Box.at(*chunk[1:]) for chunk, _ in placed]
        cells, pairs = np.array([box.touched(*cell) for box in boxes]), set()
        for own in (number for number, (_, holders) in enumerate(placed) if me in holders):
            meets = (cells[:, 0::2] < cells[own, 1::2]) & (cells[own, 0::2] < cells[:, 1::2])
            for other in set(np.flatnonzero(meets.all(axis=1)).tolist()) - {own}:
                pairs |= {(own, other), (other, own)}
        sent, coming = [], []
        for source, target in sorted(pairs):
            (chunk, senders), (theirs, receivers) = placed[source], placed[target]
            shared = boxes[source].touched(*cell) & boxes[target].touched(*cell)
            tail = boxes[source] & boxes[target].owned(1, word).scaled(1, word)
            for box, is_tail in [(shared, False), *[(tail, True)] * all(tail.sizes)]:
                for number, receiver in enumerate(receivers):
                    sender = senders[number % len(senders)]
                    sent += [_Route(receiver, chunk, box, is_tail)] * (sender == me)
                    coming += [_Route(sender, theirs, box, is_tail)] * (receiver == me)
        return sent, coming


def _owned(output: Output, chunk: Chunk) -> Chunk:
    box, shape = Box.at(*chunk[1:]).owned(*output.unit), output.spec.shape
    if len(shape) == 2:
        return Chunk(shape, (box.top, box.left), box.sizes)
    return Chunk(shape, (0,), shape if all(box.sizes) else (0,))


def _patch(chunk: Chunk, tensor: Tensor) -> Patch:
    return Patch(Box.at(*chunk[1:]), values_of(tensor))


def _joined(values: list[Any]) -> bytes:
    """With one copy from the device."""
    if not values:
        return b""
    return bytes(torch.cat([each.to(values[0].device) for each in values]).cpu().numpy().tobytes())
