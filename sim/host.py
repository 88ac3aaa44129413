"""A simulated node: the real core, with its actions carried out in virtual time."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from random import Random
from typing import Any, Protocol

import msgspec

from pulsecast.codec.errors import DamagedBlockError
from pulsecast.node.store.content import LostError
from pulsecast.protocol import actions, events
from pulsecast.protocol.context import NEVER
from pulsecast.protocol.core import Core, Saved
from pulsecast.protocol.exchange import blobs
from pulsecast.protocol.settings import Settings
from pulsecast.protocol.sites.mates import rank_of
from pulsecast.protocol.wire import messages
from pulsecast.protocol.wire.identity import Key
from pulsecast.protocol.wire.messages import Contact, Message, Missing
from pulsecast.protocol.wire.parts import WIDE_CONNECTIONS
from pulsecast.sim.clock import Clock
from pulsecast.sim.connections import End
from pulsecast.sim.costs import Costs
from pulsecast.sim.network import PACKET_OVERHEAD_BYTES, Location, Network
from pulsecast.sim.run_log import RunLog
from pulsecast.sim.scenario import RATED_CORES, Scenario
from pulsecast.sim.stores import WHOLE, Share, SimulatedStore

HANDSHAKE_TRIPS = 10  # TCP, multistream, Noise, yamux, our hello, and TCP and TLS again
HANDSHAKE_BYTES = 2500  # each way
DIAL_TIMEOUT_S, SCRUB_S = 5.0, 0.5
_TICK = events.Tick()


class Environment(Protocol):
    """What the hosts of one run share."""

    scenario: Scenario
    settings: Settings
    clock: Clock
    network: Network
    run_log: RunLog
    rng: Random
    key: Key
    by_id: dict[str, "SimHost"]
    snapshot_bytes: int
    costs: Costs

    def alarm(self, action: object) -> None: ...


class SimHost:
    """One simulated machine, which stands where `Service` does in a real node."""

    def __init__(
        self,
        world: Environment,
        number: int,
        name: str,
        place: Location,
        store: SimulatedStore,
        share: Share,
    ) -> None:
        self.share = share
        self.world, self.clock, self.run_log = world, world.clock, world.run_log
        self.number, self.id, self.place, self.store = number, name, place, store
        self.settings = replace(world.settings, is_part=share != WHOLE)
        self.network = world.network
        self.bootstrap: list[Contact] = []
        self.core: Core | None = None
        self.ends: dict[str, End] = {}
        self.started_at = 0.0
        self.reachable = self.honest = True
        self.lying = self.is_impostor = self.frozen = False
        self.slowdown, self.cores = 1.0, RATED_CORES
        self._timer_at = NEVER
        self._ahead_s: dict[bytes, float] = {}  # work on a patch that was begun before `Apply`
        self._busy_until = 0.0
        self._perform: dict[type, Callable[[Any], None]] = {
            actions.Dial: self._dial,
            actions.DialThrough: self._dial_through,
            actions.Widen: self._widen,
            actions.Drop: lambda action: self._hang_up(action.peer),
            actions.Send: lambda action: self.send(action.peer, action.message),
            actions.ServePiece: self._serve_piece,
            actions.ServeBlock: self._serve_block,
            actions.ServeBlob: self._serve_blob,
            actions.StoreVersion: self._store_version,
            actions.StorePiece: self._store_piece,
            actions.StoreBlob: lambda action: store.content.put_blob(action.name, action.data),
            actions.OpenSnapshot: self._open_snapshot,
            actions.Locate: lambda action: self.later(0.0, lambda: store.locate(action.version)),
            actions.StoreBlock: self._store_block,
            actions.DecodeAhead: self._decode_ahead,
            actions.Apply: self._apply,
            actions.Upgrade: lambda _: None,
            actions.Warn: lambda _: None,
            actions.Forget: lambda action: store.content.forget(action.versions, action.blobs),
            actions.Alarm: world.alarm,
            actions.Outranked: world.alarm,
        }

    def start(self, saved: Saved | None = None) -> None:
        world, now = self.world, self.clock.now
        rng = Random(world.rng.random())
        known = self.id, world.key.peer_id, self.bootstrap, self.settings
        self.core = Core(*known, rng, now, saved, None if self.number else (world.key, now))
        self.started_at, self._timer_at, self.frozen = now, NEVER, False
        self.handle(_TICK)
        self.scrub()

    def scrub(self) -> None:
        """As a real node does in time, it finds a block that has rotted."""
        if self.store.is_rotten:
            self.later(SCRUB_S, lambda: events.Damaged() if self.store.is_rotten else _TICK)

    def stop(self) -> Saved:
        """Kill the process. Returns what its disk would hold."""
        core, self.core = self.core, None
        assert core
        for peer in list(self.ends):
            self._hang_up(peer)
        history, snapshot = core.history, core.follower.snapshot
        return Saved(
            versions=list(history.versions.values()),
            applied=history.applied.id if history.applied else None,
            # As on a real disk, a stream's pieces count for nothing without their manifest.
            pieces={n: d.have for n, d in core.patches.downloads.items() if n in history.versions},
            blobs=core.blobs.have,
            anchor=snapshot.anchor.id if snapshot else None,
            contacts=core.address_book.remembered(),
            part=self.store.part,
        )

    def handle(self, event: events.Event) -> None:
        core = self.core
        if core is None or self.frozen:
            return
        perform = self._perform
        for action in core.handle(event, self.clock.now):
            perform[type(action)](action)
        if core.deadline < self._timer_at:
            self._timer_at = max(core.deadline, self.clock.now + 1e-6)
            self.clock.at(self._timer_at, self._tick, self._timer_at)

    def later(self, delay_s: float, work: Callable[[], events.Event]) -> None:
        """Do slow work, and report it, unless this run of the node has ended by then."""
        core = self.core

        def finish(_: None) -> None:
            if self.core is core and not self.frozen:
                try:
                    self.handle(work())
                except LostError as error:
                    self.handle(events.Lost(error.name))

        self.clock.at(self.clock.now + delay_s * self.slowdown, finish)

    def _tick(self, due_at: float) -> None:
        if due_at == self._timer_at:
            self._timer_at = NEVER
            self.handle(_TICK)

    def _dial(self, action: actions.Dial) -> None:
        network, peer, core = (
            self.world.network,
            self.world.by_id.get(action.contact.peer),
            self.core,
        )
        if peer is None:
            self.later(DIAL_TIMEOUT_S, lambda: events.Disconnected(action.contact.peer))
            return
        rtt_s = network.rtt_s(self.place, peer.place)

        def answers() -> bool:
            open_at = max(
                network.open_at(self.place, peer.place), network.open_at(peer.place, self.place)
            )
            return peer.reachable and not peer.frozen and open_at <= self.clock.now

        def finish(was_answered: bool) -> None:
            if self.core is not core or self.frozen or peer.id in self.ends:
                return
            if was_answered and answers() and peer.core:
                self._connect(peer)
            else:
                self.handle(events.Disconnected(peer.id))

        wait_s = DIAL_TIMEOUT_S if not answers() else rtt_s * (HANDSHAKE_TRIPS if peer.core else 1)
        self.clock.at(self.clock.now + wait_s, finish, answers() and peer.core is not None)

    def _dial_through(self, action: actions.DialThrough) -> None:
        """Circuits are not modelled, so no hole ever opens."""

        def fail(core: Core | None) -> None:
            if self.core is core and action.peer not in self.ends:
                self.handle(events.Disconnected(action.peer))

        self.clock.at(self.clock.now, fail, self.core)

    def _connect(self, peer: "SimHost") -> None:
        peer._hang_up(self.id)
        pair = End(self, peer, True), End(peer, self, False)
        self.run_log.control_bytes += 2 * HANDSHAKE_BYTES
        for end, other in (pair, pair[::-1]):
            end.other = other
            end.add_flow()
            end.host.ends[other.host.id] = end
        for host, other_host in ((self, peer), (peer, self)):
            host.handle(events.Connected(other_host.id, (other_host.id,), host is self))

    def _widen(self, action: actions.Widen) -> None:
        """Only the dialler can, and each connection takes a TCP and a TLS handshake."""

        def add(end: End) -> None:
            if end.is_live and end.other.is_live and len(end.flows) < WIDE_CONNECTIONS:
                self.run_log.control_bytes += HANDSHAKE_BYTES
                end.add_flow()
                end.other.add_flow()

        if end := self.ends.get(action.peer):
            end.is_wide = True
        for number in range(1, WIDE_CONNECTIONS) if end and end.dialled else ():
            assert end
            self.clock.at(self.clock.now + 3 * number * end.flow.rtt_s, add, end)

    def _hang_up(self, peer: str) -> None:
        if end := self.ends.pop(peer, None):
            end.close()
            end.flow.send_control(0, None, end.other.hung_up)

    def send(self, peer: str, message: Message) -> None:
        if self.is_impostor and isinstance(message, messages.Site):
            message = msgspec.structs.replace(message, mates=_made_up(self.number))
        if end := self.ends.get(peer):
            size = len(messages.encode(message))
            self.run_log.control_bytes += size + PACKET_OVERHEAD_BYTES
            end.count(size, False)
            end.flow.send_control(size, message)

    def _answer(self, peer: str, message: Message, size: int, is_block: bool) -> None:
        if end := self.ends.get(peer):
            self.run_log.duplicate_bytes += size  # until it is stored
            end.count(size, is_block)
            end.send_bulk(size, message, is_block)

    def _serve_piece(self, action: actions.ServePiece) -> None:
        version, index = action.version, action.index
        size = version.manifest.piece_size(index)
        if self.number == 0:
            self.run_log.streams[version.patch_name].origin_bytes += size
        data = b"a lie" if self.lying else self.store.piece(version, index)
        self._answer(action.peer, messages.Piece(version.id, index, data), size, False)

    def _serve_block(self, action: actions.ServeBlock) -> None:
        request = action.request
        answer = self.store.serve_block(request) or Missing(request.anchor, request.index, True)
        size = self.store.size_of(answer.frame) if isinstance(answer, messages.BlockFrame) else 0
        if self.lying and isinstance(answer, messages.BlockFrame):
            answer = msgspec.structs.replace(answer, frame=answer.frame[:-1])
        if self.number == 0:
            self.run_log.origin_snapshot_bytes += size
        self._answer(action.peer, answer, size, True)

    def _serve_blob(self, action: actions.ServeBlob) -> None:
        answer: Message = Missing(action.request.blob, 0, False)
        with contextlib.suppress(LostError):
            part = self.store.content.blob_part(action.request)
            answer = blobs.answer_with(part[::-1] if self.lying else part, action.request)
        self._answer(action.peer, answer, len(messages.encode(answer)), False)

    def _store_version(self, action: actions.StoreVersion) -> None:
        name, pieces = action.version.id, list(range(action.version.manifest.pieces))
        for peer in self.ends if self.lying or self.is_impostor else ():
            self.send(
                peer,
                messages.Holdings(name, [name])
                if self.lying
                else messages.Claim(name, pieces, False),
            )

    def _store_piece(self, action: actions.StorePiece) -> None:
        self.store.put_piece(action.version, action.index, action.data)
        self.run_log.stored_piece(self.number, action.version, action.index, self.clock.now)
        self._count_payload(action.version.manifest.piece_size(action.index))

    def _open_snapshot(self, action: actions.OpenSnapshot) -> None:
        self.later(0.001, lambda: self.store.open_snapshot(action.anchor, action.chain))

    def _store_block(self, action: actions.StoreBlock) -> None:
        anchor, manifest = action.anchor, action.anchor.manifest

        def store() -> events.Event:
            sound = self.store.store_block(anchor, action.chain, action.index, action.frame)
            self._count_payload(sound * self.store.size_of(action.frame))
            return events.BlockChecked(anchor.id, action.index, sound)

        self.later(self._apply_s([]) * self.share.parts / manifest.blocks, store)

    def _decode_ahead(self, action: actions.DecodeAhead) -> None:
        name, now = action.version.patch_name, self.clock.now
        self.store.decode_ahead(action.version, action.frames)
        size = self.run_log.streams[name].version.manifest.patch_bytes
        share = sum(sum(run.sizes) for run in action.frames) * self.share.parts / size
        work_s = self._apply_s([size]) * share
        self._ahead_s = {name: self._ahead_s.get(name, 0.0) + work_s}
        self._busy_until = max(self._busy_until, now) + work_s * self.slowdown

    def _apply(self, action: actions.Apply) -> None:
        version = action.chain[-1] if action.chain else action.anchor
        assert version

        def apply() -> events.Event:
            try:
                weights_hash = self.store.apply(action.anchor, action.chain)
            except DamagedBlockError:
                return events.Failed(version.id, events.Fault.DAMAGE)
            if self.store.is_rotten:  # so a reader would get an error, and no weights
                self.scrub()
                return events.Applied(version.id)
            self.run_log.expose(self.number, version, weights_hash, self.clock.now)
            if self.number:
                self.handle(events.Serving(self.id, version))
            return events.Applied(version.id)

        for link in action.chain:  # a part never has all pieces
            self.run_log.streams[link.patch_name].delivered_at.setdefault(
                self.number, self.clock.now
            )
        sizes = [link.manifest.patch_bytes for link in action.chain]
        done_s = sum(self._ahead_s.pop(link.patch_name, 0.0) for link in action.chain)
        wait_s = max(self._busy_until - self.clock.now, 0.0) / self.slowdown
        self.later(wait_s + max(self._apply_s(sizes) - done_s, 0.0) if sizes else 0.0, apply)

    def _apply_s(self, patch_sizes: Sequence[int]) -> float:
        return self.world.costs.apply_s(patch_sizes, self.cores) / self.share.parts

    def _count_payload(self, size: int) -> None:
        self.run_log.payload_bytes += size
        self.run_log.duplicate_bytes -= size


@cache
def _made_up(number: int) -> list[Contact]:
    """Members whose ids have been ground until they outrank nearly any real one."""
    names = sorted((f"x{number}.{n}" for n in range(5000)), key=rank_of)[: messages.GATEWAYS]
    return [Contact(name, (name,)) for name in names]
