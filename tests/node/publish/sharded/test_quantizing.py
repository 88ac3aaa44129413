"""Shards are quantised where they lie, to the bytes of the whole model in one process."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.debug import CommDebugMode

from pulsecast.codec import CheckpointError, version_hash
from pulsecast.node import ShardedPublisher, Slice
from tests.fleet import LOOPBACK, free_port, run
from tests.node.publish.quantizing import SCHEMES, by_the_library, model_at, saved_tensors
from tests.node.publish.sharded.ranks import on_ranks
from tests.node.publish.sharded.test_versions import spread
from tests.node.publish.test_quantizing import OWN

ALL = (*SCHEMES, "W8A8", "MXFP4A16", OWN)
EXAMPLE, GLOO = Path(__file__).parents[4] / "examples/fsdp_moe_fp8.py", {"GLOO_SOCKET_IFNAME": "lo"}


def tensors_at(step):
    ragged = torch.randn(201, 384, generator=torch.Generator().manual_seed(0)).bfloat16()
    return saved_tensors(model_at(step)) | {"extra.out_proj.weight": ragged}


def in_narrow_strips(tensors, rank, count):
    """Each is narrower than a packed word, so that a word lies on several ranks."""
    name, whole = "extra.out_proj.weight", tensors["extra.out_proj.weight"]
    starts = range(3 * rank, whole.shape[1], 3 * count)
    return {name: [Slice(whole[:, at : at + 3], (0, at), whole.shape) for at in starts]}


def publish_each_scheme(rank, root, shape, dims):
    mesh, found, steps = init_device_mesh("cpu", shape), [], [tensors_at(0), tensors_at(1)]
    if dims == [-1]:
        steps = [spread(each, mesh, dims) | in_narrow_strips(each, rank, 3) for each in steps]
    else:
        steps = [spread(each, mesh, dims) for each in steps]
    for number, scheme in enumerate(ALL):
        with ShardedPublisher(root / str(number), listen=LOOPBACK, quantize=scheme) as publisher:
            found.append([publisher.publish(each).hash for each in steps])
    return found


@pytest.mark.parametrize(
    ("shape", "dims"),
    [((3,), [0]), ((3,), [-1]), ((2, 2), [0, 1]), ((2, 2), [None, 0])],
    ids=["rows", "columns", "both ways", "replicas"],
)
def test_blocks_and_words_that_span_ranks_give_the_librarys_bytes(tmp_path, shape, dims):
    answers = on_ranks(
        torch.Size(shape).numel(), tmp_path, publish_each_scheme, tmp_path, shape, dims
    )
    expected = [[version_hash(by_the_library(tensors_at(n), s)) for n in (0, 1)] for s in ALL]
    assert answers == [expected] * len(answers)


def sharded(model):
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for layer in (each for each in model.modules() if "DecoderLayer" in type(each).__name__):
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def publish_experts(rank, state, scheme):
    models, sent = [sharded(model_at(step, "moe", torch.float32)) for step in (0, 1)], []
    options = {"dtype": "bfloat16", "quantize": scheme, "listen": LOOPBACK}
    with ShardedPublisher(state, **options) as publisher, CommDebugMode() as collectives:
        for model in models:
            version = publisher.publish(model).result()
            sent.append(publisher._ranks.sent_bytes)
    return version, sent[1] - sent[0], collectives.get_total_counts()


@pytest.mark.parametrize(("count", "scheme"), [(3, "FP8_BLOCK"), (2, "NVFP4A16")])
def test_fused_experts_are_published_apart_with_no_gather(tmp_path, count, scheme):
    answers = on_ranks(count, tmp_path, publish_experts, tmp_path / "state", scheme)
    versions, sent, gathers = zip(*answers, strict=True)
    expected = version_hash(by_the_library(saved_tensors(model_at(1, "moe")), scheme))
    assert {version.hash for version in versions} == {expected}
    assert not any(gathers) and sum(sent) < versions[0].model_bytes / 4


def adapted():
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return get_peft_model(model_at(dtype=torch.float32), config)


def publish_merged(rank, state):
    options = {"dtype": "bfloat16", "quantize": "NVFP4A16", "merge_adapter": True}
    with ShardedPublisher(state, listen=LOOPBACK, **options) as publisher:
        return publisher.publish(sharded(adapted())).hash


def test_merged_weights_share_a_scale_with_siblings_that_stay_in_shards(tmp_path):
    merged = saved_tensors(adapted().merge_and_unload().bfloat16())
    expected = version_hash(by_the_library(merged, "NVFP4A16"))
    assert on_ranks(2, tmp_path, publish_merged, tmp_path / "state") == [expected] * 2


def publish_faults(rank, state):
    mesh, broken, name = (
        init_device_mesh("cpu", (3,)),
        tensors_at(1),
        "model.layers.0.self_attn.k_proj",
    )
    broken[f"{name}.weight"][-1, 5] = torch.nan
    with ShardedPublisher(state, listen=LOOPBACK, quantize="NVFP4A16") as publisher:
        publisher.publish(spread(tensors_at(0), mesh, [0]))
        with pytest.raises(CheckpointError, match=f"'{name}.weight' holds a NaN"):
            publisher.publish(spread(broken, mesh, [0]))
        with pytest.raises(CheckpointError, match=r"'odd.weight' .* no multiple of 16"):
            odd = {"odd.weight": torch.ones(4, 24)} if rank == 1 else {}
            publisher.publish(spread(tensors_at(0), mesh, [0]) | odd)
        with pytest.raises(CheckpointError, match=r"the ranks disagree on tensor 'copy\.weight"):
            copies = {"copy.weight": torch.full((4, 32), float(rank))}
            publisher.publish(spread(tensors_at(0), mesh, [0]) | copies)
        return publisher.publish(spread(tensors_at(1), mesh, [0])).hash


def test_one_ranks_fault_is_named_on_all_and_the_next_version_is_right(tmp_path):
    expected = version_hash(by_the_library(tensors_at(1), "NVFP4A16"))
    assert on_ranks(3, tmp_path, publish_faults, tmp_path / "state") == [expected] * 3


def test_the_example_gives_each_worker_half_of_the_experts():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    command += ["--master-addr", "127.0.0.1", "--master-port", free_port(), EXAMPLE]
    done = run("--steps", 3, command=[*map(str, command)], timeout=200, env=os.environ | GLOO)
    assert done.returncode == 0, done.stderr[-3000:]
    text = done.stdout.replace(",", "")
    name, patch, model = re.search(r"step 3 (\w+): a patch of (\d+) .* of (\d+)", text).groups()
    held = re.findall(rf"worker \d holds (\d+) bytes of step 3 {name}", text)
    assert len(held) == 2 and 0 < int(patch) < int(model) / 20
    assert all(0.5 < int(size) / int(model) < 0.65 for size in held)
