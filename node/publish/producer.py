"""Making and signing versions on a publisher's node.

A version's patch and manifest are stored before it is announced. Its folder is written afterwards.
Each patch is against what was really published.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pulsecast.codec.errors import CodecError, IncompleteCheckpointError
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.table import Weights
from pulsecast.codec.patch.budget import Budget
from pulsecast.codec.patch.host_copy import HostCopy, View
from pulsecast.codec.units import human_bytes
from pulsecast.node import journal, tasks
from pulsecast.node.errors import NodeError
from pulsecast.node.publish import vetting
from pulsecast.node.publish.choice import Codec, choose
from pulsecast.node.publish.encoder import EncodedVersion, Encoder, PatchStream
from pulsecast.node.runtime.service import Service
from pulsecast.node.store.local import LocalVersion
from pulsecast.protocol import events
from pulsecast.protocol.context import Neighbour
from pulsecast.protocol.core import Core
from pulsecast.protocol.versions.signer import Signer
from pulsecast.protocol.wire.records import Manifest, Version

FIND_SWARM_S = 10.0  # for workers to redial a publisher that has lost its weights
ASK_SWARM_S = 3.0  # for known peers to say whether there is a later version than ours
RECOVERY_STALL_S = 8.0  # with nothing arriving, after which the swarm cannot help
TELL_S = 5.0  # for the workers to hear that the run has gone back

log = logging.getLogger("pulsecast")


@dataclass(frozen=True)
class PublishedVersion:
    """A version that has been signed and announced."""

    step: int
    hash: str
    epoch: int  # grows with each start of the publisher
    sequence: int  # counts versions; (epoch, sequence), unlike `step`, never goes back
    model_bytes: int
    patch_bytes: int  # 0 for a version that workers can get only as a snapshot
    owed_weights: int  # that a budget held back


class Producer:
    """Turns weights into signed, announced versions, one at a time. Use it on the node's loop."""

    def __init__(self, service: Service, budget: Budget | None, codec: Codec) -> None:
        self._service, self._store, self._codec = service, service.store, codec
        self._encoder = Encoder(self._store, service.endpoint.state, service.options, budget)
        self._turn = asyncio.Lock()
        self._has_looked = False

    @property
    def host_copy(self) -> HostCopy | None:
        """What the next version is best compared with. Any thread may ask."""
        local = self._store.applied
        return local.weights.host if local and isinstance(local.weights, View) else None

    @property
    def last_listing(self) -> Listing | None:
        """Of the last version, if that is at hand. Any thread may ask."""
        local, newest = self._store.applied, self._core.history.newest
        is_own = local and local.version is newest and not self._core.history.is_inherited
        return local.listing if local and is_own else None

    @property
    def last_stored(self) -> Weights | None:
        """Any thread may read it, until it raises `DamagedBlockError` for having been replaced."""
        return self._store.applied

    def may_go_back_to(self, step: int) -> bool:
        """Whether workers may hold this step or a later one. Any thread may ask."""
        if newest := self._core.history.newest:
            return step <= newest.manifest.step
        is_heir = self._service.endpoint.state.only_key_survives or self._core.context.grant.former
        return bool(is_heir) and not self._has_looked

    async def tell_workers(self, version: PublishedVersion) -> None:
        """Returns once the live workers have heard of this version, or have had time to."""
        core, order = self._core, (version.epoch, version.sequence)
        await self._service.until(lambda: core.reports.all_know_of(order), TELL_S)

    @property
    def _core(self) -> Core:
        assert self._service.core
        return self._service.core

    @property
    def _signer(self) -> Signer:
        assert self._core.signer
        return self._core.signer

    async def publish(
        self,
        weights: Weights,
        listing: Listing,
        step: int | None,
        is_intact: Callable[[], bool] = lambda: True,
        in_full: bool = False,
        new_layout: bool = False,
    ) -> PublishedVersion:
        """Returns once the version is signed and announced.

        After that `weights` may change, and is read only to heal a block that has rotted.
        """
        if not weights.layout.tensors:
            raise NodeError("there are no tensors to publish")
        async with self._turn:
            service, history = self._service, self._core.history
            self._offer_for_repair(weights)
            last, base = await self._catch_up()
            if step is None:
                step = last.manifest.step + 1 if last else 0
            is_fast, stream = self._plan()
            self._encoder.part_runs = self._core.reports.most_runs()
            # With a host copy to patch against, nothing needs the disk to have caught up.
            is_apart = self._store.is_on_disk and base is not None and base.folder is None
            run = service.storage.apart if is_apart else service.storage.in_turn

            def encode() -> EncodedVersion | None:
                before = None if history.is_inherited else base or self._store.applied
                if before and not new_layout:
                    vetting.check_against_last(before.listing, listing)
                encoded = self._encoder.encode(base, weights, listing, in_full, is_fast, stream)
                try:
                    if not is_intact():
                        raise IncompleteCheckpointError(
                            f"step {step} changed while it was being read"
                        )
                    if not encoded.owed:
                        vetting.check_head(listing, weights, encoded.table)
                except CodecError:
                    self._encoder.abandon(encoded)
                    raise
                is_last = base and base.version is history.newest and not history.is_inherited
                if base and is_last and _repeats(base, encoded, listing, step):
                    self._encoder.abandon(encoded)
                    return None
                return encoded

            has_parts = self._core.carrying.is_among_parts

            def sign(encoded: EncodedVersion, *rest: Any) -> tuple[Version, events.Located | None]:
                version = self._encoder.sign(encoded, listing, step, *rest)
                return version, self._store.content.locate(version) if has_parts and base else None

            try:
                if (encoded := await run(encode)) is None:
                    assert base
                    log.info("step %d is already published", step)
                    return describe(base.version)
                order, heartbeat = self._signer.next_order(), self._signer.next_heartbeat()
                version, located = await run(sign, encoded, order, heartbeat)
            except OSError as error:
                raise NodeError(f"cannot store step {step}: {error.strerror or error}") from None
            applied = self._store.applied
            is_applied = bool(applied and applied.version is version)
            service.emit(events.Published(version, is_applied, located))
            self._offer_for_repair(weights)  # the new patch may vouch for more of its blocks
            service.reporter.save()
            service.storage.warm_up(weights.layout.dtypes)
            _log(version.manifest, service.model)
            return describe(version)

    def _plan(self) -> tuple[bool, PatchStream | None]:
        """Whether to use the fast method, and how to send pieces early if that is to be done."""
        service, order, loop = self._service, self._signer.next_order(), asyncio.get_running_loop()
        last = newest.manifest if (newest := self._core.history.newest) else None
        choice = choose(self._codec, self._core.reports, service.options, order[1], last)

        def announce(news: tuple[bytes, bytes, dict[int, bytes]] | None) -> None:
            if news:
                service.storage.remember(*news[1:])
            service.emit(events.Encoded(news[0]) if news else events.Abandoned())

        def from_thread(news: tuple[bytes, bytes, dict[int, bytes]] | None) -> None:
            loop.call_soon_threadsafe(announce, news)

        stream = PatchStream(order, self._signer.next_heartbeat(), from_thread)
        return choice.is_fast, stream if choice.is_streamed else None

    async def linger(self) -> None:
        """Stay until the neighbours have the last version, for as long as they are getting it."""
        core, transport = self._core, self._service.transport

        def delivered() -> bool:
            newest = core.history.newest
            neighbours = core.context.neighbours.values()
            done = core.history.applied is newest or not core.follower.working
            return newest is None or (done and all(_has(n, newest) for n in neighbours))

        sent = -1 << 20
        # A neighbour that cannot store what it gets would fetch it again for ever.
        newest, count = core.history.newest, len(core.context.neighbours)
        most = transport.upload.total + 2 * count * (newest.manifest.model_bytes if newest else 0)
        while sent + (16 << 10) < transport.upload.total <= most:
            sent = transport.upload.total
            if await self._service.until(delivered, self._service.options.tuning.linger_s):
                return

    def _offer_for_repair(self, weights: Weights) -> None:
        """The trainer's own copy may be the only sound one of a block."""
        if not isinstance(weights, LocalVersion):
            self._store.trainers_copy = weights
            self._service.emit(events.BlocksFound())

    async def _catch_up(self) -> tuple[Version | None, LocalVersion | None]:
        """The last version, and the weights to patch against if there are any."""
        if not await self._reach_newest():
            if not self._core.follower.damaged:
                raise NodeError(
                    self._service.reporter.last_error or "the last version is not stored yet"
                )
            log.warning("no sound copy of the last version is left, so this one goes out whole")
            return self._core.history.newest, None
        applied = self._store.applied
        return applied.version if applied else None, applied

    async def _reach_newest(self) -> bool:
        """Get the swarm's newest version, from disk or from peers. False if it is our own, and
        cannot be had."""
        service, core, state = self._service, self._core, self._service.endpoint.state
        if not self._has_looked:
            self._has_looked = True
            has_gone_before = state.facts.has_published or core.context.grant.former
            lost = state.only_key_survives or (has_gone_before and not self._store.applied)
            known = core.address_book.entries and (has_gone_before or not state.facts.signer)
            wait_s = FIND_SWARM_S if lost else ASK_SWARM_S if known else 0.0
            if lost:
                log.info("looking for the swarm, to go on from its last version")
            neighbours = core.context.neighbours.values()
            if await service.until(lambda: any(n.rtt_s < 60 for n in neighbours), wait_s):
                await asyncio.sleep(0.1)
        if self._signer.has_signed and not self._signer.leads:
            await service.until(lambda: not core.follower.working)
            return True
        received = -1 << 20
        while core.follower.working or service.transport.download.total - received > 16 << 10:
            received = service.transport.download.total
            alone = not core.context.neighbours and not core.follower.working
            if await service.until(self._is_settled, 0.1 if alone else RECOVERY_STALL_S):
                return True
        return self._is_settled() or not self._signer.leads

    def _is_settled(self) -> bool:
        newest, follower = self._core.history.newest, self._core.follower
        reached = newest is None or newest is self._core.history.applied
        return (reached or bool(newest and newest.id in follower.unusable)) and not follower.working

    def outranked(self) -> None:
        """Publish our version again, in an epoch later than the one that an earlier run left."""
        if self._store.applied and not self._turn.locked():
            tasks.spawn(self._reassert(self._store.applied))

    async def _reassert(self, local: LocalVersion) -> None:
        try:
            await self.publish(local, local.listing, local.version.manifest.step, new_layout=True)
        except (NodeError, CodecError) as error:  # the core will say that we are outranked again
            self._service.reporter.error(str(error))


