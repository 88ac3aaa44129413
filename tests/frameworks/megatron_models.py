"""Real megatron-core models on the CPU, and Megatron-Bridge, which wants Transformer Engine."""

import builtins
import types
from unittest import mock

import torch
import transformers

# These import Transformer Engine whether or not it is there, for classes that no converter uses.
NEED_THE_ENGINE = ("lora_layers", "gpt_full_te_layer_autocast_spec", "modeling_muse_glimmer")
SUBCLASSES_IT = "modeling_beam"  # a model that is not tested here
VOCABULARY = 301  # which Megatron pads


class _Engine(types.ModuleType):
    def __getattr__(self, name):
        return self if name.islower() else type(name, (torch.nn.Module,), {})


def _import(name, scope=None, *more, real=builtins.__import__, **keywords):
    is_wanted = (scope or {}).get("__name__", "").endswith(NEED_THE_ENGINE)
    if name.endswith(SUBCLASSES_IT) or (is_wanted and name.startswith("transformer_engine")):
        return _Engine(name)
    return real(name, scope, *more, **keywords)


with mock.patch.object(builtins, "__import__", _import):
    from megatron.bridge import AutoBridge


def hugging_face_model(kind):
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 384}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 4}
    if kind == "moe":
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
        config = transformers.Qwen3MoeConfig(**sizes, **experts, head_dim=32)
    elif kind == "tied":
        config = transformers.Qwen2Config(**sizes, tie_word_embeddings=True)  # which has biases
    else:
        config = transformers.LlamaConfig(**sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data.normal_(0, 0.02)
    return model.bfloat16()


def megatron_model(folder, tensor=1, pipeline=1, expert=1, chunks=None, expert_tensor=None):
    """The bridge, and this rank's chunks of the model in `folder`."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    torch.cuda.current_device, torch.Tensor.cuda = lambda: "cpu", lambda tensor: tensor
    parallel = {
        "tensor_model_parallel_size": tensor,
        "pipeline_model_parallel_size": pipeline,
        "virtual_pipeline_model_parallel_size": chunks,
        "expert_model_parallel_size": expert,
        "expert_tensor_parallel_size": expert_tensor or tensor,
    }
    parallel_state.initialize_model_parallel(**parallel)
    bridge = AutoBridge.from_hf_pretrained(folder)
    provider = bridge.to_megatron_provider(load_weights=False)
    on_the_cpu = {"use_cpu_initialization": True, "moe_grouped_gemm": False}
    fusions = [name for name, on in vars(provider).items() if "fusion" in name and on is True]
    vars(provider).update(parallel | on_the_cpu | dict.fromkeys(fusions, False))
    provider.should_pad_vocab, provider.make_vocab_size_divisible_by = True, 64
    provider.persist_layer_norm, provider.moe_token_dispatcher_type = False, "allgather"
    provider.transformer_layer_spec = get_gpt_layer_local_spec(
        provider.num_moe_experts, qk_layernorm=provider.qk_layernorm, normalization="RMSNorm"
    )
    provider.finalize()
    model = provider.provide_distributed_model(wrap_with_ddp=False, bf16=True)
    bridge.load_hf_weights(model)
    return bridge, model
