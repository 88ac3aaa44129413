"""Models to quantise, and what compressed-tensors makes of a whole one in one process."""

import copy
import json
from types import SimpleNamespace

import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file

from pulsecast.node.tensors import modules

SCHEMES = ("FP8_BLOCK", "FP8_DYNAMIC", "W4A16", "NVFP4A16")
DEEPSEEK = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
SIBLINGS = ({"q_proj", "k_proj", "v_proj"}, {"gate_proj", "up_proj"})


def model_at(step=0, kind="dense", dtype=torch.bfloat16):
    """Its matrices span several blocks of scales, and a step moves all of them a little."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 300, "hidden_size": 256, "intermediate_size": 384}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    if kind == "moe":
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
        config = transformers.Qwen3MoeConfig(**sizes, **experts, head_dim=64)
    else:
        config = transformers.LlamaConfig(**sizes, tie_word_embeddings=kind == "tied")
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data += step * 1e-5 * torch.randn_like(weight)
    return model.to(dtype)


def saved_tensors(model):
    state = modules.as_saved(model, copy.deepcopy(model.state_dict()))
    return {
        n: t
        for n, t in state.items()
        if n != "lm_head.weight" or not model.config.tie_word_embeddings
    }


def by_the_library(tensors, scheme):
    """Every projection, as a linear layer that is calibrated by its least and greatest weights."""
    names = [n.removesuffix(".weight") for n in tensors if n.endswith("proj.weight")]
    layers = torch.nn.ModuleList(torch.nn.Linear(1, 1, bias=False) for _ in names)
    for name, layer in zip(names, layers, strict=True):
        layer.weight = torch.nn.Parameter(tensors[f"{name}.weight"].clone(), requires_grad=False)
        layer.out_features, layer.in_features = layer.weight.shape
    groups = {scheme: ["Linear"]} if isinstance(scheme, str) else scheme["config_groups"]
    apply_quantization_config(layers, QuantizationConfig(config_groups=copy.deepcopy(groups)))
    for name, layer in zip(names, layers, strict=True):
        args, global_scale = layer.quantization_scheme.weights, None
        if args.strategy == "tensor_group":
            parent, _, own = name.rpartition(".")
            fused = next((each for each in SIBLINGS if own in each), {own})
            joined = torch.cat([tensors[f"{parent}.{each}.weight"] for each in fused])
            global_scale = generate_gparam(joined.min().reshape(1), joined.max().reshape(1))
            layer.weight_global_scale.data.copy_(global_scale)
        cells = _cells(layer.weight, args)
        scales, _ = calculate_qparams(cells.amin((1, 3)), cells.amax((1, 3)), args, global_scale)
        layer.weight_scale.data.copy_(scales.view_as(layer.weight_scale))
    ModelCompressor.from_pretrained_model(layers).compress_model(layers)
    found = {n: t for n, t in tensors.items() if n.removesuffix(".weight") not in names}
    for name, layer in zip(names, layers, strict=True):
        found |= layer.state_dict(prefix=f"{name}.")
    return found


def quantized(tensors, scheme):
    """By the library, or for `DEEPSEEK`, which the library does not write, by its formula."""
    if scheme != DEEPSEEK:
        return by_the_library(tensors, scheme)
    found, block = dict(tensors), SimpleNamespace(block_structure=(128, 128), strategy="block")
    for name in [n for n in tensors if n.endswith("proj.weight")]:
        (rows, columns), cells = tensors[name].shape, _cells(tensors[name].float(), block)
        scales = cells.abs().amax((1, 3), keepdim=True) / 448
        codes = (cells / scales).clamp(-448, 448).flatten(0, 1).flatten(1)[:rows, :columns]
        found |= {name: codes.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales[:, 0, :, 0]}
    return found


def _cells(weight, args):
    rows, columns = weight.shape
    height, width = args.block_structure or (1, args.group_size or columns)
    height = rows if args.strategy == "tensor" else height
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    return padded.view(-1, height, padded.shape[1] // width, width)


def bits(tensors):
    return {
        n: (t.dtype, t.shape, t.contiguous().view(torch.uint8).numpy().tobytes())
        for n, t in tensors.items()
    }


def published(state):
    folder = state / "current"
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
