"""`diff`, `apply` and `version_hash` on weights in memory."""

import sys
from collections.abc import Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

import numpy as np

from pulsecast.codec.collector import collector_paused
from pulsecast.codec.errors import CheckpointError, WrongBaseError
from pulsecast.codec.model.arrays import ArrayWeights, Tensor, find_ties, to_numpy
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Block, Layout, TensorSpec
from pulsecast.codec.model.table import BlockTable, Bytes
from pulsecast.codec.parallel import for_each
from pulsecast.codec.patch.chain import layout_after, patched_blocks
from pulsecast.codec.patch.container import Patch
from pulsecast.codec.patch.differ import Side, write_patch

if TYPE_CHECKING:
    from pulsecast.codec.patch.changes import Changes


def version_hash(weights: Mapping[str, Any], threads: int = 1) -> str:
    """64 hex digits that name these weights, the same as `pulsecast hash` gives for their files."""
    return BlockTable.of(ArrayWeights(weights), threads).version.hex()


@collector_paused()
def diff(old: Mapping[str, Any], new: Mapping[str, Any], threads: int = 1) -> bytes:
    """The patch that turns `old` into `new`, bit for bit."""
    before, after = ArrayWeights(old), ArrayWeights(new)
    parts: list[bytes] = []
    write_patch(Side(before, ties=before.ties), Side(after, ties=after.ties), parts.append, threads)
    return b"".join(parts)


@collector_paused()
def apply(weights: Mapping[str, Any], patch: bytes, threads: int = 1) -> None:
    """Change `weights` in place into the patch's result, or raise and leave them untouched.

    Tensors that the patch adds, removes, reshapes or recasts are set in, or deleted from, the
    mapping. All others keep their memory.
    """
    opened = Patch.from_bytes(patch)
    base = ArrayWeights(weights, ties=opened.index.base_ties)
    layout = layout_after(base, opened)
    _check_aliases(base)
    blocks = patched_blocks(base, opened, threads, with_unchanged=False)
    staged = [(block, decoded.changes or decoded.data) for block, decoded in blocks]
    _Commit(weights, base, layout, opened.index.ties, staged).run(threads)


def _check_aliases(base: ArrayWeights) -> None:
    """An alias may be absent, as in a loaded checkpoint, or a copy; but a copy must be equal."""
    for alias, owner in base.ties.items():
        if owner not in base.tensors or (alias in base.tensors and not _equal(base, alias, owner)):
            raise WrongBaseError(f"wrong base: {alias!r} must be equal to {owner!r}")
        base.tensors.setdefault(alias, base.tensors[owner])


def _equal(base: ArrayWeights, first: str, second: str) -> bool:
    one, other = base.tensors[first], base.tensors[second]
    same_kind = one.spec[1:] == other.spec[1:]
    return one.place == other.place or (same_kind and np.array_equal(one.data, other.data))


