"""Learning where an engine's loader puts each tensor. Importing this imports torch.

One load of stand-ins is recorded. Layers that it only copies are then known. Of those that it works
on, one of each shape is probed. The rest stay the loader's, each for a reason.
"""

import contextlib
import dataclasses
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from operator import attrgetter
from typing import Any, TypeAlias

import torch

from pulsecast.codec.errors import CodecError
from pulsecast.codec.model.arrays import Tensor, to_torch
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.node.errors import NodeError
from pulsecast.node.tensors import checksums
from pulsecast.node.tensors.write import probing
from pulsecast.node.tensors.write.orders import Order
from pulsecast.node.tensors.write.parts import Part
from pulsecast.node.tensors.write.recording import LoadRecorder, tensors_of
from pulsecast.node.tensors.write.stand_ins import Pairs, StandIns

NOISE_VALUES = 1_000_003  # after which it repeats; a prime

TRANSFORMED = "its values are transformed"
OUT_OF_REACH = "the engine keeps it out of reach"
IRREGULAR = "its order would take too much memory"
UNLIKE = "it is loaded otherwise than the first layer of its shape"
UNSEEN = "it is loaded by code that cannot be followed"

Loader: TypeAlias = Callable[[Pairs], object]

log = logging.getLogger("pulsecast")


class RefusedError(Exception):
    """A loader has raised, and may have been given something that it does not take."""


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """Around a call of a loader."""
    try:
        yield
    except (CodecError, NodeError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise RefusedError(repr(error)) from error


def memory_of(model: Any, holder: str) -> Any:
    """All of the storage of the tensor at that path, as bytes."""
    tensor = attrgetter(holder)(model)
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


@dataclasses.dataclass
class Lesson:
    """What is known of a loader."""

    layers: dict[str, set[str]]  # the tensors that go into each module
    unfilled: list[str]  # the parameters that no tensor fills
    groups: list[set[str]] = dataclasses.field(default_factory=list)  # it takes each all at once
    parts: dict[str, list[Part]] = dataclasses.field(default_factory=dict)  # by holder
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)  # why a tensor has no parts
    repacked: set[str] = dataclasses.field(default_factory=set)
    settings: dict[str, bytes] = dataclasses.field(default_factory=dict)  # which may steer it


