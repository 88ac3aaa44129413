"""Writing changes into tensors that are not plain host memory: strided, or on an accelerator."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.model.arrays import Tensor
from pulsecast.codec.model.layout import Block, Segment
from pulsecast.node.tensors import devices

if TYPE_CHECKING:
    from pulsecast.codec.patch.changes import Changes


class Scatter:
    """Changes, gathered by tensor and already on its device. Making one writes nothing."""

    def __init__(
        self, tensors: Mapping[str, Tensor], sparse: "Mapping[Block, list[Changes]]"
    ) -> None:
        self._steps = [changes for steps in sparse.values() for changes in steps]
        parts = defaultdict(list)  # a block's second step may write where its first did
        for block, steps in sparse.items():
            for turn, (positions, *both) in enumerate(steps):
                width = both[0].itemsize
                for segment, inside, indices in split(block, positions, width):
                    if segment.name in tensors:
                        values = (side[inside].view(f"i{width}") for side in both)
                        parts[turn, segment.name].append((indices, *values))
        self._writes = []
        for (_, name), found in sorted(parts.items(), key=lambda item: item[0]):
            columns = [np.concatenate(column) for column in zip(*found, strict=True)]
            self._writes.append((tensors[name], *(to_device(tensors[name], c) for c in columns)))

    def is_for(self, sparse: "Mapping[Block, list[Changes]]") -> bool:
        given = [id(changes) for steps in sparse.values() for changes in steps]
        return given == [id(changes) for changes in self._steps]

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
        return all(verdicts)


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
    found = target.take(indices)
    target.put_(indices, bits)
    return found
