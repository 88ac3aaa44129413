"""The placement map: where each of a version's tensors lies in a live model.

The map is a list of *parts*. Each is a region of one tensor, with the live memory that must hold
the same. The map also keeps each part's checksum, which it works out from the version and its
changes, and never from the model. Comparing those with the model is the one check for drift.
"""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.arrays import Tensor
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import BLOCK_BYTES, Block, Layout, TensorSpec
from pulsecast.codec.model.table import Bytes
from pulsecast.codec.parallel import for_each, ordered_map
from pulsecast.codec.patch.change_log import Mark
from pulsecast.node.tensors import checksums
from pulsecast.node.tensors.regions import Region
from pulsecast.node.tensors.write import scattering

if TYPE_CHECKING:
    from pulsecast.codec.patch.changes import Changes

SCATTER_UP_TO = 1 / 25  # of a block's weights; past that, copying all of it is faster


class Source(Protocol):
    """A version, as a node holds it."""

    @property
    def listing(self) -> Listing: ...

    @property
    def mark(self) -> Mark: ...

    def fetch(self, block: Block, always_checked: bool = False) -> Bytes: ...

    def tensors(self, names: Iterable[str]) -> Iterator[tuple[TensorSpec, Bytes]]: ...


class Part:
    """A region of one of a version's tensors, and the live tensor that holds the same."""

    __slots__ = ("blocks", "is_on_host", "key", "name", "region", "target", "width")

    def __init__(self, layout: Layout, name: str, source: Region, target: Tensor) -> None:
        self.name, self.target, self.key = name, target, (name, source)
        self.width = width = DTYPES[layout.tensors[name].dtype].lane_bytes
        first, offset = layout.places[name]
        skipped, start = divmod(offset + source.offset * width, BLOCK_BYTES)
        last = (offset + source.end * width - 1) // BLOCK_BYTES
        self.blocks = range(first + skipped, first + last + 1)
        self.region = source._replace(offset=start // width)  # in those blocks, end to end
        self.is_on_host = target.is_direct and source.volume < 1 << 32

    def select(self, index: int, block: Block, changes: "Changes") -> "Changes":
        """Those of a block's changes that fall in it, with their positions in its target."""
        if len(self.blocks) == 1 and self.region == Region.run(0, block.size_bytes // self.width):
            return changes
        shift = (index - self.blocks.start) * BLOCK_BYTES // self.width
        inside, own = self.region.locate(np.add(changes.positions, shift, dtype=np.int64))
        positions = own.astype(np.uint32) if self.is_on_host else own
        return type(changes)(positions, changes.values[inside], changes.old_values[inside])  # type: ignore[arg-type]


class Expected(NamedTuple):
    """What the parts of a model hold, if it is the version with this mark."""

    mark: Mark | None
    sums: dict[tuple[str, Region], int]  # by each part's key


@dataclasses.dataclass
class _Plan:
    """The way from one version to another, worked out without touching the model."""

    base: Expected
    result: Expected  # but for the dense parts
    blocks: Collection[int]  # that differ
    dense: set[Part]  # with too many changes to scatter
    sparse: "dict[Part, list[Changes]]"  # in order, since a second step may undo the first
    scatters: list[scattering.Scatter] = dataclasses.field(default_factory=list)


class Placement:
    """One thread at a time may use it, but `prepare` may run on any while the model computes."""

    def __init__(self, layout: Layout, parts: Iterable[Part], locate: Callable[[], object]) -> None:
        """`locate` gives something that changes if the model's tensors move."""
        self.layout, self.expected = layout, Expected(None, {})
        self.checking_s = 0.0  # that the last `write` took to scatter and to check
        self._locate, self._location = locate, locate()
        self._ready: _Plan | None = None
        self._keep(parts)

    @property
    def is_current(self) -> bool:
        """Whether the model's tensors are still where they were."""
        return self._locate() == self._location

    @property
    def has_devices(self) -> bool:
        return not all(part.is_on_host for part in self._parts)

    def forget(self) -> None:
        """The model may hold anything, so the next `write` writes all of it."""
        self.expected = Expected(None, {})

    def prepare(self, version: Source) -> _Plan:
        """Do the part of `write` that does not touch the model. Changes go to their devices."""
        plan = self._ready
        if not (plan and plan.base is self.expected and plan.result.mark is version.mark):
            plan = self._plan(version)
            for part, steps in plan.sparse.items():
                if not part.is_on_host:
                    plan.scatters += [scattering.Scatter(part.target, each) for each in steps]
            self._ready = plan
        return plan

    def write(self, version: Source, threads: int = 1) -> set[str]:
        """Go from the version that the model holds to this one, and check all of it on the way.

        Returns the tensors in which something else had written, and which have been put right.
        """
        plan, self._ready = self.prepare(version), None
        self.forget()
        self._load_the_rest(version, plan.blocks)
        self._read(version, plan.dense, plan.result, threads, scattering.fill)

        def sweep(part: Part) -> bool:
            """The check pulls the part into the cache, where the changes then find it."""
            data = part.target.data
            if checksums.of_lanes(data.view(f"i{part.width}")) != plan.base.sums[part.key]:
                return False
            return all(changes.write_to(data) for changes in plan.sparse.get(part, ()))

        started_at = time.monotonic()
        near = [part for part in self._parts if part.is_on_host and part not in plan.dense]
        verdicts = ordered_map(sweep, near, threads, len(near) + 1)
        strayed = [part for part, is_right in zip(near, verdicts, strict=True) if not is_right]
        for scatter in plan.scatters:
            scatter.write()
        strayed += _differing([p for p in self._parts if not p.is_on_host], plan.result, threads)
        self.checking_s = time.monotonic() - started_at
        self._read(version, strayed, plan.result, threads, scattering.fill)
        self.expected = plan.result
        return {part.name for part in strayed}

    def differing(self, version: Source, threads: int = 1) -> set[str]:
        """The tensors that are not this version's. It writes nothing, and then expects them."""
        plan = self._plan(version)
        self._read(version, plan.dense, plan.result, threads, lambda *_: None)
        self.expected = plan.result
        return {part.name for part in _differing(self._parts, plan.result, threads)}

    def _load_the_rest(self, version: Source, blocks: Collection[int]) -> None:
        """For the tensors in these blocks that have no place."""

    def _keep(self, parts: Iterable[Part]) -> None:
        self._parts, self._parts_in = list(parts), defaultdict[int, list[Part]](list)
        for part in self._parts:
            for index in part.blocks:
                self._parts_in[index].append(part)

    def _plan(self, version: Source) -> _Plan:
        base, blocks = self.expected, self.layout.blocks
        delta = version.mark.since(base.mark)
        light = {i: steps for i, steps in delta.items() if steps and _is_light(blocks[i], steps)}
        dense = {part for index in delta.keys() - light for part in self._parts_in.get(index, ())}
        dense.update(part for part in self._parts if part.key not in base.sums)
        turns = defaultdict[Part, dict[int, list["Changes"]]](lambda: defaultdict(list))
        for index, steps in light.items():
            parts = [part for part in self._parts_in.get(index, ()) if part not in dense]
            for turn, changes in enumerate(steps):
                for part, own in _shared_out(index, blocks[index], changes, parts):
                    turns[part][turn].append(own)
        sums = {part.key: base.sums[part.key] for part in self._parts if part not in dense}
        sparse = {part: [_joined(own[turn]) for turn in sorted(own)] for part, own in turns.items()}
        for part, steps in sparse.items():
            found = base.sums[part.key]
            for changes in steps:
                found = checksums.after(found, *changes)
            sums[part.key] = found
        return _Plan(base, Expected(version.mark, sums), delta.keys(), dense, sparse)

    def _read(
        self,
        version: Source,
        parts: Iterable[Part],
        expected: Expected,
        threads: int,
        use: Callable[[Tensor, NDArray[Any]], None],
    ) -> None:
        """Read these parts from the version, checked against its hashes, and note their sums."""
        groups = defaultdict[range, list[Part]](list)
        for part in parts:
            groups[part.blocks].append(part)

        def read(indices: range) -> None:
            found = [version.fetch(self.layout.blocks[i], always_checked=True) for i in indices]
            data = found.pop() if len(found) == 1 else np.concatenate(found)
            for part in groups[indices]:
                lanes = np.ascontiguousarray(part.region.read(data.view(f"i{part.width}"))).ravel()
                expected.sums[part.key] = checksums.of_lanes(lanes)
                use(part.target, lanes)

        is_near = all(part.is_on_host for group in groups.values() for part in group)
        order = sorted(groups, key=lambda indices: indices.start)
        for_each(read, order, threads if is_near else 1)  # a device needs the caller's stream


def _differing(parts: Iterable[Part], expected: Expected, threads: int) -> list[Part]:
    found = checksums.of_tensors({part: part.target for part in parts}, threads)
    return [part for part, checksum in found.items() if checksum != expected.sums[part.key]]


def _is_light(block: Block, steps: "list[Changes]") -> bool:
    dtype, size_bytes = DTYPES[block.dtype], sum(step.values.nbytes for step in steps)
    return size_bytes < SCATTER_UP_TO * block.size_bytes and dtype.bits <= 8 * dtype.lane_bytes


def _shared_out(
    index: int, block: Block, changes: "Changes", parts: list[Part]
) -> "Iterator[tuple[Part, Changes]]":
    """A block of small tensors is sorted once, so that each part need look only at its own."""
    if is_group := len(block.spans) > 1 and bool(parts):
        order = np.argsort(changes.positions, kind="stable")
        changes = type(changes)(*(column[order] for column in changes))
    for part in parts:
        near = changes
        if is_group:
            low, high = np.searchsorted(changes.positions, (part.region.offset, part.region.end))
            near = type(changes)(*(column[low:high] for column in changes))
        if len(near.positions) and len((own := part.select(index, block, near)).positions):
            yield part, own


def _joined(runs: "list[Changes]") -> "Changes":
    columns = zip(*runs, strict=True)
    return runs[0] if len(runs) == 1 else type(runs[0])(*map(np.concatenate, columns))
