"""A few weights of every tensor, which show whether something else has written to a model.

Torch does not count writes through `.data`, in inference mode or by a fused optimizer. The old
values at a patch's positions show those too, but only in the tensors that the patch changes.
"""

import sys
from collections.abc import Iterable

import numpy as np

from pulsecast.codec.model.arrays import Tensor

PLACES = 8  # in each tensor
PLACE_BYTES = 64  # a cache line costs no more than a byte of it


class Sample:
    """Evenly spaced places in some tensors, on whatever devices they are."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._on_host, self._elsewhere = [], []
        for tensor in tensors:
            size = tensor.spec.size_bytes
            if tensor.is_direct and size <= PLACES * PLACE_BYTES:
                self._on_host.append(tensor.data)
            elif tensor.is_direct:
                rows = tensor.data[: size // PLACES * PLACES].reshape(PLACES, -1)
                self._on_host.append(rows[:, :PLACE_BYTES])
            elif tensor.is_torch and size:
                steps = [max(length // PLACES, 1) for length in tensor.array.shape]
                view = tensor.array.detach()[tuple(slice(None, None, step) for step in steps)]
                self._elsewhere.append(view)

    def read(self) -> bytes:
        found = [np.concatenate(self._on_host, axis=None).tobytes()] if self._on_host else []
        for device in dict.fromkeys(view.device for view in self._elsewhere):
            torch = sys.modules["torch"]
            views = (view for view in self._elsewhere if view.device == device)
            parts = [view.reshape(-1).contiguous().view(torch.uint8) for view in views]
            found.append(torch.cat(parts).cpu().numpy().tobytes())  # one wait for each device
        return b"".join(found)
