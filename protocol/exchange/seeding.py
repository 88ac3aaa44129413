"""The origin's first copy of a patch.

Its uplink bounds the whole swarm, so it sends every piece once, unasked, before it offers any
piece a second time. Pieces go to whichever neighbour has drained and acknowledged its last ones.
Those that a slow one still sits on at the end go to a fast one too.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

from pulsecast.protocol import masks
from pulsecast.protocol.actions import ServePiece
from pulsecast.protocol.context import ALL, NEVER, Context, Neighbour
from pulsecast.protocol.exchange.uploads import Uploads
from pulsecast.protocol.sites.links import SiteLinks
from pulsecast.protocol.sites.mates import stripes
from pulsecast.protocol.sites.pacing import SitePacer
from pulsecast.protocol.wire.messages import GATEWAYS, Coming, Have
from pulsecast.protocol.wire.records import Version

MIN_PATIENCE_S = 1.0
FEEDING_TICK_S = 0.02
RACE_AFTER_S = 0.1  # besides round trips; longer than a busy worker's loop may take to answer


@dataclass(slots=True)
class _Target:
    """A neighbour that is being sent pieces."""

    sent_at: float  # when it was last given a piece, or else when the version began
    unconfirmed: dict[int, float] = field(default_factory=dict)  # piece -> when it was sent
    takes: int = ALL  # the pieces that it has a use for
    window: float = 2.0
    given_up: bool = False


class Seeding:
    """The part of a publisher's core that pushes pieces. `offer` is told of each finished patch."""

    def __init__(
        self,
        context: Context,
        uploads: Uploads,
        links: SiteLinks,
        pieces_for: Callable[[Version, Neighbour], int],
        offer: Callable[[bytes], None],
    ) -> None:
        self.context = context
        self.waiting: deque[Version] = deque()  # the first is being sent
        self.deadline = NEVER
        self._uploads, self._links, self._offer = uploads, links, offer
        self._pieces_for = pieces_for
        self._unsent: deque[int] = deque()
        self._unsent_mask = 0  # the same, so that a part with none of them is passed over at once
        self._passed_over = 0  # pieces that no neighbour takes
        self._targets: dict[Neighbour, _Target] = {}
        self._never_sent = 0
        self._latency_s = MIN_PATIENCE_S
        self._delay_s: dict[Neighbour, float] = {}  # how long each took over its last piece
        self._raced: set[int] = set()  # pieces that were sent twice
        self._confirmed = 0  # by anyone
        self.pacer = SitePacer(context, links.partners, self._send, uploads.sending)

    def add(self, version: Version) -> None:
        """Queue a version, or go on with one whose stream has more pieces or has ended."""
        if not self.waiting or self.waiting[-1].id != version.patch_name:
            self.drop_stream()
            self.waiting.append(version)
            if len(self.waiting) == 1:
                self._begin()
            return
        before, self.waiting[-1] = self.waiting[-1].manifest.pieces, version
        if len(self.waiting) == 1:
            self._unsent.extend(range(before, version.manifest.pieces))
            self._never_sent |= (1 << version.manifest.pieces) - (1 << before)
            self._offer_at_home()
            self.share_out()

    def share_out(self) -> None:
        """See which pieces each neighbour takes, which changes as more frames are placed."""
        if self.waiting:
            takes = {n: self._pieces_for(self.waiting[0], n) for n in self._targets}
            takes, wanted = self.pacer.share_out(takes), 0
            for neighbour, target in self._targets.items():
                target.takes = takes[neighbour]
                wanted |= target.takes * (not target.given_up)
            if wanted != ALL or self._passed_over:
                every = [*masks.members(self._passed_over), *self._unsent]
                self._unsent = deque(index for index in every if wanted >> index & 1)
                self._passed_over = masks.of(every) & ~wanted
            self._unsent_mask = masks.of(self._unsent)
        self.push()

    def drop_stream(self) -> None:
        if self.waiting and self.waiting[-1].is_provisional:
            version = self.waiting.pop()
            if not self.waiting:
                self.pacer.stop(version)
                self._begin()

    def confirmed(self, neighbour: Neighbour) -> None:
        """The neighbour has told us of more pieces."""
        target = self._targets.get(neighbour)
        if target is None:
            return
        version, now = self.waiting[0], self.context.now
        have = neighbour.pieces.get(version.id, 0) & (1 << version.manifest.pieces) - 1
        if have & self._never_sent:  # it cannot have those, so its word is worth nothing
            self.left(neighbour)
            return
        self.pacer.confirmed(neighbour, have)
        for index in [index for index in target.unconfirmed if have >> index & 1]:
            latency_s = now - target.unconfirmed.pop(index)
            self._delay_s[neighbour] = latency_s
            self._confirmed |= 1 << index
            self._settle_race(index)
            self._latency_s += (latency_s - self._latency_s) / 4
            settings = self.context.settings
            prompt = latency_s < 1.25 * neighbour.rtt_s + settings.have_s + settings.queue_s
            target.window = min(
                max(target.window + (1 if prompt else -0.5), 2), settings.max_window
            )
        self.push()

    def drained(self, neighbour: Neighbour) -> None:
        if self.waiting:
            self.pacer.drained(neighbour)
            self.push()

    def left(self, neighbour: Neighbour) -> None:
        self._delay_s.pop(neighbour, None)
        if target := self._targets.pop(neighbour, None):
            self._give_up(neighbour, target)
            self.share_out()

    def tick(self) -> None:
        patience_s, has_lost_one = max(MIN_PATIENCE_S, 4 * self._latency_s), False
        for neighbour, target in self._targets.items():
            blocked_at = (
                target.sent_at if self._uploads.sending(neighbour) else NEVER
            )  # by some other answer
            waited_s = self.context.now - min(target.unconfirmed.values(), default=blocked_at)
            is_late = waited_s > patience_s and not self.pacer.is_moving(neighbour, patience_s)
            if is_late or self.pacer.is_dead(neighbour):
                self._give_up(neighbour, target)
                has_lost_one = True
        self.pacer.tick()
        if has_lost_one:
            self.share_out()
        else:
            self.push()

    def push(self) -> None:
        if not self.waiting:
            self.deadline = NEVER
            return
        now = self.context.now
        willing = [(n, target) for n, target in self._targets.items() if not target.given_up]
        self.pacer.pass_on(self.waiting[0])
        takers = [*willing]
        while self._unsent:
            ready = [(n, t) for n, t in takers if self._has_room(n, t)]
            if not ready:
                break
            if self.waiting[0].is_provisional or self.pacer.is_on:  # room comes singly: take turns
                ready.sort(key=lambda pair: pair[1].sent_at)
            for neighbour, target in ready[: len(self._unsent)]:
                if not self._has_room(neighbour, target):
                    continue
                if (index := self._next_for(neighbour, target.takes)) is None:
                    takers.remove((neighbour, target))
                else:
                    self._send(neighbour, index)
        if not self._unsent:
            self.pacer.feed(self.waiting[0])
            self._race(willing)
        elif len(takers) < len(willing):  # or a site would idle while other parts' pieces leave
            self.pacer.feed(self.waiting[0], self._unsent_mask)
        if self._goes_on(willing):
            wait_s = FEEDING_TICK_S if self.pacer.is_on else MIN_PATIENCE_S / 4
            self.deadline = self.deadline if now < self.deadline < NEVER else now + wait_s
            return
        self.pacer.stop(self.waiting[0])
        self._offer(self.waiting.popleft().id)
        self._begin()

    def _goes_on(self, willing: list[tuple[Neighbour, _Target]]) -> bool:
        """Once another patch waits, the slower sites are left to fetch the rest of this one."""
        version = self.waiting[0]
        if version.is_provisional or (willing and self._unsent):
            return True
        lacking = self.pacer.unfinished(version)
        if any(lacking) and (2 * sum(lacking) > len(lacking) or len(self.waiting) == 1):
            return True
        awaited = (i for n, t in willing if not self.pacer.paces(n) for i in t.unconfirmed)
        return any(not self._confirmed >> index & 1 for index in awaited)

    def _has_room(self, neighbour: Neighbour, target: _Target) -> bool:
        if self.pacer.paces(neighbour):
            return self.pacer.has_room(neighbour)
        return len(target.unconfirmed) < int(target.window) and not self._uploads.sending(neighbour)

    def _next_for(self, neighbour: Neighbour, takes: int) -> int | None:
        """A gateway gets a piece of its own stripes, unless that would leave others far behind."""
        site, own = neighbour.site, ALL
        if site and site.rank is not None and site.gateways > 1 and takes == ALL:
            own = stripes(site.rank, site.gateways)
        if takes != ALL and not takes & self._unsent_mask:
            return None
        usable = (index for index in self._unsent if takes >> index & 1)
        first = [*islice(usable, 1 if own == ALL else 4 * GATEWAYS)]
        if not first:
            return None
        self._unsent.remove(index := next((i for i in first if own >> i % GATEWAYS & 1), first[0]))
        self._unsent_mask &= ~(1 << index)
        return index

    def _send(self, neighbour: Neighbour, index: int) -> None:
        target, version = self._targets[neighbour], self.waiting[0]
        target.unconfirmed[index] = target.sent_at = self.context.now
        self._never_sent &= ~(1 << index)
        self.pacer.sent(neighbour, index)
        if self.pacer.paces(neighbour) or (neighbour.site and not neighbour.is_mate):
            self.context.send(neighbour, Coming(version.id, [index], self.pacer.paces(neighbour)))
        self._uploads.push(neighbour, ServePiece(neighbour.id, version, index))

    def _give_up(self, neighbour: Neighbour, target: _Target) -> None:
        arrived = self._confirmed | self.pacer.have
        lost = (index for index in target.unconfirmed if not arrived >> index & 1)
        self._unsent.extendleft([index for index in lost if index not in self._unsent])
        target.unconfirmed, target.given_up = {}, True
        self.pacer.give_up(neighbour, self.waiting[0])

    def _race(self, willing: list[tuple[Neighbour, _Target]]) -> None:
        """Give each idle neighbour a piece that another has had for far longer than it needs."""
        now, settled = self.context.now, self._confirmed
        idlers = [n for n, t in willing if not (t.unconfirmed or self._uploads.sending(n))]
        overdue = [
            (index, late_s)
            for slow, other in (willing if idlers else ())
            for index, sent_at in other.unconfirmed.items()
            if (late_s := now - sent_at - 4 * min(slow.rtt_s, 0.5) - RACE_AFTER_S) > 0
            and not (settled >> index & 1 or index in self._raced)
        ]
        for idle in idlers if overdue else ():
            due_s, covered = 4 * self._delay_s.get(idle, 0.0), self.pacer.covered(idle)
            covered |= ~self._targets[idle].takes
            for index, late_s in overdue:
                if late_s > due_s and not (covered >> index & 1 or index in self._raced):
                    self._raced.add(index)
                    self._send(idle, index)
                    break

    def _settle_race(self, index: int) -> None:
        for neighbour, target in self._targets.items() if index in self._raced else ():
            if (sent_at := target.unconfirmed.pop(index, None)) is not None:
                waited_s = self.context.now - sent_at
                self._delay_s[neighbour] = max(self._delay_s.get(neighbour, 0.0), waited_s)

    def _begin(self) -> None:
        self._targets, self._raced, self._confirmed = {}, set(), 0
        if self.waiting:
            version, links = self.waiting[0], self._links
            self._unsent = deque(range(version.manifest.pieces))
            self._never_sent, self._passed_over = (1 << version.manifest.pieces) - 1, 0
            chosen = sorted(self._choose(), key=lambda n: self._delay_s.get(n, 0.0))
            self._targets = {n: _Target(self.context.now) for n in chosen}
            self.pacer.begin(links.fed(chosen), version)
            self._offer_at_home()
        self.share_out()

    def _choose(self) -> list[Neighbour]:
        """A joiner's links are full of blocks, and a node with no version needs no patch yet."""
        links = self._links
        neighbours = self.context.neighbours.values()
        established = [n for n in neighbours if n.applied and not n.anchor]
        chosen = established or [n for n in neighbours if n.anchor]
        chosen = [n for n in chosen if not links.is_surplus(n)] or chosen
        if links.told.is_spared:
            return [n for n in chosen if not n.is_mate] or chosen
        if not links.told.welcome:
            return [n for n in chosen if n.is_mate and links.is_welcome(n)] or chosen
        return chosen

    def _offer_at_home(self) -> None:
        """While the first copy goes abroad, mates take theirs at their own pace."""
        version = self.waiting[0]
        if self._links.told.is_spared:
            self._never_sent = 0
            news = Have(version.id, masks.to_bytes((1 << version.manifest.pieces) - 1))
            for neighbour in self.context.neighbours.values():
                if neighbour.is_mate:
                    self.context.send(neighbour, news)
