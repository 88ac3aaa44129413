"""transformers either reads a quantised version rightly, or raises an error that says why not."""

import pytest
import torch
import transformers

from tests.node.publish.quantizing import DEEPSEEK, SCHEMES, model_at, published, saved_tensors
from tests.node.publish.test_quantizing import TOKENS, publish

FORMS = {name: name for name in (*SCHEMES, "W8A8", "W8A16", "MXFP4A16")} | {"DeepSeek": DEEPSEEK}
MISREAD = {"NVFP4A16": "global scales", "FP8_BLOCK": "8-bit experts", "W8A8": "8-bit experts"}
LOADED = [
    (form, kind)
    for form in FORMS
    for kind in ("dense", "moe")
    if kind == "dense" or form not in MISREAD
]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def dequantized(tensors, name, shape):
    """From the formats' definitions, with no code of either library."""
    scales = tensors.get(f"{name}_scale", tensors.get(f"{name}_scale_inv"))
    if scales is None:
        return tensors[name]
    if (codes := tensors.get(f"{name}_packed")) is None:
        values = tensors[name].float()
    elif codes.shape[1] * codes.itemsize == shape[1]:
        values = codes.view(torch.uint8).float() - 128
    else:
        pairs = codes.view(torch.uint8).long()
        nibbles = torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)
        is_int = codes.dtype == torch.int32
        values = nibbles - 8 if is_int else torch.cat([E2M1, -E2M1])[nibbles]
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    for axis, size in enumerate(shape):
        scales = scales.repeat_interleave(size // scales.shape[axis], axis)
    return (values * scales / tensors.get(f"{name}_global_scale", 1)).bfloat16()


def gap(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


@pytest.mark.parametrize(("form", "kind"), LOADED)
@torch.no_grad()
def test_the_weights_and_logits_are_those_of_the_dequantised_model(tmp_path, form, kind):
    publish(tmp_path, model := model_at(kind=kind), quantize=FORMS[form])
    tensors, plain = published(tmp_path)[0], saved_tensors(model)
    weights = {name: dequantized(tensors, name, each.shape) for name, each in plain.items()}
    assert 0 < max(gap(weights[name], plain[name]) for name in plain) < 0.15
    reference = type(model).from_pretrained(None, config=model.config, state_dict=weights)
    loaded, news = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "current", output_loading_info=True
    )
    assert not any(news.values()), news
    rounds_activations = form in ("FP8_BLOCK", "FP8_DYNAMIC", "W8A8")
    error = gap(loaded(TOKENS).logits, reference(TOKENS).logits)
    assert error < (0.1 if rounds_activations else 0.01)
    for name, weight in reference.named_parameters():  # which the first pass has dequantised
        assert gap(loaded.get_parameter(name), weight) < 0.005, name


TWO_GROUPS = {"config_groups": {"W4A16": ["re:.*attn.*proj$"], "W8A16": ["re:.*mlp.*proj$"]}}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"quantize": form}, cause) for form, cause in MISREAD.items()),
        ({"quantize": TWO_GROUPS}, "another group's scheme"),
        ({"quantize": "FP8_DYNAMIC", "keep_unquantized": "*.experts.1.*"}, "all of a layer's"),
        ({"quantize": DEEPSEEK | {"weight_block_size": [96, 96]}}, "of equal size"),
    ],
    ids=[*MISREAD, "two groups", "one expert kept", "ragged blocks"],
)
def test_what_transformers_would_misread_it_refuses(tmp_path, options, cause):
    publish(tmp_path, model_at(kind="moe"), **options)
    with pytest.raises(ValueError, match=f"transformers cannot load this, as it .*{cause}"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "current")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "current").quantization_config


def test_the_refusal_follows_the_tensors_and_can_be_lifted(tmp_path):
    model = model_at(kind="moe")
    publish(tmp_path / "first", model, quantize="NVFP4A16")
    given = tmp_path / "first/current"
    publish(tmp_path / "matched", model, quantize=given)
    assert published(tmp_path / "matched")[1] == published(tmp_path / "first")[1]
    publish(tmp_path / "kept", saved_tensors(model), quantize=given, keep_unquantized="*.experts.*")
    assert "transformers_weights" not in published(tmp_path / "kept")[1]
    lifted = transformers.AutoModelForCausalLM.from_pretrained(given, transformers_weights=None)
    assert torch.equal(lifted.lm_head.weight, model.lm_head.weight)
