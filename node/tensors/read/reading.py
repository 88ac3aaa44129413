"""A trainer's tensor as bytes on the host, in the dtype that it is published in."""

import sys

import numpy as np

from pulsecast.codec.model.arrays import Tensor
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import TensorSpec
from pulsecast.codec.model.table import Bytes
from pulsecast.node.tensors import devices
from pulsecast.node.tensors.read.casting import cast_into, check_range


class TensorReader:
    """Reads one tensor, a block at a time, so that no whole cast or host copy of it is made.

    Make it on the thread whose stream writes the tensor. Any thread may then read.
    """

    def __init__(self, tensor: Tensor, spec: TensorSpec) -> None:
        self._given, self._spec, self._flat = tensor.spec, spec, None
        is_as_wanted = tensor.is_direct and spec.dtype == tensor.spec.dtype
        if is_as_wanted or not tensor.is_torch or DTYPES[spec.dtype].bits < 8:
            self._data = tensor.data
            return
        array = tensor.array
        if tensor.is_opaque:
            array = sys.modules["torch"].empty(array.shape, dtype=array.dtype, device="cpu")
            tensor.copy_to(array)
        self._flat = array.detach().resolve_conj().resolve_neg().reshape(-1)
        self._stream = devices.current_stream(array.device)

    def read(self, start: int, size: int) -> Bytes:
        """At most a block of the published bytes, good until this thread's next `read`."""
        given, dtype = self._given, DTYPES[self._spec.dtype]
        if self._flat is None and given.dtype == dtype.name:
            return self._data[start : start + size]
        first, last = (8 * at // dtype.bits for at in (start, start + size))
        if self._flat is None:
            cast, width = np.empty(size, np.uint8), DTYPES[given.dtype].bits // 8
            cast_into(cast, dtype.name, given, self._data[first * width : last * width])
            return cast
        part, buffer = self._flat[first:last], devices.buffer_for(self._flat.device)[:size]
        target = buffer.view(getattr(sys.modules["torch"], dtype.array_name))
        with devices.side_stream(part.device, self._stream):
            # From an accelerator, `copy_` would cast on the host, after moving twice the bytes.
            target.copy_(part if part.is_cpu else part.to(target.dtype))
        result: Bytes = buffer.numpy()
        check_range(result, dtype.name, given, lambda: Tensor(given.name, part).data)
        return result

    def copy(self, start: int, target: Bytes) -> None:
        target[:] = self.read(start, len(target))
