"""Following a version's tensors through an engine's loader, by watching all that torch does.

A tensor is *copied* if the loader only copies regions of it into the model. It is *worked on* if
anything else reads it or those copies, as quantising and repacking do. It has *escaped* if
something that was made of it is kept where no module shows it. Importing this imports torch.
"""

import contextlib
import gc
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pulsecast.node.tensors.regions import Region, simplest

_COPIES = {"clone", "_to_copy", "to", "contiguous"}
_FILLS = {"fill_", "zero_"}
_BLIND = {"empty_like", "zeros_like", "new_empty", "new_zeros", "record_stream"}  # to the values
_TO_NUMPY = {"numpy", "__array__"}
# These give the memory to code that torch cannot see, such as a Triton kernel.
_LENDING = {"data_ptr", "tolist", "__dlpack__", *_TO_NUMPY}


class Copy(NamedTuple):
    """A region of a version's tensor, and the region of some storage that holds the same."""

    name: str
    lane_bytes: int
    source: Region
    target: Region


class Findings(NamedTuple):
    """A *holder* is the path of one of the model's tensors, and stands for all of its storage."""

    copies: dict[str, set[Copy]]  # by holder
    names: dict[str, set[str]]  # all that have gone into each holder
    layers: dict[str, set[str]]  # and into each module
    seen: set[str]  # all that anything has read
    worked_on: set[str]
    escaped: set[str]
    lent: set[str]  # to code that cannot be followed, which may have kept a copy
    returned: set[str]  # the holders that have what such code has written
    unfilled: list[str]  # the parameters of which some or all has come from no tensor


