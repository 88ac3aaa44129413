"""One patch or snapshot that is being fetched: what is here, what is asked for, and who has it."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from pulsecast.protocol import masks
from pulsecast.protocol.context import ALL, NEVER, Neighbour
from pulsecast.protocol.wire.records import Version


@dataclass(slots=True)
class Inflow:
    """How a download is coming into this node's site. `claims.py` keeps it."""

    inside: int = 0  # offered by a mate
    doubted: int = 0  # and yet it has not come
    claimed: int = 0  # by a mate, or by this node
    claims: list[tuple[float, Neighbour | None, int]] = field(default_factory=list)  # oldest first
    by_mate: dict[Neighbour, int] = field(default_factory=dict)  # all that each has claimed
    told: set[Neighbour] = field(default_factory=set)  # mates that know of all its own claims
    unsaid: list[int] | None = None  # its own claims since it told mates that the site is fed
    lapses: Counter[Neighbour] = field(default_factory=Counter)  # of each mate's claims
    seen: deque[int] = field(
        default_factory=deque
    )  # offered outside at the last looks, newest first
    ripe: int = 0  # others' units that have lain long enough for this node to take
    look_at: float = 0.0
    arrivals: deque[float] = field(default_factory=lambda: deque(maxlen=8))  # the last few
    moved_at: float = NEVER  # when a unit last came, or else when one could first be expected
    longest_gap_s: float = 0.0
    is_fed: bool | None = None  # by the origin alone; None until it has said
    stalls: int = 0  # after one, this node no longer leaves the fetching to others

    def hear_of_feeding(self, is_fed: bool | None) -> None:
        """Word that it has stopped may overtake word that it goes on."""
        if is_fed is not None and self.is_fed is not False:
            self.is_fed = is_fed

    def release(self, index: int) -> None:
        """This node's own request has failed or is late, so it may make another."""
        self.claimed &= ~(1 << index)
        self.claims = [(at, who, m if who else m & ~(1 << index)) for at, who, m in self.claims]
        self.ripe |= 1 << index


@dataclass(slots=True, eq=False)
class Download:
    """A patch's pieces, or with `hashes` a snapshot's blocks."""

    version: Version
    count: int
    active_at: float  # when a unit last arrived
    have: int = 0
    hashes: list[bytes] | None = None
    bases: dict[int, bytes] = field(default_factory=dict)  # as `SnapshotOpened` has them
    needs_base: Callable[[Neighbour], bool] = lambda _: False  # see `differences.py`
    base_of: bytes | None = None  # the version that those are of, if they are no seed's
    is_exact: bool = False  # sources should keep this very version at hand
    is_blocks: bool = False
    full: int = 0
    needed: int = ALL  # by this node itself, which is less if it is a part
    wanted: int = ALL  # those, and what it carries for others
    aim: tuple[int, int] = (ALL, ALL)  # the blocks that those two were worked out for
    is_located: bool = True  # or else more may turn out to be needed
    taken: int = 0  # held, being checked, or asked for and not yet late
    unannounced: int = 0
    untold: int = 0  # to other sites
    told_at: float = 0.0
    offers: dict[Neighbour, int] = field(default_factory=dict)
    tally: masks.Tally = field(default_factory=masks.Tally)  # of offers other than the origin's
    requests: dict[int, dict[Neighbour, float]] = field(default_factory=dict)
    nearby: int = 0  # offered by a near neighbour
    may_ask_origin: bool = False
    started_at: float = NEVER  # when it was first looked for
    overdue_at: float = NEVER  # when the swarm has had as long again as the origin took to seed it
    known_at: float = 0.0  # when its manifest came
    timed_bytes: int = 0  # that have arrived since
    is_stalled: bool = False  # overdue, and what is left has slowed to a trickle
    on_hold: bool = False  # the store is behind, so nothing more is asked for
    needs_origin: bool = False  # the other sources are too few or too slow
    needs_mirror: bool = False  # even for what neighbours offer, or a mate should read
    inflow: Inflow = field(default_factory=Inflow)

    def __post_init__(self) -> None:
        self.full, self.taken = (1 << self.count) - 1, self.have
        self.is_blocks, self.known_at = self.hashes is not None, self.active_at

    def extend(self, version: Version) -> None:
        """A stream's patch has more pieces, or at last its manifest."""
        self.version, self.count = version, version.manifest.pieces
        self.full = (1 << self.count) - 1

    @property
    def complete(self) -> bool:
        """Whether all that this node itself needs is here."""
        return self.is_located and not self.full & self.needed & ~self.have

    @property
    def lacking(self) -> int:
        return self.full & self.wanted & ~self.have

    @property
    def is_finished(self) -> bool:
        """Whether it is complete, and cannot grow."""
        return self.complete and not self.version.is_provisional

    @property
    def unclaimed(self) -> int:
        """What is neither in this node's site nor on its way there."""
        return self.lacking & ~(self.inflow.inside | self.inflow.claimed)

    @property
    def obtainable(self) -> bool:
        """Whether some neighbour offers any of what is missing."""
        lacking = self.lacking
        return any(offer & lacking for offer in self.offers.values())
