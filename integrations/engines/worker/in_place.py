"""Runs inside each of an engine's workers: taking its model from one version to the next."""

import logging
import re
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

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
from pulsecast.node.tensors.write.engine_map import LearnedPlacement

WAIT_S = 600.0  # for a version to reach this host, when an engine spans several
NARROWINGS = 2  # of a map whose outputs are wrong, before it is given up
# Engines also have parameters that no checkpoint fills, such as a cache's scales.
_LEARNED = re.compile(r"(weight|bias)$")

log = logging.getLogger("pulsecast")


class InPlace:
    """One worker's model, its attachment to the node, and the version that it holds.

    Call it from the worker's own thread. It prepares on another, while the engine goes on.
    """

    def __init__(self, engine: LiveModel, state_dir: str, name: str | None = None) -> None:
        self.state_dir, self._engine = state_dir, engine
        self._config = engine.config
        self._host = attach(state_dir, name=name)
        if not self._host.is_connected:
            self._host.close()
            raise NodeError(f"this user runs no `pulsecast node --dir {state_dir}` on this machine")
        # More than one, so that a wait for a version that is no longer wanted holds nothing up.
        self._helper = ThreadPoolExecutor(4, "pulsecast-prepare")
        self._label: str | None = None
        self._map: LearnedPlacement | None = None
        self._is_torn = False
        self._passed: object = None
        self._next: tuple[dict[str, Any], Future[Update]] | None = None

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
            update = future.result()
        was_torn, self._is_torn = found == LOADING or self._is_torn, True
        is_as_left = found in (None, self._label) and not (was_torn or engine.is_touched)
        try:
            with torch.no_grad():
                with together(engine):
                    is_written = is_as_left and self._write(update)
                if not all(engine.share(is_written)):
                    self._load_in_full(update, was_torn)
        except BaseException:
            update.mark_failed()
            raise
        engine.is_touched = False
        assert self._map
        self._is_torn = False
        self._label, is_verified = label(update), not (self._map.unplaced or self._map.unfilled)
        pause_s = max(time.monotonic() - started_at - self._verification_s, 0.0)
        update.mark_served(
            verified=is_verified, pause_s=pause_s, verification_s=self._verification_s
        )
        return is_verified

    def close(self) -> None:
        self._host.close()
        self._helper.shutdown()

    def _prepare(self, wanted: dict[str, Any]) -> Update:
        update = self._host.wait(timeout=WAIT_S, **wanted)
        if wanted.get("step") not in (None, update.step):  # or ranks could take different ones
            raise NodeError(f"step {update.step} has replaced step {wanted['step']} on this host")
        if reason := vetting.objection(update, self._like(update), self._config):
            raise NodeError(f"step {update.step} cannot be loaded: {reason}")
        self._passed = update.specs
        if known := self._map:
            try:
                update.prepare(known)
            except torch.cuda.OutOfMemoryError:  # whole tensors need no room on the device
                known.forget()
        return update

    def _like(self, update: Update) -> Update | None:
        """The version itself, if one with the same tensors has passed."""
        return update if update.specs is self._passed else None

    def _write(self, update: Update) -> bool:
        """Returns False if a full load is needed after all."""
        if (known := self._map) is None or (strayed := update.write(known)) is None:
            return False
        self._verification_s = known.checking_s
        if strayed:
            text = "something else has written to the model (see %s); loading step %d in full"
            log.warning(text, ", ".join(sorted(strayed)[:3]), update.step)
        return not strayed

    def _load_in_full(self, update: Update, was_torn: bool) -> None:
        """Learn the map, and prove it."""
        engine, self._map = self._engine, None
        tensors, trial = partial(update.tensors, update.specs, as_torch=True), Trial(engine)
        with together(engine):
            # vLLM keeps the layers that a failed load had begun, and may finish them with its data.
            if was_torn:
                engine.load(tensors())
            known = update.learn_placement(engine.model, engine.load)
            if lacking := next(filter(_LEARNED.search, known.unfilled), None):
                raise UnfitError(f"step {update.step} does not fill the engine's {lacking!r}")
        _prove(known, trial, engine, tensors, partial(update.write, known))
        self._map = known
        if known.unplaced:
            log.warning(
                "%d of %d tensors, such as %r, cannot be changed in place; those are reloaded "
                "whole at each version, and cannot be verified",
                *(len(known.unplaced), len(update.specs), min(known.unplaced)),
            )


def _prove(
    known: LearnedPlacement,
    trial: Trial,
    engine: LiveModel,
    tensors: Callable[[], Tensors],
    write: Callable[[], object],
) -> None:
    """Narrow the map until writing by it gives the outputs that the loader gave.

    The engine holds the version before and afterwards.
    """

    def write_all() -> None:
        with together(engine):
            known.forget()
            if write() is None:  # the loader has moved the parameters
                known.leave_to_the_loader()
                engine.load(tensors())

    known.leave_to_the_loader(trial.test_loader(tensors))
    for attempt in range(NARROWINGS):
        if attempt:
            trial.alter(tensors)
        try:
            write_all()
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
    write_all()
    trial.require_version()
