"""What the parts of the core share: the time, the neighbours and the outgoing actions."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Any, TypeVar

from pulsecast.protocol.actions import Action, Send
from pulsecast.protocol.settings import Settings
from pulsecast.protocol.wire.grants import Grant
from pulsecast.protocol.wire.identity import PeerId
from pulsecast.protocol.wire.messages import Message, Site
from pulsecast.protocol.wire.records import Order

State = TypeVar("State")

NEVER = float("inf")
MIRROR = "mirror"  # in place of a peer id
ALL = -1  # the mask of every piece, however many there are
MAX_REMEMBERED = 2048  # versions per neighbour


@dataclass(slots=True, eq=False)
class Neighbour:
    """A peer that this node has a link to, and what several parts of the core need to know of it.

    What only one part needs is in that part's own table: see `Context.table`.
    """

    id: PeerId
    addresses: tuple[str, ...]
    dialled: bool
    is_origin: bool
    since: float
    via: PeerId | None = None  # the neighbour that relays the link
    is_mirror: bool = False  # no link, but a source that only answers

    # How the link is doing, as `overlay/` and the arrival of data show.
    heard_at: float = 0.0
    delivered_at: float = 0.0
    rtt_s: float = NEVER  # the least seen

    # Its place among the sites, which `sites/` keeps.
    site: Site | None = None
    is_mate: bool = False  # it is in this node's site
    is_wide: bool = False  # a long link between sites, with several connections

    # What it has said that it has, which `versions/` keeps.
    applied: bytes | None = None
    pieces: dict[bytes, int] = field(default_factory=dict)
    anchor: bytes | None = None
    blocks: int = 0
    kept: tuple[bytes, ...] = ()  # other versions that it can serve blocks of
    is_selective: bool = False  # it applies only some steps
    oldest: Order | None = None  # the first version that it can code differences from
    has_seed: bool = False

    # If it holds only a part of the model, which `exchange/carrying.py` keeps.
    layout: bytes | None = None  # whose blocks these are
    part: int = ALL
    carried: int = ALL  # the blocks whose frames it fetches: its own, and some neighbours'

    def holds(self, layout: bytes) -> int:
        return self.part if self.part == ALL or layout == self.layout else 0

    def carries(self, layout: bytes | None) -> int:
        return self.carried if self.carried == ALL or layout == self.layout else 0

    @property
    def is_fed_at_home(self) -> bool:
        """Whether it is in another site, and leaves the fetching to that site's gateways."""
        is_member = self.site is not None and self.site.rank is None
        return is_member and not (self.is_mate or self.is_origin)

    @property
    def is_abroad(self) -> bool:
        """Whether it is in another site, of several members, that no special link leads to."""
        is_sited = self.site is not None and self.site.gateways > 1
        return is_sited and not (self.is_mate or self.is_origin or self.is_wide)

    def note_pieces(self, version: bytes, mask: int) -> None:
        self.pieces[version] = self.pieces.get(version, 0) | mask
        if len(self.pieces) > MAX_REMEMBERED:
            del self.pieces[next(iter(self.pieces))]


class Context:
    """The state that all parts of one core share."""

    def __init__(
        self, me: PeerId, publisher: PeerId | Grant, settings: Settings, rng: Random, now: float
    ) -> None:
        self.grant = publisher if isinstance(publisher, Grant) else Grant.implied(publisher)
        self.me, self.publisher, self.is_publisher = me, self.grant.key, me == self.grant.key
        self.settings, self.rng, self.now = settings, rng, now
        self.neighbours: dict[PeerId, Neighbour] = {}
        self.actions: list[Action] = []
        mirror = Neighbour(MIRROR, (), False, False, now, is_mirror=True)
        self.mirror = mirror if settings.has_mirror else None
        self._tables: list[dict[Neighbour, Any]] = []

    @property
    def sources(self) -> list[Neighbour]:
        """All that can be asked for data."""
        neighbours = [*self.neighbours.values()]
        return [*neighbours, self.mirror] if self.mirror else neighbours

    def source(self, peer: PeerId) -> Neighbour | None:
        return self.mirror if peer == MIRROR else self.neighbours.get(peer)

    def table(self, make: Callable[[], State]) -> dict[Neighbour, State]:
        """For one part's own state about each neighbour, which is made when it is first read."""
        self._tables.append(table := defaultdict[Neighbour, State](make))
        return table

    def clear_tables(self) -> None:
        """Forget the state of those that are no longer neighbours."""
        sources = set(self.sources)
        for table in self._tables:
            for gone in table.keys() - sources:
                del table[gone]

    def next_turn(self, period_s: float, offset_s: float = 0.0) -> float:
        """When a routine is next due. Further models keep in step, so that a node wakes once."""
        late_s = (self.now + offset_s + 1e-3) % period_s - 1e-3  # a timer may be a little early
        return self.now + period_s - late_s * self.settings.is_riding

    def send(self, neighbour: Neighbour, message: Message) -> None:
        self.actions.append(Send(neighbour.id, message))

    def broadcast(self, message: Message) -> None:
        self.actions += [Send(peer, message) for peer in self.neighbours]
