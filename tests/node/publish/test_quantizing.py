"""A quantised version is what compressed-tensors gives, and loads as it is."""

import json

import pytest
import torch
import transformers
from compressed_tensors.utils.match import match_name
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from pulsecast.codec import CheckpointError, hash_checkpoint, version_hash
from pulsecast.node import BlockingPublisher, Budget, NodeError
from pulsecast.node.publish import commands
from tests.fleet import LOOPBACK, until
from tests.node.publish.quantizing import (
    SCHEMES,
    bits,
    by_the_library,
    model_at,
    published,
    saved_tensors,
)

TOKENS = torch.arange(40).view(2, 20)
PER_TENSOR = {"num_bits": 8, "type": "float", "strategy": "tensor"}
OWN = {"config_groups": {"own": {"targets": [r"re:.*proj$|\d+$"], "weights": PER_TENSOR}}}


def publish(state, *sources, **options):
    with BlockingPublisher(state, listen=LOOPBACK, **options) as publisher:
        return [publisher.publish(source).result() for source in sources]


def error_of(folder, model):
    """Of its logits, beside their own size."""
    loaded, news = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(news.values()), news
    with torch.no_grad():
        theirs, ours = loaded(TOKENS).logits.float(), model(TOKENS).logits.float()
    return float((theirs - ours).norm() / ours.norm())


