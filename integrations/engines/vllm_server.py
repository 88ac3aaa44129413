"""vLLM, driven by its HTTP routes."""

import contextlib
import logging
import re
import shutil
import threading
from pathlib import Path
from typing import Any, cast

from pulsecast.codec.files.durable import replace_file
from pulsecast.integrations import MOVES_EXPERTS, PLUG_IN
from pulsecast.integrations.engines import vetting
from pulsecast.integrations.engines.interface import AsleepError, EngineError
from pulsecast.integrations.engines.servers import (
    ADAPTER_UNVERIFIED,
    HALF_LOADED,
    LOADING,
    PROBE_S,
    QUESTION,
    SLOW_S,
    NoSuchRouteError,
    Server,
    ServerRefusedError,
    config_in,
    label,
)
from pulsecast.node import Update
from pulsecast.node.tensors import configs
from pulsecast.protocol.wire.grants import DEFAULT

KEPT_ADAPTERS = 4  # for requests that began on them; vLLM may read their folders again
_REPLICAS = "it is data parallel, and passes on only its first replica's answers"  # others raise
_UNATTACHED = "its workers cannot attach to the node, so they reload each folder"
_NO_PLUG_IN = "pulsecast is not installed in its environment, so it reloads each folder"
_AWAKE = re.compile(rb'^vllm:engine_sleep_state\{.*sleep_state="awake".*\} (\d)', re.M)

log = logging.getLogger("pulsecast")


class _UnfitError(EngineError):
    """Its workers have found that no route gives it this version's weights."""


