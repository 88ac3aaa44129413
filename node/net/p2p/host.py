"""py-libp2p behind an asyncio facade: Noise, yamux, identify, ping, circuit relay and DCUtR.

py-libp2p runs only under trio, so it gets a thread of its own. Sockets are made on the asyncio
side and handed over, because libp2p's own listener shares a port that is in use instead of
failing, and its dialler tries one address and then blocks the peer for a minute.
"""

import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import trio
from libp2p import new_host
from libp2p.crypto import ed25519, x25519
from libp2p.custom_types import TProtocol
from libp2p.network.config import ConnectionConfig
from libp2p.network.connection.raw_connection import RawConnection
from libp2p.peer.id import ID
from libp2p.security.noise import transport as noise
from libp2p.stream_muxer.yamux import yamux
from multiaddr import Multiaddr

from pulsecast.node.net.addresses import Address, tune_outbound
from pulsecast.node.net.framing import Data
from pulsecast.node.net.p2p import dcutr, relay
from pulsecast.node.net.p2p.attempts import Attempts
from pulsecast.node.net.p2p.bridge import Bridge, root_cause
from pulsecast.node.net.p2p.pipes import CircuitPipe, Pipe, SocketPipe
from pulsecast.node.net.p2p.streams import hold_window
from pulsecast.protocol.wire.identity import Key, PeerId

PROTOCOL = TProtocol("/pulsecast/1")
FRAME_BYTES = 60 << 10  # fits one yamux frame and one Noise record
WINDOW_BYTES = 16 << 20
GUEST_S = 20.0  # how long a connection may last without becoming a member's link
NEW_PORT_S = 4.0  # it takes about nine round trips
MAX_CONNECTIONS = 2048
MAX_GUEST_CIRCUITS = 64  # through one relay

log = logging.getLogger("pulsecast")
logging.getLogger("libp2p").handlers = [logging.NullHandler()]
logging.getLogger("libp2p").propagate = False


class Connection:
    """A libp2p connection, as the asyncio side sees it."""

    def __init__(self, host: "Host", pipe: Pipe) -> None:
        self.peer: PeerId = pipe.peer or ""
        self.remote = pipe.remote
        self.via = pipe.via.peer if isinstance(pipe, CircuitPipe) else None  # the relay
        self._host, self._pipe = host, pipe

    def close(self) -> None:
        self._host.soon(self._pipe.abort)


class Stream(Connection):
    """Our one stream on a libp2p connection. Closing it closes the connection."""

    write_bytes = FRAME_BYTES

    def __init__(self, host: "Host", pipe: Pipe, stream: Any) -> None:
        super().__init__(host, pipe)
        self.lane = "relay" if self.via else "libp2p"
        self._stream = stream
        hold_window(stream, WINDOW_BYTES)

    def admit(self) -> None:
        self._pipe.is_member = True

    async def read(self) -> bytes:
        return await self._host.call(self._stream.read, 1 << 20)  # type: ignore[no-any-return]

    async def write(self, *runs: Data) -> None:
        await self._host.call(self._pipe.write_to, self._stream, b"".join(runs))


class Circuit(Connection):
    """A connection through a relay, at the moment when both of its ends are to punch."""

    def __init__(self, host: "Host", pipe: Pipe, outlet: Pipe, punch_to: Address | None) -> None:
        super().__init__(host, pipe)
        self.punch_from = outlet.local
        self.punch_to = punch_to  # None if the two could not agree

    async def open(self) -> Stream:
        return await self._host.call(_open_stream, self._host, self._pipe)


