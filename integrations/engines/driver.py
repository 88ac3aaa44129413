"""Keeping a node's engines on its newest versions, whatever happens to them."""

import contextlib
import logging
import threading
import time
from typing import Any, Self

from pulsecast.integrations.engines import vetting
from pulsecast.integrations.engines.interface import AsleepError, Engine, EngineError, SilentError
from pulsecast.node import BlockingSubscriber, NodeError, Update, journal

CHECK_S = 1.0  # how soon a restarted engine is noticed
SILENT_S = 0.1  # between calls to one that is down, which comes back on its start-up weights
ASLEEP_S = 0.25  # it may wake with no weights; vLLM logs each call
MAX_RETRY_S = 5.0  # after a load has failed

log = logging.getLogger("pulsecast")


class Driver:
    """All of a node's engines, each on a thread of its own. Any thread may use it."""

    def __init__(self) -> None:
        self._replicas: dict[Engine, _Replica] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def add(self, subscriber: BlockingSubscriber, engine: Engine) -> None:
        """Of any model but the engine's own, it is given only adapters. Add its own first."""
        is_new = engine not in self._replicas
        replica = self._replicas.setdefault(engine, _Replica(engine))
        replica.add(_Lineage(engine, subscriber))
        if is_new:
            threading.Thread(target=replica.run, name=engine.name, daemon=True).start()

    def release(self) -> None:
        """Stop driving, and leave each engine answering if that is safe."""
        for replica in [*self._replicas.values()]:
            replica.stop()

    def arrived(self, _: Update) -> None:
        for replica in [*self._replicas.values()]:
            replica.waker.set()


class _Replica:
    """One engine, which takes its models in turn. Any thread may wake it or stop it."""

    def __init__(self, engine: Engine) -> None:
        self.waker = threading.Event()
        self._engine, self._lineages, self._is_stopping = engine, list[_Lineage](), False

    def add(self, lineage: "_Lineage") -> None:
        self._lineages = [*self._lineages, lineage]
        self.waker.set()

    def run(self) -> None:
        wait_s = 0.0
        while True:
            self.waker.wait(wait_s)
            self.waker.clear()
            if self._is_stopping:
                return
            wait_s = self._go_round()

    def stop(self) -> None:
        self._is_stopping = True
        self.waker.set()
        with contextlib.suppress(EngineError):
            self._engine.release()

    def _go_round(self) -> float:
        """An adapter is no version without its base. One look at the engine does for them all."""
        wait_s, holding_up, has_looked = CHECK_S, None, False
        for lineage in self._lineages:
            if self._is_stopping:
                break
            if holding_up:
                lineage.wait_for(holding_up)
                continue
            was_loaded, own_s = lineage.is_loaded, lineage.step(has_looked)
            has_looked |= was_loaded and lineage.serving is not None
            if lineage.is_engine_away or (lineage.is_own and lineage.serving is None):
                wait_s, holding_up = own_s, lineage
            else:
                wait_s = min(wait_s, own_s)
        return wait_s


