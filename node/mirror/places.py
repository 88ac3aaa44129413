"""A folder, a web server or a bucket, as named files. All methods block, and any thread may call.

A URL's query may be a token, and a server's answer may repeat a key, so neither gets into an error.
"""

import contextlib
import os
import re
import shutil
import time
import urllib.error
import urllib.parse
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from http.client import HTTPException
from pathlib import Path

from pulsecast.codec.files import durable
from pulsecast.node.errors import NodeError

CHUNK_BYTES = 256 << 10
SILENCE_S = 20.0  # from a server, before a request is given up
RETRIES = 2  # of one request; whoever made it tries again later, too


class MirrorError(Exception):
    """A mirror has failed, perhaps only for now. The text follows the words "the mirror"."""


class Place(ABC):
    """Files that can be read."""

    shown: str  # its address, with nothing secret in it

    def read(
        self, path: str, most_bytes: int, on_bytes: Callable[[int], None] = lambda _: None
    ) -> bytes | None:
        """The whole file, or None if it is not there."""
        data = bytearray()
        try:
            for chunk in self._chunks(path):
                data += chunk
                on_bytes(len(chunk))
                if len(data) > most_bytes:
                    raise MirrorError(f"has a file {path} that is too large to be pulsecast's")
        except FileNotFoundError:
            return None
        return bytes(data)

    @abstractmethod
    def _chunks(self, path: str) -> Iterator[bytes]:
        """Raises `FileNotFoundError` or `MirrorError`."""


class WritablePlace(Place):
    """Files that can be written too, each whole or not at all."""

    @abstractmethod
    def write(self, path: str, data: bytes) -> None: ...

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

    def _chunks(self, path: str) -> Iterator[bytes]:
        try:
            with (self._root / path).open("rb") as file:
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
    """It needs only GET: no listing, and no ranges."""

    def __init__(self, url: urllib.parse.SplitResult) -> None:
        self.shown = f"{url.scheme}://{url.netloc}{url.path.rstrip('/')}"
        self._base = urllib.parse.quote(self.shown, ":/%[]@")
        self._query = f"?{urllib.parse.quote(url.query, '%&=/+:,')}" * bool(url.query)

    def _chunks(self, path: str) -> Iterator[bytes]:
        headers = {} if "/" in path else {"Cache-Control": "no-cache"}  # only the head changes
        request = urllib.request.Request(f"{self._base}/{path}{self._query}", headers=headers)
        for tries_left in range(RETRIES, -1, -1):
            try:
                response = urllib.request.urlopen(request, timeout=SILENCE_S)
                break
            except urllib.error.HTTPError as error:
                error.close()
                if error.code in (404, 410):
                    raise FileNotFoundError from None
                if not tries_left or (error.code < 500 and error.code != 429):
                    raise MirrorError(f"answered {error.code}") from None
            except (OSError, HTTPException, ValueError) as error:
                if not tries_left:
                    raise MirrorError(f"cannot be reached: {_cause(error)}") from None
            time.sleep(0.4 / 2**tries_left)
        try:
            with response:
                yield from iter(partial(response.read, CHUNK_BYTES), b"")
                if response.length:
                    raise ConnectionResetError
        except (OSError, HTTPException) as error:
            raise MirrorError(f"broke off: {_cause(error)}") from None


def _cause(error: Exception) -> str:
    reason = error.reason if isinstance(error, urllib.error.URLError) else error
    return getattr(reason, "strerror", None) or type(reason).__name__


def parse(given: str | os.PathLike[str]) -> urllib.parse.SplitResult | Path:
    """A URL, or else a folder. Raises `NodeError`, without repeating what was given."""
    text = os.fspath(given).strip().strip("'\"")
    if not text or re.match(r"[^/]*:(?!//)", text):  # host:8000, or s3:/bucket
        raise NodeError("bad mirror: expected a folder, or a URL that begins as s3:// or https://")
    if "://" not in text:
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
