"""Writing into tensors that are no plain memory on the host: of any library, strides and device.

Changes come as flips (`kernels/placing.py`). A flip on a wrong old value gives a wrong new one,
which the checksum that follows shows.
"""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.model.arrays import Tensor
from pulsecast.codec.model.layout import Numbers
from pulsecast.node.tensors import checksums, devices, twins

SENT_AHEAD = 5  # chunks; with two more on their way in the pause, a device holds 235 MB

# It fills each buffer that it asks for, and yields how many flips that has.
Routing: TypeAlias = Callable[[Callable[[], Numbers]], Iterator[int]]


class ByTorch:
    """Slots that are reached one at a time. Their addresses are made up."""

    def __init__(self, targets: Mapping[int, Tensor], rows: Numbers) -> None:
        self.slots, self._targets = np.array([*targets]), [*targets.values()]
        sizes = -(-rows[self.slots, 1:].prod(1) // 8) * 8
        self._starts = rows[self.slots, 0] = sizes.cumsum() - sizes

    def stage(self, routing: Routing, chunk_flips: int) -> Callable[[], None]:
        """Returns what writes the changes."""
        room, arrays = np.empty(chunk_flips, np.int64), [each.array for each in self._targets]
        found = [twins.sorted_out(room[:n], self._starts, arrays) for n in routing(lambda: room)]
        return partial(twins.flip, [piece for pieces in found for piece in pieces])

    def checksums(self, chosen: NDArray[np.bool_], threads: int) -> Numbers:
        own = {at: self._targets[at] for at in chosen.nonzero()[0].tolist()}
        found = checksums.of_tensors(own, threads)
        return np.array([found[at] for at in own], np.int64)


class ByAddress:
    """The slots on one device, which its kernels reach all at once."""

    def __init__(self, targets: Mapping[int, Tensor], rows: Numbers, device: Any) -> None:
        self.slots, self._device = np.array([*targets]), device
        rows[self.slots, 0] = [target.address for target in targets.values()]
        self._rows, self._kernels = rows[self.slots], twins.kernels_for(device)

    def stage(self, routing: Routing, chunk_flips: int) -> Callable[[], None]:
        """The first chunks go to the device now, and the others wait in pinned memory."""
        torch, device, rooms = sys.modules["torch"], self._device, list[Any]()
        pinned = {"device": "cpu", "pin_memory": device.type in devices.STREAMED}

        def room() -> Numbers:
            rooms.append(torch.empty(chunk_flips, dtype=torch.int64, **pinned))
            return rooms[-1].numpy()  # type: ignore[no-any-return]

        chunks = [rooms[-1][:count] for count in routing(room) if count]
        with contextlib.suppress(torch.OutOfMemoryError), devices.side_stream(device):
            for at, chunk in enumerate(chunks[:SENT_AHEAD]):
                chunks[at] = devices.upload(chunk, device, is_awaited=True)
        return partial(self._write, chunks)

    def checksums(self, chosen: NDArray[np.bool_], threads: int) -> Numbers:
        keys = checksums.kernels()[1]
        return self._kernels.checksums(self._rows[chosen], keys, self._device)  # type: ignore[no-any-return]

    def _write(self, chunks: list[Any]) -> None:
        for chunk in chunks:
            if chunk.device.type in devices.STREAMED:  # or the stream that made it could reuse it
                chunk.record_stream(devices.current_stream(chunk.device))
            self._kernels.flip(devices.upload(chunk, self._device))


def reaches_of(targets: Mapping[int, Tensor], rows: Numbers) -> list[ByTorch | ByAddress]:
    """For the slots with these numbers, whose addresses it puts into their `rows`."""
    groups = defaultdict[Any, dict[int, Tensor]](dict)
    for slot, target in targets.items():
        groups[target.array.device if checksums.is_addressed(target) else None][slot] = target
    return [
        ByTorch(own, rows) if device is None else ByAddress(own, rows, device)
        for device, own in groups.items()
    ]


def fill(tensor: Tensor, lanes: NDArray[Any]) -> None:
    """Give the whole tensor these flat, contiguous values."""
    array = tensor.array
    if not tensor.is_torch:
        array[...] = lanes.view(array.dtype).reshape(array.shape)
    else:
        bits = sys.modules["torch"].from_numpy(lanes.view(f"i{array.element_size()}"))
        array.detach().view(bits.dtype).copy_(bits.reshape(array.shape))
