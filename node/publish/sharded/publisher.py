"""`ShardedPublisher`: the calls that every rank makes, and keeping the ranks in step."""

import atexit
import contextlib
import dataclasses
import logging
import os
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import InvalidStateError, ThreadPoolExecutor
from functools import partial
from typing import Any, ClassVar, Self

import msgspec

from pulsecast.codec.errors import CodecError
from pulsecast.codec.model.table import digest
from pulsecast.codec.parallel import usable_cores
from pulsecast.codec.patch.frames import warm_up
from pulsecast.node.errors import ClosedError, NodeError
from pulsecast.node.options import PathLike
from pulsecast.node.publish.pipeline import Job, Publication
from pulsecast.node.publish.producer import PublishedVersion
from pulsecast.node.publish.publisher import BlockingPublisher, checked_step
from pulsecast.node.publish.sharded import copies
from pulsecast.node.publish.sharded.agreement import Agreement
from pulsecast.node.publish.sharded.handing import RankHandover
from pulsecast.node.publish.sharded.owner import Owner, Settle, Stop
from pulsecast.node.publish.sharded.plan import Plan, require_agreement
from pulsecast.node.publish.sharded.remote import SIGNER, OwnedWeights, Owners
from pulsecast.node.publish.sharded.source import RankSource, open_source
from pulsecast.node.runtime.status import Status
from pulsecast.node.tensors.distributed.ranks import LostRankError, Ranks
from pulsecast.node.tensors.distributed.shards import Holding
from pulsecast.node.tensors.read.stillness import standing_still

TIMEOUT_S = 300.0  # half of NCCL's own, so that this error comes first
MAX_BEAT_S = 5.0
HOLD_LOOK_S = 0.1  # between looks at whether a rollback holds a version back

log = logging.getLogger("pulsecast")


class _Offer(msgspec.Struct, array_like=True):
    """What a rank says as `publish` begins."""

    step: int | None
    has_changed: bool  # in what it holds, since the plan was made


class _OvertakenError(Exception):
    """A version was taken back while a held rollback kept it waiting."""


