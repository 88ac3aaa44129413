"""Learning where an engine's loader puts each tensor, by watching all that torch does meanwhile.

A tensor is *placed* if the loader only copies parts of it into the model's parameters or buffers.
If anything else reads it or those copies, as quantising, repacking and caching do, it stays the
loader's to handle. Importing this imports torch.
"""

import contextlib
import gc
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pulsecast.codec.model.arrays import to_torch
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import TensorSpec
from pulsecast.codec.model.table import Bytes
from pulsecast.node.tensors.regions import Region, simplest

_COPIES = {"clone", "_to_copy", "to", "contiguous"}
# These never read the values. What the first two overwrite shows when the map is tested.
_BLIND = {"fill_", "zero_", "empty_like", "zeros_like", "new_empty", "new_zeros", "record_stream"}
# These give the memory to code that torch cannot see, such as a Triton kernel.
_LENDING = {"data_ptr", "numpy", "tolist", "__array__", "__dlpack__"}


class Copy(NamedTuple):
    """A region of a version's tensor, and the region of some storage that holds the same."""

    name: str
    lane_bytes: int
    source: Region
    target: Region


class _ForeignReads(TorchFunctionMode):  # type: ignore[misc]
    """Sees what never reaches the dispatcher: raw memory, and extensions' composite operators."""

    def __init__(self, on_read: Callable[[set[Any], set[Any]], None]) -> None:
        super().__init__()
        self._on_read = on_read

    def __torch_function__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        is_operator = isinstance(op, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
        if not str(op).startswith("aten.") if is_operator else op.__name__ in _LENDING:
            self._on_read(_keys([args, kwargs]), _keys(result))
        return result


class LoadRecorder(TorchDispatchMode):  # type: ignore[misc]
    """Run one full load of `given(...)` in `watching`, on one thread, and ask for `findings`."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: dict[Any, tuple[str, int]] = {}  # these three by storage
        self._copies: dict[Any, set[Copy]] = defaultdict(set)
        self._derived: dict[Any, set[str]] = defaultdict(set)
        self._unplaced: set[str] = set()
        self._padded: set[Any] = set()
        self._lent: set[Any] = set()  # to code that may have written to them

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self, _ForeignReads(self._lend):
            yield

    def given(self, tensors: Iterable[tuple[TensorSpec, Bytes]]) -> Iterator[tuple[str, Any]]:
        for spec, data in tensors:
            tensor = to_torch(spec, data)
            if key := _key(tensor):
                self._sources[key] = spec.name, DTYPES[spec.dtype].lane_bytes
            yield spec.name, tensor

    def findings(self, model: Any) -> tuple[dict[Copy, Any], dict[str, set[str]], set[str]]:
        """Each copy with its view of the model, the names in each module, and those not placed."""
        gc.collect()
        views, layers, live = {}, dict[str, set[str]](), set()
        for path, module in model.named_modules():
            layers[path] = set()
            for tensor in (*module.parameters(False), *module.buffers(False)):
                live.add(key := _key(tensor))
                layers[path] |= self._names_in(key)
                for copy in self._copies.get(key, ()):
                    kind = getattr(torch, f"int{8 * copy.lane_bytes}")
                    empty = torch.empty(0, dtype=kind, device=tensor.device)
                    views[copy] = empty.set_(tensor.untyped_storage(), *copy.target)
        unplaced, landed = set(self._unplaced), {(copy.name, copy.source) for copy in views}
        for key in {*self._sources, *self._copies}:
            if key not in live and not key.expired():  # kept where no change would reach it
                unplaced |= self._names_in(key)
            unplaced |= {c.name for c in self._copies[key] if (c.name, c.source) not in landed}
        unplaced |= {name for key, (name, _) in self._sources.items() if key in live}
        return views, layers, unplaced

    def unfilled(self, model: Any) -> list[str]:
        """The parameters of which some or all has come from no tensor, and is no padding."""

        def is_filled(weight: Any) -> bool:
            key = _key(weight)
            copies = self._copies.get(key, ())
            size = sum(math.prod(copy.target.sizes) * copy.lane_bytes for copy in copies)
            is_padded = bool(copies) and key in self._padded
            is_made = bool(self._derived.get(key)) or (key in self._lent and not copies)
            return size >= weight.nbytes or is_padded or is_made

        return [name for name, weight in model.named_parameters() if not is_filled(weight)]

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        given, made = _keys([args, kwargs]), _keys(result)
        if name == "copy_":
            self._copied(args[0], args[1])
        elif name in _BLIND and len(given) <= 1:  # `fill_` may take its value from a tensor
            self._padded |= made
        elif (op.is_view and made <= given) or _is_meta(result):
            pass
        elif name in _COPIES and isinstance(result, torch.Tensor):
            self._copied(result, args[0])
        elif names := set().union(*map(self._names_in, given)):
            self._derive(names, made)
        return result

    def _lend(self, given: set[Any], made: set[Any]) -> None:
        self._derive(set().union(*map(self._names_in, given)), made)
        self._lent |= given | made

    def _names_in(self, key: Any) -> set[str]:
        names = {copy.name for copy in self._copies.get(key, ())} | self._derived.get(key, set())
        return names | set(self._sources.get(key, ())[:1])

    def _derive(self, names: set[str], keys: Iterable[Any]) -> None:
        self._unplaced |= names
        for key in keys:
            self._derived[key] |= names

    def _copied(self, target: Any, source: Any) -> None:
        to, of = _key(target), _key(source)
        if _is_meta(target) or not target.numel() or not (names := self._names_in(of)):
            return
        is_exact = to and (target.dtype, target.shape) == (source.dtype, source.shape)
        found = self._carried(target, source) if is_exact and not self._derived.get(of) else None
        if found is None:
            self._derive(names, filter(None, [to]))
        else:
            self._copies[to] |= found
            self._padded |= {to} if of in self._padded else set()

    def _carried(self, target: Any, source: Any) -> set[Copy] | None:
        """The copies that the target now has, or None if that is no simple matter."""
        key, found = _key(source), set()
        if key in self._sources:
            name, width = self._sources[key]
            if source.element_size() % width:
                return None
            copy = Copy(name, width, *simplest(Region.of(source, width), Region.of(target, width)))
            return {copy} if copy.source.is_nested else None
        if not (source.is_contiguous() and target.is_contiguous()):
            return None
        for copy in self._copies[key]:
            if source.element_size() % copy.lane_bytes:
                return None
            whole, there = (Region.of(each, copy.lane_bytes) for each in (source, target))
            start, end = copy.target.offset, copy.target.end
            if whole.offset <= start and end <= whole.end:
                moved = copy.target._replace(offset=start - whole.offset + there.offset)
                found.add(copy._replace(target=moved))
            elif start < whole.end and whole.offset < end:
                return None
        return found


def _is_meta(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def _key(value: Any) -> Any:
    """What stands for a tensor's memory, without keeping it. None if it has none."""
    if not isinstance(value, torch.Tensor) or value.is_meta or value.layout != torch.strided:
        return None
    return StorageWeakRef(value.untyped_storage()) if value.numel() else None


def _keys(values: Any) -> set[Any]:
    return set(filter(None, map(_key, tree_leaves(values))))
