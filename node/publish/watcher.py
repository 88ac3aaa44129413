"""Finding each checkpoint that a trainer finishes writing in its output folder."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeAlias

from pulsecast.codec.errors import CheckpointError, IncompleteCheckpointError
from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.codec.files.discover import STEP_FOLDER, candidate_files
from pulsecast.codec.files.listing import WEIGHTS_SUFFIX
from pulsecast.node.errors import NodeError

Signature: TypeAlias = tuple[tuple[str, int, int, int], ...]  # name, size, mtime and inode

POLL_S = 0.05
SETTLE_S = 0.5  # a trainer writes its files one by one, with no sign that it is done
SIBLING_WAIT_S = 10.0  # for side files that the last checkpoint had
RECENT = 4  # folders looked at on every poll; the rest, once a second

log = logging.getLogger("pulsecast")


class Found(NamedTuple):
    step: int
    checkpoint: Checkpoint
    signature: Signature

    @property
    def mark(self) -> str:
        """The same after a restart, unless the weights have been written again."""
        return f"{self.checkpoint.path.name} {_written_at(self.signature)}"


class _Seen(NamedTuple):
    signature: Signature
    since: float
    done: bool = False


class Watcher:
    def __init__(self, run_dir: Path) -> None:
        check_run_dir(run_dir)
        if not run_dir.exists():
            log.warning("%s does not exist yet; waiting for it", run_dir)
        if any(run_dir.glob(f"*{WEIGHTS_SUFFIX}")) and not checkpoint_folders(run_dir):
            log.warning(
                "%s is itself a checkpoint; only step_N folders in it are published", run_dir
            )
        self._run_dir = run_dir
        self._seen: dict[Path, _Seen] = {}
        self._complaints: dict[Path, str] = {}
        self._last_files: set[str] = set()
        self._swept_at = 0.0
        self._taken: Path | None = None
        self._passed: dict[Path, Signature] = {}  # weights that were published or overtaken

    def poll(self) -> Found | None:
        """The checkpoint completed last, if it is new. Any others that are new are passed over."""
        self._look()
        now, best = time.monotonic(), None
        waiting = [(path, seen) for path, seen in self._seen.items() if not seen.done]
        waiting.sort(
            key=lambda item: (_written_at(item[1].signature), step_of(item[0])), reverse=True
        )
        for path, seen in waiting:
            names = {entry[0] for entry in seen.signature if not entry[0].endswith(WEIGHTS_SUFFIX)}
            if path != self._taken and _weights_of(seen.signature) == self._passed.get(path):
                self._seen[path] = seen._replace(done=True)  # only its side files are new
            elif best:
                self._seen[path] = seen._replace(
                    done=path == self._taken or seen.since <= self._seen[best.checkpoint.path].since
                )
            elif now - seen.since >= (SETTLE_S if names >= self._last_files else SIBLING_WAIT_S):
                best = self._open(path, seen)
        if best:
            self._taken = best.checkpoint.path
            self._passed = {
                path: _weights_of(seen.signature)
                for path, seen in self._seen.items()
                if seen.done and path not in self._complaints
            }
            self._last_files = {
                n for n in best.checkpoint.listing.contents if "safetensors" not in n
            }
        return best

    def retry(self, found: Found) -> None:
        path = found.checkpoint.path
        self._seen[path] = _Seen(found.signature, time.monotonic() + 2.0)

    def _open(self, path: Path, seen: _Seen) -> Found | None:
        try:
            checkpoint = Checkpoint(path)
        except (CheckpointError, OSError) as error:
            waiting = isinstance(error, IncompleteCheckpointError | FileNotFoundError)
            if self._complaints.get(path) != type(error).__name__:
                self._complaints[path] = type(error).__name__
                level = logging.INFO if waiting else logging.WARNING
                log.log(
                    level, "%s %s: %s", "waiting for" if waiting else "skipping", path.name, error
                )
            self._seen[path] = seen._replace(done=not isinstance(error, OSError))
            return None
        self._seen[path] = seen._replace(done=True)
        self._complaints.pop(path, None)
        return Found(step_of(path), checkpoint, seen.signature)

    def _look(self) -> None:
        now, folders = time.monotonic(), checkpoint_folders(self._run_dir)
        self._seen = {path: self._seen[path] for path in folders if path in self._seen}
        recent = sorted(self._seen, key=lambda path: self._seen[path].since)[-RECENT:]
        sweep = now - self._swept_at > 1.0
        self._swept_at = now if sweep else self._swept_at
        for path in folders:
            seen = self._seen.get(path)
            if sweep or seen is None or not seen.done or path in recent:
                signature = _signature(path)
                if seen is None or signature != seen.signature:
                    # Files that vanish mean that an old checkpoint is being deleted.
                    shrunk = seen is not None and set(signature) <= set(seen.signature)
                    self._seen[path] = _Seen(
                        signature, now, done=shrunk and bool(seen and seen.done)
                    )


def check_run_dir(run_dir: Path) -> None:
    """The trainer may not have made its folder yet, but a path that far off is a typing error."""
    if run_dir.exists() and not run_dir.is_dir():
        raise NodeError(f"{run_dir} is a file; give the folder that checkpoints appear in")
    if not run_dir.exists() and not run_dir.absolute().parent.is_dir():
        raise NodeError(f"{run_dir} does not exist, and nor does the folder above it")


def step_in(name: str) -> int | None:
    match = STEP_FOLDER.fullmatch(name)
    return min(int(match[1]), 1 << 62) if match else None


def step_of(folder: Path) -> int:
    return step_in(folder.name) or 0


def checkpoint_folders(run_dir: Path) -> list[Path]:
    """In order of step."""
    try:
        folders = [p for p in run_dir.iterdir() if STEP_FOLDER.fullmatch(p.name) and p.is_dir()]
    except FileNotFoundError:
        return []
    return sorted(folders, key=step_of)


def guard(path: Path, before: Signature | None = None) -> Callable[[], bool]:
    """Says whether nothing has been written to a checkpoint. Deletion does not spoil a read."""
    then = _signature(path) if before is None else before

    def is_intact() -> bool:
        now = {(entry[0], entry[3]): entry for entry in _signature(path)}
        return all(now.get((entry[0], entry[3]), entry) == entry for entry in then)

    return is_intact


def _weights_of(signature: Signature) -> Signature:
    return tuple(entry for entry in signature if entry[0].endswith(WEIGHTS_SUFFIX))


def _signature(folder: Path) -> Signature:
    entries = []
    for name in candidate_files(folder) if folder.is_dir() else [""]:
        try:
            found = (folder / name).stat()
        except OSError:
            continue
        entries.append((name, found.st_size, found.st_mtime_ns, found.st_ino))
    return tuple(entries)


def _written_at(signature: Signature) -> int:
    return max((entry[2] for entry in _weights_of(signature)), default=0)
