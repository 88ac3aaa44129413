"""Versions as checkpoint folders.

A node that has little memory keeps its weights only here. A publisher that has them in memory
writes a folder as an export, once the version is out.
"""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.files import durable
from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.files.writing import Stamps, stamps_of
from pulsecast.codec.model.layout import Layout
from pulsecast.codec.model.table import Weights
from pulsecast.codec.patch.change_log import ChangeLog
from pulsecast.node.errors import NodeError
from pulsecast.node.store import leases
from pulsecast.node.store.disk_staging import DiskStaging
from pulsecast.node.store.staging import MemoryStaging, Staging
from pulsecast.node.store.weights import Committed, WeightStore
from pulsecast.protocol.core import Saved
from pulsecast.protocol.wire.records import Order, Version

_FOLDER = re.compile(r"step_(-?\d+)-(\d+)\.(\d+)-([0-9a-f]{16})(\+\w+)?")
_DRAFT = re.compile(r"(snapshot|next)-([0-9a-f]+)")


class VersionFolder(NamedTuple):
    """A folder under `versions/`, and what its name says."""

    order: Order
    step: int
    hash: str  # the start of the version hash
    path: Path

    @classmethod
    def at(cls, path: Path) -> "VersionFolder | None":
        match = _FOLDER.fullmatch(path.name)
        return cls((int(match[2]), int(match[3])), int(match[1]), match[4], path) if match else None


class Folders(WeightStore):
    """Immutable folders under `versions/`. Renaming the link `current` is the only commit."""

    def __init__(self, root: Path, keep: int) -> None:
        self._root, self._keep = root, keep
        self._versions, self._drafts = root / "versions", root / "drafts"
        self._log = ChangeLog(Layout(()))
        self._left: tuple[Path, Stamps | None] | None = None  # the last commit, and how it looked
        self._make_folders()
        self._check_links()

    @property
    def current(self) -> VersionFolder | None:
        return current_folder(self._root)

    def stage(self, listing: Listing, base: Weights | None = None) -> Staging:
        folder = self._drafts / f"next-{secrets.token_hex(4)}"
        self._make_folders()
        try:
            return DiskStaging(folder, listing, self.log_for(listing.layout))
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def stage_snapshot(
        self, listing: Listing, anchor: Version, earlier: Staging | None, held: Any = None
    ) -> Staging:
        self._make_folders()
        folder = self._drafts / f"snapshot-{anchor.id.hex()}"  # where a later run finds it
        return DiskStaging(folder, listing, self.log_for(listing.layout))

    def donors(self, listing: Listing, earlier: Staging | None) -> list[Weights]:
        found: list[Weights] = [earlier] if isinstance(earlier, MemoryStaging) else []
        for folder in [*self._drafts.glob("snapshot-*"), self._root / "current"]:
            for known in (None, listing):  # its own headers, unless those are what is damaged
                with contextlib.suppress(CheckpointError, OSError):
                    found.append(Checkpoint(folder, known))
                    break
        return found

    def commit(self, staging: Staging, version: Version) -> Committed:
        assert isinstance(staging, DiskStaging)
        epoch, sequence = version.order
        name = (
            f"step_{version.manifest.step}-{epoch}.{sequence}-{version.manifest.result.hex()[:16]}"
        )
        if (self._versions / name).exists():  # a repair, or a commit that was cut short
            name += f"+{secrets.token_hex(2)}"
        staging.files.sync()
        self._make_folders()
        durable.rename(staging.folder, self._versions / name)
        folder, files, current = self._versions / name, staging.files, self.current
        if not (current and current.order > version.order):  # as one that is restored may be
            link = self._root / ".current"
            link.unlink(missing_ok=True)
            link.symlink_to(Path("versions") / name)
            durable.rename(link, self._root / "current")
            self._left = folder, stamps_of(folder)
        weights = Checkpoint(folder, staging.listing) if files.shared else files
        return Committed(weights, staging.log, folder)

    def recover(self, saved: Saved) -> tuple[Order, Path] | None:
        drafts = filter(None, (_DRAFT.fullmatch(path.name) for path in self._drafts.iterdir()))
        anchors = {draft[2] for draft in drafts if draft[1] == "snapshot"}
        saved.anchor = next((v.id for v in saved.versions if v.id.hex() in anchors), None)
        if (current := self.current) is None:
            return None
        if saved.anchor is None:
            self.tidy()
        for version in saved.versions:
            is_named = version.manifest.result.hex().startswith(current.hash)
            if version.order == current.order and is_named:
                saved.applied, self._left = version.id, (current.path, None)
        return current.order, current.path

    def is_unchanged(self, check: Callable[[], bool]) -> bool:
        current = self.current
        if not (self._left and current and current.path == self._left[0]):
            return False
        stamps = stamps_of(current.path)
        if is_same := stamps == self._left[1] or check():
            self._left = current.path, stamps
        return is_same

    def reserve(self, staging: Staging) -> None:
        assert isinstance(staging, DiskStaging)
        if shutil.disk_usage(self._root).free > 2 * staging.layout.size_bytes:
            staging.files.reserve()

    def log_for(self, layout: Layout) -> ChangeLog:
        """One log runs through all the folders of one layout."""
        if self._log.layout.hash != layout.hash:
            self._log = ChangeLog(layout)
        return self._log

    def tidy(self, *keep: Staging | None) -> None:
        for path in self._drafts.iterdir():
            wanted = any(isinstance(kept, DiskStaging) and kept.folder == path for kept in keep)
            if _DRAFT.fullmatch(path.name) and not wanted:
                shutil.rmtree(path, ignore_errors=True)
        self.prune()

    def prune(self, is_urgent: bool = False) -> None:
        keep, spared = (1, set()) if is_urgent else (self._keep, leases.live(self._root))
        current = self.current
        others = [folder for folder in version_folders(self._root) if folder != current]
        earlier = [folder for folder in others if current and folder.order < current.order]
        kept = {*earlier[::-1][: keep - 1], *(f for f in others if f.path.name in spared)}
        self._make_folders()
        for folder in set(others) - kept:
            with contextlib.suppress(OSError), locked(folder.path, fcntl.LOCK_EX | fcntl.LOCK_NB):
                # Renamed first, so that a folder under `versions/` is always whole.
                doomed = self._drafts / f"next-{secrets.token_hex(4)}"
                folder.path.rename(doomed)
                shutil.rmtree(doomed)

    def _make_folders(self) -> None:
        """Also while running, since someone may delete them."""
        self._versions.mkdir(exist_ok=True)
        self._drafts.mkdir(exist_ok=True)

    def _check_links(self) -> None:
        link = self._root / ".current"
        link.unlink(missing_ok=True)
        try:
            link.symlink_to("versions")
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise NodeError(
                    f"cannot make a symbolic link in {self._root} ({error.strerror}); put the "
                    "state folder on a file system that has them, or use --store memory"
                ) from None
        link.unlink(missing_ok=True)


def current_folder(root: Path) -> VersionFolder | None:
    try:
        return VersionFolder.at(root / (root / "current").readlink())
    except OSError:
        return None


def version_folders(root: Path) -> list[VersionFolder]:
    """Oldest first."""
    return sorted(filter(None, map(VersionFolder.at, (root / "versions").glob("step_*"))))


@contextlib.contextmanager
def locked(folder: Path, mode: int = fcntl.LOCK_SH) -> Iterator[None]:
    """A version folder is not pruned while anyone holds a shared `flock` on it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)
