"""What one rank holds of a model: parts of tensors, each with its place in the whole."""

import contextlib
import math
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.arrays import Tensor
from pulsecast.codec.model.dtypes import BY_ARRAY_NAME, DTYPES
from pulsecast.codec.model.layout import TensorSpec
from pulsecast.node.tensors import modules
from pulsecast.node.tensors.distributed.chunks import Chunk, Slice
from pulsecast.node.tensors.read.casting import Cast
from pulsecast.node.tensors.read.freezing import Frozen, can_freeze
from pulsecast.node.tensors.read.saving import SavedModule

Key: TypeAlias = tuple[str, Chunk]
Part: TypeAlias = tuple[Key, Tensor]


class Holding(msgspec.Struct, array_like=True, frozen=True):
    """What a rank tells the others of one tensor."""

    spec: TensorSpec  # of the whole, as it was given
    dtypes: tuple[str, str]  # as it is published: in a plain model, and in a quantised one
    chunks: tuple[Chunk, ...]  # that are not empty
    peers: tuple[int, ...] = ()  # the ranks that must hold it too, by their global numbers
    same_as: str | None = None  # an earlier name for the same memory
    is_gathered: bool = False  # every rank will have all of it, once its turn comes


class _Placing(NamedTuple):
    """Where this rank's part of a DTensor lies."""

    chunk: Chunk
    peers: tuple[int, ...]


class Shards:
    """One rank's share of one version. Making it checks the tensors, and copies none."""

    def __init__(self, source: SavedModule | Any, cast: Cast | None) -> None:
        self.holdings: list[Holding] = []
        self.parts: dict[Key, Tensor] = {}
        self.frozen: Frozen[Key] | None = None
        self.sources: dict[Any, Any] = {}  # all that is read; a part goes by its key in `parts`
        self.gathered: Callable[[], Iterable[tuple[str, Any]]] = tuple
        self._cast, self._names = cast, dict[Hashable, str]()
        self._placings: dict[Hashable, _Placing] = {}  # a model has few kinds
        if not isinstance(source, SavedModule | Mapping):
            raise CheckpointError(
                f"cannot publish a {type(source).__name__} in shards; give a module or a mapping, "
                "or hand it to a `Publisher` on one rank"
            )
        with sys.modules["torch"].no_grad():
            if isinstance(source, SavedModule):
                self._add_module(source)
            for name, value in () if isinstance(source, SavedModule) else source.items():
                self._add(modules.plain_name(name) if isinstance(name, str) else name, value, True)
        self.sources |= {key: tensor.array for key, tensor in self.parts.items()}

    def freeze(self) -> Frozen[Key] | None:
        """Have another thread read it, unless that takes the trainer's own collectives."""
        if self.gathered is tuple and can_freeze(self.sources):
            self.frozen = Frozen(self.sources)
        return self.frozen

    def read(self, key: Key) -> Tensor:
        return Tensor(key[0], self.frozen.read(key)) if self.frozen else self.parts[key]

    def _add_module(self, saved: SavedModule) -> None:
        direct, shapes = saved.split()
        for name, tensor in direct.items():
            self._add(name, tensor, may_be_tied=False)  # those that count as ties are gone
        read = set(map(id, direct.values()))
        for names in saved.fused():
            if found := self._add_fused(saved, names):
                read |= {id(saved.state[name]) for name in names}
                direct |= dict.fromkeys(found)
        shapes = {name: meta for name, meta in shapes.items() if name not in direct}
        for name, meta in shapes.items():
            spec, chunk = _spec_of(name, meta), Chunk.whole_of(meta.shape)
            self.holdings.append(Holding(spec, self._dtypes(spec), (chunk,), is_gathered=True))
        if shapes:
            self.gathered = lambda: saved.converted(direct, read)
            self.sources = {n: t for n, t in saved.sources.items() if id(t) not in read}

    def _add_fused(self, saved: SavedModule, names: Sequence[str]) -> Collection[str]:
        """A layer's experts, say. Returns their saved names, or none if they must be gathered."""
        from pulsecast.node.tensors.distributed.tracing import Traced

        parts, peers = dict[str, Slice](), tuple[int, ...]()
        for name in names:
            [(local, chunk)], peers = self._placed(name, saved.state[name])
            parts[name] = Slice(local, chunk.offsets, chunk.whole)

        def trace() -> dict[str, Traced]:
            with (
                contextlib.suppress(NotImplementedError),
                sys.modules["torch"].inference_mode(False),
            ):
                found = modules.as_saved(
                    saved.model, {n: Traced.of(n, p) for n, p in parts.items()}
                )
                if all(getattr(each, "pieces", None) is not None for each in found.values()):
                    return found
            return {}

        forms = [(t.dtype, t.shape, t.stride(), *where) for t, *where in parts.values()]
        traced = saved.recall(names[0], (names, forms), trace)
        live = {name: part.tensor for name, part in parts.items()}
        for name, each in traced.items():
            if slices := each.slices(live):
                self._hold(name, [_placed(name, part) for part in slices], peers, False)
            else:
                spec = _spec_of(name, each)
                self.holdings.append(Holding(spec, self._dtypes(spec), (), peers))
        return traced.keys()

    def _add(self, name: str, value: Any, may_be_tied: bool) -> None:
        self._hold(name, *self._placed(name, value), may_be_tied)

    def _placed(self, name: str, value: Any) -> tuple[list[tuple[Any, Chunk]], tuple[int, ...]]:
        """This rank's parts of a tensor, and the ranks that must hold it too."""
        if not hasattr(value, "full_tensor"):
            return [*_parts_of(name, value)], ()
        local = value.to_local()
        key = id(value.device_mesh), value.placements, value.shape, local.shape
        chunk, peers = self._placings[key] = self._placings.get(key) or _placing(name, value, local)
        return [(local if chunk.volume else local.new_empty(chunk.sizes), chunk)], peers

    def _hold(
        self, name: str, found: list[tuple[Any, Chunk]], peers: tuple[int, ...], may_be_tied: bool
    ) -> None:
        parts = [(Tensor(name, array), chunk) for array, chunk in found]
        specs = {_whole_spec(tensor, chunk) for tensor, chunk in parts}
        if len(specs) != 1:
            raise CheckpointError(f"the slices of tensor {name!r} differ in dtype or whole shape")
        (spec,), parts = specs, [(tensor, chunk) for tensor, chunk in parts if chunk.volume]
        self.parts |= {(name, chunk): tensor for tensor, chunk in parts}
        first = self._names.setdefault(tuple((t.place, chunk) for t, chunk in parts) or name, name)
        chunks, same_as = (
            tuple(chunk for _, chunk in parts),
            first if may_be_tied and first != name else None,
        )
        self.holdings.append(Holding(spec, self._dtypes(spec), chunks, peers, same_as))

    def _dtypes(self, spec: TensorSpec) -> tuple[str, str]:
        if self._cast is None:
            return spec.dtype, spec.dtype
        return self._cast.spec(spec, False).dtype, self._cast.spec(spec, True).dtype


