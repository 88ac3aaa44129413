"""Keeping a node's status file, peer list and log up to date."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence

import msgspec
from cachetools import TTLCache

from pulsecast.codec.text import printable
from pulsecast.codec.units import human_bytes
from pulsecast.node import journal
from pulsecast.node.net.switchboard import Port
from pulsecast.node.options import Options
from pulsecast.node.runtime.disk import DiskQueue
from pulsecast.node.runtime.endpoint import Endpoint
from pulsecast.node.runtime.histograms import Histogram
from pulsecast.node.runtime.role import Mirror
from pulsecast.node.runtime.site_view import SiteView
from pulsecast.node.runtime.status import (
    NAMED_SLACK,
    EngineStatus,
    MirrorStatus,
    NeighbourStatus,
    Progress,
    Status,
    WorkerStatus,
    write_status,
)
from pulsecast.node.store.local import LocalVersion
from pulsecast.node.store.store import Store
from pulsecast.protocol import RELEASE
from pulsecast.protocol.actions import Apply
from pulsecast.protocol.context import NEVER
from pulsecast.protocol.core import Core
from pulsecast.protocol.events import Serving
from pulsecast.protocol.history import NO_ORDER
from pulsecast.protocol.wire.grants import DEFAULT
from pulsecast.protocol.wire.messages import Contact, Report
from pulsecast.protocol.wire.records import Order, Version, versions_between

REPORT_S = 0.5  # often enough for `status --watch` to look live
IDLE_REPORT_S = 2.0  # when nothing has changed, only to show that the node is alive
RIDERS_REPORT_S = 4.0  # for a further model that is at rest; each version is written at once
REPEAT_S = 60.0  # an error that persists is logged this often
MAX_ERRORS = 16  # that are remembered until they are over
ALONE = (
    "no member of the swarm is linked to this trainer; if workers are running, give it one's "
    "invite as --bootstrap"
)

log = logging.getLogger("pulsecast")


class StatusReporter:
    """A node's counters and errors, and the files that show them. Use it on the node's loop."""

    def __init__(
        self,
        options: Options,
        endpoint: Endpoint,
        store: Store,
        transport: Port,
        core: Callable[[], Core | None],
        mirror: Callable[[], Mirror | None],
    ) -> None:
        """The last two give nothing until the publisher is known."""
        self._core, self._mirror = core, mirror
        self.serving: Version | None = None
        self.is_verified = False
        self.engines: list[EngineStatus] = []
        self.stages, self.pauses = dict[str, Histogram](), Histogram()
        self.is_running, self.is_riding = True, options.is_riding
        self._model, name = endpoint.state.facts.model * options.has_model, options.name
        self._every = options.every
        self._name, self._endpoint, self._store, self._transport = name, endpoint, store, transport
        self._errors = dict[str, Callable[[], object]]()
        self._alarm: str | None = None
        self._logged = TTLCache[str, None](64, REPEAT_S)
        self._patches = self._snapshots = self._full_sync_bytes = 0
        self._was_stale = False
        self._newest: Version | None = None
        self._timed: Version | None = None  # whose pause has been counted
        self._writer = DiskQueue("pulsecast-status", endpoint.state.path is not None)
        self._latest: Status | None = None
        self._contacts: list[Contact] = []
        self._sites = SiteView(name, transport.links)

    @property
    def core(self) -> Core | None:
        return self._core()

    @property
    def mirror(self) -> Mirror | None:
        return self._mirror()

    @property
    def last_error(self) -> str | None:
        """The latest of those that are not over."""
        self._errors = {text: over for text, over in self._errors.items() if not over()}
        return next(reversed(self._errors), None)

    def error(self, text: str, is_over: Callable[[], object] | None = None) -> None:
        """By default it is over once another version has been applied, or this one repaired."""
        self._log(logging.WARNING, text)
        self.note(text, is_over)

    def note(self, text: str, is_over: Callable[[], object] | None = None) -> None:
        """`error`, without a line in the log."""
        text, count = printable(text), self._store.commits
        earlier = [pair for pair in self._errors.items() if pair[0] != text][-MAX_ERRORS:]
        self._errors = {**dict(earlier), text: is_over or (lambda: self._store.commits > count)}

    def alarm(self, text: str) -> None:
        self._log(logging.ERROR, text)
        self._alarm = text

    def _log(self, level: int, text: str) -> None:
        if text not in self._logged:
            self._logged[text] = None
            log.log(level, "%s", text)

    def served(self, serving: Serving, engines: Sequence[EngineStatus]) -> None:
        if serving.version and serving.version is not self._timed:
            self._timed, self.pauses = serving.version, self.pauses.plus(serving.spent.pause_s)
        self.serving, self.is_verified = serving.version, serving.is_verified
        self.engines = list(engines)
        self.save(with_peers=False)

    def timed(self, stage: str, seconds: float) -> None:
        self.stages[stage] = self.stages.get(stage, Histogram()).plus(seconds)

    def applied(self, local: LocalVersion, action: Apply) -> None:
        manifest, count = local.version.manifest, len(action.chain)
        self._patches += count
        self._snapshots += action.anchor is not None
        part = self.core.reports.part if self.core else None
        self._full_sync_bytes += part[0] if part else manifest.model_bytes
        patch_bytes = sum(version.manifest.patch_bytes for version in action.chain)
        size = human_bytes(patch_bytes)
        ways = ["a snapshot" + (f" of its part ({human_bytes(part[0])})" if part else "")] * bool(
            action.anchor
        )
        size += " for the whole model" * bool(part)
        ways += [f"{count} patch{'es' if count > 1 else ''} ({size})"] if count else []
        if self._endpoint.state.facts.role == "worker" or action.anchor:
            step, name = manifest.step, manifest.result.hex()
            text = f"step {step} is current: {name[:12]}, by {' and '.join(ways)}"
            journal.record(
                "applied", text, self._model, step=step, hash=name, patch_bytes=patch_bytes
            )
        self.save(with_peers=False)

    def look_at_history(self) -> None:
        """`pulsecast wait` must learn at once that the run has gone back."""
        history, local = self.core and self.core.history, self._store.applied
        if history and history.newest is not self._newest:
            self._newest = history.newest
            if local and history.is_abandoned(local.version):
                self.save(with_peers=False)

    async def run(self) -> None:
        saved_at, seen, doubt = -NEVER, None, ""
        idle_s = IDLE_REPORT_S * (NAMED_SLACK if self.is_riding and self._model != DEFAULT else 1)
        while True:
            core, transport = self.core, self._transport
            if core:
                self._sites.count(core)
                core.reports.trouble = self.last_error or self._lack(core) or ""
            before, doubt = doubt, self._doubt(core)
            if doubt and doubt == before:  # grants and links take a moment to come
                self._log(logging.WARNING, doubt)
            state = (
                list(transport.links),
                self.last_error,
                self._alarm,
                self.mirror and self.mirror.entries[-1:],
                core and (core.history.newest, core.follower.damaged),
                core and core.reports.live(core.context.now),
            )
            busy = transport.download.rate + transport.upload.rate > 2000
            if self.is_riding:  # the traffic is mostly that of other models
                busy = core is not None and core.follower.has_work
            if busy or state != seen or time.monotonic() - saved_at > idle_s:
                self.save()
                saved_at, seen = time.monotonic(), state
            if (
                core
                and core.signer is None
                and core.history.head
                and core.history.is_stale != self._was_stale
            ):
                self._was_stale = core.history.is_stale
                if core.history.is_stale:
                    log.warning("stale: the publisher has not been heard from; still serving")
                else:
                    log.info("the publisher is back")
            await asyncio.sleep(RIDERS_REPORT_S if self.is_riding and not busy else REPORT_S)

    def _doubt(self, core: Core | None) -> str:
        """What is likely to be the user's mistake, though the node can only go on waiting."""
        if self._transport.members:
            return self._lack(core) or ""
        is_granted = core and core.signer and core.history.own and core.context.grant.serial
        return ALONE if is_granted else ""

    def _lack(self, core: Core | None) -> str | None:
        """What is missing that no error names."""
        if core is None:
            known = ", ".join(grant.model for grant in self._endpoint.book.grants if grant.key)
            text = f"no trainer has been granted {self._model!r}; those known: {known or 'none'}"
            return text if self._model not in ("", DEFAULT) else None
        return None if core.context.grant.key else "the model's grant has been withdrawn"

    def save(self, with_peers: bool = True) -> None:
        """Have the status written soon. If the disk is slow, only the latest is."""
        state, core = self._endpoint.state, self.core
        if (folder := state.path) is None or not (self._model or state.facts.role == "worker"):
            return
        if with_peers and core:
            self._contacts = core.address_book.remembered()
        latest = self._latest = self.status()
        contacts = self._contacts

        def write() -> None:
            if latest is self._latest:
                with contextlib.suppress(OSError):  # readers see that the file has grown old
                    write_status(folder, latest)
                    if contacts:
                        state.write("peers.json", msgspec.json.encode(contacts), sync=False)

        self._writer.submit(write)

    async def stop(self) -> None:
        self.save(with_peers=False)
        await self._writer.stop()

    def status(self) -> Status:
        endpoint, transport, local = self._endpoint, self._transport, self._store.applied
        status = Status(
            role=endpoint.state.facts.role,
            running=self.is_running,
            release=RELEASE,
            name=self._name,
            model=self._model,
            peer_id=endpoint.credentials.me,
            publisher=endpoint.credentials.publisher,
            addresses=[f"{a}/p2p/{endpoint.credentials.me}" for a in endpoint.addresses],
            peers=len(transport.links) if self.core else transport.members,
            bytes_sent=transport.upload.total,
            bytes_received=transport.download.total,
            bytes_saved=max(self._full_sync_bytes - transport.download.total, 0),
            patches_applied=self._patches,
            snapshots_applied=self._snapshots,
            last_error=self.last_error or self._lack(self.core),
            alarm=self._alarm,
            engines=self.engines,
            only=self._store.part.shown if self._store.part else [],
            rollback_held=endpoint.state.facts.is_held,
        )
        if local:
            manifest = local.version.manifest
            status.step, status.hash = manifest.step, manifest.result.hex()
            status.model_bytes, status.patch_bytes = manifest.model_bytes, manifest.patch_bytes
            status.owed_weights = manifest.owed
        status.damaged = bool(self.core and self.core.follower.damaged)
        if self.serving:
            served = self.serving.manifest
            status.served_step, status.served_hash = served.step, served.result.hex()
            status.verified_step = served.step if self.is_verified else None
        if self.core:
            self._add_swarm(status, self.core, local)
        return status

    def _add_swarm(self, status: Status, core: Core, local: LocalVersion | None) -> None:
        history, reports = core.history, core.reports.live(core.context.now)
        if history.newest:
            status.newest_step = history.newest.manifest.step
            newest = history.newest.order
            if newest < history.floor:
                text = f"the newest that its peers have, step {status.newest_step}, is older"
                status.last_error = status.last_error or f"{text} than a version that it has had"
            status.lag = history.lag_of(local.version) if local else 1
            status.fleet = [_worker(report, newest) for report in reports]
            lost = sorted(core.reports.lost(core.context.now), key=lambda pair: pair[1])
            status.lost = [_worker(report, newest, round(ago_s)) for report, ago_s in lost]
        status.part_bytes = core.reports.part[0] if core.reports.part else None
        status.pin, status.every = core.context.settings.pin, self._every
        if mirror := self.mirror:
            last = mirror.entries[-1] if mirror.entries else None
            orders = (
                last.order if last else NO_ORDER,
                history.newest.order if history.newest else NO_ORDER,
            )
            status.mirror = MirrorStatus(
                url=mirror.shown,
                step=last.step if last else None,
                lag=versions_between(*orders),
                error=mirror.error,
            )
        self._sites.describe(status, core, reports)
        status.fleet.sort(key=lambda w: (w.idle, w.lag is not None, -(w.lag or 0), w.name))
        status.abandoned = local is not None and history.is_abandoned(local.version)
        status.stale = core.history.is_stale and core.signer is None
        if history.signed_at > core.context.now - 1e8:
            status.heartbeat_age_s = round(asyncio.get_running_loop().time() - history.signed_at, 1)
        if core.scheduler.downloads:
            download = max(core.scheduler.downloads, key=lambda download: download.is_blocks)
            manifest = download.version.manifest
            total = manifest.model_bytes if download.is_blocks else manifest.patch_bytes
            wanted = download.full & download.wanted
            status.download = Progress(
                kind="snapshot" if download.is_blocks else "patch",
                step=manifest.step,
                done_bytes=total * (download.have & wanted).bit_count() // max(download.count, 1),
                total_bytes=total * wanted.bit_count() // max(download.count, 1),
            )
        for peer, link in self._transport.links.items():
            neighbour = core.context.neighbours.get(peer)
            version = history.versions.get(neighbour.applied or b"") if neighbour else None
            rtt_s = neighbour.rtt_s if neighbour else NEVER
            status.neighbours.append(
                NeighbourStatus(
                    name=link.name,
                    peer_id=peer,
                    lane=link.carriers[0].lane,
                    connections=len(link.carriers),
                    rtt_ms=None if rtt_s == NEVER else round(rtt_s * 1000, 1),
                    step=version.manifest.step if version else None,
                    send_rate=round(link.sent.rate),
                    receive_rate=round(link.received.rate),
                    same_site=bool(neighbour and neighbour.is_mate),
                )
            )


def _worker(report: Report, newest: Order, silent_s: float | None = None) -> WorkerStatus:
    lag = versions_between(report.serving, newest) if report.serving else None
    return WorkerStatus(
        name=report.name,
        id=report.peer,
        step=report.step,
        lag=0 if report.is_selective else lag,
        held=report.is_selective,
        verified=report.is_verified,
        part_bytes=report.part[0] if report.part else None,
        idle=report.is_idle,
        reason=reason_of(report),
        silent_s=silent_s,
    )


def reason_of(report: Report) -> str | None:
    if report.trouble:
        return printable(report.trouble)
    if report.is_idle:
        return "it has the weights, and no engine takes them"
    return None if report.serving else "it has no version yet"
