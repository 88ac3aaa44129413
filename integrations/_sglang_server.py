"""SGLang, driven by its HTTP routes."""

import contextlib

from pulsecast.integrations import _vetting
from pulsecast.integrations._engines import EngineError
from pulsecast.integrations._servers import (
    LOADING,
    PROBE_S,
    QUICK_S,
    SLOW_S,
    NoSuchRouteError,
    RefusedError,
    Server,
    label,
)
from pulsecast.node import Update


class Sglang(Server):
    """An SGLang server. One route drains it, loads, clears the cache and labels the version."""

    _ADAPTER_ROUTE, _ADAPTER_HINT = "/load_lora_adapter", "start SGLang with --enable-lora"

    def __init__(self, url: str, pause_mode: str, api_key: str | None, adapter_name: str) -> None:
        super().__init__("SGLang", url, api_key, adapter_name)
        self._abort = pause_mode == "abort"

    def load(self, update: Update) -> bool:
        self._label()  # so that one which is down is not taken for one whose load failed
        if _vetting.is_adapter(update._local):
            self._load_adapter(update)
            return False
        body = {"model_path": str(update.folder), "weight_version": label(update)}
        try:
            if self._abort:
                self._call_if_there("/pause_generation", {"mode": "abort"})
            self._call(
                "/update_weights_from_disk",
                body | {"flush_cache": True, "abort_all_requests": self._abort},
                SLOW_S,
            )
        except EngineError:
            with contextlib.suppress(EngineError):
                self._call("/pause_generation", {"mode": "abort"})
            raise
        self._call_if_there("/continue_generation", {})  # an earlier node may have paused it
        return False

    def still_serves(self, update: Update) -> bool:
        self._call("/health", timeout_s=QUICK_S)  # which has the scheduler make a token
        return self._label() == label(update)

    def release(self) -> None:
        """It is paused only while it loads, or because a load has failed."""

    def _label(self) -> object:
        try:
            info = self._call("/model_info", timeout_s=PROBE_S)
        except NoSuchRouteError:  # older releases have only the route that newer ones warn about
            info = self._call("/get_model_info", timeout_s=PROBE_S)
        return info.get("weight_version")

    def _load_adapter(self, update: Update) -> None:
        """Unloading waits for the adapter's requests, and new ones are refused until it is back."""
        named = {"lora_name": self._adapter_name}
        with contextlib.suppress(RefusedError):  # there may be none; loading fails if one is left
            self._call("/unload_lora_adapter", named, SLOW_S)
        version = {"new_version": label(update), "abort_all_requests": False}
        try:
            self._call("/update_weight_version", version)
            self._call(self._ADAPTER_ROUTE, named | {"lora_path": str(update.folder)}, SLOW_S)
        except EngineError:
            with contextlib.suppress(EngineError):
                self._call("/update_weight_version", version | {"new_version": LOADING})
            raise
