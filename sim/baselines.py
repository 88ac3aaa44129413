"""The bound, and the alternatives to a swarm.

These are calculated as fluids on the scenario's links, with no faults, TCP ramp-up or headers,
so every simplification favours them over the simulated swarm.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pulsecast.protocol.wire.records import piece_bytes_for
from pulsecast.sim.network import Location, Network

MAX_COMPARED = 1024  # workers, for each parent; all of 10,000 would take minutes
FAN_OUTS = (1, 2, 3, 4, 8)


def own_bound_s(origin: Location, worker: Location, size: float, by_s: dict[str, float]) -> float:
    """The shortest one-way delay, by way of any regions, plus the narrowest link."""
    rates, delay_s = [origin.up.rate, worker.down.rate], worker.extra_rtt_s / 2
    if worker.site is origin.site is not None:
        return delay_s + size / min(rates)
    if worker.site:
        rates.append(worker.site.into.rate)
        delay_s += worker.site.rtt_s / 2
    if origin.site:
        rates.append(origin.site.out.rate)
    return by_s[worker.region] + delay_s + size / min(rates)


def shortest_delays_s(
    network: Network, origin: Location, workers: Sequence[Location]
) -> dict[str, float]:
    """One way, to each region. A detour through another region can be quicker."""
    hubs = {worker.region: Location(worker.region, worker.up, worker.down) for worker in workers}
    delays = {region: network.rtt_s(origin, hub) / 2 for region, hub in hubs.items()}
    for _ in hubs:
        for region, hub in hubs.items():
            detours = (delays[by] + network.rtt_s(hubs[by], hub) / 2 for by in hubs)
            delays[region] = min(delays[region], *detours)
    return delays


def bound_s(
    network: Network,
    origin: Location,
    workers: Sequence[Location],
    helpers: Sequence[Location],
    size: float,
) -> float:
    """No schedule gets `size` bytes to all `workers` sooner, even with `helpers` uploading."""
    delays = shortest_delays_s(network, origin, helpers)
    capacity = len(workers) * size / (origin.up.rate + sum(place.up.rate for place in helpers))
    return max(capacity, *(own_bound_s(origin, w, size, delays) for w in workers))


def star_s(
    network: Network, origin: Location, workers: Sequence[Location], size: float
) -> list[float]:
    """Each worker's time when all download from the origin, which shares its uplink fairly."""
    sharing = Counter(id(worker.site) for worker in workers)

    def cap(worker: Location) -> float:
        site = worker.site.into.rate / sharing[id(worker.site)] if worker.site else worker.down.rate
        return min(worker.down.rate, site)

    ordered, times = sorted(workers, key=cap, reverse=True), []
    caps_left = sum(map(cap, ordered))
    for done, worker in enumerate(ordered):
        # By the time that this one ends, slower ones have had as much as their links can take.
        own_s = size / cap(worker)
        sent = done * size + min(own_s * caps_left, size * (len(ordered) - done))
        times.append(max(own_s, sent / origin.up.rate) + network.rtt_s(origin, worker) / 2)
        caps_left -= cap(worker)
    return times


class Tree(NamedTuple):
    times_s: list[float]
    origin_copies: int


def tree_s(network: Network, origin: Location, workers: Sequence[Location], size: float) -> Tree:
    """Each worker's time in a pipelined relay tree, with whichever fan-out is best."""
    trees = [
        Tree(_tree_s(network, origin, workers, size, n), min(n, len(workers))) for n in FAN_OUTS
    ]
    return min(trees, key=lambda tree: max(tree.times_s))


def _tree_s(
    network: Network, origin: Location, workers: Sequence[Location], size: float, fan_out: int
) -> list[float]:
    """The fastest uplinks are nearest the root, and each worker joins the nearest open parent."""
    piece = min(piece_bytes_for(int(size)), size)
    waiting = sorted(workers, key=lambda w: (-w.up.rate, network.rtt_s(origin, w)))
    parents, times = [(origin, 0.0, origin.up.rate)], []  # first piece's delay, and the rate
    while waiting:
        place, delay_s, rate = parents.pop(0)
        alike = sum(w.up.rate == waiting[0].up.rate for w in waiting[:MAX_COMPARED])
        peers = waiting[: max(fan_out, alike)]
        children = sorted(peers, key=lambda w: network.rtt_s(place, w))[:fan_out]
        for child in children:
            waiting.remove(child)
            links = [place.up.rate / len(children), child.down.rate]
            if place.site is not child.site:
                links += [site.out.rate for site in (place.site, child.site) if site]
            arrival_s = delay_s + network.rtt_s(place, child) / 2 + piece / min(links)
            parents.append((child, arrival_s, min(rate, *links)))
            times.append(arrival_s + (size - piece) / min(rate, *links))
    return times
