"""What the parts of the core share: the time, the neighbours and the outgoing actions."""

from collections import deque
from dataclasses import dataclass, field
from random import Random

from pulsecast.protocol.actions import Action, Send
from pulsecast.protocol.identity import PeerId
from pulsecast.protocol.messages import Contact, Message, Site
from pulsecast.protocol.records import Version
from pulsecast.protocol.settings import Settings

NEVER = float("inf")
MIRROR = "mirror"  # in place of a peer id
ALL = -1  # the mask of every piece, however many there are

# All but one carry bulk, and 16 such links fill 200 Mbit/s two round trips into slow start.
WIDE_CONNECTIONS = 7
MAX_REMEMBERED = 2048  # versions per neighbour


@dataclass(slots=True, eq=False)
class Neighbour:
    """A peer that this node has a link to, and what the core knows of it."""

    id: PeerId
    addresses: tuple[str, ...]
    dialled: bool
    is_origin: bool
    since: float
    heard_at: float
    via: PeerId | None = None  # the neighbour that relays the link
    features: frozenset[str] = frozenset()
    rtt_s: float = NEVER  # the least seen
    timings: int = 0
    ping: tuple[int, float] | None = None
    is_random: bool = False
    was_called: bool = False  # we reached it by way of a circuit
    is_mirror: bool = False  # no link, but a source that only answers
    crowded: bool = False
    reassured_at: float = 0.0
    site: Site | None = None
    is_mate: bool = False  # it is in this node's site
    doubted_until: float = 0.0  # it has listed a mate that nobody else knows, and is not there
    is_wide: bool = False  # a long link between sites, with `WIDE_CONNECTIONS`
    partners: list[Contact] = field(default_factory=list)  # that the origin last gave it
    reach: dict[PeerId, int] = field(default_factory=dict)  # as it last told the origin

    # What it has told us that it holds.
    head: tuple[int, int, int] = (0, 0, -1)  # epoch, sequence, heartbeat
    applied: bytes | None = None
    pieces: dict[bytes, int] = field(default_factory=dict)
    anchor: bytes | None = None
    blocks: int = 0
    kept: tuple[bytes, ...] = ()  # other versions that it can serve blocks of
    is_held: bool = False

    # Our requests to it; the lists are indexed by whether they are for blocks.
    asked: list[int] = field(default_factory=lambda: [0, 0])
    window: list[float] = field(default_factory=lambda: [2.0, 1.0])
    delivered_at: float = 0.0
    resting_until: float = 0.0
    busy_until: float = 0.0  # it is not asked for blocks before then
    strikes: int = 0

    # Its requests to us, and answers handed to the driver, indexed in the same way.
    queued: tuple[deque[Action], deque[Action]] = field(default_factory=lambda: (deque(), deque()))
    sending: list[int] = field(default_factory=lambda: [0, 0])
    allowance: float = 0.0  # of requests that are cheap to make and dear to answer
    allowance_at: float = -NEVER

    @property
    def is_fed_at_home(self) -> bool:
        """Whether it is in another site, and leaves the fetching to that site's gateways."""
        return (
            self.site is not None
            and self.site.rank is None
            and not (self.is_mate or self.is_origin)
        )

    @property
    def is_abroad(self) -> bool:
        """Whether it is in another site, of several members, that no special link leads to."""
        is_sited = self.site is not None and self.site.gateways > 1
        return is_sited and not (self.is_mate or self.is_origin or self.is_wide)

    def can_read(self, version: Version) -> bool:
        """Whether it may be offered that version's patch."""
        return self.features.issuperset(version.manifest.needs)

    def note_pieces(self, version: bytes, mask: int) -> None:
        self.pieces[version] = self.pieces.get(version, 0) | mask
        if len(self.pieces) > MAX_REMEMBERED:
            del self.pieces[next(iter(self.pieces))]


@dataclass(slots=True, eq=False)
class Context:
    """The state that all parts of one core share."""

    me: PeerId
    publisher: PeerId
    settings: Settings
    rng: Random
    now: float
    neighbours: dict[PeerId, Neighbour] = field(default_factory=dict)
    actions: list[Action] = field(default_factory=list)
    mirror: Neighbour | None = None

    @property
    def sources(self) -> list[Neighbour]:
        """All that can be asked for data."""
        neighbours = [*self.neighbours.values()]
        return [*neighbours, self.mirror] if self.mirror else neighbours

    def source(self, peer: PeerId) -> Neighbour | None:
        return self.mirror if peer == MIRROR else self.neighbours.get(peer)

    @property
    def is_publisher(self) -> bool:
        return self.me == self.publisher

    def send(self, neighbour: Neighbour, message: Message) -> None:
        self.actions.append(Send(neighbour.id, message))

    def broadcast(self, message: Message) -> None:
        self.actions += [Send(peer, message) for peer in self.neighbours]
