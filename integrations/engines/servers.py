"""What vLLM and SGLang have in common, as servers that are driven by their HTTP routes.

A load that fails may leave some layers new and others old. Such an engine stays paused, whatever
happens to the node, until a load has succeeded. So does one that has restarted.
"""

import contextlib
import errno
import json
import re
import secrets
import socket
import time
import urllib.error
import urllib.parse
import urllib.request
from abc import ABC, abstractmethod
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple

from pulsecast.codec.files.durable import replace_link
from pulsecast.codec.files.listing import MAX_BLOB_BYTES
from pulsecast.codec.files.reading import read_whole
from pulsecast.codec.model.table import digest
from pulsecast.integrations.engines import vetting
from pulsecast.integrations.engines.interface import KEY_VARIABLE, EngineError, SilentError
from pulsecast.node import NodeError, Update
from pulsecast.node.tensors import configs
from pulsecast.protocol.wire.grants import DEFAULT, folder_of

PROBE_S = 4.0  # an engine answers between two forward passes
QUICK_S = 10.0  # for routes that load nothing, on a server that may be busy
SLOW_S = 1800.0  # for rollouts to drain, or a large model to load
MAX_ANSWER_BYTES = 16 << 20  # the metrics of many replicas take a few
LOADING = "loading"  # the label of an engine whose weights may be of no version
BASE = "base"  # in a label, for the weights that it was started on
POLL_S = 0.02  # while workers prepare; each question costs them about a millisecond
ADAPTER_UNVERIFIED = "it loads adapters by itself"
HALF_LOADED = "its base model is half loaded; restart it, or publish a whole model"
ASK_S = 2.5  # for a server's owner to answer; it looks once a second
_NODES_LABEL = re.compile(rf"(-?\d+-[0-9a-f]{{16}}|{BASE}(?=;))(;.+)?|{LOADING}")
QUESTION = re.compile(r"asking-[0-9a-f]{8}-(.*)")  # a newcomer's label, around the one it found
_TAKEN = "is driven by another node; a server takes one, so stop one of them and restart the other"


class ServerRefusedError(EngineError):
    """The server has answered, with an error."""


class NoSuchRouteError(ServerRefusedError):
    pass


class Adapter(NamedTuple):
    """One model's adapter on one server."""

    name: str
    folder: Path  # of its last versions

    @property
    def link(self) -> Path:
        """Both servers may read an adapter's path again at any time, so its name gets a link."""
        return self.folder.with_suffix(".current")


def label(update: Update) -> str:
    return f"{update.step}-{update.hash[:16]}"


def config_in(folder: object) -> dict[str, Any]:
    """Nothing if the server was started on a model's id, or on a folder that is gone."""
    with contextlib.suppress(OSError):
        return configs.parse(read_whole(Path(str(folder), "config.json"), MAX_BLOB_BYTES))
    return {}


