"""Learning how a loader repacks one layer, from loads whose values spell where they came from.

A tensor of stacked experts is taken as one *slab* for each, and any other tensor as one slab. Some
loads spell each nibble's slab, and others its index there, a digit at a time. The order is read for
one slab of each kind. Last, a load of noise must give exactly what all that predicts.

Importing this imports torch.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pulsecast.codec.kernels import spelling
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import TensorSpec
from pulsecast.codec.model.table import Bytes
from pulsecast.node.tensors.regions import Region
from pulsecast.node.tensors.write.orders import Order
from pulsecast.node.tensors.write.parts import Part

LEAST_SLAB_BYTES = 1 << 14  # or a convolution's filters would each be one
MOST_NIBBLES = 1 << 31  # of a slab, and of the memory that it lies among

Contents = Callable[[TensorSpec], Bytes]


class NotMovedError(Exception):
    """The loader does more to a layer than move its nibbles."""


class _Slab(NamedTuple):
    spec: TensorSpec
    start: int  # in bytes, as is its size
    size: int


def kind_of(name: str) -> str:
    """What the same tensor of every layer and expert is called."""
    return re.sub(r"\b\d+\b", "*", name)


def probe(
    specs: Sequence[TensorSpec], show: Callable[[Contents], Mapping[str, Any]]
) -> dict[str, list[Part]]:
    """The parts in each holder. `show` loads the layer, and returns its holders' memory."""
    slabs = {spec.name: _slabs_of(spec) for spec in specs}
    every = [slab for own in slabs.values() for slab in own]
    firsts = {slab.spec.name: n for n, slab in enumerate(every, 1) if not slab.start}

    def numbered(spec: TensorSpec, digit: int) -> Bytes:
        numbers = firsts[spec.name] + np.arange(len(slabs[spec.name]))
        return np.repeat(_bytes_of(numbers, numbers, digit), slabs[spec.name][0].size)

    blanks = {h: _copy(m) for h, m in show(lambda s: np.zeros(s.size_bytes, np.uint8)).items()}
    whole = {holder: (holder, 0, len(blank)) for holder, blank in blanks.items()}
    owners = _digits(show, numbered, len(every), whole)
    found, examples = [], dict[Any, tuple[int, str, int, int]]()
    for holder, blank in blanks.items():
        extents = np.zeros((len(every) + 1, 3), np.int64)
        if not spelling.find_extents(blank, owners[holder], extents):
            raise NotMovedError
        for number in extents[:, spelling.COUNT].nonzero()[0].tolist():
            (low, high, count), slab = extents[number].tolist(), every[number - 1]
            low -= low % _lane(slab)
            if max(high - low, 2 * slab.size) >= MOST_NIBBLES:
                raise NotMovedError
            key = kind_of(slab.spec.name), slab.spec[1:], kind_of(holder), high - low, count
            examples.setdefault(key, (number, holder, low // 2, -(-high // 2)))
            found.append((holder, slab, low, key))
    indices = _Indices(slabs)
    windows = {key: example[1:] for key, example in examples.items()}
    digits, orders = _digits(show, indices.digit, indices.largest, windows), {}
    for key, (number, holder, start, end) in examples.items():
        seen = blanks[holder][start:end], np.ascontiguousarray(owners[holder][:, start:end])
        orders[key] = _order_of(every[number - 1], (*seen, number, digits.pop(key)))
    parts = defaultdict[str, list[Part]](list)
    for holder, slab, low, key in found:
        (region, order), width = orders[key], _lane(slab) // 2
        region = region._replace(offset=region.offset + slab.start // width)
        offset = low if order and order.units > 1 else low // _lane(slab)
        parts[holder].append(Part(slab.spec.name, region, width, order, offset))
    del owners
    _test(parts, blanks, show)
    return parts


class _Indices:
    """Each nibble's index in its slab. Slabs of one size have the same digits."""

    def __init__(self, slabs: Mapping[str, list[_Slab]]) -> None:
        self._slabs, self._shown = slabs, -1
        self._size = max(own[0].size for own in slabs.values())
        self.largest = 2 * self._size - 1

    def digit(self, spec: TensorSpec, digit: int) -> Bytes:
        if digit != self._shown:
            run = max(16**digit // 2, 1)  # of equal bytes
            evens = np.arange(min(16, -(-self._size // run))) * 2 * run
            period = np.repeat(_bytes_of(evens, evens + 1, digit), min(run, self._size))
            self._shown, self._bytes = digit, np.resize(period, self._size)
        own = self._slabs[spec.name]
        return np.tile(self._bytes[: own[0].size], (len(own), 1)).flatten()


def _slabs_of(spec: TensorSpec) -> list[_Slab]:
    size = spec.size_bytes // spec.shape[0] if len(spec.shape) > 2 else 0
    size = size if size >= LEAST_SLAB_BYTES else spec.size_bytes
    return [_Slab(spec, start, size) for start in range(0, spec.size_bytes, size)]


def _lane(slab: _Slab) -> int:
    """In nibbles."""
    return 2 * DTYPES[slab.spec.dtype].lane_bytes


def _bytes_of(lows: Any, highs: Any, digit: int) -> Bytes:
    return ((lows >> 4 * digit & 15) | (highs >> 4 * digit & 15) << 4).astype(np.uint8)  # type: ignore[no-any-return]


def _copy(memory: Any) -> Bytes:
    return memory.to("cpu", copy=True).numpy()  # type: ignore[no-any-return]


def _digits(
    show: Callable[[Contents], Mapping[str, Any]],
    contents: Callable[[TensorSpec, int], Bytes],
    largest: int,
    windows: Mapping[Any, tuple[str, int, int]],
) -> dict[Any, Bytes]:
    """What each digit of numbers up to the largest leaves in these bytes of these holders."""
    count = len(f"{largest:x}")
    found = {key: np.empty((count, b - a), np.uint8) for key, (_, a, b) in windows.items()}
    for digit in range(count):
        memory = show(lambda spec, digit=digit: contents(spec, digit))  # type: ignore[misc]
        for key, (holder, start, end) in windows.items():
            found[key][digit] = memory[holder][start:end].cpu().numpy()
    return found


def _order_of(slab: _Slab, seen: tuple[Bytes, Bytes, int, Bytes]) -> tuple[Region, Order | None]:
    """The smallest box of rows and columns that has all of a slab that lands, and its order."""
    lane, row = _lane(slab), (slab.spec.shape or (1,))[-1] * DTYPES[slab.spec.dtype].bits // 4
    row = 2 * slab.size if row % lane or 2 * slab.size % row else row
    top, bottom, left, right = spelling.find_box(*seen, row)
    if (bottom + 1) * row > 2 * slab.size:
        raise NotMovedError
    left, right = left // lane * lane, (right // lane + 1) * lane
    places = np.full((bottom + 1 - top, right - left), -1, np.int32)
    if not spelling.find_places(*seen, row, corner := top * row + left, places):
        raise NotMovedError
    region = Region(corner // lane, (len(places), (right - left) // lane), (row // lane, 1))
    if region.end - region.offset == region.volume:
        region = Region.run(region.offset, region.volume)
    return region, Order.of_nibbles(places.ravel(), lane)


def _test(
    parts: Mapping[str, Iterable[Part]],
    predicted: dict[str, Bytes],
    show: Callable[[Contents], Mapping[str, Any]],
) -> None:
    """`predicted` begins as the blanks. Noise has every pattern that a loader might treat apart."""
    rng, by_name = np.random.default_rng(0), defaultdict[str, list[tuple[Part, Bytes]]](list)
    for holder, own in parts.items():
        for part in own:
            by_name[part.name].append((part, predicted[holder]))

    def noise(spec: TensorSpec) -> Bytes:
        data = rng.bit_generator.random_raw(-(-spec.size_bytes // 8)).view(np.uint8)
        data = data[: spec.size_bytes].copy()
        for part, memory in by_name[spec.name]:
            if part.span.stop <= len(memory):
                part.put(part.lanes_in(data), memory)
        return data

    for holder, memory in show(noise).items():
        if not np.array_equal(memory.cpu().numpy(), predicted[holder]):
            raise NotMovedError
