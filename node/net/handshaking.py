"""From a libp2p stream to a member's link: the handshake, and the move to the bulk lane."""

import asyncio
import contextlib
import logging
import secrets
import socket
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from pulsecast.node.errors import JoinError
from pulsecast.node.net import dialling, punching
from pulsecast.node.net.addresses import Address, publicity, to_punch, usable_from_here
from pulsecast.node.net.instances import Instance
from pulsecast.node.net.lane import PREAMBLE, TICKET_BYTES, Certificate, Lane
from pulsecast.node.net.link import HandshakeChannel, Link, LinkContext
from pulsecast.node.options import Options
from pulsecast.protocol.errors import PeerError, RefusedError
from pulsecast.protocol.wire.handshake import WIRE_VERSION, Credentials, refused
from pulsecast.protocol.wire.identity import PeerId
from pulsecast.protocol.wire.messages import Hello, Ready, Refusal
from pulsecast.protocol.wire.parts import WIDE_CONNECTIONS

if TYPE_CHECKING:
    from pulsecast.node.net.p2p.host import Stream

LANE_S = 4.0  # a few round trips anywhere; after that the lane counts as blocked
MAX_CONNECTIONS = 4  # with 2 MiB in flight on each, 300 Mbit/s at a round trip of 200 ms

log = logging.getLogger("pulsecast")


class Established(NamedTuple):
    """A link whose handshake has succeeded, with what the other side said of itself."""

    link: Link
    channel: HandshakeChannel  # to attach once the link is accepted
    addresses: tuple[str, ...]


@dataclass
class _Ticket:
    """The right to open bulk lanes for one link."""

    link: Link
    context: ssl.SSLContext
    first: "asyncio.Future[Lane]" = field(default_factory=asyncio.Future)
    uses: int = 0


