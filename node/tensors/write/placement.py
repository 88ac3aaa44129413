"""The placement map: where each of a version's tensors lies in a live model.

The map is a list of *parts*. Each is a region of one tensor, with the live memory that must hold
the same. The map also keeps each part's checksum, which it works out from the version and its
changes, and never from the model. Comparing those with the model is the one check for drift.
"""

import dataclasses
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.layout import BLOCK_BYTES, Block, Layout, Numbers, TensorSpec
from pulsecast.codec.model.table import BlockTable, Bytes
from pulsecast.codec.parallel import for_each
from pulsecast.codec.patch.change_log import Mark
from pulsecast.node.tensors import checksums
from pulsecast.node.tensors.write import scattering
from pulsecast.node.tensors.write.parts import Part, Parts

if TYPE_CHECKING:
    from pulsecast.codec.patch.changes import Changes

SCATTER_UP_TO = 1 / 10  # of a block's weights; past that, hashing and copying all of it is faster

Mask = NDArray[np.bool_]


class Source(Protocol):
    """A version, as a node holds it."""

    @property
    def listing(self) -> Listing: ...

    @property
    def layout(self) -> Layout: ...

    @property
    def table(self) -> BlockTable: ...

    @property
    def mark(self) -> Mark: ...

    def read(self, block: Block) -> Bytes: ...

    def fetch(self, block: Block) -> Bytes: ...

    def tensors(self, names: Iterable[str]) -> Iterator[tuple[TensorSpec, Bytes]]: ...


class Expected(NamedTuple):
    """The checksums of the parts with these keys, if the model is the version with this mark."""

    mark: Mark | None = None
    keys: Sequence[object] = ()
    sums: Numbers = np.empty(0, np.int64)


@dataclasses.dataclass
class _Plan:
    """The way from one version to another, worked out without touching the model."""

    base: Expected
    mark: Mark
    sums: Numbers  # which follow the parts as they are written
    changed: Mask  # of the blocks
    dense: Mask  # of the parts: those with too many changes to scatter
    steps: "list[Changes]"
    scatters: list[scattering.Scatter] = dataclasses.field(default_factory=list)


