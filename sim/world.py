"""One run: the hosts that a scenario describes, its publisher's schedule, and its end."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from random import Random

from pulsecast.codec.model.table import BlockTable
from pulsecast.protocol import events
from pulsecast.protocol.core import Saved
from pulsecast.protocol.settings import Settings
from pulsecast.protocol.wire.identity import Key
from pulsecast.protocol.wire.messages import Contact
from pulsecast.protocol.wire.records import Version
from pulsecast.sim.clock import Clock
from pulsecast.sim.costs import Costs
from pulsecast.sim.host import SimHost
from pulsecast.sim.network import Location, Network, Queue, SimSite
from pulsecast.sim.run_log import CheckFailedError, Propagation, RunLog
from pulsecast.sim.scenario import Scenario, Workers
from pulsecast.sim.stores import SNAPSHOT_SHARE, WHOLE, RealStore, Share, SimulatedStore, TokenStore

MBIT = 1e6 / 8
SLICE_S = 0.05
PATIENCE_S = 120.0  # with no payload moving, after which a swarm is not going to converge


class World:
    """The clock, network and hosts of one run."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.rng = scenario, Random(scenario.seed)
        self.clock, self.run_log, self.key = Clock(), RunLog(), Key(self.rng.randbytes(32))
        self.network = Network(
            self.clock, Random(self.rng.random()), scenario.network, scenario.machine
        )
        self.settings = Settings(keep_patches=scenario.keep_patches)
        if scenario.topology != "auto":
            links = scenario.worker_count + 1
            self.settings = Settings(scenario.keep_patches, explore=False, max_links=links)
        self.costs = Costs(scenario)
        self.snapshot_bytes = round(SNAPSHOT_SHARE * scenario.model_bytes)
        self.hosts: list[SimHost] = []
        self.by_id: dict[str, SimHost] = {}
        self.group_of: dict[int, Workers] = {}
        self.published = 0
        self.calm_at = 0.0  # when the last fault has ended
        self.sites: dict[str, SimSite] = {}
        self._turns = defaultdict[str, Iterator[int]](count)
        self._tables: dict[bytes, BlockTable] = {}
        self._populate()

    @property
    def origin(self) -> SimHost:
        return self.hosts[0]

    @property
    def workers(self) -> list[SimHost]:
        """Those that are running."""
        return [host for host in self.hosts[1:] if host.core]

    def add_worker(self, group: Workers, region: str, share: Share | None = None) -> SimHost:
        """By default it holds the part after that of the last which was added there."""
        turn = next(self._turns[self._site_name(group, region)]) % group.parts
        share = share or (Share(turn, group.parts, group.part_runs) if group.parts > 1 else WHOLE)
        links = Queue(group.up_mbit * MBIT), Queue(group.down_mbit * MBIT)
        place = Location(region, *links, group.extra_rtt_ms / 1000, self._site(group, region))
        host = self._add(f"w{len(self.hosts)}", place, share)
        self._name_site(host, group)
        host.cores = group.cores
        if self.scenario.seed_patch_mb and self.rng.random() < group.seeded:
            host.store.plant_seed()
        host.reachable = self.rng.random() >= group.dial_out_only
        host.bootstrap = [_contact(self.origin)]
        self.group_of[host.number] = group
        return host

    def run(self, on_progress: Callable[[float], None]) -> None:
        scenario, clock = self.scenario, self.clock
        clock.at(scenario.settle_s, self._begin)
        moved_at, moved, target = 0.0, 0, scenario.worker_count * scenario.versions
        sizes = map(scenario.patch_bytes, range(scenario.versions))
        all_work_s = sum(
            self.costs.encode_s(size) + self.costs.apply_s([size], 1) for size in sizes
        )
        while self.published < scenario.versions or clock.now < self.calm_at or self._behind():
            clock.run_until(clock.now + SLICE_S)
            if self.run_log.payload_bytes != moved or clock.now < self.calm_at:
                moved_at, moved = clock.now, self.run_log.payload_bytes
            work_s = all_work_s * max(host.slowdown for host in self.hosts)
            if clock.now - moved_at > PATIENCE_S + scenario.settle_s + scenario.step_s + work_s:
                stuck = [host.number for host in self._behind()]
                raise CheckFailedError(f"workers {stuck[:10]} did not converge once faults stopped")
            spread = moved / max(target * scenario.patch_bytes(0), 1)
            on_progress(0.2 * min(clock.now / scenario.settle_s, 1) + 0.79 * min(spread, 1))
        on_progress(1.0)

    def alarm(self, action: object) -> None:
        raise CheckFailedError(f"the only publisher thought that it had a rival: {action}")

    def _site_name(self, group: Workers, region: str) -> str:
        sharing = [g for g in self.scenario.workers if region in g.regions]
        number = next((n for n, other in enumerate(sharing, 1) if other is group), None)
        if number is None:
            return f"{region} (new)"
        return f"{region} ({number})" if len(sharing) > 1 else region

    def _site(self, group: Workers, region: str) -> SimSite | None:
        if not group.site_mbit:
            return None
        name, rate = self._site_name(group, region), group.site_mbit * MBIT
        fresh = SimSite(name, Queue(rate), Queue(rate), group.site_rtt_ms / 1000)
        return self.sites.setdefault(name, fresh)

    def _name_site(self, host: SimHost, group: Workers) -> None:
        if group.named_sites:
            host.settings = replace(host.settings, site=self._site_name(group, host.place.region))

    def _behind(self) -> list[SimHost]:
        newest, exposed = self._newest.order, self.run_log.exposed
        return [
            h
            for h in self.workers
            if h.honest and (exposed.get(h.number) != newest or h.store.is_rotten)
        ]

    def _add(self, name: str, place: Location, share: Share = WHOLE) -> SimHost:
        given, is_real = (self.scenario, share), self.scenario.real_bytes
        store: SimulatedStore = RealStore(*given, self._tables) if is_real else TokenStore(*given)
        self.by_id[name] = host = SimHost(self, len(self.hosts), name, place, store, share)
        self.hosts.append(host)
        return host

    def _populate(self) -> None:
        """Every worker starts with the base model, and joins during the first third of settling."""
        scenario, spec = self.scenario, self.scenario.origin
        links = Queue(spec.up_mbit * MBIT), Queue(spec.down_mbit * MBIT)
        origin = self._add(
            self.key.peer_id, Location(spec.region, *links, spec.extra_rtt_ms / 1000)
        )
        if scenario.seed_patch_mb:
            origin.store.plant_seed()
        if spec.in_site and (home := scenario.origin_group):
            origin.place.site = self._site(home, spec.region)
            self._name_site(origin, home)
        for group in scenario.workers:
            for index in range(group.count):
                self.add_worker(group, group.regions[index % len(group.regions)])
        if scenario.topology != "auto":
            for host in self.hosts:
                host.bootstrap = []
            for edge in self._edges():
                self.hosts[max(edge)].bootstrap.append(_contact(self.hosts[min(edge)]))
        base = origin.store.publish(self.key, 0, (1, 1), 0, None)
        self._record(base, 0.0)
        for host in self.hosts:
            host.store.copy_from(origin.store, base)
            self.run_log.expose(host.number, base, base.manifest.result, 0.0)
            saved = Saved(
                [base], base.id, blobs=set(host.store.content.blobs.names()), part=host.store.part
            )
            joins_at = self.rng.random() * scenario.settle_s / 3 if host.number else 0.0
            self.clock.at(joins_at, host.start, saved)

    def _edges(self) -> list[tuple[int, int]]:
        scenario, degree = self.scenario, self.scenario.degree
        numbers = range(1, len(self.hosts))
        if scenario.topology == "random":
            return [(n, m) for n in numbers for m in self.rng.sample(range(n), min(degree, n))]
        return {
            "star": [(0, n) for n in numbers],
            "chain": [(n - 1, n) for n in numbers],
            "tree": [((n - 1) // degree, n) for n in numbers],
        }.get(scenario.topology, scenario.edges)

    def _begin(self, _: None) -> None:
        self.network.has_history = False
        self.run_log.start_counting()
        for site in self.sites.values():
            site.bytes_in = site.bytes_out = 0
        self._publish(self.clock.now)

    def _publish(self, due_at: float) -> None:
        """Sign a version, once the publisher is up and has applied its last one."""
        origin, clock = self.origin, self.clock
        core = origin.core
        if not (core and core.signer and core.history.applied is core.history.newest):
            clock.at(clock.now + SLICE_S, self._publish, due_at)
            return
        self.published += 1
        order, heartbeat = core.signer.next_order(), core.signer.next_heartbeat()
        scenario, segments = self.scenario, list[bytes]()
        can_stream = scenario.overlap
        version = origin.store.publish(
            self.key, self.published, order, heartbeat, segments if can_stream else None
        )
        encode_s = self.costs.encode_s(version.manifest.patch_bytes)
        ahead_s = encode_s * can_stream  # or else the encoding has been done by now
        self._record(version, due_at - self.costs.hand_over_s() - encode_s + ahead_s)
        self.run_log.propagations[version.id].encoded_at = clock.now + ahead_s
        for number, segment in enumerate(segments, 1):
            at = clock.now + ahead_s * number / (len(segments) + 0.01)
            clock.at(at, origin.handle, events.Encoded(segment))

        def finish(_: None) -> None:
            if origin.core is None:
                clock.at(clock.now + SLICE_S, finish)
                return
            if not scenario.real_bytes:  # a real store has changed its host copy already
                origin.store.apply(None, [version])
            self.run_log.expose(0, version, version.manifest.result, clock.now)
            origin.handle(
                events.Published(
                    version, True, origin.store.locate(version) if scenario.part_runs else None
                )
            )
            if self.published < scenario.versions:
                next_s = self.costs.encode_s(scenario.patch_bytes(self.published)) * (
                    not can_stream
                )
                next_at = max(due_at + scenario.step_s, clock.now + next_s)
                clock.at(next_at, self._publish, next_at)

        if can_stream:
            clock.at(clock.now + ahead_s, finish)
        else:
            finish(None)

    def _record(self, version: Version, handed_over_at: float) -> None:
        established = {host.number for host in self.workers if host.number in self.run_log.exposed}
        spread = Propagation(version, handed_over_at, self.clock.now, established)
        self.run_log.propagations[version.id] = self.run_log.streams[version.patch_name] = spread
        self._newest = version


def _contact(host: SimHost) -> Contact:
    return Contact(host.id, (host.id,))
