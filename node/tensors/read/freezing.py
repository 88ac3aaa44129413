"""Reading a model on another thread while the trainer goes on, as it was at one moment.

In host memory torch can keep that moment for us: a lazy clone shares a tensor's bytes until either
is written to. Elsewhere each tensor is summed at once, which an accelerator does in milliseconds.
Later it is copied, one at a time, and the copy is held to that sum. So nothing that is read can be
torn, even by a write that is undone again.

Offloading frees a storage by resizing it, and reading it then could end the process. So that call
is made to wait until the reading has stopped.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.arrays import Tensor, bytes_at
from pulsecast.node.tensors import checksums, devices

Key = TypeVar("Key")

_FREEING = ("resize_", "share_memory_")  # the methods by which a storage gives up its memory
_readings: "weakref.WeakSet[Frozen[Any]]" = weakref.WeakSet()


class _Kept(NamedTuple):
    """A storage, and a lazy clone that keeps its bytes at this address, if it can have one."""

    storage: Any
    name: object
    address: int
    clone: Any


def can_freeze(arrays: Mapping[Any, Any]) -> bool:
    """Whether all are plain torch tensors, which DeepSpeed will not take away."""
    torch = sys.modules["torch"]
    plain = torch.Tensor.__torch_dispatch__
    kinds = set(map(type, arrays.values()))
    is_plain = all(getattr(kind, "__torch_dispatch__", None) is plain for kind in kinds)
    return is_plain and not any(hasattr(array, "ds_id") for array in arrays.values())


class Frozen(Generic[Key]):
    """Make it on the trainer's thread, of tensors that are whole. One other thread may `read`."""

    def __init__(self, arrays: Mapping[Key, Any]) -> None:
        torch = sys.modules["torch"]
        self._given, self._views = dict(arrays), dict[Key, Any]()
        self._kept, self._copies = dict[int, _Kept](), dict[Key, Any]()
        self._failure: CheckpointError | None = None
        self._ended, summed = threading.Event(), {}
        for key, array in arrays.items():
            if not array.numel() or (array.ndim < 2 and not isinstance(array, torch.nn.Parameter)):
                self._copies[key] = array.detach().clone()  # a forward pass may update a buffer
                continue
            self._views[key] = view = array.detach()
            if id(storage := view.untyped_storage()) not in self._kept:
                self._kept[id(storage)] = _keep(_name_of(key), view, storage)
            if self._kept[id(storage)].clone is None:
                summed[key] = Tensor("", view)
        self._sums = checksums.of_tensors(summed)
        self._streams = {d: devices.current_stream(d) for d in {a.device for a in arrays.values()}}
        _readings.add(self)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """All that reads must be inside this block. It frees the tensors when it ends."""
        try:
            with contextlib.ExitStack() as stack:
                for device, stream in self._streams.items():
                    stack.enter_context(devices.side_stream(device, stream))
                yield
        finally:
            self.end()

    def end(self) -> None:
        self._given, self._views, self._kept, self._copies = {}, {}, {}, {}
        self._ended.set()

    def read(self, key: Key) -> Any:
        """The tensor as it was, unless `check` then raises."""
        if key in self._copies:
            return self._copies[key]
        torch, view = sys.modules["torch"], self._views[key]
        if key in self._sums:
            if _sum_of(copy := view.clone()) != self._sums[key]:
                self._fail(_name_of(key), "written to")
            return copy
        kept = self._kept[id(view.untyped_storage())]
        memory = bytes_at(kept.address, kept.clone.untyped_storage().nbytes(), kept.clone)
        place = view.storage_offset(), view.shape, view.stride()
        alias = torch.empty(0, dtype=view.dtype, device="cpu")
        return alias.set_(torch.from_numpy(memory).untyped_storage(), *place)

    def sums(self, threads: int) -> dict[Key, int]:
        """Of each tensor as it was."""
        rest = {key: Tensor("", self.read(key)) for key in self._given if key not in self._sums}
        return self._sums | checksums.of_tensors(rest, threads)

    def check(self) -> None:
        """Raises `CheckpointError` if any tensor has been written to or offloaded."""
        is_shared, doubtful = sys.modules["torch"]._C._is_cow_tensor, {}
        for key, view in self._views.items():
            if self._given[key].untyped_storage() is not view.untyped_storage():
                self._fail(_name_of(key), "offloaded")
            elif key in self._sums or not is_shared(view):
                doubtful[key] = view
        if not self._failure:
            now = checksums.of_tensors({key: Tensor("", view) for key, view in doubtful.items()})
            for key, found in now.items():
                if found != (self._sums[key] if key in self._sums else _sum_of(self.read(key))):
                    self._fail(_name_of(key), "written to")
        if self._failure:
            raise self._failure

    def freeing(self, storage: Any) -> None:
        if kept := self._kept.get(id(storage)):
            self._fail(kept.name, "offloaded")
            self._ended.wait()

    def _fail(self, name: object, how: str) -> None:
        self._failure = self._failure or CheckpointError(
            f"tensor {name!r} was {how} while the model was being read, so this version was not "
            "published. Only the optimizer's step waits for the reading; before anything else "
            "changes the weights, call the publisher's `wait_until_read`"
        )


def _keep(name: object, view: Any, storage: Any) -> _Kept:
    if _FREEING[0] not in vars(storage):
        for method in _FREEING:
            setattr(storage, method, partial(_once_read, weakref.ref(storage), method))
    # One that numpy shares is not resizable, and must not move. Torch refuses foreign memory.
    if view.is_cpu and storage.resizable() and not (view.is_conj() or view.is_neg()):
        with contextlib.suppress(RuntimeError):
            return _Kept(storage, name, storage.data_ptr(), sys.modules["torch"]._lazy_clone(view))
    return _Kept(storage, name, 0, None)


def _once_read(storage: "weakref.ref[Any]", method: str, *arguments: Any, **keywords: Any) -> Any:
    for frozen in list(_readings):
        frozen.freeing(storage())
    return getattr(type(storage()), method)(storage(), *arguments, **keywords)


def _sum_of(array: Any) -> int:
    return checksums.of_tensors({0: Tensor("", array)})[0]


def _name_of(key: object) -> object:
    return key[0] if isinstance(key, tuple) else key
