"""SGLang, driven by its HTTP routes."""

import contextlib
import logging
import threading
from pathlib import Path
from typing import Any

from pulsecast.integrations.engines import vetting
from pulsecast.integrations.engines.interface import EngineError
from pulsecast.integrations.engines.servers import (
    HALF_LOADED,
    LOADING,
    PROBE_S,
    SLOW_S,
    Server,
    ServerRefusedError,
    config_in,
    label,
)
from pulsecast.node import Update

log = logging.getLogger("pulsecast")


class Sglang(Server):
    """An SGLang server. One route drains it, loads, clears the cache and labels the version."""

    _ADAPTER_ROUTE, _ADAPTER_HINT = "/load_lora_adapter", "start SGLang with --enable-lora"

    def __init__(
        self, url: str, pause_mode: str, api_key: str | None, adapter_name: str, state_dir: Path
    ) -> None:
        super().__init__("SGLang", url, api_key, adapter_name, state_dir)
        self._pause_mode, self._loading, self._is_released = pause_mode, threading.Lock(), False

    def prepare(self, update: Update) -> None:
        """It has no way to."""

    def load(self, update: Update) -> str | None:
        found = self._look()  # so that one which is down is not taken for one whose load failed
        self._labels |= {found, LOADING, label(update)}
        if vetting.is_adapter(update):
            if self._is_torn:
                raise EngineError(HALF_LOADED)
            if self._is_held:  # it has restarted, and so has its base model and no adapter
                self._let_go()
            self._load_adapter(update)
        else:
            with self._loading:
                if self._is_released:
                    raise EngineError("the node is stopping")
                self._load_weights(update)
                self._let_go()  # an earlier node may have paused it, too
        self._labelled(update)
        return "it reloads each folder by itself"

    def still_serves(self, update: Update) -> bool:
        if is_current := super().still_serves(update):
            self._call("/server_info")  # its scheduler answers this, and without /health's sleep
        return is_current

    def log_probabilities(self, prompts: list[list[int]]) -> list[list[float]]:
        body = {"return_logprob": True, "logprob_start_len": 0}
        asked = body | {"sampling_params": {"max_new_tokens": 0}}
        answers = (self._call("/generate", asked | {"input_ids": each}, SLOW_S) for each in prompts)
        return [[row[0] for row in a["meta_info"]["input_token_logprobs"][1:]] for a in answers]

    def release(self) -> None:
        """It waits for a load to end, since the server would stay paused otherwise."""
        if self._loading.locked() and not self._is_released:
            log.warning("waiting for %s to load; a second signal leaves it paused", self.name)
        self._is_released = True
        with self._loading:
            self._let_go_if_untouched()

    def _label(self) -> str:
        return str(self._call("/model_info", timeout_s=PROBE_S).get("weight_version"))

    def _describe(self) -> dict[str, Any]:
        if self._call_if_there("/server_info").get("enable_memory_saver"):
            self._let_go_if_untouched()
            raise EngineError(
                "it can give up its weights, and no route shows when it has; start it without "
                "--enable-memory-saver"
            )
        return config_in(self._call("/model_info", timeout_s=PROBE_S).get("model_path"))

    def _wait_for_the_engine(self) -> None:
        self._call_if_there("/server_info")

    def _pause(self) -> None:
        """Retracted requests wait, and go on afterwards with a recomputed cache."""
        mode = "abort" if self._pause_mode == "abort" else "retract"
        self._call_if_there("/pause_generation", {"mode": mode})

    def _let_go(self) -> None:
        self._call_if_there("/continue_generation", {})
        self._is_held = False

    def _load_weights(self, update: Update) -> None:
        body = {"model_path": str(update.folder), "weight_version": label(update)}
        flags = {"flush_cache": True, "abort_all_requests": self._pause_mode == "abort"}
        self._is_torn = True
        try:
            if self._pause_mode != "wait":  # or else the route itself waits for the requests
                self._pause()
            self._call("/update_weights_from_disk", body | flags, SLOW_S)
        except EngineError:
            with contextlib.suppress(EngineError):
                self._hold()
                self._relabel(LOADING)  # for the next node
            raise
        self._is_torn = False

    def _load_adapter(self, update: Update) -> None:
        """Unloading waits for the adapter's requests. A new one waits too, and then loads it."""
        assert update.folder
        named, link = {"lora_name": self._adapter_name}, str(self._adapter_link)
        if was_loaded := self._link_adapter(update.folder):
            self._call("/unload_lora_adapter", named, SLOW_S)
        try:
            self._relabel(label(update))
            self._call(self._ADAPTER_ROUTE, named | {"lora_path": link}, SLOW_S)
        except EngineError as error:
            if (
                isinstance(error, ServerRefusedError)
                and was_loaded
                and self._path_of_adapter() == link
            ):
                return
            with contextlib.suppress(EngineError):
                self._relabel(LOADING)
            raise
