"""vLLM, driven by its HTTP routes."""

import contextlib
import logging
import shutil
import threading
import time
from pathlib import Path
from typing import Any

from pulsecast.codec.files.checkpoint import CheckpointWriter
from pulsecast.codec.model.table import digest
from pulsecast.integrations import _vetting
from pulsecast.integrations._engines import EngineError
from pulsecast.integrations._feed import feeding
from pulsecast.integrations._servers import LOADING, PROBE_S, SLOW_S, RefusedError, Server, label
from pulsecast.node import Update

POLL_S = 0.02  # while workers prepare; each question costs them about a millisecond
KEPT_ADAPTERS = 4  # for requests that began on them; vLLM may read their folders again

log = logging.getLogger("pulsecast")


class Vllm(Server):
    """A vLLM server in development mode, which has the routes to pause, load and label."""

    _ROUTES_HINT = "start vLLM with VLLM_SERVER_DEV_MODE=1"
    _ADAPTER_ROUTE = "/v1/load_lora_adapter"
    _ADAPTER_HINT = "start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"

    def __init__(
        self, url: str, pause_mode: str, api_key: str | None, adapter_name: str, state_dir: Path
    ) -> None:
        super().__init__("vLLM", url, api_key, adapter_name)
        self._pause_mode, self._state_dir = pause_mode, state_dir.expanduser().absolute()
        self._adapters = self._state_dir / "adapters" / digest(self._url.encode()).hex()[:8]
        self._is_in_place = False
        self._last: Update | None = None
        self._resuming = threading.Lock()  # so that `release` cannot resume as a load begins
        self._is_paused = self._is_torn = self._is_released = False

    def prepare(self, update: Update) -> None:
        """Workers that have our plug-in attach to the node, and get the changes ready."""
        if _vetting.is_adapter(update._local):
            self._add_adapter(update)
            return
        if not (self._last and self._label() == label(self._last)):  # it may be another server
            self._is_in_place = self._can_change_in_place()
        given = {"state_dir": str(self._state_dir), "hash": update.hash, "name": self.name}
        deadline = time.monotonic() + SLOW_S
        while self._is_in_place:
            answers = self._ask_workers("pulsecast_prepare", **given)
            if cause := next(filter(None, (each.get("unattached") for each in answers)), None):
                log.warning("%s loads whole versions, since it cannot attach: %s", self.name, cause)
                self._is_in_place = False
            elif all(each.get("is_ready") for each in answers):
                return
            elif time.monotonic() > deadline:
                raise EngineError(f"its workers have not prepared step {update.step}")
            time.sleep(POLL_S)

    def load(self, update: Update) -> bool:
        self._last, found, is_verified = None, str(self._label()), False
        self._is_torn = found == LOADING  # an earlier node may have left it so
        is_adapter = _vetting.is_adapter(update._local)
        if self._is_torn and is_adapter:
            raise EngineError("its base model is half loaded; restart it, or publish a whole model")
        # Waiting would let requests that an earlier pause has frozen run on half-loaded weights.
        mode = "keep" if self._is_torn and self._pause_mode == "wait" else self._pause_mode
        try:
            self._is_paused = True
            self._call(f"/pause?mode={mode}", {}, SLOW_S)
            with self._resuming:
                if self._is_released:
                    raise EngineError("the node is stopping")
                self._is_torn = not is_adapter
            if is_adapter:
                self._load_adapter(self._adapter_name, self._adapters / label(update))
            else:
                self._call("/update_weight_version", {"new_version": LOADING})
                is_verified = self._load_weights(update, found)
            self._call("/reset_prefix_cache?reset_running_requests=true", {}, SLOW_S)
            self._call("/update_weight_version", {"new_version": label(update)})
            self._is_torn = False
        finally:
            self._resume_if_whole()
        self._last = update
        return is_verified

    def still_serves(self, update: Update) -> bool:
        return self._label() == label(update) and not self._is_paused

    def release(self) -> None:
        self._is_released = True
        self._resume_if_whole()
        if self._is_torn:
            log.warning("%s is half loaded, so it stays paused until a node loads it", self.name)

    def _label(self) -> object:
        self._call("/is_paused", timeout_s=PROBE_S)  # which, unlike /health, asks the engine's core
        return self._call("/weight_info", timeout_s=PROBE_S).get("weight_version")

    def _can_change_in_place(self) -> bool:
        """A method that workers lack must not be called: their answers would fall out of step."""
        info = self._call_if_there("/server_info?config_format=json")
        if "VLLM_PULSECAST" not in info.get("vllm_env", {}):
            return False
        # vLLM gives only the first replica's answers, so another's failure would go unseen.
        if info["vllm_config"]["parallel_config"]["data_parallel_size"] > 1:
            log.warning("%s loads whole versions, since it is data parallel", self.name)
            return False
        return True

    def _ask_workers(self, method: str, **arguments: str) -> list[Any]:
        body = {"method": method, "kwargs": arguments}
        answers: list[Any] = self._call("/collective_rpc", body, SLOW_S).get("results", [])
        for answer in answers:
            if isinstance(answer, dict) and answer.get("error"):
                raise EngineError(answer["error"])
        return answers

    def _load_weights(self, update: Update, found: str) -> bool:
        """`found` is the label that it had."""
        if self._is_in_place:
            answers = self._ask_workers("pulsecast_apply", hash=update.hash, found=found)
            return all(answer["is_verified"] for answer in answers)
        # vLLM keeps the layers that a failed load had begun, and may finish them with its data.
        for _ in range(1 + (found == LOADING)):
            if update.folder:
                self._ask_workers("reload_weights", weights_path=str(update.folder))
            else:
                with feeding(update) as address:
                    self._ask_workers("pulsecast_load", address=address)
        return False

    def _add_adapter(self, update: Update) -> None:
        """Under a name of this version's own, which needs no pause and shows that it loads."""
        local, folder = update._local, self._adapters / label(update)
        files = CheckpointWriter(folder, local.listing)
        for block in local.layout.blocks:
            files.write(block, local.fetch(block))
        folder.touch()
        self._load_adapter(f"{self._adapter_name}-{folder.name}", folder)
        folders = sorted(self._adapters.iterdir(), key=lambda path: path.stat().st_mtime_ns)
        for old in folders[:-KEPT_ADAPTERS]:
            self._unload_adapter(f"{self._adapter_name}-{old.name}")
            shutil.rmtree(old)

    def _load_adapter(self, name: str, folder: Path) -> None:
        """Not with `load_inplace`, after which requests of two versions overwrite each other's."""
        self._unload_adapter(name)
        self._call(self._ADAPTER_ROUTE, {"lora_name": name, "lora_path": str(folder)}, SLOW_S)

    def _unload_adapter(self, name: str) -> None:
        with contextlib.suppress(RefusedError):  # there may be none; loading fails if one is left
            self._call("/v1/unload_lora_adapter", {"lora_name": name}, SLOW_S)

    def _resume_if_whole(self) -> None:
        with self._resuming:
            if self._is_paused and not self._is_torn:
                self._call("/resume", {})
                self._is_paused = False
