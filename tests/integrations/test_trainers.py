"""Modules are published as `save_pretrained` would write them."""

import json
import os
import subprocess
import sys

import datasets
import peft
import pytest
import torch
import transformers
import trl

from pulsecast.codec import hash_checkpoint, version_hash
from pulsecast.integrations.fp8 import scaled_fp8
from pulsecast.integrations.trainer import PulsecastCallback
from pulsecast.node import BlockingPublisher, BlockingSubscriber, NodeError
from tests.fleet import LOOPBACK, published, run
from tests.integrations.tiny import model_of, same, tokenizer_of


@pytest.mark.parametrize("kind", ["tied", "moe"])
def test_module_folder_and_cast_folder_give_one_hash_and_current_loads(tmp_path, kind):
    model = model_of(kind, dtype=torch.float32)
    model.save_pretrained(tmp_path / "fp32", max_shard_size="400KB")
    model_of(kind).save_pretrained(tmp_path / "bf16")
    sources = {"module": torch.compile(model), "folder": tmp_path / "fp32"}
    for name, source in sources.items():
        current = published(tmp_path / name, source, dtype=torch.bfloat16)
        assert hash_checkpoint(current) == hash_checkpoint(tmp_path / "bf16")
        loaded = transformers.AutoModelForCausalLM.from_pretrained(current)
        assert loaded.dtype == torch.bfloat16
        assert same(loaded, model)


def test_two_fsdp2_ranks_give_the_same_hashes(tmp_path):
    command = [sys.executable, "-m", "tests.integrations.fsdp_rank"]
    options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "stdout": subprocess.PIPE}
    ranks = [subprocess.Popen([*command, str(rank), tmp_path], **options) for rank in (0, 1)]
    try:
        outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for kind, found in zip(("tied", "moe"), outputs[0].decode().split(), strict=True):
        model_of(kind).save_pretrained(tmp_path / "saved")
        assert found == hash_checkpoint(tmp_path / "saved")


def test_ddp_is_seen_through(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/s", rank=0, world_size=1)
    try:
        model = torch.nn.Linear(4, 4)
        current = published(tmp_path / "p", torch.nn.parallel.DistributedDataParallel(model))
    finally:
        torch.distributed.destroy_process_group()
    assert hash_checkpoint(current) == version_hash(model.state_dict())


def test_peft_publishes_its_adapter_or_merged_weights(tmp_path):
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model_of("tied", dtype=torch.float32), lora)
    model.save_pretrained(tmp_path / "saved")
    adapter = published(tmp_path / "adapter", model)
    assert hash_checkpoint(adapter) == hash_checkpoint(tmp_path / "saved")
    assert same(
        peft.PeftModel.from_pretrained(model_of("tied", dtype=torch.float32), adapter), model
    )
    merged = published(tmp_path / "merged", model, merge_adapter=True)
    assert same(transformers.AutoModelForCausalLM.from_pretrained(merged), model.merge_and_unload())


def test_an_adapters_config_is_the_same_in_every_process(tmp_path):
    targets = ["down_proj", "gate_proj", "k_proj", "o_proj", "q_proj", "up_proj", "v_proj"]
    model = peft.get_peft_model(model_of("tied"), peft.LoraConfig(target_modules=targets))
    config = (published(tmp_path, model) / "adapter_config.json").read_text()
    assert json.loads(config)["target_modules"] == targets


def test_casting_keeps_integers_and_fp32_only_tensors_and_refuses_bare_fp8(tmp_path):
    model = model_of("tied", dtype=torch.float32)
    model._keep_in_fp32_modules_strict = ["norm"]
    model.register_buffer("counts", torch.arange(3))
    with (
        BlockingPublisher(
            tmp_path, listen=LOOPBACK, dtype="bf16", transform=scaled_fp8
        ) as publisher,
        BlockingSubscriber(publisher.invite, listen=LOOPBACK) as subscriber,
    ):
        publisher.publish(model)
        weights = subscriber.wait(timeout=30).weights()
    name = "model.layers.0.mlp.up_proj.weight"
    wanted = {"counts": "int64", "model.norm.weight": "float32", name: "float8_e4m3fn"}
    wanted |= {"model.embed_tokens.weight": "bfloat16", f"{name}_scale": "float32"}
    assert {n: weights[n].dtype.name for n in wanted} == wanted
    restored = torch.from_numpy(weights[name].astype("f4") * weights[f"{name}_scale"])
    torch.testing.assert_close(restored, model.state_dict()[name], rtol=0.07, atol=1e-5)
    with pytest.raises(NodeError, match="scales"):
        BlockingPublisher(tmp_path, dtype=torch.float8_e4m3fn)


def test_trls_grpo_trainer_keeps_sidecars_current_by_callback_and_by_its_output_folder(fleet):
    invite = run("init", "--dir", fleet.root / "trainer", "--listen", LOOPBACK).stdout
    sidecar = fleet.worker("sidecar", invite)
    watcher = fleet.publisher("--dtype", "bfloat16")
    trainer = trl.GRPOTrainer(
        model_of("tied", dtype=torch.float32),
        lambda completions, **_: [float(len(text)) for text in completions],
        trl.GRPOConfig(
            str(fleet.run_dir),
            use_cpu=True,
            bf16=False,
            max_steps=3,
            learning_rate=1e-4,
            num_generations=4,
            per_device_train_batch_size=4,
            max_completion_length=6,
            save_steps=1,
            save_total_limit=1,
            report_to="none",
        ),
        datasets.Dataset.from_dict({"prompt": ["w5 w6"] * 8}),
        processing_class=tokenizer_of(),
        callbacks=[PulsecastCallback(fleet.root / "trainer", wait_for=1, timeout=60)],
    )
    trainer.train()
    assert not same(model_of("tied"), trainer.model)
    for node in (sidecar, watcher):
        node.reaches(3)
        current = node.state / "current"
        assert same(transformers.AutoModelForCausalLM.from_pretrained(current), trainer.model)
        assert transformers.AutoTokenizer.from_pretrained(current)("w7").input_ids == [7]
        assert json.loads((current / "config.json").read_text())["dtype"] == "bfloat16"
        assert not [*current.glob("*.pt*"), *current.glob("*.bin")]
