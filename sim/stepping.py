"""One step of a model, taken again and again by the code that nodes run, a stage at a time."""

from typing import Any

import numpy as np

from pulsecast.codec.model.layout import Numbers
from pulsecast.codec.model.table import Hashes, digests
from pulsecast.codec.parallel import ordered_map
from pulsecast.codec.patch.coded import Coded
from pulsecast.codec.patch.differ import encode_in_place
from pulsecast.codec.patch.host_copy import HostCopy, View
from pulsecast.node.publish.sources import SourceReader, TensorSource
from pulsecast.node.store.staging import MemoryStaging, Step


class Stepper:
    """A host copy that both ends take turns on. Call `rewind` before each stage that changes it."""

    def __init__(self, weights: Any) -> None:
        self._reader = SourceReader(None, (), None, False, None, {})
        self._old = self.capture(weights, 1, is_first=True)
        self.host, self.layout = self._old.host, self._old.layout
        self._hashes = digests(self.host.blocks)

    def capture(self, weights: Any, threads: int, is_first: bool = False) -> View:
        host: HostCopy | None = None if is_first else self.host
        source = TensorSource(self._reader, host, threads)
        source.add(weights)
        view = source.finish()[0]
        assert isinstance(view, View)
        return view

    def hash(self, threads: int) -> None:
        def one(run: Numbers) -> Hashes:
            return digests(map(self.host.blocks.__getitem__, run.tolist()))

        list(ordered_map(one, self.layout.runs(threads), threads))

    def encode(self, new: View, is_fast: bool, threads: int) -> list[Coded]:
        def one(run: Numbers) -> Coded:
            return encode_in_place(self._old, self._hashes.at(run), new, run, is_fast)

        return list(ordered_map(one, self.layout.runs(threads), threads))

    def patch_of(self, coded: list[Coded]) -> tuple[bytes, Numbers]:
        """Its frames, and where they lie."""
        sizes = np.concatenate([run.sizes for run in coded])
        places = np.stack([np.arange(len(sizes)), sizes.cumsum() - sizes, sizes], axis=1)
        return b"".join(run.data.data for run in coded), places[sizes > 0]

    def decode(self, data: bytes, places: Numbers, threads: int) -> None:
        def read_at(offset: int, size: int) -> bytes:
            return data[offset : offset + size]

        MemoryStaging(self.host).take(Step(read_at, places, self._hashes), threads)
        assert self.host.hashes.differ_from(self._hashes).sum() == len(places)

    def rewind(self) -> None:
        self.host.move_to(np.arange(len(self._hashes)), self._old)
        self._old, self.host.hashes.words[:] = View(self.host), self._hashes.words
