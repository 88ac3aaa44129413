"""The arithmetic of chunks, against numpy's own slicing."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pulsecast.node.tensors.distributed.chunks import Chunk, tile


@st.composite
def chunks(draw):
    whole = draw(st.lists(st.integers(1, 6), max_size=4))
    offsets = [draw(st.integers(0, length - 1)) for length in whole]
    sizes = [draw(st.integers(1, w - o)) for w, o in zip(whole, offsets, strict=True)]
    return Chunk(*map(tuple, (whole, offsets, sizes)))


@settings(max_examples=600)
@given(chunks(), st.sampled_from([1, 2]), st.data())
def test_places_counts_and_writes(given, lanes, data):
    total = math.prod(given.whole) * lanes
    part = tuple(slice(o, o + s) for o, s in zip(*given[1:], strict=True))
    places = np.arange(total).reshape(*given.whole, lanes)[part].ravel()
    chunk = given.region(lanes)
    assert chunk.places_of(np.arange(len(places))).tolist() == places.tolist()
    edges = np.arange(total + 1)
    assert chunk.count_below(edges).tolist() == np.searchsorted(places, edges).tolist()
    first, last = sorted(data.draw(st.integers(0, total)) for _ in "ab")
    start, end = np.searchsorted(places, [first, last]).tolist()
    target, expected = np.zeros(last - first, int), np.zeros(total, int)
    chunk.put(target, -first, start, places[start:end] + 1)
    expected[places] = places + 1
    assert target.tolist() == expected[first:last].tolist()


def test_boxes_must_neither_overlap_nor_leave_a_gap():
    top, left, right = (
        Chunk((4, 4), at, sizes)
        for at, sizes in [((0, 0), (2, 4)), ((2, 0), (2, 2)), ((2, 2), (2, 2))]
    )
    assert tile([top, left, right])
    assert not tile([top, left])
    assert not tile([top, left, right._replace(offsets=(2, 1))])
