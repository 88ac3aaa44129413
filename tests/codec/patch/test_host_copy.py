"""Views, drafts and marks against plain copies, under any order of changes."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pulsecast.codec.model.arrays import ArrayWeights
from pulsecast.codec.model.layout import BLOCK_BYTES, Layout, TensorSpec
from pulsecast.codec.patch.change_log import GATHERED_BYTES, Mark
from pulsecast.codec.patch.changes import between
from pulsecast.codec.patch.host_copy import Draft, HostCopy, View

KINDS = "u2", "u1", "f4", "u2"


def blocks_of(weights):
    return [weights.read(block).tobytes() for block in weights.layout.blocks]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from([0, 0.001, 0.1, 0.9]), st.integers(0, 2)), max_size=14))
def test_every_view_stays_its_version_and_every_mark_leads_to_the_last(steps):
    rng = np.random.default_rng(len(steps))
    arrays = {f"w{n}": np.zeros(270_000, kind) for n, kind in enumerate(KINDS)}
    live, every = ArrayWeights(arrays), np.arange(len(KINDS))
    host = HostCopy(live.layout, [live.read(block).copy() for block in live.layout.blocks])
    views, marks = [(View(host), blocks_of(live))], [(Mark(host, b"first"), blocks_of(live))]
    for number, (share, way) in enumerate(steps):
        for array in rng.choice([*arrays], 3, replace=False):
            arrays[array][rng.random(270_000) < share] += 1
        draft = Draft(host)
        for index, block in enumerate(live.layout.blocks):
            draft.set(index, live.read(block))
        views.append((draft, blocks_of(live)))
        if way:  # or else it waits; and it may go back to any earlier one
            view, held = views[-1 if way == 1 else rng.integers(len(views))]
            host.move_to(every, view)
            assert [block.tobytes() for block in host.blocks] == held
            marks.append((Mark(host, b"%d" % number), held))
    for view, held in views:
        assert blocks_of(view) == held
        assert view.size_bytes <= max(live.layout.size_bytes, 2 << 20)
    for mark, held in marks:
        delta, blocks = marks[-1][0].since(mark), [np.frombuffer(b, "u1").copy() for b in held]
        for changes in delta.steps:
            changes.write_at(np.array([blocks[index].ctypes.data for index in changes.blocks]))
        for index in np.flatnonzero(~delta.whole):
            assert blocks[index].tobytes() == marks[-1][1][index]
        assert mark.size_bytes <= GATHERED_BYTES


def test_what_a_part_keeps_for_old_versions_is_bounded_by_its_own_size():
    layout = Layout([TensorSpec("w", "U8", (256 * BLOCK_BYTES,))])
    host = HostCopy.of_part(layout, np.arange(256) == 0)
    view, mark, new = View(host), Mark(host), np.zeros(BLOCK_BYTES, np.uint8)
    for _ in range(20):  # each lists 1.3 MB of changes
        new[::20] += 1
        host.write(between(host.blocks[0], new, 1))
        assert view.size_bytes <= BLOCK_BYTES // 2 and mark.size_bytes <= GATHERED_BYTES
    assert not view.read(layout.blocks[0]).any()
