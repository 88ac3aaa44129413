"""The quantised checkpoints that transformers misreads, and how it is kept from loading them.

transformers 5 joins a layer's experts into one tensor, and dequantises them with code of its own,
which knows fewer schemes than compressed-tensors does. Some it turns into wrong weights without a
word, whoever wrote the checkpoint, and no config makes it take another path. Engines read them
rightly, so they are published. But their config has `KEY`, by which transformers alone is told
which file has the weights. It holds a sentence, and `from_pretrained` raises an error with that.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pulsecast.codec.model.layout import TensorSpec

KEY = "transformers_weights"
_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\..*weight$)")


def guard(
    weights: Mapping[TensorSpec, Any], schemes: Sequence[Any], is_deepseek: bool
) -> dict[str, str]:
    """What to add to the config. `weights` has each tensor's one of `schemes`, or else None."""
    cause = _of_blocks(weights) if is_deepseek else _of_experts(weights, schemes)
    advice = "serve it with vLLM or SGLang, or see Quantising in pulsecast's docs/trainers.md"
    return {KEY: f"transformers cannot load this, as it {cause}; {advice}"} if cause else {}


def _of_blocks(weights: Mapping[TensorSpec, Any]) -> str | None:
    """Without a GPU, it takes a block's size to be the weight's over the number of scales."""
    for spec, scheme in weights.items():
        for size, block in zip(
            spec.shape, scheme.weights.block_structure if scheme else (), strict=False
        ):
            if size > block and size % block and not size % -(-size // block):
                return f"would take the blocks of {spec.name} to be of equal size"
    return None


def _of_experts(weights: Mapping[TensorSpec, Any], schemes: Sequence[Any]) -> str | None:
    named = (s for s in schemes if any(t[:3] == "re:" and "experts" in t for t in s.targets))
    classed = (s for s in schemes if any(t[:3] != "re:" for t in s.targets))
    assumed, stacks = next(named, None) or next(classed, schemes[0]), dict[str, bool]()
    for spec, scheme in weights.items():
        stack, is_expert = _EXPERT.subn("", spec.name)
        if is_expert and stacks.setdefault(stack, not scheme) != (not scheme):
            return "needs all of a layer's experts to be quantised, or none"
        if not (is_expert and scheme):
            continue
        args = scheme.weights
        if (args, scheme.format) != (assumed.weights, assumed.format):
            return "would read the experts in another group's scheme"
        if args.strategy == "tensor_group":
            return "would drop the experts' global scales (W4A16 and MXFP4A16 have none)"
        is_plain_fp8 = args.type == "float" and args.strategy in ("channel", "tensor")
        if "pack" not in scheme.format and not is_plain_fp8:
            return "reads 8-bit experts only in FP8_DYNAMIC, W8A16 or DeepSeek's form of fp8"
    return None
