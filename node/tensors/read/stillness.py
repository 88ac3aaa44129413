"""Making sure that a model stands still while it is handed over.

Torch does not count writes through `.data` or by a fused optimizer, so the tensors are summed
before the first is read and after the last. If no sum has changed, the version is the model as it
was at one moment.
"""

import contextlib
import functools
import gc
import itertools
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from pulsecast.codec.collector import collector_paused
from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.arrays import Tensor
from pulsecast.node.tensors import checksums, modules
from pulsecast.node.tensors.read.freezing import Frozen

Key = TypeVar("Key")

_open: "weakref.WeakSet[StepWatch]" = weakref.WeakSet()


class _Summed:
    """A tensor that has been handed over. It does not keep the tensor's memory alive."""

    def __init__(self, name: str, tensor: Any, checksum: int) -> None:
        self.name, self.checksum, self.address = name, checksum, tensor.data_ptr()
        self._storage, self._dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self._place = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._extent = _extent_of(tensor.untyped_storage())

    def tensor(self) -> Any:
        """None if its memory has been freed or moved, as by offloading."""
        storage = self._storage()
        if storage is None or _extent_of(storage) != self._extent:
            return None
        empty = sys.modules["torch"].empty(0, dtype=self._dtype, device=storage.device)
        return empty.set_(storage, *self._place)


@contextlib.contextmanager
def standing_still(
    arrays: Mapping[Key, Any], threads: int, frozen: Frozen[Key] | None = None
) -> Iterator[dict[Key, int]]:
    """Gives their checksums. Raises `CheckpointError` at the end if any has been written to."""
    if frozen:
        yield frozen.sums(threads)
        frozen.check()
        return
    before = _sums(arrays, threads)
    yield before
    after = _sums(arrays, threads)
    if written := [key for key, found in before.items() if after.get(key, found) != found]:
        raise _torn(written[0][0] if isinstance(written[0], tuple) else written[0])


class StepWatch:
    """For tensors that come one after another, and may be gone or refilled by the time of the last.

    Each is summed as it comes, and again at the end. A trainer may reuse a bucket, so a change
    counts only if it is in the memory of a parameter or buffer.
    """

    def __init__(self) -> None:
        self._stepped: str | None = None
        self._failure: CheckpointError | None = None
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
        self._last = _summed(live, sums)
        for name, array in pairs:
            if self._stepped:
                raise _torn(self._stepped)
            if not live and modules.is_instance(array, "torch", "Tensor"):
                self._last += _summed({name: array}, _sums({name: array}, 1))
            yield name, array
        if not live and (failure := _first_written(self._last)):
            raise failure

    def finish(self) -> None:
        if failure := self._failure if self._stepped else _first_written(self._earlier):
            raise failure

    def stepping(self, addresses: set[int]) -> None:
        """A step after the last tensor does no harm, so the sums are compared before it."""
        names = (each.name for each in self._earlier + self._last if each.address in addresses)
        if not self._stepped and (name := next(names, None)):
            self._failure, self._stepped = _first_written(self._earlier), name


@functools.cache  # for good, since removing a hook can break a step on another thread
def _watch_optimizers() -> None:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    def stepping(optimizer: Any, *_: object) -> None:
        for watch in list(_open):
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            watch.stepping({modules.local_part(weight).data_ptr() for weight in weights})

    register_optimizer_step_pre_hook(stepping)


def _summed(arrays: Mapping[Any, Any], sums: Mapping[Any, int]) -> list[_Summed]:
    found = []
    for key, checksum in sums.items():
        with contextlib.suppress(AttributeError, RuntimeError):  # it has no memory in torch
            if (part := modules.local_part(arrays[key])).data_ptr():
                found.append(_Summed(key, part, checksum))
    return found


def _extent_of(storage: Any) -> range:
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def _first_written(summed: list[_Summed]) -> CheckpointError | None:
    there = {each: tensor for each in summed if (tensor := each.tensor()) is not None}
    changed = [each for each, found in _sums(there, 1).items() if found != each.checksum]
    weights = _addresses_of_weights() if changed else set()
    return next((_torn(each.name) for each in changed if each.address in weights), None)


def _addresses_of_weights() -> set[int]:
    """Of every parameter and buffer in this process, since a detached tensor names no owner."""
    nn, found = sys.modules["torch"].nn, set()
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, nn.Module | nn.Parameter)}
    for owner in itertools.compress(objects, map(kinds.__contains__, map(type, objects))):
        with contextlib.suppress(AttributeError, RuntimeError):  # it is half made, or has no memory
            tensors = owner.buffers(recurse=False) if isinstance(owner, nn.Module) else [owner]
            found |= {modules.local_part(tensor).data_ptr() for tensor in tensors}
    return found


@collector_paused()
def _sums(arrays: Mapping[Key, Any], threads: int) -> dict[Key, int]:
    tensors = {}
    for key, array in arrays.items():
        try:
            tensors[key] = Tensor("", modules.local_part(array))
        except CheckpointError:  # reading it will say what is wrong
            continue
    return checksums.of_tensors(tensors, threads)


def _torn(name: object) -> CheckpointError:
    return CheckpointError(
        f"tensor {name!r} was written to while the model was being handed over, so the version "
        "would mix two steps; let the optimizer wait until the hand-over has ended"
    )
