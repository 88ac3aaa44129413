"""Making sure that a model stands still while it is handed over.

Torch does not count writes through `.data` or by a fused optimizer, so the tensors are summed
before the first is read and after the last. If no sum has changed, the version is the model as it
was at one moment.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.arrays import Tensor
from pulsecast.node.tensors import checksums, modules

Key = TypeVar("Key")

_open: "weakref.WeakSet[StepWatch]" = weakref.WeakSet()


@dataclass(eq=False)
class _Summed:
    name: str
    reference: weakref.ref[Any]
    place: object
    checksum: int


@contextlib.contextmanager
def standing_still(arrays: Mapping[Key, Any], threads: int) -> Iterator[dict[Key, int]]:
    """Gives their checksums. Raises `CheckpointError` at the end if any has been written to."""
    before = _sums(arrays, threads)
    yield before
    after = _sums(arrays, threads)
    if written := [key for key, found in before.items() if after.get(key, found) != found]:
        raise _torn(written[0][0] if isinstance(written[0], tuple) else written[0])


class StepWatch:
    """For tensors that come one after another, and may be gone or refilled by the time of the last.

    It notices an optimizer's step on any that has come, if another then follows. Parameters are
    no buckets, so their sums are kept as well.
    """

    def __init__(self) -> None:
        self._names: dict[int, str] = {}  # by address
        self._stepped: str | None = None
        self._earlier: list[_Summed] = []
        self._last: list[_Summed] = []  # of the last call
        if "torch" in sys.modules:
            _watch_optimizers()
            _open.add(self)

    def through(
        self, pairs: Iterable[tuple[str, Any]], live: Mapping[Any, Any], sums: Mapping[Any, int]
    ) -> Iterator[tuple[str, Any]]:
        """`live` has the tensors if they all exist at once, and are summed by `standing_still`."""
        self._earlier += self._last
        self._last = [_summed(key, live[key], sums[key]) for key in sums if _is_weight(live[key])]
        for name, array in pairs:
            if self._stepped:
                raise _torn(self._stepped)
            with contextlib.suppress(AttributeError, RuntimeError):  # it has no memory in torch
                self._names[array.data_ptr()] = name
            if not live and _is_weight(array):
                self._last += [_summed(name, array, s) for s in _sums({0: array}, 1).values()]
            yield name, array
        if not live:
            _require_unchanged(self._last)

    def finish(self) -> None:
        """A step after the last tensor has done no harm."""
        if not self._stepped:
            _require_unchanged(self._earlier)

    def stepped(self, addresses: list[int]) -> None:
        names = (self._names.get(address) for address in addresses if address)
        self._stepped = self._stepped or next(filter(None, names), None)


@functools.cache  # for good, since removing a hook can break a step on another thread
def _watch_optimizers() -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def stepped(optimizer: Any, *_: object) -> None:
        for watch in list(_open):
            groups = optimizer.param_groups
            watch.stepped(
                [modules.local_part(p).data_ptr() for group in groups for p in group["params"]]
            )

    register_optimizer_step_post_hook(stepped)


def _is_weight(array: Any) -> bool:
    return modules.is_instance(array, "torch.nn", "Parameter")


def _summed(name: str, parameter: Any, checksum: int) -> _Summed:
    return _Summed(name, weakref.ref(parameter), _place_of(parameter), checksum)


def _place_of(parameter: Any) -> object:
    part = modules.local_part(parameter)
    return part.data_ptr(), part.shape


def _require_unchanged(parameters: list[_Summed]) -> None:
    """Those that have moved were offloaded, or gathered only for the hand-over."""
    there = {
        each: parameter
        for each in parameters
        if (parameter := each.reference()) is not None and _place_of(parameter) == each.place
    }
    for each, found in _sums(there, 1).items():
        if found != each.checksum:
            raise _torn(each.name)


def _sums(arrays: Mapping[Key, Any], threads: int) -> dict[Key, int]:
    tensors = {}
    for key, array in arrays.items():
        with contextlib.suppress(CheckpointError):  # reading it will say what is wrong
            tensors[key] = Tensor("", modules.local_part(array))
    return checksums.of_tensors(tensors, threads)


def _torn(name: object) -> CheckpointError:
    return CheckpointError(
        f"tensor {name!r} was written to while the model was being handed over, so the version "
        "would mix two steps; let the optimizer wait until the hand-over has ended"
    )
