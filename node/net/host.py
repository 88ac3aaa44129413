"""py-libp2p behind an asyncio facade: Noise, yamux, identify and ping.

py-libp2p runs only under trio, so it gets a thread of its own. Sockets are made on the asyncio
side and handed over, because libp2p's own listener shares a port that is in use instead of
failing, and its dialler tries one address and then blocks the peer for a minute.
"""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio
from libp2p import new_host
from libp2p.crypto import ed25519, x25519
from libp2p.custom_types import TProtocol
from libp2p.io.abc import ReadWriteCloser
from libp2p.io.exceptions import IOException
from libp2p.network.config import ConnectionConfig
from libp2p.network.connection.raw_connection import RawConnection
from libp2p.peer.id import ID
from libp2p.protocol_muxer.multiselect_communicator import MultiselectCommunicator
from libp2p.security.noise import transport as noise
from multiaddr import Multiaddr

from pulsecast.node.net.addresses import Address
from pulsecast.node.net.framing import Data
from pulsecast.protocol.identity import Key, PeerId

Result = TypeVar("Result")

PROTOCOL = TProtocol("/pulsecast/1")
FRAME_BYTES = 60 << 10  # fits one yamux frame and one Noise record
GUEST_S = 20.0  # how long a connection may last without becoming a member's link

log = logging.getLogger("pulsecast")
logging.getLogger("libp2p").handlers = [logging.NullHandler()]
logging.getLogger("libp2p").propagate = False


class _Pipe(ReadWriteCloser):
    """A socket as libp2p wants it. Reads are whole, as libp2p gives up after 100 short ones."""

    def __init__(self, connection: socket.socket) -> None:
        self.remote: tuple[str, int] = connection.getpeername()[:2]
        self.local = Address.of(*connection.getsockname()[:2])
        self.is_member = False
        self.closed = trio.Event()
        self._stream = trio.SocketStream(trio.socket.from_stdlib_socket(connection))
        self._buffer = bytearray()
        self._writing = trio.Lock()

    async def read(self, n: int | None = None) -> bytes:
        try:
            while len(self._buffer) < (1 if n is None or n < 0 else min(n, 1 << 17)):
                if not (data := await self._stream.receive_some(1 << 17)):
                    await self.close()
                    break
                self._buffer += data
        except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
            await self.close()
            raise IOException(str(error)) from None
        taken = bytes(self._buffer[: None if n is None or n < 0 else n])
        del self._buffer[: len(taken)]
        return taken

    async def write(self, data: bytes) -> None:
        try:
            async with self._writing:
                await self._stream.send_all(data)
        except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
            raise IOException(str(error)) from None

    async def close(self) -> None:
        self.abort()

    def abort(self) -> None:
        self._stream.socket.close()
        self.closed.set()

    def get_remote_address(self) -> tuple[str, int]:
        return self.remote


class Stream:
    """Our one stream on a libp2p connection. Closing it closes the connection."""

    lane = "libp2p"
    write_bytes = FRAME_BYTES

    def __init__(self, host: "Host", stream: Any, pipe: _Pipe) -> None:
        self.peer: PeerId = str(stream.muxed_conn.peer_id)
        self.remote, self.local = Address.of(*pipe.remote), pipe.local
        self._host, self._stream, self._pipe = host, stream, pipe

    def admit(self) -> None:
        self._pipe.is_member = True

    async def read(self) -> bytes:
        return await self._host.call(self._stream.read, 1 << 20)  # type: ignore[no-any-return]

    async def write(self, *runs: Data) -> None:
        await self._host.call(self._write, b"".join(runs))

    def close(self) -> None:
        self._host.soon(self._pipe.abort)

    async def _write(self, data: bytes) -> None:
        # yamux resets a writer whose window stays shut for 5 s, which a slow link can do.
        muxed = self._stream.muxed_stream
        while data:
            while not muxed.send_window and not self._pipe.closed.is_set():
                await trio.sleep(0.002)
            size = muxed.send_window or len(data)
            await self._stream.write(data[:size])
            data = data[size:]


