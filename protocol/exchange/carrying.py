"""Parts: which blocks each node holds, and whose pieces it fetches besides its own.

A part needs only the pieces with its own blocks' frames, so by itself it is no relay. A neighbour
that has no other source therefore *leans* on it, and the part then *carries* that neighbour's
pieces too. A member of a large site leans on its gateway. Any other node leans once it has lacked a
source for a moment, on the neighbour that leads to the publisher, which may have to lean in turn.
"""

from collections.abc import Iterable

from pulsecast.protocol import masks
from pulsecast.protocol.context import ALL, NEVER, Context, Neighbour
from pulsecast.protocol.exchange.download import Download
from pulsecast.protocol.history import History
from pulsecast.protocol.sites.mates import Sites
from pulsecast.protocol.wire.messages import Lean, Part
from pulsecast.protocol.wire.records import Order

TABLE_WAIT_S = 5.0
QUIET_S = 0.5  # in which no neighbour has got any piece of a patch


class Carrying:
    """The part of the core that knows whose frames this node fetches, and tells neighbours."""

    def __init__(self, context: Context, history: History, sites: Sites, held: int) -> None:
        self.context, self._history, self._sites = context, history, sites
        self.layout = history.applied.manifest.layout if history.applied else None
        self.held = held if history.applied or not context.settings.is_part else 0
        self.aim = self.held, self.held  # the blocks that it needs, and those that it carries
        self.leaners: dict[Neighbour, Order] = {}  # each wants the versions after that one
        self._leant_on: dict[Neighbour, Order] = {}
        self._table: tuple[object, float] = None, NEVER  # that is wanted, and since when
        self._upstream: Neighbour | None = None
        self._upstream_until = -NEVER
        self._told = self._describe()

    @property
    def is_among_parts(self) -> bool:
        return any(n.part != ALL for n in self.context.neighbours.values())

    def sources_of(self, table: bytes) -> list[Neighbour]:
        """A site needs a table only once, so at first only its first gateway asks outside."""
        context = self.context
        self._table = self._table if self._table[0] == table else (table, context.now)
        is_due = self._sites.rank == 0 or context.now > self._table[1] + TABLE_WAIT_S
        return [*context.neighbours.values()] if is_due else self._sites.mates

    def greet(self, neighbour: Neighbour) -> None:
        if self._told:
            self.context.send(neighbour, self._told)

    def opened(self, layout: bytes, needed: int) -> None:
        """A snapshot has settled which blocks this node is to hold."""
        if self.held != ALL:
            self.held, self.layout = self.held * (layout == self.layout), layout
            self._update(needed)

    def applied(self) -> None:
        self.held = self.aim[0]
        self._update(self.held)

    def on_part(self, neighbour: Neighbour, message: Part) -> None:
        neighbour.layout, neighbour.part = message.layout, int.from_bytes(message.held, "little")
        carried = message.carried
        neighbour.carried = ALL if carried is None else int.from_bytes(carried, "little")
        self._update(self.aim[0])

    def on_lean(self, neighbour: Neighbour, message: Lean) -> bool:
        self.leaners.pop(neighbour, None)
        self.leaners |= {neighbour: message.after} if message.after else {}
        self._update(self.aim[0])
        return True

    def left(self, neighbour: Neighbour) -> None:
        self._leant_on.pop(neighbour, None)
        self.on_lean(neighbour, Lean(None))

    def tick(self, downloads: Iterable[Download], start: Order) -> None:
        """`start` is where this node's own way to the goal begins."""
        context, sites, neighbours = self.context, self._sites, self.context.neighbours
        if context.is_publisher:
            return
        upstream = neighbours.get(self._history.upstream)
        if upstream and upstream.part != ALL and any(map(self._is_starved, downloads)):
            self._upstream, self._upstream_until = upstream, context.now + context.settings.lean_s
        chosen = [
            neighbours.get(sites.gateway_of(context.me).peer) if sites.rank is None else None,
            self._upstream if context.now < self._upstream_until else None,
        ]
        after = min([start, *self.leaners.values()])
        now = {n: after for n in chosen if n and n.part != ALL and neighbours.get(n.id) is n}
        for neighbour in now | self._leant_on:
            if now.get(neighbour) != self._leant_on.get(neighbour):
                context.send(neighbour, Lean(now.get(neighbour)))
        self._leant_on = now

    def _is_starved(self, download: Download) -> bool:
        is_coming = download.version.is_provisional or download.inflow.is_fed or download.obtainable
        is_quiet = self.context.now > download.active_at + QUIET_S
        return bool(download.lacking) and is_quiet and not (is_coming or download.is_blocks)

    def _update(self, needed: int) -> None:
        carried = needed
        for neighbour in self.leaners:
            carried |= neighbour.carries(self.layout)
        if (needed, carried) != self.aim:
            self.aim = needed, carried
        if (part := self._describe()) and part != self._told:
            self._told = part
            self.context.broadcast(part)

    def _describe(self) -> Part | None:
        if self.held == ALL:
            return None
        carried = None if self.aim[1] == ALL else masks.to_bytes(self.aim[1])
        return Part(self.layout, masks.to_bytes(self.held), carried)
