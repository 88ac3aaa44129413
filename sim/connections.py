"""A simulated link between two hosts, as each end sees it."""

from collections import deque
from dataclasses import dataclass
from typing import Protocol

from pulsecast.protocol import events
from pulsecast.protocol.wire import parts
from pulsecast.protocol.wire.messages import Message, Priority
from pulsecast.sim.network import Bulk, Flow, Location, Network
from pulsecast.sim.run_log import RunLog


class Party(Protocol):
    """What an end needs of a host."""

    id: str
    place: Location
    network: Network
    run_log: RunLog
    ends: dict[str, "End"]

    def handle(self, event: events.Event) -> None: ...


@dataclass(slots=True)
class _Spread:
    """A piece that travels in parts."""

    message: Message
    to_leave: int
    to_arrive: int


class End:
    """One host's end of a connection."""

    other: "End"
    flow: Flow  # the first connection, which alone carries control messages

    def __init__(self, host: Party, peer: Party, dialled: bool) -> None:
        self.host, self.peer, self.dialled = host, peer, dialled
        self.flows: list[Flow] = []
        self.is_wide = False
        self._outbox: deque[tuple[float, Message | _Spread]] = deque()  # until a flow is free
        self._drained = [events.Drained(peer.id, p) for p in (Priority.PIECE, Priority.BLOCK)]

    @property
    def is_live(self) -> bool:
        return self.host.ends.get(self.peer.id) is self

    def count(self, size: int, is_block: bool) -> None:
        """Note bytes that are being sent, wherever they cross a border."""
        source, target = self.host.place, self.peer.place
        if source.region != target.region:
            self.host.run_log.cross_region_bytes += size
        if source.region != target.region or source.site is not target.site:
            self.host.run_log.cross_site_bytes += size
        if source.site is not target.site:
            if source.site:
                source.site.bytes_out += size
            if target.site and is_block:
                target.site.snapshot_bytes_in += size
            elif target.site:
                target.site.bytes_in += size

    def add_flow(self) -> None:
        places, other = (self.host.place, self.peer.place), self.other
        network = self.host.network
        self.flows.append(Flow(network, *places, other.deliver, self.drained, other.progress))
        self.flow = self.flows[0]

    def close(self) -> None:
        for flow in self.flows:
            flow.is_open = False

    def send_bulk(self, size: int, message: Message, is_block: bool) -> None:
        if is_block or len(self.flows) == 1:
            self.flow.send_bulk(size, message, is_block)
            return
        count = parts.count(size, parts.lanes(len(self.flows))) if self.is_wide else 1
        parcel = _Spread(message, count, count) if count > 1 else message
        self._outbox.extend([(size / count, parcel)] * count)
        self._take_pieces()

    def _take_pieces(self) -> None:
        for flow in self.flows[-parts.lanes(len(self.flows)) :]:
            if self._outbox and not flow.has_piece:
                flow.send_bulk(*self._outbox.popleft(), False)

    def deliver(self, parcel: Message | _Spread) -> None:
        host, peer = self.host, self.peer.id
        if isinstance(parcel, _Spread):
            parcel.to_arrive -= 1
            if parcel.to_arrive:
                return
            parcel = parcel.message
        if host.ends.get(peer) is self:
            host.handle(events.Received(peer, parcel))

    def drained(self, bulk: Bulk) -> None:
        if self._outbox:
            self._take_pieces()
        if isinstance(bulk.parcel, _Spread):
            bulk.parcel.to_leave -= 1
            if bulk.parcel.to_leave:
                return
        if self.is_live:
            self.host.handle(self._drained[bulk.is_block])

    def progress(self, _: None) -> None:
        if self.is_live:
            self.host.handle(events.Receiving(self.peer.id))

    def hung_up(self, _: None) -> None:
        if self.is_live:
            del self.host.ends[self.peer.id]
            self.close()
            self.host.handle(events.Disconnected(self.peer.id))
