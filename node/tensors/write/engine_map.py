"""The placement map of an engine, learned from its own loader. Importing this imports torch."""

import contextlib
import logging
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from pulsecast.codec.collector import return_freed_memory
from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.arrays import Tensor, to_torch
from pulsecast.codec.model.layout import Layout, Numbers
from pulsecast.codec.model.selection import Needs, Only, is_wanted
from pulsecast.node.tensors import checksums
from pulsecast.node.tensors.write import locating
from pulsecast.node.tensors.write.learning import (
    TRANSFORMED,
    Learner,
    Loader,
    RefusedError,
    memory_of,
    refusals,
)
from pulsecast.node.tensors.write.parts import Part, Slot, Slots
from pulsecast.node.tensors.write.placement import Expected, Placement, Source
from pulsecast.node.tensors.write.stand_ins import Alteration, Pairs, StandIns

COPIED, REPACKED, UNUSED = "in place", "in place, repacked", "not used here"
WANTS_ALL = "the loader takes only whole models"
SHARED = "it shares its memory with another tensor"
# Engines also have parameters that no checkpoint fills, such as a cache's scales.
_LEARNED = re.compile(r"(weight|bias)$")

log = logging.getLogger("pulsecast")


class UnfilledError(CheckpointError):
    """A version has nothing for one of the model's weights."""