@pytest.mark.parametrize("kind", ["tied", "moe"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_module_becomes_the_librarys_checkpoint(tmp_path, scheme, kind):
    models = [model_at(step, kind, torch.float32) for step in (0, 1)]
    _, version = publish(tmp_path, *models, quantize=scheme, dtype="bfloat16")
    served = models[1].bfloat16()
    assert bits(published(tmp_path)[0]) == bits(by_the_library(saved_tensors(served), scheme))
    assert 0 < version.patch_bytes < version.model_bytes / 10
    if kind == "tied":
        assert 0 < error_of(tmp_path / "current", served) < (0.1 if "FP8" in scheme else 0.3)


@pytest.mark.parametrize("scheme", [*SCHEMES, "W8A8", "W8A16", "MXFP4A16", "MXFP8", OWN], ids=str)
def test_files_and_refilled_buckets_give_the_same_version(tmp_path, scheme):
    torch.manual_seed(0)
    tensors = saved_tensors(
        model_at()
    ) | {  # over several blocks, with ragged cells and one of zeros
        "extra.out_proj.weight": torch.randn(4201, 2176)
        .bfloat16()
        .index_fill(0, torch.arange(128), 0)
    }
    (tmp_path / "step").mkdir()
    save_file(tensors, tmp_path / "step/model.safetensors")
    (tmp_path / "step/STABLE").touch()
    expected, bucket = version_hash(by_the_library(tensors, scheme)), torch.empty(10**7).bfloat16()
    with BlockingPublisher(tmp_path / "state", listen=LOOPBACK, quantize=scheme) as publisher:
        assert publisher.publish(tmp_path / "step").hash == expected
        with publisher.begin() as handover:
            for name, tensor in sorted(tensors.items()):
                handover.add([(name, bucket[: tensor.numel()].view_as(tensor).copy_(tensor))])
        assert handover.publication.hash == expected


def test_the_command_quantises_a_run_and_can_roll_it_back(fleet):
    models = [model_at(step, dtype=torch.float32) for step in (0, 1)]
    hashes = [version_hash(by_the_library(saved_tensors(model_at(s)), "W4A16")) for s in (0, 1)]
    node = fleet.publisher("--dtype", "bfloat16", "--quantize", "W4A16")
    for step, model in enumerate(models):
        model.save_pretrained(fleet.run_dir / f"step_{step}")
        until(lambda step=step: node.status.hash == hashes[step], 90)
    commands.ask(node.state, commands.Command("publish"))
    commands.ask(node.state, commands.Command("export", step=0))
    assert hash_checkpoint(node.state / "current") == hashes[0]


def test_a_given_checkpoints_scheme_and_skipped_layers_are_matched(tmp_path):
    model, kept = model_at(kind="moe"), ["*.layers.0.self_attn.*"]
    publish(tmp_path / "first", model, quantize="W4A16", keep_unquantized=kept)
    tensors, config = published(tmp_path / "first")
    assert tensors["model.layers.0.self_attn.q_proj.weight"].dtype == torch.bfloat16
    assert "model.layers.1.self_attn.q_proj.weight_packed" in tensors
    assert error_of(tmp_path / "first/current", model) < 0.3
    for number, given in enumerate(["current", "current/config.json"]):
        publish(tmp_path / str(number), model, quantize=tmp_path / "first" / given)
        found, theirs = published(tmp_path / str(number))
        assert bits(found) == bits(tensors) and theirs == config


@pytest.mark.parametrize(
    ("scale_dtype", "more"),
    [(torch.float32, {}), (torch.bfloat16, {}), (torch.float32, {"scale_fmt": "ue8m0"})],
    ids=["DeepSeek-V3", "Qwen3", "DeepSeek-V3.1"],
)
def test_deepseeks_form_is_matched_though_its_config_lists_no_layers(tmp_path, scale_dtype, more):
    def in_that_form(model):
        found = saved_tensors(model)
        for name in [n for n in found if n.endswith("proj.weight")]:
            rows, columns = found[name].shape
            blocks = found[name].float().view(rows // 128, 128, columns // 128, 128)
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            scales = (scales.log2().ceil().exp2() if more else scales).to(scale_dtype)
            codes = (blocks / scales.float()).clamp(-448, 448).to(torch.float8_e4m3fn)
            found |= {name: codes.view(rows, columns), f"{name}_scale_inv": scales[:, 0, :, 0]}
        return found

    form = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"} | more
    form["weight_block_size"] = [128, 128]
    base, model = model_at(0, "moe"), model_at(1, "moe")
    base.config.quantization_config = form
    base.config.save_pretrained(tmp_path / "base")
    save_file(in_that_form(base), tmp_path / "base/model.safetensors")
    publish(tmp_path / "state", model, quantize=tmp_path / "base")
    tensors, config = published(tmp_path / "state")
    assert bits(tensors) == bits(in_that_form(model)) and config["quantization_config"] == form
    assert error_of(tmp_path / "state/current", model) < 0.1


@pytest.mark.parametrize("scheme", ["FP8_BLOCK", "NVFP4A16"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_weight_that_is_not_finite_is_named_and_nothing_is_lost(tmp_path, scheme, value):
    model, broken = model_at(), model_at(1)
    broken.model.layers[1].self_attn.k_proj.weight.data[100, 200] = value
    broken.save_pretrained(tmp_path / "broken")
    named = r"'model.layers.1.self_attn.k_proj.weight' holds a NaN"
    with BlockingPublisher(tmp_path / "state", listen=LOOPBACK, quantize=scheme) as publisher:
        first = publisher.publish(model).result()
        with pytest.raises(CheckpointError, match=named):
            publisher.publish(broken)
        with pytest.raises(CheckpointError, match=named):
            publisher.publish(tmp_path / "broken").result()
        with pytest.raises(CheckpointError, match=named):  # as any failure in the background is
            publisher.publish(model)
        assert publisher.publish(model).hash == first.hash


def test_what_cannot_be_quantised_is_refused_by_name(tmp_path):
    fine = {"a.weight": torch.ones(8, 128)}
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=128, n_head=2))
    partial = saved_tensors(model_at())
    del partial["model.layers.1.mlp.up_proj.weight"]
    model_at().save_pretrained(tmp_path / "partial")
    save_file(partial, tmp_path / "partial/model.safetensors")
    publish(tmp_path / "fp8", model_at(), quantize="FP8_DYNAMIC")
    cases = [
        (
            fine | {"b.weight": torch.ones(8, 576)},
            "'b.weight' .* 576 columns are no multiple of 128",
        ),
        (fine | {"b.weight": torch.ones(8, 128, dtype=torch.int8)}, "'b.weight' .* it is I8"),
        (fine | {"mlp.experts.down_proj": torch.ones(2, 8, 128)}, "down_proj' .* in one tensor"),
        (gpt2, "nothing to quantise"),
        (get_peft_model(model_at(), LoraConfig(r=128)), "merge_adapter=True"),
        (tmp_path / "partial", "lacks tensors .*layers.1.mlp.up_proj.weight"),
        (tmp_path / "fp8/current", "already quantised, in another scheme"),
    ]
    with BlockingPublisher(tmp_path / "state", listen=LOOPBACK, quantize="W4A16") as publisher:
        for source, words in cases:
            with pytest.raises(CheckpointError, match=words):
                publisher.publish(source)
        publisher.publish(fine)
    assert "a.weight_packed" in load_file(tmp_path / "state/current/model.safetensors")


def test_experts_that_are_kept_in_one_tensor_are_named_in_the_config(tmp_path):
    tensors = {"a.weight": torch.ones(8, 128), "mlp.experts.down_proj": torch.ones(2, 8, 128)}
    groups = {"config_groups": {"W4A16": ["Linear"]}}
    tensors["lm_head.weight"] = torch.ones(8, 128)
    publish(tmp_path, tensors, quantize=groups, keep_unquantized="*.experts.*")
    found, config = published(tmp_path)
    assert found.keys() & tensors.keys() == {"mlp.experts.down_proj", "lm_head.weight"}
    ignored = config["quantization_config"]["ignore"]
    for module in ("mlp.experts.0.gate_proj", "lm_head"):
        assert any(match_name(module, pattern) for pattern in ignored)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_on_cuda_in_the_background(tmp_path, scheme):
    model = model_at(kind="moe").cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with BlockingPublisher(tmp_path, listen=LOOPBACK, quantize=scheme, optimizer=optimizer) as ours:
        for _ in range(3):
            expected = version_hash(by_the_library(saved_tensors(model), scheme))
            publication = ours.publish(model)
            model(TOKENS.cuda(), labels=TOKENS.cuda()).loss.backward()
            optimizer.step()
            assert publication.hash == expected


def test_schemes_that_cannot_be_made_are_refused_at_once(tmp_path):
    for name, fields in {
        "plain": {},
        "awq": {"quantization_config": {"quant_method": "awq"}},
    }.items():
        (tmp_path / name).write_text(json.dumps(fields))
    for options, words in [
        ({"quantize": "FP9"}, "such as FP8_BLOCK"),
        ({"quantize": "NVFP4"}, "need calibration"),
        ({"quantize": "W4A16_ASYM"}, "zero points"),
        ({"quantize": tmp_path / "plain"}, "has no quantization_config"),
        ({"quantize": tmp_path / "awq"}, "'awq'"),
        ({"quantize": {"config_groups": 3}}, "cannot read"),
        ({"quantize": "W4A16", "budget": Budget(share=0.01)}, "scales without their codes"),
        ({"keep_unquantized": ["*"]}, "needs a scheme"),
    ]:
        with pytest.raises(NodeError, match=words):
            BlockingPublisher(tmp_path / "state", **options)
