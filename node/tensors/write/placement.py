"""The placement map: where each of a version's tensors lies in a live model.

The map is a list of *slots*. Each is a stretch of live memory, with the *parts* of tensors that it
must hold. The map also keeps each slot's checksum, which it works out from the version and its
changes, and never from the model. Comparing those with the model is the one check for drift.
"""

import dataclasses
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.layout import BLOCK_BYTES, Block, Layout, Numbers, TensorSpec
from pulsecast.codec.model.selection import Needs
from pulsecast.codec.model.table import BlockTable, Bytes
from pulsecast.codec.parallel import for_each
from pulsecast.codec.patch.change_log import Mark
from pulsecast.node.tensors import checksums
from pulsecast.node.tensors.write.parts import Slot, Slots, blocks_of

if TYPE_CHECKING:
    from pulsecast.codec.patch.changes import Changes

SCATTER_UP_TO = 1 / 10  # of a block's weights; past that, hashing and copying all of it is faster

Mask = NDArray[np.bool_]


class Limits(Protocol):
    """The part of a node's `Tuning` that bounds the memory which writing takes."""

    @property
    def chunk_flips(self) -> int: ...

    @property
    def order_bytes(self) -> int: ...

    @property
    def tile_pages(self) -> int: ...


class Source(Protocol):
    """A version, as a node holds it."""

    @property
    def listing(self) -> Listing: ...

    @property
    def layout(self) -> Layout: ...

    @property
    def table(self) -> BlockTable: ...

    @property
    def tuning(self) -> Limits: ...

    @property
    def mark(self) -> Mark: ...

    def read(self, block: Block) -> Bytes: ...

    def fetch(self, block: Block) -> Bytes: ...

    def tensors(
        self, names: Iterable[str], may_lack: Container[str] = ()
    ) -> Iterator[tuple[TensorSpec, Bytes]]: ...

    def lacks(self, blocks: Any) -> bool: ...

    def require(self, needs: Needs) -> None: ...


class Expected(NamedTuple):
    """The checksums of the slots with these keys, if the model is the version with this mark."""

    mark: Mark | None = None
    keys: Sequence[object] = ()
    sums: Numbers = np.empty(0, np.int64)


@dataclasses.dataclass
class _Plan:
    """The way from one version to another, worked out without touching the model."""

    base: Expected
    mark: Mark
    sums: Numbers  # which follow the slots as they are written
    dense: Mask  # of the slots: those with too many changes to scatter
    steps: "list[Changes]"
    scatters: list[Callable[[], None]] = dataclasses.field(default_factory=list)


