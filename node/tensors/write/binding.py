"""Matching a version's tensors to a live model's, and writing blocks and changes into them."""

import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Block, Layout
from pulsecast.codec.model.table import Bytes
from pulsecast.codec.parallel import ordered_map
from pulsecast.node.tensors import checksums, modules
from pulsecast.node.tensors.write.matching import Match, Only
from pulsecast.node.tensors.write.scattering import (
    Delta,
    Reader,
    Scatter,
    Sparse,
    by_tensor,
    names_in,
    put,
    to_device,
    worth_scattering,
)

if TYPE_CHECKING:
    from pulsecast.codec.patch.changes import Changes

Borrow: TypeAlias = Callable[[Block], AbstractContextManager[Bytes]]


class _Sent(NamedTuple):
    """Changes that are ready on their devices, and what each tensor's checksum gains by them."""

    steps: "list[Changes]"
    scatter: Scatter
    added: dict[str, int]


class Binding:
    """A model's tensors, ready to be written block by block, and the version that they hold.

    It keeps checksums of what it wrote: by block where that is plain memory, or else by tensor.
    Making one raises `CheckpointError` unless model and layout match. Use it from one thread.
    """

    def __init__(self, target: Any, listing: Listing, only: Only, adapters: object) -> None:
        """`adapters` stands for those that are active, which decide where an adapter goes."""
        self.layout, self.only, self._adapters = listing.layout, only, adapters
        layout = self.layout
        self.holds: bytes | None = None  # the version hash that was last written
        match = Match(target, layout, listing.side_tensors, only)
        self.tensors, self._copies, self._shared = match.tensors, match.copies, match.ties
        self._slots = _slots(target) if modules.is_module(target) else []
        self._marks = self._fingerprint()
        self._block_sums, self._tensor_sums = dict[Block, int](), dict[str, int]()
        self._sent: _Sent | None = None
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
        self._indirect = [block for block, plan in self._plans.items() if plan is None]

    def is_current(self, layout: Layout, only: Only, adapters: object) -> bool:
        """Whether the model's tensors are still where they were."""
        is_same = (layout.hash, only, adapters) == (self.layout.hash, self.only, self._adapters)
        return is_same and self._fingerprint() == self._marks

    def check_ties(self, read: Reader) -> None:
        """The model ties some tensors that the version keeps apart, so they had better be equal."""
        for one, other in self._shared:
            (_, first), (_, second) = read((one, other))
            if not np.array_equal(first, second):
                raise CheckpointError(f"the model ties {one!r} to {other!r}, but they differ here")

    def write(self, delta: Delta, borrow: Borrow, threads: int) -> set[str]:
        """Go from the version that it holds to the next, and check all the rest on the way.

        Returns tensors in which something else had written, and which have been put right.
        """
        self.holds, sparse = None, worth_scattering(delta)

        def sweep(block: Block) -> bool:
            """The check pulls the block into the cache, where the changes then find it."""
            is_dense = block in delta and block not in sparse
            if not is_dense and self._change(block, sparse.get(block, [])):
                return False
            with borrow(block) as data:
                self.write_block(block, data)
                self._block_sums[block] = _sum(block, data)
            return not is_dense

        plain = [block for block, plan in self._plans.items() if plan]
        verdicts = ordered_map(sweep, plain, threads, len(plain) + 1)
        strayed = names_in([block for block, bad in zip(plain, verdicts, strict=True) if bad])
        strayed |= self._write_indirect(delta, sparse, borrow)
        for tensor in self.tensors.values() if delta or strayed else ():
            tensor.begin_writing()
        return strayed

    def _change(self, block: Block, steps: "list[Changes]") -> bool:
        """Returns False unless the block held what was last written to it."""
        parts, addresses = self._plans[block] or ([], [])
        found = _sum(block, parts[0] if len(parts) == 1 else np.concatenate(parts))
        if found != self._block_sums[block]:
            return False
        for changes in steps:
            is_lone = len(parts) == 1
            if not (
                changes.write_to(parts[0]) if is_lone else changes.write_among(block, addresses)
            ):
                return False
            self._block_sums[block] = checksums.after(self._block_sums[block], *changes)
        return True

    def _write_indirect(self, delta: Delta, sparse: Sparse, borrow: Borrow) -> set[str]:
        """On the caller's stream."""
        blocks, sums = self._indirect, self._tensor_sums
        whole = {block for block in blocks if block in delta and block not in sparse}
        kept = names_in(set(blocks) - whole) & self.tensors.keys()
        strayed = set(checksums.differing({name: self.tensors[name] for name in kept}, sums))
        whole |= {
            block for block in blocks if strayed and not strayed.isdisjoint(names_in([block]))
        }
        sent, self._sent = self._send({b: s for b, s in sparse.items() if b not in whole}), None
        if not sent.scatter.write():
            whole, strayed = set(blocks), strayed | sent.added.keys()
        for block in filter(whole.__contains__, blocks):
            with borrow(block) as data:
                self.write_block(block, data)
        sums |= {name: checksums.plus(sums[name], added) for name, added in sent.added.items()}
        written = names_in(whole) & self.tensors.keys()
        sums |= checksums.of_tensors({name: self.tensors[name] for name in written})
        return strayed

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

    def send_ahead(self, delta: Delta) -> None:
        """Do the part of `write` that does not touch the model. Any thread may call it."""
        self._sent = self._send(worth_scattering(delta))

    def _send(self, sparse: Sparse) -> _Sent:
        indirect = {block: sparse[block] for block in self._indirect if block in sparse}
        steps, sent = [changes for each in indirect.values() for changes in each], self._sent
        if sent and [*map(id, sent.steps)] == [*map(id, steps)]:
            return sent
        writes, added = [*by_tensor(indirect, self.tensors)], defaultdict[str, int](int)
        for name, found in writes:
            added[name] = checksums.after(added[name], *found)
        return _Sent(steps, Scatter((self.tensors[name], found) for name, found in writes), added)

    def finish(self, version_hash: bytes) -> None:
        for _, copy, owner in self._copies:
            if isinstance(copy, np.ndarray):
                np.copyto(copy, owner)
            else:
                copy.detach().copy_(owner.detach())
        self.holds = version_hash

    def _fingerprint(self) -> list[object]:
        tensors = (store.get(key) for store, key in self._slots)
        return [t if t is None else (t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors]


def _sum(block: Block, data: Bytes) -> int:
    return checksums.of_lanes(data.view(f"i{DTYPES[block.dtype].lane_bytes}"))


def _slots(module: Any) -> list[tuple[dict[str, Any], str]]:
    stores = [(m._parameters, ()) for m in module.modules()]
    stores += [(m._buffers, m._non_persistent_buffers_set) for m in module.modules()]
    return [(store, key) for store, skipped in stores for key in store if key not in skipped]
