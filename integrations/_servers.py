"""vLLM and SGLang, driven by their HTTP routes.

A load that fails may leave some layers new and others old. Such an engine stays paused, whatever
happens to the node, until a load has succeeded.
"""

import contextlib
import json
import logging
import threading
import urllib.error
import urllib.parse
import urllib.request
from http.client import HTTPException
from typing import Any

from pulsecast.integrations import _vetting
from pulsecast.integrations._engines import KEY_VARIABLE, EngineError
from pulsecast.integrations._feed import feeding
from pulsecast.node import NodeError, Update

PROBE_S = 4.0  # an engine answers between two forward passes
QUICK_S = 10.0  # for routes that load nothing, on a server that may be busy
SLOW_S = 1800.0  # for rollouts to drain, or a large model to load
MAX_ANSWER_BYTES = 1 << 20
LOADING = "loading"  # the label of an engine whose weights may be of no version

log = logging.getLogger("pulsecast")


class _NoSuchRouteError(EngineError):
    pass


def label(update: Update) -> str:
    return f"{update.step}-{update.hash[:16]}"


class _Server:
    """An inference server's address and key."""

    pauses = True
    _ROUTES_HINT = "check the URL"

    def __init__(self, kind: str, url: str, api_key: str | None) -> None:
        parts = urllib.parse.urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise NodeError(f"bad address for {kind}: expected a URL such as http://127.0.0.1:8000")
        self._url = parts.geturl().rstrip("/").removesuffix("/v1")
        self.name = f"{kind} at {self._url}"
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def objection(self, update: Update, loaded: Update | None) -> str | None:
        return _vetting.objection(update._local, loaded._local if loaded else None)

    def _call(self, route: str, body: object = None, timeout_s: float = QUICK_S) -> Any:
        """POST `body`, or GET if there is none. Some failures come with status 200."""
        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(self._url + route, data, self._headers)
            with self._opener.open(request, timeout=timeout_s) as response:
                text = response.read(MAX_ANSWER_BYTES)
        except urllib.error.HTTPError as error:
            if error.code == 404:
                raise _NoSuchRouteError(f"{route} answered 404; {self._ROUTES_HINT}") from None
            if error.code in (401, 403):
                cause = f"put the engine's key (SGLang's admin key) in {KEY_VARIABLE}"
                raise EngineError(f"{route} answered {error.code}; {cause}") from None
            raise EngineError(f"{route} answered {error.code}: {error.read(300)!r}") from None
        except (OSError, HTTPException) as error:
            raise EngineError(f"no answer: {getattr(error, 'reason', error)}") from None
        answer = json.loads(text) if text.startswith(b"{") else {}
        if answer.get("success") is False:
            raise EngineError(f"{route} failed: {answer.get('message', 'success is false')}")
        return answer


class Vllm(_Server):
    """A vLLM server in development mode, which has the routes to pause, load and label."""

    _ROUTES_HINT = "start vLLM with VLLM_SERVER_DEV_MODE=1"

    def __init__(self, url: str, pause_mode: str, api_key: str | None = None) -> None:
        super().__init__("vLLM", url, api_key)
        self._pause_mode = pause_mode
        self._resuming = threading.Lock()  # so that `release` cannot resume as a load begins
        self._is_paused = self._is_torn = self._is_released = False

    def load(self, update: Update) -> None:
        self._is_torn = was_torn = self._label() == LOADING  # an earlier node may have left it so
        try:
            self._is_paused = True
            self._call(f"/pause?mode={self._pause_mode}", {}, SLOW_S)
            with self._resuming:
                if self._is_released:
                    raise EngineError("the node is stopping")
                self._is_torn = True
            self._call("/update_weight_version", {"new_version": LOADING})
            # vLLM keeps the layers that a failed load had begun, and may finish them with its data.
            for _ in range(1 + was_torn):
                self._load_weights(update)
            self._call("/reset_prefix_cache?reset_running_requests=true", {}, SLOW_S)
            self._call("/update_weight_version", {"new_version": label(update)})
            self._is_torn = False
        finally:
            self._resume_if_whole()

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

    def _load_weights(self, update: Update) -> None:
        def ask_workers(method: str, **arguments: str) -> None:
            self._call("/collective_rpc", {"method": method, "kwargs": arguments}, SLOW_S)

        if update.folder:
            ask_workers("reload_weights", weights_path=str(update.folder))
        else:
            with feeding(update) as address:
                ask_workers("pulsecast_load", address=address)

    def _resume_if_whole(self) -> None:
        with self._resuming:
            if self._is_paused and not self._is_torn:
                self._call("/resume", {})
                self._is_paused = False


class Sglang(_Server):
    """An SGLang server. One route drains it, loads, clears the cache and labels the version."""

    def __init__(self, url: str, pause_mode: str, api_key: str | None = None) -> None:
        super().__init__("SGLang", url, api_key)
        self._abort = pause_mode == "abort"

    def load(self, update: Update) -> None:
        self._label()  # so that one which is down is not taken for one whose load failed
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

    def still_serves(self, update: Update) -> bool:
        self._call("/health", timeout_s=QUICK_S)  # which has the scheduler make a token
        return self._label() == label(update)

    def release(self) -> None:
        """It is paused only while it loads, or because a load has failed."""

    def _label(self) -> object:
        try:
            info = self._call("/model_info", timeout_s=PROBE_S)
        except _NoSuchRouteError:  # older releases have only the route that newer ones warn about
            info = self._call("/get_model_info", timeout_s=PROBE_S)
        return info.get("weight_version")

    def _call_if_there(self, route: str, body: object) -> None:
        with contextlib.suppress(_NoSuchRouteError):
            self._call(route, body, SLOW_S)