class _Commit:
    """Plans where verified blocks go, raising if it cannot be done; `run` then cannot fail."""

    def __init__(
        self,
        weights: Mapping[str, Any],
        base: ArrayWeights,
        layout: Layout,
        ties: Mapping[str, str],
        staged: "list[tuple[Block, Changes | Bytes]]",
    ) -> None:
        self.weights, self.staged = weights, staged
        self.targets: dict[str, Tensor] = {}
        self.replaced: dict[str, Any] = {}
        self.copies: list[tuple[Tensor, Tensor]] = []
        self.removed = [n for n in weights if n not in layout.tensors and n not in ties]
        shared = find_ties([t for name, t in base.tensors.items() if name in layout.tensors])
        if layout is base.layout and not shared:  # the usual case, in which all stay where they are
            self.targets = {name: base.tensors[name] for name in layout.tensors}
        else:
            for name, spec in layout.tensors.items():
                self._place(spec, base, shared.get(name))
        names = {span.name for block, _ in staged for span in block.spans}
        self.touched = [self.targets[name] for name in layout.tensors if name in names]
        for tensor in self.touched:
            tensor.check_writable()
        # Host copies are made now, or threads would each make, and write to, one of their own.
        self.indirect = [t for t in self.touched if not t.is_direct and len(t.data)]
        for alias, owner in ties.items():
            self._place_alias(alias, owner, base)
        if (self.replaced or self.removed) and not isinstance(weights, MutableMapping):
            raise CheckpointError(
                "the patch adds or removes tensors, so it needs a mutable mapping"
            )

    def run(self, threads: int) -> None:
        for tensor in self.touched:
            if tensor.is_torch:
                tensor.begin_writing()
        for_each(lambda item: self._write(*item), self.staged, threads)
        for tensor in self.indirect:
            tensor.flush()
        for copy, owner in self.copies:
            copy.begin_writing()
            copy.data[:] = owner.data
            copy.flush()
        if isinstance(self.weights, MutableMapping):
            self.weights.update(self.replaced)
            for name in self.removed:
                del self.weights[name]

    def _place(self, spec: TensorSpec, base: ArrayWeights, shares_with: str | None) -> None:
        name, held = spec.name, base.tensors.get(spec.name)
        fits = held is not None and name in self.weights and held.spec == spec
        if held and fits and (shares_with is None or self._stay_equal(name, shares_with)):
            self.targets[name] = held
            return
        like = held or next(iter(base.tensors.values()), None)
        self.replaced[name] = _allocate(spec, like)
        self.targets[name] = fresh = Tensor(name, self.replaced[name])
        if held and held.spec.dtype == spec.dtype and spec.size_bytes:
            kept = min(held.spec.size_bytes, spec.size_bytes)  # blocks with no frame stay as is
            fresh.data[:kept] = held.data[:kept]
            fresh.flush()

    def _stay_equal(self, first: str, second: str) -> bool:
        """Whether two names for one piece of memory, separate in the patch, get the same change."""
        one, other = self._edits(first), self._edits(second)
        return len(one) == len(other) and all(map(np.array_equal, one, other))

    def _edits(self, name: str) -> list[Any]:
        edits: list[Any] = []
        for block, result in self.staged:
            offset = 0
            for span in block.spans:
                if span.name == name and isinstance(result, np.ndarray):
                    edits += [span.start, result[offset : offset + span.size_bytes]]
                elif span.name == name and not isinstance(result, np.ndarray):
                    at = result.positions.astype(np.int64) * result.values.itemsize - offset
                    inside = np.flatnonzero((at >= 0) & (at < span.size_bytes))
                    inside = inside[np.argsort(at[inside])]
                    edits += [at[inside] + span.start, result.values[inside]]
                offset += span.size_bytes
        return edits

    def _place_alias(self, alias: str, owner: str, base: ArrayWeights) -> None:
        target = self.targets[owner]
        if alias not in self.weights:
            if alias not in base.ties:
                self.replaced[alias] = target.array
        elif (held := base.tensors[alias]).place != target.place:
            in_use = any(held.place == other.place for other in self.targets.values())
            if held.spec[1:] != target.spec[1:] or in_use:
                self.replaced[alias] = target.array
            elif target.spec.size_bytes:
                held.check_writable()
                self.copies.append((held, target))

    def _write(self, block: Block, result: "Changes | Bytes") -> None:
        tensors = [self.targets[span.name] for span in block.spans]
        if isinstance(result, np.ndarray):
            offset = 0
            for tensor, (_, start, size) in zip(tensors, block.spans, strict=True):
                tensor.data[start : start + size] = result[offset : offset + size]
                offset += size
        elif len(tensors) == 1:
            result.write_to(tensors[0].data[block.spans[0].start :][: block.size_bytes])
        else:
            addresses = [t.address if t.is_direct else t.data.ctypes.data for t in tensors]
            result.write_among(block, addresses)


def _allocate(spec: TensorSpec, like: Tensor | None) -> Any:
    """A new array of the same library, and on the same device, as the others."""
    dtype = DTYPES[spec.dtype]
    is_torch = like is not None and like.is_torch
    if dtype.bits < 8 and not (is_torch and dtype.array_name):
        raise CheckpointError(f"no array can hold {spec.name!r}, of dtype {spec.dtype}")
    if like is None or not is_torch:
        return to_numpy(spec, np.empty(spec.size_bytes, np.uint8))
    torch = sys.modules["torch"]
    shape = (*spec.shape[:-1], spec.shape[-1] // 2) if dtype.bits == 4 else spec.shape
    return torch.empty(shape, dtype=getattr(torch, dtype.array_name), device=like.array.device)
