"""A sharded trainer goes on while its shards are read, and while a rollback is held."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from pulsecast.codec import CheckpointError, version_hash
from pulsecast.node import NodeError, ShardedPublisher
from pulsecast.node.publish import commands
from tests.fleet import LOOPBACK
from tests.node.publish.quantizing import by_the_library, model_at, saved_tensors
from tests.node.publish.sharded.ranks import on_ranks
from tests.node.publish.sharded.test_quantizing import sharded
from tests.node.publish.sharded.test_versions import spread, weights_at, whole
from tests.node.publish.test_background import learn


def hash_of(model, scheme):
    plain = model_at(kind="moe")
    plain.load_state_dict({name: part.full_tensor() for name, part in model.state_dict().items()})
    tensors = saved_tensors(plain)
    return version_hash(by_the_library(tensors, scheme) if scheme else tensors)


def train(rank, state, scheme):
    model = sharded(model_at(kind="moe", dtype=torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    options = {"optimizer": optimizer, "dtype": "bfloat16", "quantize": scheme, "timeout": 60}
    with ShardedPublisher(state, listen=LOOPBACK, **options) as publisher:
        for step in range(4):
            expected = hash_of(model, scheme)
            if step and rank == 1:
                dist.barrier()  # which the other rank reaches only if its `publish` has returned
            publication = publisher.publish(model, step)
            if step and rank == 0:
                dist.barrier()
            learn(model)
            optimizer.step()
            assert publication.hash == expected

        weight = model.lm_head.weight.to_local().detach()
        if rank == 0:
            dist.barrier()
        publication = publisher.publish(model, 4)
        if rank == 1:  # whose reading cannot end before the other rank has begun its own
            weight.data[0, 0] += 1
            dist.barrier()
        for call in (publication.result, lambda: publisher.publish(model, 5)):
            with pytest.raises(CheckpointError, match=r"'lm_head\.weight' was written to"):
                call()
        expected = hash_of(model, scheme)
        publication = publisher.publish(model, 5)
    assert publication.hash == expected
    assert "pulsecast-ranks" not in {thread.name for thread in threading.enumerate()}
    return True


@pytest.mark.parametrize("scheme", [None, "FP8_BLOCK"])
def test_fsdp2_trains_while_it_is_read_and_a_write_on_one_rank_fails_all(tmp_path, scheme):
    assert all(on_ranks(2, tmp_path, train, tmp_path / "state", scheme))


def train_through_a_hold(rank, root):
    mesh = init_device_mesh("cpu", (2,))

    def publish(step):
        return publisher.publish(spread(weights_at(step, 99), mesh, [0]), step)

    def ask(*command):
        if rank == 0:
            commands.ask(root / "state", commands.Command(*command))
        dist.barrier()

    with ShardedPublisher(root / "state", listen=LOOPBACK) as publisher:
        publish(1).result()
        ask("hold", str(root / "whole/current"), 0)
        held = [publish(step) for step in (2, 3, 4)]
        assert publisher.status().step == 0
        ask("release")
        assert {(p.step, p.hash) for p in held} == {(4, version_hash(weights_at(4, 99)))}
        version = publish(5).result()
        assert version.hash == version_hash(weights_at(5, 99))
        assert version.patch_bytes < version.model_bytes / 20
        ask("hold", str(root / "whole/current"), 0)
        held = [publish(step) for step in (6, 7)]
    for publication in held:
        with pytest.raises(NodeError, match="never published"):
            publication.result(30)
    return True


def test_a_held_rollback_keeps_only_the_newest_version_waiting(tmp_path):
    whole(tmp_path / "whole", [weights_at(0)])
    assert all(on_ranks(2, tmp_path, train_through_a_hold, tmp_path))
