"""Matching a version's tensors to a live model's, and writing blocks and changes into them."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Block, Layout
from pulsecast.codec.model.table import Bytes
from pulsecast.codec.parallel import ordered_map
from pulsecast.node.tensors import modules
from pulsecast.node.tensors.matching import Match, Only
from pulsecast.node.tensors.sampling import Sample
from pulsecast.node.tensors.scattering import (
    Delta,
    Reader,
    Scatter,
    Sparse,
    by_tensor,
    put,
    to_device,
)

if TYPE_CHECKING:
    from pulsecast.codec.patch.changes import Changes


class Binding:
    """A model's tensors, ready to be written block by block, and the version that they hold.

    Making one raises `CheckpointError` unless model and layout match. Use it from one thread.
    """

    def __init__(self, target: Any, listing: Listing, only: Only = None) -> None:
        self.layout, self.only = listing.layout, only
        layout = self.layout
        self.holds: bytes | None = None  # the version hash that was last written
        match = Match(target, layout, listing.side_tensors, only)
        self.tensors, self._copies, self._shared = match.tensors, match.copies, match.ties
        self._slots = _slots(target) if modules.is_module(target) else []
        self._marks = self._fingerprint()
        self._sample, self._sampled = Sample(self.tensors.values()), b""
        self._sent: tuple[list[Changes], Scatter] | None = None
        self._plans: dict[Block, tuple[list[Bytes], list[int]] | None] = {}
        for block in layout.blocks:
            tensors = [self.tensors[s.name] for s in block.segments if s.name in self.tensors]
            if tensors:
                self._plans[block] = None
            if sum(tensor.is_direct for tensor in tensors) == len(block.segments):
                parts = [
                    t.data[at : at + size]
                    for t, (_, at, size) in zip(tensors, block.segments, strict=True)
                ]
                self._plans[block] = parts, [tensor.address for tensor in tensors]

    def is_current(self, layout: Layout, only: Only) -> bool:
        """Whether the model has the same tensors, and torch has seen no other write to them."""
        is_same = layout.hash == self.layout.hash and only == self.only
        return is_same and self._fingerprint() == self._marks

    def own_part(self, delta: Delta) -> Delta:
        """Without the blocks that this model has no use for."""
        return {block: changes for block, changes in delta.items() if block in self._plans}

    def is_plain_memory(self, block: Block) -> bool:
        """Whether the block goes to the host without torch, so that any thread may write it."""
        return self._plans[block] is not None

    def has_drifted(self) -> bool:
        """Whether a sample of the weights shows writes that torch has not seen."""
        return self.holds is not None and self._sample.read() != self._sampled

    def check_ties(self, read: Reader) -> None:
        """The model ties some tensors that the version keeps apart, so they had better be equal."""
        for one, other in self._shared:
            (_, first), (_, second) = read((one, other))
            if not np.array_equal(first, second):
                raise CheckpointError(f"the model ties {one!r} to {other!r}, but they differ here")

    def begin(self) -> None:
        """Other modules may share these tensors, and must not think that they are unchanged."""
        self.holds = None
        for tensor in self.tensors.values():
            tensor.begin_writing()

    def write_block(self, block: Block, data: Bytes) -> None:
        offset = 0
        for name, start, size in block.segments:
            tensor, part = self.tensors.get(name), data[offset : offset + size]
            offset += size
            if tensor is None:
                continue
            if tensor.is_direct:
                tensor.data[start : start + size] = part
            elif tensor.is_torch and tensor.array.is_contiguous():
                flat = tensor.array.detach().view(-1).view(sys.modules["torch"].uint8)
                flat[start : start + size] = sys.modules["torch"].from_numpy(part.copy())
            else:
                width = max(DTYPES[block.dtype].bits // 8, 1)
                indices = np.arange(start // width, (start + size) // width)
                put(tensor, *(to_device(tensor, a) for a in (indices, part.view(f"i{width}"))))

    def send_ahead(self, sparse: Sparse) -> None:
        """Do the part of `write_changes` that does not touch the model. Any thread may call it."""
        self._sent = self._send(sparse)

    def write_changes(self, sparse: Sparse, threads: int) -> bool:
        """Returns False, perhaps part of the way through, unless the model had the old values."""
        scatter, self._sent = self._send(sparse)[1], None

        def write(block: Block) -> bool:
            parts, addresses = self._plans[block] or ([], [])
            if len(parts) == 1:
                return all(changes.write_to(parts[0]) for changes in sparse[block])
            return all(changes.write_among(block, addresses) for changes in sparse[block])

        plain = filter(self.is_plain_memory, sparse)
        return all(list(ordered_map(write, plain, threads, len(sparse) + 1))) and scatter.write()

    def _send(self, sparse: Sparse) -> "tuple[list[Changes], Scatter]":
        indirect, sent = {b: steps for b, steps in sparse.items() if not self._plans[b]}, self._sent
        steps = [changes for each in indirect.values() for changes in each]
        if sent and [*map(id, sent[0])] == [*map(id, steps)]:
            return sent
        writes = by_tensor(indirect, self.tensors)
        return steps, Scatter((self.tensors[name], found) for name, found in writes)

    def finish(self, version_hash: bytes) -> None:
        for _, copy, owner in self._copies:
            if isinstance(copy, np.ndarray):
                np.copyto(copy, owner)
            else:
                copy.detach().copy_(owner.detach())
        self.holds, self._marks = version_hash, self._fingerprint()
        self._sampled = self._sample.read() if self._slots else b""

    def _fingerprint(self) -> list[tuple[int, int]]:
        tensors = (store.get(key) for store, key in self._slots)
        return [
            (0, 0) if t is None else (t.data_ptr(), 0 if t.is_inference() else t._version)
            for t in tensors
        ]


def _slots(module: Any) -> list[tuple[dict[str, Any], str]]:
    stores = [(m._parameters, ()) for m in module.modules()]
    stores += [(m._buffers, m._non_persistent_buffers_set) for m in module.modules()]
    return [(store, key) for store, skipped in stores for key in store if key not in skipped]
