"""Keeping a node's engines on its newest version, whatever happens to them."""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from typing import Self

from pulsecast.integrations._engines import Engine, EngineError
from pulsecast.node import BlockingSubscriber, Update, journal
from pulsecast.node.store.weights import locked

CHECK_S = 1.0  # how soon a restarted engine is noticed
MAX_RETRY_S = 5.0

log = logging.getLogger("pulsecast")


class Driver:
    """A thread for each engine. The node serves whatever the furthest behind of them does."""

    def __init__(self, subscriber: BlockingSubscriber, engines: Sequence[Engine]) -> None:
        self._subscriber = subscriber
        self._serving: dict[Engine, Update | None] = dict.fromkeys(engines)
        self._loaded: dict[Engine, Update] = {}
        self._wakers = {engine: threading.Event() for engine in engines}
        self._lock = threading.Lock()
        self._stopping = False

    def __enter__(self) -> Self:
        for engine in self._serving:
            threading.Thread(target=self._drive, args=[engine], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping = True
        for engine, waker in self._wakers.items():
            waker.set()
            with contextlib.suppress(EngineError):
                engine.release()

    def arrived(self, update: Update) -> None:
        if not self._serving and update.folder:  # then `current` is what it serves
            update.mark_served()
        for waker in self._wakers.values():
            waker.set()

    def _drive(self, engine: Engine) -> None:
        wait_s = 0.0
        while not self._stopping:
            self._wakers[engine].wait(wait_s)
            self._wakers[engine].clear()
            try:
                if not self._stopping:
                    self._bring_up_to_date(engine)
                wait_s = CHECK_S
            except (EngineError, OSError, ValueError, RecursionError) as error:
                wait_s = 0.1 if self._serving[engine] else min(2 * wait_s + 0.1, MAX_RETRY_S)
                self._record(engine, None)
                self._subscriber._report_error(f"{engine.name}: {error}; trying again")

    def _bring_up_to_date(self, engine: Engine) -> None:
        update = self._subscriber.latest
        if update is None:
            return
        if update is self._loaded.get(engine):  # one that was only too busy to answer is spared
            if engine.still_serves(update):
                if self._serving[engine] is None:
                    self._record(engine, update)
                return
            log.warning("%s is no longer serving step %d; reloading it", engine.name, update.step)
            self._record(engine, None)
        self._loaded.pop(engine, None)
        started = time.monotonic()
        with locked(update.folder) if update.folder else contextlib.nullcontext():
            engine.load(update)
        self._loaded[engine] = update
        text = f"{engine.name} serves step {update.step}, after {time.monotonic() - started:.2f} s"
        journal.record("served", text, step=update.step, hash=update.hash, engine=engine.name)
        self._record(engine, update)

    def _record(self, engine: Engine, update: Update | None) -> None:
        with self._lock:
            self._serving[engine] = update
            served = [update for update in self._serving.values() if update]
            if len(served) == len(self._serving):
                min(served, key=lambda update: (update.epoch, update.sequence)).mark_served()
            else:
                self._subscriber._served(None)
