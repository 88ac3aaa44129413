"""A folder, a web server or a bucket, as named files. All methods block, and any thread may call.

A URL's query may be a token, and a server's answer may repeat a key, so neither gets into an error.
"""

import contextlib
import logging
import os
import re
import secrets
import shutil
import urllib.parse
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import urllib3

from pulsecast.codec.files import durable
from pulsecast.node.errors import NodeError
from pulsecast.protocol import RELEASE

CHUNK_BYTES = 256 << 10
SILENCE_S = 20.0  # from a server, before a request is given up
RETRIES = 2  # of one request; whoever made it tries again later, too
THREAD_NAME = "pulsecast-mirror"
CONNECTIONS = 16  # that are kept: those for files, and for manifests beside them
_RETRY = urllib3.Retry(
    total=None,
    connect=RETRIES,
    read=RETRIES,
    other=RETRIES,
    status=RETRIES,
    redirect=10,
    status_forcelist=[429, *range(500, 600)],
    backoff_factor=0.1,
    raise_on_status=False,
    respect_retry_after_header=False,  # which could be hours
)


def _is_not_ours(record: logging.LogRecord) -> bool:
    """urllib3 logs each URL and each retry. A query may be a token, and we report failures."""
    return record.threadName != THREAD_NAME


for _name in ("connectionpool", "poolmanager", "util.retry"):
    logging.getLogger(f"urllib3.{_name}").addFilter(_is_not_ours)


class MirrorError(Exception):
    """A mirror has failed, perhaps only for now. The text follows the words "the mirror"."""


class Place(ABC):
    """Files that can be read."""

    shown: str  # its address, with nothing secret in it
    has_ranges = True  # or else reading some bytes of a file costs all that come before them

    def read(
        self,
        path: str,
        most_bytes: int,
        on_bytes: Callable[[int], None] = lambda _: None,
        span: range | None = None,
    ) -> bytes | None:
        """The whole file, or those of its bytes; None if it is not there."""
        data = bytearray()
        try:
            for chunk in self._chunks(path, span):
                data += chunk
                on_bytes(len(chunk))
                if len(data) > most_bytes:
                    raise MirrorError(f"has a file {path} that is too large to be pulsecast's")
        except FileNotFoundError:
            return None
        return bytes(data)

    @abstractmethod
    def _chunks(self, path: str, span: range | None) -> Iterator[bytes]:
        """Raises `FileNotFoundError` or `MirrorError`."""


