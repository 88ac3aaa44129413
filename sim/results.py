"""Running a scenario, and summing up what happened beside the alternatives."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import mean, median

from pulsecast.codec.collector import collector_paused
from pulsecast.sim import baselines, faults
from pulsecast.sim.costs import Stage, stages_of
from pulsecast.sim.host import SimHost
from pulsecast.sim.run_log import CheckFailedError, Propagation
from pulsecast.sim.scenario import Scenario
from pulsecast.sim.stores import MAX_BLOCKS, WHOLE
from pulsecast.sim.world import World

PULSE_FACTOR = 3.6
GPU_USE = 0.9


@dataclass(frozen=True)
class SyncMethod:
    """Delivery by one method. GPUs are taken to wait for the last worker after each step."""

    p50_s: float
    p99_s: float
    last_s: float
    origin_bytes: float
    gpu_use: float
    origin_mbit_for_90: float  # with every link scaled alike, and time in proportion


@dataclass(frozen=True)
class Joiners:
    count: int
    last_s: float
    worst_over_bound: float  # a joiner's time, over one snapshot on its own downlink, or its site's
    origin_snapshots: float


@dataclass(frozen=True)
class SiteResult:
    """One site that shares a link. Its figures are per version, but for the snapshots."""

    name: str
    workers: int
    last_s: float
    bound_s: float
    copies_in: float  # of the patch, control messages included
    bytes_in: float
    bytes_out: float
    snapshots_in: float


@dataclass(frozen=True)
class Arrival:
    region: str
    delivery_s: float


@dataclass(frozen=True)
class Result:
    """Times are over honest workers that held a version when each new one was signed."""

    scenario: str
    seed: int
    workers: int
    versions: int
    step_s: float
    patch_bytes: float
    bound_s: float
    p50_s: float  # delivery: from the head's signing to the last piece verified
    p99_s: float
    last_s: float
    usable_p50_s: float  # from the trainer's hand-over to applied weights
    usable_p99_s: float
    usable_last_s: float
    origin_copies: float
    cross_region_bytes: float  # this and the next three are per version
    payload_bytes: float
    duplicate_bytes: float
    control_bytes: float
    staleness_versions: float  # how far behind the trainer a worker is, on average
    gpu_use: float  # as the PULSE paper defines it, from delivery alone
    joiners: Joiners | None
    methods: dict[str, SyncMethod]
    first_version: list[Arrival] = field(repr=False)
    stages: list[Stage] = field(default_factory=list)  # of the last worker; they add up to usable
    bottleneck: str = ""  # the stage that takes longest by itself
    overlap: bool = False
    usable_gpu_use: float = 0.0  # if GPUs wait until the last worker can use each version
    sites: list[SiteResult] = field(default_factory=list)
    site_copies: float | None = None  # the mean of `copies_in`, but for the origin's own site
    cross_site_bytes: float = 0.0  # per version, between sites or regions
    usd_per_version: float = 0.0
    projection: str = ""  # what it assumes, if no such hardware was measured
    last_s_by_version: list[float] = field(default_factory=list)  # `last_s` is the longest
    part_copies: float | None = None  # of each patch, that the middle one of the parts has taken


def simulate(scenario: Scenario, on_progress: Callable[[float], None] = lambda _: None) -> Result:
    """Raises CheckFailedError if the run breaks a promise. The same scenario gives the same run."""
    world = World(scenario)
    for fault in scenario.faults:
        faults.schedule(world, fault)
    with collector_paused() if scenario.worker_count > 100 else contextlib.nullcontext():
        world.run(on_progress)
    return _summary(world)


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[max(math.ceil(share * len(values)) - 1, 0)] if values else 0.0


def _counted(world: World, spread: Propagation) -> list[int]:
    return sorted(n for n in spread.established if world.hosts[n].honest and n in spread.usable_at)


def _checked_bound_s(world: World, spread: Propagation) -> float:
    """A snapshot that skips a patch is not held to that patch's bound."""
    manifest, origin = spread.version.manifest, world.origin.place
    patched = [
        n for n in _counted(world, spread) if spread.pieces.get(n, 0).bit_count() == manifest.pieces
    ]
    places, helpers = [world.hosts[n].place for n in patched], [h.place for h in world.hosts[1:]]
    parts_s = _parts_bound_s(world, spread)
    if not patched:
        return parts_s
    bound_s = baselines.bound_s(world.network, origin, places, helpers, manifest.patch_bytes)
    last_s = max(spread.delivered_at[n] for n in patched) - spread.signed_at
    slowed_later = any(f.kind == "stragglers" and f.at_s > 0 for f in world.scenario.faults)
    if last_s < bound_s and not slowed_later:
        raise CheckFailedError(f"delivery took {last_s} s, which beats the bound of {bound_s} s")
    return max(bound_s, parts_s)


