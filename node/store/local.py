"""A version's weights as a node holds them."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.errors import CheckpointError, DamagedBlockError, OutsidePartError
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.layout import COPIED_RUN_BYTES, Block, Layout, TensorSpec
from pulsecast.codec.model.selection import Needs, mask_of
from pulsecast.codec.model.table import UNKNOWN, BlockTable, Bytes, InRuns, Run, Weights, digest
from pulsecast.codec.patch.change_log import Mark
from pulsecast.codec.patch.coded import Coded
from pulsecast.node.tuning import Tuning
from pulsecast.protocol.wire.records import Version


def refuse_to_grow(local: "LocalVersion", name: str, _: NDArray[np.bool_]) -> "LocalVersion":
    raise OutsidePartError(
        f"{name!r} is outside the part of the model that this node holds; add it to the node's "
        "--only, or ask for less with only="
    )


@dataclass(frozen=True, eq=False)
class LocalVersion:
    """An applied version. Any thread may read it.

    It stays readable after a newer version has replaced it, and after its folder is pruned. A patch
    is checked only where it changes a block, so every block is hashed here as it leaves.
    """

    version: Version
    table: BlockTable
    listing: Listing
    weights: Weights
    folder: Path | None
    mark: Mark  # by which a model that holds it finds its way to a later version
    on_damage: Callable[[Version], None] = lambda _: None
    tuning: Tuning = field(default_factory=Tuning)
    # Given a tensor and some blocks that a part lacks, the same version with them.
    grow: "Callable[[LocalVersion, str, NDArray[np.bool_]], LocalVersion]" = refuse_to_grow

    @property
    def layout(self) -> Layout:
        return self.table.layout

    @property
    def blobs(self) -> dict[bytes, bytes]:
        """All that a holder of this version has besides its weights, by hash."""
        return self.listing.blobs | {self.table.version: self.table.encoded}

    @cached_property
    def index_by_hash(self) -> dict[bytes, int]:
        return {name: index for index, name in enumerate(self.table.hashes) if name != UNKNOWN}

    def lacks(self, blocks: Any) -> bool:
        """Whether any of these, in whatever form numpy takes as an index, is outside its part."""
        return self.table.held is not None and not self.table.held[blocks].all()

    def require(self, needs: Needs) -> None:
        """Raises `OutsidePartError`, naming a tensor, unless its part has these or grows to."""
        if (held := self.table.held) is None:
            return
        if lacking := [(name, b) for name, b in needs if not held[b.start : b.stop].all()]:
            grown = self.grow(self, lacking[0][0], mask_of(self.layout, lacking))
            vars(self).pop("index_by_hash", None)
            # At one stroke. Both stay alive, since others may find the version by either.
            vars(self).update(vars(grown), grown=grown)

    def read(self, block: Block) -> Bytes:
        """The block, checked against its hash."""
        index = self._held(block)
        return read_checked(self.weights, block, self.table.hashes[index])

    def fetch(self, block: Block) -> Bytes:
        """`read` for a reader: damage is repaired."""
        if getattr(self.weights, "is_checked", False):
            self._held(block)
            return self.weights.read(block)
        with self._repairing():
            return self.read(block)

    def check_folder(self, between_runs: Callable[[], None] = lambda: None) -> None:
        """Raises `DamagedBlockError` unless its folder is still, byte for byte, what was signed."""
        if self.folder is None:
            return
        for name, contents in self.listing.contents.items():
            header = self.listing.headers.get(name)
            size, is_same = header.file_bytes if header else len(contents), False
            with suppress(OSError), (self.folder / name).open("rb") as file:
                is_same = file.read(len(contents)) == contents and file.seek(0, 2) == size
            if not is_same:
                self.on_damage(self.version)
                raise DamagedBlockError(f"the stored file {name!r} is damaged")
        self.check_blocks(between_runs)

    def check_blocks(self, between_runs: Callable[[], None]) -> None:
        """Hash all that it holds. Raises `DamagedBlockError`, and has that damage repaired."""
        layout = self.layout
        held = None if self.table.held is None else self.table.held.nonzero()[0]
        for run in layout.runs(1, held, most_bytes=COPIED_RUN_BYTES):
            between_runs()
            if isinstance(self.weights, InRuns):
                with suppress(CheckpointError, OSError):
                    run = run[~Run.read(self.weights, run).matches(self.table.hashes.at(run))]
            for index in run.tolist():
                self.fetch(layout.blocks[index])

    @contextmanager
    def borrow(self, block: Block) -> Iterator[Bytes]:
        """`fetch`, without a copy where there need be none. Read no other block meanwhile."""
        index = self._held(block)
        if (lend := getattr(self.weights, "borrow", None)) is None:
            yield self.fetch(block)
            return
        with lend(block) as data:
            if not getattr(self.weights, "is_checked", False):
                with self._repairing():
                    _check(data, block, self.table.hashes[index])
            yield data

    def tensors(
        self, names: Iterable[str], may_lack: Container[str] = ()
    ) -> Iterator[tuple[TensorSpec, Bytes]]:
        """A copy of each of these tensors' bytes, reading each block once.

        They come in order of name, so that a loader can finish each layer before the next. Of those
        that it `may_lack`, what is outside its part is zeros.
        """
        layout, shared = self.layout, dict[str, tuple[int, Bytes]]()  # a block for each dtype
        names = sorted(set(names))
        self.require((name, layout.blocks_of(name)) for name in names if name not in may_lack)
        for name in names:
            spec, data = layout.tensors[name], np.zeros(layout.sizes[name], np.uint8)
            for index in filterfalse(self.lacks, layout.blocks_of(name)):
                if len((block := layout.blocks[index]).spans) == 1:
                    with self.borrow(block) as lent:
                        data[block.spans[0].start :][: len(lent)] = lent
                    continue
                if shared.get(spec.dtype, [None])[0] != index:
                    shared[spec.dtype] = index, self.fetch(block)
                data[:] = shared[spec.dtype][1][layout.places[name][1] :][: len(data)]
            yield spec, data

    def _held(self, block: Block) -> int:
        index = self.layout.block_index[block]
        self.require([(block.spans[0].name, range(index, index + 1))])
        return index

    @contextmanager
    def _repairing(self) -> Iterator[None]:
        try:
            yield
        except DamagedBlockError:
            self.on_damage(self.version)
            raise


class RemoteWeights(ABC):
    """A version that other processes hold, and can code where it lies. Any thread may read it."""

    layout: Layout

    @abstractmethod
    def read(self, block: Block) -> Bytes: ...

    @abstractmethod
    def coded_against(self, base: LocalVersion, is_fast: bool) -> Iterator[Coded] | None:
        """The blocks' frames, in order; or None if they do not hold `base` too."""


def read_checked(weights: Weights, block: Block, expected: bytes) -> Bytes:
    return _check(read_or_none(weights, block), block, expected)


def _check(data: Bytes | None, block: Block, expected: bytes) -> Bytes:
    if data is None or digest(data) != expected:
        raise DamagedBlockError(f"the stored block of {block.spans[0].name!r} is damaged")
    return data


def read_or_none(weights: Weights, block: Block) -> Bytes | None:
    try:
        return weights.read(block)
    except CheckpointError:
        return None
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # no fault of the block's
            raise
        return None
