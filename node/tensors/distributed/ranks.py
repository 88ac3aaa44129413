"""Bytes between a trainer's ranks, over gloo groups that the trainer itself never uses."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import accumulate
from typing import Any

import numpy as np

from pulsecast.codec.errors import CheckpointError
from pulsecast.node.errors import NodeError

ROLL_CALL_S = 1.0  # for the ranks that are left to notice the loss too, and say so
MAX_NAMED_RANKS = 8
_PRESENT = "present"


class LostRankError(NodeError, CheckpointError):
    """A rank has died, left or fallen silent, so the weights that it held cannot be read."""


class Ranks:
    """One rank's connections to all of a group. Every rank must make one, in the same order.

    One thread at a time may call the collectives, and one may talk with each rank.
    """

    def __init__(self, group: Any, timeout_s: float) -> None:
        dist = getattr(sys.modules.get("torch"), "distributed", None)
        if dist is None or not dist.is_initialized():
            raise NodeError("call torch.distributed.init_process_group first, or use `Publisher`")
        group = dist.group.WORLD if group is None else group
        if dist.get_rank(group) < 0:
            raise NodeError("this rank is not in the group that was given")
        self.rank: int = dist.get_rank(group)
        self.members: list[int] = dist.get_process_group_ranks(group)  # as the user numbers them
        self.count, self.timeout_s = len(self.members), timeout_s
        self.sent_bytes, self.busy_s = 0, 0.0  # and the CPU time of collectives
        store = dist.distributed_c10d._get_process_group_store(group)
        self._store = dist.PrefixStore(f"pulsecast/{store.add(f'pulsecast {self.rank}', 1)}", store)
        self._loss: LostRankError | None = None
        self._group: Any = None
        with self._watched():
            limit = timedelta(seconds=timeout_s)
            try:
                self._group = dist.ProcessGroupGloo(self._store, self.rank, self.count, limit)
            except RuntimeError as error:
                if "timeout" in str(error).lower() and "connect" not in str(error).lower():
                    raise  # a rank has not come, and the roll call says which
                cause = f"gloo cannot connect the ranks ({str(error).splitlines()[0][:300]})"
                advice = "set GLOO_SOCKET_IFNAME to an interface by which they reach each other"
                with contextlib.suppress(RuntimeError):
                    self._store.set(f"left {self.rank}", f"{cause}; {advice}")
                raise LostRankError(f"{cause}; {advice}") from error

    def name(self, ranks: Sequence[int]) -> str:
        listed = ", ".join(str(self.members[rank]) for rank in ranks[:MAX_NAMED_RANKS])
        more = f" and {len(ranks) - MAX_NAMED_RANKS} more" * (len(ranks) > MAX_NAMED_RANKS)
        return f"rank{'s' * (len(ranks) > 1)} {listed}{more}"

    def exchange(self, outgoing: Sequence[bytes]) -> list[memoryview]:
        """Send each rank its entry, and return what each has sent here. It is a collective."""
        torch, started = sys.modules["torch"], time.process_time()
        sizes = [0 if rank == self.rank else len(data) for rank, data in enumerate(outgoing)]
        coming = np.empty(self.count, np.int64)
        with self._watched():
            self._all_to_all(coming, np.array(sizes, np.int64), [], [])
            sent = bytearray().join(
                data for data, size in zip(outgoing, sizes, strict=True) if size
            )
            received = torch.empty(int(coming.sum()), dtype=torch.uint8, device="cpu").numpy()
            self._all_to_all(received, np.frombuffer(sent, np.uint8), coming.tolist(), sizes)
        self.sent_bytes += len(sent)
        self.busy_s += time.process_time() - started
        ends = accumulate(coming.tolist())
        parts = [received[end - size : end].data for size, end in zip(coming, ends, strict=True)]
        parts[self.rank] = memoryview(outgoing[self.rank])
        return parts

    def maximum(self, values: Any) -> Any:
        """The largest of the ranks' numbers at each place of an array. It is a collective."""
        torch = sys.modules["torch"]
        with self._watched():
            found = torch.tensor(values, device="cpu")
            self._group.allreduce(found, torch.distributed.ReduceOp.MAX).wait()
        self.sent_bytes += 2 * values.nbytes
        return found.numpy()

    def send(self, rank: int, data: bytes | bytearray) -> None:
        with self._watched():
            for array in (
                np.array([len(data)], np.int64),
                np.frombuffer(bytearray(data), np.uint8),
            ):
                self._group.send([sys.modules["torch"].from_numpy(array)], rank, 0).wait()
        self.sent_bytes += len(data)

    def receive(self, rank: int) -> memoryview:
        torch, size = sys.modules["torch"], np.empty(1, np.int64)
        with self._watched():
            self._group.recv([torch.from_numpy(size)], rank, 0).wait()
            data = np.empty(int(size[0]), np.uint8)
            self._group.recv([torch.from_numpy(data)], rank, 0).wait()
        return data.data

    def close(self, reason: str | None = None) -> None:
        """Any thread may call it. Whoever waits for this rank is told a `reason` at once."""
        group, self._loss = self._group, self._loss or LostRankError("the publisher was closed")
        if reason and group and self.count > 1:
            with contextlib.suppress(RuntimeError):
                self._store.set(f"left {self.rank}", reason)
            with contextlib.suppress(RuntimeError):  # gloo closes a whole group on any timeout
                nothing = sys.modules["torch"].empty(1, device="cpu")
                other = (self.rank + 1) % self.count
                group.recv([nothing], other, 1).wait(timedelta(milliseconds=1))
        self._group = None

    def _all_to_all(self, received: Any, sent: Any, coming: list[int], going: list[int]) -> None:
        tensors = map(sys.modules["torch"].from_numpy, (received, sent))
        self._group.alltoall_base(*tensors, coming, going).wait()

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        if self._loss is None:
            try:
                yield
                return
            except (RuntimeError, AttributeError):  # the second if it has just been closed
                self._loss = self._loss or self._roll_call()
        raise self._loss

    def _roll_call(self) -> LostRankError:
        """Each rank that notices a loss says so in torch's store, which leaves those at fault."""
        self._loss = LostRankError("a rank was lost; see the other ranks' errors")
        self.close(_PRESENT)
        cause = f"a rank has died, or has not answered for {self.timeout_s:g} s"
        with contextlib.suppress(RuntimeError):  # the store may have been that rank's
            time.sleep(ROLL_CALL_S)
            keys = [f"left {rank}" for rank in range(self.count)]
            said = [self._store.get(k).decode() if self._store.check([k]) else None for k in keys]
            if missing := [rank for rank, words in enumerate(said) if words is None]:
                cause = f"{self.name(missing)} died, or did not call within {self.timeout_s:g} s"
            for rank, words in enumerate(said):
                cause = cause if words in (None, _PRESENT) else f"{self.name([rank])} left: {words}"
        return LostRankError(f"{cause}. Nothing more can be published; open a new publisher")
