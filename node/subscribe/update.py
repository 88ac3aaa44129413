"""A version that has arrived, and ways to get it into an engine."""

import contextlib
import logging
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.arrays import to_numpy
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.node.store.local import Difference, LocalVersion
from pulsecast.node.subscribe.cursor import Cursor
from pulsecast.node.tensors import adapters, modules
from pulsecast.node.tensors.write import fitting
from pulsecast.node.tensors.write.binding import Binding
from pulsecast.node.tensors.write.matching import Match, Only, checked_patterns
from pulsecast.node.tensors.write.scattering import Delta, split
from pulsecast.node.tensors.write.verifying import Verifier, WrongWeightsError
from pulsecast.protocol.events import NOTHING_SPENT, Spent

log = logging.getLogger("pulsecast")
_bindings: "weakref.WeakKeyDictionary[Any, Binding]" = weakref.WeakKeyDictionary()
_bindings_lock = threading.Lock()


class Source(Protocol):
    """What handed an update out. Any thread may call it."""

    _verifier: Verifier
    _cursor: Cursor
    _served_hash: bytes | None

    def _served(
        self, local: LocalVersion | None, is_verified: bool = False, spent: Spent = NOTHING_SPENT
    ) -> None: ...


class Update:
    """One verified version. It stays usable after later ones have arrived, on any thread.

    Keeping it costs memory for what has changed since: at most one model.
    """

    def __init__(
        self,
        local: LocalVersion,
        trail: Sequence[Difference],
        source: Source,
        threads: int = 1,
    ) -> None:
        manifest = local.version.manifest
        self.step: int = manifest.step
        self.hash: str = manifest.result.hex()
        self.epoch: int = manifest.epoch
        self.sequence: int = manifest.sequence
        self.folder: Path | None = local.folder
        self._local, self._trail, self._source = local, trail, source
        self._threads, self._pause_s = threads, 0.0
        self._in_mappings: dict[tuple[int, int], Only] = {}  # by each one's identity and length

    def __repr__(self) -> str:
        return f"Update(step={self.step}, hash={self.hash[:12]!r})"

    def apply_to(self, model: Any, only: str | Iterable[str] | None = None) -> None:
        """Make a torch module, or a mapping of tensors, this version, in place.

        A module that an earlier update was applied to gets only what has changed since. All the
        rest is checked, and put right if something else has written to it. `only` takes just the
        tensors whose names in the version match these shell patterns. Raises `CheckpointError`,
        before writing, if a name, shape, dtype or setting does not match, or a pattern nothing.
        """
        local, is_module, started_at = self._local, modules.is_module(model), time.monotonic()
        model = modules.unwrap(model) if is_module else model
        patterns = checked_patterns(only, local.layout)
        fitting.check(model, local.listing)
        active = adapters.active_names(modules.innermost(model)) if is_module else None
        with _bindings_lock:
            binding = _bindings.get(model) if is_module else None
        if binding is None or not binding.is_current(local.layout, patterns, active):
            binding = Binding(model, local.listing, patterns, active)
        binding.check_ties(local.tensors)
        if is_module:
            with _bindings_lock:
                _bindings[model] = binding
        torch = sys.modules.get("torch")
        try:
            with torch.inference_mode() if torch else contextlib.nullcontext():
                if strayed := binding.write(
                    self._since(binding.holds), local.borrow, self._threads
                ):
                    log.warning(
                        "something else has written to the model, in or beside %r; step %d has "
                        "been written over that",
                        *(min(strayed), self.step),
                    )
                binding.finish(local.table.version)
        except BaseException:
            self._source._served(None)
            raise
        if not is_module:
            self._in_mappings[id(model), len(model)] = patterns
        self._pause_s = time.monotonic() - started_at
        self.mark_served()

    def verify(self, model: Any, only: str | Iterable[str] | None = None) -> None:
        """Raise `WrongWeightsError`, naming the tensors, unless the model is exactly this version.

        Tensors on a device are checked there. `only` is as for `apply_to`; without it, the model
        may lack just what an `apply_to` left out. A model that passes in all that was applied
        counts as served and verified. One that this was applied to and fails counts as neither,
        and the next `apply_to` loads it in full.
        """
        local, binding, is_ours, applied = self._local, None, False, None
        started_at = time.monotonic()
        if modules.is_module(model):
            model = modules.unwrap(model)
            with _bindings_lock:
                binding = _bindings.get(model)
            if binding:
                is_ours, applied = binding.holds == local.table.version, binding.only
        elif isinstance(model, Mapping) and (id(model), len(model)) in self._in_mappings:
            is_ours, applied = True, self._in_mappings[id(model), len(model)]
        patterns, optional = checked_patterns(only, local.layout), local.listing.side_tensors
        try:
            fitting.check(model, local.listing)
            purpose: Any = "read" if patterns else "read all that is there"
            match = Match(model, local.layout, optional, patterns or applied, purpose)
            given = local.table, self._since, local.tensors, self._threads
            if wrong := self._source._verifier.differing(match, *given):
                raise WrongWeightsError.of(self.step, wrong)
        except CheckpointError:
            if is_ours:
                self._source._served(None)
                if binding:
                    binding.holds = None
            elif self._source._served_hash == local.table.version:
                self._source._served(local, spent=Spent(self._pause_s))  # and no longer verified
            raise
        if patterns in (None, applied):
            self._source._served(local, True, Spent(self._pause_s, time.monotonic() - started_at))

    def changes(
        self, since: str | None = None
    ) -> Iterator[tuple[str, NDArray[np.int64], NDArray[Any]]]:
        """(name, flat indices, new values), in pieces, for an engine that holds version `since`.

        By default that is the last one that was marked as served. If there is none, if it is too
        old, or if another has been read since, every weight is listed.
        """
        local, previous = self._local, self._source._cursor.begin(self._local)
        for block, changes in self._since(bytes.fromhex(since) if since else previous).items():
            dtype = DTYPES[block.dtype]
            width, data = max(dtype.bits // 8, 1), local.fetch(block)
            positions = np.arange(block.size_bytes // width)
            if changes is not None:
                lanes = np.concatenate([step.positions for step in changes])
                positions = np.unique(lanes // (width // dtype.lane_bytes))
            for segment, inside, indices in split(block, positions, width):
                values = data.view(f"u{width}")[positions[inside]].view(np.uint8)
                yield (
                    segment.name,
                    indices,
                    to_numpy(local.layout.tensors[segment.name]._replace(shape=(-1,)), values),
                )

    def weights(self) -> dict[str, NDArray[Any]]:
        """A copy of every tensor, as numpy arrays."""
        return dict(self.tensors())

    def tensors(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """`weights`, one tensor at a time."""
        self._source._cursor.begin(self._local)
        for spec, data in self._local.tensors(self._local.layout.tensors):
            yield spec.name, to_numpy(spec, data)

    def mark_served(self) -> None:
        """Tell the publisher that this worker now serves this version. `apply_to` calls it."""
        self._source._cursor.served(self._local)
        self._source._served(self._local, spent=Spent(self._pause_s))

    def _since(self, version_hash: bytes | None) -> Delta:
        if version_hash == self._local.table.version:
            return {}
        delta: Delta = {}
        for difference in reversed(self._trail):
            for block, changes in difference.blocks.items():
                later = delta.get(block, [])
                delta[block] = None if changes is None or later is None else changes + later
            if difference.base == version_hash:
                return delta
        return dict.fromkeys(self._local.layout.blocks)


def versions_in_models() -> list[bytes | None]:
    """The version hash of each module in this process that an update has been applied to."""
    with _bindings_lock:
        return [binding.holds for binding in _bindings.values()]


def send_ahead(local: LocalVersion) -> None:
    """Put a version's changes on the devices of models that will want them, before the pause."""
    with _bindings_lock:
        bindings = list(_bindings.values())
    for binding in bindings:
        if local.difference and binding.holds == local.difference.base:
            try:
                binding.send_ahead(local.difference.blocks)
            except RuntimeError as error:  # such as a full device; `apply_to` will try again
                log.debug("cannot send changes ahead: %s", error)
