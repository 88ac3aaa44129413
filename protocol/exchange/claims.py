"""Bringing each piece or block into a site once.

Only gateways ask outside the site, and only for what no mate has or has *claimed*. Each takes its
own stripes at once, and any other unit that has lain unclaimed for a moment, so a slow or dead
gateway loses its share. When units stop coming, a mate's claims and offers count for nothing.
"""

from pulsecast.protocol.context import ALL, NEVER, Context, Neighbour
from pulsecast.protocol.exchange.download import Download
from pulsecast.protocol.sites.mates import Sites, stripes
from pulsecast.protocol.wire.messages import Claim

# These are for pieces and for blocks.
LOOK_S = (0.04, 0.2)  # on average; far longer than a claim takes to reach a mate
PATIENCE_S = (0.3, 2.0)  # with nothing arriving; longer if units have come that far apart
FIRST_PATIENCE_S = (10.0, 60.0)  # for the first unit, if some are claimed: the link may be thin

SITE_PIECES = 128  # that a site's gateways may have asked for outside, all together
MEMBER_PATIENCE = 3.0  # times a gateway's, so that gateways repair a fault first
FED_PATIENCE = 4.0
TURNS = 4  # looks, after which any gateway may take a unit
MAX_LAPSES = 2  # of one mate's claims in one download; then they are ignored
MAX_CLAIMS = 4096  # remembered for one download


