"""Circuit relay and DCUtR on loopback, among our hosts and against py-libp2p's own services."""

import asyncio
import contextlib
import os
import random
import secrets
import socket
import threading
import time

import pytest
import trio
from libp2p import new_host
from libp2p.crypto.ed25519 import create_new_key_pair
from libp2p.peer.peerinfo import info_from_p2p_addr
from libp2p.relay.circuit_v2.config import RelayConfig
from libp2p.relay.circuit_v2.dcutr import DCUtRProtocol
from libp2p.relay.circuit_v2.protocol import CircuitV2Protocol
from libp2p.relay.circuit_v2.transport import CircuitV2Transport
from libp2p.tools.anyio_service import background_trio_service
from multiaddr import Multiaddr

from pulsecast.node.net import punching
from pulsecast.node.net.addresses import Address
from pulsecast.node.net.dialling import connect
from pulsecast.node.net.p2p import dcutr, host, relay
from pulsecast.node.net.traffic import RateLimiter
from pulsecast.protocol.wire.identity import Key
from tests.fleet import LOOPBACK


class Peer:
    """A host that listens, and queues the streams and circuits that come to it."""

    async def start(self, stack, **keywords):
        key = Key(secrets.token_bytes(32))
        self.id, self.streams, self.circuits = key.peer_id, asyncio.Queue(), asyncio.Queue()
        self.host = host.Host(key, self.streams.put_nowait, self.circuits.put_nowait, **keywords)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.setblocking(False)
        self.address = Address.of(*listener.getsockname())
        await self.host.start()
        stack.push_async_callback(self.host.stop)
        stack.callback(asyncio.create_task(self._listen(listener)).cancel)
        return self

    async def link(self, other, as_member=True):
        self.uplink = await self.host.open(await connect(other.address), other.id)
        self.uplink.admit()
        accepted = await other.streams.get()
        if as_member:
            accepted.admit()
        return accepted

    async def call(self, via, other):
        """Both ends of a link through `via`."""
        ends = (
            await (await self.host.open_circuit(via.id, other.id)).open(),
            await other.streams.get(),
        )
        for end in ends:
            end.admit()
        return ends

    async def _listen(self, listener):
        while True:
            self.host.accept((await asyncio.get_running_loop().sock_accept(listener))[0])


def among(count, scenario, **keywords):
    """Run `scenario` with a relay, and `count` members that are linked to it."""

    async def main():
        async with asyncio.timeout(60), contextlib.AsyncExitStack() as stack:
            hub = await Peer().start(stack, **keywords)
            members = [await Peer().start(stack) for _ in range(count)]
            hub.links = [await member.link(hub) for member in members]
            await scenario(hub, *members)

    asyncio.run(main())


async def arrives(source, sink, size=100_000):
    data, received = os.urandom(size), bytearray()
    writing = asyncio.create_task(source.write(data))
    while len(received) < size:
        received += await sink.read()
    await writing
    assert received == data


async def eventually(condition):
    while not condition():
        await asyncio.sleep(0.01)


def test_closing_a_circuit_leaves_the_same_peers_other_circuits_alone():
    async def scenario(hub, a, b, c):
        first, second, third = await a.call(hub, b), await b.call(hub, c), await a.call(hub, c)
        assert [(end.peer, end.via, end.lane) for end in first] == [
            (b.id, hub.id, "relay"),
            (a.id, hub.id, "relay"),
        ]
        first[0].close()
        with pytest.raises(ConnectionError):
            await first[1].read()
        for ends in (second, second[::-1], third, third[::-1]):
            await arrives(*ends, size=3 << 20)

    among(3, scenario)


def test_a_circuit_ends_with_either_link_to_its_relay():
    async def scenario(hub, a, b):
        ends = await a.call(hub, b)
        hub.links[1].close()
        for end in ends:
            with pytest.raises(ConnectionError):
                await end.read()
        await eventually(lambda: not hub.host.relay.circuits)

    among(2, scenario)


