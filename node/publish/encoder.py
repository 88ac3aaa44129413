"""Encoding a version into the store, within a budget if there is one, and signing it there."""

import fnmatch
import logging
import secrets
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.layout import COPIED_RUN_BYTES, RUN_BYTES, Numbers
from pulsecast.codec.model.table import BlockTable, Hashes, InRuns, Weights, digest
from pulsecast.codec.parallel import ordered_map
from pulsecast.codec.patch import differ, frames
from pulsecast.codec.patch.budget import Budget, BudgetedWeights
from pulsecast.codec.patch.coded import Coded
from pulsecast.codec.patch.container import PatchWriter
from pulsecast.codec.patch.differ import Side
from pulsecast.codec.patch.host_copy import HostCopy, View
from pulsecast.node.options import Options
from pulsecast.node.publish.choice import USUAL_PATCH_SHARE
from pulsecast.node.publish.segmenter import Announce, Segmenter
from pulsecast.node.runtime.state import StateFolder
from pulsecast.node.store.local import LocalVersion, RemoteWeights
from pulsecast.node.store.staging import Staging
from pulsecast.node.store.store import Store
from pulsecast.protocol.wire import records
from pulsecast.protocol.wire.records import File, Manifest, Order, Version
from pulsecast.protocol.wire.segments import StreamHeader

RUNS_AHEAD = 2  # for each thread; if most weights change, each is as large as its blocks
BUDGET_AIM = 0.97  # so that the first try usually fits
BUDGET_SLACK = 0.85  # a patch smaller than this is tried once more, with more in it

log = logging.getLogger("pulsecast")


class PatchStream(NamedTuple):
    """What is needed to send a patch while it is being made."""

    order: Order
    attempt: int
    announce: Announce


class EncodedVersion(NamedTuple):
    """A version that is ready to be signed."""

    base: LocalVersion | None
    table: BlockTable
    weights: Weights
    host: HostCopy | None = None  # that now holds it
    staging: Staging | None = None  # its folder, if it has no patch
    scratch: bytes = bytes(32)  # the name that its patch is stored under, so far
    patch_bytes: int = 0
    is_fast: bool = False
    segmenter: Segmenter | None = None
    owed: int = 0