class _Lineage:
    """One model on one engine, and its state there."""

    def __init__(self, engine: Engine, subscriber: BlockingSubscriber) -> None:
        self.model, self.is_own = subscriber.model, subscriber.model == engine.model
        self.is_engine_away = False
        self.serving: Update | None = None  # also while it loads the next
        self._engine, self._subscriber = engine, subscriber
        self._state, self._pause_s, self._wait_s = "starting", 0.0, 0.0
        self._loaded: Update | None = None  # also while it does not answer, or is half loaded
        self._tried: Update | None = None
        self._is_whole, self._has_offered = False, not self.is_own
        self._unverified: str | None = None  # why what it has loaded is not verified
        self._error: str | None = None
        self._told: object = None
        self._folder_lock = contextlib.ExitStack()
        if self.is_own:
            self._enter("starting", None)

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None and self._is_whole

    def step(self, has_looked: bool) -> float:
        """Returns how long to wait before the next."""
        self.is_engine_away = False
        try:
            self._offer_seed()
            if update := self._wanted():
                self._bring_to(update, has_looked)
            self._wait_s = CHECK_S
        except AsleepError as error:
            self._wait_s, self.is_engine_away = ASLEEP_S, True
            self._enter("asleep", None, str(error))
        except Exception as error:  # whatever it is, this thread must live to try again
            if not isinstance(error, EngineError | OSError | ValueError | RecursionError):
                log.exception("internal error")
            self.is_engine_away = isinstance(error, SilentError)
            is_urgent = self.serving or self.is_engine_away
            self._wait_s = SILENT_S if is_urgent else min(2 * self._wait_s + 0.1, MAX_RETRY_S)
            self._enter("failed", None, f"{error}; trying again")
        return self._wait_s

    def wait_for(self, other: "_Lineage") -> None:
        if self._wanted():
            cause = other._error if other.is_engine_away else f"it does not serve {other.model!r}"
            self._enter(other._state, None, cause if other._state != "starting" else None)

    def _wanted(self) -> Update | None:
        update = self._subscriber.latest
        return update if update and (self.is_own or vetting.is_adapter(update)) else None

    def _offer_seed(self) -> None:
        if not self._has_offered:
            with contextlib.suppress(EngineError, NodeError):  # if it is down, a load says so
                if model := self._engine.start_up_model():
                    self._subscriber.offer_seed(model)
                self._has_offered = True

    def _bring_to(self, update: Update, has_looked: bool) -> None:
        engine, loaded = self._engine, self._loaded
        if loaded and self._is_whole and not engine.still_serves(loaded, has_looked):
            log.warning("%s is no longer serving step %d; reloading it", engine.name, loaded.step)
            self._loaded = loaded = None  # it has restarted, perhaps on another model
            self._enter("starting", None)
        serving = loaded if self._is_whole else None
        # A version comes again when the node's part has grown, or its folder has been repaired.
        is_same = serving and serving.order == update.order and not engine.reads_folders
        if update is serving or is_same:  # one that was only too busy to answer is spared a load
            self._enter("serving", serving)
        elif reason := engine.objection(update, serving):
            state = "serving" if serving else "failed"
            self._enter(state, serving, f"step {update.step} is not loaded: {reason}")
        else:
            self._load(update)

    def _load(self, update: Update) -> None:
        engine, started = self._engine, time.monotonic()
        engine.prepare(update)
        if update is self._tried and engine.reads_folders:  # it was checked as it was written
            update.check_folder()
        self._tried = update
        if engine.pauses and self._state != "failed":
            self._enter("loading", self.serving)
        with contextlib.ExitStack() as lock:
            lock.enter_context(update.keeping_folder())
            self._is_whole, paused_at = False, time.monotonic()
            self._unverified = engine.load(update)
            self._pause_s = (time.monotonic() - paused_at) * engine.pauses
            self._loaded, self._is_whole = update, True
            self._folder_lock.close()
            if engine.pauses:  # SGLang goes back to this folder if its next load fails
                self._folder_lock = lock.pop_all()
        text = f"{engine.name} serves step {update.step}, after {time.monotonic() - started:.2f} s"
        facts = {"step": update.step, "hash": update.hash, "engine": engine.name}
        journal.record("served", text, self.model, **facts)
        self._enter("serving", update)

    def _enter(self, state: Any, serving: Update | None, error: str | None = None) -> None:
        self._state, self.serving, self._error = state, serving, error
        facts: dict[str, Any] = {"pause_s": self._pause_s}
        if serving:
            facts |= {"verified": not self._unverified, "unverified": self._unverified}
        if (told := (state, serving and serving.order, error, facts)) != self._told:
            self._told = told
            self._subscriber.report_engine(self._engine.name, state, serving, error=error, **facts)
