"""Collecting workers' timings on the publisher.

Workers report only how long things took, and how long ago. So every instant here is on this
node's own monotonic clock.
"""

import asyncio
import contextlib
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from pulsecast.node.publish.producer import PublishedVersion
from pulsecast.node.publish.timeline import records
from pulsecast.node.publish.timeline.records import WORKER_STAGES, Row, Timeline
from pulsecast.node.runtime.reporter import reason_of
from pulsecast.node.runtime.service import Service
from pulsecast.protocol.history import NO_ORDER
from pulsecast.protocol.wire.messages import Report, Timing
from pulsecast.protocol.wire.records import Order

OPEN_VERSIONS = 32  # that late workers are still added to
WRITE_S = 0.25
REFRESH_S, GIVE_UP_S = 5.0, 600.0  # for a version that some worker has not finished
PRUNE_EVERY = 50  # versions
LAST_REPORTS_S = 0.3  # that a publisher which is closing waits for its workers' timings


@dataclass(eq=False)
class _Open:
    """A version that is still being timed."""

    timeline: Timeline
    order: Order
    signed_at: float
    expected: dict[str, str]  # the name of each worker that then had an engine, working or not
    rows: dict[str, Row] = field(default_factory=dict)
    write_at: float = 0.0

    @property
    def is_finished(self) -> bool:
        return all(map(self.has_finished, self.expected))

    def has_finished(self, peer: str) -> bool:
        return peer in self.rows and self.rows[peer].finished


class TimelineRecorder:
    """Use it on the node's loop."""

    def __init__(self, service: Service, state_dir: Path | None) -> None:
        self._service, self._state_dir = service, state_dir
        self._open: deque[_Open] = deque(maxlen=OPEN_VERSIONS)
        self._left: list[_Open] = []  # no longer open, and not yet written
        self._writing = asyncio.Lock()

    def published(self, version: PublishedVersion, *instants: float) -> None:
        """`instants` are when the hand-over began, when it ended, and when encoding began."""
        core, now, order = self._service.core, time.monotonic(), (version.epoch, version.sequence)
        is_new = core and core.history.own and not (self._open and self._open[-1].order == order)
        if not (core and is_new and self._state_dir):
            return
        core.reports.on_timings = self._heard
        spans = zip(records.TRAINER_STAGES, instants, (*instants[1:], now), strict=True)
        timeline = Timeline(
            step=version.step,
            hash=version.hash,
            epoch=version.epoch,
            sequence=version.sequence,
            published_at=round(time.time(), 3),
            patch_bytes=version.patch_bytes,
            trainer={stage: round(end - start, 6) for stage, start, end in spans},
        )
        for stage, spent_s in timeline.trainer.items():
            self._service.reporter.timed(stage, spent_s)
        known = *core.reports.live(now), *(report for report, _ in core.reports.lost(now))
        serving = (r for r in known if (r.serving or r.has_failed) and not r.is_selective)
        self._left += [self._open[0]] if len(self._open) == OPEN_VERSIONS else []
        self._open.append(_Open(timeline, order, now, {r.peer: r.name for r in serving}))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(WRITE_S)
            await self._write()

    async def finish(self) -> None:
        if self._open:
            await self._service.until(lambda: self._open[-1].is_finished, LAST_REPORTS_S)
        await self._write()

    def _heard(self, report: Report, made_at: float) -> None:
        peer = report.peer
        for version in self._open:
            # A version that was skipped is over for a worker once it serves a later one.
            timing = next((t for t in report.timings if t.order >= version.order), None)
            is_own = timing is not None and timing.order == version.order
            if not (is_own or (peer in version.expected and not version.has_finished(peer))):
                continue
            before = version.rows.get(peer)
            if timing and not (before and before.finished and _adds_nothing(timing, before)):
                version.rows[peer] = _row(report.name, timing, made_at - version.signed_at, before)
                self._count(version, version.rows[peer], before)
            elif not before and (report.has_left or (report.serving or NO_ORDER) >= version.order):
                del version.expected[peer]  # it has left or restarted, or its reports were lost
            else:
                continue
            version.write_at = 0.0

    def _count(self, version: _Open, row: Row, before: Row | None) -> None:
        """Each stage goes into the histograms once, when the worker has finished."""
        counted = before.stages if before and before.finished else {}
        total = {"total": sum(version.timeline.trainer.values()) + sum(row.stages.values())}
        for stage, spent_s in (row.stages | ({} if counted else total)).items():
            if row.finished and stage not in counted:
                self._service.reporter.timed(stage, spent_s)

    async def _write(self) -> None:
        async with self._writing:
            now, left, self._left = time.monotonic(), self._left, []
            for version in [v for v in (*left, *self._open) if v.write_at <= now]:
                is_over = version.is_finished or now > version.signed_at + GIVE_UP_S
                version.write_at = float("inf") if is_over else now + REFRESH_S
                assert self._state_dir
                await asyncio.to_thread(_store, self._state_dir, *self._so_far(version, now))

    def _so_far(self, version: _Open, now: float) -> tuple[Timeline, list[Row]]:
        assert self._service.core
        rows, reports = [], self._service.core.reports
        reasons = {report.peer: reason_of(report) for report in reports.live(now)}
        reasons |= {report.peer: "lost" for report, _ in reports.lost(now)}
        for peer, name in version.expected.items():
            row = version.rows.get(peer) or Row(name, {"delivery": now - version.signed_at}, False)
            rows.append(row if row.finished else row._replace(reason=reasons.get(peer)))
        later = [row for peer, row in version.rows.items() if peer not in version.expected]
        facts = {
            "joining": not version.expected,
            "joined_later": len(later) * bool(version.expected),
        }
        timeline = msgspec.structs.replace(version.timeline, **facts)
        return timeline, rows if version.expected else later


def _adds_nothing(timing: Timing, row: Row) -> bool:
    return timing.verification is None or "verification" in row.stages


def _row(name: str, timing: Timing, since_signing_s: float, before: Row | None) -> Row:
    """The first word of a delivery stands, since later ones only repeat it."""
    ago_s = timing.downloaded_ago / 1e6
    stages = {"delivery": before.stages["delivery"] if before else max(since_signing_s - ago_s, 0)}
    spent = timing.applying, timing.waiting, timing.pause, timing.verification
    for stage, microseconds in zip(WORKER_STAGES[1:], spent, strict=True):
        if microseconds is not None:
            stages[stage] = microseconds / 1e6
        elif stage != "verification":
            stages[stage] = max(since_signing_s - sum(stages.values()), 0)
            return Row(name, stages, False)
    return Row(name, stages, True)


def _store(state_dir: Path, timeline: Timeline, rows: list[Row]) -> None:
    with contextlib.suppress(OSError):  # a full disk has louder symptoms
        records.write(state_dir, records.with_rows(timeline, rows))
        if timeline.sequence % PRUNE_EVERY == 0:
            records.prune(state_dir)