class Host:
    def __init__(self, key: Key, on_stream: Callable[[Stream], None]) -> None:
        self._key, self._on_stream = key, on_stream
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run, name="pulsecast-libp2p", daemon=True)
        self._started: asyncio.Future[None] = self._loop.create_future()
        self.stopped: asyncio.Future[None] = self._loop.create_future()
        self._pipes: set[_Pipe] = set()
        self._waiting: set[asyncio.Future[Any]] = set()

    async def start(self) -> None:
        self._thread.start()
        await asyncio.wait([self._started, self.stopped], return_when=asyncio.FIRST_COMPLETED)
        if self.stopped.done():
            raise ConnectionError("libp2p did not start")

    async def stop(self) -> None:
        if self._started.done():
            self.soon(self._stopping.set)
            await asyncio.wait([self.stopped], timeout=1.0)

    def accept(self, connection: socket.socket) -> None:
        """Take over an inbound socket. If it opens our protocol, `on_stream` is called."""
        self.soon(lambda: self._nursery.start_soon(self._accept, connection))

    async def open(self, connection: socket.socket, peer: PeerId) -> Stream:
        """Take over an outbound socket. Raises ConnectionError unless `peer` answers on it."""
        return await self.call(self._open, connection, peer)

    def soon(self, function: Callable[[], object]) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._guarded, function)

    async def call(self, function: Callable[..., Awaitable[Result]], *args: object) -> Result:
        """Run under trio. It is never cancelled there: a cancelled write corrupts the stream."""
        future: asyncio.Future[Result] = self._loop.create_future()

        async def run() -> None:
            try:
                self._tell(_settle, future, await function(*args), None)
            except Exception as error:
                self._tell(_settle, future, None, ConnectionError(_root_cause(error)))

        if self.stopped.done():
            raise ConnectionError("libp2p has stopped")
        self._waiting.add(future)
        self.soon(lambda: self._nursery.start_soon(run))
        try:
            return await future
        finally:
            self._waiting.discard(future)

    def _run(self) -> None:
        try:
            trio.run(self._main)
        except BaseException as error:
            log.debug("libp2p stopped", exc_info=error)
        self._tell(self._ended)

    def _ended(self) -> None:
        _settle(self.stopped, None, None)
        for future in self._waiting:
            _settle(future, None, ConnectionError("libp2p has stopped"))

    async def _main(self) -> None:
        keys = ed25519.create_new_key_pair(self._key.seed)
        secure = noise.Transport(keys, noise_privkey=x25519.create_new_key_pair().private_key)
        limits = ConnectionConfig(
            min_connections=0, low_watermark=0, max_connections=2048, high_watermark=2048
        )
        host: Any = new_host(keys, sec_opt={noise.PROTOCOL_ID: secure}, connection_config=limits)
        self._libp2p, swarm = host, host.get_network()
        swarm.set_resource_manager(None)  # it counts loopback fleets as one flooding address
        # Its auto-connector would dial peers that it learns of by identify. The core chooses ours.
        swarm.auto_connector.maybe_connect = trio.lowlevel.checkpoint
        swarm.set_stream_handler(_contained(swarm.common_stream_handler))
        host.set_stream_handler(PROTOCOL, self._handle)
        self._token, self._stopping = trio.lowlevel.current_trio_token(), trio.Event()
        try:
            async with host.run([]), trio.open_nursery() as self._nursery:
                self._tell(_settle, self._started, None, None)
                await self._stopping.wait()
                self._nursery.cancel_scope.cancel()
        finally:
            for pipe in list(self._pipes):
                pipe.abort()
            with trio.CancelScope(deadline=trio.current_time() + 0.3, shield=True):
                await host.close()

    async def _accept(self, connection: socket.socket) -> None:
        try:
            pipe = self._adopt(connection)
            address = Multiaddr(str(Address.of(*pipe.remote)))
            muxed = await self._libp2p.upgrade_inbound_connection(
                RawConnection(pipe, False), address
            )
            await pipe.closed.wait()
            await self._release(muxed)
        except Exception as error:
            log.debug("inbound connection failed: %s", _root_cause(error))

    async def _open(self, connection: socket.socket, peer: PeerId) -> Stream:
        pipe = self._adopt(connection)
        try:
            raw = RawConnection(pipe, True)
            upgraded = await self._libp2p.upgrade_outbound_connection(raw, ID.from_base58(peer))
            self._nursery.start_soon(self._release_when_closed, upgraded.muxed_conn, pipe)
            stream = await upgraded.new_stream()
            chooser = self._libp2p.multiselect_client
            await chooser.select_one_of([PROTOCOL], MultiselectCommunicator(stream))
        except BaseException:
            pipe.abort()
            raise
        return Stream(self, stream, pipe)

    async def _handle(self, stream: Any) -> None:
        remote = stream.get_remote_address()
        pipe = next(pipe for pipe in self._pipes if pipe.remote is remote)
        self._tell(self._on_stream, Stream(self, stream, pipe))
        await pipe.closed.wait()

    def _adopt(self, connection: socket.socket) -> _Pipe:
        try:
            pipe = _Pipe(connection)
        except OSError:
            connection.close()
            raise
        self._pipes.add(pipe)
        self._nursery.start_soon(self._watch, pipe)
        return pipe

    async def _watch(self, pipe: _Pipe) -> None:
        with trio.move_on_after(GUEST_S):
            await pipe.closed.wait()
        if not pipe.is_member:
            pipe.abort()
        await pipe.closed.wait()
        self._pipes.discard(pipe)

    async def _release_when_closed(self, muxed: Any, pipe: _Pipe) -> None:
        await pipe.closed.wait()
        await self._release(muxed)

    async def _release(self, muxed: Any) -> None:
        with trio.move_on_after(2.0), contextlib.suppress(Exception):
            await muxed.close()
        with contextlib.suppress(Exception):
            self._libp2p.get_peerstore().clear_peerdata(muxed.peer_id)

    def _tell(self, function: Callable[..., object], *args: object) -> None:
        with contextlib.suppress(RuntimeError):  # the asyncio loop has closed
            self._loop.call_soon_threadsafe(function, *args)

    @staticmethod
    def _guarded(function: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # the nursery has closed
            function()


def _contained(handler: Callable[[Any], Awaitable[None]]) -> Callable[[Any], Awaitable[None]]:
    """An exception in any inbound handler, which garbage can cause, would end the whole host."""

    async def handle(stream: Any) -> None:
        try:
            await handler(stream)
        except Exception as error:
            log.debug("inbound stream failed: %s", _root_cause(error))
            with contextlib.suppress(Exception):
                await stream.reset()

    return handle


def _settle(future: asyncio.Future[Any], result: object, error: Exception | None) -> None:
    if future.done():
        if isinstance(result, Stream):
            result.close()
    elif error:
        future.set_exception(error)
    else:
        future.set_result(result)


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {error}"
