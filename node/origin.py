"""Making and signing versions on a publisher's node.

A version is stored before it is announced. The publisher then applies its own patch as any worker
does, so the next patch is always against what was really published.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pulsecast.codec.differ import Side, write_patch
from pulsecast.codec.errors import IncompleteCheckpointError
from pulsecast.codec.listing import Listing
from pulsecast.codec.table import BlockTable, Weights
from pulsecast.codec.units import human_bytes
from pulsecast.node.errors import NodeError
from pulsecast.node.service import Service
from pulsecast.node.store.held import Held
from pulsecast.node.store.vaults import Draft
from pulsecast.protocol import events, records
from pulsecast.protocol.records import File, Manifest, Order, Version

FIND_SWARM_S = 10.0  # for workers to redial a publisher that has lost its weights
ASK_SWARM_S = 2.0  # for known peers to say whether there is a later version than ours
RECOVERY_STALL_S = 8.0
LINGER_S = 10.0  # without progress

log = logging.getLogger("pulsecast")


@dataclass(frozen=True)
class PublishedVersion:
    step: int
    hash: str
    sequence: int  # counts versions, and unlike `step` never goes back
    model_bytes: int
    patch_bytes: int  # 0 for a version that workers can get only as a snapshot


class _Encoded(NamedTuple):
    table: BlockTable
    draft: Draft | None = None  # for a version with no patch
    scratch: bytes = bytes(32)  # the patch's name on the shelf, until it has a manifest
    patch_bytes: int = 0


class Origin:
    def __init__(self, service: Service) -> None:
        assert service.core and service.core.signer
        self._service, self._core, self._signer = service, service.core, service.core.signer
        self._store = service.store
        self._turn = asyncio.Lock()
        self._has_looked = False
        self._reasserting: asyncio.Task[PublishedVersion] | None = None
        service.on_outranked = self._outranked

    async def publish(
        self,
        weights: Weights,
        listing: Listing,
        step: int | None,
        is_intact: Callable[[], bool] = lambda: True,
    ) -> PublishedVersion:
        """Returns once the version is signed and announced. `weights` is not read after that."""
        if not weights.layout.tensors:
            raise NodeError("there are no tensors to publish")
        async with self._turn:
            await self._catch_up()
            base, history = self._store.held, self._core.history
            if step is None:
                step = base.version.manifest.step + 1 if base else 0
            try:
                encoded = await self._service.worker.in_turn(self._encode, base, weights, listing)
                if not is_intact():
                    self._abandon(encoded)
                    raise IncompleteCheckpointError(f"step {step} changed while it was being read")
                if (
                    base
                    and base.version is history.newest
                    and _repeats(base, encoded, listing, step)
                ):
                    self._abandon(encoded)
                    log.info("step %d is already published", step)
                    return describe(base.version)
                order, heartbeat = self._signer.next_order(), self._signer.next_heartbeat()
                fields = (base, encoded, listing, step, order, heartbeat)
                version = await self._service.worker.in_turn(self._sign_and_store, *fields)
            except OSError as error:
                raise NodeError(f"cannot store step {step}: {error.strerror or error}") from None
            self._service.emit(events.Published(version, applied=encoded.draft is not None))
            self._service.reporter.save()
            self._service.worker.warm_up(block.dtype for block in weights.layout.blocks)
            _log(version.manifest)
            return describe(version)

    async def linger(self) -> None:
        """Stay until the neighbours have the last version, for as long as they are getting it."""
        core, transport = self._core, self._service.transport

        def delivered() -> bool:
            newest = core.history.newest
            neighbours = core.context.neighbours.values()
            done = core.history.applied is newest or not core.follower.working
            return newest is None or (done and all(n.applied == newest.id for n in neighbours))

        sent = -1 << 20
        while transport.upload.total - sent > 16 << 10:
            sent = transport.upload.total
            if await self._service.until(delivered, LINGER_S):
                return

    async def _catch_up(self) -> None:
        """Patch against the swarm's newest version if it can be had, from disk or from peers."""
        service, core, state = self._service, self._core, self._service.enrolment.state
        if not self._has_looked:
            self._has_looked = True
            lost = state.only_key_survives or (state.facts.has_published and not self._store.held)
            known = state.contacts() or service.enrolment.bootstrap
            wait_s = FIND_SWARM_S if lost else ASK_SWARM_S if known else 0.0
            if lost:
                log.info("looking for the swarm, to go on from its last version")
            neighbours = core.context.neighbours.values()
            if await service.until(lambda: any(n.rtt_s < 60 for n in neighbours), wait_s):
                await asyncio.sleep(0.1)
        if self._signer.has_signed and not self._signer.leads:
            await service.until(lambda: not core.follower.working)
            return
        received = -1 << 20
        while core.follower.working or service.transport.download.total - received > 16 << 10:
            received = service.transport.download.total
            alone = not core.context.neighbours and not core.follower.working
            if await service.until(self._is_settled, 0.1 if alone else RECOVERY_STALL_S):
                return
        newest = core.history.newest
        if (
            self._store.held
            and newest
            and self._signer.leads
            and newest is not core.history.applied
        ):
            raise NodeError(service.reporter.last_error or "the last version is not stored yet")

    def _is_settled(self) -> bool:
        return (
            self._core.history.applied is self._core.history.newest
            and not self._core.follower.working
        )

    def _encode(self, base: Held | None, weights: Weights, listing: Listing) -> _Encoded:
        if base is None:
            draft, table = self._store.copy_in(weights, listing)
            return _Encoded(table, draft)
        shelf, scratch, size = self._store.archive.patches, secrets.token_bytes(32), 0

        def write(data: bytes) -> None:
            nonlocal size
            self._store.check_running()
            shelf.write(scratch, size, data)
            size += len(data)

        try:
            old = Side(base, base.table)
            table = write_patch(old, Side(weights), write, self._service.options.threads)
        except BaseException:
            shelf.delete(scratch)
            raise
        return _Encoded(table, None, scratch, size)

    def _sign_and_store(
        self,
        base: Held | None,
        encoded: _Encoded,
        listing: Listing,
        step: int,
        order: Order,
        heartbeat: int,
    ) -> Version:
        archive, table, state = self._store.archive, encoded.table, self._service.enrolment.state
        manifest = Manifest(
            *order,
            step=step,
            result=table.version,
            table_bytes=len(table.encode()),
            layout=table.layout.hash,
            blocks=len(table.hashes),
            model_bytes=table.layout.size_bytes,
            files=tuple(File(*entry) for entry in listing.entries),
            **(self._patch_fields(base, encoded) if base else {}),
        )
        version = Version.sign(manifest, state.key, heartbeat)
        try:
            for name, blob in {**listing.blobs, table.version: table.encode()}.items():
                archive.put_blob(name, blob)
            if not state.facts.has_published:
                state.facts.has_published = True
                state.save_facts()
            if encoded.draft:
                self._store.adopt(version, table, encoded.draft)
            else:
                archive.patches.rename(encoded.scratch, version.id)
                archive.patches.sync(version.id)
                archive.sync(version)
        except BaseException:
            self._abandon(encoded)
            if not encoded.draft:  # a commit that failed late may have gone through
                archive.forget([version.id], [])
            raise
        return version

    def _abandon(self, encoded: _Encoded) -> None:
        self._store.archive.patches.delete(encoded.scratch)
        if encoded.draft:
            self._store.vault.discard(encoded.draft)

    def _patch_fields(self, base: Held, encoded: _Encoded) -> dict[str, Any]:
        shelf, size = self._store.archive.patches, records.piece_bytes_for(encoded.patch_bytes)
        starts = range(0, encoded.patch_bytes, size)
        hashes = [records.piece_hash(shelf.read(encoded.scratch, at, size)) for at in starts]
        return {
            "previous": base.version.id,
            "base": base.table.version,
            "patch_bytes": encoded.patch_bytes,
            "piece_bytes": size,
            "piece_hashes": b"".join(hashes),
        }

    def _outranked(self) -> None:
        """Publish our version again, in an epoch later than the one that an earlier run left."""
        held = self._store.held
        if held and not self._turn.locked():
            again = self.publish(held, held.listing, held.version.manifest.step)
            self._reasserting = asyncio.create_task(again)


def describe(version: Version) -> PublishedVersion:
    manifest = version.manifest
    sizes = manifest.model_bytes, manifest.patch_bytes
    return PublishedVersion(manifest.step, manifest.result.hex(), manifest.sequence, *sizes)


def _repeats(base: Held, encoded: _Encoded, listing: Listing, step: int) -> bool:
    before = base.table.version, base.listing.entries, base.version.manifest.step
    return before == (encoded.table.version, listing.entries, step)


def _log(manifest: Manifest) -> None:
    size = human_bytes(manifest.model_bytes)
    if manifest.patch_bytes:
        share = manifest.patch_bytes / max(manifest.model_bytes, 1)
        size = f"a patch of {human_bytes(manifest.patch_bytes)}, {share:.2%} of {size}"
    log.info("published step %d: %s, %s", manifest.step, manifest.result.hex()[:12], size)
