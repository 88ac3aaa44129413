"""However a model is sharded, the version is the one that a single process would publish."""

import contextlib

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from pulsecast.codec import hash_checkpoint, version_hash
from pulsecast.node import (
    BlockingPublisher,
    BlockingSubscriber,
    ShardedPublisher,
    Slice,
    read_status,
)
from pulsecast.node.publish import commands
from pulsecast.node.publish.sharded import handing
from tests.fleet import LOOPBACK, until
from tests.integrations.tiny import model_of
from tests.models import files_of
from tests.node.publish.sharded.ranks import on_ranks

SHAPES = {
    "two blocks": ((1501, 1703), torch.bfloat16),
    "uneven": ((389, 401), torch.float32),
    "cube": ((5, 130, 257), torch.bfloat16),
    "fewer rows than ranks": ((1, 3), torch.bfloat16),
    "wide": ((37, 1000), torch.int64),
    "bytes": ((513, 515), torch.uint8),
    "vector": ((70_001,), torch.float16),
    "empty": ((0, 4), torch.bfloat16),
}


def weights_at(step, dense_at=3):
    """About 1% changes at each step, and at one of them everything."""
    torch.manual_seed(step >= dense_at)
    weights = {n: (torch.rand(shape) * 99).to(dtype) for n, (shape, dtype) in SHAPES.items()}
    for _ in range(step):
        for tensor in weights.values():
            tensor += (torch.rand(tensor.shape) < 0.01).to(tensor.dtype)
    return weights | {"scalar": torch.tensor(float(step))}


def spread(weights, mesh, dims):
    def placements(tensor):
        return [
            Replicate() if d is None or not tensor.ndim else Shard(d % tensor.ndim) for d in dims
        ]

    return {
        name: distribute_tensor(tensor, mesh, placements(tensor), src_data_rank=None)
        for name, tensor in weights.items()
    }


def whole(folder, sources, **options):
    with BlockingPublisher(folder, listen=LOOPBACK, **options) as publisher:
        versions = [publisher.publish(source).result() for source in sources]
    return [(version.hash, version.patch_bytes) for version in versions]


def publish_steps(rank, state, shape, dims, steps, options):
    handing.BATCH_BYTES = 1 << 20  # so that it takes several
    mesh, found, sent = init_device_mesh("cpu", shape), [], []
    with ShardedPublisher(state, listen=LOOPBACK, **options) as publisher:
        for step in steps:
            version = publisher.publish(spread(weights_at(step), mesh, dims), step).result()
            found.append((version.hash, version.patch_bytes))
            sent.append(publisher._ranks.sent_bytes + publisher._owners.ranks.sent_bytes)
    return found, sent


@pytest.mark.parametrize(
    ("shape", "dims", "options"),
    [
        ((1,), [0], {}),
        ((3,), [0], {"store": "memory"}),
        ((3,), [-1], {}),
        ((2, 2), [0, 1], {"threads": 1}),
        ((2, 2), [None, 0], {"store": "memory"}),
    ],
    ids=["one rank", "rows", "columns", "both ways", "replicas"],
)
def test_hashes_and_patch_sizes_are_those_of_one_process(tmp_path, shape, dims, options):
    given = tmp_path / "sharded", shape, dims, range(5), options
    answers = on_ranks(torch.Size(shape).numel(), tmp_path, publish_steps, *given)
    expected = whole(tmp_path / "whole", map(weights_at, range(5)))
    assert [found for found, _ in answers] == [expected] * len(answers)
    model_bytes = sum(tensor.nbytes for tensor in weights_at(0).values())
    for step in (2, 4):
        assert sum(sent[step] - sent[step - 1] for _, sent in answers) < 0.05 * model_bytes
    if "store" not in options:
        assert hash_checkpoint(tmp_path / "sharded/current") == expected[-1][0]


def publish_and_die(rank, state):
    mesh = init_device_mesh("cpu", (2,))
    publisher = ShardedPublisher(state, listen=LOOPBACK, keep_patches=4).open()
    for step in range(8):
        publisher.publish(spread(weights_at(step, 99), mesh, [0]), step).result()
    until(lambda: (state / "current").readlink().name.startswith(("step_6", "step_7")))
    dist.barrier()


def test_a_run_that_resumes_with_other_ranks_goes_on_with_patches(tmp_path):
    state = tmp_path / "state"
    on_ranks(2, tmp_path, publish_and_die, state)
    (found, _), *_ = on_ranks(3, tmp_path, publish_steps, state, (3,), [1], [1, 2], {})
    sources = [weights_at(7, 99), weights_at(1), weights_at(2)]
    assert found == whole(tmp_path / "whole", sources)[1:]
    assert all(0 < size < 400_000 for _, size in found)


def trained(kind, step, shard):
    model = model_of("tied" if kind.endswith("lora") else kind, dtype=torch.float32)
    model._keep_in_fp32_modules_strict = ["post_attention_layernorm"]
    layers = model.model.layers
    if kind.endswith("lora"):
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    for weight in model.parameters():
        weight.data.view(-1)[::101] *= 1 + step / 50
    shard(model, layers)
    return model