class ShardedPublisher:
    """A publisher for a model that is spread over the ranks of a `torch.distributed` group.

    Every rank makes the same calls in the same order, from one thread, and gets the same answers
    and errors. Use it with `with`, or call `open` and `close`. Other keywords are `Publisher`'s;
    only the group's first rank runs a node and uses `state_dir`. If a rank dies, or fails to make
    a call within `timeout` seconds, the others raise `NodeError`. For a Megatron model, `bridge` is
    its `AutoBridge`, or the folder of the Hugging Face model that it was made from.
    """

    # The keywords of `Publisher` that need whole tensors, each with a way round.
    UNSUPPORTED: ClassVar = {
        "transform": "use quantize, or transform the shards and give each as a `Slice`",
        "budget": "publish less often",
    }

    def __init__(
        self,
        state_dir: PathLike,
        group: Any = None,
        *,
        timeout: float = TIMEOUT_S,
        bridge: Any = None,
        **options: Any,
    ) -> None:
        for name, way_round in self.UNSUPPORTED.items():
            if options.get(name) is not None:
                raise NodeError(
                    f"a {name} needs whole tensors; {way_round}, or use a `Publisher` on one rank "
                    "and `contribute` on the others"
                )
        if not timeout > 0:
            raise NodeError(f"timeout must be above 0, not {timeout}")
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)  # as torchrun sets it
        options.setdefault("threads", max(usable_cores() // ranks_here, 1))
        self._node = BlockingPublisher(state_dir, **options)
        self._group, self._timeout_s, self._threads = group, timeout, self._node._options.threads
        self._agreement: Agreement | None = None
        self._reader, self.bridge, self._was_opened = self._node._background, bridge, False

    def open(self) -> Self:
        if self._was_opened:
            raise NodeError("this ShardedPublisher has been opened before; make another")
        self._was_opened, self._stopping = True, threading.Event()
        self._ranks = Ranks(self._group, self._timeout_s)
        self._owner, self._count = Owner(self._threads), 0
        self._owners = Owners(Ranks(self._group, self._timeout_s), self._owner, self._settled)
        self._agreement, self._is_signer = Agreement(self._ranks), self._ranks.rank == SIGNER
        self._handing: RankHandover | None = None
        self._planned_for, self._follows_last = b"", False
        self._last: Publication | None = None
        self._pending = Publication()  # the newest
        self._overtaken: list[Publication] = []  # that will stand for the next version
        self._signing: tuple[Job, Publication, threading.Thread] | None = None
        self._broken: Exception | None = None  # once the signer and the owners cannot talk
        self._helper = ThreadPoolExecutor(1, "pulsecast-signer")
        self._background = threading.Thread(target=self._run, name="pulsecast-ranks", daemon=True)
        self._background.start()
        self._leave_at_exit = atexit.register(partial(self._leave, "its process ended"))
        try:
            self._invite, self._addresses = self._on_signer(
                "open",
                lambda: (self._node.open().invite, self._node.addresses),
                tuple[str, list[str]],
            )
            warm_up(["BF16"])
        except BaseException as error:
            self._leave(repr(error))
            raise
        return self

    def close(self) -> None:
        """See the last version to the neighbours, and write its folder. Raises if it has failed."""
        if self._agreement is None:
            return

        def finish() -> None:
            try:
                self._await_signing(withdraws=True)
                self._node.close()
            finally:
                self._stopping.set()
                self._background.join()

        try:
            failure = self._reader.failure()
            if isinstance(failure, LostRankError):
                raise failure
            self._on_signer("close", finish, None)
        except BaseException as error:
            self._leave(repr(error))
            raise
        if self._overtaken and self._is_signer:
            log.warning("the trainer's last version is not published, since a rollback is held")
        last = None if self._overtaken else self._last
        self._leave(None)
        if failure:
            raise failure
        if last:
            last.result()

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if error is None:
            self.close()
        else:
            self._leave(repr(error))

    @property
    def invite(self) -> str:
        """An invite that leads through the first rank's node. Reading it is no collective."""
        self._running()
        return str(self._invite)

    @property
    def node(self) -> BlockingPublisher:
        """On the first rank: the node itself, whose `status` and `wait_for` need no other rank."""
        return self._node

    @property
    def addresses(self) -> list[str]:
        self._running()
        return list(self._addresses)

    def publish(
        self, weights: Any, step: int | None = None, *, new_layout: bool = False
    ) -> Publication:
        """Hand this rank's shards over and return; encoding and sending go on in the background.

        `weights` is a module, Megatron's list of pipeline chunks, or a mapping whose values are
        DTensors, `Slice`s, lists of those, or whole tensors.
        Its reading waits until the version before has been signed, or is held by a rollback.

        Raises `CheckpointError` if any rank's tensors are not whole, or the ranks disagree, and
        whatever the version before failed with; the next call can then succeed. The rest is as for
        `Publisher.publish`.
        """
        self._reader.settle()
        self._running()
        began_at, reader, frozen = time.monotonic(), self._node._sources, None
        source: RankSource | Exception
        try:
            step = checked_step(step)
            source = open_source(weights, reader, self.bridge, self._is_signer)
        except Exception as error:  # which every rank is to hear of
            source, step = error, step if isinstance(step, int) else None
        except BaseException as error:
            self._leave(repr(error))
            raise
        hand_over = partial(self._publish, source, step, new_layout, began_at)
        if not self._reader.may_read(step):
            if not isinstance(source, Exception):
                reader.note_files(source.files)
            return hand_over()
        if not isinstance(source, Exception) and reader.note_files(source.files):
            frozen = source.shards.freeze()
        # A rank that cannot read later still raises later, so that all ranks stay in step.
        return self._reader.start(frozen, hand_over)

    def wait_for(
        self,
        version: Publication | PublishedVersion,
        workers: int | Collection[str] | None = None,
        share: float | None = None,
        timeout: float | None = None,
    ) -> list[str]:
        """As `Publisher.wait_for`."""
        self._reader.wait()
        work = partial(self._node.wait_for, version, workers, share, timeout)
        return list(self._on_signer("wait_for", work, list[str]))

    def status(self) -> Status:
        """The status of the first rank's node."""

        def once_signed() -> Status:
            self._await_signing(withdraws=False)
            return self._node.status()

        self._reader.wait()
        status: Status = self._on_signer("status", once_signed, Status)
        return status

    def wait_until_read(self) -> None:
        """As `Publisher.wait_until_read`."""
        self._reader.settle()

    def _publish(
        self, source: RankSource | Exception, step: int | None, new_layout: bool, began_at: float
    ) -> Publication:
        if last := self._last:
            self._on_signer("publish", partial(self._await_signing, withdraws=True), None)
            self._last = None
            if last not in self._overtaken:
                last.result()
        self._follows_last, follows_last = False, self._follows_last
        try:
            source, handing, is_new = self._planned(source, step)
            job = partial(Job, step=step, began_at=began_at, new_layout=new_layout)
            return self._hand_over(source, handing, follows_last and not is_new, job)
        except (KeyboardInterrupt, SystemExit) as error:  # it may have left a collective half way
            self._leave(repr(error))
            raise

    def _planned(
        self, source: RankSource | Exception, step: int | None
    ) -> tuple[RankSource, RankHandover, bool]:
        """The source if no rank's is faulty, the way to hand it over, and whether that is new."""
        agreement, quantizer = self._running(), None
        with agreement.sharing("publish", _Offer) as offer:
            if isinstance(source, Exception):
                raise source
            held = digest(msgspec.msgpack.encode(holdings := source.shards.holdings))
            offer.mine = _Offer(step, held != self._planned_for)
        require_agreement(self._ranks, "the step", dict(enumerate(o.step for o in offer.all)))
        if self._handing and not any(each.has_changed for each in offer.all):
            return source, self._handing, False
        self._handing, self._planned_for = None, b""
        with agreement.sharing("plan", tuple[list[Holding], list[Holding]]) as said:
            said.mine = holdings, []
            if recipes := self._node._sources.recipes_for(source.files):
                from pulsecast.node.tensors.distributed import quantized

                said.mine = quantized.quantized_holdings(holdings, recipes), holdings
        require_agreement(
            self._ranks,
            "whether to quantise",
            {r: bool(h[1]) for r, h in enumerate(said.all) if h[0]},
        )
        plan = Plan(self._ranks, [each[0] for each in said.all])
        if recipes:
            quantizer = quantized.ShardQuantizer(self._ranks, [h[1] for h in said.all], recipes)
        self._handing = RankHandover(self._ranks, plan, self._threads, quantizer)
        self._planned_for = held
        return source, self._handing, True

    def _hand_over(
        self, source: RankSource, handing: RankHandover, follows_last: bool, job_of: partial[Job]
    ) -> Publication:
        self._count += 1  # whether or not it succeeds, since a number is released only once
        agreement, plan, number, shards = self._running(), handing.plan, self._count, source.shards
        publication = self._pending = Publication()
        job, goes_back, is_held = None, False, False
        try:
            with agreement.sharing("hand over", tuple[copies.Digests, bool, bool]) as said:
                if self._broken:
                    raise self._broken
                with standing_still(shards.sources, self._threads, shards.frozen) as before:
                    sums = dict(before)
                    self._owner.versions[number] = handing.hand_over(shards, follows_last, sums)
                if self._is_signer:
                    listing = self._node._sources.listing_for(handing.unquantized, *source[1:])
                    job = job_of(OwnedWeights(self._owners, plan, number), listing)
                    goes_back = self._node._vet(job, job.new_layout)
                    is_held = self._node._role.pipeline.is_held
                said.mine = copies.digests_of(sums, plan, self._ranks.rank), goes_back, is_held
            copies.require_alike([each[0] for each in said.all], sums, plan, self._ranks, agreement)
        except Exception:
            self._owner.release([number])
            raise
        self._last, (_, goes_back, is_held) = publication, said.all[SIGNER]
        publication._step.set_result(None if is_held else job_of.keywords["step"])
        while self._overtaken:
            self._overtaken.pop().follow(publication)
        if job:
            submitted = Publication()
            thread = threading.Thread(target=self._sign, args=(job, submitted, number), daemon=True)
            self._signing = job, submitted, thread
            thread.start()
        if goes_back:
            self._on_signer("publish", partial(self._node._tell_workers, publication), None)
        return publication

    def _sign(self, job: Job, submitted: Publication, number: int) -> None:
        """On a thread of the signer's, which waits for as long as a rollback is held."""
        publication = self._pending
        outcome: dict[str, Any] | str | None
        try:
            submitted.follow(self._node._submit(job))
            outcome = dataclasses.asdict(signed := submitted.result())
        except _OvertakenError:
            outcome = None
        except (NodeError, CodecError) as error:
            outcome = str(error)
            with contextlib.suppress(NodeError, CodecError):  # every rank raises it instead
                self._node._role.pipeline.raise_failure()
        try:
            self._owners.tell_all(Settle(number, outcome))
            self._owners.beat()
        except Exception as error:
            if isinstance(outcome, dict):  # a rank was lost, but only once it was signed
                with contextlib.suppress(InvalidStateError):
                    publication._future.set_result(signed)
            self._fail(error)

    def _await_signing(self, withdraws: bool) -> None:
        """On the signer: until the last version is settled, or is seen to wait for a rollback."""
        pipeline = self._node._role.pipeline
        while self._signing and self._signing[2].is_alive():
            job, submitted, thread = self._signing
            if pipeline.is_held and not withdraws:
                return
            if pipeline.withdraw(job):
                submitted.fail(_OvertakenError())
            thread.join(HOLD_LOOK_S)
        self._signing = None

    def _settled(self, news: Settle) -> None:
        self._follows_last = not isinstance(news.outcome, str)
        if news.outcome is None:
            self._overtaken.append(self._pending)
        elif isinstance(news.outcome, str):
            self._pending.fail(NodeError(news.outcome))
        else:
            self._pending._future.set_result(PublishedVersion(**news.outcome))

    def _run(self) -> None:
        """The signer shows that it is alive, and the others answer it."""
        try:
            if not self._is_signer:
                self._owners.serve()
                return
            while not self._stopping.wait(min(self._timeout_s / 4, MAX_BEAT_S)):
                self._owners.beat()
            self._owners.tell_all(Stop(0))
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        is_loss = isinstance(error, LostRankError)
        self._owners.ranks.close(None if is_loss else repr(error))
        self._broken = self._broken or (error if is_loss else LostRankError(repr(error)))
        for publication in (*self._overtaken, self._pending):
            publication.fail(self._broken)

    def _on_signer(self, call: str, work: Callable[[], Any], kind: Any) -> Any:
        """Have the signer do `work`, after all that it has been given, and share the outcome."""
        agreement = self._running()
        try:
            return agreement.await_signer(call, self._is_signer and self._helper.submit(work), kind)
        except (LostRankError, KeyboardInterrupt, SystemExit) as error:
            self._leave(repr(error))  # or the helper could wait for ever, and the process with it
            raise

    def _running(self) -> Agreement:
        if self._agreement:
            return self._agreement
        if self._was_opened:
            raise ClosedError
        raise NodeError("this ShardedPublisher is not open; use it in a `with` block")

    def _leave(self, reason: str | None) -> None:
        """With a reason, without waiting for the other ranks, which are told it."""
        if self._agreement is None:
            return
        self._agreement = None
        atexit.unregister(self._leave_at_exit)
        if reason:
            for ranks in (self._ranks, self._owners.ranks):
                ranks.close(reason)
        self._stopping.set()
        self._background.join()
        self._node._stop()
        self._reader.close()
        self._helper.shutdown()
        if signing := self._signing:
            signing[2].join()
        self._fail(LostRankError("it was never published: the publisher was closed"))
        self._ranks.close()
        self._handing, self._owner.versions = None, {}
