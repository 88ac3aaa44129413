"""A worker extension that runs the engine's model on a prompt, with torch's attention."""

import contextlib
import functools
import json
import os
from unittest import mock

import torch
import torch.nn.functional as F
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.attention import Attention


def keep_plain(layer, remove_weight):
    """As a GPU build does, but for one kind of layer, whose kernel wants a copy."""
    copy = layer.weight.clone() if getattr(layer, "prefix", "").endswith("o_proj") else None
    layer.cpu_linear = lambda x, weight, bias: F.linear(x, weight if copy is None else copy, bias)


if os.environ["IS_PLAIN"]:
    utils.dispatch_cpu_unquantized_gemm = keep_plain


def attend(layer, *arguments):
    parts = (t.view(len(t), -1, layer.head_size).transpose(0, 1)[None] for t in arguments)
    found = F.scaled_dot_product_attention(*parts, is_causal=True, enable_gqa=True)
    return found[0].transpose(0, 1).flatten(1)


class DirectAnswers:
    def log_probabilities(self, tokens):
        model, tokens = self.get_model(), torch.tensor(json.loads(tokens))
        with contextlib.ExitStack() as stack, torch.inference_mode():
            for layer in model.modules():
                if isinstance(layer, Attention):
                    stack.enter_context(
                        mock.patch.object(layer, "forward", functools.partial(attend, layer))
                    )
            with set_forward_context(None, self.vllm_config, num_tokens=len(tokens)):
                hidden = model(input_ids=tokens, positions=torch.arange(len(tokens)))
            found = model.compute_logits(hidden)[:-1].float().log_softmax(-1)
        return found.gather(-1, tokens[1:, None])[:, 0].tolist()
