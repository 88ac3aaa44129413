"""The modelled network: uplinks, downlinks, delay, and a TCP window on each connection.

An uplink serves its connections in turn, a few milliseconds each, as far as their windows allow.
Downlinks and shared site links are queues; one that overflows, like a lost packet, shrinks the
window. Control messages overtake bulk data that has not left yet, but take their share of the link.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Any, TypeAlias

from pulsecast.sim import regions, scenario
from pulsecast.sim.clock import Clock

SEGMENT_BYTES = 1448
WIRE_FACTOR = 1514 / SEGMENT_BYTES  # Ethernet, IP and TCP headers
PACKET_OVERHEAD_BYTES = 92  # the same with TLS and our framing, on a message that goes alone
FIRST_WINDOW_BYTES = 10 * SEGMENT_BYTES
MIN_RTO_S = 0.2
TURN_S = 0.0025
MIN_TURN_BYTES = 16 << 10
BLOCK_TURN_BYTES = 1 << 20  # coarser, or a snapshot would take millions of events
BUFFER_S = 0.1

Callback: TypeAlias = Callable[[Any], None]


@dataclass(slots=True)
class Queue:
    """A link that carries one thing at a time, in order."""

    rate: float  # bytes per second
    free_at: float = 0.0


@dataclass(slots=True, eq=False)
class SimSite:
    """A cluster's one link to the world, and the bytes that have crossed it."""

    name: str
    out: Queue
    into: Queue
    rtt_s: float = 0.0
    bytes_in: int = 0
    bytes_out: int = 0
    snapshot_bytes_in: int = 0


@dataclass(slots=True, eq=False)
class Location:
    """Where a node is, and its links to the world."""

    region: str
    up: Queue
    down: Queue
    extra_rtt_s: float = 0.0
    site: SimSite | None = None
    turns: "deque[Flow]" = field(default_factory=deque)
    transmitting: bool = False
    deaf_until: float = 0.0  # a partition: nothing from outside it arrives,
    mute_until: float = 0.0  # or nothing from inside it leaves


class Network:
    """The delays and partitions between the hosts of one run."""

    def __init__(
        self, clock: Clock, rng: Random, spec: scenario.NetworkSpec, machine: scenario.Machine
    ) -> None:
        self.clock, self.rng, self.spec = clock, rng, spec
        self.window_bytes = spec.window_mb * 1e6
        self.message_s = machine.message_ms / 1000
        self.receive_rate = machine.receive_mb_s * 1e6
        self.has_history = True  # connections made now will have carried earlier versions

    def rtt_s(self, one: Location, other: Location) -> float:
        local = one.region == other.region
        between_ms = self.spec.local_rtt_ms if local else regions.rtt_ms(one.region, other.region)
        if one.site is not other.site:
            between_ms += sum(1000 * site.rtt_s for site in (one.site, other.site) if site)
        return between_ms / 1000 + one.extra_rtt_s + other.extra_rtt_s

    def open_at(self, source: Location, target: Location) -> float:
        """When a packet could next pass this way."""
        now = self.clock.now
        if (max(source.mute_until, source.deaf_until) > now) == (
            max(target.mute_until, target.deaf_until) > now
        ):
            return now
        return max(source.mute_until, target.deaf_until, now)

    def take_turn(self, place: Location) -> None:
        while place.turns:
            flow = place.turns.popleft()
            flow.has_turn = False
            if flow.transmit():
                place.transmitting = True
                return
        place.transmitting = False


@dataclass(slots=True)
class Bulk:
    """A piece, a part of one, or a block, which is leaving."""

    left_bytes: float
    parcel: Any
    is_block: bool


