"""Timelines as rows of text, for the terminal and for the report."""

import textwrap
import time
from collections.abc import Sequence

import msgspec

from pulsecast.cli.render.tables import table
from pulsecast.codec.units import human_bytes
from pulsecast.node.publish.timeline.records import (
    TRAINER_STAGES,
    WORKER_STAGES,
    SlowWorker,
    Timeline,
)

NOTHING = "Nothing has been published yet."
LEGEND = """Workers' stages are medians; p50, p99 and last run from the hand-over until served.
The slowest worker is named with the stage in which it lost most to the median."""
Rows = list[tuple[str, ...]]


def seconds(value: float | None) -> str:
    if value is None:
        return "-"
    if value < 0.9995:
        return f"{1000 * value:.{int(value < 0.00995)}f} ms"
    return f"{value:.{2 if value < 10 else 1}f} s"


def overview(timelines: Sequence[Timeline]) -> str:
    if not timelines:
        return NOTHING
    rows: Rows = [("step", "at", "workers", *TRAINER_STAGES, *WORKER_STAGES)]
    rows[0] += ("p50", "p99", "last", "slowest")
    for each in timelines:
        spreads = [each.fleet.get(stage) for stage in WORKER_STAGES]
        total = each.fleet.get("total")
        times = [*map(each.trainer.get, TRAINER_STAGES), *(s.p50 if s else None for s in spreads)]
        times += [total.p50, total.p99, total.max] if total else [None] * 3
        rows.append((str(each.step), clock(each), count(each), *map(seconds, times), culprit(each)))
    return f"{table(rows)}\n\n{LEGEND}"


def clock(timeline: Timeline) -> str:
    return time.strftime("%H:%M:%S", time.localtime(timeline.published_at))


def count(timeline: Timeline) -> str:
    return f"{timeline.workers}{' joining' * (timeline.joining and timeline.workers > 0)}"


def in_full(timeline: Timeline) -> str:
    parts = [heading(timeline), table(stage_rows(timeline))]
    return "\n\n".join([*parts, table(worker_rows(timeline))] if timeline.slowest else parts)


def heading(timeline: Timeline) -> str:
    size = f"a patch of {human_bytes(timeline.patch_bytes)}" if timeline.patch_bytes else "no patch"
    text = f"step {timeline.step} at {clock(timeline)}, {timeline.hash[:12]}: {size}; "
    text += f"{count(timeline)} worker"
    counts = {
        "unfinished": timeline.unfinished,
        "more that joined later": timeline.joined_later,
    }
    notes = [f", {count} {what}" for what, count in counts.items() if count]
    return "".join([text, "s" * (timeline.workers != 1), *notes])


def culprit(timeline: Timeline) -> str:
    return f"{timeline.slowest[0].name} ({_stage(timeline.slowest[0])})" if timeline.slowest else ""


def stage_rows(timeline: Timeline) -> Rows:
    rows: Rows = [("stage", "p50", "p90", "p99", "max")]
    rows += [(stage, seconds(spent), "", "", "") for stage, spent in timeline.trainer.items()]
    for stage, spread in timeline.fleet.items():
        rows.append((stage, *map(seconds, msgspec.structs.astuple(spread))))
    return rows


def worker_rows(timeline: Timeline) -> Rows:
    rows: Rows = [("slowest", "total", "its stage", *WORKER_STAGES)]
    for worker in timeline.slowest:
        times = (seconds(worker.stages.get(stage)) for stage in WORKER_STAGES)
        rows.append((worker.name, seconds(worker.total), _stage(worker), *times))
    return rows


def _stage(worker: SlowWorker) -> str:
    stage = worker.stage if worker.finished else f"unfinished: {worker.stage}"
    return f"{stage}; {textwrap.shorten(worker.reason, 100)}" if worker.reason else stage
