"""What happened in a run, and the checks that every run must pass. It decides nothing."""

from dataclasses import dataclass, field

from pulsecast.protocol.wire.records import Order, Version


class CheckFailedError(AssertionError):
    """The protocol, or the simulator, has broken one of its promises."""


@dataclass
class Propagation:
    """One version's way through the swarm. Times are the clock's, and nodes are by number."""

    version: Version
    handed_over_at: float
    signed_at: float  # or when its first piece could have left, if that was earlier
    established: set[int]  # workers that held a version when this one was signed
    pieces: dict[int, int] = field(default_factory=dict)
    delivered_at: dict[int, float] = field(default_factory=dict)
    usable_at: dict[int, float] = field(default_factory=dict)
    origin_bytes: int = 0
    encoded_at: float = 0.0


@dataclass
class RunLog:
    """A run's record of who had which version when, and of the bytes that were sent."""

    propagations: dict[bytes, Propagation] = field(default_factory=dict)
    exposed: dict[int, Order] = field(default_factory=dict)
    streams: dict[bytes, Propagation] = field(default_factory=dict)  # propagations, by patch name
    first_usable_at: dict[int, float] = field(default_factory=dict)
    payload_bytes: int = 0
    duplicate_bytes: int = 0
    control_bytes: int = 0
    cross_region_bytes: int = 0
    cross_site_bytes: int = 0  # between regions too
    origin_snapshot_bytes: int = 0

    def start_counting(self) -> None:
        self.payload_bytes = self.duplicate_bytes = 0
        self.control_bytes = self.cross_region_bytes = self.cross_site_bytes = 0

    def stored_piece(self, node: int, version: Version, index: int, now: float) -> None:
        spread = self.streams[version.patch_name]
        spread.pieces[node] = mask = spread.pieces.get(node, 0) | 1 << index
        if mask.bit_count() == spread.version.manifest.pieces:
            spread.delivered_at.setdefault(node, now)

    def expose(self, node: int, version: Version, weights_hash: bytes, now: float) -> None:
        spread = self.propagations.get(version.id)
        if spread is None or spread.version.manifest.result != weights_hash:
            raise CheckFailedError(f"node {node} exposed weights that the publisher did not sign")
        before = self.exposed.get(node, (0, 0))
        if version.order < before:
            raise CheckFailedError(f"node {node} went back from {before} to {version.order}")
        self.exposed[node] = version.order
        self.first_usable_at.setdefault(node, now)
        for other in self.propagations.values():
            if before < other.version.order <= version.order:
                other.usable_at[node] = now
                other.delivered_at.setdefault(node, now)  # it came inside a snapshot
