"""SGLang, driven by its HTTP routes."""

import contextlib
import json
import logging
import threading
from pathlib import Path
from typing import Any, cast

from pulsecast.integrations import PLUG_IN
from pulsecast.integrations.engines import vetting
from pulsecast.integrations.engines.interface import EngineError
from pulsecast.integrations.engines.servers import (
    ADAPTER_UNVERIFIED,
    HALF_LOADED,
    LOADING,
    PROBE_S,
    SLOW_S,
    Server,
    ServerRefusedError,
    config_in,
)
from pulsecast.node import Update

_NO_PLUG_IN = "it does not have pulsecast's plug-in"

log = logging.getLogger("pulsecast")


class Sglang(Server):
    """An SGLang server. One route drains it, loads, clears the cache and labels the version.

    That is the plug-in's route where it can be used, and otherwise the one that reads a folder.
    """

    _ADAPTER_ROUTE, _ADAPTER_HINT = "/load_lora_adapter", "start SGLang with --enable-lora"

    def __init__(
        self, url: str, pause_mode: str, api_key: str | None, adapter_name: str, state_dir: Path
    ) -> None:
        super().__init__("SGLang", url, api_key, adapter_name, state_dir)
        self._pause_mode, self._loading, self._is_released = pause_mode, threading.Lock(), False
        self._why_reloading = _NO_PLUG_IN

    def load(self, update: Update) -> str | None:
        # It looks first, so that one which is down is not taken for one whose load failed.
        own = self._begin_load(update, self._look())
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
                self._load_weights(update, own)
                self._let_go()  # an earlier node may have paused it, too
        self._labelled(update)
        if vetting.is_adapter(update):
            return ADAPTER_UNVERIFIED
        if self.reads_folders:
            return f"it reloads each folder, since {self._why_reloading}"
        return cast(str | None, self._report()["answer"].get("unverified"))

    def _ask_to_prepare(self, update: Update, given: dict[str, str]) -> bool:
        if has_finished := self._ask_plug_in("prepare", **given):
            self._heed_plug_in(update)
        return has_finished

    def _is_untouched(self, update: Update) -> bool:
        report = self._report()  # its scheduler answers this, and without /health's sleep
        if report.get("is_touched") and not (self.reads_folders or vetting.is_adapter(update)):
            self._is_torn = True
            self._hold()
        return not self._is_held

    def routes(self) -> list[dict[str, str]]:
        if self.reads_folders:
            return []
        self._ask_plug_in("routes")
        return list(self._report()["answer"]["routes"])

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

    def _objection(
        self, update: Update, loaded: Update | None, config: dict[str, Any]
    ) -> str | None:
        if (self.reads_folders or vetting.is_adapter(update)) and not update.write_folder():
            cause = "it is an adapter" if vetting.is_adapter(update) else self._why_reloading
            return f"SGLang needs a folder, since {cause}; leave out --store memory and --only"
        return super()._objection(update, loaded, config)

    def _label(self) -> str:
        return str(self._call("/model_info", timeout_s=PROBE_S).get("weight_version"))

    def _describe(self) -> dict[str, Any]:
        info = self._call_if_there("/server_info")
        report = _report_in(info)
        self._is_torn |= bool(report.get("is_torn"))
        if info.get("enable_memory_saver"):
            self._let_go_if_untouched()
            raise EngineError(
                "it can give up its weights, and no route shows when it has; start it without "
                "--enable-memory-saver"
            )
        self.reads_folders, self._why_reloading = not report, _NO_PLUG_IN
        if report and report.get("plug_in") != PLUG_IN:
            self._fall_back("it has another release of pulsecast")
        elif cause := report.get("obstacle"):
            self._fall_back(cause)
        if not self.reads_folders:
            return dict(report["config"])
        return config_in(self._call("/model_info", timeout_s=PROBE_S).get("model_path"))

    def _report(self) -> dict[str, Any]:
        return _report_in(self._call("/server_info"))

    def _fall_back(self, cause: str) -> None:
        log.warning("%s loads whole versions, since %s", self.name, cause)
        self.reads_folders, self._why_reloading = True, cause

    def _ask_plug_in(self, method: str, **arguments: str) -> bool:
        """Returns whether it has finished. Its answer is then in the report."""
        body = {"server_args": {f"pulsecast_{method} {json.dumps(arguments)}": 1}}
        return all(json.loads(self._ask("/set_internal_state", body, SLOW_S)))

    def _heed_plug_in(self, update: Update) -> None:
        """Act on its answer to the last call."""
        answer = self._report().get("answer", {})
        if reason := answer.get("unfit"):  # which trying again would not change
            self._unfit = update.hash, reason
        if failure := reason or answer.get("error"):
            raise EngineError(failure)
        if cause := answer.get("obstacle"):
            self._fall_back(cause)
            if update.write_folder() is None:
                raise EngineError(f"{cause}; leave out --store memory and --only")

    def _wait_for_the_engine(self) -> None:
        self._call_if_there("/server_info")

    def _pause(self) -> None:
        """Retracted requests wait, and go on afterwards with a recomputed cache."""
        mode = "abort" if self._pause_mode == "abort" else "retract"
        self._call_if_there("/pause_generation", {"mode": mode})

    def _let_go(self) -> None:
        """Freeing torch's cache would lengthen the pause, and only a reload has filled it."""
        self._call_if_there("/continue_generation", {"torch_empty_cache": self.reads_folders})
        self._is_held = False

    def _load_weights(self, update: Update, found: str) -> None:
        """`found` is the label that it had."""
        body = {"weight_version": self._label_with(update), "flush_cache": True}
        body["abort_all_requests"] = self._pause_mode == "abort"
        self._is_torn = True
        try:
            if self._pause_mode != "wait":  # or else the route itself waits for the requests
                self._pause()
            if not self.reads_folders:
                self._apply(update, body | {"payload": {"hash": update.hash, "found": found}})
            if self.reads_folders:
                body["model_path"] = str(update.folder)
                self._call("/update_weights_from_disk", body, SLOW_S)
        except EngineError:
            with contextlib.suppress(EngineError):
                self._hold()
                self._relabel(LOADING)  # for the next node
            raise
        self._is_torn = False

    def _apply(self, update: Update, body: dict[str, Any]) -> None:
        """It may turn out that the server must read folders after all."""
        try:
            self._call("/plugin_weight_update", body | {"handler": "pulsecast"}, SLOW_S)
        except ServerRefusedError:
            self._hold()
            self._heed_plug_in(update)
            if not self.reads_folders:
                raise

    def _load_adapter(self, update: Update) -> None:
        """Unloading waits for the adapter's requests. A new one waits too, and then loads it."""
        assert update.folder
        adapter = self._adapter(update.model)
        named, link = {"lora_name": adapter.name}, str(adapter.link)
        if was_loaded := self._link_adapter(adapter, update.folder):
            self._call("/unload_lora_adapter", named, SLOW_S)
        try:
            self._relabel(self._label_with(update))
            self._call(self._ADAPTER_ROUTE, named | {"lora_path": link}, SLOW_S)
        except EngineError as error:
            if (
                isinstance(error, ServerRefusedError)
                and was_loaded
                and self._path_of(adapter) == link
            ):
                return
            with contextlib.suppress(EngineError):
                self._relabel(LOADING)
            raise


def _report_in(info: dict[str, Any]) -> dict[str, Any]:
    """What our plug-in has added to /server_info, if it is there."""
    return dict((info.get("internal_states") or [{}])[0].get("pulsecast", {}))
