"""A rank as the owner of some blocks: it keeps them, codes them, and answers the signer."""

import queue
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.model.table import Bytes
from pulsecast.codec.parallel import for_each, ordered_map
from pulsecast.codec.patch.differ import Coded, encode_in_place
from pulsecast.codec.patch.host_copy import Draft

ANSWER_BYTES = 1 << 20  # of frames; an answer waits for no more than are ready


class Request(msgspec.Struct, tag=True, array_like=True):
    """What the signer asks of an owner. Versions go by the count of hand-overs."""

    number: int


class Read(Request):
    """Answered with a block."""

    index: int


class Encode(Request):
    """Start coding against the version before, whose hashes these are for the owner's blocks."""

    base: int
    hashes: list[bytes]
    is_fast: bool


class Take(Request):
    """Answered with the next frames, once there is one."""


class Settle(Request):
    """The version has been signed, as this `PublishedVersion`, or else has failed."""

    outcome: dict[str, Any] | str


class Release(Request):
    """These versions will not be read again. It also shows that the signer is alive."""

    numbers: list[int]


class Stop(Request):
    """Nothing more will be asked."""


class OwnedBlocks:
    """One version of one rank's blocks. Any thread may use it once it has been handed over."""

    def __init__(self, view: Draft, owners: Sequence[int], rank: int) -> None:
        self.view = view
        self.indices = [index for index, owner in enumerate(owners) if owner == rank]
        self._locks = {index: threading.Lock() for index in self.indices}
        # Changes wait here until their block is next in cache, which spares the trainer's time.
        self._waiting: dict[int, list[tuple[NDArray[Any], NDArray[Any]]]] = defaultdict(list)

    def add(self, index: int, positions: NDArray[np.uint32], values: NDArray[Any]) -> None:
        self._waiting[index].append((positions, values))

    def settled(self, index: int) -> Draft:
        """The view, once it has all of that block's changes."""
        with self._locks[index]:
            if found := self._waiting.pop(index, None):
                positions, values = map(np.concatenate, zip(*found, strict=True))
                if len(found) > 1:
                    order = np.argsort(positions, kind="stable")  # which merges runs
                    positions, values = positions.take(order), values.take(order)
                self.view.change(index, positions, values)
        return self.view


class Owner:
    """The versions that a rank still holds. The signer's requests must come one at a time."""

    def __init__(self, threads: int) -> None:
        self.versions: dict[int, OwnedBlocks] = {}
        self._threads = threads
        self._coded: queue.SimpleQueue[Coded | Exception] = queue.SimpleQueue()
        self._coder: threading.Thread | None = None

    def read(self, request: Read) -> Bytes:
        view = self.versions[request.number].settled(request.index)
        return view.read(view.layout.blocks[request.index])

    def encode(self, request: Encode) -> None:
        old, new = self.versions[request.base].view, self.versions[request.number]
        hashes = dict(zip(new.indices, request.hashes, strict=True))
        self._coded = coded = queue.SimpleQueue[Coded | Exception]()

        def code(index: int) -> Coded:
            return encode_in_place(old, hashes[index], new.settled(index), index, request.is_fast)

        def run() -> None:
            try:
                for block in ordered_map(code, new.indices, self._threads):
                    coded.put(block)
            except Exception as error:
                coded.put(error)

        self._coder = threading.Thread(target=run, name="pulsecast-owner")
        self._coder.start()

    def take(self) -> list[Coded]:
        found: list[Coded] = []
        size_bytes = 0
        while not found or (size_bytes < ANSWER_BYTES and not self._coded.empty()):
            if isinstance(block := self._coded.get(), Exception):
                raise block
            found.append(block)
            size_bytes += len(block.frame or b"")
        return found

    def settle(self, number: int) -> None:
        """Bring the host copy to that version, however it was coded."""
        if self._coder:
            self._coder.join()
        version = self.versions[number]
        host = version.view.host
        for_each(lambda i: host.move_to(i, version.settled(i)), version.indices, self._threads)

    def release(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            self.versions.pop(number, None)
