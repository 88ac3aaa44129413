"""`ShardedPublisher`: the calls that every rank makes, and keeping the ranks in step."""

import atexit
import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import InvalidStateError, ThreadPoolExecutor
from functools import partial
from typing import Any, ClassVar, Self

import msgspec

from pulsecast.codec.errors import CodecError
from pulsecast.codec.files.listing import SINGLE_FILE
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
from pulsecast.node.runtime.status import Status
from pulsecast.node.tensors import modules
from pulsecast.node.tensors.distributed.ranks import LostRankError, Ranks
from pulsecast.node.tensors.distributed.shards import Holding, Shards
from pulsecast.node.tensors.read.saving import SavedModule
from pulsecast.node.tensors.read.stillness import standing_still

TIMEOUT_S = 300.0  # half of NCCL's own, so that this error comes first
MAX_BEAT_S = 5.0


class _Offer(msgspec.Struct, array_like=True):
    """What a rank says as `publish` begins."""

    step: int | None
    has_changed: bool  # in what it holds, since the plan was made


class ShardedPublisher:
    """A publisher for a model that is spread over the ranks of a `torch.distributed` group.

    Every rank makes the same calls in the same order, from one thread, and gets the same answers
    and errors. Use it with `with`, or call `open` and `close`. Other keywords are `Publisher`'s;
    only the group's first rank runs a node and uses `state_dir`. If a rank dies, or fails to make
    a call within `timeout` seconds, the others raise `NodeError`.
    """

    # The keywords of `Publisher` that need whole tensors, each with a way round.
    UNSUPPORTED: ClassVar = {
        "transform": "transform the shards first, and give each as a `Slice`",
        "budget": "publish less often",
    }

    def __init__(
        self, state_dir: PathLike, group: Any = None, *, timeout: float = TIMEOUT_S, **options: Any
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
        self._was_opened = False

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
                self._node.close()
            finally:
                self._stopping.set()
                self._background.join()

        if (
            self._is_signer and self._node._role.pipeline.is_held
        ):  # or a version would wait for ever
            self._node._role.pipeline.close()
        try:
            self._on_signer("close", finish, None)
        except BaseException as error:
            self._leave(repr(error))
            raise
        self._leave(None)
        if self._last:
            self._last.result()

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

        `weights` is a module, or a mapping whose values are DTensors, `Slice`s, lists of those,
        or whole tensors. It first waits until the version before has been signed. Raises
        `CheckpointError` if any rank's tensors are not whole, or the ranks disagree, and whatever
        the version before failed with; the next call can then succeed. The rest is as for
        `Publisher.publish`.
        """
        agreement, self._began_at = self._running(), time.monotonic()
        if last := self._last:
            self._on_signer("publish", lambda: None, None)
            self._last = None
            last.result()
        self._follows_last, follows_last = False, self._follows_last
        try:
            return self._hand_over(agreement, weights, step, follows_last, new_layout)
        except (KeyboardInterrupt, SystemExit) as error:  # it may have left a collective half way
            self._leave(repr(error))
            raise

    def wait_for(
        self,
        version: Publication | PublishedVersion,
        workers: int | Collection[str] | None = None,
        share: float | None = None,
        timeout: float | None = None,
    ) -> list[str]:
        """As `Publisher.wait_for`."""
        work = partial(self._node.wait_for, version, workers, share, timeout)
        return list(self._on_signer("wait_for", work, list[str]))

    def status(self) -> Status:
        """The status of the first rank's node."""
        status: Status = self._on_signer("status", self._node.status, Status)
        return status

    def _hand_over(
        self,
        agreement: Agreement,
        weights: Any,
        step: int | None,
        follows_last: bool,
        new_layout: bool,
    ) -> Publication:
        reader, files, file_name = self._node._sources, dict[str, bytes](), SINGLE_FILE
        with agreement.sharing("publish", _Offer) as offer:
            files = reader.given_files() if self._is_signer else reader.plain_files
            if modules.is_module(weights):
                saved = SavedModule(weights, reader.merge_adapter)
                files = (reader.files_of(saved) if self._is_signer else {}) | files
                shards, file_name = Shards(saved, reader.cast_of(saved)), saved.file_name
            else:
                shards = Shards(weights, reader.cast_for(files))
            held = digest(msgspec.msgpack.encode(shards.holdings))
            offer.mine = _Offer(checked_step(step), held != self._planned_for)
        require_agreement(self._ranks, "the step", dict(enumerate(o.step for o in offer.all)))
        if self._handing is None or any(each.has_changed for each in offer.all):
            self._handing, self._planned_for, follows_last = None, b"", False
            with agreement.sharing("plan", list[Holding]) as said:
                said.mine = shards.holdings
            plan = Plan(self._ranks, said.all)
            self._handing, self._planned_for = RankHandover(self._ranks, plan, self._threads), held
        self._count += 1  # whether or not it succeeds, since a number is released only once
        plan, number, publication = self._handing.plan, self._count, Publication()
        self._pending = publication
        job, goes_back = None, False
        try:
            with agreement.sharing("hand over", tuple[copies.Digests, bool]) as said:
                if self._broken:
                    raise self._broken
                with standing_still(shards.sources, self._threads) as before:
                    sums = dict(before)
                    self._owner.versions[number] = self._handing.hand_over(
                        shards, follows_last, sums
                    )
                if self._is_signer:
                    listing = reader.listing_for(plan.layout, files, file_name)
                    owned = OwnedWeights(self._owners, plan, number)
                    job = Job(owned, listing, checked_step(step), began_at=self._began_at)
                    goes_back = self._node._vet(job, new_layout)
                said.mine = copies.digests_of(sums, plan, self._ranks.rank), goes_back
            copies.require_alike([each[0] for each in said.all], sums, plan, self._ranks, agreement)
        except Exception:
            self._owner.release([number])
            raise
        self._last = publication
        publication._step.set_result(offer.mine.step)
        if job:
            self._helper.submit(self._sign, job, number)
        if said.all[SIGNER][1]:
            self._on_signer("publish", partial(self._node._tell_workers, publication), None)
        return publication

    def _sign(self, job: Job, number: int) -> None:
        """On the signer's helper thread."""
        publication = self._pending
        outcome: dict[str, Any] | str
        try:
            signed = self._node._submit(job).result()
            outcome = dataclasses.asdict(signed)
        except (NodeError, CodecError) as error:
            outcome = str(error)
            with contextlib.suppress(NodeError, CodecError):  # every rank raises it instead
                self._node._role.pipeline.raise_failure()
        try:
            self._owners.tell_all(Settle(number, outcome))
            self._owners.beat()
        except Exception as error:
            if not isinstance(outcome, str):  # a rank was lost, but only once it was signed
                with contextlib.suppress(InvalidStateError):
                    publication._future.set_result(signed)
            self._fail(error)

    def _settled(self, news: Settle) -> None:
        self._follows_last = not isinstance(news.outcome, str)
        if isinstance(news.outcome, str):
            self._pending._future.set_exception(NodeError(news.outcome))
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
        with contextlib.suppress(AttributeError, InvalidStateError):
            self._pending._future.set_exception(self._broken)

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
        self._helper.shutdown()
        self._fail(LostRankError("it was never published: the publisher was closed"))
        self._ranks.close()
        self._handing, self._owner.versions = None, {}
