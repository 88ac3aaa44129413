"""`merge_adapter=True` gives, bit for bit, what PEFT's own merge does."""

import peft
import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from pulsecast.codec import version_hash
from pulsecast.node import NodeError
from pulsecast.node.tensors.read.saving import SavedModule
from tests.fleet import published
from tests.integrations.tiny import SIZES

TARGETS = {"target_modules": ["q_proj", "v_proj"]}
CONFIGS = {
    "plain": lambda: peft.LoraConfig(**TARGETS),
    "rslora": lambda: peft.LoraConfig(**TARGETS, use_rslora=True, lora_alpha=3),
    "dora": lambda: peft.LoraConfig(**TARGETS, use_dora=True),
    "bias": lambda: peft.LoraConfig(**TARGETS, lora_bias=True),
    "patterns": lambda: peft.LoraConfig(
        **TARGETS, rank_pattern={"q_proj": 2}, alpha_pattern={"v_proj": 5}
    ),
    "all-linear": lambda: peft.LoraConfig(target_modules="all-linear", bias="all"),
    "embeddings": lambda: peft.LoraConfig(target_modules=["embed_tokens", "lm_head"]),
    "saved modules": lambda: peft.LoraConfig(**TARGETS, modules_to_save=["lm_head", "norm"]),
    "tokens": lambda: peft.LoraConfig(**TARGETS, trainable_token_indices=[1, 5]),
    "ia3": lambda: peft.IA3Config(
        target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]
    ),
    "loha": lambda: peft.LoHaConfig(**TARGETS),
}


def adapted(config, dtype, tied):
    torch.manual_seed(0)
    sizes = transformers.LlamaConfig(**SIZES, attention_bias=True, tie_word_embeddings=tied)
    model = peft.get_peft_model(transformers.LlamaForCausalLM(sizes).to(dtype), config)
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * 0.02 * weight.requires_grad
    return model


def in_checkpoints(model):
    layers = model.get_base_model().model.layers
    for number, layer in enumerate(layers):
        layers[number] = checkpoint_wrapper(layer)
    return model


def merged_by_us(model):
    return {name: tensor.clone() for name, tensor in SavedModule(model, True).tensors()}


ATTACHMENTS = {
    "PeftModel": lambda model: model,
    "checkpointed and compiled": lambda model: torch.compile(in_checkpoints(model)),
    "injected": lambda model: model.get_base_model(),
    "already merged": lambda model: (model.merge_adapter(), model)[1],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("attached", ATTACHMENTS)
@pytest.mark.parametrize(("dtype", "tied"), [(torch.float32, False), (torch.bfloat16, True)])
@pytest.mark.parametrize("config", CONFIGS)
def test_the_grid(config, dtype, tied, attached):
    model = ATTACHMENTS[attached](adapted(CONFIGS[config](), dtype, tied))
    before = version_hash(model.state_dict())
    found = merged_by_us(model)
    assert version_hash(model.state_dict()) == before
    reference = adapted(CONFIGS[config](), dtype, tied)
    if tied and config == "embeddings":  # PEFT's merge would add both adapters to the one tensor
        if attached == "already merged":
            reference.merge_adapter()
        head = reference.get_base_model().lm_head.base_layer
        head.weight = torch.nn.Parameter(head.weight.clone())
    expected = reference.merge_and_unload().state_dict()
    assert version_hash(found) == version_hash(expected)


def test_two_active_adapters_and_a_transposed_layer():
    def model():
        torch.manual_seed(0)
        base = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(n_layer=1, n_embd=24, vocab_size=50)
        )
        options = {"target_modules": ["c_attn"], "fan_in_fan_out": True, "init_lora_weights": False}
        both = peft.get_peft_model(base, peft.LoraConfig(**options))
        for name in ("second", "idle"):
            both.add_adapter(name, peft.LoraConfig(**options))
        both.base_model.set_adapter(["default", "second"])
        return both

    expected = model().merge_and_unload().state_dict()
    assert version_hash(merged_by_us(model())) == version_hash(expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        TARGETS | {"modules_to_save": ["lm_head"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=str,
)
def test_a_merge_into_either_end_of_a_tie_gives_the_trainers_answers(tmp_path, options):
    model = adapted(peft.LoraConfig(**options), torch.float32, tied=True)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        published(tmp_path, model, merge_adapter=True)
    )
    tokens = torch.arange(9)[None]
    torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits, atol=1e-4, rtol=0)


def test_an_adapter_that_cannot_be_merged_is_refused():
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(NodeError, match="without merge_adapter"):
        merged_by_us(adapted(prompt, torch.float32, tied=False))
