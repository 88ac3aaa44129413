"""The placement map of a plain module or mapping, whose tensors are the version's own."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.arrays import Tensor
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import BLOCK_BYTES, Layout
from pulsecast.node.tensors import modules
from pulsecast.node.tensors.regions import Region
from pulsecast.node.tensors.write.matching import Match, Only
from pulsecast.node.tensors.write.placement import Part, Placement, Source


class PlainPlacement(Placement):
    """It is found by name, as `load_state_dict` would, and so needs no load to learn from.

    Making one raises `CheckpointError` unless model and layout match.
    """

    def __init__(self, target: Any, listing: Listing, only: Only, adapters: object) -> None:
        """`adapters` stands for those that are active, which decide where an adapter goes."""
        self.only, self._adapters = only, adapters
        match = Match(target, listing.layout, listing.side_tensors, only)
        self._tensors, self._copies, self._ties = match.tensors, match.copies, match.ties
        locate = partial(_locations, _slots(target) if modules.is_module(target) else [])
        super().__init__(listing.layout, whole_parts(listing.layout, match.tensors), locate)

    def suits(self, layout: Layout, only: Only, adapters: object) -> bool:
        is_same = (layout.hash, only, adapters) == (self.layout.hash, self.only, self._adapters)
        return is_same and self.is_current

    def check_ties(self, version: Source) -> None:
        """The model ties some tensors that the version keeps apart, so they had better be equal."""
        for one, other in self._ties:
            (_, first), (_, second) = version.tensors((one, other))
            if not np.array_equal(first, second):
                raise CheckpointError(f"the model ties {one!r} to {other!r}, but they differ here")

    def write(self, version: Source, threads: int = 1) -> set[str]:
        last = self.expected.mark
        strayed = super().write(version, threads)
        is_same = last is not None and last.version == version.mark.version and not strayed
        for tensor in () if is_same else self._tensors.values():
            tensor.begin_writing()
        for _, copy, owner in self._copies:
            if isinstance(copy, np.ndarray):
                np.copyto(copy, owner)
            else:
                copy.detach().copy_(owner.detach())
        return strayed


def whole_parts(layout: Layout, tensors: Mapping[str, Tensor]) -> Iterator[Part]:
    """Plain memory is cut where the blocks are, so that each part fits the processor's cache."""
    for name, tensor in tensors.items():
        width, size = DTYPES[tensor.spec.dtype].lane_bytes, layout.sizes[name]
        step = BLOCK_BYTES if tensor.is_direct else max(size, 1)
        for start in range(0, size, step):
            target = tensor
            if tensor.is_direct:
                target = Tensor(name, tensor.data[start : start + step].view(f"i{width}"))
            yield Part(
                layout, name, Region.run(start // width, min(step, size - start) // width), target
            )


def _slots(module: Any) -> list[tuple[dict[str, Any], str]]:
    stores = [(m._parameters, ()) for m in module.modules()]
    stores += [(m._buffers, m._non_persistent_buffers_set) for m in module.modules()]
    return [(store, key) for store, skipped in stores for key in store if key not in skipped]


def _locations(slots: list[tuple[dict[str, Any], str]]) -> list[object]:
    tensors = (store.get(key) for store, key in slots)
    return [t if t is None else (t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors]