def publish_modules(rank, state, kind, how):
    names = {"fsdp": ("dp",), "hsdp": ("copies", "dp"), "fsdp and tp": ("dp", "tp")}[how]
    mesh = init_device_mesh("cpu", (3,) if how == "fsdp" else (2, 2), mesh_dim_names=names)

    def shard(model, layers):
        for layer in layers if "tp" in names else ():
            plan = {"q_proj": ColwiseParallel(), "o_proj": RowwiseParallel()}
            parallelize_module(layer.self_attn, mesh["tp"], plan)
        for part in (*layers, model):
            fully_shard(part, mesh=mesh["dp"] if "tp" in names else mesh)

    options = {"dtype": "bfloat16", "merge_adapter": kind == "merged lora", "files": {"a": b"b"}}
    with ShardedPublisher(state, listen=LOOPBACK, **options) as publisher:
        return [publisher.publish(trained(kind, step, shard)).hash for step in range(3)]


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        ("tied", "fsdp"),
        ("tied", "fsdp and tp"),
        ("moe", "hsdp"),
        ("lora", "fsdp"),
        ("merged lora", "fsdp"),
    ],
)
def test_a_module_gives_the_folder_that_it_would_whole(tmp_path, kind, how):
    count = 3 if how == "fsdp" else 4
    answers = on_ranks(count, tmp_path, publish_modules, tmp_path / "sharded", kind, how)
    options = {"dtype": "bfloat16", "merge_adapter": kind == "merged lora", "files": {"a": b"b"}}
    models = (trained(kind, step, lambda *_: None) for step in range(3))
    expected = [name for name, _ in whole(tmp_path / "whole", models, **options)]
    assert answers == [expected] * count
    assert files_of(tmp_path / "sharded/current") == files_of(tmp_path / "whole/current")


def as_megatron_would(rank, state):
    """Two pipeline stages of two ranks, the last of which later gains a tensor."""
    stage, half = divmod(rank, 2)
    hashes = []
    with ShardedPublisher(state, listen=LOOPBACK) as publisher:
        for step in range(4):
            weights = weights_at(step, 99)
            big, cube = weights["two blocks"], weights["cube"]
            columns = [(0, 400), (800, 1200)] if half else [(400, 800), (1200, 1703)]
            mine = [
                {"two blocks": [Slice(big[:, a:b], (0, a), big.shape) for a, b in columns]},
                {"cube": Slice(cube[3:] if half else cube[:3], (3 * half, 0, 0), cube.shape)},
            ][stage] | {"scalar": weights["scalar"]}
            mine |= {"vector": weights["vector"].numpy()} if rank == 3 and step > 1 else {}
            version = publisher.publish(mine).result()
            hashes.append((version.step, version.hash, 0 < version.patch_bytes < 300_000))
    return hashes


def test_plain_slices_stages_and_a_layout_that_changes(tmp_path):
    answers = on_ranks(4, tmp_path, as_megatron_would, tmp_path / "state")
    for step, found in enumerate(answers[2]):
        names = ["two blocks", "cube", "scalar", *["vector"] * (step > 1)]
        weights = weights_at(step, 99)
        assert found == (step, version_hash({name: weights[name] for name in names}), step > 0)


def in_a_group_of_some(rank, state):
    group, model = dist.new_group([1, 2]), model_of("tied")
    mesh = torch.distributed.DeviceMesh("cpu", [1, 2])
    if rank:
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)
        with ShardedPublisher(state, group, listen=LOOPBACK) as publisher:
            return publisher.publish(model.state_dict()).hash
    return None


def test_a_state_dict_with_ties_on_a_group_of_some_ranks(tmp_path):
    expected = version_hash(model_of("tied").state_dict())
    assert on_ranks(3, tmp_path, in_a_group_of_some, tmp_path / "s") == [None, expected, expected]


def serve_while_busy(rank, state, store):
    mesh, hashes = init_device_mesh("cpu", (3,)), []
    with (
        ShardedPublisher(state, listen=LOOPBACK, store=store, codec="fast") as publisher,
        contextlib.ExitStack() as workers,
    ):
        for step in range(6):
            version = publisher.publish(spread(weights_at(step, 99), mesh, [1]), step)
            if step == 2 and rank == 2:
                version.result()
                joiner = BlockingSubscriber(publisher.invite, listen=LOOPBACK, name="late")
                workers.enter_context(joiner)
            if step >= 2 and rank == 2:  # while the others wait in the trainer's own collective
                update = joiner.wait(hash=version.hash, timeout=60)
                hashes.append(version_hash(update.weights()))
                update.mark_served()
            dist.all_reduce(torch.ones(1))
            assert step < 2 or publisher.wait_for(version, workers=1, timeout=60) == ["late"]
        assert publisher.status().step == 5
        assert rank != 2 or joiner.status().patches_applied == 3
    return hashes


@pytest.mark.parametrize("store", ["disk", "memory"])
def test_a_late_joiner_is_served_while_the_trainer_is_in_a_collective(tmp_path, store):
    *_, hashes = on_ranks(3, tmp_path, serve_while_busy, tmp_path / "state", store)
    assert hashes == [version_hash(weights_at(step, 99)) for step in range(2, 6)]


def mirror_and_hold(rank, root):
    mesh = init_device_mesh("cpu", (2,))
    publisher = ShardedPublisher(root / "state", listen=LOOPBACK, mirror=root / "mirror").open()
    for step in (0, 1):
        publisher.publish(spread(weights_at(step), mesh, [0]), step).result()
    if rank == 0:
        until(lambda: publisher._node.status().mirror.step == 1)
        commands.ask(root / "state", commands.Command("hold", str(root / "whole/current"), 7))
    dist.barrier()
    publisher.publish(spread(weights_at(2), mesh, [0]), 2)
    publisher.close()  # which does not wait for a release


def test_shards_are_mirrored_and_a_held_rollback_lets_the_trainer_end(tmp_path):
    whole(tmp_path / "whole", [weights_at(0)])
    on_ranks(2, tmp_path, mirror_and_hold, tmp_path)
    trusted = {"publisher": read_status(tmp_path / "state").peer_id, "mirror": tmp_path / "mirror"}
    for step, made_at in ((1, 1), (7, 0)):
        with BlockingSubscriber(listen=LOOPBACK, pin=step, **trusted) as worker:
            assert worker.wait(timeout=30).hash == version_hash(weights_at(made_at))
