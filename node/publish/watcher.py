"""Finding each checkpoint that a trainer finishes writing in its output folder."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pulsecast.codec.errors import CheckpointError, IncompleteCheckpointError
from pulsecast.codec.files import trainers, writing, zeros
from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.codec.files.discover import STEP_FOLDER
from pulsecast.codec.files.listing import WEIGHTS_SUFFIX, describes_shards
from pulsecast.codec.files.writing import Stamps, stamps_of, weights_among, written_at_ns
from pulsecast.codec.model.table import Weights
from pulsecast.node.errors import NodeError
from pulsecast.node.tuning import Tuning

POLL_S = 0.05
HOLES_S = 60.0  # the same for a file with holes, which a copy of a whole one can have too
SWEEP_S = 1.0
RECENT = 4  # folders looked at on every poll; the rest, on each sweep
FINISHED = "STABLE"  # the file that prime-rl writes last
_CONFIGS = {"config.json", "adapter_config.json"}

log = logging.getLogger("pulsecast")


class Found(NamedTuple):
    """A checkpoint that is whole. `checkpoint` may lie in a subfolder of `folder`."""

    step: int
    folder: Path
    checkpoint: Checkpoint
    stamps: Stamps
    since: float  # when they last changed, on the monotonic clock

    @property
    def mark(self) -> str:
        return mark_of(self.folder, self.stamps)


@dataclass
class _Folder:
    """What has been seen of one checkpoint folder so far."""

    stamps: Stamps
    since: float  # when they last changed
    is_from_before: bool  # unchanged since the watcher started
    done: bool = False  # published or passed over, until it changes
    look_at: float = 0.0  # it is not opened again before then
    finished: Stamps = ()  # its weights, when it was last done and not known to be incomplete
    lacks: str = ""  # why it is being waited for
    overtaken_by: str = ""  # a later step that was whole first
    has_warned: bool = False


class Watcher:
    """The checkpoints in a trainer's output folder. It blocks; use it from one thread at a time."""

    def __init__(self, run_dir: Path, tuning: Tuning) -> None:
        check_run_dir(run_dir)
        if not run_dir.exists():
            log.warning("%s does not exist yet; waiting for it", run_dir)
        if any(run_dir.glob(f"*{WEIGHTS_SUFFIX}")) and not checkpoint_folders(run_dir):
            log.warning(
                "%s is itself a checkpoint; only step_N folders in it are published", run_dir
            )
        self._run_dir, self._tuning = run_dir, tuning
        now = time.monotonic()
        self._seen = {p: _Folder(stamps_of(p), now, True) for p in checkpoint_folders(run_dir)}
        self._misnamed: set[Path] = set()
        self._swept_at = now
        self._taken: Path | None = None
        self._last_files: set[str] | None = None
        self._last_tensors: set[str] = set()
        self._last_weights: Weights | None = None

    def poll(
        self, objection: Callable[[Found], str | None] = lambda _: None, last: Weights | None = None
    ) -> Found | None:
        """The checkpoint completed last, if it is new. Any others that are new are passed over.

        So is one to which `objection` gives a reason. `last` is the last published version.
        """
        self._last_weights = last
        self._look()
        waiting = [(path, seen) for path, seen in self._seen.items() if not seen.done]
        waiting.sort(key=lambda w: (written_at_ns(w[1].stamps), step_of(w[0])), reverse=True)
        best = None
        for path, seen in waiting:
            if (
                path != self._taken
                and seen.finished
                and weights_among(seen.stamps) == seen.finished
            ):
                seen.done = True  # only its side files are new
            elif best:
                self._overtake(path, seen, best)
            elif (found := self._open(path, seen)) is not None:
                seen.done, seen.finished = True, weights_among(seen.stamps)
                late = seen.overtaken_by and f"it was finished after {seen.overtaken_by}"
                if reason := late or objection(found):
                    log.warning("passing over %s: %s", path.name, reason)
                else:
                    best = found
                seen.overtaken_by = ""
            elif not seen.done and not seen.lacks:
                break  # it is the newest and may be whole, so older ones wait to be overtaken
        if best:
            listing = best.checkpoint.listing
            self._taken, self._last_tensors = best.folder, set(listing.layout.tensors)
            self._last_files = {name for name in listing.contents if not describes_shards(name)}
        return best

    def retry(self, found: Found) -> None:
        """Offer it again in a while, unless a later one comes first."""
        if seen := self._seen.get(found.folder):
            seen.done, seen.look_at = False, time.monotonic() + self._tuning.reopen_s
            seen.lacks, seen.has_warned = "it could not be published", True

    def _overtake(self, path: Path, seen: _Folder, best: Found) -> None:
        if path != self._taken and seen.since > self._seen[best.folder].since:
            return  # it is still being written
        is_later = step_of(path) > best.step
        if is_later or not (seen.is_from_before or path == self._taken):
            is_current = seen.look_at > 0  # or its files have changed since it was opened
            reason = seen.lacks * is_current or f"{best.folder.name} was written after it"
            log.warning("passing over %s: %s", path.name, reason)
        if seen.lacks and not (is_later or seen.is_from_before):
            seen.overtaken_by = best.folder.name
        seen.done = True
        seen.finished = seen.finished if seen.lacks else weights_among(seen.stamps)

    def _open(self, path: Path, seen: _Folder) -> Found | None:
        now = time.monotonic()
        quiet_s, is_marked = now - seen.since, is_marked_finished(seen.stamps)
        if (quiet_s < self._tuning.settle_s and not is_marked) or now < seen.look_at:
            return None
        try:
            checkpoint = trainers.open_model(path)
            self._check_whole(path, seen, checkpoint, quiet_s)
        except (IncompleteCheckpointError, OSError) as error:
            is_overdue = quiet_s >= self._tuning.doubt_s and not seen.has_warned
            if is_overdue or not seen.lacks:
                level = logging.WARNING if is_overdue else logging.INFO
                log.log(level, "waiting for %s: %s", path.name, error)
            seen.lacks, seen.look_at = str(error), now + min(quiet_s / 4, self._tuning.reopen_s)
            seen.has_warned |= is_overdue
            return None
        except CheckpointError as error:
            log.warning("skipping %s: %s", path.name, error)
            seen.done = True
            return None
        seen.lacks, seen.has_warned = "", False
        return Found(step_of(path), path, checkpoint, seen.stamps, seen.since)

    def _check_whole(self, path: Path, seen: _Folder, model: Checkpoint, quiet_s: float) -> None:
        """Raise if there is a sign, which the files' contents do not show, of more to come."""
        listing, last_files = model.listing, self._last_files
        if being_written := writing.open_for_writing([model.path / n for n in listing.contents]):
            inner = being_written.relative_to(model.path)
            raise IncompleteCheckpointError(f"{inner} is still open for writing")
        shards = {model.path / name for name in listing.headers if "/" not in name}
        kept = sorted(s.name for s in seen.finished if s in seen.stamps and path / s.name in shards)
        if 0 < len(kept) < len(shards):
            raise IncompleteCheckpointError(
                f"it is being saved again, and {kept[0]} is still the old one; touch it if it is "
                "meant to stay"
            )
        has_config = not _CONFIGS.isdisjoint(listing.contents)
        if not has_config and _CONFIGS & (last_files or set()):
            raise IncompleteCheckpointError("it has no config.json, which the last one had")
        for name in listing.headers if quiet_s < HOLES_S else ():
            if writing.has_holes(model.path / name):
                raise IncompleteCheckpointError(f"parts of {name} have not been written")
        if not is_marked_finished(seen.stamps):
            check_filled(model, self._last_weights, is_patient=quiet_s < self._tuning.doubt_s)
        doubts = sorted((last_files or set()) - listing.contents.keys())
        doubts += sorted(self._last_tensors - listing.layout.tensors.keys())[:1]
        doubts += ["config.json"] * (last_files is None and not has_config)
        doubts += ["its index"] * trainers.lacks_index(listing)
        is_new_and_marked = last_files is None and is_marked_finished(seen.stamps)
        if doubts and quiet_s < self._tuning.doubt_s and not is_new_and_marked:
            raise IncompleteCheckpointError(f"it lacks {doubts[0]}")
        if doubts and last_files is not None:
            log.warning("%s still lacks %s; taking it as it is", path.name, doubts[0])

    def _look(self) -> None:
        now, folders = time.monotonic(), checkpoint_folders(self._run_dir)
        self._seen = {path: self._seen[path] for path in folders if path in self._seen}
        recent = sorted(self._seen, key=lambda path: self._seen[path].since)[-RECENT:]
        if sweep := now - self._swept_at > SWEEP_S:
            self._swept_at = now
            self._point_out_misnamed(folders)
        for path in folders:
            seen = self._seen.get(path)
            if seen is None:
                self._seen[path] = _Folder(stamps_of(path), now, False)
            elif (sweep or not seen.done or path in recent) and (
                stamps := stamps_of(path)
            ) != seen.stamps:
                # Files that vanish mean that an old checkpoint is being deleted.
                seen.done &= set(stamps) <= set(seen.stamps)
                seen.stamps, seen.since, seen.look_at = stamps, now, 0.0
                seen.is_from_before = seen.has_warned = False

    def _point_out_misnamed(self, folders: list[Path]) -> None:
        for path in set(self._run_dir.glob("*/")) - set(folders) - self._misnamed:
            is_scratch = path.name.startswith((".", "tmp")) or path.suffix == ".tmp"
            if is_scratch or path.is_symlink() or (path / "state.json").exists():
                continue
            if inner := [f for f in checkpoint_folders(path) if any(f.glob(f"*{WEIGHTS_SUFFIX}"))]:
                advice = f"to publish {inner[-1].name} and the like, watch {path}"
            elif any(path.glob(f"*{WEIGHTS_SUFFIX}")):
                advice = "its name has no step, as step_12 or checkpoint-500 has"
            else:
                continue
            self._misnamed.add(path)
            log.warning("passing over %s: %s", path.name, advice)