class Claims:
    """The part of the core that says which units may be fetched from outside the site."""

    def __init__(self, context: Context, sites: Sites) -> None:
        self.context, self._sites = context, sites

    def allowed(self, download: Download, may_steal: bool) -> int:
        """Mates hear an offer at the same instant, so only a moment of its own lets one steal."""
        inflow = download.inflow
        if inflow.is_fed and not inflow.stalls:
            return 0
        if not self._sites.mates:
            return ALL
        mine = self._sites.own(download.count) | (inflow.ripe if may_steal else 0)
        if download.is_blocks and download.wanted != ALL:  # which no gateway may have a use for
            mine = ALL
        elif self._sites.rank is None and not inflow.stalls:
            return 0
        return mine & ~(inflow.inside & ~inflow.doubted | inflow.claimed)

    def claim(self, download: Download, indices: list[int]) -> None:
        """This node has asked for these outside, or is being sent them.

        Mates ask for nothing outside while the site is fed, so then they hear only the first claim.
        """
        context, inflow = self.context, download.inflow
        if not (self._sites.mates or inflow.is_fed):
            return
        self._note(download, None, indices)
        if inflow.unsaid is not None and inflow.is_fed and not inflow.stalls:
            inflow.unsaid += indices
            return
        indices = [i for i in inflow.unsaid or () if not download.have >> i & 1] + indices
        inflow.unsaid = [] if inflow.is_fed else None
        claim = Claim(
            download.version.id, indices[-SITE_PIECES:], download.is_blocks, inflow.is_fed
        )
        for mate in self._sites.mates:
            if not mate.is_origin:
                context.send(mate, claim)

    def on_claim(self, download: Download, neighbour: Neighbour, claim: Claim) -> None:
        """No honest gateway has more than about twice its share on the way."""
        inflow = download.inflow
        if not neighbour.is_mate or inflow.lapses[neighbour] >= MAX_LAPSES:
            return
        before = inflow.by_mate.get(neighbour, 0) & ~(download.have | inflow.inside)
        room = 2 * SITE_PIECES // len(self._sites.gateways) - before.bit_count()
        indices = claim.indices[: max(room, 0)]
        inflow.by_mate[neighbour] = before | self._note(download, neighbour, indices)
        inflow.hear_of_feeding(claim.is_fed)
        if inflow.unsaid and not inflow.is_fed:
            self.claim(download, [])

    def offers_changed(self, download: Download) -> None:
        download.inflow.inside = 0
        for neighbour, offer in download.offers.items():
            download.inflow.inside |= offer if neighbour.is_mate else 0

    def left(self, download: Download, neighbour: Neighbour) -> None:
        if neighbour.is_mate:
            self._keep(download, [c for c in download.inflow.claims if c[1] is not neighbour])
        download.inflow.hear_of_feeding(False if neighbour.is_origin else None)

    def arrived(self, download: Download) -> None:
        inflow, now = download.inflow, self.context.now
        gap_s = (now - inflow.moved_at) / (1 if inflow.arrivals else 2)  # half is slow start
        gap_s = min(gap_s, FIRST_PATIENCE_S[download.is_blocks])  # a partition says nothing of pace
        inflow.longest_gap_s = max(inflow.longest_gap_s, gap_s, 1e-6)
        inflow.moved_at = now
        inflow.arrivals.append(now)

    def tick(self, download: Download) -> float:
        """Returns when it is next due."""
        context, inflow = self.context, download.inflow
        if not (self._sites.mates or inflow.is_fed):
            return NEVER
        if inflow.look_at > context.now:
            return inflow.look_at
        self._watch(download)
        if download.is_blocks:
            self._tell_new_mates(download)
        if self._sites.rank is None and not inflow.stalls:
            return NEVER  # each second will do
        self._ripen(download)
        wait_s = LOOK_S[download.is_blocks]
        if len(inflow.arrivals) == inflow.arrivals.maxlen:  # on a thin link there is no hurry
            wait_s = min(max(inflow.arrivals[-1] - inflow.arrivals[0], wait_s), 3 * wait_s)
        inflow.look_at = context.now + wait_s * (0.5 + context.rng.random())
        return inflow.look_at

    def _tell_new_mates(self, download: Download) -> None:
        """A joiner asks for its first blocks before it has met its site."""
        told = download.inflow.told
        fresh = [mate for mate in self._sites.mates if mate.anchor and mate not in told]
        told.update(fresh)
        asked = [i for i, askers in download.requests.items() if not all(n.is_mate for n in askers)]
        for mate in fresh if asked else ():
            self.context.send(mate, Claim(download.version.id, asked[:SITE_PIECES], True))

    def _ripen(self, download: Download) -> None:
        """The gateway after a unit's owner may take it first, so that two seldom do at once."""
        inflow, rank, gateways = download.inflow, self._sites.rank, len(self._sites.gateways)
        for distance, mask in enumerate(inflow.seen, 1):
            is_open = distance == TURNS or rank is None
            owner = None if rank is None else (rank - distance) % gateways
            inflow.ripe |= mask if is_open else mask & stripes(owner, gateways, download.count)
        offered = 0
        for neighbour, offer in download.offers.items():
            offered |= 0 if neighbour.is_mate else offer
        inflow.seen.appendleft(offered)
        if len(inflow.seen) > TURNS:
            inflow.seen.pop()

    def _watch(self, download: Download) -> None:
        """Once nothing has come for a while the link is idle, and asking twice costs no time."""
        now, inflow, kind = self.context.now, download.inflow, download.is_blocks
        is_expected = inflow.is_fed or inflow.claimed & download.lacking or download.obtainable
        if download.version.is_provisional or download.on_hold or not is_expected:
            inflow.moved_at = now
        inflow.moved_at = min(inflow.moved_at, now)
        patience_s = max(PATIENCE_S[kind], inflow.longest_gap_s)
        if inflow.is_fed:  # the origin makes good whatever it sees to be late
            patience_s *= FED_PATIENCE
        patience_s *= MEMBER_PATIENCE if self._sites.rank is None else 1
        if inflow.claimed and not inflow.longest_gap_s and not inflow.stalls:
            patience_s = FIRST_PATIENCE_S[kind]
        if now - inflow.moved_at <= patience_s:
            return
        outside = (n for askers in download.requests.values() for n in askers if not n.is_mate)
        if any(now - neighbour.delivered_at <= patience_s for neighbour in outside):
            return
        lapsed = [claim for claim in inflow.claims if now - claim[0] >= patience_s]
        inflow.lapses.update({who for _, who, mask in lapsed if who and mask & ~download.have})
        self._keep(download, inflow.claims[len(lapsed) :])
        inflow.doubted |= inflow.inside & ~download.have
        inflow.moved_at, inflow.stalls = now, inflow.stalls + 1

    def _note(self, download: Download, claimant: Neighbour | None, indices: list[int]) -> int:
        inflow, mask = download.inflow, 0
        for index in indices:
            mask |= 1 << index if index < download.count else 0
        inflow.claimed |= mask
        inflow.claims.append((self.context.now, claimant, mask))
        if len(inflow.claims) > MAX_CLAIMS:
            self._keep(download, inflow.claims[MAX_CLAIMS // 2 :])
        return mask

    def _keep(self, download: Download, claims: list[tuple[float, Neighbour | None, int]]) -> None:
        inflow = download.inflow
        inflow.claims, inflow.claimed = [c for c in claims if c[2] & ~download.have], 0
        for _, _, mask in inflow.claims:
            inflow.claimed |= mask