class Placement:
    """One thread at a time may use it, but `prepare` may run on any while the model computes."""

    def __init__(self, layout: Layout, slots: Iterable[Slot], locate: Callable[[], object]) -> None:
        """`locate` gives something that changes if the model's tensors move."""
        self.layout, self.expected = layout, Expected()
        self.checking_s = 0.0  # that the last `write` took to scatter and to check
        self._locate, self._location = locate, locate()
        self._slots, self._ready = Slots(layout, slots), list[_Plan]()
        self._preparing = threading.Lock()  # so that a device holds the changes of one plan

    @property
    def is_current(self) -> bool:
        """Whether the model's tensors are still where they were."""
        return self._locate() == self._location

    @property
    def has_devices(self) -> bool:
        return bool(self._slots.reaches)

    def forget(self) -> None:
        """The model may hold anything, so the next `write` writes all of it."""
        self.expected = Expected()

    def require(self, version: Source) -> None:
        """Raises, naming a tensor, if the version is a part that lacks some of the model."""
        if version.lacks(self._slots.blocks):
            version.require(self._needs())

    def prepare(self, version: Source) -> _Plan:
        """Do the part of `write` that does not touch the model. Changes go to their devices."""
        with self._preparing:
            ready = [p for p in self._ready if p.base is self.expected and p.mark is version.mark]
            self._ready, slots = ready, self._slots
            if not ready:
                plan = self._plan(version, slots)
                for reach in slots.reaches:
                    routing = partial(_route, slots, plan, reach.slots)
                    plan.scatters.append(reach.stage(routing, version.tuning.chunk_flips))
                ready.append(plan)
            return ready[0]

    def write(self, version: Source, threads: int = 1) -> set[str]:
        """Go from the version that the model holds to this one, and check all of it on the way.

        Returns the tensors in which something else had written, and which have been put right.
        """
        self.require(version)
        plan, self._ready, slots = self.prepare(version), [], self._slots
        self.forget()
        self._read(version, plan.dense, plan.sums, threads, Slot.fill)
        started_at = time.monotonic()
        strayed, is_swept = self._sweep(plan, threads)
        while plan.scatters:
            plan.scatters.pop()()
        strayed |= self._differing(~is_swept & ~(plan.dense & slots.is_on_host), plan.sums, threads)
        self.checking_s = time.monotonic() - started_at
        self._read(version, strayed, plan.sums, threads, Slot.fill)
        self.expected = Expected(plan.mark, slots.keys, plan.sums)
        return self._names_in(strayed)

    def differing(self, version: Source, threads: int = 1) -> set[str]:
        """The tensors that are not this version's. It writes nothing, and then expects them."""
        self.require(version)
        plan, every = self._plan(version, self._slots), np.ones(len(self._slots), bool)
        self._read(version, plan.dense, plan.sums, threads, lambda *_: None)
        room = np.empty(version.tuning.chunk_flips // 64 + 8, np.int64)
        deque(_route(self._slots, plan, every.nonzero()[0], lambda: room), maxlen=0)
        self.expected = Expected(plan.mark, self._slots.keys, plan.sums)
        return self._names_in(self._differing(every, plan.sums, threads))

    def _needs(self) -> Needs:
        parts = (part for slot in self._slots.all for part in slot.parts)
        return ((part.name, blocks_of(self.layout, part)[0]) for part in parts)

    def _names_in(self, chosen: Mask) -> set[str]:
        return {part.name for slot in chosen.nonzero()[0] for part in self._slots.all[slot].parts}

    def _plan(self, version: Source, slots: Slots) -> _Plan:
        base = self.expected
        delta = version.mark.since(base.mark)
        counts, sums = delta.counts(), base.sums.copy()
        dense = slots.within(delta.whole | (counts > SCATTER_UP_TO * self.layout.kinds[:, 0]))
        if base.keys is not slots.keys:
            known = dict(zip(base.keys, base.sums.tolist(), strict=True))
            sums = np.fromiter(map(known.get, slots.keys, repeat(0)), np.int64)
            dense |= ~np.fromiter(map(known.__contains__, slots.keys), bool)
        return _Plan(base, version.mark, sums, dense, delta.steps)

    def _sweep(self, plan: _Plan, threads: int) -> tuple[Mask, Mask]:
        """Scatter into the slots on the host. Returns those that strayed, and all checked."""
        from pulsecast.codec.kernels import placing

        slots, keys = self._slots, checksums.kernels()[1]
        states = np.where(slots.is_on_host & ~plan.dense, placing.UNCHECKED, placing.LEFT_OUT)
        steps = plan.steps if (states == placing.UNCHECKED).any() else []
        firsts = np.array([changes.blocks.min() for changes in steps])
        lasts = np.array([changes.blocks.max() for changes in steps])

        def sweep(share: tuple[int, int]) -> None:
            blocks = slots.blocks_in(share)
            for at in ((lasts >= blocks[0]) & (firsts <= blocks[-1])).nonzero()[0]:
                placing.sweep(slots.tables, *_given(steps[at]), share, states, plan.sums, keys)

        for_each(sweep, slots.shares(4 * threads - 3) if steps else (), threads)
        return states == placing.STRAYED, (states == placing.STRAYED) | (states == placing.SOUND)

    def _differing(self, chosen: Mask, sums: Numbers, threads: int) -> Mask:
        return chosen & (self._live_sums(chosen, threads) != sums)  # type: ignore[no-any-return]

    def _live_sums(self, chosen: Mask, threads: int) -> Numbers:
        slots, found = self._slots, np.zeros(len(chosen), np.int64)
        is_near = chosen & slots.is_on_host
        found[is_near] = checksums.of_memory(slots.rows[is_near], threads)
        for reach in slots.reaches:
            if (own := chosen[reach.slots]).any():
                found[reach.slots[own]] = reach.checksums(own, threads)
        return found

    def _read(
        self,
        version: Source,
        chosen: Mask,
        sums: Numbers,
        threads: int,
        use: Callable[[Slot, NDArray[Any]], None],
    ) -> None:
        """Read these slots from the version, checked against its hashes, and note their sums."""
        layout, slots, groups = self.layout, self._slots, defaultdict[Any, list[int]](list)
        for number in chosen.nonzero()[0].tolist():
            needed = frozenset(blocks_of(layout, part)[0] for part in slots.all[number].parts)
            groups[needed].append(number)

        def joined(indices: range) -> Bytes:
            found = [version.fetch(layout.blocks[index]) for index in indices]
            return found.pop() if len(found) == 1 else np.concatenate(found)

        def read(needed: frozenset[range]) -> None:
            data = {indices: joined(indices) for indices in needed}
            for number in groups[needed]:
                slot = slots.all[number]
                places = ((part, *blocks_of(layout, part)) for part in slot.parts)
                lanes = slot.made_of((p, p.lanes_in(data[at], shift)) for p, at, shift in places)
                sums[number] = checksums.of_lanes(lanes)
                use(slot, lanes)

        is_near = slots.is_on_host[chosen].all()  # a device needs the caller's stream
        for_each(read, groups, threads if is_near else 1)


def _route(
    slots: Slots, plan: _Plan, numbers: Numbers, room: Callable[[], Numbers]
) -> Iterator[int]:
    """List the changes of these slots as flips, in each `room` in turn. Their sums follow."""
    from pulsecast.codec.kernels import placing

    wanted, cursor = np.zeros(len(slots), bool), np.zeros(4, np.int64)
    wanted[numbers] = ~plan.dense[numbers]
    if plan.steps and wanted.any():
        flips, rest = room(), (wanted, plan.sums, checksums.kernels()[1])
        for changes in plan.steps:
            while not placing.route(slots.tables, *_given(changes), *rest, flips, cursor):
                yield int(cursor[0])
                flips, cursor[0] = room(), 0
        yield int(cursor[0])


def _given(changes: "Changes") -> tuple[Any, int]:
    """As the kernels take them, since checksums are of signed lanes; and a full block's lanes."""
    width = changes.values.itemsize
    signed = (column.view(f"i{width}") for column in changes[3:])
    return (*changes[:3], *signed), BLOCK_BYTES // width
