"""Taking a private copy of what a trainer hands over, so that it can go on training at once."""

import sys
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.arrays import Tensor, to_numpy
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Block, Layout, TensorSpec
from pulsecast.codec.model.table import Bytes
from pulsecast.node.tensors.casting import Cast


class HostCopy:
    """Weights in host memory that nobody else can change."""

    def __init__(self, specs: Iterable[TensorSpec], buffers: dict[str, Bytes]) -> None:
        self.layout = Layout.of(tuple(specs))
        self.buffers = buffers

    def read(self, block: Block) -> Bytes:
        parts = [self.buffers[name][at : at + size] for name, at, size in block.segments]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def capture(
    pairs: Iterable[tuple[str, Any]], cast: Cast | None, get_spare: Callable[[], dict[str, Bytes]]
) -> HostCopy:
    """Copy each tensor as it comes, into a spare buffer if one fits: new memory is slow."""
    specs, spare = [], None
    buffers: dict[str, Bytes] = {}
    owners: dict[Hashable, tuple[str, weakref.ref[Any]]] = {}
    for name, array in pairs:
        tensor = Tensor(name, array)
        if name in buffers:
            raise CheckpointError(f"tensor {name!r} was handed over twice")
        spec = cast.spec(tensor.spec) if cast else tensor.spec
        spare = get_spare() if spare is None else spare
        buffer = spare.pop(name, None)
        if buffer is None or len(buffer) != spec.size_bytes:
            buffer = np.empty(spec.size_bytes, np.uint8)
        if spec.size_bytes:
            _copy(tensor, spec, buffer)
            # An iterator may free a tensor, or refill it, before it yields the next one. So a tie
            # is the same place, in memory that has stayed alive, with the same contents.
            owner, memory = owners.get(tensor.place, ("", lambda: None))
            if memory() is not None and np.array_equal(buffers[owner], buffer):
                continue
            owners[tensor.place] = name, weakref.ref(_memory_of(tensor))
        specs.append(spec)
        buffers[name] = buffer
    return HostCopy(specs, buffers)


def as_pairs(source: Any) -> Iterable[tuple[str, Any]]:
    if not isinstance(source, Iterable) or hasattr(source, "shape"):
        raise CheckpointError(
            f"cannot publish a {type(source).__name__}; give a torch module, a mapping of name "
            "to tensor, (name, tensor) pairs, or a checkpoint's path"
        )
    return source


def _memory_of(tensor: Tensor) -> Any:
    if tensor.is_torch:
        return tensor.array.untyped_storage()
    return tensor.array.base if isinstance(tensor.array.base, np.ndarray) else tensor.array


def _copy(tensor: Tensor, spec: TensorSpec, buffer: Bytes) -> None:
    if tensor.is_torch and DTYPES[spec.dtype].bits >= 8:
        torch = sys.modules["torch"]
        target = torch.from_numpy(buffer).view(getattr(torch, DTYPES[spec.dtype].array_name))
        target.view(spec.shape).copy_(tensor.array.detach())
    elif spec.dtype == tensor.spec.dtype:
        buffer[:] = tensor.data
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            to_numpy(spec, buffer)[...] = tensor.array
