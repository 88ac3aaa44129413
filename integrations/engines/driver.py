"""Keeping a node's engines on its newest version, whatever happens to them."""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from typing import Any, Self

from pulsecast.integrations.engines.interface import AsleepError, Engine, EngineError, SilentError
from pulsecast.node import BlockingSubscriber, NodeError, Update, journal

CHECK_S = 1.0  # how soon a restarted engine is noticed
SILENT_S = 0.1  # between calls to one that is down, which comes back on its start-up weights
ASLEEP_S = 0.25  # it may wake with no weights; vLLM logs each call
MAX_RETRY_S = 5.0  # after a load has failed

log = logging.getLogger("pulsecast")


class Driver:
    """All of a node's engines, each on a thread of its own."""

    def __init__(self, subscriber: BlockingSubscriber, engines: Sequence[Engine]) -> None:
        self._replicas = [_Replica(engine, subscriber) for engine in engines]

    def __enter__(self) -> Self:
        for replica in self._replicas:
            replica.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        """Stop driving, and leave each engine answering if that is safe. Any thread may call it."""
        for replica in self._replicas:
            replica.stop()

    def arrived(self, _: Update) -> None:
        for replica in self._replicas:
            replica.waker.set()


class _Replica:
    """One engine and its state. Any thread may wake it or stop it."""

    def __init__(self, engine: Engine, subscriber: BlockingSubscriber) -> None:
        self.waker = threading.Event()
        self._engine, self._subscriber = engine, subscriber
        self._state, self._pause_s = "starting", 0.0
        self._serving: Update | None = None  # also while it loads the next
        self._loaded: Update | None = None  # also while it does not answer, or is half loaded
        self._tried: Update | None = None
        self._is_whole = self._is_stopping = self._has_offered = False
        self._unverified: str | None = None  # why what it has loaded is not verified
        self._folder_lock = contextlib.ExitStack()

    def start(self) -> None:
        self._enter("starting", None)
        threading.Thread(target=self._run, name=self._engine.name, daemon=True).start()

    def _run(self) -> None:
        wait_s = 0.0
        while True:
            self.waker.wait(wait_s)
            self.waker.clear()
            if self._is_stopping:
                return
            try:
                self._offer_seed()
                if update := self._subscriber.latest:
                    self._bring_to(update)
                wait_s = CHECK_S
            except AsleepError as error:
                wait_s = ASLEEP_S
                self._enter("asleep", None, str(error))
            except Exception as error:  # whatever it is, this thread must live to try again
                if not isinstance(error, EngineError | OSError | ValueError | RecursionError):
                    log.exception("internal error")
                is_urgent = self._serving or isinstance(error, SilentError)
                wait_s = SILENT_S if is_urgent else min(2 * wait_s + 0.1, MAX_RETRY_S)
                self._enter("failed", None, f"{error}; trying again")

    def stop(self) -> None:
        self._is_stopping = True
        self.waker.set()
        with contextlib.suppress(EngineError):
            self._engine.release()

    def _offer_seed(self) -> None:
        if not self._has_offered:
            with contextlib.suppress(EngineError, NodeError):  # if it is down, a load says so
                if model := self._engine.start_up_model():
                    self._subscriber.offer_seed(model)
                self._has_offered = True

    def _bring_to(self, update: Update) -> None:
        engine, loaded = self._engine, self._loaded
        if loaded and self._is_whole and not engine.still_serves(loaded):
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
            self._enter("loading", self._serving)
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
        journal.record("served", text, step=update.step, hash=update.hash, engine=engine.name)
        self._enter("serving", update)

    def _enter(self, state: Any, serving: Update | None, error: str | None = None) -> None:
        self._state, self._serving = state, serving
        facts: dict[str, Any] = {"pause_s": self._pause_s}
        if serving:
            facts |= {"verified": not self._unverified, "unverified": self._unverified}
        self._subscriber.report_engine(self._engine.name, state, serving, error=error, **facts)
