"""Matching a version's tensors to a live model's, and writing blocks and changes into them."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.arrays import Tensor
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Block, Layout, Segment, TensorSpec
from pulsecast.codec.model.table import Bytes
from pulsecast.node.tensors import modules

if TYPE_CHECKING:
    from pulsecast.codec.patch.steps import Changes


class Binding:
    """Raises, before anything is written, unless every tensor on each side is accounted for."""

    def __init__(self, target: Any, layout: Layout) -> None:
        self.layout = layout
        self.holds: bytes | None = None  # the version hash that was last written
        is_module = modules.is_module(target)
        if not is_module and not isinstance(target, Mapping):
            raise CheckpointError(
                f"expected a torch module or a mapping, not a {type(target).__name__}"
            )
        live = modules.live_tensors(target) if is_module else dict(target)
        self._slots = _slots(target) if is_module else []
        views = {name: live[name] for name in layout.tensors if name in live}
        used = set(layout.tensors)
        if len(views) < len(layout.tensors) and is_module:
            for name in [name for name in live if name not in views]:
                converted = _converted_views(target, name, live[name])
                if converted and converted.keys() <= layout.tensors.keys():
                    views |= converted
                    used.add(name)
        self.tensors = {name: _matched(layout, name, views.get(name)) for name in layout.tensors}
        self._copies = self._leftovers(target, {n: t for n, t in live.items() if n not in used})
        owners: dict[object, str] = {}
        shared = [
            (owners.setdefault(t.place, n), n) for n, t in self.tensors.items() if layout.sizes[n]
        ]
        self._shared = [pair for pair in shared if pair[0] != pair[1]]
        self._marks = self._fingerprint()
        self._plans: dict[Block, tuple[list[Bytes], list[int]] | None] = {}
        for block in layout.blocks:
            tensors = [self.tensors[segment.name] for segment in block.segments]
            self._plans[block] = None
            if all(tensor.is_direct for tensor in tensors):
                parts = [
                    t.data[at : at + size]
                    for t, (_, at, size) in zip(tensors, block.segments, strict=True)
                ]
                self._plans[block] = parts, [tensor.address for tensor in tensors]

    def is_current(self, layout: Layout) -> bool:
        """Whether the model has the same tensors, and torch has seen no other write to them."""
        return layout.hash == self.layout.hash and self._fingerprint() == self._marks

    def check_ties(
        self, read: Callable[[Iterable[str]], Iterable[tuple[TensorSpec, Bytes]]]
    ) -> None:
        """The model ties some tensors that the version keeps apart, so they had better be equal."""
        for one, other in self._shared:
            (_, first), (_, second) = read((one, other))
            if not np.array_equal(first, second):
                raise CheckpointError(f"the model ties {one!r} to {other!r}, but they differ here")

    def begin(self) -> None:
        """Other modules may share these tensors, and must not think that they are unchanged."""
        self.holds = None
        for tensor in self.tensors.values():
            tensor.begin_writing()

    def write_block(self, block: Block, data: Bytes) -> None:
        offset = 0
        for name, start, size in block.segments:
            tensor, part = self.tensors[name], data[offset : offset + size]
            offset += size
            if tensor.is_direct:
                tensor.data[start : start + size] = part
            elif tensor.is_torch and tensor.array.is_contiguous():
                flat = tensor.array.detach().view(-1).view(sys.modules["torch"].uint8)
                flat[start : start + size] = sys.modules["torch"].from_numpy(part.copy())
            else:
                width = max(DTYPES[block.dtype].bits // 8, 1)
                indices = np.arange(start // width, (start + size) // width)
                _put(tensor, indices, part.view(f"i{width}"))

    def write_changes(self, block: Block, changes: "Changes") -> None:
        if plan := self._plans[block]:
            parts, addresses = plan
            if len(parts) == 1:
                changes.write_to(parts[0])
            else:
                changes.write_among(block, addresses)
            return
        width = changes.values.itemsize
        for segment, inside, indices in split(block, changes.positions, width):
            _put(self.tensors[segment.name], indices, changes.values[inside].view(f"i{width}"))

    def finish(self, version_hash: bytes) -> None:
        for copy, owner in self._copies:
            if isinstance(copy, np.ndarray):
                np.copyto(copy, owner)
            else:
                copy.detach().copy_(owner.detach())
        self.holds, self._marks = version_hash, self._fingerprint()

    def _leftovers(self, target: Any, unmatched: dict[str, Any]) -> list[tuple[Any, Any]]:
        """A live tensor that the version lacks must be tied to one that it has, or be a buffer."""
        places = {tensor.place for tensor in self.tensors.values()}
        declared = modules.tied_names(target)
        parameters = {id(p) for p in target.parameters()} if modules.is_module(target) else None
        copies = []
        for name, array in unmatched.items():
            if Tensor(name, array).place in places:
                continue
            if declared.get(name) in self.tensors:  # moving or casting a model can untie them
                copies.append((array, self.tensors[declared[name]].array))
            elif parameters is None or id(array) in parameters:
                raise CheckpointError(f"the model has {name!r}, which this version lacks")
        return copies

    def _fingerprint(self) -> list[tuple[int, int]]:
        tensors = (store.get(key) for store, key in self._slots)
        return [
            (0, 0) if t is None else (t.data_ptr(), 0 if t.is_inference() else t._version)
            for t in tensors
        ]


def split(
    block: Block, positions: NDArray[Any], width: int
) -> Iterator[tuple[Segment, NDArray[Any], NDArray[np.int64]]]:
    """For each segment with any of these positions: which they are, and their flat indices."""
    order = np.argsort(positions, kind="stable")
    ordered, first = positions[order].astype(np.int64), 0
    for segment in block.segments:
        low, high = np.searchsorted(ordered, (first, first + segment.size_bytes // width))
        if low < high:
            yield segment, order[low:high], ordered[low:high] + (segment.start // width - first)
        first += segment.size_bytes // width


def _put(tensor: Tensor, indices: NDArray[Any], bits: NDArray[Any]) -> None:
    """Write bit patterns at flat indices, whatever the tensor's device and strides."""
    if not tensor.is_torch:
        tensor.array.view(bits.dtype).flat[indices] = bits
        return
    torch = sys.modules["torch"]
    values = torch.from_numpy(bits.copy()).to(tensor.array.device)
    tensor.array.detach().view(values.dtype).put_(
        torch.from_numpy(indices).to(values.device), values
    )


