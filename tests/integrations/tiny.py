"""Real transformers architectures, small enough to build in a test."""

import tokenizers
import torch
import transformers

SIZES = {
    "vocab_size": 1200,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def model_of(kind, seed=0, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    if kind == "tied":
        config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)
    else:
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        config = transformers.Qwen3MoeConfig(**SIZES, **experts)
    return transformers.AutoModelForCausalLM.from_config(config).to(dtype)


def tokenizer_of(size=1200):
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(size)}, "w0")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="w0", eos_token="w1"
    )


def nudge(model, share=0.005):
    for weight in model.parameters():
        weight.data += (torch.rand(weight.shape) < share) * 0.01


def same(one, other):
    theirs = other.state_dict()
    return all(torch.equal(t, theirs[n].to(t.dtype)) for n, t in one.state_dict().items())
