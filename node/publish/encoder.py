"""Encoding a version into the store, within a budget if there is one, and signing it there."""

import fnmatch
import logging
import secrets
from typing import Any, NamedTuple

from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.table import BlockTable, Weights
from pulsecast.codec.patch.budget import Budget, Trimmed
from pulsecast.codec.patch.differ import Side, write_patch
from pulsecast.node.runtime.state import StateFolder
from pulsecast.node.store.local import LocalVersion
from pulsecast.node.store.store import Store
from pulsecast.node.store.weights import Staging
from pulsecast.protocol import records
from pulsecast.protocol.records import File, Manifest, Order, Version

BUDGET_AIM = 0.97  # so that the first try usually fits
BUDGET_SLACK = 0.85  # a patch smaller than this is tried once more, with more in it

log = logging.getLogger("pulsecast")


class Encoded(NamedTuple):
    base: LocalVersion | None
    table: BlockTable
    staging: Staging | None = None  # for a version with no patch
    scratch: bytes = bytes(32)  # the patch's name on the shelf, until it has a manifest
    patch_bytes: int = 0
    owed: int = 0


class Encoder:
    """These methods block."""

    def __init__(
        self, store: Store, state: StateFolder, threads: int, budget: Budget | None
    ) -> None:
        self._store, self._state, self._threads, self._budget = store, state, threads, budget
        self._bytes_per_change = 1.0
        self._unchecked_patterns = [*budget.exempt, *budget.weights] if budget else []

    def encode(
        self, base: LocalVersion | None, weights: Weights, listing: Listing, in_full: bool = False
    ) -> Encoded:
        for pattern in self._unchecked_patterns:
            if not fnmatch.filter(weights.layout.tensors, pattern):
                log.warning("the budget's pattern %r matches no tensor", pattern)
        self._unchecked_patterns = []
        if base is None:
            staging, table = self._store.copy_in(weights, listing)
            return Encoded(None, table, staging)
        if self._budget is None or in_full:
            return self._diff(base, weights)
        return self._fit(base, Trimmed(base, weights, self._budget, self._threads), self._budget)

    def sign(
        self, encoded: Encoded, listing: Listing, step: int, order: Order, heartbeat: int
    ) -> Version:
        """When this returns, a restart would find all that is needed to serve the version."""
        content, table, state = self._store.content, encoded.table, self._state
        manifest = Manifest(
            *order,
            step=step,
            result=table.version,
            table_bytes=len(table.encoded),
            layout=table.layout.hash,
            blocks=len(table.hashes),
            model_bytes=table.layout.size_bytes,
            files=tuple(File(e.name, e.blob, e.blob_bytes) for e in listing.entries),
            **self._patch_fields(encoded),
        )
        version = Version.sign(manifest, state.key, heartbeat)
        try:
            for name, blob in {**listing.blobs, table.version: table.encoded}.items():
                content.put_blob(name, blob)
            state.facts.has_published = True
            state.save_facts()
            if encoded.staging:
                self._store.adopt(version, table, encoded.staging)
            else:
                content.patches.rename(encoded.scratch, version.id)
                content.patches.sync(version.id)
                content.sync(version)
        except BaseException:
            self.abandon(encoded)
            if not encoded.staging:  # whereas a commit that failed late may have gone through
                content.forget([version.id], [])
            raise
        return version

    def abandon(self, encoded: Encoded) -> None:
        self._store.content.patches.delete(encoded.scratch)
        if encoded.staging:
            self._store.weights.discard(encoded.staging)

    def _diff(self, base: LocalVersion, weights: Weights) -> Encoded:
        patches, scratch, size = self._store.content.patches, secrets.token_bytes(32), 0

        def write(data: bytes) -> None:
            nonlocal size
            self._store.check_running()
            patches.write(scratch, size, data)
            size += len(data)

        try:
            table = write_patch(Side(base, base.table), Side(weights), write, self._threads)
        except BaseException:
            patches.delete(scratch)
            raise
        return Encoded(base, table, None, scratch, size)

    def _fit(self, base: LocalVersion, trimmed: Trimmed, budget: Budget) -> Encoded:
        """Guess the count from the last patch's cost per change, and measure what it gives."""
        most, limit = min(trimmed.most_by_share, trimmed.changes), budget.size_bytes
        may_grow, shrink = True, BUDGET_AIM
        count = most if limit is None else int(BUDGET_AIM * limit / self._bytes_per_change)
        while True:
            count = min(max(count, 1), most)
            trimmed.allow(count)
            encoded = self._diff(base, trimmed)._replace(owed=trimmed.owed)
            size = encoded.patch_bytes
            if limit is None:
                return encoded
            if size > limit and count > 1:
                count = int(count * shrink * limit / size)
                may_grow, shrink = False, shrink**3
            elif size < BUDGET_SLACK * limit and count < most and may_grow:
                count, may_grow = int(count * BUDGET_AIM * limit / size), False
            elif size > limit and count < most:
                # Nothing would ever be paid off at this rate, so spend the budget on top.
                log.warning("exempt, integer and new tensors alone are over the budget")
                count, limit = limit, None
            else:
                self._bytes_per_change = size / count if trimmed.owed else self._bytes_per_change
                return encoded
            self.abandon(encoded)

    def _patch_fields(self, encoded: Encoded) -> dict[str, Any]:
        if encoded.base is None:
            return {}
        patches, size = self._store.content.patches, records.piece_bytes_for(encoded.patch_bytes)
        starts = range(0, encoded.patch_bytes, size)
        hashes = [records.piece_hash(patches.read(encoded.scratch, at, size)) for at in starts]
        return {
            "previous": encoded.base.version.id,
            "base": encoded.base.table.version,
            "patch_bytes": encoded.patch_bytes,
            "piece_bytes": size,
            "piece_hashes": b"".join(hashes),
            "owed": encoded.owed,
        }
