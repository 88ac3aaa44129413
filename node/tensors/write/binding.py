"""The placement map of a plain module or mapping, whose tensors are the version's own."""

import sys
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import repeat
from typing import Any

import numpy as np

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.layout import Layout
from pulsecast.node.tensors import modules, ties
from pulsecast.node.tensors.adapters import active_names as adapters_of
from pulsecast.node.tensors.write import locating
from pulsecast.node.tensors.write.matching import Choice, Match
from pulsecast.node.tensors.write.parts import whole_slots
from pulsecast.node.tensors.write.placement import Expected, Placement, Source


class PlainPlacement(Placement):
    """It is found by name, as `load_state_dict` would, and so needs no load to learn from.

    Making one raises `CheckpointError` unless model and layout match.
    """

    def __init__(
        self, target: Any, listing: Listing, choice: Choice, adapters: object, writes: bool = True
    ) -> None:
        """`adapters` stands for those that are active, which decide where an adapter goes."""
        self.choice, self._adapters = choice, adapters
        match = Match(target, listing.layout, listing.side_tensors, choice, writes)
        self.copies, self.ties, tensors = match.copies, match.ties, match.tensors
        if not writes:  # each is then held to the version by itself
            tensors |= {alias: tensors[owner] for owner, alias in match.ties}
        self.arrays = [tensor.array for tensor in tensors.values()]  # kept alive for it
        self._checker: PlainPlacement | None = None
        locate = locating.of_module(target) if modules.is_module(target) else int
        super().__init__(listing.layout, whole_slots(listing.layout, tensors, match.starts), locate)
        self._far = [slot.target for slot in self._slots.all if slot.target]
        self._far_names: list[str] | None = None

    def let_go(self, mapping: Mapping[str, Any]) -> bool:
        """Keep none of this mapping's tensors alive. Returns False if it cannot do without them."""
        if self._far_names is None:
            names = dict(zip(map(id, mapping.values()), mapping, strict=True))
            if self.copies or not all(id(tensor.array) in names for tensor in self._far):
                return False
            self._far_names = [names[id(tensor.array)] for tensor in self._far]
        self.arrays = []
        deque(map(setattr, self._far, repeat("array"), repeat(None)), maxlen=0)
        return True

    def take_up(self, mapping: Mapping[str, Any]) -> None:
        """After `let_go`, for a mapping whose tensors lie just where that one's did."""
        arrays = map(mapping.__getitem__, self._far_names or ())
        deque(map(setattr, self._far, repeat("array"), arrays), maxlen=0)

    def suits(self, layout: Layout, choice: Choice, adapters: object) -> bool:
        is_same = (layout.hash, choice, adapters) == (self.layout.hash, self.choice, self._adapters)
        return is_same and self.is_current

    def checker_for(self, module: Any, listing: Listing, choice: Choice) -> "PlainPlacement":
        """What verifies the module that this one writes. It is kept for as long as it suits."""
        active = adapters_of(modules.innermost(module))
        for known in (self, self._checker):
            is_plain = known and not (known.copies or (known is self and self.ties))
            if known and is_plain and known.suits(listing.layout, choice, active):
                return known
        self._checker = PlainPlacement(module, listing, choice, active, writes=False)
        return self._checker

    def wrong_tensors(self, version: Source, known: Expected, threads: int) -> list[str]:
        """`known` has the checksums of an earlier version, so that only changes are read."""
        self.expected = known
        wrong = self.differing(version, threads)
        wrong.update(name for name, copy, owner in self.copies if not _are_equal(copy, owner))
        return sorted(wrong)

    def check_ties(self, version: Source) -> None:
        """The model ties some tensors that the version keeps apart, so they had better be equal."""
        for one, other in self.ties:
            version.require((name, self.layout.blocks_of(name)) for name in (one, other))
            if not ties.are_equal(version, version.table, one, other):
                raise CheckpointError(f"the model ties {one!r} to {other!r}, but they differ here")

    def write(self, version: Source, threads: int = 1) -> set[str]:
        last = self.expected.mark
        strayed = super().write(version, threads)
        if last is None or last.version != version.mark.version or strayed:
            count_as_written(self.arrays)
        for _, copy, owner in self.copies:
            if isinstance(copy, np.ndarray):
                np.copyto(copy, owner)
            else:
                copy.detach().copy_(owner.detach())
        return strayed


def count_as_written(arrays: Iterable[Any]) -> None:
    """Tell torch, which cannot see a write by address, so that others know of it."""
    if torch := sys.modules.get("torch"):
        torch.autograd.graph.increment_version([*filter(torch.Tensor.__instancecheck__, arrays)])


def _are_equal(copy: Any, owner: Any) -> bool:
    """Bit for bit, once the owner has been cast as it is when it fills the copy."""
    if isinstance(copy, np.ndarray):
        return copy.tobytes() == np.asarray(owner, copy.dtype).tobytes()
    torch = sys.modules["torch"]
    both = (t.detach().to(copy).contiguous().view(-1).view(torch.uint8) for t in (copy, owner))
    return bool(torch.equal(*both))
