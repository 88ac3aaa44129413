"""Writing changes tensor by tensor, as strided ones and those on an accelerator need."""

import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.model.arrays import Tensor
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Block, Segment, TensorSpec
from pulsecast.codec.model.table import Bytes
from pulsecast.node.tensors import devices

if TYPE_CHECKING:
    from pulsecast.codec.patch.changes import Changes


Delta: TypeAlias = "dict[Block, list[Changes] | None]"  # None stands for the whole block
Sparse: TypeAlias = "Mapping[Block, list[Changes]]"
Reader: TypeAlias = Callable[[Iterable[str]], Iterable[tuple[TensorSpec, Bytes]]]

SCATTER_UP_TO = 1 / 25  # of a block's weights; past that, copying all of it is faster


class Writes(NamedTuple):
    """Flat places in one tensor, counted in lanes, with the new and old lanes as signed."""

    places: NDArray[np.int64]
    values: NDArray[Any]
    olds: NDArray[Any]


def by_tensor(sparse: Sparse, names: Container[str]) -> Iterator[tuple[str, Writes]]:
    """In the order that they must be written: a block's second step may undo its first."""
    parts = defaultdict(list)
    for block, steps in sparse.items():
        for turn, (positions, *both) in enumerate(steps):
            width = both[0].itemsize
            for segment, inside, indices in split(block, positions, width):
                if segment.name in names:
                    values = (side[inside].view(f"i{width}") for side in both)
                    parts[turn, segment.name].append((indices, *values))
    for key in sorted(parts):
        yield key[1], Writes(*map(np.concatenate, zip(*parts.pop(key), strict=True)))


def worth_scattering(delta: Delta) -> "dict[Block, list[Changes]]":
    return {
        block: changes
        for block, changes in delta.items()
        if changes is not None
        and sum(step.values.nbytes for step in changes) < SCATTER_UP_TO * block.size_bytes
        and DTYPES[block.dtype].bits <= 8 * DTYPES[block.dtype].lane_bytes
    }


def names_in(blocks: Iterable[Block]) -> set[str]:
    return {segment.name for block in blocks for segment in block.segments}


class Scatter:
    """Changes, each already on its tensor's device. Making one writes nothing."""

    def __init__(self, writes: Iterable[tuple[Tensor, Writes]]) -> None:
        self._on_host: list[tuple[Tensor, Changes]] = []
        self._writes = []
        for tensor, columns in writes:
            if tensor.is_direct and tensor.spec.size_bytes < 1 << 32:
                from pulsecast.codec.patch import changes

                both = (side.view(f"u{side.itemsize}") for side in columns[1:])
                found = changes.Changes(columns.places.astype(np.uint32), *both)
                self._on_host.append((tensor, found))
            else:
                self._writes.append((tensor, *(to_device(tensor, c) for c in columns)))

    def write(self) -> bool:
        """Returns whether the tensors had the old values. It waits once for each device."""
        checks = defaultdict(list)
        for tensor, indices, values, old_values in self._writes:
            had_old = (put(tensor, indices, values) == old_values).all()
            checks[tensor.array.device if tensor.is_torch else None].append(had_old)
        verdicts = [
            all(found) if device is None else bool(sys.modules["torch"].stack(found).all())
            for device, found in checks.items()
        ]
        return all([*verdicts, *(found.write_to(tensor.data) for tensor, found in self._on_host)])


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


def to_device(tensor: Tensor, array: NDArray[Any]) -> Any:
    """A copy of `array`, of the same library as `tensor` and on its device."""
    if not tensor.is_torch:
        return array
    with devices.side_stream(tensor.array.device):
        return sys.modules["torch"].tensor(array, device=tensor.array.device)


def put(tensor: Tensor, indices: Any, bits: Any) -> Any:
    """Write bit patterns at flat indices, whatever the strides, and return the old ones."""
    if not tensor.is_torch:
        flat = tensor.array.view(bits.dtype).flat
        found, flat[indices] = flat[indices], bits
        return found
    target = tensor.array.detach().view(bits.dtype)
    if (
        target.device.type in devices.STREAMED
    ):  # or the stream that made them could reuse their memory
        for sent in (indices, bits):
            sent.record_stream(devices.current_stream(target.device))
    if target.is_contiguous():
        target, where = target.view(-1), (indices,)
    else:
        where = sys.modules["torch"].unravel_index(indices, target.shape)
    found = target[where]
    target.index_put_(where, bits)  # `put_` is refused in deterministic mode
    return found
