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
from pulsecast.codec.model.layout import Numbers
from pulsecast.codec.parallel import for_each, ordered_map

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
    plain = dict[Key, tuple[int, int, int]]()
    for key, tensor in tensors.items():
        array, width = tensor.array, DTYPES[tensor.spec.dtype].lane_bytes
        is_in_reach = tensor.is_direct or tensor.is_opaque or not tensor.is_torch
        if tensor.is_direct and not tensor.address % width:
            plain[key] = tensor.address, array.nbytes // width, width
        elif is_in_reach or array.is_conj() or array.is_neg():
            on_host[key] = tensor
        else:
            pending[array.device][key] = _on_device(array.detach(), width)
    found = dict(zip(on_host, ordered_map(_on_host, on_host.values(), threads), strict=True))
    if plain:
        found |= zip(plain, of_memory(np.array([*plain.values()]), threads).tolist(), strict=True)
    for totals in pending.values():
        found |= zip(totals, sys.modules["torch"].stack([*totals.values()]).tolist(), strict=True)
    return found


def of_memory(rows: Numbers, threads: int) -> Numbers:
    """Each row begins with an address, a count of lanes and their width."""
    from pulsecast.codec.kernels import placing

    rows, found, keys = np.ascontiguousarray(rows), np.zeros(len(rows), np.int64), kernels()[1]
    ends, count = np.cumsum(rows[:, 1] * rows[:, 2]), 4 * threads - 3
    cuts = ends.searchsorted(ends[-1:].sum() * np.arange(1, count) // count)

    def add_up(own: Numbers) -> None:
        for width in np.unique(rows[own, 2]).tolist():
            placing.sum_parts(rows, own, keys, np.empty(0, f"i{width}"), found)

    for_each(add_up, np.split(np.arange(len(rows)), cuts), threads)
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
