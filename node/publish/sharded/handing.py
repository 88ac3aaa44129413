"""Getting one version from the ranks' shards to the owners of its blocks.

A rank remembers what it last sent of each piece, so that from then on it sends only changes.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.arrays import Tensor, address_of, bytes_at
from pulsecast.codec.model.layout import RUN_BYTES, Numbers, TensorSpec
from pulsecast.codec.parallel import ordered_map
from pulsecast.codec.patch.host_copy import Arena, Draft, HostCopy
from pulsecast.node.publish.sharded.copies import Sums
from pulsecast.node.publish.sharded.owner import OwnedBlocks
from pulsecast.node.publish.sharded.plan import Overlap, Plan
from pulsecast.node.tensors import checksums
from pulsecast.node.tensors.distributed.chunks import Chunk
from pulsecast.node.tensors.distributed.ranks import LostRankError, Ranks
from pulsecast.node.tensors.distributed.shards import Key, Part, Shards
from pulsecast.node.tensors.read.reading import TensorReader

if TYPE_CHECKING:
    from pulsecast.codec.patch.changes import Changes
    from pulsecast.node.tensors.distributed.quantized import ShardQuantizer

BATCH_BYTES = 8 << 20  # from one rank in one exchange; gloo on loopback gains nothing from more


class _Parcel(msgspec.Struct, array_like=True):
    """New values for one owner: all of a piece, or else lists of changes to its blocks."""

    owner: int
    values: memoryview
    piece: Overlap | None = None
    lists: tuple[memoryview, memoryview, memoryview] | None = None  # blocks, counts and positions
    width: int = 0


class _Batch(msgspec.Struct, array_like=True):
    parcels: list[_Parcel]
    is_last: bool


class RankHandover:
    """One rank's memory under one plan: its own blocks, and the pieces that it has sent.

    Use it from one thread at a time.
    """

    def __init__(
        self, ranks: Ranks, plan: Plan, threads: int, quantizer: "ShardQuantizer | None" = None
    ) -> None:
        self.plan, self._ranks, self._threads, self._quantizer = plan, ranks, threads, quantizer
        self.unquantized = quantizer.unquantized(plan.layout) if quantizer else plan.layout
        self._arena, self._numbers = Arena(), dict[tuple[str, Chunk], range]()
        sizes = plan.layout.block_sizes * (plan.owners == ranks.rank)
        blocks = [*map(self._arena.take, sizes.tolist())]
        self._host, self._is_empty = HostCopy(plan.layout, blocks), True
        self._pieces: list[Overlap] = []
        for key, pieces in plan.pieces.items():
            self._numbers[key] = range(len(self._pieces), len(self._pieces) + len(pieces))
            self._pieces += pieces
        # The same as arrays, by each piece's number.
        places, dimensions = [], list[tuple[int, int]]()
        for _, region, start, _, shift in self._pieces:
            axes = len(dimensions), len(dimensions) + len(region.sizes)
            places.append((start, region.offset + shift, *axes))
            dimensions += zip(region.sizes, region.strides, strict=True)
        self._places = np.array(places, np.int64).reshape(-1, 4), np.array(dimensions, np.int64)
        self._blocks = np.array([piece.block for piece in self._pieces], np.int64)
        self._lengths = np.array([piece.length for piece in self._pieces], np.int64)
        lanes, self._widths = plan.layout.kinds[self._blocks, :2].T
        self._is_own_block = (self._lengths == lanes) & (plan.owners[self._blocks] == ranks.rank)
        sizes = self._lengths * self._widths * ~self._is_own_block
        self._sent = [*map(self._arena.take, sizes.tolist())]
        self._sent_at = np.array([*map(address_of, self._sent)], np.int64)

    def hand_over(self, shards: Shards, follows_last: bool, sums: Sums) -> OwnedBlocks:
        """A collective. It `follows_last` if every owner has published the last hand-over.

        The checksums of gathered and quantised tensors are added to `sums`. An error of this rank's
        own is raised only once the others no longer need it.
        """
        self._version = OwnedBlocks(Draft(self._host), self.plan.owners, self._ranks.rank)
        self._follows_last, self._errors = follows_last, list[Exception]()
        if self._quantizer:
            self._quantizer.begin(shards)
        # Gathering is a collective too, so it cannot take turns with exchanges. It needs none,
        # since every owner has a gathered tensor itself.
        try:
            for name, array in shards.gathered():
                for parcel in self._parcels(self._gathered(name, array, sums)):
                    self._take(parcel)
        except Exception as error:  # the others are in a gather, and will not come to an exchange
            raise LostRankError(f"cannot gather the model: {error!r}") from error
        parts = (self._published(key, partial(shards.read, key), sums) for key in shards.parts)
        parcels, is_finished = self._parcels(chain.from_iterable(parts)), False
        while not is_finished:
            is_finished = self._exchange(parcels)
        version, self._is_empty = vars(self).pop("_version"), False
        if self._errors:
            raise self._errors[0]
        assert isinstance(version, OwnedBlocks)
        return version

    def _gathered(self, name: str, array: Any, sums: Sums) -> Iterator[Part]:
        key, tensor = (name, Chunk.whole_of(array.shape)), Tensor(name, array)
        if (planned := self.unquantized.tensors.get(name)) is None or planned.shape != key[1].whole:
            raise CheckpointError(f"tensor {name!r} has another shape once it is gathered")
        sums |= checksums.of_tensors({key: tensor})
        yield from self._published(key, lambda: tensor, sums)

    def _published(self, key: Key, read: Callable[[], Tensor], sums: Sums) -> Iterable[Part]:
        """What a part is published as, unless this rank has none of that to read."""
        keys = self._quantizer.keys_of(key) if self._quantizer else [key]
        sums |= dict.fromkeys(keys, sums[key])  # copies are equal if what they come from is
        if not any(each in self._numbers for each in keys):
            return ()
        return self._quantizer.published(key, read()) if self._quantizer else [(key, read())]

    def _parcels(self, parts: Iterable[Part]) -> Iterator[_Parcel]:
        try:
            jobs = chain.from_iterable(map(self._jobs, _batches(parts)))
            found = ordered_map(lambda job: job(), jobs, self._threads, ahead=2)
            yield from chain.from_iterable(found)
        except Exception as error:
            self._errors.append(error)

    def _jobs(self, parts: Iterable[Part]) -> Iterator[Callable[[], list[_Parcel]]]:
        """Plain memory is compared where it lies, many tensors at once. The rest is read first."""

        def read(reader: TensorReader, number: int) -> list[_Parcel]:
            piece, width = self._pieces[number], int(self._widths[number])
            data = reader.read(piece.start * width, piece.length * width)
            return self._compare(np.array([number]), np.array([address_of(data)]))

        plain, addresses = list[Tensor](), np.zeros(len(self._pieces), np.int64)
        for key, tensor in parts:
            if not (own := self._numbers.get(key)):
                continue
            dtype = self.plan.layout.tensors[key[0]].dtype
            if tensor.is_direct and tensor.spec.dtype == dtype:
                plain.append(tensor)  # which keeps a gathered one alive
                addresses[own.start : own.stop] = tensor.address
            else:
                reader = TensorReader(tensor, TensorSpec(key[0], dtype, tensor.spec.shape))
                yield from (partial(read, reader, number) for number in own)
        numbers = addresses.nonzero()[0]
        addresses += self._places[0][:, 0] * self._widths
        ends = np.cumsum((self._lengths * self._widths)[numbers])
        for run in np.split(numbers, np.diff(ends // RUN_BYTES).nonzero()[0] + 1) if plain else ():
            yield partial(self._compare, run, addresses[run], plain)

    def _compare(self, numbers: Numbers, addresses: Numbers, *_: object) -> list[_Parcel]:
        """Take the pieces that are at these addresses now."""
        from pulsecast.codec.patch import changes

        is_own, parcels = self._is_own_block[numbers], list[_Parcel]()
        is_whole = np.ones(len(numbers), bool)
        if not self._is_empty and is_own.any():
            self._version.view.set_at(self._blocks[numbers[is_own]], addresses[is_own])
            is_whole &= ~is_own
        for width in self.plan.layout.widths if self._follows_last else ():
            if (is_alike := ~is_own & (self._widths[numbers] == width)).any():
                own = numbers[is_alike]
                given = self._sent_at[own], addresses[is_alike], self._lengths[own]
                found, is_whole[is_alike] = changes.compare(own, *given, width)
                found.write_at(self._sent_at[found.blocks])
                parcels += self._listed(found)
        for number, address in zip(numbers[is_whole], addresses[is_whole].tolist(), strict=True):
            piece, is_kept = self._pieces[number], self._is_own_block[number]
            target = self._host.blocks[piece.block] if is_kept else self._sent[number]
            target[:] = bytes_at(address, len(target))
            if not is_kept:
                parcels.append(_Parcel(int(self.plan.owners[piece.block]), target.data, piece))
        return parcels

    def _listed(self, found: "Changes") -> Iterator[_Parcel]:
        """`found` goes by pieces, and the parcels by blocks."""
        from pulsecast.codec.kernels import sparse

        rows, dimensions = self._places
        places = sparse.to_places(found.bounds, found.positions, rows[found.blocks], dimensions)
        found = found._replace(blocks=self._blocks[found.blocks], positions=places)
        owners = self.plan.owners[found.blocks]
        for owner in set(owners.tolist()):
            own = found.only(owners == owner)
            blocks, counts, positions, values = (
                each.view(np.uint8).data for each in (own.blocks, own.counts, *own[2:4])
            )
            yield _Parcel(owner, values, None, (blocks, counts, positions), own.values.itemsize)

    def _exchange(self, parcels: Iterator[_Parcel]) -> bool:
        """Send some of them, and take what comes. Returns whether every rank has sent all."""
        outgoing: list[list[_Parcel]] = [[] for _ in range(self._ranks.count)]
        size_bytes = 0
        while size_bytes < BATCH_BYTES and (parcel := next(parcels, None)):
            if parcel.owner == self._ranks.rank:
                self._take(parcel)
            else:
                outgoing[parcel.owner].append(parcel)
                size_bytes += len(parcel.values) + sum(map(len, parcel.lists or ()))
        is_last = size_bytes < BATCH_BYTES
        encoded = [msgspec.msgpack.encode(_Batch(each, is_last)) for each in outgoing]
        for data in self._ranks.exchange(encoded):
            batch = msgspec.msgpack.decode(data, type=_Batch)
            is_last &= batch.is_last
            for parcel in batch.parcels:
                self._take(parcel)
        return is_last

    def _take(self, parcel: _Parcel) -> None:
        view, piece = self._version.view, parcel.piece
        if piece is None:
            kinds = "i8", "i8", "u4", f"u{parcel.width}"
            self._version.add(*map(np.frombuffer, (*(parcel.lists or ()), parcel.values), kinds))
            return
        block = self.plan.layout.blocks[piece.block]
        values = np.frombuffer(parcel.values, f"u{self.plan.layout.kinds[piece.block, 1]}")
        data = self._host.blocks[piece.block] if self._is_empty else view.read(block)
        piece.region.put(data.view(values.dtype), piece.shift, piece.start, values)
        if not self._is_empty:
            view.set(piece.block, data)


def _batches(parts: Iterable[Part]) -> Iterator[list[Part]]:
    """A batch's tensors are alive together, and they may have been made just for it."""
    batch, size_bytes = list[Part](), 0
    for part in parts:
        batch.append(part)
        if (size_bytes := size_bytes + part[1].spec.size_bytes) >= RUN_BYTES:
            yield batch
            batch, size_bytes = [], 0
    yield batch
