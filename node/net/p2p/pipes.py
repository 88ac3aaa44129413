"""What a libp2p connection runs on: a socket, or a stream through a relay."""

import socket
from abc import abstractmethod
from typing import Any

import trio
from libp2p.custom_types import TProtocol
from libp2p.exceptions import BaseLibp2pError
from libp2p.io.abc import ReadWriteCloser
from libp2p.io.exceptions import IOException
from libp2p.protocol_muxer.multiselect_client import MultiselectClient
from libp2p.protocol_muxer.multiselect_communicator import MultiselectCommunicator

from pulsecast.node.net.addresses import Address
from pulsecast.node.net.p2p.streams import discard, hold_window, keep_frames_whole
from pulsecast.protocol.wire.identity import PeerId

READ_BYTES = 1 << 17
# py-libp2p's yamux takes whatever is sent, window or not.
MAX_GUEST_BYTES = 1 << 20  # in all
MAX_UNREAD_BYTES = 128 << 20


class Pipe(ReadWriteCloser):
    """Bytes under a libp2p connection. Reads are whole, as libp2p gives up after 100 short ones."""

    def __init__(self, local: Address, remote: Address) -> None:
        self.local, self.remote = local, remote
        self.endpoint = (remote.host, remote.port)  # libp2p hands this very object back
        self.is_member = False
        self.peer: PeerId | None = None  # once Noise has proved it
        self.closed = trio.Event()
        self._buffer, self._received = bytearray(), 0
        self.muxer: Any = None

    def secured(self, muxer: Any) -> None:
        if self.muxer is None:
            self.muxer, self.peer = muxer, str(muxer.peer_id)
            keep_frames_whole(muxer)

    async def open_stream(self, protocol: TProtocol) -> Any:
        """On this very connection; libp2p's own way takes any to the peer, or dials one."""
        stream = await self.muxer.open_stream()
        hold_window(stream)
        try:
            await MultiselectClient().select_one_of([protocol], MultiselectCommunicator(stream))
        except BaseException:
            await discard(stream)
            raise
        return stream

    async def write_to(self, stream: Any, data: bytes) -> None:
        # yamux resets a writer whose window stays shut for 5 s, which a slow link can do.
        while data:
            while not (stream.send_window or stream.closed or self.closed.is_set()):
                await trio.sleep(0.002)
            size = stream.send_window or len(data)
            await stream.write(data[:size])
            data = data[size:]

    async def read(self, n: int | None = None) -> bytes:
        size = None if n is None or n < 0 else n
        try:
            while len(self._buffer) < (1 if size is None else min(size, READ_BYTES)):
                if self._is_flooded() or not (data := await self._receive()):
                    self.abort()
                    break
                self._buffer += data
                self._received += len(data)
        except (trio.BrokenResourceError, trio.ClosedResourceError, BaseLibp2pError) as error:
            self.abort()
            raise IOException(str(error)) from None
        taken = bytes(self._buffer[:size])
        del self._buffer[: len(taken)]
        return taken

    async def write(self, data: bytes) -> None:
        try:
            await self._send(data)
        except (trio.BrokenResourceError, trio.ClosedResourceError, BaseLibp2pError) as error:
            raise IOException(str(error)) from None

    async def close(self) -> None:
        self.abort()

    def abort(self) -> None:
        self.closed.set()

    async def hang_up(self) -> None:
        """Tell the far end, if `abort` has not."""

    def get_remote_address(self) -> tuple[str, int]:
        return self.endpoint

    def _is_flooded(self) -> bool:
        if not self.is_member:
            return self._received > MAX_GUEST_BYTES
        return sum(map(len, self.muxer.stream_buffers.values())) > MAX_UNREAD_BYTES

    @abstractmethod
    async def _receive(self) -> bytes | bytearray: ...

    @abstractmethod
    async def _send(self, data: bytes) -> None: ...


class SocketPipe(Pipe):
    """A pipe on a TCP socket. Use it on the trio thread."""

    def __init__(self, connection: socket.socket, is_outbound: bool) -> None:
        self.is_outbound = is_outbound  # dialled or punched, so a NAT has mapped its port
        self.since = trio.current_time()
        ends = connection.getsockname(), connection.getpeername()
        super().__init__(*(Address.of(*end[:2]) for end in ends))
        self.seen_at: Address | None = None  # `local` from the far end, once it has been asked
        self._stream = trio.SocketStream(trio.socket.from_stdlib_socket(connection))
        self._writing = trio.Lock()

    def abort(self) -> None:
        self._stream.socket.close()
        super().abort()

    async def _receive(self) -> bytes | bytearray:
        return await self._stream.receive_some(READ_BYTES)

    async def _send(self, data: bytes) -> None:
        async with self._writing:
            await self._stream.send_all(data)


class CircuitPipe(Pipe):
    """Its addresses are those of the connection to the relay, which is `via`."""

    def __init__(self, via: SocketPipe, stream: Any) -> None:
        super().__init__(via.local, via.remote)
        self.via, self._stream = via, stream
        self._reading = trio.CancelScope()  # yamux does not wake the reader of a stream it resets

    def abort(self) -> None:
        self._reading.cancel()
        super().abort()

    async def hang_up(self) -> None:
        await discard(self._stream)

    async def _receive(self) -> bytes:
        data = b""
        if not self.closed.is_set():
            with trio.CancelScope() as self._reading:
                data = await self._stream.read(READ_BYTES)
        return data

    async def _send(self, data: bytes) -> None:
        if self.closed.is_set():
            raise trio.ClosedResourceError("the circuit has closed")
        await self.via.write_to(self._stream, data)
