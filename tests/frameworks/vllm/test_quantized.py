"""A bf16 trainer, quantised as it publishes, into vLLM as it is installed.

The CPU build has no kernel for NVFP4 or 4-bit experts, and one for fp8 blocks only with AMX.
"""

import pytest
import torch
import transformers

from benchmarks.vllm_server import VllmServer
from pulsecast.node import BlockingPublisher
from tests.fleet import LOOPBACK, exported
from tests.frameworks.vllm.policies import NOISE, PROMPT, VOCABULARY, gap, policy, serve, train
from tests.integrations.tiny import tokenizer_of


def answers_of(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        logits = model(tokens := torch.tensor([PROMPT])).logits[0, :-1].float()
    return logits.log_softmax(-1).gather(-1, tokens[0, 1:, None])[:, 0]


# With fp8, the server and transformers each round their own activations to 8 bits.
@pytest.mark.parametrize(("scheme", "noise"), [("W4A16", NOISE), ("FP8_DYNAMIC", 4 * NOISE)])
def test_the_server_starts_on_a_version_and_follows_the_next(fleet, scheme, noise):
    model, state = policy("llama"), fleet.root / "origin"
    options = {"quantize": scheme, "tokenizer": tokenizer_of(VOCABULARY), "keep": 4}
    with BlockingPublisher(state, listen=LOOPBACK, store="disk", **options) as publisher:
        publisher.publish(model).result()
        expected = answers_of(start := exported(state, 0).resolve())
        with VllmServer(start, fleet.root / "vllm.log") as server:
            assert gap(server.log_probabilities(PROMPT), expected) < noise
            node = fleet.worker("node", publisher.invite, "--vllm", server.url)
            for step in (1, 2, 3):
                serve(publisher, node, train(model))
                before, expected = expected, answers_of(exported(state, step))
                answer = server.log_probabilities(PROMPT)
                assert gap(answer, expected) < noise < gap(answer, before) / 2