class Host(Bridge):
    """A libp2p host on a thread of its own. Call its methods from the node's loop."""

    def __init__(
        self,
        key: Key,
        on_stream: Callable[[Stream], None],
        on_circuit: Callable[[Circuit], None] = lambda _: None,
        pace: Callable[[int], float] = lambda _: 0.0,
    ) -> None:
        super().__init__()
        self._key, self._on_stream, self._on_circuit = key, on_stream, on_circuit
        self.relay = relay.Relay(self._link_to, pace)
        self._pipes: dict[Pipe, None] = {}  # the oldest first
        self._calling: dict[Pipe, trio.MemorySendChannel[Any]] = {}  # circuits that await DCUtR
        self._attempts = Attempts(key.peer_id)
        self._offering: list[Pipe] = []  # relays, once for each offer that we are answering

    def accept(self, connection: socket.socket, is_punched: bool = False) -> None:
        """Take over an inbound socket. If it opens our protocol, `on_stream` is called."""
        self.soon(lambda: self._nursery.start_soon(self._accept_socket, connection, is_punched))

    async def open(self, connection: socket.socket, peer: PeerId) -> Stream:
        """Take over an outbound socket. Raises ConnectionError unless `peer` answers on it."""
        return await self.call(self._open, connection, peer)

    async def open_circuit(self, via: PeerId, peer: PeerId) -> Circuit:
        """Through a neighbour of both. The far end's `on_circuit` is called as this returns."""
        return await self.call(self._open_circuit, via, peer)

    async def _main(self) -> None:
        keys = ed25519.create_new_key_pair(self._key.seed)
        secure = noise.Transport(keys, noise_privkey=x25519.create_new_key_pair().private_key)
        limits = ConnectionConfig(
            min_connections=0,
            low_watermark=0,
            max_connections=MAX_CONNECTIONS,
            high_watermark=MAX_CONNECTIONS,
            max_connections_per_peer=MAX_CONNECTIONS,
        )
        host: Any = new_host(
            keys,
            muxer_opt={TProtocol(yamux.PROTOCOL_ID): yamux.Yamux},
            sec_opt={noise.PROTOCOL_ID: secure},
            connection_config=limits,
        )
        self._libp2p, swarm = host, host.get_network()
        swarm.set_resource_manager(None)  # it counts loopback fleets as one flooding address
        # Its auto-connector would dial peers that it learns of by identify. The core chooses ours.
        swarm.auto_connector.maybe_connect = trio.lowlevel.checkpoint
        swarm.set_stream_handler(_contained(swarm.common_stream_handler))
        for protocol, handler in (
            (PROTOCOL, self._on_ours),
            (relay.HOP, self.relay.serve),
            (relay.STOP, self._on_stop),
            (dcutr.DCUTR, self._on_dcutr),
        ):
            host.set_stream_handler(protocol, partial(self._route, handler))
        try:
            async with host.run([]):
                await self._serve(before_cancelling=self._abort_all)
        finally:
            with trio.CancelScope(deadline=trio.current_time() + 0.3, shield=True):
                await host.close()

    def _abort_all(self) -> None:
        for pipe in self._pipes:  # a write ends in no other way
            pipe.abort()

    async def _accept_socket(self, connection: socket.socket, is_punched: bool) -> None:
        try:
            await self._secure(_pipe_on(connection, is_punched), None)
        except Exception as error:
            log.debug("inbound connection failed: %s", root_cause(error))

    async def _open(self, connection: socket.socket, peer: PeerId) -> Stream:
        await self._secure(pipe := _pipe_on(connection, is_outbound=True), peer)
        return await _open_stream(self, pipe)

    async def _open_circuit(self, via: PeerId, peer: PeerId) -> Circuit:
        if (link := self._link_to(via)) is None:
            raise ConnectionError("the relay has left")
        # Now, as the far end will time our answer.
        outlet = await dcutr.choose_outlet(link, self._outbound)
        if self._attempts.is_retry(peer) and outlet.is_outbound and outlet.seen_at != outlet.local:
            outlet = await self._from_new_port(outlet)
        pipe, address = await relay.connect(link, peer), None
        self._calling[pipe], offers = trio.open_memory_channel[Any](1)
        try:
            await self._secure(pipe, peer)
            with trio.move_on_after(dcutr.EXCHANGE_S), contextlib.suppress(Exception):
                offer = await offers.receive()
                self._attempts.begin(peer, is_caller=True)
                address = await dcutr.answer(pipe, outlet, offer)
        finally:
            del self._calling[pipe]
        return Circuit(self, pipe, outlet, address)

    async def _from_new_port(self, outlet: SocketPipe) -> SocketPipe:
        """A guest's connection to the same neighbour, or `outlet` if that cannot be dialled."""
        with trio.move_on_after(NEW_PORT_S), contextlib.suppress(Exception):
            with socket.socket(outlet.remote.family) as connection:
                tune_outbound(connection)
                await trio.socket.from_stdlib_socket(connection).connect(outlet.remote[1:])
                pipe = _pipe_on(socket.socket(fileno=connection.detach()), is_outbound=True)
            await self._secure(pipe, outlet.peer)
            await dcutr.identify(pipe)
            return pipe
        return outlet

    async def _secure(self, pipe: Pipe, peer: PeerId | None) -> None:
        """Noise and yamux, as the dialler if `peer` is given."""
        self._pipes[pipe] = None
        self._nursery.start_soon(self._watch, pipe)
        raw, host = RawConnection(pipe, peer is not None), self._libp2p
        try:
            if peer is None:
                muxer = await host.upgrade_inbound_connection(raw, Multiaddr(str(pipe.remote)))
            else:
                upgraded = await host.upgrade_outbound_connection(raw, ID.from_base58(peer))
                muxer = upgraded.muxed_conn
        except BaseException:
            pipe.abort()
            raise
        pipe.secured(muxer)
        self._nursery.start_soon(self._release, pipe, muxer.peer_id)

    async def _route(self, handler: Callable[[Pipe, Any], Awaitable[None]], stream: Any) -> None:
        endpoint = stream.get_remote_address()
        pipe = next(pipe for pipe in self._pipes if pipe.endpoint is endpoint)
        pipe.secured(stream.muxed_conn)  # a stream can come before `_secure` has returned
        await handler(pipe, stream.muxed_stream)

    async def _on_ours(self, pipe: Pipe, stream: Any) -> None:
        self._tell(self._on_stream, Stream(self, pipe, stream))
        await pipe.closed.wait()

    async def _on_stop(self, via: Pipe, stream: Any) -> None:
        circuits = (pipe for pipe in self._pipes if isinstance(pipe, CircuitPipe))
        guests = sum(circuit.via is via and not circuit.is_member for circuit in circuits)
        has_room = guests + self._offering.count(via) < MAX_GUEST_CIRCUITS
        self._offering.append(via)
        try:
            pipe = await relay.accept(via, stream, has_room)
        finally:
            self._offering.remove(via)
        if pipe:
            await self._secure(pipe, None)
            try:
                outlet = await dcutr.choose_outlet(pipe.via, self._outbound)
                self._attempts.begin(pipe.peer or "", is_caller=False)
                address = await dcutr.initiate(pipe, outlet)
                self._tell(self._on_circuit, Circuit(self, pipe, outlet, address))
            except Exception as error:  # the caller may still want the circuit itself
                log.debug("no hole to punch to %s: %s", pipe.peer, root_cause(error))

    async def _on_dcutr(self, pipe: Pipe, stream: Any) -> None:
        if pipe not in self._calling:
            raise ConnectionError("DCUtR on a connection that is not a circuit of ours")
        self._calling[pipe].send_nowait(stream)

    def _outbound(self) -> list[SocketPipe]:
        links = (pipe for pipe in self._pipes if isinstance(pipe, SocketPipe) and pipe.is_member)
        return [link for link in links if link.is_outbound]

    def _link_to(self, peer: PeerId) -> SocketPipe | None:
        for pipe in reversed(self._pipes):
            if isinstance(pipe, SocketPipe) and pipe.is_member and pipe.peer == peer:
                return pipe
        return None

    async def _watch(self, pipe: Pipe) -> None:
        try:
            with trio.move_on_after(GUEST_S):
                await pipe.closed.wait()
            if pipe.is_member:
                await pipe.closed.wait()
        finally:
            pipe.abort()
        del self._pipes[pipe]
        await pipe.hang_up()

    async def _release(self, pipe: Pipe, peer: ID) -> None:
        await pipe.closed.wait()
        with trio.move_on_after(2.0), contextlib.suppress(Exception):
            await pipe.muxer.close()
        with contextlib.suppress(Exception):
            self._libp2p.get_peerstore().clear_peerdata(peer)


def _pipe_on(connection: socket.socket, is_outbound: bool) -> SocketPipe:
    try:
        return SocketPipe(connection, is_outbound)
    except OSError:
        connection.close()
        raise


async def _open_stream(host: Host, pipe: Pipe) -> Stream:
    try:
        return Stream(host, pipe, await pipe.open_stream(PROTOCOL))
    except BaseException:
        pipe.abort()
        raise


def _contained(handler: Callable[[Any], Awaitable[None]]) -> Callable[[Any], Awaitable[None]]:
    """An exception in any inbound handler, which garbage can cause, would end the whole host."""

    async def handle(stream: Any) -> None:
        try:
            hold_window(stream.muxed_stream)
            await handler(stream)
        except Exception as error:
            log.debug("inbound stream failed: %s", root_cause(error))
            with contextlib.suppress(Exception):
                await stream.reset()

    return handle
