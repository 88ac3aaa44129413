"""Placements for mappings, which are known only by where their tensors lie."""

import threading
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from pulsecast.codec.files.listing import Listing
from pulsecast.node.tensors.write import locating
from pulsecast.node.tensors.write.binding import PlainPlacement
from pulsecast.node.tensors.write.matching import Choice
from pulsecast.node.tensors.write.placement import Expected

REMEMBERED = 8  # mappings; each may keep the changes since it was last written


class _Written(NamedTuple):
    key: object
    expected: Expected
    placement: PlainPlacement | None  # unless it would keep tensors alive


class MappingPlacements:
    """`state_dict()` makes a new mapping each time, so none can be followed by its identity.

    Other memory may come to lie at the same addresses. That does no harm, since every write checks
    the whole model. Any thread may use this.
    """

    def __init__(self, writes: bool = True) -> None:
        self._writes = writes
        self._written, self._lock = deque[_Written](maxlen=REMEMBERED), threading.Lock()

    def take(self, mapping: Any, listing: Listing, choice: Choice) -> tuple[object, PlainPlacement]:
        """A key, and the placement. Keep the tensors alive, and give both back after writing."""
        where = isinstance(mapping, Mapping) and locating.in_mapping(mapping)
        key = choice, listing.layout.hash, where
        with self._lock:
            known = next((each for each in self._written if each.key == key), None)
            self._written = deque((e for e in self._written if e is not known), REMEMBERED)
        if placement := known and known.placement:
            placement.take_up(mapping)
        else:
            placement = PlainPlacement(mapping, listing, choice, None, self._writes)
        placement.expected = known.expected if known else Expected()
        return key, placement

    def give_back(self, key: object, placement: PlainPlacement, mapping: Any) -> None:
        """Nothing would tell the placement that the tensors have been dropped, so it lets go."""
        kept = placement if placement.let_go(mapping) else None
        with self._lock:
            self._written.append(_Written(key, placement.expected, kept))
