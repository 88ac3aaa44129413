"""A worker extension that runs the engine's model on a prompt, with torch's attention."""

import contextlib
import json
import os

import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention

if os.environ["IS_PLAIN"]:
    import benchmarks.plain_vllm  # noqa: F401


def attend(layer, arguments, _):
    parts = (t.view(len(t), -1, layer.head_size).transpose(0, 1)[None] for t in arguments)
    found = torch.nn.functional.scaled_dot_product_attention(
        *parts, is_causal=True, enable_gqa=True
    )
    return found[0].transpose(0, 1).flatten(1)


class DirectAnswers:
    def log_probabilities(self, tokens):
        model, tokens = self.get_model(), torch.tensor(json.loads(tokens))
        with contextlib.ExitStack() as stack, torch.inference_mode():
            for layer in model.modules():
                if isinstance(layer, Attention):
                    stack.enter_context(layer.register_forward_hook(attend))
            with set_forward_context(None, self.vllm_config, num_tokens=len(tokens)):
                hidden = model(input_ids=tokens, positions=torch.arange(len(tokens)))
            found = model.compute_logits(hidden)[:-1].float().log_softmax(-1)
        return found.gather(-1, tokens[1:, None])[:, 0].tolist()
