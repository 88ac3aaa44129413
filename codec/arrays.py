"""Mappings of name -> numpy array or torch tensor, seen as blocks.

torch is never imported here: a caller who holds a torch tensor has imported it already.
"""

import sys
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.dtypes import BY_ARRAY_NAME, DTYPES
from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.layout import Block, Layout, TensorSpec
from pulsecast.codec.table import Bytes

_NUMPY_DTYPES: dict[Any, str] = {}  # `numpy.dtype.name` is slow enough to matter per tensor


class Tensor:
    """One array of either library, as flat bytes on the host."""

    def __init__(self, name: str, array: Any) -> None:
        if not isinstance(name, str):
            raise CheckpointError(f"tensor names must be strings, not {type(name).__name__}")
        self.array: Any = np.asarray(array) if isinstance(array, np.generic) else array
        self.is_torch = not isinstance(self.array, np.ndarray)
        self.spec = self._torch_spec(name) if self.is_torch else self._numpy_spec(name)

    @cached_property
    def data(self) -> Bytes:
        """A view of the array where it is contiguous and on the host, otherwise a copy."""
        if not self.is_torch:
            return np.ascontiguousarray(self.array).reshape(-1).view(np.uint8)
        torch = sys.modules["torch"]
        flat = self.array.detach().resolve_conj().resolve_neg().contiguous().reshape(-1)
        # A tensor with one element counts as contiguous whatever its stride.
        flat = flat.as_strided(flat.shape, (1,))
        return flat.view(torch.uint8).cpu().numpy()  # type: ignore[no-any-return]

    @property
    def place(self) -> Hashable:
        """Equal for two tensors exactly when they are the same memory, seen the same way."""
        if self.is_torch:
            where = (self.array.device, self.array.data_ptr(), self.array.stride())
        else:
            where = (None, self.array.__array_interface__["data"][0], self.array.strides)
        return where, self.spec.dtype, self.spec.shape

    def check_writable(self) -> None:
        strides = self.array.stride() if self.is_torch else self.array.strides
        spread = 0 in strides and any(
            stride == 0 and size > 1 for stride, size in zip(strides, self.array.shape, strict=True)
        )
        if spread or not (self.is_torch or self.array.flags.writeable):
            raise CheckpointError(f"tensor {self.spec.name!r} is read-only; pass a copy of it")

    def flush(self) -> None:
        """After writing to `data`: if that was a copy, carry it back to the array."""
        if not self.is_torch:
            if not self.array.flags.c_contiguous:
                self.array[...] = self.data.view(self.array.dtype).reshape(self.array.shape)
        elif self.array.data_ptr() != self.data.ctypes.data:
            torch = sys.modules["torch"]
            host = torch.from_numpy(self.data).view(self.array.dtype).reshape(self.array.shape)
            with torch.inference_mode(self.array.is_inference()):
                self.array.detach().copy_(host)

    def _numpy_spec(self, name: str) -> TensorSpec:
        kind = self.array.dtype
        if kind not in _NUMPY_DTYPES:
            if kind.name not in BY_ARRAY_NAME or not kind.isnative:
                raise CheckpointError(f"tensor {name!r} has the unsupported dtype {kind}")
            _NUMPY_DTYPES[kind] = BY_ARRAY_NAME[kind.name].name
        return TensorSpec(name, _NUMPY_DTYPES[kind], self.array.shape)

    def _torch_spec(self, name: str) -> TensorSpec:
        torch, array = sys.modules.get("torch"), self.array
        if torch is None or not isinstance(array, torch.Tensor):
            kind = type(array).__name__
            raise CheckpointError(f"{name!r} is a {kind}, not a numpy array or a torch tensor")
        dtype = BY_ARRAY_NAME.get(str(array.dtype).removeprefix("torch."))
        if dtype is None:
            raise CheckpointError(f"tensor {name!r} has the unsupported dtype {array.dtype}")
        if array.is_meta or array.layout != torch.strided or hasattr(array, "full_tensor"):
            raise CheckpointError(f"tensor {name!r} is meta, sparse or sharded; pass a plain one")
        shape = tuple(array.shape)
        if dtype.bits == 4:  # torch counts pairs where safetensors counts values
            shape = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
        return TensorSpec(name, dtype.name, shape)


class ArrayWeights:
    """The blocks of a mapping.

    Names that share memory are *tied*, and count once under the first of them, which is the
    one that `save_pretrained` keeps. Pass `ties` to impose a known set of aliases instead.
    """

    def __init__(self, arrays: Mapping[str, Any], ties: Mapping[str, str] | None = None) -> None:
        if not isinstance(arrays, Mapping):
            kind = type(arrays).__name__
            raise CheckpointError(f"expected a mapping of name to tensor, not a {kind}")
        self.tensors = {name: Tensor(name, array) for name, array in arrays.items()}
        self.ties = find_ties(self.tensors.values()) if ties is None else dict(ties)
        self.layout = Layout(t.spec for name, t in self.tensors.items() if name not in self.ties)

    def read(self, block: Block) -> Bytes:
        parts = [self.tensors[name].data[at : at + size] for name, at, size in block.segments]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def find_ties(tensors: Iterable[Tensor]) -> dict[str, str]:
    """Each alias, and the earlier name whose memory it shares."""
    first: dict[Hashable, str] = {}
    ties = {}
    for tensor in tensors:
        name = tensor.spec.name
        if 0 not in tensor.spec.shape and (owner := first.setdefault(tensor.place, name)) != name:
            ties[name] = owner
    return ties


def with_aliases(layout: Layout, ties: Mapping[str, str]) -> Layout:
    """The layout that these weights would have if each alias were a tensor of its own."""
    aliases = [layout.tensors[owner]._replace(name=alias) for alias, owner in ties.items()]
    return Layout([*layout.tensors.values(), *aliases]) if aliases else layout


def to_numpy(spec: TensorSpec, data: Bytes) -> NDArray[Any]:
    """A tensor's bytes as an array. Packed dtypes, which numpy lacks, stay flat bytes."""
    import ml_dtypes

    dtype = DTYPES[spec.dtype]
    if dtype.bits < 8:
        return data
    return data.view(getattr(ml_dtypes, dtype.array_name, dtype.array_name)).reshape(spec.shape)