class Learner:
    """Making one loads the model several times, and leaves made-up weights in it."""

    def __init__(self, model: Any, load: Loader, stand_ins: StandIns) -> None:
        self._model, self._load, self._stand_ins = model, load, stand_ins
        self._specs, self._wants_all = stand_ins.layout.tensors, False
        self._room = stand_ins.tuning.order_bytes
        self._adopted: list[tuple[set[str], list[str], list[str]]] = []  # whose holders are alike
        recorder, lanes = LoadRecorder(), lambda name: DTYPES[self._specs[name].dtype].lane_bytes
        with recorder.watching():
            load(recorder.given(stand_ins.pairs(), lanes))
        self._found = found = recorder.findings(model)
        self.lesson = lesson = Lesson(found.layers, found.unfilled)
        unseen = stand_ins.names.keys() - found.seen
        if unseen and (filled := self._filled_by(unseen)):
            lesson.unfilled = [name for name in found.unfilled if name not in filled]
            lesson.reasons = dict.fromkeys(unseen, UNSEEN)
        siblings = defaultdict[str, set[str]](set)  # a layer of the checkpoint, with its scales
        for name in stand_ins.names:
            siblings[name.rpartition(".")[0]].add(name)
        used = found.seen | lesson.reasons.keys()
        own = (group for group in siblings.values() if not group.isdisjoint(used))
        lesson.groups = _merged([*filter(None, found.layers.values()), *own])
        self._learn_all()
        steering = unseen | (found.worked_on if lesson.repacked else set())
        settings = stand_ins.settings
        lesson.settings = {name: settings[name].tobytes() for name in steering & settings.keys()}

    def _learn_all(self) -> None:
        found, holders = self._found, defaultdict[str, set[str]](set)
        for holder, held in found.names.items():
            holders[min(held)].add(holder)
        probed: dict[object, tuple[list[str], list[str], Mapping[str, list[Part]] | str]] = {}
        for group in self.lesson.groups:
            own = sorted(chain.from_iterable(holders[name] for name in group))
            names = sorted(n for n in group & found.seen if n not in self._stand_ins.settings)
            if not group.isdisjoint(self.lesson.reasons):
                self.lesson.reasons |= dict.fromkeys(group, UNSEEN)
            elif not group.isdisjoint(found.escaped):
                self.lesson.reasons |= dict.fromkeys(group, OUT_OF_REACH)
            elif group.isdisjoint(found.worked_on):
                for holder in own:
                    for name, width, source, target in found.copies[holder]:
                        order = Order.of_strides(target.sizes, target.strides)
                        part = Part(name, source, width, order, target.offset)
                        self.lesson.parts.setdefault(holder, []).append(part)
            else:
                if (shape := self._shape_of(names, own)) not in probed:
                    probed[shape] = names, own, self._probe(group, names, own)
                self._adopt(group, names, own, *probed[shape])
        if self._adopted:
            self._test_adopted()

    def _shape_of(self, names: list[str], holders: list[str]) -> object:
        found = self._found
        specs = ((probing.kind_of(n), self._specs[n][1:], n in found.lent) for n in names)
        places = (
            (probing.kind_of(h), len(memory_of(self._model, h)), h in found.returned)
            for h in holders
        )
        return (*specs, *places)

    def _adopt(
        self,
        group: set[str],
        names: list[str],
        holders: list[str],
        their_names: list[str],
        their_holders: list[str],
        parts: Mapping[str, list[Part]] | str,
    ) -> None:
        """What was learned of a layer of the same shape."""
        if isinstance(parts, str):
            self.lesson.reasons |= dict.fromkeys(group, parts)
            return
        ours = dict(zip(their_names, names, strict=True))
        for holder, theirs in zip(holders, their_holders, strict=True):
            if own := parts.get(theirs):
                self.lesson.parts[holder] = [part._replace(name=ours[part.name]) for part in own]
        self.lesson.repacked |= group
        if holders != their_holders:
            self._adopted.append((group, holders, their_holders))

    def _test_adopted(self) -> None:
        """The same noise must leave the same in both. A version's layer may be all zeros."""
        noisy, lesson = self.lesson.repacked, self.lesson
        try:
            with refusals():
                self._load(self._stand_ins.pairs(_noise, noisy))
            sums = self._sums(chain.from_iterable(own + theirs for _, own, theirs in self._adopted))
        except RefusedError:
            self._load(self._stand_ins.pairs())
            sums = None
        for group, own, theirs in self._adopted:
            if not sums or [*map(sums.get, own)] != [*map(sums.get, theirs)]:
                lesson.reasons |= dict.fromkeys(group, UNLIKE)

    def _probe(
        self, group: set[str], names: list[str], holders: list[str]
    ) -> Mapping[str, list[Part]] | str:
        """The parts in each holder, or why there are none."""
        found, spelled = self._found, {name for name in names if self._specs[name].size_bytes}
        lent = spelled & found.lent
        if not (spelled and holders) or (lent and found.returned.isdisjoint(holders)):
            return OUT_OF_REACH if lent or not holders else TRANSFORMED
        sizes = [len(memory_of(self._model, holder)) for holder in holders]

        def show(contents: probing.Contents) -> dict[str, Any]:
            given = self._stand_ins.tensors(self._stand_ins.names if self._wants_all else group)
            with refusals():
                self._load(
                    (s.name, to_torch(s, contents(s) if s.name in spelled else d)) for s, d in given
                )
            memory = {holder: memory_of(self._model, holder) for holder in holders}
            if [*map(len, memory.values())] != sizes:
                raise probing.NotMovedError
            return memory

        try:
            parts = probing.probe([*map(self._specs.__getitem__, sorted(spelled))], show)
        except probing.NotMovedError:
            return TRANSFORMED
        except RefusedError as error:  # it wants every tensor, or likelier values
            log.debug("the loader has refused a probe of %r: %s", names[0], error)
            self._load(self._stand_ins.pairs())  # to finish whatever it has begun
            if self._wants_all:
                return TRANSFORMED
            self._wants_all = True
            result = self._probe(group, names, holders)
            self._wants_all = not isinstance(result, str)
            return result
        # Code that cannot be followed is taken to keep no copy only if it gives the tensor back.
        if lent - {part.name for holder in found.returned & parts.keys() for part in parts[holder]}:
            return OUT_OF_REACH
        orders = {part.order for own in parts.values() for part in own if part.order}
        if (size_bytes := sum(order.size_bytes for order in orders)) > self._room:
            return IRREGULAR
        self._room -= size_bytes
        return parts

    def _filled_by(self, unseen: set[str]) -> set[str]:
        """What follows these tensors though nothing was seen to read them, as on another thread."""
        holders = [holder for _, holder, _ in tensors_of(self._model)]
        before = self._sums(holders)
        self._load(self._stand_ins.pairs(_other, unseen))
        if not (moved := {h for h, found in self._sums(holders).items() if found != before.get(h)}):
            return moved
        self._load(self._stand_ins.pairs())  # scratch memory does not come back
        return {
            holder for holder, found in self._sums(moved).items() if found == before.get(holder)
        }

    def _sums(self, holders: Iterable[str]) -> dict[str, int]:
        """Of those that the model still has."""
        there = {holder for _, holder, _ in tensors_of(self._model)}.intersection(holders)
        return checksums.of_tensors({h: Tensor(h, memory_of(self._model, h)) for h in there})


def _other(_: str, sample: Any) -> Any:
    if sample.is_floating_point() and sample.itemsize > 1:
        return sample * 0.75 + 0.125
    return (sample.view(torch.uint8) ^ 1).view(sample.dtype)


def _noise(_: str, sample: Any) -> Any:
    shape, generator = (NOISE_VALUES * sample.itemsize,), torch.Generator("cpu").manual_seed(0)
    noise = torch.randint(256, shape, generator=generator, dtype=torch.uint8, device="cpu")
    return noise.view(sample.dtype)


def _merged(groups: Iterable[set[str]]) -> list[set[str]]:
    """Those that share a name become one. They come in order of name."""
    found: dict[str, set[str]] = {}
    for group in groups:
        touched = {id(other): other for name in group if (other := found.get(name))}
        union = max(touched.values(), key=len, default=set())
        added = group.union(*(other for other in touched.values() if other is not union)) - union
        union |= added
        found |= dict.fromkeys(added, union)
    return sorted({id(group): group for group in found.values()}.values(), key=min)
