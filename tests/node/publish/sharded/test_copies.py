"""What several ranks give under one name is one tensor, at every version, or it is refused."""

import os

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from pulsecast.codec import CheckpointError, hash_checkpoint, version_hash
from pulsecast.node import BlockingPublisher, NodeError, ShardedPublisher, Slice, contribute
from pulsecast.node.publish.sharded.handing import RankHandover
from tests.fleet import LOOPBACK, error_line, run
from tests.integrations.tiny import model_of
from tests.node.publish.sharded.ranks import on_ranks


def replicated(model):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    return fully_shard(model, mesh=mesh)


def experts_with_scales():
    experts, mesh = nn.Module(), init_device_mesh("cpu", (2,))
    experts.weight = nn.Parameter(distribute_tensor(torch.ones(4, 16, 16), mesh, [Shard(0)]))
    experts.register_buffer("weight_scale", torch.ones(2))
    return experts


def sources():
    """Each with the memory in which a rank can then differ by one weight, and the tensor's name."""
    table = torch.ones(1024, 64)
    yield {"embed.weight": table}, table, "embed.weight"
    halves = torch.ones(32, 16).chunk(2)
    yield (
        {"w": [Slice(h, (16 * n, 0), (32, 16)) for n, h in enumerate(halves)]},
        halves[1],
        "'w' at",
    )
    experts = experts_with_scales()
    yield experts, experts.weight_scale, "weight_scale"
    dense, mixture = replicated(model_of("tied")), replicated(model_of("moe"))
    yield dense, dense.model.layers[1].mlp.up_proj.weight._local_tensor, "1.mlp.up_proj"
    fused = mixture.model.layers[0].mlp.experts.down_proj  # which is gathered to be saved
    yield mixture, fused._local_tensor, "experts.3.down_proj"


def drift_apart(rank, state):
    with ShardedPublisher(state, listen=LOOPBACK) as publisher:
        for source, memory, name in sources():
            right, last = publisher.publish(source, new_layout=True).hash, memory.view(-1)[-1:]
            before = last.clone()
            last.data += rank
            with pytest.raises(CheckpointError, match=f"disagree on tensor.*{name}.*on rank 1"):
                publisher.publish(source)
            last.data.copy_(before)
            assert publisher.publish(source).hash == right


def test_copies_that_differ_by_one_weight_are_noticed_at_any_version(tmp_path):
    on_ranks(2, tmp_path, drift_apart, tmp_path / "state")


def gather_with_local_scales(rank, state):
    experts = experts_with_scales()
    with BlockingPublisher(state / str(rank), listen=LOOPBACK) as publisher:
        hand_over = contribute if rank else publisher.publish
        hand_over(experts)
        experts.weight_scale += rank
        with pytest.raises(CheckpointError, match="disagree on 'weight_scale'"):
            hand_over(experts)


def test_one_ranks_buffers_do_not_stand_for_all_when_it_gathers(tmp_path):
    on_ranks(2, tmp_path, gather_with_local_scales, tmp_path)


def make_other_mistakes(rank, state):
    model = model_of("tied")
    model.model.layers[1].mlp = model.model.layers[0].mlp
    expected = {n: t.clone() for n, t in model.state_dict().items() if n != "lm_head.weight"}
    model, read = fully_shard(model, mesh=init_device_mesh("cpu", (2,))), RankHandover._compare

    def write_meanwhile(*given):
        model.model.norm.weight._local_tensor.data += rank
        return read(*given)

    with ShardedPublisher(state, listen=LOOPBACK) as publisher:
        assert publisher.publish(model).hash == version_hash(expected)
        with pytest.raises(CheckpointError, match="lacks tensors that the last one had"):
            publisher.publish(dict([*model.named_parameters()][:-1]))
        with pytest.MonkeyPatch.context() as patch, pytest.raises(CheckpointError, match="written"):
            patch.setattr(RankHandover, "_compare", write_meanwhile)
            publisher.publish(model)


def test_ties_missing_tensors_and_writes_are_dealt_with_as_in_one_process(tmp_path):
    on_ranks(2, tmp_path, make_other_mistakes, tmp_path / "state")


def roll_back_far(rank, state):
    hashes = {}
    with ShardedPublisher(state, listen=LOOPBACK, keep_patches=4) as publisher:
        for step in range(1, 10):
            part = Slice(torch.full((2, 4), float(step)), (2 * rank, 0), (4, 4))
            hashes[step] = publisher.publish({"w": part}, step).hash
        result = run("rollback", "--dir", state) if rank == 0 else None
        return result, publisher.status().step, hashes


def test_a_bare_rollback_goes_to_the_step_before_or_nowhere(tmp_path):
    """Which it is depends on whether a folder was written in time, between such quick steps."""
    result, step, hashes = on_ranks(2, tmp_path, roll_back_far, tmp_path / "state")[0]
    if result.returncode:
        assert "give the checkpoint to go back to" in error_line(result)
    assert step == (9 if result.returncode else 8)
    assert hash_checkpoint(tmp_path / "state/current") == hashes[step]


def open_without_an_interface(rank, state):
    os.environ["GLOO_SOCKET_IFNAME"] = "nowhere0"
    with pytest.raises(NodeError, match=r"nowhere0.*set GLOO_SOCKET_IFNAME"):
        ShardedPublisher(state, listen=LOOPBACK, timeout=20).open()


def test_gloo_says_why_it_cannot_be_set_up(tmp_path):
    on_ranks(2, tmp_path, open_without_an_interface, tmp_path / "state")
