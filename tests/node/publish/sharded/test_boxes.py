"""The arithmetic of boxes, against numpy's own slicing."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pulsecast.node.tensors.distributed.boxes import Box, tile


@st.composite
def boxes(draw):
    whole = draw(st.lists(st.integers(1, 6), max_size=4))
    offsets = [draw(st.integers(0, length - 1)) for length in whole]
    sizes = [draw(st.integers(1, w - o)) for w, o in zip(whole, offsets, strict=True)]
    return Box(*map(tuple, (whole, offsets, sizes)))


@settings(max_examples=600)
@given(boxes(), st.sampled_from([1, 2]), st.data())
def test_places_counts_and_writes(given_box, lanes, data):
    total = math.prod(given_box.whole) * lanes
    part = tuple(slice(o, o + s) for o, s in zip(*given_box[1:], strict=True))
    places = np.arange(total).reshape(*given_box.whole, lanes)[part].ravel()
    box = given_box.in_lanes(lanes)
    assert box.places_of(np.arange(len(places))).tolist() == places.tolist()
    edges = np.arange(total + 1)
    assert box.count_below(edges).tolist() == np.searchsorted(places, edges).tolist()
    first, last = sorted(data.draw(st.integers(0, total)) for _ in "ab")
    start, end = np.searchsorted(places, [first, last]).tolist()
    target, expected = np.zeros(last - first, int), np.zeros(total, int)
    box.put(target, -first, start, places[start:end] + 1)
    expected[places] = places + 1
    assert target.tolist() == expected[first:last].tolist()


def test_boxes_must_neither_overlap_nor_leave_a_gap():
    top, left, right = (
        Box((4, 4), at, sizes)
        for at, sizes in [((0, 0), (2, 4)), ((2, 0), (2, 2)), ((2, 2), (2, 2))]
    )
    assert tile([top, left, right])
    assert not tile([top, left])
    assert not tile([top, left, right._replace(offsets=(2, 1))])
