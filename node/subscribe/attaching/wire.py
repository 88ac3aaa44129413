"""What a node and an attached process say to each other, and the socket that they say it on.

A reader keeps one connection on which it sends `State`. Each other connection is for one version:
`Wait`, then `Open`, then any number of `Read`s. The node keeps that version until it is closed.
"""

import contextlib
import select
import socket
import stat
import struct
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec

from pulsecast.node import forks
from pulsecast.node.errors import NodeError
from pulsecast.protocol.wire.records import Order

MAX_DESCRIPTORS = 64  # twice the longest trail
MAX_REQUEST_BYTES = 1 << 20
_LENGTH = struct.Struct("<Q")


Seconds: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class _Message(msgspec.Struct, tag=True):
    """Releases on the two ends may differ, so fields go by name, and unknown ones are ignored."""


class State(_Message):
    """What a reader serves, and the hashes of the versions that it wants changes from."""

    name: str
    serving: Order | None = None
    is_verified: bool = False
    using: list[bytes] = []
    pause_s: Seconds = 0.0
    verification_s: Seconds = 0.0


class Wait(_Message):
    """For a version, as in `Subscriber.wait`; or else for any whose serial is above `after`."""

    step: int | None = None
    max_lag: int | None = None
    hash: str | None = None
    timeout_s: float | None = None
    after: int | None = None


class Found(_Message):
    """The version that this connection is now for."""

    order: Order
    serial: int  # the count of arrivals in this run of the node


class Open(_Message):
    """Answered with an `Offer`."""

    using: list[bytes]
    listing: bytes  # the hash of one that the reader has


class Offer(_Message):
    """A version. Its descriptors are a buffer of one block, and then one for each of `bases`."""

    manifest: bytes
    signed_head: bytes
    table: bytes
    listing: bytes
    contents: dict[str, bytes] | None  # unless the reader has them
    folder: str | None  # under the state folder
    bases: list[bytes]  # of the differences that lead to it, oldest first


class Read(_Message):
    """Put this block in the buffer."""

    index: int


class Done(_Message):
    """The answer to a `Read`, and to a reader's first `State`."""


class Failed(_Message):
    """In place of any answer."""

    text: str
    kind: str  # the name of the error's class


Request: TypeAlias = State | Wait | Open | Read
Answer: TypeAlias = Found | Offer | Done | Failed


class Channel:
    """One connection, which closes when it is dropped. One thread at a time may use it."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        forks.withhold(connection.fileno())

    def __del__(self) -> None:
        self.socket.close()

    @property
    def peer_user(self) -> int:
        found = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return int(struct.unpack("iIi", found)[1])

    def is_readable(self, timeout_s: float | None = 0) -> bool:
        """Also once the other end has hung up."""
        watcher = select.poll()
        watcher.register(self.socket, select.POLLIN)
        return bool(watcher.poll(None if timeout_s is None else 1000 * timeout_s))

    def hang_up(self) -> None:
        """Any thread may call it, and so wake one that is waiting."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def send(self, message: _Message, descriptors: Sequence[int] = (), flags: int = 0) -> None:
        encoded = msgspec.msgpack.encode(message)
        data, flags = _LENGTH.pack(len(encoded)) + encoded, flags | socket.MSG_NOSIGNAL
        rights = struct.pack(f"{len(descriptors)}i", *descriptors)
        extras = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] * bool(descriptors)
        if rest := data[self.socket.sendmsg([data], extras, flags) :]:
            self.socket.sendall(rest, flags)

    def receive(self, kind: Any, most_bytes: int = sys.maxsize) -> tuple[Any, list[int]]:
        """A message and its descriptors, which the caller closes. Raises `OSError` at the end."""
        head, descriptors, *_ = socket.recv_fds(self.socket, _LENGTH.size, MAX_DESCRIPTORS)
        if len(head) < _LENGTH.size or (size := _LENGTH.unpack(head)[0]) > most_bytes:
            raise ConnectionResetError
        rest = memoryview(bytearray(size))
        whole = rest[:]
        while rest:
            if not (count := self.socket.recv_into(rest)):
                raise ConnectionResetError
            rest = rest[count:]
        return msgspec.msgpack.decode(whole, type=kind), descriptors


def address_of(state_dir: Path) -> str:
    """An abstract address, named after the folder. A socket file in it would break copies of it.

    Anyone can reach such an address, so each end checks the other's user.
    """
    if sys.platform != "linux":
        raise NodeError("attaching needs Linux; use a Subscriber in each process")
    found = state_dir.stat()
    if not stat.S_ISDIR(found.st_mode):
        raise NodeError(f"{state_dir} is a file; give the node's --dir")
    return f"\0pulsecast/{found.st_dev}/{found.st_ino}"
