"""Inference servers, and commands, that can be told to load a version."""

import json
import os
import signal
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from http.client import HTTPException
from typing import Any, Protocol

from pulsecast.integrations._feed import feeding
from pulsecast.node import NodeError, Update

QUICK_S = 10.0
SLOW_S = 1800.0  # for rollouts to drain, or a large model to load


class EngineError(Exception):
    """An engine did not do what it was asked."""


class _NoSuchRouteError(EngineError):
    pass


class Engine(Protocol):
    name: str

    def load(self, update: Update) -> None:
        """Raises EngineError unless the engine is now serving `update`."""

    def still_serves(self, update: Update) -> bool: ...
    def release(self) -> None:
        """Undo whatever an unfinished `load` has left, when the node is stopping."""


def label(update: Update) -> str:
    return f"{update.step}-{update.hash[:16]}"


class _Server:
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
        self._paused = False

    def _call(self, route: str, body: object = None, timeout_s: float = QUICK_S) -> Any:
        """POST `body`, or GET if there is none. Some failures come with status 200."""
        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(self._url + route, data, self._headers)
            with self._opener.open(request, timeout=timeout_s) as response:
                text = response.read()
        except urllib.error.HTTPError as error:
            if error.code == 404:
                raise _NoSuchRouteError(f"{route} answered 404; {self._ROUTES_HINT}") from None
            raise EngineError(f"{route} answered {error.code}: {error.read(300)!r}") from None
        except (OSError, HTTPException) as error:
            raise EngineError(f"no answer: {getattr(error, 'reason', error)}") from None
        answer = json.loads(text) if text.startswith(b"{") else {}
        if answer.get("success") is False:
            raise EngineError(f"{route} failed: {answer.get('message', 'success is false')}")
        return answer


class Vllm(_Server):
    _ROUTES_HINT = "start vLLM with VLLM_SERVER_DEV_MODE=1"

    def __init__(self, url: str, pause_mode: str, api_key: str | None = None) -> None:
        super().__init__("vLLM", url, api_key)
        self._pause_mode = pause_mode

    def load(self, update: Update) -> None:
        try:
            self._call("/is_paused")
            self._paused = True
            self._call(f"/pause?mode={self._pause_mode}", {}, SLOW_S)
            # If loading fails half way, the label must not name either version.
            self._call("/update_weight_version", {"new_version": "loading"})
            if update.folder:
                self._ask_workers("reload_weights", weights_path=str(update.folder))
            else:
                with feeding(update) as address:
                    self._ask_workers("pulsecast_load", address=address)
            self._call("/reset_prefix_cache?reset_running_requests=true", {}, SLOW_S)
            self._call("/update_weight_version", {"new_version": label(update)})
        finally:
            self.release()

    def still_serves(self, update: Update) -> bool:
        served = self._call("/weight_info").get("weight_version")
        return served == label(update) and not self._paused

    def release(self) -> None:
        if self._paused:
            self._call("/resume", {})
            self._paused = False

    def _ask_workers(self, method: str, **arguments: str) -> None:
        self._call("/collective_rpc", {"method": method, "kwargs": arguments}, SLOW_S)


class Sglang(_Server):
    """Its one route pauses, loads, clears the cache, labels and resumes."""

    def __init__(self, url: str, pause_mode: str, api_key: str | None = None) -> None:
        super().__init__("SGLang", url, api_key)
        self._abort = pause_mode == "abort"

    def load(self, update: Update) -> None:
        body = {"model_path": str(update.folder), "weight_version": label(update)}
        self._call(
            "/update_weights_from_disk",
            body | {"flush_cache": True, "abort_all_requests": self._abort},
            SLOW_S,
        )

    def still_serves(self, update: Update) -> bool:
        try:
            info = self._call("/model_info")
        except _NoSuchRouteError:  # older releases have only the route that newer ones warn about
            info = self._call("/get_model_info")
        return bool(info.get("weight_version") == label(update))

    def release(self) -> None:
        """It is never left paused."""


class Command:
    name = "--on-update"

    def __init__(self, command: str) -> None:
        self._command = command
        self._running: subprocess.Popen[bytes] | None = None

    def load(self, update: Update) -> None:
        inherited = {
            k: v for k, v in os.environ.items() if k not in ("PULSECAST_BOOTSTRAP", "PULSECAST_KEY")
        }
        given = {"STEP": update.step, "HASH": update.hash, "FOLDER": update.folder or ""}
        environment = inherited | {f"PULSECAST_{name}": str(value) for name, value in given.items()}
        self._running = subprocess.Popen(
            self._command, shell=True, env=environment, stdin=subprocess.DEVNULL, process_group=0
        )
        if status := self._running.wait():
            raise EngineError(f"it exited with status {status}")

    def still_serves(self, update: Update) -> bool:
        return True

    def release(self) -> None:
        if self._running and self._running.poll() is None:
            os.killpg(self._running.pid, signal.SIGTERM)
