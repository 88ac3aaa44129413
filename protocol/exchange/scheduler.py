"""Which neighbour is asked for which piece or block.

One rarest-first pull scheduler serves patches and snapshots alike. Each neighbour has a small
window of requests, which grows while its answers come promptly and shrinks when they queue, so
that no unit waits long behind a busy peer. A unit that is late all the same is asked of another.
"""

from dataclasses import dataclass, field

from pulsecast.protocol import masks
from pulsecast.protocol.context import ALL, NEVER, Context, Neighbour
from pulsecast.protocol.exchange.claims import LOOK_S
from pulsecast.protocol.exchange.download import Download
from pulsecast.protocol.exchange.mirroring import WINDOWS
from pulsecast.protocol.exchange.sources import NEAR_S, Sources
from pulsecast.protocol.wire.messages import MAX_INDICES, Cancel, Claim, Want, WantBlock

STALL_PIECES = 32  # a download has stalled if none came in the time that this many took
MIN_PIECES_ASKED = 4  # of all neighbours together
BLOCK_QUEUE_S = 0.5  # as `Settings.queue_s`, for blocks, which are far larger than pieces
MAX_BLOCK_WINDOW = 8  # 32 MiB on its way from one neighbour
FIRST_LATENESS_S = (2.0, 60.0)  # for pieces and for blocks, until some have been timed
MIN_LATENESS_S = (0.15, 2.0)


@dataclass(slots=True)
class _Requests:
    """This node's requests to one source. The lists are indexed by whether they are for blocks."""

    asked: list[int] = field(default_factory=lambda: [0, 0])
    window: list[float] = field(default_factory=lambda: [2.0, 1.0])
    resting_until: float = 0.0
    strikes: int = 0