class Encoder:
    """Makes a publisher's patches, and keeps its host copy. Its methods block, one at a time."""

    def __init__(
        self, store: Store, state: StateFolder, options: Options, budget: Budget | None
    ) -> None:
        self._store, self._state, self._budget = store, state, budget
        self._threads, self._tuning = options.threads, options.tuning
        self.part_runs = 0  # the most runs of blocks that any worker's part is in
        self._keeps_no_copy = store.is_on_disk and options.store == "disk"
        self._bytes_per_change = 1.0
        self._unchecked_patterns = [*budget.exempt, *budget.weights] if budget else []

    def encode(
        self,
        base: LocalVersion | None,
        weights: Weights,
        listing: Listing,
        in_full: bool = False,
        is_fast: bool = False,
        stream: PatchStream | None = None,
    ) -> EncodedVersion:
        """Follow it with `sign` or `abandon`. `base` stays what it was, whatever happens."""
        for pattern in self._unchecked_patterns:
            if not fnmatch.filter(weights.layout.tensors, pattern):
                log.warning("the budget's pattern %r matches no tensor", pattern)
        self._unchecked_patterns = []
        if base is None:
            return self._whole(weights, listing)
        if self._budget is None or in_full:
            return self._diff(base, weights, is_fast, stream)
        return self._fit(
            base, BudgetedWeights(base, weights, self._budget, self._threads), self._budget
        )

    def sign(
        self, encoded: EncodedVersion, listing: Listing, step: int, order: Order, heartbeat: int
    ) -> Version:
        """When this returns, a restart would find all that is needed to serve the version.

        It is then the applied version too, unless it was read from files and has a patch. The node
        then applies that patch to its own folder, as it does after a restart.
        """
        store, table, state = self._store, encoded.table, self._state
        content, version = store.content, None
        try:
            manifest = Manifest(
                *order,
                step=step,
                result=table.version,
                table_bytes=table.size_bytes,
                layout=table.layout.hash,
                blocks=len(table.hashes),
                model_bytes=table.layout.size_bytes,
                files=tuple(File(e.name, e.blob, e.blob_bytes) for e in listing.entries),
                **self._patch_fields(encoded),
            )
            version = Version.sign(manifest, state.key, heartbeat)
            for name, blob in listing.blobs.items():
                if not (encoded.base and name in encoded.base.listing.blobs):
                    content.put_blob(name, blob)
            content.remember(table)
            state.facts.has_published = True
            state.save_facts()
            if encoded.base:
                if encoded.scratch != version.patch_name:
                    content.patches.rename(encoded.scratch, version.patch_name)
                content.patches.sync(version.patch_name)
            content.sync(version)
            stored = encoded.staging and store.commit(version, table, listing, encoded.staging)
        except BaseException:
            self.abandon(encoded)
            if version and not encoded.staging:  # a commit that failed late may have gone through
                content.forget([version.id], [])
            raise
        if encoded.host or isinstance(encoded.weights, RemoteWeights):
            weights = View(encoded.host) if encoded.host else encoded.weights
            store.expose_own(version, table, listing, weights)
        elif stored:
            store.expose(stored)
        return version

    def abandon(self, encoded: EncodedVersion) -> None:
        if encoded.segmenter:
            encoded.segmenter.abandon()
        self._store.content.patches.delete(encoded.scratch)
        if encoded.staging:
            encoded.staging.discard()

    def _whole(self, weights: Weights, listing: Listing) -> EncodedVersion:
        """A version with no patch, which has to be stored before it is announced."""
        store, blocks, host = self._store, weights.layout.blocks, self._host_for(weights)
        staging = store.weights.stage(listing) if store.is_on_disk else None

        def keep(index: int) -> bytes:
            store.check_running()
            if host:
                host.take(index, weights)
            data = host.blocks[index] if host else weights.read(blocks[index])
            name = digest(data)
            if host:
                host.hashes[index] = name
            if staging:
                staging.write(index, data, name)
            return name

        try:
            hashes = Hashes.of(ordered_map(keep, range(len(blocks)), self._threads))
        except BaseException:
            if staging:
                staging.discard()
            raise
        return EncodedVersion(None, BlockTable(weights.layout, hashes), weights, host, staging)

    def _diff(
        self, base: LocalVersion, weights: Weights, is_fast: bool, stream: PatchStream | None
    ) -> EncodedVersion:
        store, size = self._store, 0
        is_alike = base.layout.hash == weights.layout.hash
        segmenter = self._segmenter(base, is_fast, stream) if stream and is_alike else None
        scratch = segmenter.header.name if segmenter else secrets.token_bytes(32)
        encoded = EncodedVersion(base, base.table, weights, scratch=scratch, segmenter=segmenter)

        def write(data: bytes) -> None:
            nonlocal size
            store.check_running()
            store.content.patches.write(scratch, size, data)
            size += len(data)
            if segmenter:
                segmenter.wrote(data)

        host, coded = self._code(base, weights, is_fast)
        try:
            count = len(weights.layout.blocks)
            writer = PatchWriter(write, count, segmenter.framed if segmenter else None)
            table = differ.assemble(Side(base, base.table), Side(weights), coded, writer)
        except BaseException:
            self.abandon(encoded)
            raise
        finally:
            coded.close()  # type: ignore[attr-defined]
        return encoded._replace(table=table, host=host, patch_bytes=size, is_fast=is_fast)

    def _code(
        self, base: LocalVersion, weights: Weights, is_fast: bool
    ) -> tuple[HostCopy | None, Iterator[Coded]]:
        """The blocks' frames, and the host copy that holds the version once all are taken."""
        old, hashes, threads = base.weights, base.table.hashes, self._threads
        is_here = not isinstance(weights, RemoteWeights)  # or this process would keep all of it
        if is_here and isinstance(old, View) and old.layout.hash == weights.layout.hash:

            def code(run: Numbers) -> Coded:
                return differ.encode_in_place(old, hashes.at(run), weights, run, is_fast)

            most_bytes = RUN_BYTES if old.host.own(weights) else COPIED_RUN_BYTES
            runs = old.layout.runs(threads, most_bytes=most_bytes)
            return old.host, ordered_map(code, runs, threads, RUNS_AHEAD)
        if isinstance(weights, RemoteWeights) and (there := weights.coded_against(base, is_fast)):
            return None, there
        host, is_alike = self._host_for(weights), old.layout.hash == weights.layout.hash
        if is_alike and not host and isinstance(old, InRuns) and isinstance(weights, InRuns):
            files = partial(differ.encode_files, old, base.table, weights, is_fast=is_fast)
            runs = base.layout.runs(threads, most_bytes=COPIED_RUN_BYTES)
            return None, ordered_map(files, runs, threads, RUNS_AHEAD)
        encode_change = partial(frames.encode_for_nodes, is_fast=is_fast)
        coded = differ.encode_blocks(Side(base, base.table), weights, threads, encode_change)
        return host, _keeping(coded, host, weights) if host else coded

    def _host_for(self, weights: Weights) -> HostCopy | None:
        """A publisher that reads files into a disk store keeps none, and needs little memory."""
        if isinstance(weights, View):
            return weights.host
        if isinstance(weights, RemoteWeights):
            return None
        is_from_memory = isinstance(weights, BudgetedWeights) and isinstance(weights.new, View)
        return HostCopy(weights.layout) if is_from_memory or not self._keeps_no_copy else None

    def _segmenter(self, base: LocalVersion, is_fast: bool, stream: PatchStream) -> Segmenter:
        last = base.version.manifest
        expected = last.patch_bytes or round(USUAL_PATCH_SHARE * last.model_bytes)
        size = self._piece_bytes(expected, is_fast)
        header = StreamHeader(*stream.order, stream.attempt, base.version.id, size)
        return Segmenter(header, expected, self._state.key, stream.announce)

    def _fit(self, base: LocalVersion, trimmed: BudgetedWeights, budget: Budget) -> EncodedVersion:
        """Guess the count from the last patch's cost per change, and measure what it gives."""
        most, limit = min(trimmed.most_by_share, trimmed.changes), budget.size_bytes
        may_grow, shrink = True, BUDGET_AIM
        count = most if limit is None else int(BUDGET_AIM * limit / self._bytes_per_change)
        while True:
            count = min(max(count, 1), most)
            trimmed.allow(count)
            encoded = self._diff(base, trimmed, False, None)._replace(owed=trimmed.owed)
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

    def _piece_bytes(self, patch_bytes: int, is_fast: bool) -> int:
        """On fast links a piece costs more to handle than to send, so small ones do not pay."""
        usual = max(records.piece_bytes_for(patch_bytes), records.GOOD_PIECE_BYTES * is_fast)
        return self._tuning.piece_bytes or records.finer_for_parts(
            usual, patch_bytes, self.part_runs
        )

    def _patch_fields(self, encoded: EncodedVersion) -> dict[str, Any]:
        if encoded.base is None:
            return {}
        segmenter, patches = encoded.segmenter, self._store.content.patches
        if segmenter and (hashes := segmenter.finish()):
            size, stream = segmenter.header.piece_bytes, segmenter.header.name
        else:
            size, stream = self._piece_bytes(encoded.patch_bytes, encoded.is_fast), None
            pieces = (
                patches.read(encoded.scratch, at, size)
                for at in range(0, encoded.patch_bytes, size)
            )
            hashes = b"".join(map(records.piece_hash, pieces))
        return {
            "previous": encoded.base.version.id,
            "base": encoded.base.table.version,
            "patch_bytes": encoded.patch_bytes,
            "piece_bytes": size,
            "piece_hashes": hashes,
            "owed": encoded.owed,
            "stream": stream,
        }


def _keeping(coded: Iterable[Coded], host: HostCopy, weights: Weights) -> Iterator[Coded]:
    for index, block in enumerate(coded):
        host.take(index, weights)
        host.hashes[index] = block.results[0]
        yield block