def _slots(module: Any) -> list[tuple[dict[str, Any], str]]:
    stores = [(m._parameters, ()) for m in module.modules()]
    stores += [(m._buffers, m._non_persistent_buffers_set) for m in module.modules()]
    return [(store, key) for store, skipped in stores for key in store if key not in skipped]


def _matched(layout: Layout, name: str, array: Any) -> Tensor:
    if array is None:
        raise CheckpointError(f"this version has {name!r}, which the model lacks")
    tensor, spec = Tensor(name, array), layout.tensors[name]
    if tensor.spec != spec:
        raise CheckpointError(
            f"{name!r} is {spec.dtype} {list(spec.shape)} in this version, but "
            f"{tensor.spec.dtype} {list(tensor.spec.shape)} in the model"
        )
    tensor.check_writable()
    return tensor


def _converted_views(model: Any, name: str, live: Any) -> dict[str, Any]:
    """The checkpoint tensors that make up a fused or renamed one, as views of its memory.

    Converting a tensor of element numbers shows where each checkpoint element lives.
    """
    torch = sys.modules["torch"]
    if not modules.is_pretrained(model) or not live.is_contiguous():
        return {}
    numbers = torch.arange(live.numel(), dtype=torch.int32 if live.numel() < 2**31 else torch.int64)
    views = {}
    for saved, part in modules.as_saved(model, {name: numbers.view(live.shape)}).items():
        flat, shape = part.reshape(-1), tuple(part.shape)
        first, strides = int(flat[0]), _strides(flat, shape)
        last = first + sum(stride * (size - 1) for stride, size in zip(strides, shape, strict=True))
        fits = min(strides, default=1) >= 0 and last < len(numbers)
        if not fits or not torch.equal(numbers.as_strided(shape, strides, first), part):
            raise CheckpointError(f"the model rearranges {saved!r}; load update.folder instead")
        views[saved] = live.detach().as_strided(shape, strides, live.storage_offset() + first)
    return views


def _strides(flat: Any, shape: Sequence[int]) -> list[int]:
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return [
        int(flat[step] - flat[0]) if size > 1 else 1
        for step, size in zip(steps, shape, strict=True)
    ]
