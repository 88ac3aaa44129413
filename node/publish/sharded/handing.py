"""Getting one version from the ranks' shards to the owners of its blocks.

A rank remembers what it last sent of each piece, so that from then on it sends only changes.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.arrays import Tensor
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import TensorSpec
from pulsecast.codec.model.table import Bytes
from pulsecast.codec.parallel import ordered_map
from pulsecast.codec.patch.host_copy import Arena, Draft, HostCopy
from pulsecast.node.publish.sharded.copies import Sums
from pulsecast.node.publish.sharded.owner import OwnedBlocks
from pulsecast.node.publish.sharded.plan import Overlap, Plan
from pulsecast.node.tensors import checksums
from pulsecast.node.tensors.distributed.chunks import Chunk
from pulsecast.node.tensors.distributed.ranks import LostRankError, Ranks
from pulsecast.node.tensors.distributed.shards import Shards
from pulsecast.node.tensors.read.reading import TensorReader

BATCH_BYTES = 8 << 20  # from one rank in one exchange; gloo on loopback gains nothing from more


class _Parcel(msgspec.Struct, array_like=True):
    """New values for a block: at these positions, or else all of a piece."""

    block: int
    values: memoryview
    positions: memoryview | None = None
    piece: Overlap | None = None


class _Batch(msgspec.Struct, array_like=True):
    parcels: list[_Parcel]
    is_last: bool


class RankHandover:
    """One rank's memory under one plan: its own blocks, and the pieces that it has sent.

    Use it on the trainer's thread.
    """

    def __init__(self, ranks: Ranks, plan: Plan, threads: int) -> None:
        self.plan, self._ranks, self._threads = plan, ranks, threads
        self._arena, self._sent = Arena(), dict[Overlap, Bytes]()
        sizes = zip(plan.layout.blocks, plan.owners, strict=True)
        blocks = [self._arena.take(b.size_bytes * (owner == ranks.rank)) for b, owner in sizes]
        self._host, self._is_empty = HostCopy(plan.layout, blocks), True

    def hand_over(self, shards: Shards, follows_last: bool, sums: Sums) -> OwnedBlocks:
        """A collective. It `follows_last` if every owner has published the last hand-over.

        The checksums of gathered tensors are added to `sums`. An error of this rank's own is raised
        only once the others no longer need it.
        """
        self._version = OwnedBlocks(Draft(self._host), self.plan.owners, self._ranks.rank)
        self._follows_last, self._errors = follows_last, list[Exception]()
        # Gathering is a collective too, so it cannot take turns with exchanges. It needs none,
        # since every owner has a gathered tensor itself.
        try:
            for name, array in shards.gathered():
                for parcel in self._parcels(self._gathered(name, array, sums)):
                    self._take(parcel)
        except Exception as error:  # the others are in a gather, and will not come to an exchange
            raise LostRankError(f"cannot gather the model: {error!r}") from error
        parcels, is_finished = self._parcels(shards.parts.items()), False
        while not is_finished:
            is_finished = self._exchange(parcels)
        version, self._is_empty = vars(self).pop("_version"), False
        if self._errors:
            raise self._errors[0]
        assert isinstance(version, OwnedBlocks)
        return version

    def _gathered(
        self, name: str, array: Any, sums: Sums
    ) -> Iterator[tuple[tuple[str, Chunk], Tensor]]:
        shape, planned = tuple(array.shape), self.plan.layout.tensors.get(name)
        if planned is None or planned.shape != shape:
            raise CheckpointError(f"tensor {name!r} has another shape once it is gathered")
        whole = {(name, Chunk(shape, (0,) * len(shape), shape)): Tensor(name, array)}
        sums |= checksums.of_tensors(whole)
        yield from whole.items()

    def _parcels(self, parts: Iterable[tuple[tuple[str, Chunk], Tensor]]) -> Iterator[_Parcel]:
        def jobs(key: tuple[str, Chunk], tensor: Tensor) -> list[tuple[TensorReader, Overlap]]:
            if not (pieces := self.plan.pieces.get(key)):
                return []
            dtype = self.plan.layout.tensors[key[0]].dtype
            reader = TensorReader(tensor, TensorSpec(key[0], dtype, tensor.spec.shape))
            for piece in pieces:
                if piece not in self._sent and not self._is_own_block(piece):
                    self._sent[piece] = self._arena.take(piece.length * DTYPES[dtype].lane_bytes)
            return [(reader, piece) for piece in pieces]

        try:
            work = chain.from_iterable(jobs(*part) for part in parts)
            yield from filter(None, ordered_map(lambda job: self._read(*job), work, self._threads))
        except Exception as error:
            self._errors.append(error)

    def _is_own_block(self, piece: Overlap) -> bool:
        block = self.plan.layout.blocks[piece.block]
        is_whole = piece.length * DTYPES[block.dtype].lane_bytes == block.size_bytes
        return is_whole and self.plan.owners[piece.block] == self._ranks.rank

    def _read(self, reader: TensorReader, piece: Overlap) -> _Parcel | None:
        from pulsecast.codec.patch import changes

        dtype = DTYPES[self.plan.layout.blocks[piece.block].dtype]
        data = reader.read(piece.start * dtype.lane_bytes, piece.length * dtype.lane_bytes)
        if (sent := self._sent.get(piece)) is None:
            if self._is_empty:
                self._host.blocks[piece.block][:] = data
            else:
                self._version.view.set(piece.block, data)
            return None
        if not (found := self._follows_last and changes.between(sent, data, dtype)):
            sent[:] = data
            return _Parcel(piece.block, sent.data, piece=piece)
        if not len(found.positions):
            return None
        found.write_to(sent)
        if piece.region.strides == (1,):  # one run, as rows are
            positions = found.positions + (piece.region.offset + piece.start + piece.shift)
        else:
            places = piece.region.places_of(np.add(found.positions, piece.start, dtype=np.int64))
            positions = (places + piece.shift).astype(np.uint32)
        return _Parcel(piece.block, found.values.data.cast("B"), positions.data.cast("B"))

    def _exchange(self, parcels: Iterator[_Parcel]) -> bool:
        """Send some of them, and take what comes. Returns whether every rank has sent all."""
        outgoing: list[list[_Parcel]] = [[] for _ in range(self._ranks.count)]
        size_bytes = 0
        while size_bytes < BATCH_BYTES and (parcel := next(parcels, None)):
            if (owner := self.plan.owners[parcel.block]) == self._ranks.rank:
                self._take(parcel)
            else:
                outgoing[owner].append(parcel)
                size_bytes += len(parcel.values) + len(parcel.positions or b"")
        is_last = size_bytes < BATCH_BYTES
        encoded = [msgspec.msgpack.encode(_Batch(each, is_last)) for each in outgoing]
        for data in self._ranks.exchange(encoded):
            batch = msgspec.msgpack.decode(data, type=_Batch)
            is_last &= batch.is_last
            for parcel in batch.parcels:
                self._take(parcel)
        return is_last

    def _take(self, parcel: _Parcel) -> None:
        block, view, piece = self.plan.layout.blocks[parcel.block], self._version.view, parcel.piece
        values = np.frombuffer(parcel.values, f"u{DTYPES[block.dtype].lane_bytes}")
        if piece is None:
            self._version.add(parcel.block, np.frombuffer(parcel.positions or b"", "u4"), values)
            return
        data = self._host.blocks[parcel.block] if self._is_empty else view.read(block)
        piece.region.put(data.view(values.dtype), piece.shift, piece.start, values)
        if not self._is_empty:
            view.set(parcel.block, data)