def describe(version: Version) -> PublishedVersion:
    manifest = version.manifest
    sizes = manifest.model_bytes, manifest.patch_bytes, manifest.owed
    return PublishedVersion(manifest.step, manifest.result.hex(), *version.order, *sizes)


def _has(neighbour: Neighbour, version: Version) -> bool:
    """A selective one may never apply it."""
    manifest, anchor = version.manifest, neighbour.anchor
    lacking = (1 << manifest.pieces) - 1 & ~neighbour.pieces.get(version.id, 0)
    has_blocks = neighbour.blocks.bit_count() >= manifest.blocks if anchor else neighbour.applied
    is_content = neighbour.is_selective and has_blocks and (anchor == version.id or not lacking)
    return neighbour.applied == version.id or bool(is_content)


def _repeats(base: LocalVersion, encoded: EncodedVersion, listing: Listing, step: int) -> bool:
    before = base.table.version, base.listing.entries, base.version.manifest.step
    return before == (encoded.table.version, listing.entries, step)


def _log(manifest: Manifest, model: str) -> None:
    size = human_bytes(manifest.model_bytes)
    if manifest.patch_bytes:
        share = manifest.patch_bytes / max(manifest.model_bytes, 1)
        size = f"a patch of {human_bytes(manifest.patch_bytes)}, {share:.2%} of {size}"
    if manifest.owed:
        size += f"; {manifest.owed:,} weights are still owed"
    step, name = manifest.step, manifest.result.hex()
    text = f"published step {step}: {name[:12]}, {size}"
    journal.record("published", text, model, step=step, hash=name, patch_bytes=manifest.patch_bytes)
