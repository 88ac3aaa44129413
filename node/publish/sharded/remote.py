"""The signer's way to the owners, and the owners' loop that answers it."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import msgspec
import numpy as np

from pulsecast.codec.model.layout import Block
from pulsecast.codec.model.table import Bytes
from pulsecast.codec.patch.differ import Coded
from pulsecast.node.publish.sharded.owner import (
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
        data = self._owners.ask(self._plan.owners[index], Read(self.number, index), memoryview)
        return np.frombuffer(data, np.uint8)

    def coded_against(self, base: LocalVersion, is_fast: bool) -> Iterator[Coded] | None:
        old = base.weights
        if not isinstance(old, OwnedWeights) or old._plan is not self._plan:
            return None
        return self._coded(old.number, base.table.hashes, is_fast)

    def _coded(self, base: int, hashes: Sequence[bytes], is_fast: bool) -> Iterator[Coded]:
        ask, ranks = self._owners.ask, range(self._owners.ranks.count)
        theirs: list[list[bytes]] = [[] for _ in ranks]
        for owner, name in zip(self._plan.owners, hashes, strict=True):
            theirs[owner].append(name)
        for rank in reversed(ranks):
            ask(rank, Encode(self.number, base, theirs[rank], is_fast))
        ready: list[deque[Coded]] = [deque() for _ in ranks]
        for owner in self._plan.owners:
            if not ready[owner]:
                ready[owner] += ask(owner, Take(self.number), list[Coded])
            yield ready[owner].popleft()