def test_finished_circuits_leave_nothing_behind():
    def remains(peer):
        muxers = [pipe.muxer for pipe in list(peer.host._pipes)]
        swarm = peer.host._libp2p.get_network()
        tables = [t for m in muxers if m for t in (m.streams, m.stream_buffers, m.stream_events)]
        return len(muxers), len(swarm.get_connections()), sum(map(len, tables)) / 3

    async def scenario(*peers):
        hub, a, b = peers
        for number in range(6):
            ends = await a.call(hub, b)
            await ends[0].write(bytes(200_000))  # never read
            ends[number % 2].close()
        await eventually(lambda: list(map(remains, peers)) == [(2, 2, 2), (1, 1, 1), (1, 1, 1)])
        assert not hub.host.relay.circuits

    among(2, scenario)


def test_an_outsider_can_neither_call_nor_be_called_nor_offer_a_circuit():
    async def scenario(hub, member, outsider):
        hub.links[1].close()
        await outsider.link(hub, as_member=False)
        with pytest.raises(ConnectionError, match="PERMISSION_DENIED"):
            await outsider.host.open_circuit(hub.id, member.id)
        with pytest.raises(ConnectionError, match="NO_RESERVATION"):
            await member.host.open_circuit(hub.id, outsider.id)

        await outsider.link(member, as_member=False)  # and now it plays the relay
        await hub.link(outsider)
        with pytest.raises(ConnectionError, match="CONNECTION_FAILED"):
            await hub.host.open_circuit(outsider.id, member.id)
        assert member.circuits.empty()

    among(2, scenario)


@pytest.mark.parametrize(
    ("module", "limit", "refusal"),
    [
        (relay, "MAX_CIRCUITS", "RESOURCE_LIMIT_EXCEEDED"),
        (relay, "MAX_CIRCUITS_PER_PEER", "RESOURCE_LIMIT_EXCEEDED"),
        (host, "MAX_GUEST_CIRCUITS", "CONNECTION_FAILED"),
    ],
)
def test_circuits_are_limited_in_number(monkeypatch, module, limit, refusal):
    async def scenario(hub, a, b):
        calls = (a.host.open_circuit(hub.id, b.id) for _ in range(12))
        ended = await asyncio.gather(*calls, return_exceptions=True)
        first, _ = [circuit for circuit in ended if isinstance(circuit, host.Circuit)]
        with pytest.raises(ConnectionError, match=refusal):
            await a.host.open_circuit(hub.id, b.id)
        first.close()
        await eventually(lambda: hub.host.relay.circuits.total() == 1 and len(b.host._pipes) == 2)
        await arrives(*await a.call(hub, b))

    async def write_late(*args, write=relay.write_delimited_msg):
        await trio.sleep(0.1)  # so that the calls overlap
        await write(*args)

    monkeypatch.setattr(relay, "write_delimited_msg", write_late)
    monkeypatch.setattr(module, limit, 2)
    among(2, scenario)


def test_a_relay_keeps_to_its_rate_limit_and_holds_little_meanwhile():
    allowance = RateLimiter(None)

    async def scenario(hub, a, b):
        ends = await a.call(hub, b)
        await arrives(*ends, size=32 << 20)  # windows grow while all is fast
        allowance.limit, counted, started, most = 2e6, allowance.total, time.monotonic(), 0
        moving = asyncio.create_task(arrives(*ends, size=4_000_000))
        while not moving.done():
            buffers = [
                b for p in list(hub.host._pipes) for b in list(p.muxer.stream_buffers.values())
            ]
            most = max(most, *map(len, buffers))
            await asyncio.sleep(0.01)
        await moving
        assert time.monotonic() - started > 1.9
        assert allowance.total - counted > 3_900_000
        assert most <= 256 << 10

    among(2, scenario, pace=allowance.book)


