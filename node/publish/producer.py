"""Making and signing versions on a publisher's node.

A version is stored before it is announced. The publisher then applies its own patch as any worker
does, so the next patch is always against what was really published.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from pulsecast.codec.errors import CodecError, IncompleteCheckpointError
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.table import Weights
from pulsecast.codec.patch.budget import Budget
from pulsecast.codec.units import human_bytes
from pulsecast.node import journal
from pulsecast.node.errors import NodeError
from pulsecast.node.publish.encoder import Encoded, Encoder
from pulsecast.node.runtime.service import Service
from pulsecast.node.store.local import LocalVersion
from pulsecast.protocol import events
from pulsecast.protocol.records import Manifest, Version

FIND_SWARM_S = 10.0  # for workers to redial a publisher that has lost its weights
ASK_SWARM_S = 3.0  # for known peers to say whether there is a later version than ours
RECOVERY_STALL_S = 8.0
LINGER_S = 10.0  # without progress

log = logging.getLogger("pulsecast")


@dataclass(frozen=True)
class PublishedVersion:
    step: int
    hash: str
    epoch: int  # grows with each start of the publisher
    sequence: int  # counts versions; (epoch, sequence), unlike `step`, never goes back
    model_bytes: int
    patch_bytes: int  # 0 for a version that workers can get only as a snapshot
    owed_weights: int  # that a budget held back


class Producer:
    def __init__(self, service: Service, budget: Budget | None) -> None:
        assert service.core and service.core.signer
        self._service, self._core, self._signer = service, service.core, service.core.signer
        self._store = service.store
        self._encoder = Encoder(
            self._store, service.endpoint.state, service.options.threads, budget
        )
        self._turn = asyncio.Lock()
        self._has_looked = False
        self._reasserting: asyncio.Task[None] | None = None  # the loop holds tasks only weakly
        service.on_outranked = self._outranked

    async def publish(
        self,
        weights: Weights,
        listing: Listing,
        step: int | None,
        is_intact: Callable[[], bool] = lambda: True,
        in_full: bool = False,
    ) -> PublishedVersion:
        """Returns once the version is signed and announced. `weights` is not read after that."""
        if not weights.layout.tensors:
            raise NodeError("there are no tensors to publish")
        async with self._turn:
            await self._catch_up()
            base, history = self._store.applied, self._core.history
            if step is None:
                step = base.version.manifest.step + 1 if base else 0
            try:
                encoded = await self._service.storage.in_turn(
                    self._encoder.encode, base, weights, listing, in_full
                )
                if not is_intact():
                    self._encoder.abandon(encoded)
                    raise IncompleteCheckpointError(f"step {step} changed while it was being read")
                is_newest = base is not None and base.version is history.newest
                if base and is_newest and _repeats(base, encoded, listing, step):
                    self._encoder.abandon(encoded)
                    log.info("step %d is already published", step)
                    return describe(base.version)
                order, heartbeat = self._signer.next_order(), self._signer.next_heartbeat()
                fields = (encoded, listing, step, order, heartbeat)
                version = await self._service.storage.in_turn(self._encoder.sign, *fields)
            except OSError as error:
                raise NodeError(f"cannot store step {step}: {error.strerror or error}") from None
            self._service.emit(events.Published(version, applied=encoded.staging is not None))
            self._service.reporter.save()
            self._service.storage.warm_up(block.dtype for block in weights.layout.blocks)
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
        # A neighbour that cannot store what it gets would fetch it again for ever.
        newest, count = core.history.newest, len(core.context.neighbours)
        most = transport.upload.total + 2 * count * (newest.manifest.model_bytes if newest else 0)
        while sent + (16 << 10) < transport.upload.total <= most:
            sent = transport.upload.total
            if await self._service.until(delivered, LINGER_S):
                return

    async def _catch_up(self) -> None:
        """Patch against the swarm's newest version if it can be had, from disk or from peers."""
        service, core, state = self._service, self._core, self._service.endpoint.state
        if not self._has_looked:
            self._has_looked = True
            lost = state.only_key_survives or (
                state.facts.has_published and not self._store.applied
            )
            known = state.contacts() or service.endpoint.bootstrap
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
        if self._signer.leads and not self._is_settled():
            raise NodeError(service.reporter.last_error or "the last version is not stored yet")

    def _is_settled(self) -> bool:
        newest, follower = self._core.history.newest, self._core.follower
        reached = newest is None or newest is self._core.history.applied
        return (reached or bool(newest and newest.id in follower.unusable)) and not follower.working

    def _outranked(self) -> None:
        """Publish our version again, in an epoch later than the one that an earlier run left."""
        if self._store.applied and not self._turn.locked():
            self._reasserting = asyncio.create_task(self._reassert(self._store.applied))

    async def _reassert(self, local: LocalVersion) -> None:
        try:
            await self.publish(local, local.listing, local.version.manifest.step)
        except (NodeError, CodecError) as error:  # the core will say that we are outranked again
            self._service.reporter.error(str(error))


def describe(version: Version) -> PublishedVersion:
    manifest = version.manifest
    sizes = manifest.model_bytes, manifest.patch_bytes, manifest.owed
    return PublishedVersion(manifest.step, manifest.result.hex(), *version.order, *sizes)


def _repeats(base: LocalVersion, encoded: Encoded, listing: Listing, step: int) -> bool:
    before = base.table.version, base.listing.entries, base.version.manifest.step
    return before == (encoded.table.version, listing.entries, step)


def _log(manifest: Manifest) -> None:
    size = human_bytes(manifest.model_bytes)
    if manifest.patch_bytes:
        share = manifest.patch_bytes / max(manifest.model_bytes, 1)
        size = f"a patch of {human_bytes(manifest.patch_bytes)}, {share:.2%} of {size}"
    if manifest.owed:
        size += f"; {manifest.owed:,} weights are still owed"
    step, name = manifest.step, manifest.result.hex()
    text = f"published step {step}: {name[:12]}, {size}"
    journal.record("published", text, step=step, hash=name, patch_bytes=manifest.patch_bytes)
