"""Finding where a converter would put this rank's shards, without giving it any weights.

Converters between a trainer's layout and a checkpoint's mostly split, join and reorder. So one is
run on stand-ins that have a whole tensor's shape, and only a list of the pieces that this rank has.
Each operation moves those pieces, and a gather moves nothing between ranks. An operation that does
more than move marks its result as computed, and the caller has to convert that one for real.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from pulsecast.node.tensors.distributed.chunks import Slice

_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}
_COPIES = {"alias", "clone", "detach", "lift_fresh", "_to_copy"}


class Piece(NamedTuple):
    """A box of a tensor, and where its values lie from the first element of a live one."""

    source: str
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    start: int
    strides: tuple[int, ...]


class Traced(torch.Tensor):  # type: ignore[misc]
    """A stand-in. Its `pieces` are None if it has been computed from its `sources`."""

    pieces: list[Piece] | None
    sources: frozenset[str]

    @staticmethod
    def like(form: Any, pieces: list[Piece] | None, sources: frozenset[str]) -> "Traced":
        made: Traced = torch.Tensor._make_wrapper_subclass(
            Traced, form.shape, dtype=form.dtype, device="cpu"
        )
        made.pieces, made.sources, made._views = pieces, sources, [made]
        return made

    @staticmethod
    def of(name: str, part: Slice) -> "Traced":
        local, form = part.tensor, torch.empty(part.shape, dtype=part.tensor.dtype, device="meta")
        piece = Piece(name, tuple(part.offsets), tuple(local.shape), 0, local.stride())
        return Traced.like(form, [piece] * bool(local.numel()), frozenset([name]))

    def slices(self, live: Mapping[str, Any]) -> list[Slice]:
        """Views of these tensors, which must have the strides that were traced."""
        found = []
        for source, offsets, sizes, start, strides in self.pieces or ():
            local = live[source].detach()
            view = local.as_strided(sizes, strides, local.storage_offset() + start)
            found.append(Slice(view, offsets, self.shape))
        return found

    def __repr__(self, **_: object) -> str:
        return f"Traced({list(self.shape)}, {self.pieces})"

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.distributed.all_gather:
            given = dict(zip(("tensor_list", "tensor", "group"), args, strict=False)) | (
                kwargs or {}
            )
            own, rank = given["tensor"], torch.distributed.get_rank(given.get("group"))
            for number, each in enumerate(given["tensor_list"]):
                each.pieces = own.pieces if number == rank else own.pieces and []
            return None
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        traced = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Traced)]
        sources = frozenset[str]().union(*(each.sources for each in traced))
        is_write = func._schema.is_mutable
        if func.namespace != "aten" or (is_write and ("out" in kwargs or args[0] is not traced[0])):
            raise NotImplementedError(f"cannot follow {func}")
        if is_write:
            for view in traced[0]._views:
                view.pieces, view.sources = None, sources
            return traced[0]
        forms, keywords = tree_map_only(torch.Tensor, _form_of, (args, kwargs))
        result = func(*forms, **keywords | ({"device": "meta"} if "device" in keywords else {}))
        results, moved = tree_leaves(result), None
        if all(each.pieces is not None and each.dtype == results[0].dtype for each in traced):
            moved = _moved(name, args, kwargs, [each.shape for each in results])
        made = [
            Traced.like(form, moved[number] if moved else None, sources)
            for number, form in enumerate(results)
        ]
        for each in made if func.is_view else ():
            each._views = traced[0]._views
            each._views.append(each)
        return made[0] if isinstance(result, torch.Tensor) else made


def _form_of(tensor: Any) -> Any:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _moved(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], shapes: Sequence[Sequence[int]]
) -> list[list[Piece]] | None:
    """The pieces of each result, which have these shapes. None if it does more than move."""
    first, *rest = args
    if name in ("cat", "stack") and all(isinstance(each, Traced) for each in first):
        dim, joined, end = (rest[0] if rest else kwargs.get("dim", 0)) % len(shapes[0]), [], 0
        for each in first:
            shape = (*each.shape[:dim], *[1] * (name == "stack"), *each.shape[dim:])
            joined += _taken(_reshaped(each.pieces, each.shape, shape), dim, range(shape[dim]), end)
            end += shape[dim]
        return [joined]
    if not isinstance(first, Traced) or any(isinstance(a, Traced) for a in tree_leaves(rest)):
        return None
    pieces, shape = first.pieces or [], tuple(first.shape)
    if name in _COPIES or name == "empty_like":
        return [pieces * (name in _COPIES)]
    if name in _RESHAPES:
        return [_reshaped(pieces, shape, shapes[0])]
    if name in ("permute", "transpose", "t"):
        order = [*rest[0]] if name == "permute" else [*range(len(shape))]
        if name != "permute":
            one, other = rest or (0, -1)
            order[one], order[other] = order[other], order[one]
        return [[_permuted(piece, order) for piece in pieces]]
    if not (found := _chosen(name, shape, rest, kwargs, shapes)):
        return None
    dim, moved = found[0] % len(shape), []
    for indices, target in zip(found[1], shapes, strict=True):
        kept = (*shape[:dim], len(indices), *shape[dim + 1 :])
        moved.append(_reshaped(_taken(pieces, dim, indices), kept, target))
    return moved


def _chosen(
    name: str,
    shape: Sequence[int],
    rest: Sequence[Any],
    kwargs: Mapping[str, Any],
    shapes: Sequence[Sequence[int]],
) -> tuple[int, Sequence[Sequence[int]]] | None:
    """For an operation that picks along one dimension: that, and the indices of each result."""
    match name, rest:
        case "slice", _:
            dim, *limits = rest or [0]
            return dim, [range(shape[dim])[slice(*[*limits, None, None][: max(len(limits), 2)])]]
        case "select", [dim, index]:
            return dim, [[index % shape[dim]]]
        case "unbind", _:
            dim = rest[0] if rest else kwargs.get("dim", 0)
            return dim, [[index] for index in range(shape[dim])]
        case (("split" | "split_with_sizes"), _):
            dim = rest[1] if len(rest) > 1 else kwargs.get("dim", 0)
            ends = itertools.accumulate((each[dim] for each in shapes), initial=0)
            return dim, [range(*pair) for pair in itertools.pairwise(ends)]
        case "index_select", [dim, indices]:
            return dim, [indices.flatten().tolist()]
        case "index", [[*before, indices]] if all(each is None for each in before):
            return len(before), [(indices.flatten() % shape[len(before)]).tolist()]
    return None


def _taken(pieces: Sequence[Piece], dim: int, indices: Sequence[int], to: int = 0) -> list[Piece]:
    """What is at these indices of one dimension, which become those from `to` on."""
    if isinstance(indices, range) and indices.step == 1:
        runs = [(indices.start, len(indices))]
    else:
        parts = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        runs = [(int(part[0]), len(part)) for part in parts if len(part)]
    found = []
    for start, length in runs:
        for piece in pieces:
            at = piece.offsets[dim]
            first, end = max(start, at), min(start + length, at + piece.sizes[dim])
            if first < end:
                offsets, sizes = [*piece.offsets], [*piece.sizes]
                offsets[dim], sizes[dim] = to + first - start, end - first
                moved = piece.start + (first - at) * piece.strides[dim]
                found.append(Piece(piece.source, (*offsets,), (*sizes,), moved, piece.strides))
        to += length
    return found


def _permuted(piece: Piece, order: Sequence[int]) -> Piece:
    offsets, sizes, strides = (
        tuple(each[dim] for dim in order) for each in (piece.offsets, piece.sizes, piece.strides)
    )
    return Piece(piece.source, offsets, sizes, piece.start, strides)


def _reshaped(pieces: Iterable[Piece], old: Sequence[int], new: Sequence[int]) -> list[Piece]:
    """Dimensions that both shapes begin or end with stay. Those between are taken as flat runs."""
    head, tail, least = 0, 0, min(len(old), len(new))
    while head < least and old[head] == new[head]:
        head += 1
    while head + tail < least and old[-1 - tail] == new[-1 - tail]:
        tail += 1
    end, middle, found = len(old) - tail, tuple(new[head : len(new) - tail]), []
    for source, offsets, sizes, start, strides in pieces:
        inner, length, stride = end, 1, 1  # dimensions from `inner` on make one run of one stride
        while inner > head and length == math.prod(old[inner:end]):
            if length > 1 and sizes[inner - 1] > 1 and strides[inner - 1] != length * stride:
                break
            inner -= 1
            length, stride = length * sizes[inner], strides[inner] if length == 1 else stride
        for index in itertools.product(*map(range, sizes[head:inner])):
            first, at = 0, start + sum(n * strides[head + d] for d, n in enumerate(index))
            for dim, n in itertools.zip_longest(range(head, end), index, fillvalue=0):
                first = first * old[dim] + offsets[dim] + n
            steps = tuple(stride * math.prod(middle[dim + 1 :]) for dim in range(len(middle)))
            for corner, box in _boxes(first, first + length, middle):
                triples = zip((offsets, sizes, strides), (corner, box, steps), strict=True)
                a, b, c = ((*each[:head], *own, *each[end:]) for each, own in triples)
                found.append(Piece(source, a, b, at, c))
                at += stride * math.prod(box)
    return found


def _boxes(first: int, end: int, shape: Sequence[int]) -> Iterator[tuple[Sequence[int], ...]]:
    """The offsets and sizes of boxes that make up this flat range, in order."""
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    while first < end:
        index, within = divmod(first, row)
        if not within and end - first >= row:
            yield (index, *[0] * (len(shape) - 1)), (count := (end - first) // row, *shape[1:])
            first += count * row
            continue
        stop = min(end - index * row, row)
        yield from (((index, *at), (1, *sizes)) for at, sizes in _boxes(within, stop, shape[1:]))
        first = index * row + stop
