"""Keeping the ranks in step: whatever one of them finds or raises, all are told."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any, Generic, Literal, TypeVar

import msgspec

from pulsecast.codec.errors import CheckpointError
from pulsecast.node.errors import NodeError
from pulsecast.node.publish.fleet import StragglersError
from pulsecast.node.publish.sharded.plan import require_agreement
from pulsecast.node.publish.sharded.remote import SIGNER
from pulsecast.node.tensors.distributed.ranks import LostRankError, Ranks

LOOK_S = 1.0  # between the ranks' meetings while the signer works

Value = TypeVar("Value")


class _Said(msgspec.Struct, array_like=True):
    call: str
    value: msgspec.Raw
    error: tuple[str, str, list[str]] | None  # its class, its text, and any stragglers


class Shared(Generic[Value]):
    """One value from each rank. Set `mine` inside the `with` block, and read `all` after it."""

    mine: Value
    all: list[Value]


class Agreement:
    """Collectives in which any rank's error becomes every rank's. Use it from one thread."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks

    @contextlib.contextmanager
    def sharing(self, call: str, kind: Any) -> Iterator[Shared[Any]]:
        """Leaving the block is a collective. It raises on every rank if the block did on any."""
        ranks, shared, failure, told = self._ranks, Shared[Any](), None, None
        shared.mine = None
        try:
            yield shared
        except LostRankError as error:
            ranks.close(str(error))
            raise
        except Exception as error:
            is_ours = isinstance(error, NodeError | CheckpointError | StragglersError)
            family = next((k.__name__ for k in _FAMILIES if isinstance(error, k)), "")
            text = str(error) if is_ours else repr(error)
            failure, told = error, (family, text, getattr(error, "stragglers", []))
        mine = _Said(call, msgspec.Raw(msgspec.msgpack.encode(shared.mine)), told)
        answers = ranks.exchange([msgspec.msgpack.encode(mine)] * ranks.count)
        said = [msgspec.msgpack.decode(bytes(answer), type=_Said) for answer in answers]
        if failure:
            raise failure
        require_agreement(ranks, "what to call", dict(enumerate(each.call for each in said)))
        for rank, each in enumerate(said):
            if each.error:
                raise _rebuilt(ranks.name([rank]), *each.error)
        shared.all = [msgspec.msgpack.decode(each.value, type=kind) for each in said]

    def await_signer(self, call: str, work: Future[Any] | Literal[False], kind: Any) -> Any:
        """The outcome of the signer's `work`. However long that takes, a lost rank is noticed."""
        while True:
            with self.sharing(call, list[kind] | None) as shared:
                if work and wait([work], min(self._ranks.timeout_s / 4, LOOK_S)).done:
                    shared.mine = [work.result()]
            if outcome := shared.all[SIGNER]:
                return outcome[0]


_FAMILIES = (StragglersError, CheckpointError)


def _rebuilt(rank: str, family: str, text: str, stragglers: list[str]) -> Exception:
    if family == StragglersError.__name__:
        return StragglersError(text, stragglers)
    return (CheckpointError if family else NodeError)(f"on {rank}: {text}")
