"""slime's own disk updater and train group, over a real Megatron model on two gloo ranks.

It runs where slime's source is on the path, with Megatron-Bridge and Ray. A CPU stands in for the
accelerator, and transformers for SGLang.
"""

import importlib.util
import json
import os
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pulsecast.codec import hash_checkpoint, version_hash
from tests.fleet import LOOPBACK, run
from tests.integrations.tiny import SIZES, model_of, nudge
from tests.node.publish.quantizing import DEEPSEEK, quantized, saved_tensors
from tests.node.publish.sharded.ranks import on_ranks

HOOKS = "pulsecast.integrations.slime"

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("slime"), reason="no slime")


def use_the_cpu():
    from slime.utils import accelerator

    methods = dict.fromkeys(accelerator.Accelerator.__abstractmethods__, lambda *_: None)
    methods |= {"is_available": lambda _: True, "current_device": lambda _: "cpu"}
    accelerator.set_accelerator(type("Cpu", (accelerator.Accelerator,), methods)())
    sys.modules["slime.backends.megatron_utils.sglang"] = mock.MagicMock()


def megatron_model():
    from megatron.core import mpu
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    mpu.initialize_model_parallel(tensor_model_parallel_size=2)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=128,
        ffn_hidden_size=128,
        num_attention_heads=4,
        num_query_groups=2,
        tensor_model_parallel_size=2,
        gated_linear_unit=True,
        add_bias_linear=False,
        normalization="RMSNorm",
        use_cpu_initialization=True,
    )
    torch.manual_seed(0)
    spec = get_gpt_layer_local_spec(normalization="RMSNorm")
    model = GPTModel(config, spec, SIZES["vocab_size"], 64, position_embedding_type="none")
    for layer in model.decoder.layers:  # slime knows this norm by Transformer Engine's name
        layer.self_attention.linear_qkv.layer_norm_weight = layer.input_layernorm.weight
        del layer.input_layernorm
    wrapped = torch.nn.ModuleDict({"module": model.bfloat16()})
    wrapped.config = config
    return wrapped


def remotely(**methods):
    """A stand-in for a Ray actor's handle."""
    remote = {name: types.SimpleNamespace(remote=method) for name, method in methods.items()}
    return mock.MagicMock(**remote)


def bridged_model(root):
    from tests.frameworks.megatron_models import megatron_model

    bridge, chunks = megatron_model(root / "plain", tensor=2)
    return bridge, chunks[0]


def train(rank, root, in_shards, scheme):
    config = json.loads((root / "base/config.json").read_text()).get("quantization_config")
    os.environ["PULSECAST_QUANTIZE"] = scheme if scheme and not config else ""
    os.environ.update(PULSECAST_DIR=str(root / "trainer"), PULSECAST_WAIT_FOR="1")
    use_the_cpu()
    from slime.backends.megatron_utils.update_weight.update_weight_from_disk import (
        UpdateWeightFromDisk,
    )
    from slime.ray import actor_group
    from slime.utils.distributed_utils import init_gloo_group
    from slime.utils.misc import load_function

    init_gloo_group()
    args = types.SimpleNamespace(
        **SIZES,
        **dict.fromkeys(["num_experts", "kv_channels", "q_lora_rank", "ci_test", "release_train"]),
        **dict.fromkeys(["offload_rollout", "update_weight_local_checkpoint_dir"]),
        num_query_groups=2,
        hf_checkpoint=str(root / "base"),
        actor_num_gpus_per_node=2,
        update_weight_buffer_size=400_000,
        update_weight_mode="full",
        update_weight_transport="disk",
        update_weight_disk_dir=str(root / "sync"),
        update_weight_disk_keep_files=False,
        custom_update_weight_post_write_path=None if in_shards else f"{HOOKS}.publish",
    )
    if in_shards:
        load_function(f"{HOOKS}.publish_shards")(args)
    bridge, model = bridged_model(root) if in_shards else (None, megatron_model())
    loaded, plain = [], {}
    updater = UpdateWeightFromDisk(
        args, [model], dict, model_name="llama", quantization_config=config
    )

    def load(model_path, weight_version):
        theirs = root / "engine" / os.path.relpath(model_path, root)
        if in_shards:
            assert not any(Path(model_path).iterdir())
        for file in Path(model_path).glob("*.safetensors"):
            plain.update(load_file(file))
        # compressed-tensors, even under `from_pretrained`, would wait here for the other rank.
        save_file(plain, root / f"whole{weight_version}")
        assert torch.equal(plain["model.norm.weight"], model.module.decoder.final_layernorm.weight)
        found = json.loads((theirs / "config.json").read_text()).get("quantization_config")
        assert found == config if config else bool(found) == bool(scheme)
        loaded.append((weight_version, hash_checkpoint(theirs)))

    group = actor_group.RayTrainGroup(args, 1, 2, None)
    group._actor_handlers = [remotely(update_weights=updater.update_weights)]
    engines = [remotely(update_weights_from_disk=load)]
    group._rollout_manager = remotely(get_updatable_engines_and_lock=lambda: (engines, None))
    with mock.patch.object(actor_group.ray, "get", lambda result: result):
        for step in range(3):
            torch.manual_seed(step)  # copies of a weight must stay equal
            nudge(model)
            if bridge:
                pairs = bridge.export_hf_weights([model], show_progress=False)
                plain.update((name, tensor.clone()) for name, tensor in pairs)
            (updater if rank else group).update_weights()
    return loaded


@pytest.mark.parametrize(
    ("in_shards", "scheme"),
    [(False, None), (False, "W4A16"), (True, None), (True, "FP8_BLOCK"), (True, DEEPSEEK)],
    ids=["folders", "quantised folders", "shards", "quantised shards", "a quantised base"],
)
def test_each_version_is_on_the_engines_host_when_slime_reloads(fleet, in_shards, scheme):
    config = model_of("tied").config
    config.tie_word_embeddings = False
    base = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    for name in ("plain", "base"):
        base.save_pretrained(fleet.root / name)
    if scheme == DEEPSEEK:
        save_file(quantized(saved_tensors(base), scheme), fleet.root / "base/model.safetensors")
        base.config.quantization_config = scheme
        base.config.save_pretrained(fleet.root / "base")
    invite = run("init", "--dir", fleet.root / "trainer", "--listen", LOOPBACK).stdout
    (sync := fleet.root / "engine/sync").mkdir(parents=True)
    link = f'ln -sfn "$PULSECAST_FOLDER" {sync}/weight_v$(printf %06d $PULSECAST_STEP)'
    node = fleet.worker("node", invite, "--on-update", link)
    loaded = on_ranks(2, fleet.root, train, fleet.root, in_shards, scheme)[0]
    versions, hashes = zip(*loaded, strict=True)
    assert versions == ("1", "2", "3")
    assert len(set(hashes)) == 3
    for version, found in loaded:
        whole = load_file(fleet.root / f"whole{version}")
        assert found == version_hash(quantized(whole, scheme) if scheme else whole)
    assert node.status.patches_applied == 2
    served, news = transformers.AutoModelForCausalLM.from_pretrained(
        sync / "weight_v000003", output_loading_info=True
    )
    assert not any(news.values()) and served.dtype == torch.bfloat16
