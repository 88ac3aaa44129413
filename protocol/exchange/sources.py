"""What each neighbour is worth asking for, of all that it offers.

The origin's uplink is the scarcest, and a near copy comes sooner than a far one.
"""

from pulsecast.protocol.context import Context, Neighbour
from pulsecast.protocol.exchange.claims import SITE_PIECES, Claims
from pulsecast.protocol.exchange.download import Download
from pulsecast.protocol.exchange.mirroring import Mirroring
from pulsecast.protocol.sites.mates import Sites
from pulsecast.protocol.wire.records import MAX_UNITS

NEAR_S = 0.025  # a round trip within a region, or to the next
NEAR_BACKLOG_PIECES = 16  # in simulation, 8 to 32 do about as well
ENDGAME_PIECES = 6  # so few that asking twice costs little
FEW_NEIGHBOURS = 4  # as behind a NAT; with so few, the origin takes its share of the load
BACKLOG_SHARE = 0.25  # of a patch, still not asked for when the origin has sent its first copy
QUICK_BLOCK_S = 1.0  # a gateway whose blocks come sooner asks for more at once
MAX_BLOCKS = 16
SETTLING_S = 5.0  # from the start of a snapshot, in which a new node finds its mates


class Sources:
    """The part of the core that narrows a neighbour's offer to what should be asked of it."""

    def __init__(self, context: Context, sites: Sites, mirroring: Mirroring) -> None:
        self.context, self._sites, self._mirroring = context, sites, mirroring
        self.claims = Claims(context, sites)
        self._block_window = 1.0

    def wanted(
        self, download: Download, source: Neighbour, lateness_s: float, may_steal: bool
    ) -> int:
        wanted = download.offers.get(source, 0) & download.wanted & ~download.taken
        if source.is_mirror:
            return wanted and self._mirroring.worth_asking(download, wanted)
        if not download.is_blocks:
            wanted = self._of_patch(download, source, wanted, lateness_s)
        if wanted and not source.is_mate:
            wanted &= self.claims.allowed(download, may_steal)
            is_spared = source.site and source.site.is_spared and not source.is_origin
            if wanted and is_spared and not (download.is_blocks or self._has_no_other(download)):
                return wanted if download.inflow.stalls > 1 else 0
        return wanted

    def room_outside(self, download: Download) -> int:
        """How many units may be on request from other sites at once."""
        sites, stalls = self._sites, download.inflow.stalls
        if download.is_blocks and self.context.now < download.known_at + SETTLING_S:
            return int(self._block_window)  # mates may be asking for the same
        if not sites.mates:
            return MAX_UNITS
        if download.is_blocks:
            return max(int(self._block_window), MAX_BLOCKS // 2 // len(sites.gateways)) + stalls
        return SITE_PIECES // len(sites.gateways) * (1 + stalls)

    def delivered(self, download: Download, latency_s: float) -> None:
        """A unit that was asked for outside has come."""
        if download.is_blocks:
            step = 0.5 if latency_s < QUICK_BLOCK_S else -0.5 * (latency_s > 2 * QUICK_BLOCK_S)
            self._block_window = min(max(self._block_window + step, 1), MAX_BLOCKS)

    def keeps_busy(self, source: Neighbour) -> bool:
        """Whether a long link should never wait for its next request, or it would stay cold."""
        return self._sites.is_gateway and not (source.is_mate or source.is_origin)

    def _of_patch(
        self, download: Download, source: Neighbour, wanted: int, lateness_s: float
    ) -> int:
        if source.is_origin:
            if download.is_stalled:
                wanted = download.offers.get(source, 0) & download.lacking
            return wanted and self._spare_origin(download, source, wanted, lateness_s)
        if source.rtt_s >= NEAR_S and not source.is_mate:
            # A near copy comes sooner and costs less, unless near neighbours cannot keep up.
            backlog = download.nearby & download.wanted & ~download.taken
            is_behind = backlog.bit_count() >= NEAR_BACKLOG_PIECES
            return wanted if is_behind else wanted & (~download.nearby | download.inflow.doubted)
        if not wanted and download.lacking.bit_count() <= ENDGAME_PIECES:
            return _worth_racing(download, source)
        return wanted

    def _spare_origin(
        self, download: Download, origin: Neighbour, wanted: int, lateness_s: float
    ) -> int:
        """It has already sent every piece to someone."""
        context, tally = self.context, download.tally
        is_home = origin.is_mate and origin.site is not None and origin.site.is_spared
        if is_home or len(context.neighbours) == 1:
            return wanted
        is_gateway = self._sites.is_gateway and not origin.is_mate
        if is_gateway or len(context.neighbours) <= FEW_NEIGHBOURS:
            backlog = wanted & download.unclaimed if is_gateway else wanted
            count = (download.full & download.wanted).bit_count()
            download.needs_origin |= backlog.bit_count() > count * BACKLOG_SHARE
        if self._sites.is_gateway and download.inflow.stalls:  # a mate took some to its grave
            download.needs_origin |= is_gateway or wanted.bit_count() <= 4 * ENDGAME_PIECES
        wait_s = max(context.settings.origin_wait_s, lateness_s)
        is_starved = download.may_ask_origin and context.now - download.active_at > 2 * wait_s
        if download.needs_origin or is_starved:
            return wanted
        if download.is_stalled:  # what is still rare went to a worker that is slow to upload
            return wanted & ~tally.more_than_once()
        return wanted & ~tally.anywhere() if download.may_ask_origin else 0

    def _has_no_other(self, download: Download) -> bool:
        """Whether the origin's site is all that this node can reach, or nothing else has come."""
        abroad = (n for n in self.context.neighbours.values() if not n.is_mate)
        is_cut_off = all(n.site and n.site.is_spared and not n.is_origin for n in abroad)
        return download.may_ask_origin or (is_cut_off and not download.inflow.claimed)


def _worth_racing(download: Download, source: Neighbour) -> int:
    """Those of the last pieces that were asked of far neighbours, and that this one has."""
    offered, mask = download.offers.get(source, 0), 0
    for index, askers in download.requests.items():
        if offered >> index & 1 and all(asker.rtt_s >= NEAR_S for asker in askers):
            mask |= 1 << index
    is_large = download.count > 8 * ENDGAME_PIECES
    return mask if is_large and not download.version.is_provisional else 0
