"""The bulk lane: TLS 1.3 straight over TCP, about ten times as fast as a py-libp2p stream.

Each side makes a certificate for one link and sends it over the authenticated libp2p stream, and
trusts that certificate alone. The lane shares libp2p's port: its connections begin with
`PREAMBLE` and a ticket that says which link they belong to.
"""

import asyncio
import contextlib
import datetime
import mmap
import os
import select
import socket
import ssl
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

from pulsecast.node.net.addresses import Address, to_punch
from pulsecast.node.net.framing import BULK_BYTES, Data

PREAMBLE = b"\0PCL"  # libp2p's first byte is a length, and never 0
TICKET_BYTES = 16
WELCOME_BYTES = 64
READ_BYTES, LOOP_READ_BYTES = 256 << 10, 64 << 10  # from the socket; and decrypted on the loop
SEAL_BYTES = 256 << 10  # encrypted at once, which stays in the cache until it is sent
PAUSE_MS = 2  # that a thread waits for a socket, before it leaves the waiting to the loop


class Certificate:
    """A throwaway key and its self-signed certificate."""

    def __init__(self) -> None:
        key = ed25519.Ed25519PrivateKey.generate()
        name = x509.Name(
            [x509.NameAttribute(x509.NameOID.COMMON_NAME, f"{x509.random_serial_number():x}")]
        )
        # Dates say nothing about a pinned certificate, and clocks may be far apart.
        builder = x509.CertificateBuilder(
            name,
            name,
            key.public_key(),
            1,
            datetime.datetime(1970, 1, 1),
            datetime.datetime(9999, 1, 1),
        )
        signed = builder.sign(key, None)
        self.der = signed.public_bytes(serialization.Encoding.DER)
        self._pem = signed.public_bytes(serialization.Encoding.PEM) + key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )

    def context(self, trusted: bytes, is_server: bool) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=trusted)
        if is_server:
            context.num_tickets = 0
        with _as_file(self._pem) as certificate, _as_file(self._pem) as key:
            context.load_cert_chain(certificate, key)
        return context


@contextlib.contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    """The ssl module takes keys only from files. A pipe can be read once, and needs no disk."""
    reader, writer = os.pipe()
    try:
        with open(writer, "wb") as file:  # noqa: PTH123
            file.write(data)
        yield f"/dev/fd/{reader}"
    finally:
        os.close(reader)


class Lane:
    """One TLS connection. The loop moves small messages, and threads encrypt and copy bulk."""

    lane = "tls"
    write_bytes = 4 << 20

    def __init__(self, connection: socket.socket, context: ssl.SSLContext, is_server: bool) -> None:
        self._socket = socket.socket(fileno=connection.detach())
        self._socket.setblocking(False)
        self.local = Address.of(*self._socket.getsockname()[:2])
        self.seen_at: Address | None = None  # `local` from outside, if we dialled or punched
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, is_server)
        self._loop = asyncio.get_running_loop()
        self._descriptor = self._socket.fileno()
        # Untouched pages cost nothing, so an idle link stays small.
        self._sealed, self._plain = (memoryview(mmap.mmap(-1, READ_BYTES)) for _ in range(2))
        self._readable, self._writable = asyncio.Event(), asyncio.Event()
        self._watching = self._closed = False
        self._unsealed, self._unsent = deque[memoryview](), memoryview(b"")
        self._lock = threading.Lock()  # OpenSSL takes one thread at a time

    async def shake_hands(self) -> None:
        """The server then says where it sees the client, which so knows that it was let in."""
        try:
            while not self._is_shaken():
                await self.write()
                await self._fill()
            remote = Address.of(*self._socket.getpeername()[:2])
            if self._tls.server_side:
                await self.write(str(remote).encode().ljust(WELCOME_BYTES))
                return
            await self.write()
            welcome = b""
            while len(welcome) < WELCOME_BYTES:
                welcome += await self.read(WELCOME_BYTES - len(welcome))
            self.seen_at = to_punch((welcome.decode(errors="replace"),), self.local, remote)
        except BaseException:
            self.close()
            raise

    async def read(self, limit: int = LOOP_READ_BYTES) -> memoryview:
        """What has arrived, valid until the next read."""
        while not (size := self._decrypt(self._plain[:limit])):
            await self._fill()
        return self._plain[:size]

    def read_into(self, room: memoryview, may_wait: bool) -> int:
        """For a thread, while no `read` runs: fill `room`, or as much as comes without a pause."""
        size = 0
        while (size := size + self._decrypt(room[size:])) < len(room):
            if not (self._receive() or (may_wait and self._is_ready(select.POLLIN))):
                break
        return size

    async def write(self, *runs: Data) -> None:
        self._unsealed += map(memoryview, runs)
        is_bulk = sum(map(len, runs)) >= BULK_BYTES
        while not (await asyncio.to_thread(self._push, True) if is_bulk else self._push(False)):
            if self._closed:
                raise ConnectionError("the bulk lane has closed")
            self._writable.clear()
            self._loop.add_writer(self._descriptor, self._writable.set)
            await self._writable.wait()
            if not self._closed:
                self._loop.remove_writer(self._descriptor)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)
            with self._lock:
                self._socket.close()
            self._readable.set()
            self._writable.set()

    def _is_shaken(self) -> bool:
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def _is_ready(self, event: int) -> bool:
        watcher = select.poll()
        watcher.register(self._descriptor, event)
        return bool(watcher.poll(PAUSE_MS)) and not self._closed

    def _push(self, may_wait: bool) -> bool:
        """Encrypt and send what is waiting, a little at a time. Returns whether all has left."""
        while True:
            try:
                with self._lock:
                    if not len(self._unsent):
                        self._unsent = self._seal()
                    if not len(self._unsent):
                        return True
                    self._unsent = self._unsent[self._socket.send(self._unsent) :]
            except BlockingIOError:
                if not (may_wait and self._is_ready(select.POLLOUT)):
                    return False

    def _seal(self) -> memoryview:
        while self._unsealed and self._outgoing.pending < SEAL_BYTES:
            run = self._unsealed.popleft()
            if len(run) and len(rest := run[self._tls.write(run[:SEAL_BYTES]) :]):
                self._unsealed.appendleft(rest)
        return memoryview(self._outgoing.read())

    def _decrypt(self, room: memoryview) -> int:
        size, read, incoming = 0, self._tls.read, self._incoming
        with self._lock, contextlib.suppress(ssl.SSLWantReadError):
            # Asking first spares an exception for every small message.
            while size < len(room) and (incoming.pending or self._tls.pending()):
                count: Any = read(len(room) - size, room[size:])
                if not count:
                    raise ConnectionError("the bulk lane has closed")
                size += count
        return size

    def _receive(self) -> bool:
        """Returns whether anything had come."""
        with self._lock, contextlib.suppress(BlockingIOError):
            if not (size := self._socket.recv_into(self._sealed)):
                raise ConnectionError("the bulk lane has closed")
            self._incoming.write(self._sealed[:size])
            return True
        return False

    async def _fill(self) -> None:
        self._readable.clear()
        if self._closed:
            raise ConnectionError("the bulk lane has closed")
        if not self._watching:
            self._watching = True
            self._loop.add_reader(self._descriptor, self._on_readable)
        await self._readable.wait()
        self._receive()

    def _on_readable(self) -> None:
        # Staying registered saves two system calls a message, but must not spin if nobody reads.
        if self._readable.is_set():
            self._watching = False
            self._loop.remove_reader(self._descriptor)
        self._readable.set()
