"""Whether a model's live tensors are exactly a version."""

import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from blake3 import blake3

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.arrays import Tensor
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Block
from pulsecast.codec.model.table import BlockTable
from pulsecast.codec.parallel import ordered_map
from pulsecast.node.tensors import checksums
from pulsecast.node.tensors.write.matching import Match
from pulsecast.node.tensors.write.scattering import Delta, Reader, by_tensor, names_in

MAX_NAMED = 20  # tensors in an error's text


class WrongWeightsError(CheckpointError):
    """A model is not the version that it should be. `tensors` names all that differ."""

    def __init__(self, message: str, tensors: list[str]) -> None:
        super().__init__(message)
        self.tensors = tensors

    @classmethod
    def of(cls, step: int, tensors: list[str]) -> "WrongWeightsError":
        more = f" and {len(tensors) - MAX_NAMED} more" * (len(tensors) > MAX_NAMED)
        named = ", ".join(map(repr, tensors[:MAX_NAMED]))
        return cls(f"the model is not step {step}: it differs in {named}{more}", tensors)


class Verifier:
    """Checks models against one node's versions. Any thread may use it.

    On the host it hashes the tensors, as the version hash does. For those on a device it keeps
    each tensor's checksum, as of the version last checked.
    """

    def __init__(self) -> None:
        self._lock, self._sums = threading.Lock(), dict[str, int]()
        self.version: bytes | None = None

    def differing(
        self,
        match: Match,
        table: BlockTable,
        since: Callable[[bytes | None], Delta],
        read: Reader,
        threads: int,
    ) -> list[str]:
        tensors = match.tensors | {alias: match.tensors[owner] for owner, alias in match.ties}
        on_host = {n: t for n, t in tensors.items() if t.is_direct or not t.is_torch or t.is_opaque}
        wrong = [name for name, copy, owner in match.copies if not _are_equal(copy, owner)]
        for spec, data in read(_suspects(on_host, table, threads)):
            wrong += [spec.name] * (not np.array_equal(on_host[spec.name].data, data))
        if elsewhere := {name: t for name, t in tensors.items() if name not in on_host}:
            with self._lock:
                self._advance(elsewhere, since(self.version), read)
                self.version = table.version
                wrong += checksums.differing(elsewhere, self._sums)
        return sorted(set(wrong))

    def _advance(self, wanted: Mapping[str, Tensor], delta: Delta, read: Reader) -> None:
        sparse = {block: changes for block, changes in delta.items() if changes is not None}
        outdated = names_in(delta.keys() - sparse.keys())
        sums = {name: found for name, found in self._sums.items() if name not in outdated}
        for name, writes in by_tensor(sparse, sums):
            sums[name] = checksums.after(sums[name], *writes)
        for spec, data in read(wanted.keys() - sums.keys()):
            sums[spec.name] = checksums.of_lanes(data.view(f"i{DTYPES[spec.dtype].lane_bytes}"))
        self._sums = sums


def _suspects(tensors: Mapping[str, Tensor], table: BlockTable, threads: int) -> set[str]:
    """Those in blocks whose hash is wrong, or of which only some tensors are here."""

    def is_right(job: tuple[Block, bytes]) -> bool:
        hasher = blake3()
        for name, start, size in job[0].segments:
            if name not in tensors:
                return False
            hasher.update(tensors[name].data[start : start + size].data)
        return hasher.digest() == job[1]

    verdicts = ordered_map(is_right, zip(table.layout.blocks, table.hashes, strict=True), threads)
    failed = (block for block, ok in zip(table.layout.blocks, verdicts, strict=True) if not ok)
    return names_in(failed) & tensors.keys()


def _are_equal(copy: Any, owner: Any) -> bool:
    """Bit for bit, once the owner has been cast as it is when it fills the copy."""
    if isinstance(copy, np.ndarray):
        return copy.tobytes() == np.asarray(owner, copy.dtype).tobytes()
    torch = sys.modules["torch"]
    both = (t.detach().to(copy).contiguous().view(-1).view(torch.uint8) for t in (copy, owner))
    return bool(torch.equal(*both))
