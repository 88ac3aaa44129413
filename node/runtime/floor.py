"""How far a worker has got, kept where a memory store leaves no folder to show it."""

import contextlib
from typing import NamedTuple

import msgspec

from pulsecast.codec.errors import MALFORMED
from pulsecast.node.runtime.state import StateFolder
from pulsecast.node.store.folders import current_folder
from pulsecast.protocol.wire.identity import PeerId
from pulsecast.protocol.wire.records import Order, Version

FILE = "furthest.json"


class Floor(NamedTuple):
    """No version that was signed before this one may be handed out."""

    order: Order
    step: int


class _Stored(msgspec.Struct):
    publisher: str | None
    order: Order
    step: int


def read(state: StateFolder, publisher: PeerId | None) -> Floor | None:
    """Whichever store the earlier runs had."""
    if state.path is None or state.facts.role != "worker":
        return None
    found = [Floor(folder.order, folder.step)] if (folder := current_folder(state.path)) else []
    with contextlib.suppress(*MALFORMED):
        stored = msgspec.json.decode(state.read(FILE) or b"", type=_Stored)
        found += [Floor(stored.order, stored.step)] * (stored.publisher == publisher)
    return max(found, default=None)


def write(state: StateFolder, version: Version) -> None:
    """Before the version is handed out. A full disk must not keep it from the engine."""
    stored = _Stored(state.facts.publisher, version.order, version.manifest.step)
    with contextlib.suppress(OSError):
        state.write(FILE, msgspec.json.encode(stored), sync=False)
