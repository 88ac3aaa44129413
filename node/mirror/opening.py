"""From what a user typed to a place, and working on one without ever holding the node."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from pulsecast.node.errors import NodeError
from pulsecast.node.mirror import buckets, places
from pulsecast.node.options import PathLike
from pulsecast.protocol.errors import PeerError, TooNewError
from pulsecast.protocol.wire import catalogue
from pulsecast.protocol.wire.catalogue import MirrorIndex, Pointer
from pulsecast.protocol.wire.grants import Grant
from pulsecast.protocol.wire.identity import PeerId
from pulsecast.protocol.wire.messages import Listing
from pulsecast.protocol.wire.records import verify_head

Result = TypeVar("Result")

AT_ONCE = 8  # requests, each of up to 4 MiB


def open_place(given: PathLike, folder: str = "") -> places.Place:
    """That mirror, or a folder in it. It contacts nothing. Raises `NodeError`."""
    url = places.parse(given)
    if isinstance(url, Path):
        return places.Folder(url / folder)
    url = url._replace(path=f"{url.path.rstrip('/')}/{folder}") if folder else url
    if url.scheme in ("http", "https"):
        return places.WebServer(url)
    if url.scheme in buckets.SCHEMES:
        return buckets.Bucket(url)
    raise NodeError("bad mirror: expected a folder, or s3://, gs://, az://, http(s):// or file://")


def open_writable(given: PathLike, folder: str = "") -> places.WritablePlace:
    if not isinstance(place := open_place(given, folder), places.WritablePlace):
        raise NodeError("a web server can only be read; publish to its folder or bucket")
    return place


def read_pointer(place: places.Place, publisher: PeerId) -> Pointer | None:
    """The mirror's head, if it has one. Raises `MirrorError` unless that is this publisher's."""
    if (data := place.read(catalogue.HEAD, catalogue.MAX_HEAD_BYTES)) is None:
        return None
    try:
        pointer = Pointer.decode(data)
    except PeerError as error:
        raise places.MirrorError(str(error)) from None
    try:
        verify_head(pointer.signed_head, publisher)
    except TooNewError:
        raise places.MirrorError("has a head that needs a later release") from None
    except PeerError:
        raise places.MirrorError("is another publisher's, or its head is damaged") from None
    return pointer


def read_grant(place: places.Place) -> Listing | None:
    """From a model's folder. Nothing of it has been checked."""
    with contextlib.suppress(places.MirrorError):
        data = place.read(catalogue.GRANT, catalogue.MAX_HEAD_BYTES)
        return Listing(data) if data else None
    return None


def write_grant(place: places.WritablePlace, signed: bytes, swarm: PeerId) -> None:
    """Unless the model's folder has a later one. Raises `MirrorError`."""
    with contextlib.suppress(PeerError):
        found = read_grant(place)
        if found and Grant.verify(found.grant, swarm).serial >= Grant.unverified(signed).serial:
            return
    place.write(catalogue.GRANT, signed)


def read_index(place: places.Place, pointer: Pointer) -> MirrorIndex | None:
    """None if it is missing or damaged."""
    data = place.read(catalogue.index_path(pointer.index), catalogue.MAX_INDEX_BYTES)
    with contextlib.suppress(PeerError):
        return MirrorIndex.decode(data or b"", pointer.index)
    return None


async def apart(job: Callable[..., Result], *arguments: Any) -> Result:
    """On a thread that nothing waits for at exit, since a server or a mount may never answer."""
    outcome: Future[Result] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(job(*arguments))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=places.THREAD_NAME, daemon=True).start()
    return await asyncio.wrap_future(outcome)
