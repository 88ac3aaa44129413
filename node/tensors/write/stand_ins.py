"""Made-up weights with a version's layout, for loads that only teach or test something.

Each kind of tensor repeats a sample of a real one, so the values are valid for whatever reads
them, and the version is hardly read at all.
"""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from pulsecast.codec.errors import OutsidePartError
from pulsecast.codec.model.arrays import Tensor, address_of, to_torch
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Block, TensorSpec
from pulsecast.codec.model.selection import Needs
from pulsecast.codec.model.table import Bytes
from pulsecast.codec.patch.change_log import ChangeLog, Mark
from pulsecast.node.tensors.write.placement import Source

MOST_SETTING_BYTES = 1 << 20
_MAP_FIXED = 0x10

_map = ctypes.CDLL(None).mmap
_map.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_map.restype = ctypes.c_void_p

Pairs: TypeAlias = Iterable[tuple[str, Any]]
Alteration: TypeAlias = Callable[[str, Any], Any]  # of a tensor, given its name


def is_setting(spec: TensorSpec) -> bool:
    """Whether it may steer a loader, as a shape or a permutation does. Those are never made up."""
    is_list = len(spec.shape) < 2 and spec.dtype.startswith(("I", "U", "BOOL"))
    return is_list and spec.size_bytes <= MOST_SETTING_BYTES


class StandIns:
    """A `Source`. Its memory is at most one tile for each kind of tensor."""

    def __init__(self, version: Source, names: Iterable[str]) -> None:
        self.listing, self.layout, self.table = version.listing, version.layout, version.table
        self.tuning = version.tuning
        self._tile_bytes = -(-self.tuning.tile_pages * 4096 // mmap.PAGESIZE) * mmap.PAGESIZE
        self.mark, self.names = (
            Mark(ChangeLog(self.layout), b"stand-ins"),
            dict.fromkeys(sorted(names)),
        )
        specs = [*map(self.layout.tensors.__getitem__, self.names)]
        settings = {
            spec.name: self.layout.blocks_of(spec.name) for spec in specs if is_setting(spec)
        }
        made_up = [s for s in specs if s.name not in settings and s.size_bytes]
        made_up.sort(key=lambda spec: spec.size_bytes)
        self._largest = {_kind(spec): spec for spec in made_up}
        sampled = self._sampled(version, made_up)
        with contextlib.suppress(OutsidePartError):  # what a part lacks is not for this model
            version.require(
                [*settings.items(), *((s.name, range(n, n + 1)) for s, n in sampled.values())]
            )
        self.settings = {spec.name: data for spec, data in version.tensors(settings, settings)}
        self._samples: dict[object, Bytes] = {}
        blocks: dict[int, Bytes] = {}
        for kind, (spec, index) in sampled.items():
            start, block = self.layout.places[spec.name][1], self.layout.blocks[index]
            if index not in blocks:
                is_there = not version.lacks(index)
                blocks[index] = (
                    version.fetch(block) if is_there else np.zeros(block.size_bytes, "u1")
                )
            self._samples[kind] = blocks[index][start:][: spec.size_bytes].copy()
        self._files = self._tiled(None)

    def pairs(self, alter: Alteration | None = None, only: Container[str] | None = None) -> Pairs:
        """All of them, as a loader takes them. `alter` is called on the samples alone."""
        altered = self._tiled(alter) if alter else self._files
        for name in self.names:
            spec = self.layout.tensors[name]
            files = altered if only is None or name in only else self._files
            yield name, to_torch(spec, self._data(spec, files))

    def lacks(self, blocks: Any) -> bool:
        return False

    def require(self, needs: Needs) -> None:
        """It makes up whatever is asked for."""

    def tensors(
        self, names: Iterable[str], may_lack: Container[str] = ()
    ) -> Iterator[tuple[TensorSpec, Bytes]]:
        for spec in map(self.layout.tensors.__getitem__, sorted(names)):
            yield spec, self._data(spec, self._files)

    def fetch(self, block: Block) -> Bytes:
        def span(name: str, start: int, size: int) -> Bytes:
            if name not in self.names:
                return np.zeros(size, np.uint8)
            return self._data(self.layout.tensors[name], self._files)[start:][:size]

        return np.concatenate([span(*each) for each in block.spans])

    read = fetch

    def _sampled(
        self, version: Source, specs: list[TensorSpec]
    ) -> dict[object, tuple[TensorSpec, int]]:
        """For each kind, a middle block of its last tensor; of a part, of one that it holds."""
        found: dict[object, tuple[bool, TensorSpec, int]] = {}
        for spec in reversed(specs):
            if not found.get(kind := _kind(spec), [False])[0]:
                indices = self.layout.blocks_of(spec.name)
                held = [index for index in indices if not version.lacks(index)]
                if held or kind not in found:
                    found[kind] = (
                        bool(held),
                        spec,
                        (held or indices)[(len(held or indices) - 1) // 2],
                    )
        return {kind: (spec, index) for kind, (_, spec, index) in found.items()}

    def _data(self, spec: TensorSpec, files: dict[object, BinaryIO]) -> Bytes:
        """A private mapping costs nothing where it is not read, and a loader may write to it."""
        if spec.name in self.settings:
            return self.settings[spec.name].copy()
        if not spec.size_bytes:
            return np.zeros(spec.size_bytes, np.uint8)
        data = np.frombuffer(mmap.mmap(-1, spec.size_bytes, mmap.MAP_PRIVATE), np.uint8)
        how = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
        for start in range(0, len(data), self._tile_bytes):
            at, size = address_of(data) + start, min(self._tile_bytes, len(data) - start)
            if _map(at, size, *how, files[_kind(spec)].fileno(), 0) != at:
                raise MemoryError("cannot map made-up weights")
        return data

    def _tiled(self, alter: Alteration | None) -> dict[object, BinaryIO]:
        files: dict[object, BinaryIO] = {}
        for kind, spec in self._largest.items():
            sample = self._samples[kind]
            if alter and DTYPES[spec.dtype].bits >= 8:
                shape = (-1, 1) if len(spec.shape) > 1 else (-1,)
                shown = to_torch(spec._replace(shape=shape), sample.copy())
                sample = Tensor("", alter(spec.name, shown)).data
            elif alter:
                sample = np.roll(sample, 1)
            files[kind] = file = os.fdopen(os.memfd_create("pulsecast-stand-in"), "wb")
            file.write(np.resize(sample, min(spec.size_bytes, self._tile_bytes)).data)
            file.flush()
        return files


def _kind(spec: TensorSpec) -> object:
    return spec.name.rpartition(".")[2], spec.dtype, len(spec.shape) > 1