def _parts_of(name: str, value: Any) -> Iterator[tuple[Any, Chunk]]:
    if hasattr(value, "local_shards"):
        shards = [(each.tensor, each.metadata.shard_offsets) for each in value.local_shards()]
        empty = sys.modules["torch"].empty((0,) * len(value.size()), dtype=value.dtype)
        for tensor, offsets in shards or [(empty, empty.shape)]:
            yield _placed(name, Slice(tensor, offsets, value.size()))
    elif isinstance(value, Slice):
        yield _placed(name, value)
    elif isinstance(value, list) and value and all(isinstance(each, Slice) for each in value):
        yield from (_placed(name, each) for each in value)
    else:
        yield value, Chunk.whole_of(getattr(value, "shape", ()))


def _placed(name: str, part: Slice) -> tuple[Any, Chunk]:
    sizes = tuple(getattr(part.tensor, "shape", ()))
    chunk = Chunk(tuple(map(int, part.shape)), tuple(map(int, part.offsets)), sizes)
    fits = len({*map(len, chunk)}) == 1 and all(
        0 <= o <= w - s for w, o, s in zip(*chunk, strict=True)
    )
    if chunk.volume and not fits:
        raise CheckpointError(
            f"a slice of tensor {name!r} with the shape {sizes}, at {chunk.offsets}, does not lie "
            f"within {chunk.whole}"
        )
    return part.tensor, chunk


def _placing(name: str, tensor: Any, local: Any) -> _Placing:
    mesh, placements = tensor.device_mesh, tensor.placements
    peers, at_mesh = tuple(mesh.mesh.flatten().tolist()), mesh.get_coordinate()
    if at_mesh is None:  # as for another pipeline stage's tensor
        nothing = Chunk(tuple(tensor.shape), (0,) * tensor.ndim, (0,) * max(tensor.ndim, 1))
        return _Placing(nothing, peers)
    for axis, placement in enumerate(placements):
        # FSDP over tensor parallelism is strided only in name: each rank has one run of rows.
        later = [
            size
            for size, other in zip(mesh.shape[axis + 1 :], placements[axis + 1 :], strict=True)
            if getattr(other, "dim", None) == getattr(placement, "dim", -1)
        ]
        stride = getattr(placement, "split_factor", None)
        if placement.is_partial() or stride not in (None, math.prod(later)):
            raise CheckpointError(
                f"tensor {name!r} is placed as {placement!r}; redistribute it to Shard or "
                "Replicate first"
            )
    (own,) = tensor.__create_chunk_list__()
    return _Placing(_placed(name, Slice(local, own.offsets, tensor.shape))[1], peers)


def _spec_of(name: str, form: Any) -> TensorSpec:
    dtype = BY_ARRAY_NAME[str(form.dtype).removeprefix("torch.")]
    return TensorSpec(name, dtype.name, tuple(form.shape))


def _whole_spec(tensor: Tensor, chunk: Chunk) -> TensorSpec:
    shape = chunk.whole
    if DTYPES[tensor.spec.dtype].bits == 4:  # torch counts pairs where safetensors counts values
        shape = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
    return TensorSpec(tensor.spec.name, tensor.spec.dtype, shape)
