"""libp2p's DCUtR: the two ends of a circuit swap addresses, and agree on a moment to dial.

py-libp2p's own service punches from a listener of its own, which our host does not have.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import trio
from libp2p.identity.identify.identify import ID as IDENTIFY
from libp2p.identity.identify.pb.identify_pb2 import Identify
from libp2p.relay.circuit_v2.dcutr import PROTOCOL_ID as DCUTR
from libp2p.relay.circuit_v2.dcutr import read_dcutr_msg
from libp2p.relay.circuit_v2.pb.dcutr_pb2 import HolePunch
from libp2p.relay.circuit_v2.utils import read_delimited_msg, write_delimited_msg
from multiaddr import Multiaddr

from pulsecast.node.net.addresses import Address, publicity, to_punch
from pulsecast.node.net.p2p.pipes import CircuitPipe, SocketPipe
from pulsecast.node.net.p2p.streams import discard

__all__ = ["DCUTR", "EXCHANGE_S", "answer", "choose_outlet", "identify", "initiate"]

EXCHANGE_S = 8.0
OTHERS_S = 2.0
JOINING_S = 2.0  # by now a new node has the links that its first neighbour led it to


async def choose_outlet(via: SocketPipe, outbound: Callable[[], list[SocketPipe]]) -> SocketPipe:
    """The link whose port to punch from: the relay's, unless another has a more public view of us.

    A relay on our own side of the NAT sees only a private address.
    """

    async def ask(link: SocketPipe) -> None:
        with trio.move_on_after(OTHERS_S), contextlib.suppress(Exception):
            await identify(link)

    await identify(via)
    if not any(publicity(via.local, via.seen_at)):
        await trio.sleep_until(via.since + JOINING_S)
    links = [via, *(link for link in outbound() if link.local.kind == via.local.kind)]
    if not publicity(via.local, via.seen_at)[0]:
        async with trio.open_nursery() as asking:
            for link in links:
                asking.start_soon(ask, link)
    return max(links, key=lambda link: publicity(link.local, link.seen_at))


async def initiate(circuit: CircuitPipe, outlet: SocketPipe) -> Address:
    """The part of the end that was called. Returns where to dial, when it is time to."""
    with trio.fail_after(EXCHANGE_S):
        stream = await circuit.open_stream(DCUTR)
        sent_at = trio.current_time()
        await write_delimited_msg(stream, _offer(outlet))
        address = _address_in(await _read(stream, HolePunch.CONNECT), circuit)
        rtt_s = trio.current_time() - sent_at
        await write_delimited_msg(stream, HolePunch(type=HolePunch.SYNC))
    await trio.sleep(rtt_s / 2)
    return address


async def answer(circuit: CircuitPipe, outlet: SocketPipe, stream: Any) -> Address:
    """The part of the end that called. Returns where to dial, at once."""
    with trio.fail_after(EXCHANGE_S):
        address = _address_in(await _read(stream, HolePunch.CONNECT), circuit)
        await write_delimited_msg(stream, _offer(outlet))
        await _read(stream, HolePunch.SYNC)
    return address


async def identify(link: SocketPipe) -> None:
    """Learn where the far end sees our connection come from."""
    if link.seen_at is None:
        with trio.fail_after(EXCHANGE_S):
            stream = await link.open_stream(IDENTIFY)
            try:
                found = await read_delimited_msg(stream, Identify)
            finally:
                await discard(stream)
        if (address := Address.parse(str(Multiaddr(found.observed_addr)))).kind != link.local.kind:
            raise ConnectionError(f"identify says that we are at {address}")
        link.seen_at = address


def _offer(outlet: SocketPipe) -> HolePunch:
    return HolePunch(type=HolePunch.CONNECT, ObsAddrs=[Multiaddr(str(outlet.seen_at)).to_bytes()])


async def _read(stream: Any, kind: int) -> HolePunch:
    message = await read_dcutr_msg(stream, HolePunch)
    if message.type != kind:
        raise ConnectionError("DCUtR's messages came out of order")
    return message


def _address_in(message: HolePunch, circuit: CircuitPipe) -> Address:
    named = tuple(str(Multiaddr(address)).partition("/p2p/")[0] for address in message.ObsAddrs)
    if address := to_punch(named, circuit.local, circuit.remote):
        return address
    raise ConnectionError("the peer has no address that we could punch to")
