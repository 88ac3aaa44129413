"""Making things go wrong on time. Every fault ends, so that the swarm can be held to converging."""

from collections.abc import Callable
from functools import partial

import msgspec

from pulsecast.sim.host import SimHost
from pulsecast.sim.scenario import FaultSpec
from pulsecast.sim.world import World

LEAD_S = 1e-6  # a fault at 0 s comes just before the first version


def schedule(world: World, fault: FaultSpec) -> None:
    scenario = world.scenario
    times = [max(scenario.settle_s + fault.at_s - LEAD_S, LEAD_S)]
    if fault.kind == "churn":
        times = [times[0] + step * scenario.step_s for step in range(scenario.versions)]
    lasts = fault.kind in ("partition", "publisher-restart")
    world.calm_at = max(world.calm_at, times[-1] + lasts * fault.for_s + LEAD_S)
    for at in times:
        world.clock.at(at, partial(_KINDS[fault.kind], world), fault)


def _some(world: World, fault: FaultSpec) -> list[SimHost]:
    """In a forced topology a faulty worker may be another's only way in; it recovers in time."""
    workers = [host for host in world.workers if host.honest]
    count = min(max(round(fault.share * len(workers)), fault.share > 0), len(workers))
    return world.rng.sample(workers, count)


def _churn(world: World, fault: FaultSpec) -> None:
    for host in _some(world, fault):
        host.stop()
        world.add_worker(world.group_of[host.number], host.place.region, host.share).start()


def _deaths(world: World, fault: FaultSpec) -> None:
    """That share of each site, or else of each region, loses power, and so says no goodbye."""
    places: dict[object, list[SimHost]] = {}
    for host in world.workers:
        places.setdefault(host.place.site or host.place.region, []).append(host)
    for hosts in places.values():
        for host in world.rng.sample(hosts, round(fault.share * len(hosts))):
            host.honest, host.frozen = False, True
            for end in host.ends.values():
                end.close()


def _impostors(world: World, fault: FaultSpec) -> None:
    """They list gateways that do not exist, and claim every piece for their site."""
    for host in _some(world, fault):
        host.honest, host.is_impostor = False, True
        assert host.core
        for peer in host.ends:
            host.send(peer, host.core.links.told)


def _joiners(world: World, fault: FaultSpec) -> None:
    if fault.new_site:
        group = msgspec.structs.replace(world.scenario.workers[0], count=fault.count)
        for _ in range(fault.count):
            world.add_worker(group, (fault.regions or group.regions)[0]).start()
        return
    for index in range(fault.count):
        like = world.hosts[1 + index % world.scenario.worker_count]
        world.add_worker(world.group_of[like.number], like.place.region).start()


def _partition(world: World, fault: FaultSpec) -> None:
    inside = [host for host in world.hosts if host.place.region in fault.regions]
    for host in inside if fault.regions else _some(world, fault):
        host.place.deaf_until = world.clock.now + fault.for_s
        if not fault.one_way:
            host.place.mute_until = host.place.deaf_until


def _rot(world: World, fault: FaultSpec) -> None:
    for host in _some(world, fault):
        host.store.rot(world.rng)
        host.scrub()


def _stragglers(world: World, fault: FaultSpec) -> None:
    for host in _some(world, fault):
        host.slowdown *= fault.slowdown
        host.place.up.rate /= fault.slowdown
        host.place.down.rate /= fault.slowdown


def _misbehave(world: World, fault: FaultSpec) -> None:
    def recover(host: SimHost) -> None:
        host.lying = False
        if host.core:
            host.start(host.stop())

    for host in _some(world, fault):
        host.honest = False
        host.frozen, host.lying = fault.kind == "silent", fault.kind == "liars"
        world.clock.at(world.clock.now + fault.for_s, recover, host)


def _restart_publisher(world: World, fault: FaultSpec) -> None:
    if world.origin.core:
        world.clock.at(world.clock.now + fault.for_s, world.origin.start, world.origin.stop())


_KINDS: dict[str, Callable[[World, FaultSpec], None]] = {
    "churn": _churn,
    "deaths": _deaths,
    "impostors": _impostors,
    "joiners": _joiners,
    "partition": _partition,
    "stragglers": _stragglers,
    "rot": _rot,
    "silent": _misbehave,
    "liars": _misbehave,
    "publisher-restart": _restart_publisher,
}
