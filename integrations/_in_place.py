"""Runs inside each of an engine's workers: taking its model from one version to the next."""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from pulsecast.codec.kernels import sums
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.integrations import _vetting
from pulsecast.integrations._servers import LOADING, label
from pulsecast.node import NodeError, Update, attach
from pulsecast.node.tensors.engine_map import EngineMap, Loader, Step
from pulsecast.protocol.events import Spent

WAIT_S = 600.0  # for a version to reach this host, when an engine spans several

log = logging.getLogger("pulsecast")


class _Prepared(NamedTuple):
    update: Update
    step: Step | None  # None if it has to be loaded in full


class InPlace:
    """One worker's model, its attachment to the node, and the version that it holds.

    Call it from the worker's own thread. It prepares on another, while the engine goes on.
    """

    def __init__(self, model: Any, load: Loader, state_dir: str, name: str | None = None) -> None:
        self.state_dir, self._model, self._load = state_dir, model, load
        self._host = attach(state_dir, name=name)
        if self._host._presence is None:
            self._host.close()
            raise NodeError(f"this user runs no `pulsecast node --dir {state_dir}` on this machine")
        # More than one, so that a wait for a version that is no longer wanted holds nothing up.
        self._helper = ThreadPoolExecutor(4, "pulsecast-prepare")
        self._label: str | None = None
        self._map: EngineMap | None = None
        self._holds: bytes | None = None
        self._is_torn = self._needs_all = False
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
        """Only while the engine is paused. Returns whether every tensor has been verified.

        `found` is the engine's label, which shows whether someone else has loaded it meanwhile.
        If it raises, the engine must answer no request until a call has succeeded.
        """
        started_at, self._verification_s = time.monotonic(), 0.0
        self.prepare(**wanted)
        assert self._next
        future, self._next = self._next[1], None
        update, step = future.result()
        was_torn, self._is_torn, self._holds = found == LOADING or self._is_torn, True, None
        step = step if found in (None, self._label) else None
        try:
            with torch.no_grad():
                if was_torn or step is None or not self._write(update, step):
                    self._load_in_full(update, was_torn)
        except BaseException:
            self._host._served(None)
            raise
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
        if reason := _vetting.objection(update._local, None):
            raise NodeError(f"step {update.step} cannot be loaded: {reason}")
        known = self._map
        if known and self._holds and known.layout.hash == update._local.layout.hash:
            delta = update._since(self._holds)
            try:
                return _Prepared(update, known.prepare(delta))
            except torch.cuda.OutOfMemoryError:  # whole tensors need no room on the device
                return _Prepared(update, known.prepare(dict.fromkeys(delta)))
        sums.warm_up({DTYPES[block.dtype].lane_bytes for block in update._local.layout.blocks})
        return _Prepared(update, None)

    def _write(self, update: Update, step: Step) -> bool:
        """Returns False if a full load is needed after all."""
        known = self._map
        assert known
        try:
            is_right = known.is_current and known.write(step, update._local.tensors)
        except (RuntimeError, ValueError, KeyError, AssertionError) as error:
            is_full = isinstance(error, torch.cuda.OutOfMemoryError)
            if is_full or self._needs_all or not step.needs_loader:
                raise
            log.warning("the loader wants every tensor (%r); it gets them from now on", error)
            self._needs_all = True
            self._load_in_full(update, was_torn=True)
            return True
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
        local, self._map = update._local, None
        names = local.layout.tensors.keys() - local.listing.side_tensors
        # vLLM keeps the layers that a failed load had begun, and may finish them with its data.
        for _ in range(1 + was_torn):
            known = EngineMap(self._model, self._load, local.layout, names, local.tensors)
        if self._needs_all:
            known.give_all_to_the_loader()
        self._map = known
        if known.unfilled:
            log.warning(
                "step %d does not fill the engine's %s, so it cannot be verified",
                update.step,
                ", ".join(known.unfilled[:3]),
            )
        if known.whole:
            log.warning(
                "the engine converts %d of %d tensors, such as %r; those are reloaded whole at "
                "each version, and cannot be verified",
                len(known.whole),
                len(names),
                min(known.whole),
            )
