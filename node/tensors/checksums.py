"""Checking tensors where they lie, against sums that are kept up from the changes alone.

One wrong weight always shows, and any other damage does but for a chance of about one in a billion.
The keys are the same in every process, so that ranks can compare sums. They guard against faults,
and the version hash against forgery.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from pulsecast.codec.model.arrays import Tensor, alias_of
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Numbers
from pulsecast.codec.parallel import for_each, ordered_map
from pulsecast.node.tensors import twins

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


def is_addressed(tensor: Tensor) -> bool:
    """Whether a device's kernels can take it by its address."""
    array = tensor.array
    if not tensor.is_torch or tensor.is_opaque or array.is_conj() or array.is_neg():
        return False
    is_plain = array.is_contiguous() and not tensor.address % array.itemsize
    return is_plain and twins.kernels_for(array.device) is not None


def of_tensors(tensors: Mapping[Key, Tensor], threads: int = 1) -> dict[Key, int]:
    """It works on the caller's stream, and waits once for each device."""
    on_host, pending = dict[Key, Tensor](), defaultdict[Any, dict[Key, Any]](dict)
    plain = defaultdict[Any, dict[Key, tuple[int, int, int]]](dict)  # by device, or None
    for key, tensor in tensors.items():
        array, width = tensor.array, DTYPES[tensor.spec.dtype].lane_bytes
        is_in_reach = tensor.is_direct or tensor.is_opaque or not tensor.is_torch
        if tensor.is_direct and not tensor.address % width:
            plain[None][key] = tensor.address, array.nbytes // width, width
        elif is_addressed(tensor):
            plain[array.device][key] = tensor.address, array.nbytes // width, width
        elif is_in_reach or array.is_conj() or array.is_neg():
            on_host[key] = tensor
        else:
            pending[array.device][key] = twins.checksum(array.detach(), width, kernels()[1])
    found = dict(zip(on_host, ordered_map(_on_host, on_host.values(), threads), strict=True))
    for device, own in plain.items():
        rows = np.array([*own.values()])
        if device is None:
            sums = of_memory(rows, threads)
        else:
            sums = twins.kernels_for(device).checksums(rows, kernels()[1], device)
        found |= zip(own, sums.tolist(), strict=True)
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
            placing.sum_slots(rows, own, keys, np.empty(0, f"i{width}"), found)

    for_each(add_up, np.split(np.arange(len(rows)), cuts), threads)
    return found


def _on_host(tensor: Tensor) -> int:
    fresh = tensor if tensor.is_direct else Tensor("", tensor.array)  # since it keeps a copy
    return of_lanes(fresh.data.view(f"i{DTYPES[tensor.spec.dtype].lane_bytes}"))
