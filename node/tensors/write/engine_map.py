"""The placement map of an engine, learned from its own loader. Importing this imports torch."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from pulsecast.codec.model.arrays import Tensor, to_torch
from pulsecast.node.tensors.write.parts import Part, Parts
from pulsecast.node.tensors.write.placement import Mask, Placement, Source
from pulsecast.node.tensors.write.recording import LoadRecorder


class Loader(Protocol):
    """An engine's own way to take (name, tensor) pairs. A partial load has some whole layers."""

    def __call__(self, tensors: Iterable[tuple[str, Any]], is_partial: bool = False) -> None: ...


class LearnedPlacement(Placement):
    """Making one loads a version in full. What has no place goes through the loader."""

    def __init__(self, model: Any, load: Loader, version: Source) -> None:
        layout, self._load = version.listing.layout, load
        self._names = layout.tensors.keys() - version.listing.side_tensors
        with (recorder := LoadRecorder()).watching():
            load(recorder.given(version.tensors(self._names)))
        views, self._layers, unplaced = recorder.findings(model)
        self.unplaced = set[str]()  # the tensors that stay the loader's
        self.unfilled = recorder.unfilled(model)  # the model's parameters that no tensor fills
        self._views = views  # whose memory the parts point to
        parts = (
            Part.of(layout, c.name, c.source, Tensor(c.name, view)) for c, view in views.items()
        )
        super().__init__(layout, parts, lambda: [each.data_ptr() for each in model.parameters()])
        self._unplace(unplaced | self.differing(version))  # which tests it against the load itself

    def leave_to_the_loader(self, modules: Iterable[str] | None = None) -> None:
        """The tensors of these modules, or all."""
        layers = [self._names] if modules is None else (self._layers.get(m, ()) for m in modules)
        self._unplace(set[str]().union(*layers))

    def _load_the_rest(self, version: Source, blocks: Mask) -> None:
        if blocks[self._unplaced_blocks].any():
            pairs = ((s.name, to_torch(s, data)) for s, data in version.tensors(self.unplaced))
            self._load(pairs, is_partial=self.unplaced != self._names)

    def _unplace(self, names: set[str]) -> None:
        """A loader takes a layer all at once."""
        self.unplaced = _with_their_layers(
            self.unplaced | names, self._layers.values(), self._names
        )
        kept = (part for part in self._parts.all if part.name not in self.unplaced)
        self._parts, self._ready = Parts(self.layout, kept), []
        blocks = {index for name in self.unplaced for index in self.layout.blocks_of(name)}
        self._unplaced_blocks = np.array([*blocks], np.int64)


def _with_their_layers(
    found: set[str], layers: Iterable[set[str]], names: Iterable[str]
) -> set[str]:
    """With all that share a layer with them, in the engine or in the checkpoint, as scales do."""
    siblings = defaultdict(set)
    for name in names:
        siblings[name.rpartition(".")[0]].add(name)
    groups = [*layers, *siblings.values()]
    while touched := [group for group in groups if not group.isdisjoint(found) and group - found]:
        found = found.union(*touched)
    return found
