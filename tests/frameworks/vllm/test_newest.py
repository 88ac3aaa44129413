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
    """With plain weights it reloads directly. It runs Llama by its Transformers backend."""
    model, environment = policy(kind, is_tied), ON_NEWEST | {"IS_PLAIN": "1" * is_plain}
    with server_on(model, fleet.root, *ASKED_DIRECTLY, **environment) as server:
        assert server.call("/version")["version"] == "0.36.0"
        node = fleet.worker("node", publisher.invite, "--vllm", server.url, "--store", "memory")
        full_loads = []
        for _ in range(4):
            before = expected_of(model)
            serve(publisher, node, train(model))
            (answer,) = server.ask_workers("log_probabilities", tokens=PROMPT)
            assert gap(answer, expected_of(model)) < NOISE < gap(answer, before) / 2
            full_loads.append(server.log.read_text().count("direct reload:"))
        assert len(set(full_loads)) == 1  # all were for the first version
        assert bool(full_loads[0]) == is_plain
        log = server.log.read_text()
        assert "cannot be changed in place" in log
        for sign in ("cannot test", "does not follow", "wants every tensor", "mode=wait"):
            assert sign not in log

        node.stop()
        server.call("/pause?mode=wait", {})
        with pytest.raises(urllib.error.HTTPError, match="503"):
            server.log_probabilities(PROMPT)
        server.call("/pause?mode=keep", {})  # as the node does
        with pytest.raises(TimeoutError):
            server.log_probabilities(PROMPT, timeout_s=2)