class Server(ABC):
    """An inference server. Making one raises `NodeError` if a node here drives it already."""

    pauses = reads_folders = True
    _ROUTES_HINT = "check the URL"
    _ADAPTER_ROUTE: str
    _ADAPTER_HINT: str

    def __init__(
        self, kind: str, url: str, api_key: str | None, adapter_name: str, state_dir: Path
    ) -> None:
        parts = urllib.parse.urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise NodeError(f"bad address for {kind}: expected a URL such as http://127.0.0.1:8000")
        self._url = parts.geturl().rstrip("/").removesuffix("/v1")
        self.name, self._adapter_name = f"{kind} at {self._url}", adapter_name
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._claim = _claim(self._url, self.name)
        self._state_dir = state_dir.expanduser().absolute()
        self.model: str | None = DEFAULT
        self._versions: dict[str, str] = {}  # the label of each model that it has
        self._is_owner: bool | None = None  # None until it has asked
        self._covered: str | None = None  # the label that its question has replaced
        self._config: dict[str, Any] | None = None  # that it started with; None until it is asked
        self._labels: set[str] = set()  # that this node may have left it with
        self._unfit: tuple[str, str] | None = None  # a version's hash, and why it cannot be loaded
        self._is_held = False  # it is paused until a load succeeds, since its weights are unknown
        self._is_torn = False  # its weights may be of two versions
        self._is_paused = self._has_served = False

    def objection(self, update: Update, loaded: Update | None) -> str | None:
        found = self._look()
        if self._is_owner is None:
            self._ask_for_an_owner(found)
        if self._config is None:
            self._is_torn |= found == LOADING
            if self._is_torn or not _NODES_LABEL.fullmatch(found):  # its weights are no version
                self._hold()
            self._unfit = None
            if _NODES_LABEL.fullmatch(found):  # an earlier node's adapters are still there
                self._versions |= dict(re.findall(r";([^;=]+)=([^;]+)", found))
            self._config = self._describe()
        unfit = self._unfit[1] if self._unfit and self._unfit[0] == update.hash else None
        reason = unfit or self._objection(update, loaded, self._config)
        if reason:
            self._let_go_if_untouched()
        return reason

    def start_up_model(self) -> str | None:
        """None if that is one of this node's own versions, which will be deleted."""
        with contextlib.suppress(ServerRefusedError, NoSuchRouteError, LookupError, TypeError):
            found = str(self._call("/v1/models", timeout_s=PROBE_S)["data"][0]["root"])
            return (
                None if Path(found).resolve().is_relative_to(self._state_dir.resolve()) else found
            )
        return None

    def still_serves(self, update: Update, has_looked: bool = False) -> bool:
        is_as_left = has_looked or self._look() == self._label_with(update)
        is_there = is_as_left and self._versions.get(update.model) == label(update)
        return is_there and (has_looked or (not self._is_held and self._is_untouched(update)))

    def prepare(self, update: Update) -> None:
        """Workers that have our plug-in attach to the node, and get the changes ready."""
        if vetting.is_adapter(update):
            return
        state_dir, deadline = self._folder_of(update.model), time.monotonic() + SLOW_S
        given = {"state_dir": str(state_dir), "hash": update.hash, "name": self.name}
        while not (self.reads_folders or self._ask_to_prepare(update, given)):
            if time.monotonic() > deadline:
                raise EngineError(f"its workers have not prepared step {update.step}")
            self._look()
            time.sleep(POLL_S)

    @abstractmethod
    def load(self, update: Update) -> str | None: ...

    @abstractmethod
    def release(self) -> None: ...

    def routes(self) -> list[dict[str, str]]:
        """For each worker that changes its model in place, how each tensor gets there."""
        return []

    @abstractmethod
    def log_probabilities(self, prompts: list[list[int]]) -> list[list[float]]:
        """Of each token but the first. One prompt at a time, so that batching has no say."""

    def _objection(
        self, update: Update, loaded: Update | None, config: dict[str, Any]
    ) -> str | None:
        if not vetting.is_adapter(update):
            return vetting.objection(update, loaded, config)
        try:
            self._call(self._ADAPTER_ROUTE, {})
        except NoSuchRouteError:
            return f"it is an adapter; {self._ADAPTER_HINT}, or publish with merge_adapter=True"
        except ServerRefusedError:  # as it should be, with no adapter named
            pass
        return None

    def _look(self) -> str:
        """Its label. If it has restarted, or someone else has loaded it, it is paused at once."""
        if self._is_owner is False:
            raise EngineError(f"it {_TAKEN}")
        try:
            found = self._label()
        except SilentError:
            self._config = None  # it may come back as another model
            raise
        if question := QUESTION.fullmatch(found):
            found = question[1]
            if self._is_owner:
                self._answer(found)
        self._is_torn &= found in (LOADING, *self._labels)  # or else it has restarted
        if self._labels and found not in self._labels:
            if _NODES_LABEL.fullmatch(found):  # by one whose question it was too busy to answer
                raise EngineError(f"it {_TAKEN}")
            self._hold()
            self._labels, self._versions, self._config = set(), {}, None
        return found

    def _ask_for_an_owner(self, found: str) -> None:
        """A node on another machine shares nothing with this one but the server's label.

        So a newcomer pauses the server and changes the label. An owner changes it back, and
        resumes the server. Of two newcomers, the one that asked last stays.
        """
        question = f"asking-{secrets.token_hex(4)}-{found}"
        self._is_torn |= found == LOADING
        self._hold()
        self._covered, deadline = found, time.monotonic() + ASK_S
        self._relabel(question)
        while (is_unanswered := self._label() == question) and time.monotonic() < deadline:
            time.sleep(ASK_S / 10)
        if is_unanswered:
            self._wait_for_the_engine()  # which an owner may be loading
        self._is_owner, self._covered = is_unanswered and self._label() == question, None
        if not self._is_owner:
            self._is_held = self._is_torn = self._is_paused = False  # the owner resumes it
            raise EngineError(f"it {_TAKEN}")
        self._relabel(found)

    def _answer(self, found: str) -> None:
        self._relabel(found)
        self._is_paused = True
        if not (self._is_held or self._is_torn) and found in (self._labels or [found]):
            self._let_go()

    def _hold(self) -> None:
        self._is_held = True
        self._pause()

    def _relabel(self, text: str) -> None:
        self._call("/update_weight_version", {"new_version": text, "abort_all_requests": False})

    def _label_with(self, update: Update) -> str:
        """That of its own model, and then each further adapter's."""
        versions = self._versions | {update.model: label(update)}
        own = versions.pop(self.model or "", BASE)
        return ";".join([own, *(f"{model}={text}" for model, text in sorted(versions.items()))])

    def _adapter(self, model: str) -> Adapter:
        name = self._adapter_name if model == DEFAULT else model
        folder = self._folder_of(model) / "adapters" / digest(self._url.encode()).hex()[:8]
        return Adapter(name, folder)

    def _folder_of(self, model: str) -> Path:
        return self._state_dir if model == DEFAULT else self._state_dir / folder_of(model)

    def _link_adapter(self, adapter: Adapter, folder: Path) -> str | None:
        """Returns the path that the server has for the adapter's shared name, if any."""
        adapter.link.parent.mkdir(exist_ok=True)
        replace_link(adapter.link, folder)
        return self._path_of(adapter)

    def _path_of(self, adapter: Adapter) -> str | None:
        models = self._call("/v1/models").get("data", ())
        return next((m["root"] for m in models if m["id"] == adapter.name), None)

    def _let_go_if_untouched(self) -> None:
        """One that was paused only for its first version is left as it was found."""
        if (covered := self._covered) is not None:
            self._relabel(covered)
        if self._is_held and not (self._has_served or self._is_torn):
            self._let_go()

    def _begin_load(self, update: Update, found: str) -> str:
        """Note each label that the load may leave. Returns its own model's part of `found`."""
        self._labels |= {found, LOADING, self._label_with(update)}
        return found.partition(";")[0]

    def _labelled(self, update: Update) -> None:
        """The load has succeeded."""
        self._versions[update.model] = label(update)
        self._labels, self._is_held, self._has_served = {self._label_with(update)}, False, True

    @abstractmethod
    def _ask_to_prepare(self, update: Update, given: dict[str, str]) -> bool:
        """Returns whether its workers are ready, or have turned out to need a folder."""

    @abstractmethod
    def _is_untouched(self, update: Update) -> bool:
        """Whether nothing else has loaded it, though its label is right. If not, it is held."""

    @abstractmethod
    def _label(self) -> str:
        """Raises `EngineError` unless the engine behind the routes answers, and is awake."""

    @abstractmethod
    def _describe(self) -> dict[str, Any]:
        """The config that it started with, as far as that can be had."""

    @abstractmethod
    def _wait_for_the_engine(self) -> None:
        """Return once the engine behind the routes has done what it was asked before."""

    @abstractmethod
    def _pause(self) -> None: ...

    @abstractmethod
    def _let_go(self) -> None:
        """Undo `_hold`."""

    def _call_if_there(self, route: str, body: object = None) -> Any:
        with contextlib.suppress(NoSuchRouteError):
            return self._call(route, body, SLOW_S)
        return {}

    def _call(self, route: str, body: object = None, timeout_s: float = QUICK_S) -> Any:
        """POST `body`, or GET if there is none. Some failures come with status 200."""
        text = self._ask(route, body, timeout_s)
        answer = json.loads(text) if text.startswith(b"{") else {}
        if answer.get("success") is False:
            raise ServerRefusedError(f"{route} failed: {answer.get('message', 'success is false')}")
        return answer

    def _ask(self, route: str, body: object = None, timeout_s: float = QUICK_S) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(self._url + route, data, self._headers)
            with self._opener.open(request, timeout=timeout_s) as response:
                return bytes(response.read(MAX_ANSWER_BYTES))
        except urllib.error.HTTPError as error:
            if error.code == 404:
                raise NoSuchRouteError(f"{route} answered 404; {self._ROUTES_HINT}") from None
            if error.code in (401, 403):
                cause = f"put the engine's key (SGLang's admin key) in {KEY_VARIABLE}"
                raise EngineError(f"{route} answered {error.code}; {cause}") from None
            raise ServerRefusedError(
                f"{route} answered {error.code}: {error.read(300)!r}"
            ) from None
        except (OSError, HTTPException) as error:
            raise SilentError(f"no answer: {getattr(error, 'reason', error)}") from None


def _claim(url: str, name: str) -> socket.socket:
    """An abstract socket named after the server, which one process on a machine can hold."""
    parts = urllib.parse.urlsplit(url)
    try:
        host, port = parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        raise NodeError(f"bad address for {name}: its port is no number up to 65535") from None
    with contextlib.suppress(OSError, UnicodeError):  # a name may not resolve until it is up
        family, kind, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        host = str(address[0])
        with socket.socket(family, kind) as probe:
            probe.bind(address)
        host = "here"  # under whichever of this machine's addresses
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(b"\0pulsecast/engine/" + digest(f"{host}:{port}{parts.path}".encode()))
    except OSError as error:
        claim.close()
        if error.errno != errno.EADDRINUSE:
            raise
        raise NodeError(
            f"{name} is driven by another node, or is named twice; a server takes one"
        ) from None
    return claim
