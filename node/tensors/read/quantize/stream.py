"""Quantising whole tensors as they come."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.arrays import Tensor
from pulsecast.codec.model.layout import TensorSpec
from pulsecast.node.tensors.read.casting import Cast
from pulsecast.node.tensors.read.quantize.recipe import Patch, Recipe, values_of
from pulsecast.node.tensors.read.quantize.schemes import Recipes

_Waiting: TypeAlias = list[tuple[Recipe, Patch]]


class QuantizedStream:
    """One version's tensors. A weight whose scale needs its siblings waits for them, as a copy."""

    def __init__(self) -> None:
        self.specs: dict[str, TensorSpec] = {}  # as they would have been published
        self._waiting = defaultdict[tuple[str, ...], _Waiting](list)

    def through(
        self, tensors: Iterable[Tensor], cast: Cast | None, recipes: Recipes
    ) -> Iterator[tuple[Tensor, Cast | None]]:
        """What is published in their place, each with the cast that it still needs."""
        for tensor in tensors:
            spec = cast.spec(tensor.spec, is_quantised=False) if cast else tensor.spec
            if spec.name in self.specs:
                raise CheckpointError(f"tensor {spec.name!r} was handed over twice")
            self.specs[spec.name] = spec
            if not (recipe := recipes.of(spec)):
                yield tensor, cast and cast.without_scales()
                continue
            values, family = values_of(tensor), recipe.family
            is_last = all(name in self.specs or not recipes.may_come(name) for name in family)
            part = Patch(recipe.box, values if is_last else values.clone())
            self._waiting[family].append((recipe, part))
            if is_last:
                yield from _quantized(self._waiting.pop(family))

    def rest(self) -> Iterator[tuple[Tensor, Cast | None]]:
        """Those whose siblings never came."""
        while self._waiting:
            yield from _quantized(self._waiting.popitem()[1])


def _quantized(family: _Waiting) -> Iterator[tuple[Tensor, None]]:
    peak = max((recipe.peak(part) for recipe, part in family if recipe.family), default=0.0)
    for recipe, part in family:
        for output, values in zip(recipe.outputs, recipe.quantize(part, peak), strict=True):
            yield Tensor(output.spec.name, values), None