def _parts_bound_s(world: World, spread: Propagation) -> float:
    """A site's link carries what its members hold between them, and the origin's what all do."""
    hosts, origin = [world.hosts[n] for n in _counted(world, spread)], world.origin.place
    if not (parts := [host for host in hosts if host.share != WHOLE]):
        return 0.0
    delays = baselines.shortest_delays_s(world.network, origin, [h.place for h in world.hosts[1:]])

    def time_s(members: list[SimHost], rate: float) -> float:
        held = {n for share in {h.share for h in members} for n in share.members(MAX_BLOCKS)}
        delay_s = min(baselines.own_bound_s(origin, h.place, 0, delays) for h in members)
        return delay_s + spread.version.manifest.patch_bytes * len(held) / MAX_BLOCKS / rate

    links = [(hosts, origin.up.rate), *(([host], host.place.down.rate) for host in parts)]
    for site in {host.place.site for host in parts} - {origin.site}:
        links += [([h for h in hosts if h.place.site is site], site.into.rate)] if site else []
    return max(time_s(*link) for link in links)


def _summary(world: World) -> Result:
    scenario, run_log = world.scenario, world.run_log
    propagations = list(run_log.propagations.values())[1:]
    delivery = [s.delivered_at[n] - s.signed_at for s in propagations for n in _counted(world, s)]
    usable = [s.usable_at[n] - s.handed_over_at for s in propagations for n in _counted(world, s)]
    patch_bytes = mean(spread.version.manifest.patch_bytes for spread in propagations)
    origin_bytes = mean(spread.origin_bytes for spread in propagations)
    bound_s = max(_checked_bound_s(world, spread) for spread in propagations)

    def method(times: Sequence[float], sent: float) -> SyncMethod:
        p50_s, p99_s, last_s = (percentile(times, share) for share in (0.5, 0.99, 1))
        needed = scenario.origin.up_mbit * last_s / (scenario.step_s * (1 / GPU_USE - 1))
        return SyncMethod(
            p50_s, p99_s, last_s, sent, scenario.step_s / (scenario.step_s + last_s), needed
        )

    places = [host.place for host in world.hosts[1 : 1 + scenario.worker_count]]
    where, count = (world.network, world.origin.place, places), len(places)
    pulse_bytes = (scenario.pulse_patch_mb or 0) * 1e6 or PULSE_FACTOR * patch_bytes
    ours, tree = method(delivery, origin_bytes), baselines.tree_s(*where, patch_bytes)
    first, usable_last_s = propagations[0], percentile(usable, 1)
    stages = _stages(world, propagations, bound_s)
    sites = _sites(world, propagations, patch_bytes)
    home = world.origin.place.site
    copies = [
        site.copies_in for site in sites if site.workers and not (home and home.name == site.name)
    ]
    taken = [
        spread.pieces.get(n, 0).bit_count() / spread.version.manifest.pieces
        for spread in propagations
        for n in _counted(world, spread)
        if world.hosts[n].share != WHOLE
    ]
    crossing_bytes = run_log.cross_site_bytes / len(propagations)
    return Result(
        scenario=scenario.name,
        seed=scenario.seed,
        workers=count,
        versions=len(propagations),
        step_s=scenario.step_s,
        patch_bytes=patch_bytes,
        bound_s=bound_s,
        p50_s=ours.p50_s,
        p99_s=ours.p99_s,
        last_s=ours.last_s,
        usable_p50_s=percentile(usable, 0.5),
        usable_p99_s=percentile(usable, 0.99),
        usable_last_s=usable_last_s,
        origin_copies=origin_bytes / patch_bytes,
        cross_region_bytes=run_log.cross_region_bytes / len(propagations),
        payload_bytes=run_log.payload_bytes / len(propagations),
        duplicate_bytes=max(run_log.duplicate_bytes, 0) / len(propagations),
        control_bytes=run_log.control_bytes / len(propagations),
        staleness_versions=mean(usable or [0.0]) / scenario.step_s,
        gpu_use=ours.gpu_use,
        joiners=_joiners(world),
        methods={
            "bound": method([bound_s], patch_bytes),
            "pulsecast": ours,
            "relay_tree": method(tree.times_s, tree.origin_copies * patch_bytes),
            "pulse_from_origin": method(baselines.star_s(*where, pulse_bytes), count * pulse_bytes),
            "full_from_origin": method(
                baselines.star_s(*where, scenario.model_bytes), count * scenario.model_bytes
            ),
        },
        first_version=[
            Arrival(world.hosts[n].place.region, first.delivered_at[n] - first.signed_at)
            for n in _counted(world, first)
        ],
        stages=stages,
        bottleneck=max(stages, key=lambda stage: stage.alone_s).name if stages else "",
        overlap=scenario.overlap,
        usable_gpu_use=scenario.step_s / (scenario.step_s + usable_last_s),
        sites=sites,
        site_copies=mean(copies) if copies else None,
        cross_site_bytes=crossing_bytes,
        usd_per_version=crossing_bytes / 1e9 * scenario.network.usd_per_gb,
        projection=scenario.projection,
        part_copies=median(taken) if taken else None,
        last_s_by_version=[
            max((s.delivered_at[n] - s.signed_at for n in _counted(world, s)), default=0.0)
            for s in propagations
        ],
    )


