"""What vLLM and SGLang have in common, as servers that are driven by their HTTP routes.

A load that fails may leave some layers new and others old. Such an engine stays paused, whatever
happens to the node, until a load has succeeded.
"""

import contextlib
import json
import urllib.error
import urllib.parse
import urllib.request
from http.client import HTTPException
from typing import Any

from pulsecast.integrations import _vetting
from pulsecast.integrations._engines import KEY_VARIABLE, EngineError
from pulsecast.node import NodeError, Update

PROBE_S = 4.0  # an engine answers between two forward passes
QUICK_S = 10.0  # for routes that load nothing, on a server that may be busy
SLOW_S = 1800.0  # for rollouts to drain, or a large model to load
MAX_ANSWER_BYTES = 1 << 20
LOADING = "loading"  # the label of an engine whose weights may be of no version


class RefusedError(EngineError):
    """The server has answered, with an error."""


class NoSuchRouteError(RefusedError):
    pass


def label(update: Update) -> str:
    return f"{update.step}-{update.hash[:16]}"


class Server:
    """An inference server's address and key."""

    pauses = True
    _ROUTES_HINT = "check the URL"
    _ADAPTER_ROUTE: str
    _ADAPTER_HINT: str

    def __init__(self, kind: str, url: str, api_key: str | None, adapter_name: str) -> None:
        parts = urllib.parse.urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise NodeError(f"bad address for {kind}: expected a URL such as http://127.0.0.1:8000")
        self._url = parts.geturl().rstrip("/").removesuffix("/v1")
        self.name, self._adapter_name = f"{kind} at {self._url}", adapter_name
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def objection(self, update: Update, loaded: Update | None) -> str | None:
        if not _vetting.is_adapter(update._local):
            return _vetting.objection(update._local, loaded._local if loaded else None)
        try:
            self._call(self._ADAPTER_ROUTE, {})
        except NoSuchRouteError:
            return f"it is an adapter; {self._ADAPTER_HINT}, or publish with merge_adapter=True"
        except RefusedError:  # as it should be, with no adapter named
            pass
        return None

    def prepare(self, update: Update) -> None:
        """Nothing, unless the server has a way."""

    def _call_if_there(self, route: str, body: object = None) -> Any:
        with contextlib.suppress(NoSuchRouteError):
            return self._call(route, body, SLOW_S)
        return {}

    def _call(self, route: str, body: object = None, timeout_s: float = QUICK_S) -> Any:
        """POST `body`, or GET if there is none. Some failures come with status 200."""
        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(self._url + route, data, self._headers)
            with self._opener.open(request, timeout=timeout_s) as response:
                text = response.read(MAX_ANSWER_BYTES)
        except urllib.error.HTTPError as error:
            if error.code == 404:
                raise NoSuchRouteError(f"{route} answered 404; {self._ROUTES_HINT}") from None
            if error.code in (401, 403):
                cause = f"put the engine's key (SGLang's admin key) in {KEY_VARIABLE}"
                raise EngineError(f"{route} answered {error.code}; {cause}") from None
            raise RefusedError(f"{route} answered {error.code}: {error.read(300)!r}") from None
        except (OSError, HTTPException) as error:
            raise EngineError(f"no answer: {getattr(error, 'reason', error)}") from None
        answer = json.loads(text) if text.startswith(b"{") else {}
        if answer.get("success") is False:
            raise RefusedError(f"{route} failed: {answer.get('message', 'success is false')}")
        return answer
