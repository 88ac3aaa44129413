"""A version's timeline, as it is kept in the publisher's state folder. Times are in seconds."""

import contextlib
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from pulsecast.codec.errors import MALFORMED
from pulsecast.codec.files import durable
from pulsecast.codec.files.reading import read_whole

FOLDER = "timeline"
KEPT = 2000  # versions, at about 3 kB each
NAMED = 5  # of the slowest workers
MAX_RECORD_BYTES = 1 << 20
TRAINER_STAGES = ("hand-over", "queued", "encoding")
WORKER_STAGES = ("delivery", "applying", "waiting", "pause", "verification")
_FILE = re.compile(r"(\d+)\.(\d+)\.json")


class Spread(msgspec.Struct):
    """Percentiles over the workers, by nearest rank."""

    p50: float
    p90: float
    p99: float
    max: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        ranked = sorted(values)
        ranks = (math.ceil(share * len(ranked) - 1e-9) for share in (0.5, 0.9, 0.99, 1))
        return cls(*(round(ranked[rank - 1], 6) for rank in ranks))


class SlowWorker(msgspec.Struct, kw_only=True):
    """One of those that took longest."""

    name: str
    total: float  # from the start of the hand-over; so far, unless it has finished
    stage: str  # in which it is stuck, or lost the most against the median
    finished: bool
    stages: dict[str, float]
    reason: str | None = None  # for which it has not finished, if it has given one


class Timeline(msgspec.Struct, kw_only=True):
    """One version; these are the fields of `pulsecast timeline --json`."""

    step: int
    hash: str
    epoch: int
    sequence: int
    published_at: float  # Unix time, on the publisher
    patch_bytes: int
    trainer: dict[str, float]
    fleet: dict[str, Spread] = {}  # each stage that some worker has, and `total`
    workers: int = 0  # that the figures cover
    unfinished: int = 0  # of those
    joining: bool = False  # nobody was serving at its signing, so they include their own start
    joined_later: int = 0  # others again, unless there was nobody before them
    slowest: list[SlowWorker] = []


class Row(NamedTuple):
    """One worker's stages so far. Unless it has finished, the last of them is not over."""

    name: str
    stages: dict[str, float]
    finished: bool
    reason: str | None = None


def with_rows(timeline: Timeline, rows: Sequence[Row]) -> Timeline:
    if not rows:
        return timeline
    start = sum(timeline.trainer.values())
    columns = {s: [row.stages[s] for row in rows if s in row.stages] for s in WORKER_STAGES}
    columns["total"] = [start + sum(row.stages.values()) for row in rows]
    fleet = {stage: Spread.of(values) for stage, values in columns.items() if values}

    def slow(row: Row) -> SlowWorker:
        stages = {stage: round(seconds, 6) for stage, seconds in row.stages.items()}
        worst = max(stages, key=lambda s: (max(stages[s] - fleet[s].p50, 0), stages[s]))
        return SlowWorker(
            name="".join(filter(str.isprintable, row.name))[:100],
            total=round(start + sum(row.stages.values()), 6),
            stage=worst if row.finished else [*stages][-1],
            finished=row.finished,
            stages=stages,
            reason=row.reason,
        )

    ranked = sorted(rows, key=lambda row: (row.finished, -sum(row.stages.values()), row.name))
    unfinished, slowest = sum(not row.finished for row in rows), [*map(slow, ranked[:NAMED])]
    return msgspec.structs.replace(
        timeline, fleet=fleet, workers=len(rows), unfinished=unfinished, slowest=slowest
    )


def write(state_dir: Path, timeline: Timeline) -> None:
    (state_dir / FOLDER).mkdir(exist_ok=True)
    path = state_dir / FOLDER / f"{timeline.epoch}.{timeline.sequence}.json"
    durable.replace_file(path, msgspec.json.encode(timeline), sync=False)


def prune(state_dir: Path) -> None:
    for path in _paths(state_dir)[:-KEPT]:
        path.unlink(missing_ok=True)


def read_all(state_dir: Path) -> list[Timeline]:
    """Oldest first. One that a power cut has spoilt is left out."""
    found = []
    for path in _paths(state_dir):
        with contextlib.suppress(FileNotFoundError, *MALFORMED):
            found.append(msgspec.json.decode(read_whole(path, MAX_RECORD_BYTES), type=Timeline))
    return found


def _paths(state_dir: Path) -> list[Path]:
    named = ((_FILE.fullmatch(path.name), path) for path in (state_dir / FOLDER).glob("*.json"))
    return [path for *_, path in sorted((int(m[1]), int(m[2]), path) for m, path in named if m)]
