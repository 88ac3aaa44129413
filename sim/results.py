"""Running a scenario, and summing up what happened beside the alternatives."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import mean

from pulsecast.codec.collector import collector_paused
from pulsecast.sim import baselines
from pulsecast.sim.ledger import CheckFailedError, Spread
from pulsecast.sim.scenario import Scenario
from pulsecast.sim.world import World

PULSE_FACTOR = 3.6
GPU_USE = 0.9


@dataclass(frozen=True)
class Method:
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
    worst_over_bound: float  # a joiner's time, over one snapshot on its own downlink
    origin_snapshots: float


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
    gpu_use: float
    joiners: Joiners | None
    methods: dict[str, Method]
    first_version: list[Arrival] = field(repr=False)


def simulate(scenario: Scenario, on_progress: Callable[[float], None] = lambda _: None) -> Result:
    """Raises CheckFailedError if the run breaks a promise. The same scenario gives the same run."""
    world = World(scenario)
    with collector_paused() if scenario.worker_count > 100 else contextlib.nullcontext():
        world.run(on_progress)
    return _summary(world)


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[max(math.ceil(share * len(values)) - 1, 0)] if values else 0.0


def _counted(world: World, spread: Spread) -> list[int]:
    return sorted(n for n in spread.established if world.hosts[n].honest and n in spread.usable_at)


def _checked_bound_s(world: World, spread: Spread) -> float:
    """A snapshot that skips a patch is not held to that patch's bound."""
    manifest, origin = spread.version.manifest, world.origin.place
    patched = [
        n for n in _counted(world, spread) if spread.pieces.get(n, 0).bit_count() == manifest.pieces
    ]
    places, helpers = [world.hosts[n].place for n in patched], [h.place for h in world.hosts[1:]]
    if not patched:
        return 0.0
    bound_s = baselines.bound_s(world.network, origin, places, helpers, manifest.patch_bytes)
    last_s = max(spread.delivered_at[n] for n in patched) - spread.signed_at
    slowed_later = any(f.kind == "stragglers" and f.at_s > 0 for f in world.scenario.faults)
    if last_s < bound_s and not slowed_later:
        raise CheckFailedError(f"delivery took {last_s} s, which beats the bound of {bound_s} s")
    return bound_s


def _summary(world: World) -> Result:
    scenario, ledger = world.scenario, world.ledger
    spreads = list(ledger.spreads.values())[1:]
    delivery = [s.delivered_at[n] - s.signed_at for s in spreads for n in _counted(world, s)]
    usable = [s.usable_at[n] - s.handed_over_at for s in spreads for n in _counted(world, s)]
    patch_bytes = mean(spread.version.manifest.patch_bytes for spread in spreads)
    origin_bytes = mean(spread.origin_bytes for spread in spreads)
    bound_s = max(_checked_bound_s(world, spread) for spread in spreads)

    def method(times: Sequence[float], sent: float) -> Method:
        p50_s, p99_s, last_s = (percentile(times, share) for share in (0.5, 0.99, 1))
        needed = scenario.origin.up_mbit * last_s / (scenario.step_s * (1 / GPU_USE - 1))
        return Method(
            p50_s, p99_s, last_s, sent, scenario.step_s / (scenario.step_s + last_s), needed
        )

    places = [host.place for host in world.hosts[1 : 1 + scenario.worker_count]]
    where, count = (world.network, world.origin.place, places), len(places)
    pulse_bytes = (scenario.pulse_patch_mb or 0) * 1e6 or PULSE_FACTOR * patch_bytes
    ours, tree = method(delivery, origin_bytes), baselines.tree_s(*where, patch_bytes)
    first = spreads[0]
    return Result(
        scenario=scenario.name,
        seed=scenario.seed,
        workers=count,
        versions=len(spreads),
        step_s=scenario.step_s,
        patch_bytes=patch_bytes,
        bound_s=bound_s,
        p50_s=ours.p50_s,
        p99_s=ours.p99_s,
        last_s=ours.last_s,
        usable_p50_s=percentile(usable, 0.5),
        usable_p99_s=percentile(usable, 0.99),
        usable_last_s=percentile(usable, 1),
        origin_copies=origin_bytes / patch_bytes,
        cross_region_bytes=ledger.cross_region_bytes / len(spreads),
        payload_bytes=ledger.payload_bytes / len(spreads),
        duplicate_bytes=max(ledger.duplicate_bytes, 0) / len(spreads),
        control_bytes=ledger.control_bytes / len(spreads),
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
    )


def _joiners(world: World) -> Joiners | None:
    usable_at = world.ledger.first_usable_at
    late = [
        h
        for h in world.hosts[1 + world.scenario.worker_count :]
        if h.number in usable_at and h.honest
    ]
    if not late:
        return None
    times_s = [usable_at[host.number] - host.started_at for host in late]
    worst = max(
        s * h.place.down.rate / world.snapshot_bytes for s, h in zip(times_s, late, strict=True)
    )
    return Joiners(
        len(late), max(times_s), worst, world.ledger.origin_snapshot_bytes / world.snapshot_bytes
    )
