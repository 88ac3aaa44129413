"""Small policies, and how far a server's answers are from theirs."""

import copy

import torch
import transformers

from benchmarks.vllm_server import VllmServer
from tests.integrations.tiny import SIZES, tokenizer_of

PROMPT = [*range(100, 164)]
NOISE = 0.03  # bf16 gives about 0.01, and one step 0.1 or more
VOCABULARY = 49152  # a head this large goes to another CPU kernel than the small layers do
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
WITHOUT_PLUG_IN = {"VLLM_PLUGINS": ""}
FAULTY = "--worker-extension-cls", "tests.frameworks.vllm.faults.Faults"


def policy(kind="qwen2", is_tied=False, **config):
    torch.manual_seed(0)
    config = SIZES | (EXPERTS if kind == "qwen3_moe" else {}) | config
    config |= {"vocab_size": VOCABULARY, "initializer_range": 0.08, "head_dim": 32}
    config = transformers.AutoConfig.for_model(kind, tie_word_embeddings=is_tied, **config)
    return with_clear_choices(transformers.AutoModelForCausalLM.from_config(config).bfloat16())


@torch.no_grad()
def with_clear_choices(model):
    """Each token's embedding names its two experts, by a margin that no rounding can tip.

    A router that is tipped gives an error as large as a stale weight does.
    """
    if not hasattr(model.config, "num_experts_per_tok"):
        return model
    order = torch.rand(VOCABULARY, 4, generator=torch.Generator().manual_seed(0)).argsort()
    model.model.embed_tokens.weight[:, :4] = order // 2 - 0.5
    for layer in model.model.layers:
        layer.mlp.gate.weight /= 4
        layer.mlp.gate.weight[:, :4] = 2 * torch.eye(4)
        layer.self_attn.o_proj.weight[:4] = layer.mlp.experts.down_proj[:, :4] = 0
    return model


def train(model, share=0.02):
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += (torch.rand(weight.shape) < share) * torch.randn(weight.shape) / 10
    return with_clear_choices(model)


def server_on(model, root, *options, **environment):
    for part in (model, tokenizer_of(VOCABULARY)):
        part.save_pretrained(root / "start")
    return VllmServer(root / "start", root / "vllm.log", *options, **environment)


def expected_of(model):
    tokens, has_experts = torch.tensor([PROMPT]), hasattr(model.config, "num_experts_per_tok")
    with torch.no_grad():
        output = copy.deepcopy(model).float().eval()(tokens, output_router_logits=has_experts)
    for logits in output.router_logits if has_experts else ():
        _, taken, left = logits.topk(3).values.T
        assert (taken - left).min() > 0.2 and len(logits.argmax(-1).unique()) > 2
    return output.logits[0, :-1].log_softmax(-1).gather(-1, tokens[0, 1:, None])[:, 0]


def gap(answer, expected):
    return (torch.tensor(answer) - expected).abs().mean().item()


def serve(publisher, node, model):
    """Returns the version's label."""
    version = publisher.publish(model).result()
    node.until(lambda: node.status.served_step == version.step, 120)
    return f"{version.step}-{version.hash[:16]}"


def assert_answers_as(server, model, name="policy"):
    assert gap(server.log_probabilities(PROMPT, name), expected_of(model)) < NOISE


def assert_follows(server, publisher, node, model, shares=(0.02, 0.02, 0.02), name="policy"):
    for share in shares:
        before = expected_of(model)
        serve(publisher, node, train(model, share))
        assert_answers_as(server, model, name)
        assert gap(server.log_probabilities(PROMPT, name), before) > 2 * NOISE


def refusal(node):
    """Why the node's engine has not taken the version that the node has."""
    status = node.status
    return (status.engines and status.served_hash != status.hash and status.engines[0].error) or ""
