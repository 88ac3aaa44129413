"""Where a node keeps its weights. Here that is memory; `folders.py` has the other way."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.layout import Layout
from pulsecast.codec.model.table import Weights
from pulsecast.codec.patch.change_log import ChangeLog
from pulsecast.codec.patch.host_copy import HostCopy, View
from pulsecast.node.store.staging import MemoryStaging, Staging
from pulsecast.protocol.core import Saved
from pulsecast.protocol.wire.records import Order, Version


class Committed(NamedTuple):
    """A version's weights, which will not change."""

    weights: Weights
    log: ChangeLog
    folder: Path | None = None


class WeightStore:
    """One host copy, changed in place; and a second while a snapshot or a new layout comes in.

    Its methods block, and one thread at a time may call them. Most are for the sake of folders,
    and have nothing to do here.
    """

    def stage(self, listing: Listing, base: Weights | None = None) -> Staging:
        """Room for the next version. `base`, the applied one, stays readable whatever is done."""
        if isinstance(base, View) and base.layout.hash == listing.layout.hash:
            return MemoryStaging(base.host)
        return MemoryStaging(HostCopy(listing.layout))

    def stage_snapshot(
        self, listing: Listing, anchor: Version, earlier: Staging | None, held: Any = None
    ) -> Staging:
        """Room for a snapshot, or for the blocks that are `held`, in place of an `earlier` one."""
        if earlier and earlier.fits(listing) and held is None:
            return earlier
        return MemoryStaging(HostCopy.of_part(listing.layout, held))

    def donors(self, listing: Listing, earlier: Staging | None) -> list[Weights]:
        """What earlier tries have left, any block of which may be damaged or missing."""
        return [earlier] if earlier else []

    def commit(self, staging: Staging, version: Version) -> Committed:
        assert isinstance(staging, MemoryStaging)
        return Committed(View(staging.host), staging.host)

    def recover(self, saved: Saved) -> tuple[Order, Path] | None:
        """Note in `saved` what earlier runs left. Returns their last version's order and folder."""
        return None

    def is_unchanged(self, check: Callable[[], bool]) -> bool:
        """Whether the last commit is as it was left. `check` reads it all, if there is doubt."""
        return True

    def log_for(self, layout: Layout) -> ChangeLog:
        return ChangeLog(layout)

    def reserve(self, staging: Staging) -> None:
        """Get the room for the next version ready, while nothing waits for it."""

    def tidy(self, *keep: Staging | None) -> None:
        """Delete other stagings, and the versions that are no longer kept."""

    def prune(self, is_urgent: bool = False) -> None:
        """Delete the versions that are no longer kept; if it is urgent, all but the last."""
