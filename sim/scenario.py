"""What can be simulated. Each field is a key of a scenario file; docs/simulator.md lists them."""

from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta

from pulsecast.sim.regions import REGIONS

Positive: TypeAlias = Annotated[float, Meta(gt=0, le=1e9)]
NotNegative: TypeAlias = Annotated[float, Meta(ge=0, le=1e9)]
Share: TypeAlias = Annotated[float, Meta(ge=0, le=1)]
Count: TypeAlias = Annotated[int, Meta(ge=1, le=20_000)]
Topology: TypeAlias = Literal["auto", "star", "chain", "tree", "random", "edges"]
Codec: TypeAlias = Literal["small", "fast"]
FaultKind: TypeAlias = Literal[
    "deaths",
    "impostors",
    "churn",
    "partition",
    "stragglers",
    "silent",
    "liars",
    "publisher-restart",
    "joiners",
    "rot",
]
RATED_CORES = 2  # that the rates of a `Machine` are for


class ScenarioError(ValueError):
    """A scenario cannot be read. The message names the key, and the fix."""


class _Table(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class Origin(_Table):
    """The publisher's machine."""

    region: str = REGIONS[0]
    up_mbit: Positive = 200
    down_mbit: Positive = 200
    extra_rtt_ms: NotNegative = 0  # of its last mile
    ranks: Count = 1  # of a sharded trainer
    cores: Count = RATED_CORES  # of each
    in_site: bool = False  # behind the link of the first group that has a site in its region


class Workers(_Table):
    """A group of like machines."""

    count: Count
    regions: Annotated[list[str], Meta(min_length=1)] = msgspec.field(
        default_factory=lambda: list(REGIONS)
    )
    up_mbit: Positive = 200
    down_mbit: Positive = 200
    extra_rtt_ms: NotNegative = 0  # of the last mile
    cores: Count = RATED_CORES
    dial_out_only: Share = 0
    parts: Annotated[int, Meta(ge=1, le=1024)] = 1  # those in a region take turns to hold each
    part_runs: Annotated[int, Meta(ge=1, le=1024)] = 1  # stretches of the model that a part is in
    seeded: Share = 1  # of them that have the origin's seed, if it has one
    site_mbit: Positive | None = None  # those in one region share one such link to the world
    site_rtt_ms: NotNegative = 0  # that this link adds to a round trip
    named_sites: bool = False  # they are started with `--site`, one name for each region


class NetworkSpec(_Table):
    """How TCP behaves between all hosts."""

    slow_start_after_idle: bool = True  # Linux's default
    loss: Annotated[float, Meta(ge=0, le=0.2)] = 0
    window_mb: Positive = 3  # what Linux's 4 MiB send buffer leaves for data
    local_rtt_ms: Positive = 2
    usd_per_gb: NotNegative = 0  # of traffic between sites or regions


class Machine(_Table):
    """Rates in MB per second, on two cores. Defaults are `calibrate`'s on an EPYC."""

    receive_mb_s: Positive = 250  # of the wire
    hand_over_mb_s: Positive = 7500  # of the model, while the trainer stands still
    encode_mb_s: Positive = 11000  # of the model, however little of it has changed: one hash
    apply_mb_s: Positive = 10500  # of the model, which the small method reads at both ends
    code_mb_s: Positive = 58  # of the patch, on top of each of those
    fast_code_mb_s: Positive = 215  # the same with `codec = "fast"`
    sign_mb_s: Positive = 700  # of the patch, on the rank that signs; from `benchmarks.signer`
    write_mb_s: NotNegative = 0  # 0 for a store in memory
    message_ms: NotNegative = 0.1
    serial_share: Share = 0.32  # of the work, that more cores do not divide
    shard_tensor_ms: NotNegative = 0.6  # that each rank of a sharded trainer spends on each tensor


class FaultSpec(_Table):
    """Something that goes wrong during a run."""

    kind: FaultKind
    at_s: float = 0  # from the signing of the first version
    for_s: Positive = 30  # partition, publisher-restart, silent, liars
    share: Share = 0.1  # of the workers
    count: Count = 100  # joiners
    new_site: bool = False  # joiners: they make a site of their own, like the first group's
    regions: list[str] = []  # partition: these are cut off, instead of a share; a new site's place
    one_way: bool = False
    slowdown: Annotated[float, Meta(ge=1, le=1e4)] = 10  # stragglers


class Scenario(_Table, kw_only=True):
    """All that one run is made from."""

    name: str = "scenario"
    about: str = ""
    projection: str = ""  # what it assumes, if no such hardware was measured
    seed: int = 0
    model_mb: Positive = 14_000
    tensors: Annotated[int, Meta(ge=1, le=1 << 22)] = 300
    patch_mb: Positive | Annotated[list[Positive], Meta(min_length=1)] = 30
    seed_patch_mb: Positive | None = None  # the model's difference from the seed, if there is one
    pulse_patch_mb: Positive | None = None  # by default 3.6 times ours
    step_s: Positive = 50
    versions: Annotated[int, Meta(ge=1, le=1000)] = 1
    settle_s: Annotated[float, Meta(ge=5, le=3600)] = 30  # for the swarm to form, beforehand
    keep_patches: Annotated[int, Meta(ge=1, le=1024)] = 64
    codec: Codec = "small"
    overlap: bool = False  # send and decode while encoding; delivery then includes the encoding
    real_bytes: bool = False
    topology: Topology = "auto"
    degree: Annotated[int, Meta(ge=1, le=64)] = 4  # tree and random
    edges: list[tuple[int, int]] = []  # 0 is the origin, and workers count from 1
    origin: Origin = msgspec.field(default_factory=Origin)
    workers: Annotated[list[Workers], Meta(min_length=1)]
    network: NetworkSpec = msgspec.field(default_factory=NetworkSpec)
    machine: Machine = msgspec.field(default_factory=Machine)
    faults: list[FaultSpec] = []

    @property
    def worker_count(self) -> int:
        return sum(group.count for group in self.workers)

    @property
    def origin_group(self) -> Workers | None:
        return next(
            (g for g in self.workers if g.site_mbit and self.origin.region in g.regions), None
        )

    @property
    def part_runs(self) -> int:
        return max((group.part_runs for group in self.workers if group.parts > 1), default=0)

    @property
    def code_mb_s(self) -> float:
        return self.machine.fast_code_mb_s if self.codec == "fast" else self.machine.code_mb_s

    @property
    def model_bytes(self) -> int:
        return max(round(self.model_mb * 1e6), 1)

    def patch_bytes(self, number: int) -> int:
        sizes = self.patch_mb if isinstance(self.patch_mb, list) else [self.patch_mb]
        return max(round(sizes[number % len(sizes)] * 1e6), 1)
