"""Small policies, and how far a server's answers are from theirs."""

import copy

import torch
import transformers

from benchmarks.vllm_server import VllmServer
from tests.integrations.tiny import SIZES, tokenizer_of

PROMPT = [*range(100, 164)]
NOISE = 0.03  # bf16 gives about 0.01, and one step 0.1 or more
VOCABULARY = 49152  # a head this large goes to another CPU kernel than the small layers do
# Each token takes all, since a rounding can tip a router's choice, which looks like a stale weight.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
WITHOUT_PLUG_IN = {"VLLM_PLUGINS": ""}
FAULTY = "--worker-extension-cls", "tests.frameworks.vllm.faults.Faults"


def policy(kind="qwen2", is_tied=False, **config):
    torch.manual_seed(0)
    config = SIZES | EXPERTS if kind == "qwen3_moe" else SIZES | config
    config |= {"vocab_size": VOCABULARY, "initializer_range": 0.08, "head_dim": 32}
    config = transformers.AutoConfig.for_model(kind, tie_word_embeddings=is_tied, **config)
    return transformers.AutoModelForCausalLM.from_config(config).bfloat16()


def train(model, share=0.02):
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += (torch.rand(weight.shape) < share) * torch.randn(weight.shape) / 10
    return model


def server_on(model, root, *options, **environment):
    for part in (model, tokenizer_of(VOCABULARY)):
        part.save_pretrained(root / "start")
    return VllmServer(root / "start", root / "vllm.log", *options, **environment)


def expected_of(model):
    tokens = torch.tensor([PROMPT])
    with torch.no_grad():
        found = copy.deepcopy(model).float().eval()(tokens).logits[0, :-1].log_softmax(-1)
    return found.gather(-1, tokens[0, 1:, None])[:, 0]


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
