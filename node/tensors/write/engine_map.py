"""An engine's fused and sliced parameters, changed in place. Importing this imports torch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import torch

from pulsecast.codec.model.arrays import Tensor, to_torch
from pulsecast.codec.model.layout import Layout
from pulsecast.node.tensors import checksums
from pulsecast.node.tensors.write.recording import Copy, Recorder
from pulsecast.node.tensors.write.scattering import (
    Delta,
    Reader,
    Scatter,
    Writes,
    by_tensor,
    names_in,
    worth_scattering,
)


class Loader(Protocol):
    """An engine's own way to take (name, tensor) pairs. A partial load has some whole layers."""

    def __call__(self, tensors: Iterable[tuple[str, Any]], is_partial: bool = False) -> None: ...


class Step(NamedTuple):
    """All that one update will do, made ready without touching the model."""

    scatter: Scatter
    sums: dict[Copy, int]  # afterwards, but for the dense
    dense: set[str]  # with too many changes to scatter
    needs_loader: bool


class EngineMap:
    """Where each tensor lies in one engine process. Making one loads a version in full.

    `prepare` may run on another thread while the engine computes; the rest is for the pause.
    """

    def __init__(
        self, model: Any, load: Loader, layout: Layout, names: set[str], read: Reader
    ) -> None:
        self.layout, self._model, self._load, self._names = layout, model, load, names
        with (recorder := Recorder()).watching():
            load(recorder.given(read(names)))
        views, self._layers, unplaced = recorder.findings(model)
        self.whole = set[str]()  # the tensors that stay the loader's
        self.unfilled = recorder.unfilled(model)
        self._place({copy: Tensor(copy.name, view) for copy, view in views.items()})
        self._sums = dict[Copy, int]()
        for spec, data in read(self._copies):
            for copy in self._copies[spec.name]:
                self._sums[copy] = checksums.of_lanes(_part(copy, data))
        self._unplace(unplaced | set(self.differing()))  # the map is tested against the load itself
        self._addresses = self._addresses_now()

    @property
    def is_current(self) -> bool:
        """Whether the model's tensors are still where they were."""
        return self._addresses_now() == self._addresses

    def prepare(self, delta: Delta) -> Step:
        sparse, sums = worth_scattering(delta), dict(self._sums)
        dense = names_in(delta.keys() - sparse.keys()) & self._copies.keys()

        def writes() -> Iterator[tuple[Tensor, Writes]]:
            for name, found in by_tensor(sparse, self._copies.keys() - dense):
                for copy in self._copies[name]:
                    inside, places = copy.source.locate(found.places)
                    if len(places):
                        own = Writes(places, found.values[inside], found.olds[inside])
                        sums[copy] = checksums.after(sums[copy], *own)
                        yield self._tensors[copy], own

        return Step(Scatter(writes()), sums, dense, not self.whole.isdisjoint(names_in(delta)))

    def write(self, step: Step, read: Reader) -> bool:
        """Returns False, part of the way through, unless the model had the old values."""
        self._sums = step.sums
        if not step.scatter.write():
            return False
        for spec, data in read(step.dense):
            for copy in self._copies[spec.name]:
                part = _part(copy, data)
                self._sums[copy] = checksums.of_lanes(part)
                self._tensors[copy].array.copy_(torch.from_numpy(part))
        if step.needs_loader:
            self._load(as_torch(read, self.whole), is_partial=self.whole != self._names)
        return True

    def write_all(self, read: Reader) -> None:
        """Write every tensor, each by the route that its changes take."""
        self.write(Step(Scatter(()), self._sums, set(self._copies), bool(self.whole)), read)

    def differing(self) -> list[str]:
        """The placed tensors that are not what was last written."""
        return sorted({copy.name for copy in checksums.differing(self._tensors, self._sums)})

    def leave_to_the_loader(self, modules: Iterable[str] | None = None) -> None:
        """The tensors of these modules, or all."""
        layers = [self._names] if modules is None else (self._layers.get(m, ()) for m in modules)
        self._unplace(set[str]().union(*layers))

    def _unplace(self, names: set[str]) -> None:
        """A loader takes a layer all at once."""
        self.whole = _with_their_layers(self.whole | names, self._layers.values(), self._names)
        self._place({copy: t for copy, t in self._tensors.items() if copy.name not in self.whole})

    def _place(self, tensors: dict[Copy, Tensor]) -> None:
        self._tensors = tensors
        self._copies: dict[str, list[Copy]] = defaultdict(list)
        for copy in tensors:
            self._copies[copy.name].append(copy)

    def _addresses_now(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self._model.parameters()]


def as_torch(read: Reader, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
    return ((spec.name, to_torch(spec, data)) for spec, data in read(names))


def _part(copy: Copy, data: Any) -> Any:
    return copy.source.read(data.view(f"i{copy.lane_bytes}"))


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
