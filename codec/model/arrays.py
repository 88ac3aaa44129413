"""Mappings of name -> numpy array or torch tensor, seen as blocks.

torch is never imported here: a caller who holds a torch tensor has imported it already.
"""

import ctypes
import functools
import sys
from collections.abc import Collection, Hashable, Iterable, Mapping
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.dtypes import BY_ARRAY_NAME, DTYPES, DType
from pulsecast.codec.model.layout import Block, Layout, TensorSpec
from pulsecast.codec.model.table import Bytes

_BYTE = np.dtype(np.uint8)
_NUMPY_TYPES = (np.ndarray, np.generic)
_NUMPY_DTYPES: dict[Any, str] = {}  # `numpy.dtype.name` is slow enough to matter per tensor


class Tensor:
    """One array of either library, as flat bytes on the host.

    Raises `CheckpointError` for anything that does not hold all of its own values.
    """

    __slots__ = ("_data", "address", "array", "is_direct", "is_opaque", "is_torch", "spec")

    def __init__(self, name: str, array: Any) -> None:
        if not isinstance(name, str):
            raise CheckpointError(f"tensor names must be strings, not {type(name).__name__}")
        self.is_torch = not isinstance(array, _NUMPY_TYPES)
        self.array: Any = array if self.is_torch else np.asarray(array)
        self._data: Bytes | None = None
        self.address: int  # of the first element, on whatever device it is
        self.is_direct: bool  # whether `data` is the array's own memory
        self.is_opaque = False  # a subclass that computes its values, as quantised tensors do
        if self.is_torch:
            self.spec, self.is_opaque = self._torch_spec(name), _is_opaque(array)
            _check_whole(name, array, self.is_opaque)
            self.address = id(array) if self.is_opaque else array.data_ptr()
            is_lazy = self.is_opaque or array.is_conj() or array.is_neg()
            self.is_direct = array.is_cpu and array.is_contiguous() and not is_lazy
        else:
            self.spec, self.address = self._numpy_spec(name), address_of(self.array)
            self.is_direct = self.array.flags.c_contiguous

    @property
    def data(self) -> Bytes:
        """A view of the array where it is contiguous and on the host, otherwise a copy."""
        if self._data is None:
            self._data = self._torch_data() if self.is_torch else self.array.ravel().view(_BYTE)
        return self._data

    @property
    def place(self) -> Hashable:
        """Equal for two tensors exactly when they are the same memory, seen the same way."""
        seen = (self.array.device, self.array.stride()) if self.is_torch else self.array.strides
        return self.address, seen, self.spec[1:]

    def copy_to(self, target: Any) -> None:
        """Copy a torch tensor's values into a plain one, casting them if the dtypes differ."""
        if not self.is_opaque:
            target.copy_(self.array.detach())
            return
        try:
            with sys.modules["torch"].no_grad():
                target.copy_(self.array)
        except Exception as error:  # the subclass's own code, which may raise anything
            raise CheckpointError(
                f"tensor {self.spec.name!r} is a {type(self.array).__name__}, whose values cannot "
                f"be read ({error}); pass a plain tensor, or save the model and pass its folder"
            ) from error

    def check_writable(self) -> None:
        if self.is_opaque:
            raise CheckpointError(
                f"tensor {self.spec.name!r} is a {type(self.array).__name__}, which cannot be "
                "written bit for bit; use plain tensors, or load the version's folder"
            )
        spread = not self.is_direct and self._repeats_elements()
        if spread or not (self.is_torch or self.array.flags.writeable):
            raise CheckpointError(f"tensor {self.spec.name!r} is read-only; pass a copy of it")

    def begin_writing(self) -> None:
        """Tell torch, which cannot see a write through `data`, so that others know of it."""
        if self.is_torch and not self.array.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(self.array)

    def flush(self) -> None:
        """After writing to `data`: if that was a copy, carry it back to the array."""
        if self.is_direct:
            return
        if not self.is_torch:
            self.array[...] = self.data.view(self.array.dtype).reshape(self.array.shape)
        else:
            torch = sys.modules["torch"]
            host = torch.from_numpy(self.data).view(self.array.dtype).reshape(self.array.shape)
            with torch.inference_mode(self.array.is_inference()):
                self.array.detach().copy_(host)

    def _repeats_elements(self) -> bool:
        strides = self.array.stride() if self.is_torch else self.array.strides
        return any(
            size > 1 for step, size in zip(strides, self.array.shape, strict=True) if not step
        )

    def _torch_data(self) -> Bytes:
        flat = self.array
        if not flat.numel():
            return np.empty(0, _BYTE)
        if self.is_opaque:
            self.copy_to(
                flat := sys.modules["torch"].empty(flat.shape, dtype=flat.dtype, device="cpu")
            )
        elif not self.is_direct:
            flat = flat.detach().resolve_conj().resolve_neg().contiguous().cpu()
        return bytes_at(flat.data_ptr(), flat.nbytes, flat.untyped_storage())

    def _numpy_spec(self, name: str) -> TensorSpec:
        kind = self.array.dtype
        if kind not in _NUMPY_DTYPES:
            if kind.name not in BY_ARRAY_NAME or not kind.isnative:
                raise CheckpointError(f"tensor {name!r} has the unsupported dtype {kind}")
            _NUMPY_DTYPES[kind] = BY_ARRAY_NAME[kind.name].name
        return tuple.__new__(TensorSpec, (name, _NUMPY_DTYPES[kind], self.array.shape))

    def _torch_spec(self, name: str) -> TensorSpec:
        torch, array = sys.modules.get("torch"), self.array
        if torch is None or not isinstance(array, torch.Tensor):
            kind = type(array).__name__
            raise CheckpointError(f"{name!r} is a {kind}, not a numpy array or a torch tensor")
        if torch.nn.parameter.is_lazy(array):
            raise CheckpointError(f"tensor {name!r} has no values yet; run the model once first")
        if (dtype := _torch_dtype(array.dtype)) is None:
            raise CheckpointError(f"tensor {name!r} has the unsupported dtype {array.dtype}")
        is_sharded = hasattr(array, "full_tensor") or hasattr(array, "local_shards")
        if array.is_meta or array.layout != torch.strided or array.is_nested or is_sharded:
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
        specs = [tensor.spec for name, tensor in self.tensors.items() if name not in self.ties]
        self.layout = Layout.of(tuple(specs))

    def read(self, block: Block) -> Bytes:
        if len(block.spans) == 1:
            name, start, size = block.spans[0]
            return self.tensors[name].data[start : start + size]
        tensors = [self.tensors[span.name] for span in block.spans]  # whole, all of them
        if any(tensor.is_torch or not tensor.is_direct for tensor in tensors):
            return np.concatenate([tensor.data for tensor in tensors])
        return np.concatenate([tensor.array for tensor in tensors], axis=None).view(_BYTE)


