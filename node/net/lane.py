"""The bulk lane: TLS 1.3 straight over TCP, about ten times as fast as a py-libp2p stream.

Each side makes a certificate for one link and sends it over the authenticated libp2p stream, and
trusts that certificate alone. The lane shares libp2p's port: its connections begin with
`PREAMBLE` and a ticket that says which link they belong to.
"""

import asyncio
import datetime
import socket
import ssl
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

Result = TypeVar("Result")

PREAMBLE = b"\0PCL"  # libp2p's first byte is a length, and never 0
TICKET_BYTES = 16
RECORD_BYTES = 16 << 10
READ_BYTES = 512 << 10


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
        with tempfile.NamedTemporaryFile() as file:  # the ssl module takes keys only from files
            file.write(self._pem)
            file.flush()
            context.load_cert_chain(file.name)
        return context


class Lane:
    """One TLS connection. It uses the socket directly; asyncio's TLS streams are 3x slower."""

    lane = "tls"
    write_bytes = 256 << 10

    def __init__(self, connection: socket.socket, context: ssl.SSLContext, is_server: bool) -> None:
        self._socket = context.wrap_socket(connection, is_server, do_handshake_on_connect=False)
        self._loop = asyncio.get_running_loop()
        self._descriptor = self._socket.fileno()
        self._buffer = memoryview(bytearray(READ_BYTES))
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._watching = self._closed = False

    async def shake_hands(self) -> None:
        """The server then sends one byte, so that the client knows that it was let in."""
        try:
            await self._retry(self._socket.do_handshake)
            if self._socket.server_side:
                await self.write(b"\1")
            elif await self._retry(self._socket.recv, 1) != b"\1":
                raise ConnectionError("the bulk lane was refused")
        except BaseException:
            self.close()
            raise

    async def read(self) -> memoryview:
        """What has arrived, valid until the next read; nothing if the connection has closed."""
        buffer, receive = self._buffer, self._socket.read
        if not self._socket.pending():
            await self._until_readable()
        size: Any = await self._retry(receive, RECORD_BYTES, buffer)
        last = size
        try:
            while last and size + RECORD_BYTES <= READ_BYTES:
                last = receive(RECORD_BYTES, buffer[size:])
                size += last
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass
        return buffer[:size]

    async def write(self, data: bytes | bytearray) -> None:
        view = memoryview(data)
        while len(view):
            view = view[await self._retry(self._socket.write, view) :]

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)
            self._socket.close()
            self._readable.set()
            self._writable.set()

    async def _retry(self, call: Callable[..., Result], *args: Any) -> Result:
        while not self._closed:
            try:
                return call(*args)
            except ssl.SSLWantReadError:
                await self._until_readable()
            except ssl.SSLWantWriteError:
                self._writable.clear()
                self._loop.add_writer(self._descriptor, self._writable.set)
                await self._writable.wait()
                if not self._closed:
                    self._loop.remove_writer(self._descriptor)
        raise ConnectionError("the bulk lane has closed")

    async def _until_readable(self) -> None:
        if self._closed:
            return
        self._readable.clear()
        if not self._watching:
            self._watching = True
            self._loop.add_reader(self._descriptor, self._on_readable)
        await self._readable.wait()

    def _on_readable(self) -> None:
        # Staying registered saves two system calls a message, but must not spin if nobody reads.
        if self._readable.is_set():
            self._watching = False
            self._loop.remove_reader(self._descriptor)
        self._readable.set()