def _stages(world: World, propagations: list[Propagation], bound_s: float) -> list[Stage]:
    waits = [(s, n) for s in propagations for n in _counted(world, s)]
    if not waits:
        return []
    spread, last = max(waits, key=lambda wait: wait[0].usable_at[wait[1]] - wait[0].handed_over_at)
    size = spread.version.manifest.patch_bytes
    return stages_of(world.costs, spread, last, size, world.group_of[last].cores, bound_s)


def _sites(world: World, propagations: list[Propagation], patch_bytes: float) -> list[SiteResult]:
    found, origin, count = [], world.origin.place, len(propagations)
    delays = baselines.shortest_delays_s(world.network, origin, [h.place for h in world.hosts[1:]])
    for site in world.sites.values():
        members = {host.number: host.place for host in world.hosts[1:] if host.place.site is site}
        times = {
            (n, s.version.id): s.delivered_at[n] - s.signed_at
            for s in propagations
            for n in _counted(world, s)
            if n in members
        }
        bounds = (baselines.own_bound_s(origin, p, patch_bytes, delays) for p in members.values())
        found.append(
            SiteResult(
                name=site.name,
                workers=len({number for number, _ in times}),
                last_s=max(times.values(), default=0.0),
                bound_s=max(bounds, default=0.0),
                copies_in=site.bytes_in / count / patch_bytes,
                bytes_in=site.bytes_in / count,
                bytes_out=site.bytes_out / count,
                snapshots_in=site.snapshot_bytes_in / world.snapshot_bytes,
            )
        )
    return found


def _joiners(world: World) -> Joiners | None:
    usable_at = world.run_log.first_usable_at
    late = [
        h
        for h in world.hosts[1 + world.scenario.worker_count :]
        if h.number in usable_at and h.honest
    ]
    if not late:
        return None
    times_s = [usable_at[host.number] - host.started_at for host in late]
    rates = [
        min(h.place.down.rate, h.place.site.into.rate if h.place.site else math.inf) for h in late
    ]
    rates = [rate * host.share.parts for rate, host in zip(rates, late, strict=True)]
    worst = max(s * rate / world.snapshot_bytes for s, rate in zip(times_s, rates, strict=True))
    return Joiners(
        len(late), max(times_s), worst, world.run_log.origin_snapshot_bytes / world.snapshot_bytes
    )