class _ForeignReads(TorchFunctionMode):  # type: ignore[misc]
    """Sees what never reaches the dispatcher: raw memory, and extensions' composite operators."""

    def __init__(self, on_read: Callable[[str, set[Any], set[Any]], None]) -> None:
        super().__init__()
        self._on_read = on_read

    def __torch_function__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        is_operator = isinstance(op, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
        if not str(op).startswith("aten.") if is_operator else op.__name__ in _LENDING:
            self._on_read(
                str(op) if is_operator else op.__name__, _keys([args, kwargs]), _keys(result)
            )
        return result


class LoadRecorder(TorchDispatchMode):  # type: ignore[misc]
    """Run one full load of `given(...)` in `watching`, on one thread, and ask for `findings`."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: dict[Any, tuple[str, int]] = {}  # these three by storage
        self._copies: dict[Any, set[Copy]] = defaultdict(set)
        self._derived: dict[Any, set[str]] = defaultdict(set)
        self._worked_on, self._escaped, self._lent = set[str](), set[str](), set[str]()
        self._padded, self._returned, self._shown = set[Any](), set[Any](), set[Any]()
        self._pointers = set[Any]()  # given out since torch last did anything, as for one kernel
        self._in_numpy = set[str]()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self, _ForeignReads(self._read_outside):
            yield
        self._close_pointers()

    def given(
        self, tensors: Iterable[tuple[str, Any]], lane_bytes: Callable[[str], int]
    ) -> Iterator[tuple[str, Any]]:
        in_numpy, self._in_numpy = self._in_numpy, set()  # or ours would pass for one coming back
        for name, tensor in tensors:
            if key := _key(tensor):
                self._sources[key] = name, lane_bytes(name)
            self._in_numpy = in_numpy
            yield name, tensor
            in_numpy, self._in_numpy = self._in_numpy, set()
        self._in_numpy = in_numpy

    def findings(self, model: Any) -> Findings:
        gc.collect()
        holders, layers = dict[Any, str](), {path: set[str]() for path, _ in model.named_modules()}
        for path, holder, key in tensors_of(model):
            if names := self._names_in(key):
                holders.setdefault(key, holder)
                layers[path] |= names
        copies = {holder: self._copies[key] for key, holder in holders.items()}
        landed = {(copy.name, copy.source) for own in copies.values() for copy in own}
        worked_on, escaped = set(self._worked_on), set(self._escaped)
        for key in {*self._sources, *self._copies, *self._derived}:
            if key not in holders and not key.expired():
                escaped |= self._names_in(key)
            worked_on |= {c.name for c in self._copies[key] if (c.name, c.source) not in landed}
        worked_on |= {name for key, (name, _) in self._sources.items() if key in holders}
        worked_on.update(*map(_crossing, copies.values()))
        return Findings(
            copies,
            {holder: self._names_in(key) for key, holder in holders.items()},
            layers,
            worked_on | escaped | {name for name, _ in landed},
            worked_on,
            escaped,
            self._lent,
            {holder for key, holder in holders.items() if key in self._returned},
            [name for name, weight in model.named_parameters() if not self._is_filled(weight)],
        )

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        given, made = _keys([args, kwargs]), _keys(result)
        if name == "lift_fresh" and self._in_numpy:  # which is how an array comes back
            self._return(self._in_numpy, made)
            self._in_numpy = set()
        if (op.is_view and made <= given) or _is_meta(result):
            return result
        self._close_pointers()
        if name == "copy_":
            self._copied(args[0], args[1])
        elif name in _FILLS and len(given) <= 1:  # it may take its value from a tensor
            self._padded |= made
            self._overwrite(result)
        elif name in _BLIND:
            self._padded |= made
        elif name in _COPIES and isinstance(result, torch.Tensor):
            self._copied(result, args[0])
        else:
            self._work(str(op), given, made)
        return result

    def _is_filled(self, weight: Any) -> bool:
        copies = self._copies.get(key := _key(weight), ())
        size = sum(math.prod(copy.target.sizes) * copy.lane_bytes for copy in copies)
        is_padded = bool(copies) and key in self._padded
        is_made = bool(self._derived.get(key)) or key in self._sources
        return size >= weight.nbytes or is_padded or is_made or (key in self._shown and not copies)

    def _read_outside(self, op: str, given: set[Any], made: set[Any]) -> None:
        if op == "data_ptr":
            self._pointers |= given
        elif op in _TO_NUMPY:
            self._in_numpy |= self._lend(given)
        else:
            self._work(op, given, made)

    def _work(self, op: str, given: set[Any], made: set[Any]) -> None:
        if not made:
            names = self._lend(given)
        elif names := set[str]().union(*map(self._names_in, given)):
            self._derive(names, made)
            self._returned |= made if given & self._returned else set()
        if op.startswith(("c10d", "_c10d")):  # other ranks' weights may have a say in it
            self._escaped |= names

    def _close_pointers(self) -> None:
        pointers, self._pointers = self._pointers, set()
        self._lend(pointers)

    def _lend(self, given: set[Any]) -> set[str]:
        """Those that hold nothing of the version yet are taken for the outputs."""
        outputs = {key for key in given if not self._names_in(key)}
        self._return(names := set[str]().union(*map(self._names_in, given)), outputs)
        self._lent |= names
        self._shown |= given
        return names

    def _return(self, names: set[str], keys: set[Any]) -> None:
        self._derive(names, keys)
        self._returned |= keys if names else set()

    def _names_in(self, key: Any) -> set[str]:
        names = {copy.name for copy in self._copies.get(key, ())} | self._derived.get(key, set())
        return names | set(self._sources.get(key, ())[:1])

    def _derive(self, names: set[str], keys: Iterable[Any]) -> None:
        self._worked_on |= names
        for key in keys if names else ():
            self._derived[key] |= names

    def _overwrite(self, target: Any) -> None:
        """With something that is not of the version."""
        start, width = target.storage_offset() * target.element_size(), target.element_size()
        end = Region.of(target, width).end * width
        for copy in self._copies.get(key := _key(target), ()):
            if (
                start < copy.target.end * copy.lane_bytes
                and copy.target.offset * copy.lane_bytes < end
            ):
                self._derive({copy.name}, [key])

    def _copied(self, target: Any, source: Any) -> None:
        to, of = _key(target), _key(source)
        if _is_meta(target) or not target.numel():
            return
        (self._returned.add if of in self._returned else self._returned.discard)(to)
        if not (names := self._names_in(of)):
            if to:
                self._overwrite(target)
            return
        is_exact = to and (target.dtype, target.shape) == (source.dtype, source.shape)
        found = self._carried(target, source) if is_exact and not self._derived.get(of) else None
        if found is not None:
            self._copies[to] |= found
            self._padded |= {to} if of in self._padded else set()
        elif to:
            self._derive(names, [to])
        else:
            self._escaped |= names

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


def tensors_of(model: Any) -> Iterator[tuple[str, str, Any]]:
    """Each that a module shows: the module's path, its own, and what stands for its memory."""
    for path, module in model.named_modules():
        for name, tensor in (module._parameters | module._buffers | vars(module)).items():
            if key := _key(tensor):
                yield path, f"{path}.{name}".removeprefix("."), key


def _crossing(copies: Iterable[Copy]) -> set[str]:
    """Those that lie among each other, so that one may have replaced another."""
    spans = sorted(
        (c.target.offset * c.lane_bytes, c.target.end * c.lane_bytes, c.name) for c in copies
    )
    pairs = itertools.pairwise(spans)
    return {name for one, other in pairs if other[0] < one[1] for name in (one[2], other[2])}


def _is_meta(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def _key(value: Any) -> Any:
    """What stands for a tensor's memory, without keeping it. None if it has none."""
    if not isinstance(value, torch.Tensor) or value.is_meta or value.layout != torch.strided:
        return None
    return StorageWeakRef(value.untyped_storage()) if value.numel() else None


def _keys(values: Any) -> set[Any]:
    return set(filter(None, map(_key, tree_leaves(values))))
