"""Where weights live: in one host copy, or in immutable folders."""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.files import durable
from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.table import Weights
from pulsecast.codec.patch.host_copy import HostCopy, View
from pulsecast.node.errors import NodeError
from pulsecast.node.store import leases
from pulsecast.node.store.staging import DiskStaging, MemoryStaging, Staging
from pulsecast.protocol.wire.records import Order, Version

_FOLDER = re.compile(r"step_(-?\d+)-(\d+)\.(\d+)-([0-9a-f]{16})(\+\w+)?")
_DRAFT = re.compile(r"(snapshot|next)-([0-9a-f]+)")


class WeightStore(Protocol):
    """Where a node's weights are. Its methods block, and one thread at a time may call them."""

    def stage(self, listing: Listing, base: Weights | None = None) -> Staging:
        """Room for the next version. `base`, the applied one, stays readable whatever is done."""

    def stage_snapshot(self, listing: Listing, anchor: Version, earlier: Staging | None) -> Staging:
        """Room for a snapshot, in place of an `earlier` one. On disk it outlives the process."""

    def donors(self, listing: Listing) -> list[Weights]:
        """Weights left by earlier runs, any block of which may be damaged or missing."""

    def commit(self, staging: Staging, version: Version) -> tuple[Weights, Path | None]:
        """Expose it. Returns its weights, which will not change, and their folder if any."""

    def discard(self, staging: Staging) -> None: ...

    def tidy(self, *keep: Staging | None) -> None: ...


class MemoryWeightStore:
    """One host copy, changed in place; and a second while a snapshot or a new layout comes in."""

    def stage(self, listing: Listing, base: Weights | None = None) -> Staging:
        if isinstance(base, View) and base.layout.hash == listing.layout.hash:
            return MemoryStaging(base.host)
        return MemoryStaging(HostCopy(listing.layout))

    def stage_snapshot(self, listing: Listing, anchor: Version, earlier: Staging | None) -> Staging:
        return earlier if earlier and earlier.fits(listing) else self.stage(listing)

    def donors(self, listing: Listing) -> list[Weights]:
        return []

    def commit(self, staging: Staging, version: Version) -> tuple[Weights, None]:
        assert isinstance(staging, MemoryStaging)
        return staging.host.view(), None

    def discard(self, staging: Staging) -> None:
        """What it has changed stays in the host copy, under its hash, until a version differs."""

    def tidy(self, *keep: Staging | None) -> None:
        """Nothing outlives its use."""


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


class DiskWeightStore:
    """Immutable folders under `versions/`. Renaming the link `current` is the only commit."""

    def __init__(self, root: Path, keep: int) -> None:
        self._root, self._keep = root, keep
        self._versions, self._drafts = root / "versions", root / "drafts"
        self._make_folders()
        self._check_links()

    @property
    def current(self) -> VersionFolder | None:
        return current_folder(self._root)

    def unfinished_anchors(self) -> list[bytes]:
        matches = (_DRAFT.fullmatch(path.name) for path in self._drafts.iterdir())
        return [bytes.fromhex(match[2]) for match in matches if match and match[1] == "snapshot"]

    def stage(self, listing: Listing, base: Weights | None = None) -> Staging:
        folder = self._drafts / f"next-{secrets.token_hex(4)}"
        self._make_folders()
        try:
            return DiskStaging(folder, listing)
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def stage_snapshot(self, listing: Listing, anchor: Version, earlier: Staging | None) -> Staging:
        self._make_folders()
        return DiskStaging(self._drafts / f"snapshot-{anchor.id.hex()}", listing)

    def donors(self, listing: Listing) -> list[Weights]:
        found: list[Weights] = []
        for folder in [*self._drafts.glob("snapshot-*"), self._root / "current"]:
            for known in (None, listing):  # its own headers, unless those are what is damaged
                with contextlib.suppress(CheckpointError, OSError):
                    found.append(Checkpoint(folder, known))
                    break
        return found

    def commit(self, staging: Staging, version: Version) -> tuple[Weights, Path]:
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
        link = self._root / ".current"
        link.unlink(missing_ok=True)
        link.symlink_to(Path("versions") / name)
        durable.rename(link, self._root / "current")
        folder, files = self._versions / name, staging.files
        return Checkpoint(folder, staging.listing) if files.shared else files, folder

    def discard(self, staging: Staging) -> None:
        assert isinstance(staging, DiskStaging)
        shutil.rmtree(staging.folder, ignore_errors=True)

    def tidy(self, *keep: Staging | None) -> None:
        """Delete other drafts, and version folders past the limit that no reader has locked."""
        for path in self._drafts.iterdir():
            wanted = any(isinstance(kept, DiskStaging) and kept.folder == path for kept in keep)
            if _DRAFT.fullmatch(path.name) and not wanted:
                shutil.rmtree(path, ignore_errors=True)
        self.prune_unused()

    def prune_unused(self) -> None:
        self.prune(self._keep, leases.live(self._root))

    def prune(self, keep: int, spared: Container[str] = ()) -> None:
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
