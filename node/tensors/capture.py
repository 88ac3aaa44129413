"""Taking a private copy of what a trainer hands over, so that it can go on training at once."""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.arrays import Tensor, find_ties
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Block, Layout, TensorSpec
from pulsecast.codec.model.table import Bytes
from pulsecast.node.tensors import modules
from pulsecast.node.tensors.casting import Cast, cast_into, check_range

# These hold all their tensors at once, so none can be refilled between one name and the next.
_EMPTY: tuple[Iterable[Any], ...] = ([], (), {}.items(), OrderedDict[str, Any]().items())
_AT_ONCE: tuple[type, ...] = (
    *(dict, MappingProxyType, *map(type, _EMPTY)),
    *(type(iter(empty)) for empty in _EMPTY),
)


class HostCopy:
    """Weights in host memory that nobody else can change."""

    def __init__(self, specs: Iterable[TensorSpec], buffers: dict[str, Bytes]) -> None:
        self.layout = Layout.of(tuple(specs))
        self.buffers = buffers

    def read(self, block: Block) -> Bytes:
        parts = [self.buffers[name][at : at + size] for name, at, size in block.segments]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class Capture:
    """One version's tensors, copied as they come. Use it from one thread at a time."""

    def __init__(self, spare: dict[str, Bytes]) -> None:
        """`spare` has buffers to reuse, because new memory is slow."""
        self._spare = spare
        self._specs: dict[str, TensorSpec] = {}
        self._buffers: dict[str, Bytes] = {}
        self._undecided: dict[str, Cast] = {}

    def add(self, name: str, array: Any, cast: Cast | None) -> None:
        """The caller may free or refill `array` once this returns."""
        tensor = Tensor(name, array)
        if name in self._specs:
            raise CheckpointError(f"tensor {name!r} was handed over twice")
        spec = tensor.spec
        if cast and cast.may_be_scale(spec):  # which depends on tensors that are still to come
            self._undecided[name] = cast
        elif cast:
            spec = cast.spec(spec, is_quantised=False)
        buffer = self._spare.pop(name, None)
        if buffer is None or len(buffer) != spec.size_bytes:
            buffer = np.empty(spec.size_bytes, np.uint8)
        if spec.size_bytes:
            _copy(tensor, spec, buffer)
        self._specs[name], self._buffers[name] = spec, buffer

    def finish(self) -> HostCopy:
        is_quantised = bool(self._undecided) and Cast.has_quantised(self._specs.values())
        for name, cast in self._undecided.items():
            given, data = self._specs[name], self._buffers[name]
            self._specs[name] = spec = cast.spec(given, is_quantised)
            if spec != given:
                self._buffers[name] = np.empty(spec.size_bytes, np.uint8)
                cast_into(self._buffers[name], spec.dtype, given, data)
        return HostCopy(self._specs.values(), self._buffers)


class Untier:
    """Leaves out each tensor that is tied to an earlier one, over all of one version's pairs.

    One address proves a tie only among tensors that are alive together. An iterator may yield
    views of a buffer that it refills, so there only a `Parameter` that comes again is a tie.
    """

    def __init__(self) -> None:
        self._parameters: dict[int, tuple[weakref.ref[Any], object]] = {}

    def pairs(self, source: Any) -> Iterator[tuple[str, Any]]:
        """The (name, tensor) pairs of a mapping or an iterable, under their plain names."""
        if not isinstance(source, Iterable) or hasattr(source, "shape") or isinstance(source, str):
            raise CheckpointError(
                f"cannot publish a {type(source).__name__}; give a torch module, a mapping of "
                "name to tensor, (name, tensor) pairs, or a checkpoint's path"
            )
        items = source.items() if isinstance(source, Mapping) else source
        tensors: Iterable[tuple[Tensor, Any]] = map(_checked, items)
        ties: Collection[str] = ()
        if isinstance(source, _AT_ONCE):
            tensors = list(tensors)
            ties = find_ties([tensor for tensor, _ in tensors])
        for tensor, array in tensors:
            if tensor.spec.name not in ties and not self._comes_again(tensor):
                yield modules.plain_name(tensor.spec.name), array

    def _comes_again(self, tensor: Tensor) -> bool:
        array = tensor.array
        if not modules.is_instance(array, "torch.nn", "Parameter") or not array.numel():
            return False
        known, name = self._parameters.get(id(array), (lambda: None, None))
        if known() is array:
            return name != tensor.spec.name  # which is a mistake, and is refused as one
        self._parameters[id(array)] = weakref.ref(array), tensor.spec.name
        return False


def _checked(pair: Any) -> tuple[Tensor, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise CheckpointError(f"expected a (name, tensor) pair, not a {type(pair).__name__}")
    return Tensor(*pair), pair[1]


def _copy(tensor: Tensor, spec: TensorSpec, buffer: Bytes) -> None:
    if tensor.is_torch and DTYPES[spec.dtype].bits >= 8:
        torch = sys.modules["torch"]
        target = torch.from_numpy(buffer).view(getattr(torch, DTYPES[spec.dtype].array_name))
        tensor.copy_to(target.view(spec.shape))
        check_range(buffer, spec.dtype, tensor.spec, lambda: tensor.data)
    elif spec.dtype == tensor.spec.dtype:
        buffer[:] = tensor.data
    else:
        cast_into(buffer, spec.dtype, tensor.spec, tensor.data)
