"""S3, GCS and Azure, through obstore, which retries requests and pages through listings."""

import contextlib
import importlib.util
import os
import re
import threading
import urllib.parse
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from pulsecast.node.errors import NodeError
from pulsecast.node.mirror.places import CHUNK_BYTES, RETRIES, SILENCE_S, MirrorError, WritablePlace

SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss")
REQUEST_S = 300.0  # for up to 4 MiB, beside seven others; obstore's own 30 s would need 9 Mbit/s
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
_STATUS = re.compile(r"(?:status code: |status )(\d{3}(?: [A-Z][a-z]+)*)")
_CODE = re.compile(r"<Code>([A-Za-z]{1,60})</Code>")
_CAUSES = {
    "timed out": "it does not answer",
    "Connection refused": "connection refused",
    "dns error": "name lookup failed",
    "certificate": "its certificate is not trusted",
    "api/token": "no credentials were found",
    "error sending request": "no connection",
}


class Bucket(WritablePlace):
    """Nothing is contacted, and no credential is looked for, until it is first used."""

    def __init__(self, url: urllib.parse.SplitResult) -> None:
        if not importlib.util.find_spec("obstore"):
            raise NodeError(f"a {url.scheme}:// mirror needs the `mirror` extra: obstore and boto3")
        if url.query or url.fragment:
            raise NodeError("a bucket's URL takes no query; credentials come from the environment")
        self.shown = f"{url.scheme}://{url.netloc}{url.path.rstrip('/')}"
        self._is_s3 = url.scheme.startswith("s3")
        self._opening, self._opened = threading.Lock(), None

    def write(self, path: str, data: bytes) -> None:
        # GCS would let caches keep a public head for an hour. Aborted multipart uploads linger.
        attributes = {} if "/" in path else {"Cache-Control": "no-cache"}
        with self._store("written") as store:
            store.put(path, data, attributes=attributes, use_multipart=False)

    def create(self, path: str, data: bytes) -> None:
        from obstore.exceptions import AlreadyExistsError, BaseError

        with self._store("written") as store:
            try:
                store.put(path, data, mode="create", use_multipart=False)
            except AlreadyExistsError:
                pass
            except (BaseError, NotImplementedError):  # not every maker's S3 has conditional writes
                if self.read(path, len(data) + CHUNK_BYTES) is None:
                    self.write(path, data)

    def names(self, folder: str) -> list[str]:
        with self._store("listed") as store:
            found = store.list_with_delimiter(folder)
        paths = [*found["common_prefixes"], *(each["path"] for each in found["objects"])]
        return [path.rpartition("/")[2] for path in paths]

    def delete(self, paths: Iterable[str]) -> None:
        if paths := list(paths):
            with self._store("pruned") as store:
                store.delete(paths)

    def delete_folder(self, folder: str) -> None:
        self.delete(f"{folder}/{name}" for name in self.names(folder))

    def _chunks(self, path: str, span: range | None) -> Iterator[bytes]:
        with self._store("read") as store:
            options = {"range": (span.start, span.stop)} if span else {}
            yield from store.get(path, options=options).stream(CHUNK_BYTES)

    @contextlib.contextmanager
    def _store(self, done: str) -> Iterator[Any]:
        try:
            with self._opening:
                self._opened = self._opened or self._open()
            yield self._opened
        except Exception as error:  # obstore's, or those of whatever finds the credentials
            text, kind = str(error), type(error).__name__
            if done == "read" and "NotFound" in kind and "NoSuchBucket" not in text:
                raise FileNotFoundError from None
            said = [match[1] for pattern in (_STATUS, _CODE) if (match := pattern.search(text))]
            known = (cause for sign, cause in _CAUSES.items() if sign in text)
            raise MirrorError(f"cannot be {done}: {', '.join(said) or next(known, kind)}") from None

    def _open(self) -> Any:
        from obstore.store import from_url

        options: dict[str, Any] = {
            "client_options": {
                "allow_http": True,  # which only an endpoint that the user names can be
                "timeout": timedelta(seconds=REQUEST_S),
            },
            "retry_config": {"max_retries": RETRIES, "retry_timeout": timedelta(seconds=SILENCE_S)},
        }
        return from_url(self.shown, **options | (_from_aws_files() if self._is_s3 else {}))


def _from_aws_files() -> dict[str, Any]:
    """What AWS's own tools would take from a profile. obstore itself reads only the environment."""
    named = ("AWS_PROFILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE")
    files = (Path("~/.aws", name).expanduser() for name in ("credentials", "config"))
    if not (any(map(os.environ.get, named)) or any(path.exists() for path in files)):
        return {}
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    session, options = boto3.Session(), dict[str, Any]()
    profile = session._session.get_scoped_config()
    services = session._session.full_config.get("services", {}).get(profile.get("services"), {})
    endpoint = services.get("s3", {}).get("endpoint_url") or profile.get("endpoint_url")
    if endpoint and not any(map(os.environ.get, _ENDPOINT_VARIABLES)):
        options["endpoint"] = endpoint
    if os.environ.get("AWS_ACCESS_KEY_ID") or os.environ.get("AWS_SKIP_SIGNATURE"):
        is_said = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        return options | (
            {"region": profile["region"]} if "region" in profile and not is_said else {}
        )
    return options | {"credential_provider": Boto3CredentialProvider(session)}