def find_ties(tensors: Collection[Tensor]) -> dict[str, str]:
    """Each alias, and the earlier name whose memory it shares."""
    if len({tensor.address for tensor in tensors}) == len(tensors):
        return {}
    first: dict[Hashable, str] = {}
    ties = {}
    for tensor in tensors:
        name = tensor.spec.name
        if 0 not in tensor.spec.shape and (owner := first.setdefault(tensor.place, name)) != name:
            ties[name] = owner
    return ties


@functools.cache
def _torch_dtype(kind: Any) -> DType | None:
    return BY_ARRAY_NAME.get(str(kind).removeprefix("torch."))


def _is_opaque(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _check_whole(name: str, tensor: Any, is_opaque: bool) -> None:
    """Refuse what trainers leave in a tensor's place. Reading freed storage ends the process."""
    if tuple(getattr(tensor, "ds_shape", tensor.shape)) != tensor.shape:
        raise CheckpointError(
            f"tensor {name!r} is a ZeRO-3 placeholder; hand it over inside "
            "deepspeed.zero.GatheredParameters"
        )
    if getattr(tensor, "_is_flat_param", False) or "_fsdp_wrapped_module" in name:
        raise CheckpointError(
            f"tensor {name!r} is one rank's part of FSDP's flat parameters; pass the module itself"
        )
    if is_opaque and hasattr(tensor, "fake_mode"):
        raise CheckpointError(f"tensor {name!r} is a fake tensor, with no values; pass a real one")
    if is_opaque and hasattr(tensor, "__tensor_flatten__"):
        for attribute in tensor.__tensor_flatten__()[0]:
            if hasattr(inner := getattr(tensor, attribute), "untyped_storage"):
                _check_whole(name, inner, _is_opaque(inner))
    if is_opaque or not tensor.numel():
        return
    last = tensor.numel() - 1
    if not tensor.is_contiguous():
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    if (tensor.storage_offset() + last + 1) * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise CheckpointError(
            f"the storage of tensor {name!r} has been freed, as offloading does; load it back first"
        )


class _Memory:
    def __init__(self, address: int, size_bytes: int, owner: object) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size_bytes,),
            "data": (address, False),
        }


def bytes_at(address: int, size_bytes: int, owner: object = None) -> Bytes:
    """An array on memory that `owner` keeps alive. Torch's `numpy()` would forbid freeing it."""
    return np.asarray(_Memory(address, size_bytes, owner))


def alias_of(data: Bytes) -> Bytes:
    """The same bytes, writable in name, so that no kernel is compiled twice. Do not write them."""
    return data if data.flags.writeable else bytes_at(address_of(data), len(data), data)


def address_of(array: NDArray[Any]) -> int:
    """The data pointer follows the object's header, in numpy's stable C ABI.

    `array.ctypes.data` is five times slower, which shows in a model of many small tensors.
    """
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def addresses_of(arrays: Iterable[NDArray[Any]]) -> list[int]:
    """With no Python between one array and the next."""
    fields = map(object.__basicsize__.__add__, map(id, arrays))
    return [*map(attrgetter("value"), map(ctypes.c_size_t.from_address, fields))]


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


def to_torch(spec: TensorSpec, data: Bytes) -> Any:
    """A tensor's bytes as a torch tensor that shares them. The caller has imported torch."""
    torch, dtype = sys.modules["torch"], DTYPES[spec.dtype]
    kind = getattr(torch, dtype.array_name)
    shape = (*spec.shape[:-1], spec.shape[-1] // 2) if dtype.bits == 4 else spec.shape
    if not len(data):
        return torch.empty(shape, dtype=kind, device="cpu")
    return torch.from_numpy(data).view(kind).view(shape)
