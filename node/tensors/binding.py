"""Matching a version's tensors to a live model's, and writing blocks and changes into them."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.arrays import Tensor
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Block, Layout, Segment, TensorSpec
from pulsecast.codec.model.table import Bytes
from pulsecast.node.tensors import modules
from pulsecast.node.tensors.matching import Match
from pulsecast.node.tensors.sampling import Sample

if TYPE_CHECKING:
    from pulsecast.codec.patch.steps import Changes


class Binding:
    """A model's tensors, ready to be written block by block, and the version that they hold.

    Making one raises `CheckpointError` unless model and layout match. Use it from one thread.
    """

    def __init__(self, target: Any, listing: Listing) -> None:
        self.layout = layout = listing.layout
        self.holds: bytes | None = None  # the version hash that was last written
        match = Match(target, layout, listing.side_tensors)
        self.tensors, self._copies, self._shared = match.tensors, match.copies, match.ties
        self._slots = _slots(target) if modules.is_module(target) else []
        self._marks = self._fingerprint()
        self._sample, self._sampled = Sample(self.tensors.values()), b""
        self._plans: dict[Block, tuple[list[Bytes], list[int]] | None] = {}
        for block in layout.blocks:
            tensors = [self.tensors[s.name] for s in block.segments if s.name in self.tensors]
            self._plans[block] = None
            if sum(tensor.is_direct for tensor in tensors) == len(block.segments):
                parts = [
                    t.data[at : at + size]
                    for t, (_, at, size) in zip(tensors, block.segments, strict=True)
                ]
                self._plans[block] = parts, [tensor.address for tensor in tensors]

    def is_current(self, layout: Layout) -> bool:
        """Whether the model has the same tensors, and torch has seen no other write to them."""
        return layout.hash == self.layout.hash and self._fingerprint() == self._marks

    def has_drifted(self) -> bool:
        """Whether a sample of the weights shows writes that torch has not seen."""
        return self.holds is not None and self._sample.read() != self._sampled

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
            tensor, part = self.tensors.get(name), data[offset : offset + size]
            offset += size
            if tensor is None:
                continue
            if tensor.is_direct:
                tensor.data[start : start + size] = part
            elif tensor.is_torch and tensor.array.is_contiguous():
                flat = tensor.array.detach().view(-1).view(sys.modules["torch"].uint8)
                flat[start : start + size] = sys.modules["torch"].from_numpy(part.copy())
            else:
                width = max(DTYPES[block.dtype].bits // 8, 1)
                indices = np.arange(start // width, (start + size) // width)
                _put(tensor, indices, part.view(f"i{width}"))

    def write_changes(self, block: Block, changes: "Changes") -> bool:
        """Returns whether the model had the old values at those places."""
        if plan := self._plans[block]:
            parts, addresses = plan
            if len(parts) == 1:
                return changes.write_to(parts[0])
            return changes.write_among(block, addresses)
        width, had_old = changes.values.itemsize, True
        for segment, inside, indices in split(block, changes.positions, width):
            if tensor := self.tensors.get(segment.name):
                found = _put(tensor, indices, changes.values[inside].view(f"i{width}"))
                had_old &= found.tobytes() == changes.old_values[inside].tobytes()
        return had_old

    def finish(self, version_hash: bytes) -> None:
        for copy, owner in self._copies:
            if isinstance(copy, np.ndarray):
                np.copyto(copy, owner)
            else:
                copy.detach().copy_(owner.detach())
        self.holds, self._marks = version_hash, self._fingerprint()
        self._sampled = self._sample.read() if self._slots else b""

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


def _put(tensor: Tensor, indices: NDArray[Any], bits: NDArray[Any]) -> NDArray[Any]:
    """Write bit patterns at flat indices, whatever the device and strides, and return the old."""
    if not tensor.is_torch:
        flat = tensor.array.view(bits.dtype).flat
        found, flat[indices] = flat[indices], bits
        return found  # type: ignore[no-any-return]
    torch = sys.modules["torch"]
    values = torch.from_numpy(bits.copy()).to(tensor.array.device)
    target, at = (
        tensor.array.detach().view(values.dtype),
        torch.from_numpy(indices).to(values.device),
    )
    found = target.take(at)
    target.put_(at, values)
    return found.cpu().numpy()  # type: ignore[no-any-return]


def _slots(module: Any) -> list[tuple[dict[str, Any], str]]:
    stores = [(m._parameters, ()) for m in module.modules()]
    stores += [(m._buffers, m._non_persistent_buffers_set) for m in module.modules()]
    return [(store, key) for store, skipped in stores for key in store if key not in skipped]