class Handshaker:
    """One node's side of every handshake, as dialler or as listener. Use it on the node's loop."""

    def __init__(
        self,
        credentials: Credentials,
        addresses: tuple[str, ...],
        options: Options,
        context: LinkContext,
        is_copy: Callable[[PeerId, Instance], bool],
        tags: Callable[[], tuple[bytes, ...]],
    ) -> None:
        self._tags = tags
        self._is_copy, self._token = is_copy, secrets.token_bytes(8)
        self._credentials, self._addresses, self._name = credentials, addresses, options.name
        self._bulk_lane, self._tuning, self._context = options.bulk_lane, options.tuning, context
        self._tickets: dict[bytes, _Ticket] = {}
        self._outlets: list[Lane] = []  # those dialled or punched, so we know how their ports look

    async def as_dialler(self, stream: "Stream", is_direct: bool) -> Established:
        """The lane of a link that was punched is punched too, and a relayed link has none."""
        talk, outlet = HandshakeChannel(stream), None if is_direct else self._outlet(stream)
        certificate = Certificate() if self._bulk_lane and (is_direct or outlet) else None
        started_at = asyncio.get_running_loop().time()
        await talk.send(own := self._hello(stream, True, certificate, None, outlet))
        hello = self._credentials.admit(stream.peer, await talk.receive(), dialling=True)
        rtt_s = asyncio.get_running_loop().time() - started_at
        link = self._link(stream, hello, dialled=True)
        link.told_tags = own.tags
        try:
            lane = None
            if certificate and hello.certificate and hello.ticket:
                connect = partial(dialling.connect, stream.remote)
                if outlet:  # one pair of ports takes one connection, however long the path
                    connect, rtt_s = partial(_punch, outlet, hello, stream), 0.0
                lane = await self._enter(link, connect, certificate, hello, rtt_s)
            await talk.send(Ready(lane is not None))
        except BaseException:
            link.close("the handshake failed")
            raise
        claimed = (str(stream.remote), *hello.addresses) if is_direct else hello.addresses
        talk = HandshakeChannel(lane) if lane else talk
        return Established(link, talk, _usable(claimed, stream))

    async def as_listener(self, stream: "Stream") -> Established:
        talk = HandshakeChannel(stream)
        try:
            hello = self._credentials.admit(stream.peer, await talk.receive(), dialling=False)
            if self._is_copy(stream.peer, _instance(stream, hello)):
                raise refused("duplicate")
        except RefusedError as error:
            await talk.send(Refusal(error.reason, WIRE_VERSION))
            with contextlib.suppress(OSError):
                await talk.receive()  # the dialler hangs up once it has read why
            raise
        link = self._link(stream, hello, dialled=False)
        try:
            certificate, name = self._issue_ticket(link, hello)
            outlet = self._outlet(stream) if name and hello.punch_to else None
            link.told_tags = self._tags()
            await talk.send(self._hello(stream, False, certificate, name, outlet))
            if outlet:
                link.spawn(self._await_punched_lane(outlet, hello, stream))
            ready = await talk.receive(is_last=True)
            if not isinstance(ready, Ready) or (ready.bulk_lane and name is None):
                raise PeerError("did not finish the handshake")
            if ready.bulk_lane and name:
                talk = HandshakeChannel(await self._tickets[name].first)
        except BaseException:
            link.close("the handshake failed")
            raise
        return Established(link, talk, _usable(hello.addresses, stream))

    async def admit_to_lane(
        self, connection: socket.socket, seen_at: Address | None = None
    ) -> None:
        """Take over a socket that begins like the bulk lane. A punched one has `seen_at`."""
        opening, loop = b"", asyncio.get_running_loop()
        size = len(PREAMBLE) + TICKET_BYTES
        while len(opening) < size and (
            data := await loop.sock_recv(connection, size - len(opening))
        ):
            opening += data
        ticket = self._tickets.get(opening.removeprefix(PREAMBLE))
        if ticket is None or ticket.uses >= WIDE_CONNECTIONS:
            raise ConnectionError("no such ticket")
        lane = Lane(connection, ticket.context, is_server=True)
        await lane.shake_hands()
        ticket.uses += 1
        if ticket.link.closed:
            lane.close()
        elif ticket.first.done():
            ticket.link.attach(HandshakeChannel(lane))
        else:
            lane.seen_at = seen_at
            self._hold(ticket.link, lane)
            ticket.first.set_result(lane)

    async def _await_punched_lane(self, outlet: Lane, hello: Hello, stream: "Stream") -> None:
        with contextlib.suppress(OSError):  # the dialler then says that there is no lane
            async with asyncio.timeout(LANE_S + 1):
                with await _punch(outlet, hello, stream) as connection:
                    await self.admit_to_lane(connection, outlet.seen_at)

    def _hold(self, link: Link, lane: Lane) -> None:
        link.on_close.callback(lane.close)
        if lane.seen_at:
            self._outlets.append(lane)
            link.on_close.callback(self._outlets.remove, lane)

    def _outlet(self, stream: "Stream") -> Lane | None:
        """A lane whose port can be punched from, for a second connection to the stream's peer."""
        usable = [lane for lane in self._outlets if lane.local.kind == stream.remote.kind]
        if stream.via or not usable:
            return None
        return max(usable, key=lambda lane: publicity(lane.local, lane.seen_at))

    def _issue_ticket(self, link: Link, hello: Hello) -> tuple[Certificate | None, bytes | None]:
        if not self._bulk_lane or not hello.certificate:
            return None, None
        certificate, name = Certificate(), secrets.token_bytes(TICKET_BYTES)
        try:
            self._tickets[name] = _Ticket(link, certificate.context(hello.certificate, True))
        except OSError as error:
            log.debug("no bulk lane for %s: %s", link.name, error)
            return None, None
        link.on_close.callback(self._tickets.pop, name)
        return certificate, name

    async def _enter(
        self,
        link: Link,
        connect: Callable[[], Awaitable[socket.socket]],
        certificate: Certificate,
        hello: Hello,
        rtt_s: float,
    ) -> Lane | None:
        async def open_lane() -> Lane | None:
            try:
                async with asyncio.timeout(LANE_S):
                    context = certificate.context(hello.certificate or b"", is_server=False)
                    with await connect() as connection:
                        connection.sendall(PREAMBLE + (hello.ticket or b""))
                        lane = Lane(connection, context, is_server=False)
                    await lane.shake_hands()
            except (OSError, JoinError) as error:
                log.debug("no bulk lane to %s: %r", link.name, error)
                return None
            self._hold(link, lane)
            return lane

        async def widen() -> None:
            """Add connections while those that there are look full, or the core wants them."""
            while (count := len(link.carriers)) < WIDE_CONNECTIONS:
                await asyncio.sleep(0.5 * (not (count and link.is_wide)))
                in_flight = max(link.sent.rate, link.received.rate) * rtt_s
                is_full = (
                    count < MAX_CONNECTIONS and in_flight > self._tuning.full_pipe_bytes * count
                )
                if count and (is_full or link.is_wide):
                    if (extra := await open_lane()) is None:
                        return
                    link.attach(HandshakeChannel(extra))

        lane = await open_lane()
        if lane and rtt_s > self._tuning.long_path_s:
            link.spawn(widen())
        return lane

    def _hello(
        self,
        stream: "Stream",
        dialling: bool,
        certificate: Certificate | None,
        ticket: bytes | None,
        outlet: Lane | None,
    ) -> Hello:
        hello = self._credentials.hello(stream.peer, self._addresses, dialling)
        der = certificate.der if certificate else None
        punch_to = str(outlet.seen_at) if outlet and certificate else None
        return msgspec.structs.replace(
            hello,
            name=self._name,
            certificate=der,
            ticket=ticket,
            punch_to=punch_to,
            instance=self._token,
            tags=self._tags(),
        )

    def _link(self, stream: "Stream", hello: Hello, dialled: bool) -> Link:
        stream.admit()
        link = Link(stream.peer, _instance(stream, hello), dialled, stream.via, self._context)
        link.tags, link.secret = hello.tags, self._credentials.secret_for(stream.peer)
        link.on_close.callback(stream.close)
        return link


def _instance(stream: "Stream", hello: Hello) -> Instance:
    name = "".join(filter(str.isprintable, hello.name[:100])) or stream.peer[-8:]
    return Instance(hello.instance, name)


async def _punch(outlet: Lane, hello: Hello, stream: "Stream") -> socket.socket:
    address = to_punch((hello.punch_to or "",), outlet.local, stream.remote)
    if address and (connection := await punching.meet(outlet.local, address)):
        return connection
    raise ConnectionError("no hole could be punched for the bulk lane")


def _usable(claimed: tuple[str, ...], stream: "Stream") -> tuple[str, ...]:
    return tuple(dict.fromkeys(usable_from_here(claimed, None if stream.via else stream.remote)))