class Flow:
    """One direction of a connection."""

    def __init__(
        self,
        network: Network,
        source: Location,
        target: Location,
        deliver: Callback,
        drained: Callback,
        progress: Callback,
    ) -> None:
        self.network, self.clock, self.source, self.target = network, network.clock, source, target
        self.rtt_s = network.rtt_s(source, target)
        self.is_open = True
        self.has_turn = self._waking = False
        self._deliver, self._drained, self._progress = deliver, drained, progress
        self._queues = [target.down]
        if source.site is not target.site:
            self._queues[:0] = [target.site.into] if target.site else []
            self._queues[:0] = [source.site.out] if source.site else []
        self._bulk: tuple[deque[Bulk], deque[Bulk]] = (deque(), deque())
        self._acks: deque[tuple[float, float, bool]] = deque()  # when, bytes, window was full
        self._in_flight = 0.0
        warm = network.has_history and not network.spec.slow_start_after_idle
        self._window = network.window_bytes if warm else FIRST_WINDOW_BYTES
        self._threshold = network.window_bytes
        self._sent_at = self._arrives_at = self._reported_at = self._shrunk_at = 0.0

    @property
    def has_piece(self) -> bool:
        return bool(self._bulk[0])

    def send_control(self, size_bytes: int, parcel: Any, deliver: Callback | None = None) -> None:
        source, target, now = self.source, self.target, self.clock.now
        up, size = source.up, size_bytes + PACKET_OVERHEAD_BYTES
        leaves_at = now
        if self._waking and self._acks:  # it is behind data that waits for the window
            leaves_at = max(self._acks[0][0], now)
        if source.mute_until > now or target.deaf_until > now:
            leaves_at = max(leaves_at, self.network.open_at(source, target))
        up.free_at = (up.free_at if up.free_at > now else now) + size / up.rate
        arrives_at = up.free_at if up.free_at > leaves_at else leaves_at
        for queue in self._queues:
            queue.free_at = (queue.free_at if queue.free_at > now else now) + size / queue.rate
            if queue.free_at > arrives_at:
                arrives_at = queue.free_at
        if self.network.spec.loss and self.network.rng.random() < self.network.spec.loss:
            arrives_at += self.rtt_s + MIN_RTO_S
        arrives_at += self.rtt_s / 2 + self.network.message_s
        if arrives_at > self._arrives_at:
            self._arrives_at = arrives_at
        self.clock.at(self._arrives_at, deliver or self._deliver, parcel)

    def send_bulk(self, size_bytes: float, parcel: Any, is_block: bool) -> None:
        if not (self._bulk[0] or self._bulk[1]):
            self._reported_at = self.clock.now + self.rtt_s / 2
        self._bulk[is_block].append(Bulk(size_bytes + PACKET_OVERHEAD_BYTES, parcel, is_block))
        if not self._waking:
            self._ask_for_turn()

    def transmit(self) -> bool:
        """Use this flow's turn on the uplink. Returns False if it has nothing that it may send."""
        network, now, up = self.network, self.clock.now, self.source.up
        is_block = not self._bulk[0]
        if not self.is_open or not self._bulk[is_block]:
            return False
        room = self._room(now)
        bulk = self._bulk[is_block][0]
        if room < min(bulk.left_bytes, SEGMENT_BYTES) and self._acks:
            self._waking = True
            self.clock.at(self._acks[0][0], self._wake)
            return False
        turn = max(up.rate * TURN_S, MIN_TURN_BYTES)
        turn = max(turn, min(BLOCK_TURN_BYTES, 8 * turn)) if is_block else turn
        size = min(bulk.left_bytes, room, turn)
        bulk.left_bytes -= size
        wire = size * WIRE_FACTOR
        starts_at = max(up.free_at, now)
        passes_at = up.free_at = starts_at + wire / up.rate
        congested = False
        for queue in self._queues:
            congested |= queue.free_at - starts_at > BUFFER_S
            rate = (
                min(queue.rate, network.receive_rate) if queue is self.target.down else queue.rate
            )
            queue.free_at = max(queue.free_at, starts_at) + wire / rate
            passes_at = max(passes_at, queue.free_at)
        lost = network.spec.loss and network.rng.random() > (1 - network.spec.loss) ** (
            size / SEGMENT_BYTES
        )
        if (lost or congested) and now - self._shrunk_at > self.rtt_s + congested * BUFFER_S:
            self._shrunk_at = now
            used = min(self._window, self._in_flight + size)
            self._window = self._threshold = max(0.7 * used, 2 * SEGMENT_BYTES)
        passes_at = max(
            passes_at + (self.rtt_s if lost else 0), network.open_at(self.source, self.target)
        )
        self._arrives_at = max(self._arrives_at, passes_at + self.rtt_s / 2 + network.message_s)
        acked_at = max(self._arrives_at, network.open_at(self.target, self.source)) + self.rtt_s / 2
        self._in_flight += size
        self._sent_at = now
        self._acks.append((acked_at, size, 2 * self._in_flight > self._window))
        if bulk.left_bytes <= 0:
            self._bulk[is_block].popleft()
            self._reported_at = self._arrives_at
            self.clock.at(self._arrives_at, self._deliver, bulk.parcel)
        elif self._arrives_at - self._reported_at > 0.25:
            self._reported_at = self._arrives_at
            self.clock.at(self._arrives_at, self._progress)
        self.clock.at(up.free_at, self._transmitted, bulk if bulk.left_bytes <= 0 else None)
        return True

    def _room(self, now: float) -> float:
        acks, network = self._acks, self.network
        while acks and acks[0][0] <= now:
            _, size, was_full = acks.popleft()
            self._in_flight -= size
            if was_full:
                slow_start = self._window < self._threshold
                growth = size if slow_start else SEGMENT_BYTES * size / self._window
                self._window = min(self._window + growth, network.window_bytes)
        if not acks and network.spec.slow_start_after_idle:
            timeouts = int((now - self._sent_at) / (self.rtt_s + MIN_RTO_S))
            least = min(self._window, FIRST_WINDOW_BYTES)
            self._window = max(self._window / 2 ** min(timeouts, 32), least)
        return self._window - self._in_flight

    def _transmitted(self, finished: Bulk | None) -> None:
        if finished and self.is_open:
            self._drained(finished)
        if self._bulk[0] or self._bulk[1]:
            self._ask_for_turn()
        self.network.take_turn(self.source)

    def _wake(self, _: None) -> None:
        self._waking = False
        self._ask_for_turn()

    def _ask_for_turn(self) -> None:
        if not self.has_turn:
            self.has_turn = True
            self.source.turns.append(self)
            if not self.source.transmitting:
                self.network.take_turn(self.source)
