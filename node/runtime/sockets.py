"""The Unix socket on which a node answers other processes of its machine and its user."""

import contextlib
import logging
import os
import select
import socket
import stat
import struct
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

import msgspec

from pulsecast.node import forks
from pulsecast.node.errors import ClosedError, NodeError

MAX_DESCRIPTORS = 2
RETRY_S = 0.5  # when there are no descriptors to accept a connection with
_LENGTH = struct.Struct("<Q")

log = logging.getLogger("pulsecast")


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

    def send(
        self, message: msgspec.Struct, descriptors: Sequence[int] = (), flags: int = 0
    ) -> None:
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
        raise NodeError("reaching a node from another process needs Linux")
    found = state_dir.stat()
    if not stat.S_ISDIR(found.st_mode):
        raise NodeError(f"{state_dir} is a file; give the node's --dir")
    return f"\0pulsecast/{found.st_dev}/{found.st_ino}"


def connect(state_dir: Path) -> Channel:
    """Raises `OSError` if no node listens, and `NodeError` if it is another user's."""
    channel = Channel(socket.socket(socket.AF_UNIX))
    try:
        channel.socket.connect(address_of(state_dir))
        user = os.geteuid()  # root may also reach the node of the folder's owner
        is_ours = channel.peer_user in (user, user or state_dir.stat().st_uid)
    except PermissionError:
        is_ours = False
    if not is_ours:
        raise NodeError(f"the node in {state_dir} is another user's; run both as one")
    return channel


class Listener:
    """Gives each connection a thread. A node that cannot have the socket runs without one."""

    def __init__(self, state_dir: Path, answer: Callable[[Channel], None]) -> None:
        self._answer, self._channels = answer, set[Channel]()
        self._socket: socket.socket | None = socket.socket(socket.AF_UNIX)
        try:
            self._socket.bind(address_of(state_dir))
        except (OSError, NodeError) as error:
            log.warning("no other process can reach this node: %s", error)
            self.close()
            return
        forks.withhold(self._socket.fileno())
        self._socket.listen(socket.SOMAXCONN)
        threading.Thread(target=self._accept, name="pulsecast-socket", daemon=True).start()

    def close(self) -> None:
        listener, self._socket = self._socket, None
        if listener:
            with listener, contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
        for channel in self._channels.copy():
            channel.hang_up()

    def _accept(self) -> None:
        while listener := self._socket:
            try:
                channel = Channel(listener.accept()[0])
            except OSError:
                time.sleep(RETRY_S if self._socket else 0)
                continue
            self._channels.add(channel)
            threading.Thread(target=self._serve, args=[channel], daemon=True).start()
            del channel

    def _serve(self, channel: Channel) -> None:
        try:
            with contextlib.suppress(OSError, msgspec.DecodeError, ClosedError, CancelledError):
                if channel.peer_user in (os.geteuid(), 0):
                    self._answer(channel)
        finally:
            channel.hang_up()
            self._channels.discard(channel)
