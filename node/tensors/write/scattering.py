"""Writing into tensors of any library, strides and device, bit for bit."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.model.arrays import Tensor
from pulsecast.node.tensors import devices


class Scatter:
    """Changes to one tensor, already on its device. Making one writes nothing."""

    def __init__(self, tensor: Tensor, places: NDArray[np.int64], bits: NDArray[Any]) -> None:
        """`places` are flat indices, of which none comes twice."""
        self._tensor, self._places, self._bits = tensor, places, bits
        if tensor.is_torch:
            with devices.side_stream(device := tensor.array.device):
                made = sys.modules["torch"].tensor
                self._places, self._bits = (
                    made(a, device=device) for a in (self._places, self._bits)
                )

    def write(self) -> None:
        tensor, places, bits = self._tensor, self._places, self._bits
        if not tensor.is_torch:
            tensor.array.view(bits.dtype).flat[places] = bits
            return
        target = tensor.array.detach().view(bits.dtype)
        if target.device.type in devices.STREAMED:
            sent: Any
            for sent in (places, bits):  # or the stream that made them could reuse their memory
                sent.record_stream(devices.current_stream(target.device))
        if target.is_contiguous():
            target, where = target.view(-1), (places,)
        else:
            where = sys.modules["torch"].unravel_index(places, target.shape)
        target.index_put_(where, bits)  # `put_` is refused in deterministic mode


def fill(tensor: Tensor, lanes: NDArray[Any]) -> None:
    """Give the whole tensor these flat, contiguous values."""
    array = tensor.array
    if not tensor.is_torch:
        array[...] = lanes.view(array.dtype).reshape(array.shape)
    else:
        bits = sys.modules["torch"].from_numpy(lanes.view(f"i{array.element_size()}"))
        array.detach().view(bits.dtype).copy_(bits.reshape(array.shape))
