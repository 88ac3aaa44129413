"""A converter that is run on stand-ins puts each shard where it would put the real weights."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pulsecast.node import Slice
from pulsecast.node.tensors.distributed.tracing import Traced

MOVES = [
    lambda t: t.reshape(-1),
    lambda t: t.reshape(2, -1),
    lambda t: t.reshape(-1, 3, 1, 2),
    lambda t: t.transpose(0, -1).contiguous(),
    lambda t: t.permute(*range(1, t.ndim), 0),
    lambda t: t.t(),
    lambda t: t[1:],
    lambda t: t[..., ::2],
    lambda t: t[-1].clone(),
    lambda t: t[torch.tensor([2, 0, 1])],
    lambda t: t[:, torch.tensor([[1, 0]])],
    lambda t: t.index_select(-1, torch.tensor([1, 1, 0])),
    lambda t: torch.cat(t.chunk(2, -1)[::-1], -1),
    lambda t: torch.stack(t.unbind(0), -1),
    lambda t: t.split([1, len(t) - 1])[1].unsqueeze(0).squeeze(),
]
WHOLE = torch.arange(1, 1 + 4 * 6 * 10).view(4, 6, 10)


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from(MOVES), max_size=5),
    st.tuples(*(st.lists(st.integers(0, size), min_size=2, max_size=2) for size in WHOLE.shape)),
    st.booleans(),
)
def test_any_moves_of_any_shard(moves, edges, is_contiguous):
    box = tuple(slice(*sorted(pair)) for pair in edges)
    shard, expected = WHOLE[box].clone() if is_contiguous else WHOLE[box], torch.zeros_like(WHOLE)
    expected[box] = shard
    traced = Traced.of("w", Slice(shard, [each.start for each in box], WHOLE.shape))
    for move in moves:
        try:
            moved = move(expected)
        except (IndexError, RuntimeError, TypeError):  # it does not suit this shape
            continue
        expected, traced = moved, move(traced)
    found = torch.zeros_like(expected)
    for part, offsets, shape in traced.slices({"w": shard}):
        assert shape == expected.shape
        found[tuple(slice(at, at + n) for at, n in zip(offsets, part.shape, strict=True))] += part
    assert torch.equal(found, expected)


def in_place_through_a_view(tensor):
    copy = tensor.clone()
    copy.data[0].add_(1)
    return copy


@pytest.mark.parametrize(
    "compute",
    [
        lambda t: t + 1,
        lambda t: t.float().long(),
        lambda t: t.flip(0),
        lambda t: t[:1].expand(2, -1, -1),
        lambda t: torch.cat([t, torch.zeros_like(WHOLE)]),
        in_place_through_a_view,
    ],
)
def test_all_else_counts_as_computed(compute):
    found = compute(Traced.of("w", Slice(WHOLE, (0, 0, 0), WHOLE.shape))).reshape(-1)
    assert found.pieces is None and found.sources == {"w"}


def test_a_stand_in_cannot_be_written_into_a_real_tensor():
    with pytest.raises(NotImplementedError):
        WHOLE.clone().copy_(Traced.of("w", Slice(WHOLE, (0, 0, 0), WHOLE.shape)))