def check_filled(model: Checkpoint, last: Weights | None, is_patient: bool = False) -> None:
    if (found := zeros.find(model, last)) and (found.is_sure or is_patient):
        raise IncompleteCheckpointError(
            f"{found.cause}; if that is meant, put a file named {FINISHED} beside it"
        )


def is_marked_finished(stamps: Stamps) -> bool:
    """A mark that is older than any other file is left from an earlier save."""
    last_ns = max((stamp.written_at_ns for stamp in stamps), default=0)
    return any(stamp.name == FINISHED and stamp.written_at_ns == last_ns for stamp in stamps)


def check_run_dir(run_dir: Path) -> None:
    """The trainer may not have made its folder yet, but a path that far off is a typing error."""
    if run_dir.exists() and not run_dir.is_dir():
        raise NodeError(f"{run_dir} is a file; give the folder that checkpoints appear in")
    if not run_dir.exists() and not run_dir.absolute().parent.is_dir():
        raise NodeError(f"{run_dir} does not exist, and nor does the folder above it")


def mark_of(folder: Path, stamps: Stamps) -> str:
    """The same after a restart, unless the weights have been written again."""
    return f"{folder.name} {written_at_ns(stamps)}"


def step_in(name: str) -> int | None:
    match = STEP_FOLDER.fullmatch(name)
    return min(int(match[1]), 1 << 62) if match else None


def step_of(folder: Path) -> int:
    return step_in(folder.name) or 0


def checkpoint_folders(run_dir: Path) -> list[Path]:
    """In order of step."""
    try:
        folders = [p for p in run_dir.iterdir() if STEP_FOLDER.fullmatch(p.name) and p.is_dir()]
    except (FileNotFoundError, PermissionError):
        return []
    return sorted(folders, key=step_of)