class Scheduler:
    """The part of the core that has requests outstanding, and knows who has what."""

    def __init__(self, context: Context, sources: Sources) -> None:
        self.context, self._sources, self.claims = context, sources, sources.claims
        self.downloads: list[Download] = []  # the most urgent first
        self.deadline = NEVER
        self._latency_s: list[float | None] = [None, None]
        self._spread_s, self._requests = [0.0, 0.0], context.table(_Requests)

    def set_downloads(self, downloads: list[Download]) -> None:
        for download in self.downloads:
            if download not in downloads:
                for index in list(download.requests):
                    self._withdraw(download, index)
                download.offers, download.tally = {}, masks.Tally()
        self.downloads = downloads

    def offer(self, download: Download, neighbour: Neighbour, mask: int) -> None:
        """Record all that `neighbour` now has of `download`."""
        before, mask = download.offers.get(neighbour, 0), mask & download.full
        download.offers[neighbour] = mask
        now = self.context.now
        download.started_at = min(download.started_at, now)
        if neighbour.is_origin and mask and download.overdue_at == NEVER:
            seeding_s = now - download.started_at
            download.overdue_at = now + max(seeding_s, self.context.settings.origin_wait_s)
        if neighbour.is_mirror:
            return
        is_awaited = download.wanted != ALL or neighbour.part != ALL
        if is_awaited and mask & ~before and not download.is_blocks:
            # Among parts, a node may get nothing for long while others' pieces are on their way.
            download.active_at = now
            download.inflow.moved_at = now if neighbour.is_mate else download.inflow.moved_at
        if not neighbour.is_origin:
            download.tally.add(mask & ~before)
            if neighbour.rtt_s < NEAR_S:
                download.nearby = download.nearby & ~before | mask
            if before & ~mask:
                download.tally.remove(before & ~mask)
        if neighbour.is_mate:
            download.inflow.inside |= mask
            if before & ~mask:
                self.claims.offers_changed(download)
        elif mask and self.deadline > now + 2 * LOOK_S[download.is_blocks]:
            self.deadline = min(self.deadline, self.claims.tick(download))

    def left(self, neighbour: Neighbour) -> None:
        for download in self.downloads:
            self.offer(download, neighbour, 0)
            del download.offers[neighbour]
            self.claims.left(download, neighbour)
            for index in [i for i, askers in download.requests.items() if neighbour in askers]:
                self._release(download, index, neighbour)
        self.fill_all()

    def arrived(self, download: Download, index: int, neighbour: Neighbour) -> None:
        """A unit has come, asked for or not, and need not be asked for again."""
        context, kind = self.context, download.is_blocks
        download.active_at = neighbour.delivered_at = context.now
        self._requests[neighbour].strikes = 0
        self.claims.arrived(download)
        asked_at = download.requests.get(index, {}).pop(neighbour, None)
        if asked_at is not None and not neighbour.is_mirror:
            self._learn(neighbour, kind, context.now - asked_at)
            if not neighbour.is_mate:
                self._sources.delivered(download, context.now - asked_at)
        self._requests[neighbour].asked[kind] -= (
            asked_at is not None
        )  # only now: a window grows if it was full
        freed = self._withdraw(download, index)
        download.taken |= 1 << index
        for other in freed:
            self.fill(other)

    def expect(self, download: Download, indices: list[int], sender: Neighbour) -> None:
        """These are being sent unasked from outside the site. They count as asked for."""
        indices = [i for i in indices if i < download.count and not download.have >> i & 1]
        for index in indices:
            askers = download.requests.setdefault(index, {})
            self._requests[sender].asked[False] += sender not in askers
            askers.setdefault(sender, self.context.now)
            download.taken |= 1 << index
        self.claims.claim(download, indices)
        self.deadline = min(self.deadline, self.claims.tick(download))

    def refused(self, download: Download, index: int, neighbour: Neighbour) -> None:
        if neighbour not in download.requests.get(index, ()):
            return
        self._release(download, index, neighbour)
        # A patch is pruned whole; a block may be the only one that a peer has lost.
        kept = download.offers.get(neighbour, 0) & ~(1 << index) if download.is_blocks else 0
        self.offer(download, neighbour, kept)
        self.rest(neighbour)
        self.fill_all()

    def declined(self, download: Download, index: int, neighbour: Neighbour) -> None:
        """It could answer, but not in the way that was wanted."""
        if neighbour in download.requests.get(index, ()):
            self._release(download, index, neighbour)

    def on_claim(self, neighbour: Neighbour, message: Claim) -> None:
        for download in self.downloads:
            # Mates at different anchors still trade blocks, which keep their places.
            is_it = message.block or download.version.id == message.version
            if is_it and download.is_blocks == message.block:
                self.claims.on_claim(download, neighbour, message)

    def fill_all(self, may_steal: bool = False) -> None:
        if self.downloads:
            for neighbour in sorted(self.context.sources, key=lambda n: n.rtt_s):
                self.fill(neighbour, may_steal)

    def fill(self, neighbour: Neighbour, may_steal: bool = False) -> None:
        requests = self._requests[neighbour]
        if requests.resting_until > self.context.now:
            return
        for download in self.downloads:
            kind = download.is_blocks
            room = int(requests.window[kind]) - requests.asked[kind]
            if neighbour.is_mirror:  # pieces are asked for in long runs, as its files hold them
                room = WINDOWS[kind] - requests.asked[kind]
                room = room if kind else MAX_INDICES * (room >= MAX_INDICES)
            if room <= 0 or download.on_hold:
                continue
            lateness_s = self._lateness_s(False) if neighbour.is_origin else 0.0
            if wanted := self._sources.wanted(download, neighbour, lateness_s, may_steal):
                if not (neighbour.is_mate or neighbour.is_mirror):
                    room = min(room, self._sources.room_outside(download) - self._flying(kind))
                self._ask(download, neighbour, wanted, room)

    def tick(self) -> None:
        """Give up on silent neighbours, and open late units to others."""
        context, settings = self.context, self.context.settings
        self.deadline = NEVER
        for download in self.downloads:
            lateness_s = self._lateness_s(download.is_blocks)
            self.deadline = min(self.deadline, self.claims.tick(download))
            for index, askers in list(download.requests.items()):
                for neighbour, asked_at in list(askers.items()):
                    quiet_s = context.now - max(asked_at, neighbour.delivered_at)
                    if quiet_s > max(settings.request_timeout_s, min(lateness_s, 30.0)):
                        context.send(
                            neighbour, Cancel(download.version.id, index, download.is_blocks)
                        )
                        self._release(download, index, neighbour)
                        self.rest(neighbour)
                if askers and context.now - max(askers.values()) > lateness_s * len(askers):
                    download.taken &= ~(1 << index)
            if download.version.is_provisional:  # a lull may only be the encoder's
                download.active_at = context.now
            idle_s = context.now - download.active_at
            download.may_ask_origin |= idle_s > max(settings.origin_wait_s, lateness_s / 2)
            if download.requests:
                self.deadline = min(self.deadline, context.now + lateness_s / 3)
            if download.overdue_at > context.now:
                self.deadline = min(self.deadline, download.overdue_at)
            else:
                pace_s = (download.active_at - download.started_at) / (
                    download.have.bit_count() + 1
                )
                download.is_stalled |= idle_s > max(STALL_PIECES * pace_s, MIN_LATENESS_S[0])
        self.fill_all(may_steal=True)

    def _flying(self, kind: bool) -> int:
        """The requests of this kind to other sites."""
        pairs = self._requests.items()
        return sum(each.asked[kind] for n, each in pairs if not (n.is_mate or n.is_mirror))

    def _ask(self, download: Download, neighbour: Neighbour, wanted: int, room: int) -> None:
        context = self.context
        indices: list[int] = []
        while wanted and len(indices) < room:
            choice = wanted & -wanted if neighbour.is_mirror else download.tally.rarest(wanted)
            index = masks.pick(choice, context.rng)
            wanted ^= 1 << index
            askers = download.requests.setdefault(index, {})
            if neighbour not in askers:
                askers[neighbour] = context.now
                download.taken |= 1 << index
                indices.append(index)
        if not indices:
            return
        self._requests[neighbour].asked[download.is_blocks] += len(indices)
        if self.deadline == NEVER:
            self.deadline = context.now + self._lateness_s(download.is_blocks) / 3
        if not neighbour.is_mate:
            self.claims.claim(download, indices)
        version = download.version
        if download.hashes is None:
            context.send(neighbour, Want(version.id, indices))
            return
        for index in indices:
            subject = version.id, index, download.hashes[index], version.manifest.layout
            base = download.bases.get(index)
            how = download.is_exact, base, bool(base) and download.needs_base(neighbour)
            context.send(neighbour, WantBlock(*subject, *how, download.base_of))

    def _learn(self, neighbour: Neighbour, kind: bool, latency_s: float) -> None:
        settings = self.context.settings
        mean = self._latency_s[kind]
        if mean is None:
            self._latency_s[kind], self._spread_s[kind] = latency_s, latency_s / 2
        else:
            self._latency_s[kind] = mean + (latency_s - mean) / 16
            self._spread_s[kind] += (abs(latency_s - mean) - self._spread_s[kind]) / 16
        rtt_s = min(neighbour.rtt_s, latency_s)
        queue_s = BLOCK_QUEUE_S if kind else settings.queue_s
        window = self._requests[neighbour].window[kind]
        if latency_s > 1.25 * rtt_s + queue_s:
            least = 1.0 + (kind and latency_s < 4 * queue_s)
            if not kind:  # a node with few sources would leave them idle for each round trip
                least = max(least, MIN_PIECES_ASKED // len(self.context.neighbours))
                least = max(least, 2 * self._sources.keeps_busy(neighbour))
            self._requests[neighbour].window[kind] = max(window - 0.5, least)
        elif self._requests[neighbour].asked[kind] >= int(window):
            most = MAX_BLOCK_WINDOW if kind else settings.max_window
            self._requests[neighbour].window[kind] = min(window + 1, most)

    def _lateness_s(self, kind: bool) -> float:
        mean = self._latency_s[kind]
        if mean is None:
            return FIRST_LATENESS_S[kind]
        return max((3 if kind else 1.5) * mean + 4 * self._spread_s[kind], MIN_LATENESS_S[kind])

    def _withdraw(self, download: Download, index: int) -> list[Neighbour]:
        askers = download.requests.pop(index, {})
        if askers:
            download.taken &= ~(1 << index)
        for neighbour, asked_at in askers.items():
            self._requests[neighbour].asked[download.is_blocks] -= 1
            self.context.send(neighbour, Cancel(download.version.id, index, download.is_blocks))
            waited_s = self.context.now - asked_at
            if neighbour.delivered_at < asked_at and waited_s > self._lateness_s(
                download.is_blocks
            ):
                self.rest(neighbour)
        return list(askers)

    def _release(self, download: Download, index: int, neighbour: Neighbour) -> None:
        del download.requests[index][neighbour]
        self._requests[neighbour].asked[download.is_blocks] -= 1
        if not download.requests[index]:
            del download.requests[index]
            download.taken &= ~(1 << index)
            if not neighbour.is_mate:
                download.inflow.release(index)

    def rest(self, neighbour: Neighbour) -> None:
        """Rest a neighbour that did not deliver. It may just be slow, so it is never banned."""
        now, requests = self.context.now, self._requests[neighbour]
        if requests.resting_until <= now:
            requests.strikes = min(requests.strikes + 1, 8)
            requests.resting_until = now + min(0.25 * 2**requests.strikes, 16.0)
            requests.window = [1.0, 1.0]