class Vllm(Server):
    """A vLLM server in development mode, which has the routes to pause, load and label."""

    _ROUTES_HINT = "start vLLM with VLLM_SERVER_DEV_MODE=1"
    _ADAPTER_ROUTE = "/v1/load_lora_adapter"
    _ADAPTER_HINT = "start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"

    def __init__(
        self, url: str, pause_mode: str, api_key: str | None, adapter_name: str, state_dir: Path
    ) -> None:
        super().__init__("vLLM", url, api_key, adapter_name, state_dir)
        self._pause_mode = pause_mode
        self._pause_mark = self._adapter(DEFAULT).folder.with_suffix(".paused")  # for the next node
        self._has_plug_in = self._is_on_cpu = self._has_replicas = False
        self._resuming = threading.Lock()  # so that `release` cannot resume as a load begins
        self._is_released = self._has_slept = False

    def prepare(self, update: Update) -> None:
        if vetting.is_adapter(update):
            self._add_adapter(update)
        super().prepare(update)

    def load(self, update: Update) -> str | None:
        found, unverified = self._look(), cast(str | None, ADAPTER_UNVERIFIED)
        self._is_torn |= found == LOADING  # an earlier node may have left it so
        is_adapter = vetting.is_adapter(update)
        if self._is_torn and is_adapter:
            raise EngineError(HALF_LOADED)
        try:
            self._pause()
            with self._resuming:
                if self._is_released:
                    raise EngineError("the node is stopping")
                self._is_torn = not is_adapter
            own = self._begin_load(update, found)
            if is_adapter:
                self._share_adapter(update)
            else:
                self._relabel(LOADING)
                unverified = self._load_weights(update, own)
            self._call("/reset_prefix_cache?reset_running_requests=true", {}, SLOW_S)
            self._relabel(self._label_with(update))
            self._is_torn = self._has_slept = False
            self._labelled(update)
        finally:
            self._resume_if_whole()
        return unverified

    def _ask_to_prepare(self, update: Update, given: dict[str, str]) -> bool:
        answers = self._ask_plug_in("prepare", SLOW_S, **given)
        if cause := next(filter(None, (each.get("unattached") for each in answers)), None):
            log.warning("%s loads whole versions, since it cannot attach: %s", self.name, cause)
            self.reads_folders = True
            if update.write_folder() is None:
                raise EngineError(f"its workers cannot attach to this node: {cause}")
        return self.reads_folders or all(each.get("is_ready") for each in answers)

    def _is_untouched(self, update: Update) -> bool:
        if self._is_paused:
            return False
        if vetting.is_adapter(update):  # its base model is the user's to look after
            return True
        # After a deep sleep its weights are gone, and its label is not.
        answers = self._ask_plug_in("describe", PROBE_S) if self._has_plug_in else ()
        if any(each["is_touched"] for each in answers) if answers else self._has_slept:
            self._is_torn = True
            self._hold()
        return not self._is_held

    def routes(self) -> list[dict[str, str]]:
        answers = () if self.reads_folders else self._ask_plug_in("routes")
        return [each["routes"] for each in answers]

    def log_probabilities(self, prompts: list[list[int]]) -> list[list[float]]:
        model, found = self._call("/v1/models")["data"][0]["id"], []
        for tokens in prompts:
            body = {"model": model, "prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
            answer = self._call("/v1/completions", body, SLOW_S)["choices"][0]["prompt_logprobs"]
            pairs = zip(answer[1:], tokens[1:], strict=True)
            found.append([each[str(token)]["logprob"] for each, token in pairs])
        return found

    def release(self) -> None:
        self._is_released = True
        self._let_go_if_untouched()
        self._resume_if_whole()
        if self._is_paused:
            log.warning("%s has no version, so it stays paused until a node loads it", self.name)

    def _objection(
        self, update: Update, loaded: Update | None, config: dict[str, Any]
    ) -> str | None:
        if self.reads_folders and not vetting.is_adapter(update) and not update.write_folder():
            return (
                "vLLM cannot attach to this node, and a memory store has no folder to load; "
                "install pulsecast in its environment and run both as one user in one network "
                "namespace, or leave out --store memory and --only"
            )
        if self._is_on_cpu and not self._has_plug_in and not vetting.is_adapter(update):
            has_experts = any(".experts." in name for name in update.specs)
            if has_experts or any(map(configs.is_tied, (config, vetting.config_of(update)))):
                return (
                    "on CPUs, vLLM's own reload gets a tied head and experts wrong; install "
                    "pulsecast in its environment, and restart it"
                )
        return super()._objection(update, loaded, config)

    def _label(self) -> str:
        """The first route, unlike /health, asks the engine's core."""
        is_still = self._call("/is_sleeping", timeout_s=PROBE_S).get("is_sleeping")
        found = str(self._call("/weight_info", timeout_s=PROBE_S).get("weight_version"))
        if is_still and self._is_asleep(found):
            self._has_slept, self._is_paused = True, False  # whoever wakes it resumes it
            raise AsleepError("it is asleep, or was paused by another program")
        is_unfit = self._is_held or (self._is_torn and found in self._labels)
        if is_unfit and self._is_owner and not is_still:
            self._pause()  # someone has resumed it, or has woken it
        return found

    def _is_asleep(self, found: str) -> bool:
        """vLLM calls a server that is only paused sleeping too. Its metrics tell the two apart."""
        with contextlib.suppress(NoSuchRouteError):
            if states := _AWAKE.findall(self._ask("/metrics", timeout_s=PROBE_S)):
                return b"0" in states
        is_ours = self._is_paused or found == LOADING or QUESTION.fullmatch(found)
        return not (is_ours or self._pause_mark.exists())

    def _wait_for_the_engine(self) -> None:
        self._call("/is_sleeping", timeout_s=SLOW_S)

    def _describe(self) -> dict[str, Any]:
        """A method that workers lack must not be called: their answers would fall out of step."""
        info = self._call_if_there("/server_info?config_format=json")
        settings, plug_in = (
            info.get("vllm_config", {}),
            info.get("vllm_env", {}).get("VLLM_PULSECAST"),
        )
        if plug_in not in (None, PLUG_IN):
            raise EngineError(
                "it has another release of pulsecast; install this one, and restart it"
            )
        parallel = settings.get("parallel_config", {})
        if parallel.get("enable_eplb"):
            self._let_go_if_untouched()
            raise EngineError(MOVES_EXPERTS)
        self._has_plug_in = plug_in is not None
        self._is_on_cpu = settings.get("device_config", {}).get("device") == "cpu"
        self.reads_folders = not self._has_plug_in
        self._has_replicas = parallel.get("data_parallel_size", 1) > 1
        if not self._has_plug_in:
            return config_in(settings.get("model_config", {}).get("model"))
        return dict(self._ask_plug_in("describe", with_config="1")[-1]["config"])  # the head's

    def _pause(self) -> None:
        """Waiting would let requests that an earlier pause has frozen run on unknown weights."""
        is_frozen = self._pause_mode == "wait" and (self._is_torn or self._is_paused)
        with contextlib.suppress(OSError):
            self._pause_mark.parent.mkdir(exist_ok=True)
            self._pause_mark.touch()
        self._is_paused = True
        self._call(f"/pause?mode={'keep' if is_frozen else self._pause_mode}", {}, SLOW_S)

    def _let_go(self) -> None:
        self._is_held = False
        self._resume_if_whole()

    def _ask_workers(self, method: str, timeout_s: float = SLOW_S, **arguments: str) -> list[Any]:
        body = {"method": method, "kwargs": arguments}
        answers: list[Any] = self._call("/collective_rpc", body, timeout_s).get("results", [None])
        if not answers:
            raise EngineError(f"no worker has answered {method}")
        failures = [each for each in answers if isinstance(each, dict) and each.get("error")]
        for failure in sorted(failures, key=lambda each: not each.get("is_unfit")):
            raise (_UnfitError if failure.get("is_unfit") else EngineError)(failure["error"])
        return answers

    def _ask_plug_in(self, method: str, timeout_s: float = SLOW_S, **arguments: str) -> list[Any]:
        answers = self._ask_workers(f"pulsecast_{method}", timeout_s, **arguments)
        if not all(answer and isinstance(answer, dict) for answer in answers):
            raise EngineError(f"a worker has given an empty answer to pulsecast_{method}")
        return answers

    def _load_weights(self, update: Update, found: str) -> str | None:
        """Returns why it is not verified. `found` is the label that it had."""
        try:
            if not self.reads_folders:
                answers = self._ask_plug_in("apply", hash=update.hash, found=found)
                causes = (each["unverified"] for each in answers)
                return next(filter(None, causes), _REPLICAS if self._has_replicas else None)
            # vLLM keeps the layers that a failed load had begun, and may finish them with its data.
            for _ in range(1 + (found == LOADING)):
                self._reload(update)
        except _UnfitError as error:  # which trying again would not change
            self._unfit = update.hash, str(error)
            raise
        return _UNATTACHED if self._has_plug_in else _NO_PLUG_IN

    def _reload(self, update: Update) -> None:
        if self._has_plug_in:
            self._ask_plug_in("reload", folder=str(update.folder))
        else:
            self._ask_workers("reload_weights", weights_path=str(update.folder))

    def _add_adapter(self, update: Update) -> None:
        """Under a name of this version's own, which needs no pause and shows that it loads."""
        adapter = self._adapter(update.model)
        update.save(folder := adapter.folder / label(update))
        folder.touch()
        self._load_adapter(f"{adapter.name}-{folder.name}", folder)
        folders = sorted(adapter.folder.iterdir(), key=lambda path: path.stat().st_mtime_ns)
        for old in folders[:-KEPT_ADAPTERS]:
            self._unload_adapter(f"{adapter.name}-{old.name}")
            shutil.rmtree(old)

    def _share_adapter(self, update: Update) -> None:
        """The name stays, or requests would get 404. Workers that forget it read the link again.

        With `load_inplace`, vLLM 0.32 would read the adapter again for every token.
        """
        adapter = self._adapter(update.model)
        folder, number_file = adapter.folder / label(update), adapter.folder.with_suffix(".id")
        if self._link_adapter(adapter, folder) == str(adapter.link) and number_file.exists():
            body = {"method": "remove_lora", "args": [int(number_file.read_bytes())]}
            self._call("/collective_rpc", body, SLOW_S)
        else:
            number_file.unlink(missing_ok=True)
            self._load_adapter(adapter.name, adapter.link)
            newest = max(self._ask_workers("list_loras")[0])  # vLLM numbers them in order
            replace_file(number_file, str(newest).encode())

    def _load_adapter(self, name: str, folder: Path) -> None:
        self._unload_adapter(name)
        self._call(self._ADAPTER_ROUTE, {"lora_name": name, "lora_path": str(folder)}, SLOW_S)

    def _unload_adapter(self, name: str) -> None:
        with contextlib.suppress(
            ServerRefusedError
        ):  # there may be none; loading fails if one is left
            self._call("/v1/unload_lora_adapter", {"lora_name": name}, SLOW_S)

    def _resume_if_whole(self) -> None:
        with self._resuming:
            if self._is_paused and not (self._is_torn or self._is_held):
                self._call("/resume", {})
                self._is_paused = False
                with contextlib.suppress(OSError):
                    self._pause_mark.unlink()
