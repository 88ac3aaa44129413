"""Keeping a node's engines on its newest version, whatever happens to them."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from pulsecast.integrations.engines.interface import AsleepError, Engine, EngineError, SilentError
from pulsecast.node import BlockingSubscriber, Update, journal
from pulsecast.node.runtime.status import EngineStatus
from pulsecast.node.store.weights import locked
from pulsecast.node.subscribe.attaching.host import Host, Reader
from pulsecast.protocol.events import Spent
from pulsecast.protocol.history import NO_ORDER
from pulsecast.protocol.wire.records import Version

CHECK_S = 1.0  # how soon a restarted engine is noticed
RETURN_S = 0.3  # for the processes that were attached before a restart to be back
SILENT_S = 0.1  # between calls to one that is down, which comes back on its start-up weights
ASLEEP_S = 0.25  # it may wake with no weights; vLLM logs each call
MAX_RETRY_S = 5.0  # after a load has failed

log = logging.getLogger("pulsecast")


class Driver:
    """All of a node's engines, each on a thread of its own, and the processes attached to it.

    The node counts as serving whatever the furthest behind of them does. With none, it serves
    its `current` folder.
    """

    def __init__(
        self, subscriber: BlockingSubscriber, state_dir: Path, engines: Sequence[Engine]
    ) -> None:
        self._subscriber, self._lock = subscriber, threading.Lock()
        self._replicas = [_Replica(engine, subscriber, self._report) for engine in engines]
        self._host = Host(subscriber, state_dir, self._report)
        self._current: Version | None = None
        self._has_settled = False
        self._reported: object = None, False, []

    def __enter__(self) -> Self:
        self._subscriber._on_withdrawn = self._withdrawn
        self._report()
        self._host.__enter__()
        threading.Timer(RETURN_S, self._settle).start()
        for replica in self._replicas:
            threading.Thread(target=replica.run, name=replica.status.name, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
        self._host.__exit__()

    def release(self) -> None:
        """Stop driving, and leave each engine answering if that is safe. Any thread may call it."""
        for replica in self._replicas:
            replica.stop()

    def arrived(self, update: Update) -> None:
        self._current = update._local.version if update.folder else None
        self._host.arrived(update)
        self._report()
        for replica in self._replicas:
            replica.waker.set()

    def _withdrawn(self) -> None:
        """A folder that is damaged does not count as served."""
        self._current = None
        self._report()

    def _settle(self) -> None:
        self._has_settled = True
        self._report()

    def _report(self) -> None:
        with self._lock:
            engines = [r.status for r in self._replicas]
            served = [r.serving._local.version if r.serving else None for r in self._replicas]
            driven = {engine.name for engine in engines}  # whose workers attach under its name
            for reader in self._host.readers:
                if reader.state.name not in driven:
                    engines.append(_status_of(reader))
                    served.append(reader.serving)
            oldest = min(
                served or [self._current if self._has_settled else None],
                key=lambda v: v.order if v else NO_ORDER,
            )
            is_verified = bool(oldest and engines) and all(engine.verified for engine in engines)
            if (oldest, is_verified, engines) != self._reported:
                self._reported = oldest, is_verified, engines
                self._subscriber._report(oldest, is_verified, engines, self._spent_on(oldest))

    def _spent_on(self, version: Version | None) -> Spent:
        """By the slowest engine. One that is driven is timed here, but verifies in its workers."""
        states = [r.state for r in self._host.readers if version and r.serving is version]
        verification_s = max((state.verification_s for state in states), default=0.0)
        there = [r for r in self._replicas if r.serving and r.serving._local.version is version]
        pauses_s = [replica.pause_s - verification_s for replica in there]
        return Spent(max([0.0, *pauses_s, *(state.pause_s for state in states)]), verification_s)


def _status_of(reader: Reader) -> EngineStatus:
    manifest = reader.serving.manifest if reader.serving else None
    return EngineStatus(
        name="".join(filter(str.isprintable, reader.state.name))[:100],
        state="serving" if manifest else "starting",
        since=reader.since,
        step=manifest.step if manifest else None,
        hash=manifest.result.hex() if manifest else None,
        verified=manifest is not None and reader.state.is_verified,
    )


class _Replica:
    """One engine and its state. `run` is its thread; any other may read it, wake it or stop it."""

    def __init__(
        self, engine: Engine, subscriber: BlockingSubscriber, on_change: Callable[[], None]
    ) -> None:
        self.status = EngineStatus(name=engine.name, state="starting", since=time.time())
        self.serving: Update | None = None  # also while it loads the next
        self.pause_s = 0.0  # of its last load
        self.waker = threading.Event()
        self._engine, self._subscriber, self._on_change = engine, subscriber, on_change
        self._loaded: Update | None = None  # also while it does not answer, or is half loaded
        self._tried: Update | None = None
        self._is_whole = self._is_verified = self._is_stopping = False
        self._folder_lock = contextlib.ExitStack()

    def run(self) -> None:
        wait_s = 0.0
        while True:
            self.waker.wait(wait_s)
            self.waker.clear()
            if self._is_stopping:
                return
            try:
                if update := self._subscriber.latest:
                    self._bring_to(update)
                wait_s = CHECK_S
            except AsleepError as error:
                wait_s = ASLEEP_S
                self._enter("asleep", None, str(error))
            except Exception as error:  # whatever it is, this thread must live to try again
                if not isinstance(error, EngineError | OSError | ValueError | RecursionError):
                    log.exception("internal error")
                is_urgent = self.serving or isinstance(error, SilentError)
                wait_s = SILENT_S if is_urgent else min(2 * wait_s + 0.1, MAX_RETRY_S)
                self._enter("failed", None, f"{error}; trying again")

    def stop(self) -> None:
        self._is_stopping = True
        self.waker.set()
        with contextlib.suppress(EngineError):
            self._engine.release()

    def _bring_to(self, update: Update) -> None:
        engine, loaded = self._engine, self._loaded
        if loaded and self._is_whole and not engine.still_serves(loaded):
            log.warning("%s is no longer serving step %d; reloading it", engine.name, loaded.step)
            self._loaded = loaded = None  # it has restarted, perhaps on another model
            self._enter("starting", None)
        serving = loaded if self._is_whole else None
        if update is serving:  # one that was only too busy to answer is spared a load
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
            update._local.check_folder()
        self._tried = update
        if engine.pauses and self.status.state != "failed":
            self._enter("loading", self.serving)
        with contextlib.ExitStack() as lock:
            if update.folder:
                lock.enter_context(locked(update.folder))
            self._is_whole, paused_at = False, time.monotonic()
            self._is_verified = engine.load(update)
            self.pause_s = (time.monotonic() - paused_at) * engine.pauses
            self._loaded, self._is_whole = update, True
            self._folder_lock.close()
            if engine.pauses:  # SGLang goes back to this folder if its next load fails
                self._folder_lock = lock.pop_all()
        text = f"{engine.name} serves step {update.step}, after {time.monotonic() - started:.2f} s"
        journal.record("served", text, step=update.step, hash=update.hash, engine=engine.name)
        self._enter("serving", update)

    def _enter(self, state: str, serving: Update | None, error: str | None = None) -> None:
        last = self.status
        if error and error != last.error:
            self._subscriber._report_error(
                f"{last.name}: {error}", lambda: self.status.error != error
            )
        if (state, serving, error) != (last.state, self.serving, last.error):
            self.serving = serving
            self.status = EngineStatus(
                name=last.name,
                state=state,
                since=last.since if state == last.state else time.time(),
                step=serving.step if serving else None,
                hash=serving.hash if serving else None,
                verified=serving is not None and self._is_verified,
                error=error,
            )
            self._on_change()
