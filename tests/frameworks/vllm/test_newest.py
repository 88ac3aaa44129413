"""The newest vLLM's own server, loader and layers, on the kernels of the older CPU build.

Those lack some that it needs to run a request, so its model is asked directly.
"""

import urllib.error
from pathlib import Path

import pytest

from benchmarks.vllm_server import SETTINGS
from tests.frameworks.vllm.policies import (
    NOISE,
    PROMPT,
    expected_of,
    gap,
    policy,
    serve,
    server_on,
    train,
)

NEWEST = Path(__file__).parents[3] / ".frameworks/vllm-newest"
ON_NEWEST = {"PYTHONPATH": f"{NEWEST}:{SETTINGS['PYTHONPATH']}", "VLLM_TARGET_DEVICE": "cpu"}
ASKED_DIRECTLY = "--worker-extension-cls", "tests.frameworks.vllm.direct_answers.DirectAnswers"

pytestmark = pytest.mark.skipif(not NEWEST.exists(), reason="run it by `make test-vllm`")


@pytest.mark.parametrize(
    ("kind", "is_tied", "is_plain"),
    [("llama", True, False), ("llama", False, True), ("qwen3_moe", False, False)],
)
def test_repacked_layers_leave_the_rest_in_place_and_no_request_is_lost(
    fleet, publisher, kind, is_tied, is_plain
):
    """It runs Llama by its Transformers backend."""
    model, environment = policy(kind, is_tied), ON_NEWEST | {"IS_PLAIN": "1" * is_plain}
    with server_on(model, fleet.root, *ASKED_DIRECTLY, **environment) as server:
        assert server.call("/version")["version"] == "0.36.0"
        node = fleet.worker("node", publisher.invite, "--vllm", server.url, "--store", "memory")
        for _ in range(4):
            before = expected_of(model)
            serve(publisher, node, train(model))
            (answer,) = server.ask_workers("log_probabilities", tokens=PROMPT)
            assert gap(answer, expected_of(model)) < NOISE < gap(answer, before) / 2
        routes = server.ask_workers("pulsecast_routes")[0]["routes"]
        assert routes["model.norm.weight"] == "in place"
        assert is_plain == (routes["model.layers.0.self_attn.q_proj.weight"] == "in place")
        assert routes["model.layers.0.self_attn.o_proj.weight"].startswith("by the loader")
        log = server.log.read_text()
        for sign in (
            "cannot test",
            "does not follow",
            "wants every tensor",
            "mode=wait",
            "Failed to",
        ):
            assert sign not in log

        node.stop()
        server.call("/pause?mode=wait", {})
        with pytest.raises(urllib.error.HTTPError, match="503"):
            server.log_probabilities(PROMPT)
        server.call("/pause?mode=keep", {})  # as the node does
        with pytest.raises(TimeoutError):
            server.log_probabilities(PROMPT, timeout_s=2)
