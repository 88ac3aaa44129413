"""A rank as the owner of some blocks: it keeps them, codes them, and answers the signer."""

import queue
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.model.layout import Numbers
from pulsecast.codec.model.table import Bytes, Hashes
from pulsecast.codec.parallel import for_each, ordered_map
from pulsecast.codec.patch.coded import Coded
from pulsecast.codec.patch.differ import encode_in_place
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
    hashes: bytes
    is_fast: bool


class Take(Request):
    """Answered with the next frames, once there is one."""


class Settle(Request):
    """The version has been signed, as this `PublishedVersion`, or else has failed.

    With no outcome, a held rollback has kept it back, and the next version takes its place.
    """

    outcome: dict[str, Any] | str | None


class Release(Request):
    """These versions will not be read again. It also shows that the signer is alive."""

    numbers: list[int]


class Stop(Request):
    """Nothing more will be asked."""


class Answer(msgspec.Struct, array_like=True):
    """A run of an owner's blocks: the arrays of a `Coded`."""

    results: memoryview
    sizes: memoryview
    data: memoryview


class OwnedBlocks:
    """One version of one rank's blocks. Any thread may use it once it has been handed over."""

    def __init__(self, view: Draft, owners: Numbers, rank: int) -> None:
        self.view, self.indices = view, np.flatnonzero(owners == rank)
        self._lock = threading.Lock()
        # Changes wait here until the version is read or coded, which spares the trainer's time.
        self._waiting = defaultdict[int, list[tuple[NDArray[Any], ...]]](list)

    def add(
        self, blocks: Numbers, counts: Numbers, positions: NDArray[Any], values: NDArray[Any]
    ) -> None:
        """Ascending lists of changes, of which a block may have several."""
        self._waiting[values.itemsize].append((blocks, counts, positions, values))

    def settled(self) -> Draft:
        """The view, once it has all its changes."""
        from pulsecast.codec.kernels import sparse
        from pulsecast.codec.patch.changes import Changes

        with self._lock:
            while self._waiting:
                columns = zip(*self._waiting.popitem()[1], strict=True)
                blocks, counts, positions, values = map(np.concatenate, columns)
                starts = counts.cumsum() - counts
                order = np.lexsort((positions[starts], blocks))
                own, firsts = np.unique(blocks[order], return_index=True)
                groups, counts = np.append(firsts, len(order)), counts[order]
                positions, values = sparse.merge(groups, starts[order], counts, positions, values)
                totals, olds = np.add.reduceat(counts, firsts), np.empty_like(values)
                self.view.change(Changes.counted(own, totals, positions, values, olds))
        return self.view


class Owner:
    """The versions that a rank still holds. The signer's requests must come one at a time."""

    def __init__(self, threads: int) -> None:
        self.versions: dict[int, OwnedBlocks] = {}
        self._threads = threads
        self._coded: queue.SimpleQueue[Coded | Exception] = queue.SimpleQueue()
        self._coder: threading.Thread | None = None

    def read(self, request: Read) -> Bytes:
        view = self.versions[request.number].settled()
        return view.read(view.layout.blocks[request.index])

    def encode(self, request: Encode) -> None:
        old, new = self.versions[request.base].view, self.versions[request.number]
        hashes = Hashes.of([request.hashes])
        self._coded = coded = queue.SimpleQueue[Coded | Exception]()

        def code(run: Numbers) -> Coded:
            own = hashes.at(new.indices.searchsorted(run))
            return encode_in_place(old, own, new.settled(), run, request.is_fast)

        def run() -> None:
            try:
                runs = old.layout.runs(self._threads, new.indices)
                for found in ordered_map(code, runs, self._threads):
                    coded.put(found)
            except Exception as error:
                coded.put(error)

        self._coder = threading.Thread(target=run, name="pulsecast-owner")
        self._coder.start()

    def take(self) -> list[Answer]:
        found: list[Answer] = []
        size_bytes = 0
        while not found or (size_bytes < ANSWER_BYTES and not self._coded.empty()):
            if isinstance(run := self._coded.get(), Exception):
                raise run
            arrays = run.results.words.ravel(), run.sizes, run.data
            found.append(Answer(*(array.view(np.uint8).data for array in arrays)))
            size_bytes += len(run.data)
        return found

    def settle(self, number: int) -> None:
        """Bring the host copy to that version, however it was coded."""
        if self._coder:
            self._coder.join()
        version = self.versions[number]
        view = version.settled()
        runs = view.layout.runs(self._threads, version.indices[view.differs(version.indices)])
        for_each(lambda run: view.host.move_to(run, view), runs, self._threads)

    def release(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            self.versions.pop(number, None)