class WritablePlace(Place):
    """Files that can be written too, each whole or not at all."""

    @abstractmethod
    def write(self, path: str, data: bytes) -> None: ...

    @abstractmethod
    def create(self, path: str, data: bytes) -> None:
        """Write it unless it is there. Of two that do so at once, only one has any effect."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """Of the files and folders in it."""

    @abstractmethod
    def delete(self, paths: Iterable[str]) -> None: ...

    @abstractmethod
    def delete_folder(self, folder: str) -> None: ...


class Folder(WritablePlace):
    """On this machine, or on a file system that is mounted here."""

    def __init__(self, root: Path) -> None:
        self._root = root.expanduser().absolute()
        self.shown = str(self._root)
        if self._root.is_file():
            raise NodeError(f"the mirror {self._root} is a file; give a folder or a URL")

    def write(self, path: str, data: bytes) -> None:
        target = self._root / path
        with _failing("written"):
            made = [folder for folder in target.parents if not folder.exists()]
            target.parent.mkdir(parents=True, exist_ok=True)
            for folder in made:
                durable.sync_folder(folder.parent)
            durable.replace_file(target, data)

    def create(self, path: str, data: bytes) -> None:
        draft = f".{path}.{secrets.token_hex(4)}"
        self.write(draft, data)
        with _failing("written"):
            try:
                os.link(self._root / draft, self._root / path)
            except OSError:  # it is there; or the file system has no links, as a bucket's has not
                if not (self._root / path).exists():
                    self.write(path, data)
            (self._root / draft).unlink()

    def names(self, folder: str) -> list[str]:
        with _failing("listed"), contextlib.suppress(FileNotFoundError):
            return [path.name for path in (self._root / folder).iterdir()]
        return []

    def delete(self, paths: Iterable[str]) -> None:
        with _failing("pruned"):
            for path in paths:
                (self._root / path).unlink(missing_ok=True)

    def delete_folder(self, folder: str) -> None:
        with _failing("pruned"), contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._root / folder)

    def _chunks(self, path: str, span: range | None) -> Iterator[bytes]:
        try:
            with (self._root / path).open("rb") as file:
                if span:
                    yield os.pread(file.fileno(), len(span), span.start)
                else:
                    yield from iter(partial(file.read, CHUNK_BYTES), b"")
        except FileNotFoundError:
            raise
        except OSError as error:
            raise MirrorError(f"cannot be read: {error.strerror}") from None


@contextlib.contextmanager
def _failing(done: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MirrorError(f"cannot be {done}: {error.strerror}") from None


class WebServer(Place):
    """It needs only GET: no listing, and no ranges. Connections are kept between requests."""

    def __init__(self, url: urllib.parse.SplitResult) -> None:
        self.shown = f"{url.scheme}://{url.netloc}{url.path.rstrip('/')}"
        self._base = urllib.parse.quote(self.shown, ":/%[]@")
        self._query = f"?{urllib.parse.quote(url.query, '%&=/+:,')}" * bool(url.query)
        options: dict[str, Any] = {"maxsize": CONNECTIONS, "timeout": SILENCE_S}
        proxy = urllib.request.getproxies().get(url.scheme)
        if proxy and not urllib.request.proxy_bypass(url.netloc):
            proxy = proxy if "://" in proxy else f"http://{proxy}"
            if user := urllib.parse.unquote(urllib3.util.parse_url(proxy).auth or ""):
                options["proxy_headers"] = urllib3.make_headers(proxy_basic_auth=user)
            self._pool: urllib3.PoolManager = urllib3.ProxyManager(proxy, **options)
        else:
            self._pool = urllib3.PoolManager(**options)

    def _chunks(self, path: str, span: range | None) -> Iterator[bytes]:
        response = self._get(path, span)
        try:
            if span and response.status != HTTPStatus.PARTIAL_CONTENT:
                self.has_ranges = False
                yield response.read(span.stop)[span.start :]
            else:
                yield from response.stream(CHUNK_BYTES)
        except (OSError, urllib3.exceptions.HTTPError) as error:
            raise MirrorError(f"broke off: {_cause(error)}") from None
        finally:
            response.close()  # which ends the connection only if some of the answer is unread
            response.release_conn()

    def _get(self, path: str, span: range | None) -> urllib3.BaseHTTPResponse:
        # Cloudflare, and so R2, may refuse the User-Agent of a Python library.
        headers = {"User-Agent": f"pulsecast/{RELEASE}"}
        headers |= {} if "/" in path else {"Cache-Control": "no-cache"}  # only the head changes
        headers |= {"Range": f"bytes={span.start}-{span.stop - 1}"} if span else {}
        url = f"{self._base}/{path}{self._query}"
        try:
            response = self._pool.request(
                "GET", url, headers=headers, retries=_RETRY, preload_content=False
            )
        except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
            raise MirrorError(f"cannot be reached: {_cause(error)}") from None
        if (status := response.status) < 300:
            return response
        response.close()
        response.release_conn()
        raise FileNotFoundError if status in (404, 410) else MirrorError(f"answered {status}")


def _cause(error: BaseException) -> str:
    """The innermost, whose words are the system's, and have no URL in them."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return getattr(error, "strerror", None) or type(error).__name__


def parse(given: str | os.PathLike[str]) -> urllib.parse.SplitResult | Path:
    """A URL, or else a folder. Raises `NodeError`, without repeating what was given."""
    text = os.fspath(given).strip().strip("'\"")
    if not text or re.match(r"[^/]*:(?!//)", text):  # host:8000, or s3:/bucket
        raise NodeError("bad mirror: expected a folder, or a URL that begins as s3:// or https://")
    if "://" not in text:
        first = text.partition("/")[0]
        if isinstance(given, str) and first and first[0] not in ".~" and not Path(first).is_dir():
            raise NodeError(
                "bad mirror: there is no such folder here; a bucket or a server needs its s3://, "
                "gs:// or https://, and a new folder its ./"
            )
        return Path(text)
    try:
        url = urllib.parse.urlsplit(text)
        is_azure = url.scheme in ("abfs", "abfss")  # whose user is the container
        if url.password is not None or (url.username and not is_azure):
            raise NodeError("a mirror's URL must not hold a user or password; see docs/mirrors.md")
        if url.scheme == "file":
            return Path(urllib.parse.unquote(url.netloc.removeprefix("localhost") + url.path))
        if not url.hostname or url.port == 0:
            raise ValueError
    except ValueError:
        raise NodeError("bad mirror: its URL has no host or bucket, or a bad port") from None
    return url
