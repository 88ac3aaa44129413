"""libp2p's DCUtR: the two ends of a circuit swap addresses, and agree on a moment to dial.

py-libp2p's own service punches from a listener of its own, which our host does not have.
"""

from typing import Any

import trio
from libp2p.identity.identify.identify import ID as IDENTIFY
from libp2p.identity.identify.pb.identify_pb2 import Identify
from libp2p.relay.circuit_v2.dcutr import PROTOCOL_ID as DCUTR
from libp2p.relay.circuit_v2.dcutr import read_dcutr_msg
from libp2p.relay.circuit_v2.pb.dcutr_pb2 import HolePunch
from libp2p.relay.circuit_v2.utils import read_delimited_msg, write_delimited_msg
from multiaddr import Multiaddr

from pulsecast.node.net.addresses import Address, parse_all, usable_from_here
from pulsecast.node.net.p2p.pipes import CircuitPipe, SocketPipe
from pulsecast.node.net.p2p.streams import discard

__all__ = ["DCUTR", "EXCHANGE_S", "answer", "initiate", "seen_at"]

EXCHANGE_S = 8.0


async def seen_at(via: SocketPipe) -> Address:
    """Where the relay sees our connection come from: the outside of our NAT."""
    if via.seen_at is None:
        with trio.fail_after(EXCHANGE_S):
            stream = await via.open_stream(IDENTIFY)
            try:
                found = await read_delimited_msg(stream, Identify)
            finally:
                await discard(stream)
        via.seen_at = Address.parse(str(Multiaddr(found.observed_addr)))
    return via.seen_at


async def initiate(circuit: CircuitPipe) -> Address:
    """The part of the end that was called. Returns where to dial, when it is time to."""
    offer = await _offer(circuit)
    with trio.fail_after(EXCHANGE_S):
        stream = await circuit.open_stream(DCUTR)
        sent_at = trio.current_time()
        await write_delimited_msg(stream, offer)
        address = _address_in(await _read(stream, HolePunch.CONNECT), circuit)
        rtt_s = trio.current_time() - sent_at
        await write_delimited_msg(stream, HolePunch(type=HolePunch.SYNC))
    await trio.sleep(rtt_s / 2)
    return address


async def answer(circuit: CircuitPipe, stream: Any) -> Address:
    """The part of the end that called. Returns where to dial, at once."""
    with trio.fail_after(EXCHANGE_S):
        address = _address_in(await _read(stream, HolePunch.CONNECT), circuit)
        await write_delimited_msg(stream, await _offer(circuit))
        await _read(stream, HolePunch.SYNC)
    return address


async def _offer(circuit: CircuitPipe) -> HolePunch:
    address = Multiaddr(str(await seen_at(circuit.via)))
    return HolePunch(type=HolePunch.CONNECT, ObsAddrs=[address.to_bytes()])


async def _read(stream: Any, kind: int) -> HolePunch:
    message = await read_dcutr_msg(stream, HolePunch)
    if message.type != kind:
        raise ConnectionError("DCUtR's messages came out of order")
    return message


def _address_in(message: HolePunch, circuit: CircuitPipe) -> Address:
    named = tuple(str(Multiaddr(address)).partition("/p2p/")[0] for address in message.ObsAddrs)
    for address in parse_all(usable_from_here(named, circuit.via.remote)):
        if address.kind == circuit.local.kind:
            return address
    raise ConnectionError("the peer has no address that we could punch to")