class LearnedPlacement(Placement):
    """Making one leaves made-up weights in the model; `load` then gives it a version.

    It keeps neither the model nor the loader alive, so calls that may load take the loader.
    """

    def __init__(self, model: Any, loader: Loader, version: Source, only: Only) -> None:
        layout, self.only, self._model = version.layout, only, weakref.ref(model)
        names = layout.tensors.keys() - version.listing.side_tensors
        self._stand_ins: StandIns | None = StandIns(
            version, (n for n in names if is_wanted(n, only))
        )
        self._lesson = lesson = Learner(model, loader, self._stand_ins).lesson
        self._names, self.unfilled = self._stand_ins.names, [] if only else lesson.unfilled
        if lacking := next(filter(_LEARNED.search, self.unfilled), None):
            raise UnfilledError(f"it does not fill the engine's {lacking!r}")
        self._unused = self._names.keys() - set[str]().union(*lesson.groups)
        self.unplaced = dict(lesson.reasons)  # the tensors that stay the loader's, and why
        self.strayed = set[str]()  # what the last `advance` found changed, and put right
        self._is_partial_tested = False
        super().__init__(layout, (), lambda: None)
        self._bind()
        self.require(version)

    @property
    def routes(self) -> dict[str, str]:
        """How each tensor gets into the model."""
        routes = dict.fromkeys(self._names, UNUSED)
        for part in (part for own in self._lesson.parts.values() for part in own):
            routes[part.name] = REPACKED if part.name in self._lesson.repacked else COPIED
        return routes | {name: f"by the loader: {why}" for name, why in self.unplaced.items()}

    @property
    def why_unverified(self) -> str | None:
        """None if the checksums cover all that the model has of a version."""
        if self.unplaced:
            name, why = min(self.unplaced.items())
            counts = f"{len(self.unplaced)} of {len(self._names)} tensors"
            return f"{counts} go through the loader, such as {name!r}: {why}"
        return f"no tensor fills {self.unfilled[0]!r}" if self.unfilled else None

    def require(self, version: Source) -> None:
        if version.lacks(self._slots.blocks) or version.lacks(self._whole_blocks):
            version.require(self._needs())

    def suits(self, version: Source, only: Only) -> bool:
        """Whether `advance` can take the model there."""
        is_same = (version.layout.hash, only) == (self.layout.hash, self.only)
        if not (is_same and self.expected.mark and self.is_current):
            return False
        settings = self._lesson.settings
        touched = self._touched(version, self._setting_blocks)
        found = version.tensors(settings if touched else (), self._unused)
        return all(data.tobytes() == settings[spec.name] for spec, data in found)

    def stand_ins(self, alter: Alteration | None = None) -> Pairs:
        """In a trial: a whole model of made-up tensors. `alter` gets a sample of each kind."""
        assert self._stand_ins
        return self._stand_ins.pairs(alter)

    def rehearse(self, loader: Loader) -> None:
        """In a trial: give the model the unaltered stand-ins, by the routes of a version."""
        assert self._stand_ins
        self._bind()
        self.forget()
        self.advance(self._stand_ins, loader)

    def leave_to_the_loader(self, why: str, modules: Iterable[str] | None = None) -> None:
        """In a trial: the tensors of these modules, or all."""
        layers = self._lesson.layers
        chosen = self._lesson.groups if modules is None else (layers.get(m, ()) for m in modules)
        self._unplace(set[str]().union(*chosen), why)
        self._bind()

    def load(self, version: Source, loader: Loader, threads: int = 1) -> None:
        """The first version, which tests the map. Each tensor that is used is read once."""
        assert self._stand_ins
        self.require(version)
        stand_ins, self._stand_ins, sums = self._stand_ins, None, defaultdict[Any, int](int)
        slots = defaultdict[str, list[tuple[Slot, Part]]](list)
        for slot in self._slots.all:
            for part in slot.parts:
                slots[part.name].append((slot, part))

        def pairs() -> Pairs:
            used = self._names.keys() - self._unused
            real, others = version.tensors(used, may_lack=used), stand_ins.tensors(self._unused)
            for name in self._names:  # a loader may insist on those that it passes over
                spec, data = next(real if name in used else others)
                for slot, part in slots[name]:
                    lanes = slot.made_of([(part, part.lanes_in(data))])
                    sums[slot.parts] += checksums.of_lanes(lanes)
                yield name, to_torch(spec, data)

        loader(pairs())
        self._bind()
        every = np.ones(len(self._slots), bool)
        wrapped = np.array([sums[key] % (1 << 64) for key in self._slots.keys], np.uint64)
        self.expected = Expected(version.mark, self._slots.keys, wrapped.view(np.int64))
        self._unplace(
            self._names_in(self._differing(every, self.expected.sums, threads)), TRANSFORMED
        )
        self._bind()
        if version.lacks(self._unplaced_blocks):  # the loader has had zeros for some of their rows
            self._load_the_rest(version, loader, threads)
        return_freed_memory()

    def advance(self, version: Source, loader: Loader, threads: int = 1) -> None:
        """Write what has changed in place, and give the loader the rest."""
        self.require(version)
        try:
            if is_due := self._touched(version, self._unplaced_blocks):
                self._load_the_rest(version, loader, threads)
            self.strayed = self.write(version, threads)
            if self.strayed and self.unplaced and not is_due:  # which may have been written to too
                self._load_the_rest(version, loader, threads)
        except BaseException:
            self.forget()
            raise

    def _needs(self) -> Needs:
        whole = ((name, self.layout.blocks_of(name)) for name in sorted(self._needed_whole))
        return [*super()._needs(), *whole]

    def _touched(self, version: Source, blocks: Numbers) -> bool:
        if not len(blocks):
            return False
        delta = version.mark.since(self.expected.mark)
        return bool((delta.whole | (delta.counts() > 0))[blocks].any())

    def _load_the_rest(self, version: Source, loader: Loader, threads: int) -> None:
        """The first time, it sees whether the loader leaves the other layers as they are."""

        def load(names: Iterable[str]) -> None:
            found = version.tensors(names, self._unused)
            loader((spec.name, to_torch(spec, data)) for spec, data in found)

        if self.unplaced.keys() >= self._names.keys():
            load(self._names)
            return
        every = np.ones(len(self._slots), bool) & (not self._is_partial_tested)
        before, cause = self._live_sums(every, threads), "it has written to other layers"
        try:
            with contextlib.nullcontext() if self._is_partial_tested else refusals():
                load(self.unplaced)
            if self.is_current and not self._differing(every, before, threads).any():
                self._is_partial_tested = True
                return
        except RefusedError as error:
            cause = str(error)
            load(self._names)  # to finish whatever it has begun
        load(self._names)
        log.warning("the loader wants every tensor (%s); it gets them from now on", cause)
        self.unplaced = dict.fromkeys(self._names, WANTS_ALL) | self.unplaced
        self._bind()

    def _unplace(self, names: set[str], why: str) -> None:
        for group in self._lesson.groups:
            if not group.isdisjoint(names):
                self.unplaced = dict.fromkeys(group, why) | self.unplaced

    def _bind(self) -> None:
        """Find the holders' memory, which a loader may have replaced."""
        model, slots, self._memory = self._model(), list[Slot](), {}
        for holder, parts in self._lesson.parts.items():
            if parts[0].name not in self.unplaced:
                self._memory[holder] = memory = memory_of(model, holder)  # kept alive for the slots
                slots += _slots_in(memory, parts, lambda names: self._unplace(names, SHARED))
        kept = [slot for slot in slots if slot.parts[0].name not in self.unplaced]
        with self._preparing:
            self._slots, self._ready = Slots(self.layout, kept), []
        self._unplaced_blocks = _blocks_of(self.layout, self.unplaced.keys() - self._unused)
        # Of a tensor that is only copied, a part needs no more than the rows that are.
        copied = {part.name for slot in kept for part in slot.parts} - self._lesson.settings.keys()
        self._needed_whole = self._names.keys() - self._unused - copied
        self._whole_blocks = _blocks_of(self.layout, self._needed_whole)
        self._setting_blocks = _blocks_of(self.layout, self._lesson.settings)
        holders = [h for h, own in self._lesson.parts.items() if own[0].name not in self.unplaced]
        self._locate = locating.of_paths(model, holders)
        self._location = self._locate()


def _slots_in(memory: Any, parts: list[Part], refuse: Callable[[set[str]], None]) -> Iterator[Slot]:
    """Parts that lie among each other share a slot."""
    runs: list[tuple[range, list[Part]]] = []
    for part in sorted(parts, key=lambda part: (part.span.start, part.name, part.source)):
        if runs and part.span.start < (last := runs[-1][0]).stop:
            runs[-1] = range(last.start, max(last.stop, part.span.stop)), [*runs[-1][1], part]
        else:
            runs.append((part.span, [part]))
    for span, own in runs:
        bits, *others = {part.unit_bits for part in own}
        if others or span.stop > len(memory) or sum(p.size_bits for p in own) > 8 * len(span):
            refuse({part.name for part in own})
            continue
        width, skipped = max(bits // 8, 1), 8 * span.start // bits
        lanes = memory[span.start : span.stop].view(getattr(torch, f"int{8 * width}"))
        moved = tuple(part._replace(offset=part.offset - skipped) for part in own)
        yield Slot.of(moved, len(lanes), width, Tensor("", lanes))


def _blocks_of(layout: Layout, names: Iterable[str]) -> Numbers:
    return np.array([*{index for name in names for index in layout.blocks_of(name)}], np.int64)