class Placement:
    """One thread at a time may use it, but `prepare` may run on any while the model computes."""

    def __init__(self, layout: Layout, parts: Iterable[Part], locate: Callable[[], object]) -> None:
        """`locate` gives something that changes if the model's tensors move."""
        self.layout, self.expected = layout, Expected()
        self.checking_s = 0.0  # that the last `write` took to scatter and to check
        self._locate, self._location = locate, locate()
        self._parts, self._ready = Parts(layout, parts), list[_Plan]()

    @property
    def is_current(self) -> bool:
        """Whether the model's tensors are still where they were."""
        return self._locate() == self._location

    @property
    def has_devices(self) -> bool:
        return not self._parts.is_on_host.all()

    def forget(self) -> None:
        """The model may hold anything, so the next `write` writes all of it."""
        self.expected = Expected()

    def prepare(self, version: Source) -> _Plan:
        """Do the part of `write` that does not touch the model. Changes go to their devices."""
        for plan in self._ready:
            if plan.base is self.expected and plan.mark is version.mark:
                return plan
        plan, pieces = self._plan(version), defaultdict[int, list[Any]](list)
        for part, *piece in self._routed(plan, ~self._parts.is_on_host):
            pieces[part].append(piece)
        for part, own in pieces.items():
            target = self._parts.all[part].target
            assert target
            plan.scatters.append(scattering.Scatter(target, *_last_of_each(own)))
        self._ready = [plan]
        return plan

    def write(self, version: Source, threads: int = 1) -> set[str]:
        """Go from the version that the model holds to this one, and check all of it on the way.

        Returns the tensors in which something else had written, and which have been put right.
        """
        plan, self._ready, parts = self.prepare(version), [], self._parts
        self.forget()
        self._load_the_rest(version, plan.changed)
        self._read(version, plan.dense, plan.sums, threads, Part.fill)
        started_at = time.monotonic()
        strayed, is_swept = self._sweep(plan, threads)
        for scatter in plan.scatters:
            scatter.write()
        strayed |= self._differing(~is_swept & ~(plan.dense & parts.is_on_host), plan.sums, threads)
        self.checking_s = time.monotonic() - started_at
        self._read(version, strayed, plan.sums, threads, Part.fill)
        self.expected = Expected(plan.mark, parts.keys, plan.sums)
        return {parts.all[part].name for part in strayed.nonzero()[0]}

    def differing(self, version: Source, threads: int = 1) -> set[str]:
        """The tensors that are not this version's. It writes nothing, and then expects them."""
        plan, every = self._plan(version), np.ones(len(self._parts), bool)
        self._read(version, plan.dense, plan.sums, threads, lambda *_: None)
        deque(self._routed(plan, every), maxlen=0)
        self.expected = Expected(plan.mark, self._parts.keys, plan.sums)
        wrong = self._differing(every, plan.sums, threads).nonzero()[0]
        return {self._parts.all[part].name for part in wrong}

    def _load_the_rest(self, version: Source, blocks: Mask) -> None:
        """For the tensors in these blocks that have no place."""

    def _plan(self, version: Source) -> _Plan:
        base, parts = self.expected, self._parts
        delta = version.mark.since(base.mark)
        counts, sums = delta.counts(), base.sums.copy()
        dense = parts.within(delta.whole | (counts > SCATTER_UP_TO * self.layout.kinds[:, 0]))
        dense |= parts.is_wide & parts.within(counts > 0)
        if base.keys is not parts.keys:
            known = dict(zip(base.keys, base.sums.tolist(), strict=True))
            sums = np.array([known.get(key, 0) for key in parts.keys], np.int64)
            dense |= np.array([key not in known for key in parts.keys], bool)
        return _Plan(base, version.mark, sums, delta.whole | (counts > 0), dense, delta.steps)

    def _routed(self, plan: _Plan, wanted: Mask) -> Iterator[tuple[int, Numbers, NDArray[Any]]]:
        """The changes of these parts, in order. Their sums follow."""
        from pulsecast.codec.kernels import placing

        wanted, keys = wanted & ~plan.dense, checksums.kernels()[1]
        for changes in plan.steps if wanted.any() else ():
            yield from placing.route(self._parts.tables, *_given(changes), wanted, plan.sums, keys)

    def _sweep(self, plan: _Plan, threads: int) -> tuple[Mask, Mask]:
        """Scatter into the parts on the host. Returns those that strayed, and all checked."""
        from pulsecast.codec.kernels import placing

        parts, keys = self._parts, checksums.kernels()[1]
        states = np.where(parts.is_on_host & ~plan.dense, placing.UNCHECKED, placing.LEFT_OUT)
        firsts = np.array([changes.blocks.min() for changes in plan.steps])
        lasts = np.array([changes.blocks.max() for changes in plan.steps])

        def sweep(share: tuple[int, int]) -> None:
            blocks = parts.block_ranges[slice(*share)]
            for at in ((lasts >= blocks.min()) & (firsts < blocks.max())).nonzero()[0]:
                placing.sweep(parts.tables, *_given(plan.steps[at]), share, states, plan.sums, keys)

        for_each(sweep, parts.shares(4 * threads - 3), threads)
        return states == placing.STRAYED, (states == placing.STRAYED) | (states == placing.SOUND)

    def _differing(self, chosen: Mask, sums: Numbers, threads: int) -> Mask:
        parts, found = self._parts, sums.copy()
        is_near = chosen & parts.is_on_host
        found[is_near] = checksums.of_memory(parts.tables[0][is_near], threads)
        far = {
            n: target for n in (chosen & ~is_near).nonzero()[0] if (target := parts.all[n].target)
        }
        for part, checksum in checksums.of_tensors(far, threads).items():
            found[part] = checksum
        return found != sums  # type: ignore[no-any-return]

    def _read(
        self,
        version: Source,
        chosen: Mask,
        sums: Numbers,
        threads: int,
        use: Callable[[Part, NDArray[Any]], None],
    ) -> None:
        """Read these parts from the version, checked against its hashes, and note their sums."""
        parts, groups = self._parts, defaultdict[range, list[int]](list)
        for number in chosen.nonzero()[0].tolist():
            groups[parts.all[number].blocks].append(number)

        def read(indices: range) -> None:
            found = [version.fetch(self.layout.blocks[index]) for index in indices]
            data = found.pop() if len(found) == 1 else np.concatenate(found)
            for number in groups[indices]:
                part = parts.all[number]
                lanes = np.ascontiguousarray(part.region.read(data.view(f"i{part.width}"))).ravel()
                sums[number] = checksums.of_lanes(lanes)
                use(part, lanes)

        is_near = parts.is_on_host[chosen].all()  # a device needs the caller's stream
        for_each(read, groups, threads if is_near else 1)


def _given(changes: "Changes") -> tuple[Any, int]:
    """As the kernels take them, since checksums are of signed lanes; and a full block's lanes."""
    width = changes.values.itemsize
    signed = (column.view(f"i{width}") for column in changes[3:])
    return (*changes[:3], *signed), BLOCK_BYTES // width


def _last_of_each(pieces: list[Any]) -> tuple[Numbers, NDArray[Any]]:
    """A device may write a list in any order, so no place may come twice."""
    places, values = map(np.concatenate, zip(*pieces, strict=True))
    if not (places[1:] > places[:-1]).all():
        places, lasts = np.unique(places[::-1], return_index=True)
        values = values[::-1][lasts]
    return places, values
