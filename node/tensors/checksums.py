"""Checking tensors where they lie, against sums that are kept up from the changes alone.

One wrong weight always shows, and any other damage does but for a chance of about one in a billion.
The keys are the same in every process, so that ranks can compare sums. They guard against faults,
and the version hash against forgery.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from pulsecast.codec.model.arrays import Tensor, alias_of
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.parallel import ordered_map

CHUNK_LANES = 1 << 22  # which take 32 MB of a device's memory while they are summed

Key = TypeVar("Key")


@functools.cache
def kernels() -> tuple[Any, NDArray[np.int32]]:
    """With the keys. numba takes a while to import, so not before they are needed."""
    from pulsecast.codec.kernels import sums

    return sums, np.frombuffer(blake3(b"pulsecast checksum").digest(4 * sums.ROW), np.int32) | 1


def of_lanes(lanes: NDArray[Any]) -> int:
    """The checksum of signed lanes on the host."""
    flat = np.require(lanes, requirements=["C", "A"]).reshape(-1)
    sums, keys = kernels()
    return int(sums.of_lanes(alias_of(flat.view(np.uint8)).view(flat.dtype), keys))


def of_tensors(tensors: Mapping[Key, Tensor], threads: int = 1) -> dict[Key, int]:
    """It works on the caller's stream, and waits once for each device."""
    on_host, pending = dict[Key, Tensor](), defaultdict[Any, dict[Key, Any]](dict)
    for key, tensor in tensors.items():
        array, width = tensor.array, DTYPES[tensor.spec.dtype].lane_bytes
        is_in_reach = tensor.is_direct or tensor.is_opaque or not tensor.is_torch
        if is_in_reach or array.is_conj() or array.is_neg():
            on_host[key] = tensor
        else:
            pending[array.device][key] = _on_device(array.detach(), width)
    found = dict(zip(on_host, ordered_map(_on_host, on_host.values(), threads), strict=True))
    for totals in pending.values():
        found |= zip(totals, sys.modules["torch"].stack([*totals.values()]).tolist(), strict=True)
    return found


def _on_host(tensor: Tensor) -> int:
    fresh = tensor if tensor.is_direct else Tensor("", tensor.array)  # since it keeps a copy
    return of_lanes(fresh.data.view(f"i{DTYPES[tensor.spec.dtype].lane_bytes}"))


def _on_device(array: Any, width: int) -> Any:
    torch, device, done = sys.modules["torch"], array.device, 0
    sums, keys = kernels()
    keys, row = torch.tensor(keys, dtype=torch.int64, device=device), sums.ROW
    total = torch.zeros((), dtype=torch.int64, device=device)
    for chunk in _chunks(array):
        lanes = chunk.contiguous().view(-1).view(getattr(torch, f"int{8 * width}"))
        first, skipped = divmod(done, row)
        rows = -(-(skipped + len(lanes)) // row)
        wide = torch.zeros(rows * row, dtype=torch.int64, device=device)
        wide[skipped : skipped + len(lanes)] = lanes
        multipliers = sums.multiplier(torch.arange(first, first + rows, device=device))
        total += (wide.view(rows, row).mul_(keys).sum(1) * multipliers).sum()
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
