"""A version that has arrived, and ways to get it into an engine."""

import contextlib
import logging
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.files.checkpoint import CheckpointWriter
from pulsecast.codec.model import selection
from pulsecast.codec.model.arrays import to_numpy, to_torch
from pulsecast.codec.model.layout import TensorSpec
from pulsecast.codec.model.selection import Only, checked_patterns
from pulsecast.node.options import PathLike
from pulsecast.node.store.folders import locked
from pulsecast.node.store.local import LocalVersion
from pulsecast.node.subscribe.differences import listed_changes
from pulsecast.node.subscribe.reading import ReaderState
from pulsecast.node.tensors import adapters, modules, ties
from pulsecast.node.tensors.write import fitting, verifying
from pulsecast.node.tensors.write.binding import PlainPlacement, count_as_written
from pulsecast.node.tensors.write.matching import Choice
from pulsecast.protocol.events import Spent
from pulsecast.protocol.wire.records import Order

if TYPE_CHECKING:
    from pulsecast.node.tensors.write.engine_map import LearnedPlacement
    from pulsecast.node.tensors.write.learning import Loader

log = logging.getLogger("pulsecast")
_placements: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
_placements_lock = threading.Lock()


class Update:
    """One verified version. It stays usable after later ones have arrived, on any thread.

    Keeping it costs memory for what has changed since: up to about one model.
    """

    def __init__(
        self, local: LocalVersion, folder: Path | None, reader: ReaderState, threads: int
    ) -> None:
        manifest = local.version.manifest
        self.model: str = reader.model
        self.step: int = manifest.step
        self.hash: str = manifest.result.hex()
        self.epoch: int = manifest.epoch
        self.sequence: int = manifest.sequence
        self.order: Order = local.version.order
        self.owed_weights: int = manifest.owed
        self.folder, self._in_folder = folder, local
        self._local, self._reader, self._threads, self._pause_s = local, reader, threads, 0.0
        self._in_mappings: dict[tuple[int, int], Only] = {}  # by each one's identity and length

    def __repr__(self) -> str:
        return f"Update(step={self.step}, hash={self.hash[:12]!r})"

    @property
    def specs(self) -> Mapping[str, TensorSpec]:
        """The model's tensors, each with its `dtype` and `shape`; not those of side files."""
        return self._local.listing.main_tensors

    @property
    def files(self) -> Mapping[str, bytes]:
        """The files of its folder. Of a safetensors file there is only the header."""
        return MappingProxyType(self._local.listing.contents)

    @property
    def has_own_head(self) -> bool:
        """Whether it has an output head beside its embeddings, equal to them or not."""
        return ties.head_and_embeddings(self._local.layout) is not None

    @cached_property
    def is_head_tied(self) -> bool | None:
        """Whether its output head equals its embeddings; None unless it has both."""
        local = self._local
        if (pair := ties.head_and_embeddings(local.layout)) is None:
            return None
        local.require((name, local.layout.blocks_of(name)) for name in pair)
        return ties.are_equal(local, local.table, *pair)

    def apply_to(
        self,
        model: Any,
        only: str | Iterable[str] | None = None,
        *,
        loader: "Loader | None" = None,
        trial: "Callable[[LearnedPlacement], None] | None" = None,
    ) -> None:
        """Make a torch module, or a mapping of tensors, this version, in place.

        A model that an earlier update was applied to gets only what has changed since. All the
        rest is checked, and put right if something else has written to it. `only` takes just the
        tensors whose names in the version match these shell patterns. Raises `CheckpointError`,
        before writing, if a name, shape, dtype or setting does not match, or a pattern nothing.

        `loader` is an engine's own way to take (name, tensor) pairs. It is first called on made-up
        weights, to learn where tensors land; later versions give it only the layers that it really
        transforms. `trial` may test what has been learned, in place of the check of settings.
        """
        if loader:
            self._apply_by(loader, model, only, trial)
            return
        local, is_module, started_at = self._local, modules.is_module(model), time.monotonic()
        model = modules.unwrap(model) if is_module else model
        fitting.check(model, local.listing)
        patterns = checked_patterns(only, local.layout)
        choice = Choice(patterns, False) if patterns else Choice(self._own_part(), True)
        if is_module:
            active, placement = (
                adapters.active_names(modules.innermost(model)),
                _placement_of(model),
            )
            if not (placement and placement.suits(local.layout, choice, active)):
                placement = PlainPlacement(model, local.listing, choice, active)
            with _placements_lock:
                _placements[model] = placement
        else:
            tensors = dict(model) if isinstance(model, Mapping) else model  # it may make them anew
            key, placement = self._reader.mappings.take(tensors, local.listing, choice)
        placement.require(local)
        placement.check_ties(local)
        torch = sys.modules.get("torch")
        try:
            with torch.inference_mode() if torch else contextlib.nullcontext():
                strayed = placement.write(local, self._threads)
        except BaseException:
            self.mark_failed()
            raise
        if is_module:
            self._warn_of(strayed)
        else:
            count_as_written(tensors.values())
            self._reader.mappings.give_back(key, placement, tensors)
            self._in_mappings[id(model), len(model)] = choice.only
        self.mark_served(pause_s=time.monotonic() - started_at)

    def _apply_by(self, loader: "Loader", model: Any, only: Any, trial: Any) -> None:
        from pulsecast.node.tensors.write.engine_map import LearnedPlacement

        if not modules.is_module(model):
            raise CheckpointError("with a loader, the model must be the torch module that it loads")
        local, known, started_at = self._local, placement_of(model), time.monotonic()
        patterns = checked_patterns(only, local.layout)
        if trial is None:
            fitting.check(model, local.listing)
        try:
            with sys.modules["torch"].no_grad():
                if known and known.suits(local, patterns):
                    known.advance(local, loader, self._threads)
                else:
                    with _placements_lock:
                        _placements.pop(modules.unwrap(model), None)
                    known = LearnedPlacement(model, loader, local, patterns)
                    if trial:
                        trial(known)
                    known.load(local, loader, self._threads)
        except BaseException:
            self.mark_failed()
            raise
        with _placements_lock:
            _placements[modules.unwrap(model)] = known
        self._warn_of(known.strayed)
        self.mark_served(pause_s=time.monotonic() - started_at)

    def _own_part(self) -> Only:
        return checked_patterns(self._reader.only, self._local.layout)

    def _warn_of(self, strayed: set[str]) -> None:
        if strayed:
            text = "something else has written to the model's %r; step %d has replaced that"
            log.warning(text, min(strayed), self.step)

    def verify(self, model: Any, only: str | Iterable[str] | None = None) -> None:
        """Raise `WrongWeightsError`, naming the tensors, unless the model is exactly this version.

        Tensors on a device are checked there. `only` is as for `apply_to`; without it, the model
        may lack just what an `apply_to` left out. A model that passes in all that was applied
        counts as served and verified. One that this was applied to and fails counts as neither,
        and the next `apply_to` loads it in full.
        """
        local, reader, started_at = self._local, self._reader, time.monotonic()
        if learned := placement_of(model):
            self._verify_learned(learned, only)
            return
        placement, is_ours, applied, known = None, False, self._own_part(), reader.verified
        if modules.is_module(model):
            if placement := _placement_of(model := modules.unwrap(model)):
                mark, applied = placement.expected.mark, placement.choice.only
                is_ours = mark is not None and mark.version == local.table.version
        elif isinstance(model, Mapping) and (id(model), len(model)) in self._in_mappings:
            is_ours, applied = True, self._in_mappings[id(model), len(model)]
        patterns = checked_patterns(only, local.layout)
        try:
            fitting.check(model, local.listing)
            choice = Choice(patterns, False) if patterns else Choice(applied, True)
            known = placement.expected if placement and is_ours else known
            if modules.is_module(model):
                if placement and is_ours:
                    checker = placement.checker_for(model, local.listing, choice)
                else:
                    checker = PlainPlacement(model, local.listing, choice, None, writes=False)
                wrong = checker.wrong_tensors(local, known, self._threads)
            else:
                tensors = dict(model) if isinstance(model, Mapping) else model
                key, checker = reader.checked.take(tensors, local.listing, choice)
                wrong = checker.wrong_tensors(local, known, self._threads)
                reader.checked.give_back(key, checker, tensors)
            reader.verified = checker.expected
            if wrong:
                raise verifying.WrongWeightsError.of(self.step, wrong)
        except CheckpointError:
            if is_ours:
                self.mark_failed()
                if placement:
                    placement.forget()
            elif reader.served == local.table.version:
                reader.serve(local, spent=Spent(self._pause_s))  # and no longer verified
            raise
        if patterns in (None, applied):
            reader.serve(local, True, Spent(self._pause_s, time.monotonic() - started_at))

    def _verify_learned(self, learned: "LearnedPlacement", only: Any) -> None:
        local, started_at = self._local, time.monotonic()
        if cause := learned.why_unverified:
            raise CheckpointError(f"the model cannot be verified: {cause}")
        if checked_patterns(only, local.layout) not in (None, learned.only):
            raise CheckpointError("a model that has a loader is verified in all that was applied")
        last, is_known = learned.expected, learned.suits(local, learned.only)
        wrong = sorted(learned.differing(local, self._threads) if is_known else self.specs)
        if not wrong:
            spent = Spent(self._pause_s, time.monotonic() - started_at)
            self._reader.serve(local, True, spent)
            return
        learned.expected = last
        if last.mark and last.mark.version == local.table.version:
            self.mark_failed()
        raise verifying.WrongWeightsError.of(self.step, wrong)

    def changes(
        self, since: str | None = None
    ) -> Iterator[tuple[str, NDArray[np.int64], NDArray[Any]]]:
        """(name, flat indices, new values), in pieces, for an engine that holds version `since`.

        By default that is the last one that was marked as served. If there is none, if it is too
        old, or if another has been read since, every weight is listed.
        """
        local, previous = self._local, self._reader.begin(self._local)
        previous = self._reader.marks.get(bytes.fromhex(since)) if since else previous
        yield from listed_changes(local, local.mark.since(previous), self._own_part())

    def weights(self) -> dict[str, NDArray[Any]]:
        """A copy of every tensor, as numpy arrays."""
        return dict(self.tensors())

    def tensors(
        self, names: Iterable[str] | None = None, *, as_torch: bool = False
    ) -> Iterator[tuple[str, Any]]:
        """A copy of each of these tensors, one at a time; by default, of all that the reader takes.

        Rows of a tensor come under a name that says so, such as `experts.w1[16:32]`.
        """
        local, convert = self._local, to_torch if as_torch else to_numpy
        self._reader.begin(local)
        layout, only = local.layout, self._own_part() if names is None else None
        chosen = (
            selection.rows_of(only, layout)
            if only
            else dict.fromkeys(layout.tensors if names is None else names, ())
        )
        local.require(selection.needs_of(layout, chosen))
        for spec, data in local.tensors(chosen, may_lack=chosen):
            if not chosen[spec.name]:
                yield spec.name, convert(spec, data)
            for rows in chosen[spec.name]:
                span, cut = (
                    selection.bytes_of(layout, spec.name, rows),
                    (len(rows), *spec.shape[1:]),
                )
                found = convert(spec._replace(shape=cut), data[span.start : span.stop].copy())
                yield f"{spec.name}[{rows.start}:{rows.stop}]", found

    def stand_ins(self) -> Iterable[tuple[str, Any]]:
        """A whole model of made-up torch tensors like its own, which takes next to no memory."""
        from pulsecast.node.tensors.write.stand_ins import StandIns

        return StandIns(self._local, self.specs).pairs()

    def save(self, folder: PathLike) -> None:
        """Write it as a checkpoint folder, whichever store the node has."""
        layout = self._local.layout
        self._local.require((name, layout.blocks_of(name)) for name in layout.tensors)
        with CheckpointWriter(Path(folder), self._local.listing) as files:
            for block in self._local.layout.blocks:
                files.write(block, self._local.fetch(block))

    def write_folder(self) -> Path | None:
        """`folder`. A node that writes its folders on demand first writes it, if need be."""
        if not self._local.folder and (found := self._reader.write_folder(self._local)):
            self.folder, self._in_folder = found.folder, found
        return self.folder

    def check_folder(self) -> None:
        """Read all of `folder`. If it is damaged this raises, and the node repairs it."""
        self._in_folder.check_folder()

    def keeping_folder(self) -> contextlib.AbstractContextManager[None]:
        """Within this, the node does not delete `folder`."""
        return locked(self.folder) if self.folder else contextlib.nullcontext()

    def prepare(self, model: Any) -> bool:
        """Put its changes on the devices of a model that a loader loads, while that computes.

        Any thread may call it. Returns False if `apply_to` would have to learn the model anew.
        """
        known = placement_of(model)
        if is_ready := known is not None and known.suits(self._local, known.only):
            assert known
            known.prepare(self._local)
        return is_ready

    def mark_served(
        self, *, verified: bool = False, pause_s: float | None = None, verification_s: float = 0.0
    ) -> None:
        """Tell the publisher that this worker now serves this version. `apply_to` calls it.

        `pause_s` and `verification_s` go into the timeline.
        """
        self._pause_s = self._pause_s if pause_s is None else pause_s
        self._reader.loaded(self._local)
        self._reader.serve(self._local, verified, Spent(self._pause_s, verification_s))

    def mark_failed(self) -> None:
        """Tell the publisher that this worker serves no version, as after a load that broke off."""
        self._reader.serve(None)


def send_ahead(local: LocalVersion) -> None:
    """Put a version's changes on the devices of models that will want them, before the pause."""
    with _placements_lock:
        placements = list(_placements.values())
    for placement in placements:
        if placement.has_devices and local.mark.follows(placement.expected.mark):
            try:
                placement.prepare(local)
            except RuntimeError as error:  # such as a full device; `apply_to` will try again
                log.debug("cannot send changes ahead: %s", error)


def placement_of(model: Any) -> "LearnedPlacement | None":
    """What `apply_to` has learned of a model from its loader."""
    with _placements_lock:
        known = _placements.get(modules.unwrap(model)) if modules.is_module(model) else None
    return None if isinstance(known, PlainPlacement) else known


def _placement_of(module: Any) -> PlainPlacement | None:
    with _placements_lock:
        known = _placements.get(module)
    return known if isinstance(known, PlainPlacement) else None