def test_dcutr_tells_each_end_where_the_relay_sees_the_other():
    async def scenario(hub, a, b):
        calling, called = await a.host.open_circuit(hub.id, b.id), await b.circuits.get()
        assert [called.punch_to, calling.punch_to] == [link.remote for link in hub.links]

    among(2, scenario)


def test_calls_made_at_the_same_moment_give_one_dialler_and_one_listener(monkeypatch):
    """A punch takes whichever socket the far end has at that moment, for whichever call."""
    waiting, taken, rng = {}, set(), random.Random(0)

    async def meet(local, remote):
        if local in taken:
            return None
        waiting[local] = mine = asyncio.get_running_loop().create_future()
        if remote in waiting and not waiting[remote].done():
            taken.update((local, remote))
            for end in (mine, waiting[remote]):
                end.set_result("a socket")
        return await mine

    async def read_slowly(*args, read=dcutr._read):
        await trio.sleep(rng.choice([0, 0.05]))
        return await read(*args)

    async def scenario(hub, a, b):
        async def punch(arriving, is_caller):
            if await punching.punch(await arriving):
                roles.append(is_caller)

        roles, ends = [], []
        for caller, called in rng.sample([(a, b), (b, a)], 2):
            ends.append(punch(caller.host.open_circuit(hub.id, called.id), True))
            ends.append(punch(called.circuits.get(), False))
        running = [asyncio.create_task(end) for end in ends]
        await eventually(lambda: len(roles) == 2)
        assert sorted(roles) == [False, True]
        for task in running:
            task.cancel()

    monkeypatch.setattr(punching, "meet", meet)
    monkeypatch.setattr(dcutr, "_read", read_slowly)
    for _ in range(8):
        among(2, scenario)
        waiting.clear()
        taken.clear()


def test_py_libp2ps_own_client_can_reserve_call_and_answer_dcutr():
    """It is told where to punch by the member that it has called, and tells that member too."""
    told = []

    class Recording(DCUtRProtocol):
        async def _perform_hole_punch(self, peer_id, addrs, as_responder=False):
            told.extend(map(str, addrs))
            return False

        async def _auto_drive_loop(self):
            """The called end initiates, as the specification says."""

    async def foreign(hub, member, admitted, done):
        stock = new_host(create_new_key_pair())
        protocol = CircuitV2Protocol(stock)
        async with (
            stock.run([Multiaddr(LOOPBACK)]),
            background_trio_service(protocol),
            background_trio_service(Recording(stock)),
        ):
            relay_at = f"{hub.address}/p2p/{hub.id}"
            await stock.connect(info := info_from_p2p_addr(Multiaddr(relay_at)))
            await stock.new_stream(info.peer_id, [host.PROTOCOL])
            await trio.to_thread.run_sync(admitted.wait, 30)
            transport = CircuitV2Transport(stock, protocol, RelayConfig())
            reserved = await transport._make_reservation(
                await stock.new_stream(info.peer_id, [relay.HOP]), info.peer_id
            )
            await transport.dial(Multiaddr(f"{relay_at}/p2p-circuit/p2p/{member.id}"))
            await trio.to_thread.run_sync(done.wait, 30)
            return reserved, str(stock.get_id()), [str(a) for a in stock.get_addrs()]

    async def scenario(hub, member):
        admitted, done = threading.Event(), threading.Event()
        running = asyncio.create_task(
            asyncio.to_thread(trio.run, foreign, hub, member, admitted, done)
        )
        (await hub.streams.get()).admit()
        admitted.set()
        circuit = await member.circuits.get()
        await eventually(lambda: told)
        done.set()
        reserved, peer, addresses = await running
        assert reserved
        assert told == [str(hub.links[0].remote)]
        assert f"{circuit.punch_to}/p2p/{circuit.peer}" in addresses
        assert circuit.peer == peer

    among(1, scenario)
