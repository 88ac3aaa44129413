"""Runs inside each of an engine's workers: taking its model from one version to the next."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from pulsecast.integrations.engines import vetting
from pulsecast.integrations.engines.servers import LOADING, label
from pulsecast.integrations.engines.worker.trial import (
    LiveModel,
    Trial,
    UnfitError,
    together,
)
from pulsecast.node import NodeError, Update, attach, placement_of
from pulsecast.node.tensors.write.engine_map import LearnedPlacement, UnfilledError

WAIT_S = 600.0  # for a version to reach this host, when an engine spans several
NARROWINGS = 2  # of a map whose outputs are wrong, before it is given up
NOT_SHOWN = "a dummy pass does not show whether the engine follows it"
NOT_FOLLOWED = "the engine's outputs do not follow changes in place"

log = logging.getLogger("pulsecast")


class InPlace:
    """One worker's model, its attachment to the node, and the version that it holds.

    Call it from the worker's own thread. It prepares on another, while the engine goes on.
    """

    def __init__(self, engine: LiveModel, state_dir: str, name: str | None = None) -> None:
        self.state_dir, self._engine = state_dir, engine
        self._config, self._model = engine.config, engine.model
        self._host = attach(state_dir, name=name)
        if not self._host.is_connected:
            self._host.close()
            raise NodeError(f"this user runs no `pulsecast node --dir {state_dir}` on this machine")
        # More than one, so that a wait for a version that is no longer wanted holds nothing up.
        self._helper = ThreadPoolExecutor(4, "pulsecast-prepare")
        self._label: str | None = None
        self._is_torn = False
        self._passed: object = None
        self._next: tuple[dict[str, Any], Future[Update]] | None = None

    @classmethod
    def attached(
        cls, known: "InPlace | None", engine: LiveModel, state_dir: str, name: str
    ) -> "InPlace":
        """The `known` one, unless it is attached to another node."""
        if known and known.state_dir == state_dir:
            return known
        if known:
            known.close()
        return cls(engine, state_dir, name)

    def prepare(self, **wanted: Any) -> bool:
        """Start on the version that `wait` would give for these. Returns whether it is ready."""
        if self._next is None or self._next[0] != wanted:
            self._next = wanted, self._helper.submit(self._prepare, wanted)
        future = self._next[1]
        if future.done() and (error := future.exception()):
            self._next = None
            raise error
        return future.done()

    def apply(self, found: str | None = None, **wanted: Any) -> str | None:
        """On every rank, while the engine is paused. Returns why it is not verified, or None.

        `found` is the engine's label, which shows whether someone else has loaded it meanwhile.
        If it raises, the engine must answer no request until a call has succeeded.
        """
        engine, started_at = self._engine, time.monotonic()
        with together(engine):
            self.prepare(**wanted)
            assert self._next
            future, self._next = self._next[1], None
            update = future.result()
            was_torn, self._is_torn = found == LOADING or self._is_torn, True
            is_as_left = found in (None, self._label) and not (was_torn or engine.is_touched)
            is_ready = is_as_left and update.prepare(engine.model)
        try:
            if not (all(engine.share(is_ready)) and self._advance(update)):
                self._learn(update, any(engine.share(was_torn)))
        except BaseException:
            update.mark_failed()
            raise
        known = placement_of(engine.model)
        assert known
        engine.is_touched = self._is_torn = False
        self._label, cause = label(update), known.why_unverified
        pause_s = max(time.monotonic() - started_at - known.checking_s, 0.0)
        update.mark_served(verified=not cause, pause_s=pause_s, verification_s=known.checking_s)
        return cause

    def routes(self) -> dict[str, str]:
        """How each tensor gets into this rank's model."""
        known = placement_of(self._engine.model)
        return known.routes if known else {}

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
        update.prepare(self._model)
        return update

    def _like(self, update: Update) -> Update | None:
        """The version itself, if one with the same tensors has passed."""
        return update if update.specs is self._passed else None

    def _advance(self, update: Update) -> bool:
        """Returns False if something else has written to a rank, and perhaps to more than shows."""
        engine, known = self._engine, placement_of(self._engine.model)
        assert known
        with together(engine):
            update.apply_to(engine.model, loader=engine.load, trial=_never)
        return not any(engine.share(bool(known.strayed)))

    def _learn(self, update: Update, was_torn: bool) -> None:
        engine, trial = self._engine, Trial(self._engine)
        if known := placement_of(engine.model):
            known.forget()
        with together(engine):
            # vLLM keeps the layers that a failed load had begun, and may finish them with its data.
            if was_torn:
                engine.load(update.stand_ins())
            try:
                update.apply_to(
                    engine.model, loader=engine.load, trial=partial(prove, engine, trial)
                )
            except UnfilledError as error:
                raise UnfitError(f"step {update.step} cannot be loaded: {error}") from None
        if (known := placement_of(engine.model)) and known.unplaced:
            log.warning("some layers cannot be changed in place: %s", known.why_unverified)


def _never(_: LearnedPlacement) -> None:
    raise NodeError("the model has moved during the update")


def prove(engine: LiveModel, trial: Trial, known: LearnedPlacement) -> None:
    """Narrow the map until writing by it gives the outputs that the loader gave."""

    def step(work: Callable[[], object]) -> None:
        with together(engine):
            work()

    step(lambda: None)  # each rank has learned by itself, and may have failed
    step(lambda: engine.load(known.stand_ins()))
    known.leave_to_the_loader(NOT_SHOWN, trial.test_loader(known.stand_ins))
    for attempt in range(NARROWINGS):
        if attempt:
            trial.alter(known.stand_ins)
        step(lambda: known.rehearse(engine.load))
        if not (wrong := trial.wrong_layers()):
            return
        log.warning("%r does not follow changes that are made in place", min(wrong))
        known.leave_to_the_loader(NOT_FOLLOWED, wrong)
    known.leave_to_the_loader(NOT_FOLLOWED)
    step(lambda: known.rehearse(engine.load))
    trial.require_version()
