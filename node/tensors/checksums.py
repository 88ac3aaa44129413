"""Checking tensors where they lie, against sums that are kept up from the changes alone.

The keys are drawn for each process. One wrong weight always shows, and any other damage does but
for a chance of about one in a billion.
"""

import secrets
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.kernels import sums
from pulsecast.codec.kernels.sums import ROW
from pulsecast.codec.model.arrays import Tensor
from pulsecast.codec.model.dtypes import DTYPES

CHUNK_LANES = 1 << 22  # which take 32 MB of a device's memory while they are summed

Key = TypeVar("Key", bound=Hashable)

_SEED = secrets.randbits(62)
_KEYS = np.frombuffer(secrets.token_bytes(4 * ROW), np.int32) | 1


def of_lanes(lanes: NDArray[Any]) -> int:
    """The checksum of signed lanes on the host."""
    flat = np.require(lanes, requirements=["C", "A"]).reshape(-1)
    flat.flags.writeable = False  # so that the kernel is compiled once for each width
    return sums.of_lanes(flat, _KEYS, _SEED)


def after(checksum: int, places: NDArray[Any], values: NDArray[Any], olds: NDArray[Any]) -> int:
    """The checksum once these lanes have changed."""
    added = sums.of_changes(places, values, olds, _KEYS, _SEED)
    return (checksum + added + (1 << 63)) % (1 << 64) - (1 << 63)


def differing(tensors: Mapping[Key, Tensor], expected: Mapping[Key, int]) -> list[Key]:
    """It works on the caller's stream, and waits once for each device."""
    found, pending = dict[Key, int](), defaultdict[Any, dict[Key, Any]](dict)
    for key, tensor in tensors.items():
        width = DTYPES[tensor.spec.dtype].lane_bytes
        if tensor.is_direct:
            found[key] = of_lanes(tensor.data.view(f"i{width}"))
        else:
            pending[tensor.array.device][key] = _on_device(tensor.array.detach(), width)
    for totals in pending.values():
        found |= zip(totals, sys.modules["torch"].stack([*totals.values()]).tolist(), strict=True)
    return [key for key in tensors if found[key] != expected[key]]


def _on_device(array: Any, width: int) -> Any:
    torch, device, done = sys.modules["torch"], array.device, 0
    keys = torch.tensor(_KEYS, dtype=torch.int64, device=device)
    total = torch.zeros((), dtype=torch.int64, device=device)
    for chunk in _chunks(array):
        lanes = chunk.contiguous().view(-1).view(getattr(torch, f"int{8 * width}"))
        first, skipped = divmod(done, ROW)
        rows = -(-(skipped + len(lanes)) // ROW)
        wide = torch.zeros(rows * ROW, dtype=torch.int64, device=device)
        wide[skipped : skipped + len(lanes)] = lanes
        multipliers = sums.multiplier(torch.arange(first, first + rows, device=device), _SEED)
        total += (wide.view(rows, ROW).mul_(keys).sum(1) * multipliers).sum()
        done += len(lanes)
    return total


def _chunks(array: Any) -> Iterator[Any]:
    if array.numel() <= CHUNK_LANES:
        yield from [array] * bool(array.numel())
    elif len(array) == 1:
        yield from _chunks(array[0])
    else:
        for part in array.split(max(CHUNK_LANES // array[0].numel(), 1)):
            yield from _chunks(part)
