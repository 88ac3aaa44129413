"""Megatron models on gloo ranks, against Megatron-Bridge's own export."""

import contextlib
import importlib.util
import json
import multiprocessing
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

if not importlib.util.find_spec("megatron"):
    pytest.skip("no Megatron", allow_module_level=True)

from pulsecast.codec import version_hash
from pulsecast.node import BlockingPublisher, NodeError, ShardedPublisher
from tests.fleet import LOOPBACK
from tests.frameworks.megatron_models import VOCABULARY, hugging_face_model, megatron_model
from tests.node.publish.quantizing import by_the_library, saved_tensors
from tests.node.publish.sharded.ranks import on_ranks

multiprocessing.set_forkserver_preload([__name__])  # which takes each rank half a minute


def exported(bridge, model):
    return {name: t.clone() for name, t in bridge.export_hf_weights(model, show_progress=False)}


def step(model):
    """Copies of a weight stay equal, since each value's change depends on that value alone."""
    for weight in (weight for chunk in model for weight in chunk.parameters()):
        bits = weight.data.view(torch.int16)
        bits += (bits % 997 < 10) & (bits % 128 < 127)


@contextlib.contextmanager
def without_collectives():
    """pulsecast's own groups do not go through these functions, and Megatron's all do."""
    with contextlib.ExitStack() as stack:
        for name in ("all_gather", "all_gather_object", "all_gather_into_tensor", "broadcast"):
            stack.enter_context(mock.patch.object(dist, name, side_effect=AssertionError(name)))
        yield


def publish(rank, root, parallel, scheme):
    bridge, model = megatron_model(root / "base", **parallel)
    optimizer = torch.optim.SGD([p for chunk in model for p in chunk.parameters()], lr=0)
    options = {"bridge": bridge, "quantize": scheme, "optimizer": optimizer, "listen": LOOPBACK}
    found = []
    with ShardedPublisher(root / "state", **options) as publisher:
        for number in range(3):
            with without_collectives() if number else contextlib.nullcontext():
                version = publisher.publish(model if len(model) > 1 else model[0]).result()
            theirs = exported(bridge, model)
            assert (
                len(theirs["model.embed_tokens.weight"]) == VOCABULARY < model[0].module.vocab_size
            )
            assert version.hash == version_hash(
                by_the_library(theirs, scheme) if scheme else theirs
            )
            assert version.patch_bytes < version.model_bytes / 10
            found.append(version.hash)
            step(model)
    return found


@pytest.mark.parametrize(
    ("kind", "count", "parallel", "scheme"),
    [
        ("dense", 4, {"tensor": 2, "pipeline": 2, "chunks": 2}, None),
        ("tied", 4, {"tensor": 2, "pipeline": 2}, None),
        ("dense", 4, {"tensor": 4}, "FP8_BLOCK"),
        ("moe", 4, {"tensor": 2, "expert": 2}, None),
        ("moe", 4, {"tensor": 2, "pipeline": 2, "expert": 2, "expert_tensor": 1}, "NVFP4A16"),
    ],
    ids=str,
)
def test_the_version_is_bridges_export_bit_for_bit(tmp_path, kind, count, parallel, scheme):
    (base := hugging_face_model(kind)).save_pretrained(tmp_path / "base")
    answers = on_ranks(count, tmp_path, publish, tmp_path, parallel, scheme)
    tensors = saved_tensors(base)
    assert answers[0][0] == version_hash(by_the_library(tensors, scheme) if scheme else tensors)
    assert len(set(answers[0])) == 3 and answers == answers[:1] * count
    if not scheme:
        _, news = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "state/current", output_loading_info=True
        )
        assert not any(news.values())


def publish_computed(rank, root):
    """As for a model whose checkpoint keeps one matrix in other units than Megatron does."""
    bridge, model = megatron_model(root / "base", tensor=2, pipeline=2)

    def in_other_units(self, task, converted, _):
        return {n: t * 2 if "layers.3.mlp.down" in n else t for n, t in converted.items()}

    type(bridge._model_bridge).maybe_modify_converted_hf_weight = in_other_units
    config = {"config.json": (root / "base/config.json").read_bytes()}
    with ShardedPublisher(root / "state", listen=LOOPBACK, files=config) as publisher:
        for _ in range(2):
            assert publisher.publish(model).hash == version_hash(exported(bridge, model))
            step(model)
        weight = next(model[0].parameters())
        weight.untyped_storage().resize_(0 if rank == 3 else weight.nbytes)
        with pytest.raises(NodeError, match="has been offloaded"):
            publisher.publish(model)
    return True


def test_a_converter_that_computes_is_run_for_real(tmp_path):
    hugging_face_model("dense").save_pretrained(tmp_path / "base")
    assert all(on_ranks(4, tmp_path, publish_computed, tmp_path))


def publish_unnamed(rank, root):
    _, model = megatron_model(root / "base", tensor=2)
    with BlockingPublisher(root / f"whole{rank}", listen=LOOPBACK) as whole:
        for source in (model, model[0]):
            with pytest.raises(NodeError, match="ShardedPublisher"):
                whole.publish(source)
    with ShardedPublisher(root / "state", listen=LOOPBACK) as publisher:
        found = publisher.publish(model).hash  # Bridge has noted its folder in the config
    model[0].config.hf_model_id = None
    with (
        ShardedPublisher(root / "state", listen=LOOPBACK) as publisher,
        pytest.raises(NodeError, match="bridge="),
    ):
        publisher.publish(model)
    return found


def test_a_model_that_bridge_made_needs_no_bridge(tmp_path):
    (base := hugging_face_model("tied")).save_pretrained(tmp_path / "base")
    assert set(on_ranks(2, tmp_path, publish_unnamed, tmp_path)) == {
        version_hash(saved_tensors(base))
    }
    assert json.loads((tmp_path / "state/current/config.json").read_text())["vocab_size"] == 301
