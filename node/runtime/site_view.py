"""What status says of sites: their names, the bytes between them, and a fleet that is a star."""

from collections.abc import Mapping

from pulsecast.node.net.link import Link
from pulsecast.node.runtime.status import SiteStatus, Status
from pulsecast.protocol.context import NEVER
from pulsecast.protocol.core import Core
from pulsecast.protocol.wire.identity import PeerId
from pulsecast.protocol.wire.messages import Report

REMEDY = (
    "Open the port of a few workers, and give them --announce if it is mapped; "
    "or start a node on a machine that all can reach."
)


class SiteView:
    """One node's count of the bytes that cross its site's link. Use it on the node's loop."""

    def __init__(self, name: str, links: Mapping[PeerId, Link]) -> None:
        self._name, self._links = name, links
        self._bytes_in = self._bytes_out = 0
        self._counted: dict[Link, tuple[int, int, bool]] = {}  # and whether it is to a mate

    def count(self, core: Core) -> None:
        """A link's bytes wait until it has been timed, which is when its site is known."""
        neighbours = core.context.neighbours
        for peer, link in self._links.items():
            if (neighbour := neighbours.get(peer)) and neighbour.rtt_s < NEVER:
                self._counted[link] = *self._counted.get(link, (0, 0))[:2], neighbour.is_mate
        for link, (received, sent, is_mate) in list(self._counted.items()):
            if not is_mate:
                self._bytes_in += link.received.total - received
                self._bytes_out += link.sent.total - sent
            self._counted[link] = link.received.total, link.sent.total, is_mate
            if link.closed:
                del self._counted[link]
        core.reports.site_bytes = self._bytes_in, self._bytes_out

    def describe(self, status: Status, core: Core, reports: list[Report]) -> None:
        """`status.fleet` must still be in the order of `reports`."""
        self.count(core)
        names = {peer[-12:]: link.name for peer, link in self._links.items()}
        names |= {report.peer: report.name for report in reports}
        names[core.context.me[-12:]] = self._name

        def shown(site: str) -> str:
            return "".join(filter(str.isprintable, names.get(site, site)))

        status.site, status.gateway = shown(core.sites.name), core.sites.is_gateway
        status.site_bytes_in, status.site_bytes_out = self._bytes_in, self._bytes_out
        if core.signer is None:
            if core.address_book.is_isolated():
                status.star = f"this worker can reach no member but the publisher. {REMEDY}"
            return
        own = {"bytes_in": self._bytes_in, "bytes_out": self._bytes_out}
        sites = {core.sites.name: SiteStatus(name=status.site, workers=0, behind=0, **own)}
        for report, worker in zip(reports, status.fleet, strict=False):
            if report.site:
                worker.site = shown(report.site)
                empty = SiteStatus(name=worker.site, workers=0, behind=0, bytes_in=0, bytes_out=0)
                site = sites.setdefault(report.site, empty)
                site.workers, site.behind = site.workers + 1, site.behind + worker.is_behind
                site.bytes_in += report.site_bytes[0]
                site.bytes_out += report.site_bytes[1]
        status.sites = sorted(sites.values(), key=lambda site: (-site.workers, site.name))
        isolated = sum(report.is_isolated for report in reports)
        if isolated > 1 and 2 * isolated >= len(reports):
            status.star = (
                f"{isolated} of {len(reports)} workers can reach only the publisher, "
                f"which sends each a whole copy. {REMEDY}"
            )
