"""Runs inside each of an engine's workers: taking its model from one version to the next."""

import logging
import re
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch

from pulsecast.integrations.engines import vetting
from pulsecast.integrations.engines.servers import LOADING, label
from pulsecast.integrations.engines.worker.trial import (
    LiveModel,
    Tensors,
    Trial,
    UnfitError,
    together,
)
from pulsecast.node import NodeError, Update, attach
from pulsecast.node.tensors.write.engine_map import EngineMap, Step, as_torch
from pulsecast.node.tensors.write.scattering import Reader
from pulsecast.protocol.events import Spent

WAIT_S = 600.0  # for a version to reach this host, when an engine spans several
NARROWINGS = 2  # of a map whose outputs are wrong, before it is given up
# Engines also have parameters that no checkpoint fills, such as a cache's scales.
_LEARNED = re.compile(r"(weight|bias)$")

log = logging.getLogger("pulsecast")


class _Prepared(NamedTuple):
    update: Update
    step: Step | None  # None if it has to be loaded in full


class InPlace:
    """One worker's model, its attachment to the node, and the version that it holds.

    Call it from the worker's own thread. It prepares on another, while the engine goes on.
    """

    def __init__(self, engine: LiveModel, state_dir: str, name: str | None = None) -> None:
        self.state_dir, self._engine = state_dir, engine
        self._config = engine.config
        self._host = attach(state_dir, name=name)
        if self._host._presence is None:
            self._host.close()
            raise NodeError(f"this user runs no `pulsecast node --dir {state_dir}` on this machine")
        # More than one, so that a wait for a version that is no longer wanted holds nothing up.
        self._helper = ThreadPoolExecutor(4, "pulsecast-prepare")
        self._label: str | None = None
        self._map: EngineMap | None = None
        self._holds: bytes | None = None
        self._is_torn = False
        self._next: tuple[dict[str, Any], Future[_Prepared]] | None = None

    def prepare(self, **wanted: Any) -> bool:
        """Start on the version that `wait` would give for these. Returns whether it is ready."""
        if self._next is None or self._next[0] != wanted:
            self._next = wanted, self._helper.submit(self._prepare, wanted)
        future = self._next[1]
        if future.done() and (error := future.exception()):
            self._next = None
            raise error
        return future.done()

    def apply(self, found: str | None = None, **wanted: Any) -> bool:
        """On every rank, while the engine is paused. Returns whether all has been verified.

        `found` is the engine's label, which shows whether someone else has loaded it meanwhile.
        If it raises, the engine must answer no request until a call has succeeded.
        """
        engine, started_at, self._verification_s = self._engine, time.monotonic(), 0.0
        with together(engine):
            self.prepare(**wanted)
            assert self._next
            future, self._next = self._next[1], None
            update, step = future.result()
        was_torn, self._is_torn, self._holds = found == LOADING or self._is_torn, True, None
        is_as_left = found in (None, self._label) and not (was_torn or engine.is_touched)
        try:
            with torch.no_grad():
                with together(engine):
                    is_written = is_as_left and step is not None and self._write(update, step)
                if not all(engine.share(is_written)):
                    self._load_in_full(update, was_torn)
        except BaseException:
            self._host._served(None)
            raise
        engine.is_touched = False
        assert self._map
        self._is_torn, self._holds = False, update._local.table.version
        self._label, is_verified = label(update), not (self._map.whole or self._map.unfilled)
        pause_s = max(time.monotonic() - started_at - self._verification_s, 0.0)
        self._host._served(update._local, is_verified, Spent(pause_s, self._verification_s))
        return is_verified

    def close(self) -> None:
        self._host.close()
        self._helper.shutdown()

    def _prepare(self, wanted: dict[str, Any]) -> _Prepared:
        update = self._host.wait(timeout=WAIT_S, **wanted)
        if wanted.get("step") not in (None, update.step):  # or ranks could take different ones
            raise NodeError(f"step {update.step} has replaced step {wanted['step']} on this host")
        if reason := vetting.objection(update._local, None, self._config):
            raise NodeError(f"step {update.step} cannot be loaded: {reason}")
        known = self._map
        if known and self._holds and known.layout.hash == update._local.layout.hash:
            delta = update._since(self._holds)
            try:
                return _Prepared(update, known.prepare(delta))
            except torch.cuda.OutOfMemoryError:  # whole tensors need no room on the device
                return _Prepared(update, known.prepare(dict.fromkeys(delta)))
        return _Prepared(update, None)

    def _write(self, update: Update, step: Step) -> bool:
        """Returns False if a full load is needed after all."""
        known = self._map
        assert known
        is_right = known.is_current and known.write(step, update._local.tensors)
        written_at = time.monotonic()
        wrong = known.differing() if is_right else ["the old values"]
        self._verification_s = time.monotonic() - written_at
        if wrong:
            log.warning(
                "something else has written to the model (see %s); loading step %d in full",
                ", ".join(wrong[:3]),
                update.step,
            )
        return not wrong

    def _load_in_full(self, update: Update, was_torn: bool) -> None:
        """Learn the map, and prove it."""
        engine, local, self._map = self._engine, update._local, None
        names = local.layout.tensors.keys() - local.listing.side_tensors
        trial = Trial(engine)
        with together(engine):
            # vLLM keeps the layers that a failed load had begun, and may finish them with its data.
            if was_torn:
                engine.load(as_torch(local.tensors, names))
            known = EngineMap(engine.model, engine.load, local.layout, names, local.tensors)
            if lacking := next(filter(_LEARNED.search, known.unfilled), None):
                raise UnfitError(f"step {update.step} does not fill the engine's {lacking!r}")
        _prove(known, trial, engine, partial(as_torch, local.tensors, names), local.tensors)
        self._map = known
        if known.whole:
            log.warning(
                "%d of %d tensors, such as %r, cannot be changed in place; those are reloaded "
                "whole at each version, and cannot be verified",
                *(len(known.whole), len(names), min(known.whole)),
            )


def _prove(
    known: EngineMap, trial: Trial, engine: LiveModel, tensors: Callable[[], Tensors], read: Reader
) -> None:
    """Narrow the map until writing by it gives the outputs that the loader gave.

    The engine holds the version before and afterwards.
    """
    known.leave_to_the_loader(trial.test_loader(tensors))
    for attempt in range(NARROWINGS):
        if attempt:
            trial.alter(tensors)
        try:
            with together(engine):
                known.write_all(read)
        except Exception as error:  # of any kind, or the ranks would go different ways
            log.warning("the loader wants every tensor (%r); it gets them from now on", error)
            with together(engine):  # to finish whatever that has begun
                engine.load(tensors())
            break
        if not (wrong := trial.wrong_layers()):
            return
        log.warning("%r does not follow changes that are made in place", min(wrong))
        known.leave_to_the_loader(wrong)
    known.leave_to_the_loader()
    with together(engine):
        known.write_all(read)
    trial.require_version()
