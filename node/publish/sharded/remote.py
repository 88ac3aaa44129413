"""The signer's way to the owners, and the owners' loop that answers it."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import msgspec
import numpy as np

from pulsecast.codec.model.layout import LEAST_RUNS, Block, Numbers
from pulsecast.codec.model.table import Bytes, Hashes
from pulsecast.codec.patch.coded import Coded, Frames
from pulsecast.node.publish.sharded.owner import (
    Answer,
    Encode,
    Owner,
    Read,
    Release,
    Request,
    Settle,
    Stop,
    Take,
)
from pulsecast.node.publish.sharded.plan import Plan
from pulsecast.node.store.local import LocalVersion, RemoteWeights
from pulsecast.node.tensors.distributed.ranks import Ranks

SIGNER = 0
# Blocks whose frames are put in order at once, for each owner and in all. If most weights change,
# the signer holds that many whole blocks.
WINDOW_BLOCKS, MAX_WINDOW_BLOCKS = 64, 8192
_Requests: TypeAlias = Read | Encode | Take | Settle | Release | Stop
OnSettled: TypeAlias = Callable[[Settle], None]


class Owners:
    """Every owner, as the signer reaches it. On the signer, any thread may `ask`."""

    def __init__(self, ranks: Ranks, own: Owner, on_settled: OnSettled) -> None:
        self.ranks, self._own, self._on_settled = ranks, own, on_settled
        self._locks = [threading.Lock() for _ in range(ranks.count)]
        self._unused: deque[int] = deque()

    def ask(self, rank: int, request: Request, kind: Any = None) -> Any:
        with self._locks[rank]:
            if rank == SIGNER:
                return self._answer(request)
            self.ranks.send(rank, msgspec.msgpack.encode(request))
            return self._hear(rank, kind)

    def tell_all(self, request: Request) -> None:
        """All work on it at once, and the signer's own answer comes last."""
        for lock in self._locks:
            lock.acquire()
        try:
            others, encoded = range(1, self.ranks.count), msgspec.msgpack.encode(request)
            for rank in others:
                self.ranks.send(rank, encoded)
            for rank in others:
                self._hear(rank, None)
            self._answer(request)
        finally:
            for lock in self._locks:
                lock.release()

    def release_with(self, weights: "OwnedWeights") -> None:
        weakref.finalize(weights, self._unused.append, weights.number)

    def beat(self) -> None:
        self.tell_all(Release(0, [self._unused.popleft() for _ in range(len(self._unused))]))

    def serve(self) -> None:
        """On every other rank, on a thread of its own: answer until told to stop."""
        request: Request | None = None
        while not isinstance(request, Stop):
            request = msgspec.msgpack.decode(self.ranks.receive(SIGNER), type=_Requests)
            assert request
            answer = self._answer(request)
            answer = answer.data if isinstance(answer, np.ndarray) else answer
            self.ranks.send(SIGNER, msgspec.msgpack.encode(answer))

    def _hear(self, rank: int, kind: Any) -> Any:
        return msgspec.msgpack.decode(self.ranks.receive(rank), type=kind)

    def _answer(self, request: Request) -> Any:
        match request:
            case Read():
                return self._own.read(request)
            case Encode():
                self._own.encode(request)
            case Take():
                return self._own.take()
            case Settle():
                self._own.settle(request.number)
                self._on_settled(request)
            case Release():
                self._own.release(request.numbers)
        return None


class OwnedWeights(RemoteWeights):
    """One version, whose blocks stay with their owners for as long as this is kept."""

    def __init__(self, owners: Owners, plan: Plan, number: int) -> None:
        self.layout, self.number = plan.layout, number
        self._owners, self._plan = owners, plan
        owners.release_with(self)

    def read(self, block: Block) -> Bytes:
        index = self.layout.block_index[block]
        data = self._owners.ask(int(self._plan.owners[index]), Read(self.number, index), memoryview)
        return np.frombuffer(data, np.uint8)

    def coded_against(self, base: LocalVersion, is_fast: bool) -> Iterator[Coded] | None:
        old = base.weights
        if not isinstance(old, OwnedWeights) or old._plan is not self._plan:
            return None
        return self._coded(old.number, base.table.hashes, is_fast)

    def _coded(self, base: int, hashes: Hashes, is_fast: bool) -> Iterator[Coded]:
        ask, indices = self._owners.ask, self._plan.owned
        for rank in reversed(range(len(indices))):
            ask(rank, Encode(self.number, base, hashes.words[indices[rank]].tobytes(), is_fast))
        yield from in_order(indices, lambda rank: ask(rank, Take(self.number), list[Answer]))


class _Arrived:
    """The frames that have come from one owner, and are not in the patch yet."""

    def __init__(self, indices: Numbers) -> None:
        self._to_come, self._runs = indices, deque[tuple[Frames, Numbers]]()  # with their hashes

    def lacks(self, end: int) -> bool:
        """Whether a block before that one is still to come."""
        return len(self._to_come) > 0 and self._to_come[0] < end

    def add(self, answers: list[Answer]) -> None:
        for answer in answers:
            sizes, data = (
                np.frombuffer(answer.sizes, np.int64).copy(),
                np.frombuffer(answer.data, "u1"),
            )
            blocks, self._to_come = self._to_come[: len(sizes)], self._to_come[len(sizes) :]
            self._runs.append((Frames(blocks, sizes, data), Hashes.of([answer.results]).words))

    def take(self, start: int, results: Hashes) -> Iterator[Frames]:
        """Those of the blocks that `results` are for, which begin at `start`."""
        while self._runs and self._runs[0][0].slots[0] < start + len(results):
            (blocks, sizes, data), hashes = self._runs.popleft()
            count = blocks.searchsorted(start + len(results))
            if count < len(blocks):
                rest = Frames(blocks[count:], sizes[count:], data[sizes[:count].sum() :])
                self._runs.appendleft((rest, hashes[count:]))
            results.words[slots := blocks[:count] - start] = hashes[:count]
            yield Frames(slots, sizes[:count], data)


def in_order(indices: Sequence[Numbers], take: Callable[[int], list[Answer]]) -> Iterator[Coded]:
    """The frames of owners that have these blocks, which `take` brings from each in turn."""
    count, owners = sum(map(len, indices)), [*map(_Arrived, indices)]
    window = min(count // LEAST_RUNS + 1, WINDOW_BLOCKS * len(owners), MAX_WINDOW_BLOCKS)
    for start in range(0, count, window):
        results = Hashes.unknown(min(window, count - start))
        for rank, owner in enumerate(owners):
            while owner.lacks(start + window):
                owner.add(take(rank))
        yield Coded.merged(
            results, [part for owner in owners for part in owner.take(start, results)]
        )
