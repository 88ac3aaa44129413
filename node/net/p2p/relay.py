"""libp2p's circuit relay v2, between members only. A member's link stands as its reservation.

The messages and their framing are py-libp2p's. Its relay service is not used: it serves anyone,
takes no rate limit, and keeps one circuit per peer, so that closing one closes another.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import trio
from libp2p.peer.id import ID
from libp2p.relay.circuit_v2.pb import circuit_pb2 as wire
from libp2p.relay.circuit_v2.protocol import PROTOCOL_ID as HOP
from libp2p.relay.circuit_v2.protocol import STOP_PROTOCOL_ID as STOP
from libp2p.relay.circuit_v2.utils import read_delimited_msg, write_delimited_msg

from pulsecast.node.net.p2p.pipes import CircuitPipe, Pipe, SocketPipe
from pulsecast.node.net.p2p.streams import discard
from pulsecast.protocol.wire.identity import PeerId

__all__ = ["HOP", "STOP", "Relay", "accept", "connect"]

ANSWER_S = 10.0
RESERVATION_S = 3600
MAX_CIRCUITS = 1024  # three relayed links for each of 256 neighbours, and room for calls
MAX_CIRCUITS_PER_PEER = 16  # that one member has asked for
RELAYED_BYTES = 32 << 10  # at a time


class Relay:
    """The relay's side of circuits between two neighbours. It runs on the trio thread."""

    def __init__(
        self, link_to: Callable[[PeerId], SocketPipe | None], pace: Callable[[int], float]
    ) -> None:
        """`pace` counts relayed bytes, and says how many seconds to wait for the rate limits."""
        self._link_to, self._pace = link_to, pace
        self.circuits: Counter[PeerId] = Counter()  # by who asked

    async def serve(self, pipe: Pipe, stream: Any) -> None:
        with trio.fail_after(ANSWER_S):
            request = await read_delimited_msg(stream, wire.HopMessage)
        answer = wire.HopMessage(type=wire.HopMessage.STATUS)
        if not _is_link(pipe):
            answer.status = wire.PERMISSION_DENIED
        elif request.type == wire.HopMessage.RESERVE:
            answer.status, answer.reservation.expire = wire.OK, int(time.time()) + RESERVATION_S
        elif request.type != wire.HopMessage.CONNECT:
            answer.status = wire.UNEXPECTED_MESSAGE
        elif failure := await self._connect(pipe, stream, str(ID(request.peer.id))):
            answer.status = failure
        else:
            return
        await write_delimited_msg(stream, answer)
        await stream.close()

    async def _connect(self, source: Pipe, inward: Any, peer: PeerId) -> Any:
        """Carry a circuit until it ends, or return the status that says why there is none."""
        asker, target = source.peer or "", self._link_to(peer)
        if target is None or peer == asker:
            return wire.NO_RESERVATION
        if self.circuits.total() >= MAX_CIRCUITS or self.circuits[asker] >= MAX_CIRCUITS_PER_PEER:
            return wire.RESOURCE_LIMIT_EXCEEDED
        async with contextlib.AsyncExitStack() as ending:
            self.circuits[asker] += 1
            ending.callback(self.circuits.__isub__, Counter([asker]))
            try:
                outward = await _ask(target, STOP, wire.StopMessage, asker)
            except Exception:
                return wire.CONNECTION_FAILED
            ending.push_async_callback(discard, outward)
            ending.push_async_callback(discard, inward)
            answer = wire.HopMessage(type=wire.HopMessage.STATUS, status=wire.OK)
            await write_delimited_msg(inward, answer)
            async with trio.open_nursery() as both:
                both.start_soon(self._carry, inward, target, outward, both.cancel_scope)
                both.start_soon(self._carry, outward, source, inward, both.cancel_scope)
        return None

    async def _carry(self, source: Any, pipe: Pipe, sink: Any, circuit: trio.CancelScope) -> None:
        with contextlib.suppress(Exception):
            while data := await source.read(RELAYED_BYTES):
                await pipe.write_to(sink, data)
                await trio.sleep(self._pace(len(data)))
        circuit.cancel()


async def connect(via: SocketPipe, peer: PeerId) -> CircuitPipe:
    return CircuitPipe(via, await _ask(via, HOP, wire.HopMessage, peer))


async def accept(pipe: Pipe, stream: Any, has_room: bool) -> CircuitPipe | None:
    """Answer a relay that offers a circuit."""
    with trio.fail_after(ANSWER_S):
        request = await read_delimited_msg(stream, wire.StopMessage)
    status = wire.OK
    if not _is_link(pipe):
        status = wire.PERMISSION_DENIED
    elif request.type != wire.StopMessage.CONNECT:
        status = wire.UNEXPECTED_MESSAGE
    elif not has_room:
        status = wire.RESOURCE_LIMIT_EXCEEDED
    await write_delimited_msg(stream, wire.StopMessage(type=wire.StopMessage.STATUS, status=status))
    if status == wire.OK and isinstance(pipe, SocketPipe):
        return CircuitPipe(pipe, stream)
    await stream.close()
    return None


def _is_link(pipe: Pipe) -> bool:
    return pipe.is_member and isinstance(pipe, SocketPipe)


async def _ask(pipe: Pipe, protocol: Any, kind: Any, peer: PeerId) -> Any:
    """Hop and stop open alike: a `CONNECT` that names the far end, and a status."""
    request = kind(type=kind.CONNECT, peer=wire.PeerId(id=ID.from_base58(peer).to_bytes()))
    async with contextlib.AsyncExitStack() as failure:
        with trio.fail_after(ANSWER_S):
            stream = await pipe.open_stream(protocol)
            failure.push_async_callback(discard, stream)
            await write_delimited_msg(stream, request)
            answer = await read_delimited_msg(stream, kind)
        if answer.status != wire.OK:
            raise ConnectionError(f"no circuit: {wire.Status.Name(answer.status)}")
        failure.pop_all()
    return stream
